"""Whatever release 0.1.0 exported is still there, and takes the same arguments."""

import importlib
import json
import pkgutil
from pathlib import Path

import pytest
import released_api

import fastrl_lite
import fastrl_lite.datapipes as dp
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.pipes.stage import Logic, Stage

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "api_0.1.0.json").read_text())


@pytest.mark.parametrize("module", RELEASED["names"])
def test_every_name_imports_from_where_it_did(module):
    expected = set(RELEASED["names"][module])
    if not hasattr(importlib.import_module("torch.utils.data.datapipes.iter"), "RoutedDecoder"):
        expected.discard("RoutedDecoder")
    assert not [name for name in expected if not hasattr(importlib.import_module(module), name)]
    assert expected <= set(released_api.names()[module])


def assert_takes_the_same_calls(now, then, name):
    kept = [parameter for parameter in now if parameter[0] in {old[0] for old in then}]
    assert kept == then, name
    for added in (parameter for parameter in now if parameter not in kept):
        assert added[1] == "KEYWORD_ONLY" and added[2] is not None, f"{name} needs {added[0]}"


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_call_still_binds(name):
    value = pkgutil.resolve_name(name)
    for member, then in RELEASED["signatures"][name].items():
        found = getattr(value, member) if member else value
        if then is not None:
            assert_takes_the_same_calls(released_api.parameters(found), then, f"{name}.{member}")


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_keeps_its_meaning(command):
    now, then = released_api.flags(command), RELEASED["flags"][command]
    assert {flag: now.get(flag) for flag in then} == then
    assert not [flag for flag, (_, _, required) in now.items() if required and flag not in then]


@pytest.mark.parametrize(
    "name",
    [
        "nskip",
        "nstep",
        "firstlast",
        "flatten_nstep",
        "batch_steps",
        "sink",
        "replay",
        "cycle",
        "header",
        "in_memory_cache",
    ],
)
def test_every_pipe_method_is_registered(name):
    assert callable(getattr(fastrl_lite.VectorStepper("CartPole-v1"), name))
    assert list(dp.map.SequenceWrapper([1]).to_iter_datapipe()) == [1]


def test_the_way_to_write_a_pipe_that_the_manual_showed():
    class Numbering(Logic):
        def __init__(self):
            self.count = 0

        def push(self, batch):
            start, self.count = self.count, self.count + len(batch)
            return [batch.replace(row_n=list(range(start, self.count)))]

    @method("number_rows")
    class RowNumberer(Stage):
        def __init__(self, source):
            super().__init__(source, Numbering())

    steppers = (fastrl_lite.VectorStepper(["CartPole-v1"], n=6, rollout_len=2) for _ in range(2))
    loader, resumed = (fastrl_lite.data_loader(stepper.number_rows()) for stepper in steppers)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert fastrl_lite.StepBatch.cat(resumed).row_n.tolist() == [2, 3, 4, 5]


def test_a_subclass_may_keep_attributes_under_the_likely_names(tmp_path):
    """A new property without a setter would make the assignment raise."""
    for place in (fastrl_lite.ReplayBuffer(4), fastrl_lite.open_store(tmp_path / "rows.jsonl")):
        for name in ("schema", "identity", "is_closed"):
            setattr(place, name, "mine")
            assert getattr(place, name) == "mine"


def test_subclasses_keep_their_own_use_of_names_that_came_later():
    class EveryOther(fastrl_lite.SequenceSampler):
        def __init__(self):
            self.before = 2
            super().__init__(3)
            self.base = 2.0

        def draw(self, rows, batch_size, rng):
            return super().draw(rows, batch_size, rng)[:, :: self.before]

    stepper = fastrl_lite.VectorStepper("CartPole-v1", lambda state: 0, n=3)
    stepper.memory = stepper._memory = []
    buffer = fastrl_lite.ReplayBuffer(3, sampler=EveryOther())
    stepper.sink(buffer).run()
    assert buffer.sample(1).step_n.tolist() == [[1, 3]] and buffer.sampler.base == 2
