"""The compiled packer gives the bytes that the general conversion does, and leaves all errors to it."""

import numpy as np
import pytest
import torch

from fastrl_lite import SimpleStep, StepBatch
from fastrl_lite.data.arrays import row_arrays
from fastrl_lite.data.convert import to_rows
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.values import NUMPY_DTYPES, TORCH_DTYPES

SIGNALLING_NAN = np.array(0x7F800001, np.uint32).view(np.float32)[()]
NUMBERS = [0, 1, -1, True, 255, 256, 2**24, 2**24 + 1, 2**53 + 1, 2**63, 2**64, 10**400, 0.5, 1.0, -0.0, 0.1, 1e-50]
NUMBERS += [1e39, 3.4028235e38, 3.4028236e38, float("inf"), float("nan"), SIGNALLING_NAN, 1j, None, "1", np.bool_(True)]
NUMBERS += [np.int8(-3), np.uint64(2**64 - 1), np.int64(2**24 + 1), np.float16(0.5), np.float32(0.1), np.float64(0.1)]
DTYPES = list(NUMPY_DTYPES)


def pick(choices, rng):
    return choices[rng.integers(len(choices))]


def zeros(dtype, shape):
    return torch.zeros(shape, dtype=TORCH_DTYPES[dtype])


def value_for(dtype, shape, rng):
    if not shape and rng.random() < 0.7:
        return pick(NUMBERS[:4] if rng.random() < 0.4 else NUMBERS, rng)
    if rng.random() < 0.1:
        dtype = pick(DTYPES, rng)
    if rng.random() < 0.05:
        shape = pick([(), (1,), shape[::-1], (*shape, 1)], rng)
    array = np.asarray(rng.integers(2, size=shape)).astype(NUMPY_DTYPES[dtype])
    forms = [array, np.array(array, order="F"), torch.tensor(array), array.astype(array.dtype.newbyteorder())]
    forms += [array[::-1], torch.tensor(array).movedim(0, -1).contiguous().movedim(-1, 0)] if shape else []
    forms += [torch.tensor(array).requires_grad_()] if "float" in dtype and dtype != "bfloat16" else [array.tolist()]
    return array if rng.random() < 0.5 else pick(forms, rng)


def nest(values, is_nested):
    a, b, c = values
    return {"a": {"x": a, "y": (b,)}, "c": c} if is_nested else {"a": a, "b": b, "c": c}


def test_both_paths_agree_on_random_rows():
    rng, quick, refused = np.random.default_rng(0), 0, 0
    for _ in range(400):
        leaves = [(pick(DTYPES, rng), pick([(), (), (3,), (2, 3), (0,)], rng)) for _ in range(3)]
        is_nested = rng.random() < 0.3
        schema = to_rows(nest([zeros(*leaf) for leaf in leaves], is_nested), single=True).schema
        for _ in range(25):
            row = nest([value_for(*leaf, rng) for leaf in leaves], is_nested)
            row = dict(reversed(row.items())) if rng.random() < 0.5 else row
            record = schema.packer.pack(row)
            try:
                expected = Rows.from_arrays(row_arrays([row], schema), schema).records.tobytes()
            except (TypeError, ValueError, OverflowError):
                expected = None
            assert record in (None, expected), (leaves, row)
            quick += record is not None
            refused += expected is None
    assert quick > 1000 and refused > 1000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": 0.5}, "action"),
        ({"reward": 1e39}, "reward"),
        ({"state": {"x": np.zeros(3, np.float32)}}, "state.x"),
        ({"state": {"x": np.zeros(2, np.float32), "y": 1}}, "state.y"),
        ({"extra": 1}, "extra"),
    ],
)
def test_a_bad_row_is_named_and_stores_nothing(make_buffer, change, message):
    row = {"state": {"x": np.zeros(2, np.float32)}, "action": 1, "reward": 1.0}
    buffer = make_buffer(4)
    buffer.add(row)
    with pytest.raises(ValueError, match=message):
        buffer.add(row | change)
    assert buffer.total_added == 1


@pytest.mark.parametrize("as_row", [dict, lambda **row: SimpleStep.from_record(*SimpleStep(row).to_record())])
def test_rows_added_one_at_a_time_go_round_the_ring(make_buffer, as_row):
    buffer, state = make_buffer(3), np.zeros(2, np.float32)
    for number in range(8):
        state[:] = number
        buffer.add(as_row(state=state, number=number))
        assert buffer["number"].tolist() == buffer["state"][:, 1].tolist() == list(range(number + 1))[-3:]


def packed(**columns):
    return StepBatch.from_rows(StepBatch(columns).to_rows())


def test_packed_batches_of_any_size_go_round_the_ring(make_buffer):
    rng, buffer, added = np.random.default_rng(0), make_buffer(7), 0
    for count in [1, *rng.integers(17, size=60)]:
        numbers = np.arange(added, added + count)
        batch = packed(number=numbers, state=np.stack([numbers, -numbers], axis=1))
        buffer.extend(batch)
        added += count
        assert buffer["number"].tolist() == (-buffer["state"][:, 1]).tolist() == list(range(added))[-7:]
    assert buffer.total_added == added


def test_a_packed_batch_that_differs_from_the_stored_rows_is_checked(make_buffer):
    buffer = make_buffer(8)
    buffer.extend(packed(a=[1], b=[2]))
    buffer.extend(packed(b=[4], a=[3]))
    changed = packed(a=[0], b=[6])
    changed.a += 5
    buffer.extend(changed)
    sequences = StepBatch.from_rows(packed(a=[7, 7], b=[8, 8]).to_rows()[np.array([[0, 1]])])
    for bad in (packed(a=[0.5], b=[1]), packed(b=[1]), sequences):
        with pytest.raises(ValueError, match="'a'"):
            buffer.extend(bad)
    assert buffer["a"].tolist() == [1, 3, 5] and buffer["b"].tolist() == [2, 4, 6]
