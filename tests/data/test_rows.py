import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import default_collate, default_convert
from toy_envs import assert_same_rows

import fastrl_lite.datapipes as dp
from fastrl_lite import ReplayBuffer, SimpleStep, StepBatch, VectorStepper


def step(value=1.0):
    return SimpleStep(state={"pixels": np.full((2, 2), 7, np.uint8), "hand": (3, True)}, reward=value)


def built_batch():
    return StepBatch({"x": torch.arange(10.0).view(5, 2), "nest": {"a": np.arange(5), "b": (np.ones(5, bool),)}})


def packed_batch():
    return StepBatch.stack(built_batch())


def test_a_step_reads_as_tensors():
    row = step()
    assert row.reward is row["reward"] and (row.reward.dtype, row.reward.shape) == (torch.float32, ())
    assert row.state["pixels"].dtype == torch.uint8
    assert [part.dtype for part in row.state["hand"]] == [torch.int64, torch.bool]
    assert list(dict(row)) == ["state", "reward"]
    assert row.replace(reward=2.0).reward == 2 and row.reward == 1
    assert row.to("meta").state["pixels"].is_meta
    assert pd.DataFrame([step(1.0), step(2.0)]).reward.tolist() == [1, 2]
    with pytest.raises(AttributeError, match="nothing"):
        _ = row.nothing


def test_a_step_copies_the_arrays_that_it_is_given():
    array = np.zeros(2)
    row = SimpleStep(x=array)
    array += 1
    assert row.x.tolist() == [0, 0]


def test_steps_pass_through_torch_collate_and_convert():
    collated = default_collate([step(1.0), step(2.0)])
    assert isinstance(collated, SimpleStep)
    assert (collated.reward.dtype, collated.reward.tolist()) == (torch.float32, [1, 2])
    assert collated.state["pixels"].shape == (2, 2, 2)
    assert default_convert(step()) == step() != step(2.0)


@pytest.mark.parametrize("make", [built_batch, packed_batch])
def test_indexing_a_batch(make):
    batch = make()
    assert (len(batch), batch.fields) == (5, ("x", "nest"))
    assert batch[3].x.tolist() == [6, 7] and batch[-1].nest["a"] == 4 and isinstance(batch[0].nest["b"], tuple)
    for index, rows in [
        (slice(1, 3), [1, 2]),
        (slice(None, None, -2), [4, 2, 0]),
        (torch.tensor([4, 0, 0]), [4, 0, 0]),
        (torch.tensor([True, False, False, True, False]), [0, 3]),
        ([], []),
    ]:
        assert make()[index].nest["a"].tolist() == rows
        assert make()[index].x.view(-1).shape == (2 * len(rows),)
    assert [int(row.nest["a"]) for row in make()] == [0, 1, 2, 3, 4]
    with pytest.raises(IndexError):
        batch[5]


@pytest.mark.parametrize("make", [built_batch, packed_batch])
def test_a_changed_column_is_what_travels_on(make):
    batch = make()
    batch.x.mul_(2)
    buffer = ReplayBuffer(5)
    buffer.extend(batch)
    for seen in (buffer[:], pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), StepBatch.cat([batch]), batch[:]):
        assert seen.x[4].tolist() == [16, 18]
    replaced = batch.replace(x=torch.zeros(5), more=np.ones(5))
    assert replaced.fields == ("x", "nest", "more") and batch.x.shape == (5, 2)


def test_cat_takes_any_field_order_and_refuses_unlike_fields():
    one, other = StepBatch({"a": [1], "b": [2.0]}), StepBatch({"b": [4.0], "a": [3]})
    for form in (lambda batch: batch, StepBatch.stack):
        assert_same_rows(StepBatch.cat([form(one), form(other)]), StepBatch({"a": [1, 3], "b": [2.0, 4.0]}))
        for unlike in ({"a": [1]}, {"a": [1], "b": [2]}, {"a": [1], "b": [[2.0]]}):
            with pytest.raises(ValueError, match="'b'"):
                StepBatch.cat([form(one), form(StepBatch(unlike))])


def test_stack_keeps_gradients():
    weight = torch.ones((), requires_grad=True)
    StepBatch.stack([SimpleStep(value=weight * 2), SimpleStep(value=weight * 3)]).value.sum().backward()
    assert weight.grad == 5


