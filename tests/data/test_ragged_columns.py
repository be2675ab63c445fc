"""Text and `Ragged` in batches and steps."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from ragged_rows import TEXTS, episode, three_rows, varied
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fastrl_lite import Ragged, ReplayBuffer, SimpleStep, StepBatch, StorageError
from fastrl_lite.data import cells, codec


@pytest.fixture(params=["tensors", "packed", "half read"])
def form(request):
    """Each form in which a batch may hold its fields."""

    def convert(batch):
        if request.param != "tensors":
            batch = StepBatch.from_rows(batch.to_rows())
        if request.param == "half read":
            for name in batch.fields[::2]:
                batch[name]
        return batch

    return convert


def test_a_ragged_column():
    column = Ragged([[1], [], [2, 3, 4]])
    assert (column.lengths.tolist(), column.values.tolist(), column.dtype) == ([1, 0, 3], [1, 2, 3, 4], torch.int64)
    assert [column[row].tolist() for row in (0, 1, -1)] == [[1], [], [2, 3, 4]]
    assert column[[2, 0, 2]].tolist() == [[2, 3, 4], [1], [2, 3, 4]]
    assert column[::-1].tolist() == column.tolist()[::-1] and column[column.lengths > 0].tolist() == [[1], [2, 3, 4]]
    assert [row.tolist() for row in column.to_nested().unbind()] == column.tolist() == column.to("cpu").tolist()
    assert column.to("meta").values.is_meta and Ragged([]).tolist() == []
    assert Ragged.from_values([1, 2, 3, 4], [1, 0, 3]).tolist() == pickle.loads(pickle.dumps(column)).tolist()
    assert Ragged([[1], [0.5]]).dtype == torch.float32 and Ragged([[], np.ones((1, 2))]).values.shape == (1, 2)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([np.ones(1, np.int64), np.ones(2, np.int32)], r"row 1 is int32\[2\], where int64\[\*\]"),
        ([np.ones((1, 2)), np.ones((1, 3))], r"row 1 is float64\[1, 3\], where float64\[\*,2\]"),
        ([np.ones(1, np.int64), [0.5]], "row 1.*cannot hold 0.5"),
        ([[1], 2], "row 1 is one number"),
        ([["a"]], "row 0.*text"),
        ("text", "list of arrays"),
    ],
)
def test_rows_that_are_not_alike_are_refused(rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Ragged(rows)


def test_what_a_batch_and_a_step_show(form):
    batch = form(three_rows())
    assert type(batch.text) is list and batch.text == ["", "é\n", "a\0b"] and type(batch.tokens) is Ragged
    assert batch[2].text == "a\0b" and type(batch[2].tokens) is torch.Tensor and batch[2].tokens.tolist() == [2, 3, 4]


def test_every_operation_keeps_them(form):
    expected = list(varied(9))
    batch = form(varied(9))
    assert list(batch[[7, 0, 7]]) == [expected[7], expected[0], expected[7]] and list(batch[::-1]) == expected[::-1]
    assert list(StepBatch.cat([batch[:0], batch[:4], form(varied(5, 4))])) == expected
    assert batch[:0].list_leaves() == batch.list_leaves() == batch[:0].to_rows().schema.leaves
    for same in (StepBatch.stack(batch), pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), batch.to("cpu")):
        assert list(same) == expected
    assert list(batch.select(*batch.fields)) == list(batch.replace()) == list(StepBatch(dict(batch))) == expected
    parts = StepBatch.cat(batch.minibatches(4, seed=0))
    assert list(parts[parts.n.argsort()]) == expected


def test_a_copy_shares_nothing(form):
    batch = form(three_rows())
    other = batch.replace()
    batch.text[0], batch.tokens[0][0] = "changed", 9
    assert list(other) == list(three_rows()) and (batch[0].text, batch[0].tokens.tolist()) == ("changed", [9])


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("workers", [0, 1])
def test_steps_stay_ragged_through_a_data_loader(batch_size, workers):
    buffer = ReplayBuffer(9)
    for item in DataLoader(list(varied(6)), batch_size, num_workers=workers):
        (buffer.extend if batch_size else buffer.add)(item)
    assert list(buffer[:]) == list(varied(6))


def test_a_step_says_that_its_array_is_ragged():
    steps = [SimpleStep(tokens=Ragged([[1, 2]]), text="a"), three_rows()[0].replace(tokens=torch.arange(3))]
    assert steps[0].tokens.tolist() == [1, 2]
    assert StepBatch.stack([*steps, dict(three_rows()[1].to("cpu"))]).tokens.tolist() == [[1, 2], [0, 1, 2], []]
    with pytest.raises(ValueError, match=r"'tokens' has rows of different shapes.*Ragged"):
        StepBatch.stack([{"tokens": [1]}, {"tokens": [1, 2]}])


def test_padding(form):
    padded = form(three_rows()).pad()
    assert padded.tokens.tolist() == [[1, 0, 0], [0, 0, 0], [2, 3, 4]] and padded.text == three_rows().text
    assert padded.tokens_mask.tolist() == [[True, False, False], [False] * 3, [True] * 3]
    left = form(three_rows()).pad(-100, "left")
    assert left.tokens.tolist() == [[-100, -100, 1], [-100] * 3, [2, 3, 4]]
    assert torch.equal(left.tokens_mask, left.tokens != -100) and left.tokens_mask.dtype == torch.bool
    assert form(three_rows())[1:2].pad().tokens.shape == (1, 0) and form(three_rows())[:0].pad().tokens.shape == (0, 0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_agrees_with_torch(form, side):
    batch = form(varied(9))
    padded = batch.pad(1, side)
    for name in ("points", "half", "mask"):
        expected = pad_sequence(list(varied(9)[name]), True, 1, side)
        assert torch.equal(padded[name].view(torch.uint8), expected.view(torch.uint8))
        assert torch.equal(padded[f"{name}_mask"].sum(1), batch[name].lengths)
    assert padded.pair[0].shape == padded.pair_0_mask.shape == (9, 3) and padded.pair[1] == batch.pair[1]


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_padding_unsigned_tokens(form, dtype):
    top = int(np.iinfo(dtype).max)
    padded = form(StepBatch({"tokens": Ragged([np.array([top, 1], dtype), np.array([2], dtype)])})).pad(top - 1)
    assert padded.tokens.tolist() == [[top, 1], [2, top - 1]] and padded.tokens.numpy().dtype == dtype


def test_padding_some_fields(form):
    padded = form(episode(3)).pad(fields=["state.tokens"])
    assert list(padded.state) == ["text", "tokens", "tokens_mask"] and type(padded.next_state["tokens"]) is Ragged
    assert padded.pad(fields=["next_state"]).next_state["tokens_mask"].sum(1).tolist() == [2, 3, 4]


def test_padding_keeps_the_gradient():
    weights = torch.ones(3, requires_grad=True)
    StepBatch({"x": Ragged([weights[:1], 2 * weights[1:]])}).pad().x.sum().backward()
    assert weights.grad.tolist() == [1, 2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"side": "both"}, "side must be"),
        ({"value": 0.5}, "'tokens' is int64, which cannot hold 0.5"),
        ({"value": None}, "must be a number"),
        ({"fields": ["text"]}, "'text' is no ragged field.*tokens"),
    ],
)
def test_bad_padding(form, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        form(three_rows()).pad(**options)


def test_padding_overwrites_no_field():
    with pytest.raises(ValueError, match="overwrite the field 'tokens_mask'"):
        three_rows().replace(tokens_mask=[1, 2, 3]).pad()


def test_runs_are_padded_with_empty_values(form):
    (runs,) = form(episode(3)).minibatches(9, length=2, seed=1)
    runs = runs[runs.step_n[:, 0].argsort()]
    assert runs.action == [["act 1", "act 2"], ["act 3", ""]]
    assert runs.state["tokens"].lengths.tolist() == [[1, 2], [3, 0]]
    assert runs.pad().state["tokens_mask"].sum(-1).tolist() == [[1, 2], [3, 0]]
    assert list(pickle.loads(pickle.dumps(runs))) == list(runs) == list(StepBatch.stack(runs))
    assert "'act 3' ..." in repr(runs)


def test_pandas(form):
    frame = form(three_rows()).to_pandas()
    assert frame.text.tolist() == three_rows().text
    assert [row.tolist() for row in frame.tokens] == three_rows().tokens.tolist()
    buffer = ReplayBuffer(9)
    buffer.extend(three_rows())
    buffer.extend(frame)
    assert list(buffer[3:]) == list(three_rows())
    assert StepBatch({"text": pd.Series(TEXTS).to_numpy()}).text == TEXTS


def test_text_stays_text_when_shown(form):
    batch = form(StepBatch({"text": ["<script>\x1b[2J\n", "x" * 10_000]}))
    assert "<script>" not in batch._repr_html_() and "&lt;script&gt;" in batch._repr_html_()
    assert "\x1b" not in repr(batch) + repr(batch[0]) + batch._repr_html_()
    assert len(repr(batch).splitlines()) == 2 and len(repr(batch)) < 200


def test_what_needs_dense_numbers_says_so():
    with pytest.raises(TypeError, match=r"'tokens' is int64\[\*\].*pad"):
        three_rows().to_tensordict()
    buffer = ReplayBuffer(3)
    buffer.extend(three_rows())
    with pytest.raises(TypeError, match="'text' is text"):
        buffer.stats("text")


def test_encoded_rows_show_any_damage():
    data = codec.encode(three_rows().to_rows())
    assert list(StepBatch.from_rows(codec.decode(data, "here"))) == list(three_rows())
    for damaged in (data[:-1], data + b"x", data[:-1] + b"x", data[:-70]):
        with pytest.raises(StorageError, match="here is"):
            codec.decode(damaged, "here")


def test_the_limit_of_a_value(monkeypatch):
    monkeypatch.setattr(cells, "MAX_CELL_BYTES", 16)
    StepBatch({"text": ["é" * 8]}).to_rows()
    with pytest.raises(ValueError, match="row 2 of field 'tokens' has 24 bytes, past the limit of 16"):
        three_rows().to_rows()


@pytest.mark.parametrize("packed", [False, True])
def test_rows_of_empty_arrays_join_those_of_any_dtype(packed):
    columns = [Ragged([[]]), Ragged([[[0.5, 1]]]), Ragged([[], []])]
    parts = [StepBatch({"points": column}) for column in [*columns, Ragged([[[1, 2]]])]]
    *parts, other = [StepBatch.from_rows(part.to_rows()) for part in parts] if packed else parts
    joined = StepBatch.cat(parts).points
    assert joined.tolist() == [[], [[0.5, 1]], [], []] and joined.dtype == torch.float32
    with pytest.raises(ValueError, match=r"'points' is int64\[\*,2\] in some rows and float32\[\*,2\] in others"):
        StepBatch.cat([*parts, other])


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_a_column_of_pandas_is_text(dtype):
    series = pytest.importorskip("pandas").Series(["a", "", "a"], index=[5, 3, 1], dtype=dtype)
    assert StepBatch({"text": series}).text == StepBatch({"text": series.values}).text == ["a", "", "a"]
    with pytest.raises(TypeError, match="row 1 of field 'text'"):
        StepBatch({"text": series.where(series != "")})


def test_a_missing_first_text_is_named():
    with pytest.raises(TypeError, match="row 0 of field 'text' is of type NoneType"):
        StepBatch({"text": [None, "a"]})


def test_a_ragged_column_never_passes_for_an_array():
    with pytest.raises(TypeError, match=r"batch\.pad"):
        np.asarray(Ragged([[1], [2]]))


def test_a_nested_tensor_is_given_as_a_ragged_column():
    nested = Ragged([[1], [2, 3]]).to_nested()
    assert Ragged(nested).tolist() == [[1], [2, 3]]
    with pytest.raises(TypeError, match="'tokens' is a nested tensor"):
        StepBatch({"tokens": nested})


def test_the_largest_integers():
    assert Ragged([[2**64 - 1], []]).tolist() == [[2**64 - 1], []]
    assert StepBatch({"hash": [2**63]}).hash.tolist() == [2**63]
