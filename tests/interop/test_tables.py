"""pandas and TensorDict."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from toy_envs import assert_same_rows, collect, count, vector_stepper

from fastrl_lite import PrioritizedSampler, ReplayBuffer, SequenceSampler, StepBatch
from fastrl_lite.interop.minari.source import MinariSource


def nested_rows():
    state = {
        "pixels": torch.arange(12, dtype=torch.uint8).view(3, 2, 2),
        "pair": (torch.ones(3), {"0": torch.zeros(3)}),
    }
    return StepBatch(
        {"state": state, "id": [2**53 + 1, 2, 3], "half": torch.tensor([0.5, 3e38, 1]).bfloat16(), "on": [True] * 3}
    )


def filled(**options):
    buffer = ReplayBuffer(10, seed=0, **options)
    buffer.extend(collect(vector_stepper([count(5)], 10)))
    return buffer


def test_pandas_keeps_values_and_dtypes():
    rows = nested_rows()
    (buffer := ReplayBuffer(5)).extend(rows)
    for frame in (rows.to_pandas(), buffer.to_pandas()):
        assert list(frame) == ["state.pixels", "state.pair.0", "state.pair.1.0", "id", "half", "on"]
        assert frame.dtypes.astype(str).tolist() == ["object", "float32", "float32", "int64", "float32", "bool"]
        assert (frame.id[0], frame.half.tolist()) == (2**53 + 1, rows.half.tolist())
        assert np.array_equal(np.stack(frame["state.pixels"]), rows.state["pixels"])
        frame["state.pixels"][0][:] = 99
        frame.loc[0, "id"] = 0
    assert_same_rows(rows, nested_rows())
    assert_same_rows(buffer[:], nested_rows())


def test_pandas_takes_odd_batches():
    assert ReplayBuffer(3).to_pandas().shape == StepBatch({}).to_pandas().shape == (0, 0)
    empty = nested_rows()[:0].to_pandas()
    assert (empty.shape, empty.id.dtype) == ((0, 6), np.int64)
    twins = StepBatch({"a.b": [1], "a": {"b": [2]}, "grad": torch.ones(1, 1, requires_grad=True)}).to_pandas()
    assert (list(twins), twins.iloc[0, :2].tolist(), twins.grad[0].shape) == (["a.b", "a.b", "grad"], [1, 2], (1,))
    runs = filled(sampler=SequenceSampler(3)).sample(4)
    assert np.array_equal(np.stack(runs.to_pandas().state), runs.state)


def test_tensordict_round_trips_dicts_and_tuples_without_copying():
    rows = nested_rows()
    td = rows.to_tensordict()
    assert (td.batch_size, td["state"].batch_size) == ((3,), (3,))
    assert td["state", "pixels"].data_ptr() == rows.state["pixels"].data_ptr()
    assert td["state", "pair", "_0"].tolist() == [1, 1, 1]
    for same in (td, td.clone().lock_(), lazy_stack(list(td.unbind(0))), td.flatten_keys("/").unflatten_keys("/")):
        assert_same_rows(StepBatch.from_tensordict(same), rows)
    assert_same_rows(StepBatch.from_tensordict(rows[:0].to_tensordict()), rows[:0])
    assert StepBatch.from_tensordict(StepBatch({}).to_tensordict()).fields == ()


@pytest.mark.parametrize(
    ("sampler", "size"), [(SequenceSampler(3, pad=True), (4, 3)), (PrioritizedSampler(), (4,)), (None, (4,))]
)
def test_samples_have_their_batch_dimensions(sampler, size):
    batch = filled(sampler=sampler).sample(4)
    assert batch.to_tensordict().batch_size == size
    assert_same_rows(StepBatch.from_tensordict(batch.to_tensordict()), batch)
    assert batch.replace(one_a_run=torch.ones(4)).to_tensordict().batch_size == (4,)


def test_what_is_no_batch_of_tensors_is_refused():
    ragged = lazy_stack([TensorDict(a=torch.ones(size)) for size in (1, 2)])
    for td, error, message in [
        ({"a": torch.ones(2)}, TypeError, "must be a TensorDict"),
        (TensorDict(a=torch.ones(2)), ValueError, "no batch dimension"),
        (TensorDict({"a": torch.ones(2), "info": {"name": "x"}}, [2]), TypeError, r"'info\.name' is not a tensor"),
        (lazy_stack([TensorDict(name=name) for name in "xy"]), TypeError, "'name' is not a tensor"),
        (ragged, ValueError, "'a' cannot be read as one tensor"),
    ]:
        with pytest.raises(error, match=message):
            StepBatch.from_tensordict(td)


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("tensordict", "tensordict", lambda: nested_rows().to_tensordict()),
        ("tensordict", "tensordict", lambda: StepBatch.from_tensordict(None)),
        ("matplotlib.figure", "plot", lambda: filled().plot()),
        ("PIL.Image", "plot", lambda: filled().save_gif("never.gif", 0)),
        *((module, "minari", lambda: MinariSource("some-v0")) for module in ("minari", "h5py", "PIL.Image")),
    ],
)
def test_a_missing_library_gives_the_install_command(module, extra, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install .*\[{extra}\]"):
        use()


def test_importing_loads_no_optional_library():
    names = "pandas plots.charts plots.gifs minari.export minari.source torchrl"
    modules = ", ".join(f"fastrl_lite.interop.{name}" for name in names.split())
    optional = "{'matplotlib', 'PIL', 'tensordict', 'minari', 'h5py', 'envpool'}"
    code = f"import sys, {modules}; print({optional} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