def nested(depth):
    return {"a": nested(depth - 1)} if depth else [1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1, 2], "b": [1]}, "'b' has 1 rows"),
        ({"a": 1}, "'a' is a scalar"),
        ({"a": [1, "text"]}, "'a' holds text"),
        ({"a": [[1], [1, 2]]}, "'a' is ragged"),
        ({"a": [None]}, "'a' holds"),
        ({"a": {}}, "'a' is an empty"),
        ({1: [1]}, "must be strings"),
        (nested(20), "nested more than"),
    ],
)
def test_bad_columns_are_named(columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        StepBatch(columns)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_rows_move_to_and_from_a_gpu():
    assert built_batch().pin_memory().x.is_pinned()
    buffer = ReplayBuffer(5, device="cuda")
    buffer.extend(built_batch().to("cuda"))
    assert buffer.sample(2).x.is_cuda
    assert_same_rows(buffer[:], built_batch())


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "derive",
    [
        lambda batch: batch.replace(x=[0, 0]),
        lambda batch: batch[:],
        lambda batch: batch[[0, 1]],
        lambda batch: batch[0],
        lambda batch: next(iter(batch)),
        lambda batch: StepBatch.cat([batch]),
    ],
)
def test_rows_made_from_others_share_no_memory_with_them(derive, is_packed, was_read):
    batch = StepBatch.stack([{"reward": 1.0}, {"reward": 2.0}]) if is_packed else StepBatch({"reward": [1.0, 2.0]})
    step = batch[0]
    if was_read:
        assert batch.reward[0] == step.reward == 1
    derive(batch).reward.mul_(10)
    step.replace(x=0).reward.mul_(10)
    assert batch.reward.tolist() == [1, 2] and step.reward == 1


def test_a_standard_field_is_an_attribute_only_of_a_batch_that_has_it():
    batch = StepBatch.from_rows(StepBatch({"reward": [1.0, 2.0], "": [[3, 4], [5, 6]], "0": [7, 8]}).to_rows())
    assert batch.reward is batch["reward"] and batch.reward.tolist() == [1, 2]
    assert batch[""].tolist() == [[3, 4], [5, 6]] and batch["0"].tolist() == [7, 8]
    assert "reward" in dir(batch) and "state" not in dir(batch) and not hasattr(StepBatch, "state")
    with pytest.raises(AttributeError, match="no field 'state'; it has reward"):
        _ = batch.state
    with pytest.raises(AttributeError, match="replace"):
        batch.state = batch.reward


def test_packed_numbers_are_values_and_not_bits():
    rows = StepBatch({"x": torch.tensor([0.5, -3]).bfloat16(), "pair": torch.zeros(2, 2)}).to_rows()
    assert rows.numbers("x", np.float64).tolist() == [0.5, -3] and rows.numbers("y", np.int64).tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"one number a row, but 'pair' has shape \(2, 2\)"):
        rows.numbers("pair", np.int64)


@pytest.mark.parametrize("as_steps", [False, True])
def test_replacing_a_counter_keeps_each_rows_span(as_steps):
    def each(rows, change):
        return StepBatch.stack(map(change, rows)) if as_steps else change(rows)

    def merged(rows):
        return StepBatch.stack(dp.iter.IterableWrapper(list(rows)).nstep(3).firstlast(0.5))

    steps = StepBatch.cat(VectorStepper(["MountainCar-v0"], seed=3, n=200))
    renumbered = merged(each(steps, lambda rows: rows.replace(step_n=rows.step_n + 100)))
    assert renumbered.reward.tolist() == [-1.75] * 198 + [-1.5, -1]
    moved = each(renumbered, lambda rows: rows.replace(step_n=rows.step_n - 100))
    assert moved.next_step_n.tolist() == [min(201, start + 3) for start in range(1, 201)] and moved.merged_gamma == 0.5
    for span, gamma in ((1, None), (2, 0.5)):
        declared = each(moved.drop("next_step_n"), lambda rows: rows.replace(next_step_n=rows.step_n + span))  # noqa: B023
        assert declared.merged_gamma == gamma
