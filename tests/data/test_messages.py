"""What people try first either works, or says what to do."""

import dataclasses
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from toy_envs import assert_same_rows

from fastrl_lite import (
    FileStorage,
    QueueStorage,
    ReplayBuffer,
    SimpleStep,
    SQLExperienceStorage,
    StepBatch,
    StorageSink,
    VectorStepper,
)


def nested_rows():
    state = {"pixels": torch.arange(24, dtype=torch.uint8).view(3, 2, 4), "hand": (torch.ones(3), torch.zeros(3, 1))}
    ids = [2**62 + 1, 2, 3]
    return StepBatch({"state": state, "id": ids, "exact": np.full(3, 0.1), "done": [True, False, True]})


@pytest.mark.parametrize(("noun", "name"), [("batch", "reward"), ("batch", "advantage"), ("step", "reward")])
def test_assigning_to_a_field_points_at_replace(noun, name):
    batch = StepBatch.stack([{"reward": 1.0}])
    rows = batch if noun == "batch" else batch[0]
    with pytest.raises(AttributeError, match=rf"{noun} = {noun}\.replace\({name}=\.\.\.\)"):
        setattr(rows, name, torch.zeros(1))
    rows.reward *= 2
    assert rows.reward.sum() == 2 and rows.fields == ("reward",)


def test_every_standard_field_of_a_step_points_at_replace():
    step = next(iter(VectorStepper(["CartPole-v1"], n=1)))[0]
    for name in (*step.fields, "image"):
        with pytest.raises(AttributeError, match=rf"replace\({name}="):
            setattr(step, name, 0)


def test_a_step_shows_only_the_fields_that_it_has():
    step = SimpleStep(reward=1.0, advantage=2.0)
    assert {"reward", "advantage", "replace"} <= set(dir(step)) and "image" not in dir(step)
    with pytest.raises(AttributeError, match="this step has no field 'image'"):
        _ = step.image


@pytest.mark.parametrize("base", [StepBatch, SimpleStep])
@pytest.mark.parametrize("name", ["tag", "reward", "image"])
def test_a_subclass_keeps_attributes_of_its_own(base, name):
    class Tagged(base):
        pass

    rows = Tagged({"reward": [1.0]})
    setattr(rows, name, "mine")
    assert (getattr(rows, name), rows.fields, rows["reward"].tolist()) == ("mine", ("reward",), [1])
    assert name in dir(rows)
    delattr(rows, name)
    assert rows.reward.tolist() == [1] and hasattr(rows, name) == (name == "reward")
    with pytest.raises(AttributeError):
        delattr(rows, name)


@pytest.mark.parametrize("base", [StepBatch, SimpleStep])
def test_a_subclass_decides_what_a_standard_name_gives(base):
    class Mixin:
        discount = property(lambda self: "the mixin's")

    class Scaled(base, Mixin):
        def __getattr__(self, name):
            return super().__getattr__(name) / 2

    rows = Scaled({"state": [1.0], "discount": [1.0]})
    assert (rows.state.tolist(), rows.discount) == ([0.5], "the mixin's")


@pytest.mark.parametrize("count", [1, 2])
def test_a_reversed_column_is_taken(count):
    assert StepBatch({"x": np.arange(count)[::-1]}).x.tolist() == list(range(count))[::-1]


def test_a_subclass_of_a_step_may_be_a_dataclass():
    @dataclasses.dataclass
    class Noted(SimpleStep):
        reward: float
        note: str

    assert Noted(1.0, "mine").reward == 1


@pytest.mark.parametrize("kind", ["buffer", "file", "sqlite", "queue"])
def test_a_dataframe_comes_back_as_the_same_rows(kind, tmp_path):
    place = {
        "buffer": lambda: ReplayBuffer(9),
        "file": lambda: FileStorage(tmp_path / "a.jsonl"),
        "sqlite": lambda: SQLExperienceStorage(tmp_path / "a.db"),
        "queue": lambda: QueueStorage(9),
    }[kind]()
    rows = nested_rows()
    frame = rows.to_pandas()
    (place.extend if kind == "buffer" else place.write)(frame)
    assert StorageSink([frame[:0], frame[~frame.done]], place).run() == 1
    assert_same_rows(StepBatch.cat(place.scan(9)), rows[[0, 1, 2, 1]])


def test_a_buffer_says_what_a_dataframe_cannot():
    rows = StepBatch({"a.b": torch.tensor([0.3]).bfloat16(), "c": {"0": [1]}})
    buffer = ReplayBuffer(9, seed=0)
    buffer.extend(rows)
    buffer.extend(buffer.sample(1).to_pandas())
    assert_same_rows(buffer[1:], rows)


def test_a_dataframe_made_by_hand():
    columns = {"x": pd.array([1, 2], "Int64"), "x.y": pd.Categorical([3, 4]), "state": [[0.5, 1], [2, 3]]}
    buffer = ReplayBuffer(9)
    buffer.extend(pd.DataFrame(columns, index=[7, 3]))
    assert_same_rows(buffer[:], StepBatch({"x": [1, 2], "x.y": [3, 4], "state": [[0.5, 1], [2, 3]]}))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"name": ["a", 1]}), "row 1 of field 'name' is of type int, where text"),
        (pd.DataFrame({"state": [np.ones(1), np.ones(2)]}), "'state' has rows of different shapes"),
        (pd.DataFrame([[1, 2]]), "named by strings, not 0"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "several columns named 'a'"),
    ],
)
def test_a_dataframe_that_cannot_be_rows(frame, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ReplayBuffer(9).extend(frame)


def test_importing_on_windows_says_what_to_use():
    code = "import importlib.metadata, sys; sys.platform = 'win32'; import fastrl_lite"
    last_line = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: fastrl_lite is not supported on Windows") and "WSL" in last_line
