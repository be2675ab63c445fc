"""`PrioritizedSampler(initial=)`: a new row's priority is one of its fields."""

import contextlib
import math
import re

import numpy as np
import pytest
import torch
from toy_envs import collect, count

from fastrl_lite import (
    NStepSampler,
    PrioritizedSampler,
    ReplayBuffer,
    SampleReader,
    SequenceSampler,
    VectorStepper,
    data_loader,
)


def by_error():
    return PrioritizedSampler(1, 1, initial="error")


def priorities(buffer, field="i"):
    """Of the rows that can be drawn, as multiples of the lowest. With alpha and beta 1, the weights tell them."""
    batch = buffer.sample(3000)
    anchors = batch[field].reshape(len(batch), -1)[:, 0].tolist()
    return {anchor: round(1 / weight, 3) for anchor, weight in zip(anchors, batch.sample_weight.tolist())}


def add(buffer, *errors):
    buffer.extend({"i": buffer.total_added + np.arange(len(errors)), "error": np.array(errors, np.float32)})


def guesses_errors(state):
    return 0, {"error": state % 100 + 1}


def test_a_new_row_takes_its_field_and_keeps_an_update(make_buffer):
    buffer = make_buffer(4, sampler=by_error(), seed=0)
    add(buffer, 1, 0, 3)
    assert priorities(buffer) == {0: 1, 2: 3}
    add(buffer, 5, 2)
    buffer.update_priorities([2, 4], [9, 1])  # row 4 has not been drawn yet
    assert priorities(buffer) == {2: 9, 3: 5, 4: 1}
    add(buffer, 7, 7, 1, 2, 3, 4)
    assert priorities(buffer) == {7: 1, 8: 2, 9: 3, 10: 4}


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
def test_a_bad_value_names_its_row_until_it_is_corrected_or_evicted(make_buffer, bad):
    buffer = make_buffer(3, sampler=by_error(), seed=0)
    add(buffer, 1, 1, 2, bad, 4)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"row 3 .*'error'"):
            buffer.sample(1)
    buffer.update([3], error=[1.0])
    assert priorities(buffer) == {2: 2, 3: 1, 4: 4}
    add(buffer, bad)
    with pytest.raises(ValueError, match="row 5 "):
        buffer.sample(1)
    copy = ReplayBuffer.from_state_dict(buffer.state_dict())
    with pytest.raises(ValueError, match="row 5 "):
        copy.sample(1)
    add(buffer, 1, 2, 3)
    assert priorities(buffer) == {6: 1, 7: 2, 8: 3}


@pytest.mark.parametrize("errors", [[1, -1], [1.0, -1.0], [[1.0], [-1.0]]])
def test_the_call_that_the_error_suggests_corrects_the_row(errors):
    buffer = ReplayBuffer(2, sampler=by_error(), seed=0)
    buffer.extend({"i": [0, 1], "error": np.array(errors)})
    with pytest.raises(ValueError, match="row 1 ") as raised:
        buffer.sample(1)
    eval(re.search(r"buffer\.update\(.*\)", str(raised.value))[0])
    assert priorities(buffer) == {0: 1, 1: 1}


@pytest.mark.parametrize("row", [{"other": [1.0]}, {"error": [[1.0, 2.0]]}, {"error": ["high"]}, {"error": [1j]}])
def test_the_field_must_be_one_number(row):
    buffer = ReplayBuffer(2, sampler=by_error())
    buffer.extend(row)
    with pytest.raises(ValueError, match="'error'"):
        buffer.sample(1)
    with pytest.raises(TypeError, match="initial"):
        PrioritizedSampler(initial=1.0)


@pytest.mark.parametrize("make_buffer", ["shared", "memmap", "redis"], indirect=True)
def test_actors_in_other_processes_set_it(make_buffer):
    buffer = make_buffer(16, sampler=by_error(), seed=0)
    with contextlib.closing(data_loader(VectorStepper([count(4)] * 2, guesses_errors, n=8).sink(buffer), 2)) as loader:
        list(loader)
    assert priorities(buffer, "state") == {0: 1, 1: 2, 2: 3, 3: 4}


@pytest.mark.parametrize("holding", ["memory", "memmap", "redis", "view"], indirect=True)
@pytest.mark.parametrize("wrap", [lambda base: NStepSampler(2, base=base), lambda base: SequenceSampler(2, base=base)])
def test_it_serves_as_a_base(holding, wrap):
    buffer = holding(collect(VectorStepper(count(4), guesses_errors, n=4)), wrap(by_error()))
    last = {3: 4} if isinstance(buffer.sampler, NStepSampler) else {}  # no run starts there
    assert priorities(buffer, "state") == {0: 1, 1: 2, 2: 3} | last


def test_a_reopened_buffer_keeps_updates_and_reads_the_rows_since(tmp_path):
    with ReplayBuffer(8, tmp_path, sampler=by_error()) as buffer:
        add(buffer, 1, 2)
        buffer.update_priorities([1], [5])
        add(buffer, 3)
    with ReplayBuffer.open(tmp_path, seed=0) as buffer:
        assert buffer.sampler.initial == "error"
        assert priorities(buffer) == {0: 1, 1: 5, 2: 3}


def test_a_resumed_reader_draws_the_same():
    def loader():
        buffer = ReplayBuffer(8, sampler=by_error(), seed=0)
        add(buffer, 1, 0, 3, 9)
        return data_loader(SampleReader(buffer, 16, 4))

    first, resumed = loader(), loader()
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert torch.equal(collect(resumed).i, collect(batches).i)


def test_a_view_inherits_priorities_and_reads_those_of_rows_that_join():
    whole = ReplayBuffer(8, sampler=by_error())
    whole.extend({"i": range(5), "error": [7.0, 1, 2, 3, -1], "episode_id": [0, 1, 0, 1, 0], "step_n": [1, 1, 2, 2, 3]})
    whole.update([4], error=[4.0])
    assert priorities(whole.view([1], sampler=PrioritizedSampler(1, 1), seed=0)) == {1: 1, 3: 3}
    view = whole.view([1], sampler=by_error(), seed=0)
    view.update_priorities([3], [5])
    whole.update([2], episode_id=[1])
    assert priorities(view) == {1: 1, 2: 2, 3: 5}
    whole.extend({"i": [5], "error": [-1.0], "episode_id": [1], "step_n": [3]})
    with pytest.raises(ValueError, match="row 5 "):
        view.sample(1)
