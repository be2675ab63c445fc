"""The methods of pipes and loaders: their types, what they give, `len` and `profile`."""

import inspect
import itertools
import os
import subprocess
import sys
import time
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pytest
import torchdata.nodes as tn
from torch.utils.data.datapipes import iter as torch_pipes  # noqa: TID251
from toy_envs import collect, count, single_stepper, table, vector_stepper
from user_pipes import Delay, Passing

import fastrl_lite as fl
import fastrl_lite.datapipes as dp

pytestmark = pytest.mark.filterwarnings("ignore:.*Lambda|.*Local function|This DataLoader will create")

ENVS = [count(4), count(7), count(9)]
USERS_CHAIN = """
import fastrl_lite as fl

steps = fl.VectorStepper("CartPole-v1", num_envs=2)
rows: int = steps.nstep(3).firstlast(0.9).map(str).batch(2).sink(fl.ReplayBuffer(9)).run()
left, right = fl.data_loader(steps, 2).on_episode(print).rollouts(8, count=2).fork(2)
steps.nstep("3")  # wrong
steps.nstep(3).firstlast(gama=0.9)  # wrong
left.zip(right).header(2.5)  # wrong
fl.data_loader(steps).sink("buffer")  # wrong
steps.shuffle(9)  # wrong
"""
# Our types and those of torch's datapipes are all that bear on the chain. The rest would take a minute to read.
MYPY_CONFIG = """
[mypy]
follow_imports_for_stubs = True
ignore_missing_imports = True
[mypy-fastrl_lite.*,torch,torch.utils,torch.utils.data.*,torchdata.stateful_dataloader.*]
follow_imports = silent
ignore_errors = True
[mypy-PACKAGES]
follow_imports = skip
"""


def test_mypy_finds_a_wrong_argument_in_a_users_chain(tmp_path):
    (script := tmp_path / "chain.py").write_text(USERS_CHAIN)
    others = {name for name in packages_distributions() if name.isidentifier()}
    others -= {"fastrl_lite", "typing_extensions", "mypy_extensions", *sys.stdlib_module_names}
    config = tmp_path / "mypy.ini"
    config.write_text(MYPY_CONFIG.replace("PACKAGES", ",".join(f"{name}.*" for name in others)))
    command = [sys.executable, "-m", "mypy", "--config-file", config, "--cache-dir", os.devnull, script]
    output = subprocess.run(command, cwd=Path(fl.__file__).parents[1], capture_output=True, text=True).stdout
    found = {int(line.split(":")[1]) for line in output.splitlines() if "chain.py" in line and ": error:" in line}
    assert found == {at for at, line in enumerate(USERS_CHAIN.splitlines(), 1) if line.endswith("# wrong")}, output


def test_each_method_is_documented_and_takes_the_arguments_of_its_class():
    methods = {
        name: method for name, method in inspect.getmembers(fl.Stage, inspect.isfunction) if "Methods" in repr(method)
    }
    assert {"nstep", "sink", "map", "demux", "sharding_filter"} < set(methods)
    for name, method in methods.items():
        built = method.__annotations__["return"].rpartition(".")[2]
        kind = {"fork": dp.iter.Forker, "demux": dp.iter.Demultiplexer}.get(name)
        kind = kind or (getattr(fl, built, None) or getattr(dp.iter, built)).__init__
        ours, theirs = (list(inspect.signature(f).parameters.values()) for f in (method, kind))
        named = [(p.name, p.default) for p in ours[1:] if p.kind is not p.VAR_POSITIONAL]
        assert named == [(p.name, p.default) for p in theirs[1 + (name not in ("fork", "demux")) :]], name
        assert method.__doc__ and getattr(type(fl.data_loader([])), name) is method


def joined(source, join):
    even, odd = source.demux(2, lambda x: None if x == 4 else x % 2, drop_none=True)
    left, right = even.fork(2, copy="deep")
    return getattr(left, join)(right.map(str), odd)


AS_TORCH = {
    "columns": lambda p: p.map(lambda x: {"a": x, "b": 1}).map(max, ["a", "b"]).map(str, "a", "c"),
    "tuples": lambda p: p.map(lambda x: (x, 2)).map(pow, (0, 1), -1).filter(lambda x: x > 3, input_col=2),
    "batch": lambda p: p.batch(2).batch(3, drop_last=True).unbatch(2).batch(4).collate().map(lambda x: x.tolist()),
    "zip": lambda p: joined(p, "zip"),
    "mux": lambda p: joined(p, "mux"),
    "concat": lambda p: joined(p, "concat"),
    "shuffle": lambda p: p.batch(2).shuffle(buffer_size=4, unbatch_level=1).set_seed(3),
}


@pytest.mark.parametrize("name", AS_TORCH)
def test_they_give_what_torchs_give_also_with_a_break_after_each_item(name):
    expected = list(AS_TORCH[name](torch_pipes.IterableWrapper(range(11))))
    whole, broken = (AS_TORCH[name](dp.iter.IterableWrapper(range(11))) for _ in range(2))
    assert list(whole) == [next(iter(broken)) for _ in expected] == expected


@pytest.mark.parametrize("before", [lambda pipe: pipe, Passing, fl.data_loader])
def test_a_break_after_each_item_of_a_batch_loses_no_step(before):
    pipe = before(single_stepper([count(99)])).batch(10).unbatch()
    assert [int(next(iter(pipe)).step_n) for _ in range(12)] == list(range(1, 13))


def test_a_header_starts_a_list_again_and_lets_a_stepper_go_on():
    numbers = dp.iter.IterableWrapper(range(99)).batch(4).unbatch().cycle().header(3)
    steps = single_stepper([count(99)]).batch(4).unbatch().header(3)
    assert [list(numbers), list(numbers)] == [[0, 1, 2]] * 2
    assert collect([*steps, *steps]).step_n.tolist() == [1, 2, 3, 4, 5, 6]


def test_it_imports_without_the_pipes_of_torch_that_it_does_not_use():
    script = (
        "import torch.utils.data.datapipes.iter as it; del it.StreamReader, it.Grouper, it.FileOpener\n"
        "import fastrl_lite.datapipes as dp; assert dp.iter.FileLister is it.FileLister\n"
        "items = iter(dp.iter.Mapper(range(3), str)); next(items)"  # and a pass that is left open ends in silence
    )
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stderr == b""


def filled():
    buffer = fl.ReplayBuffer(99)
    vector_stepper(ENVS, 7).sink(buffer).run()
    return buffer


def dataset():
    numbers = np.arange(20, dtype=np.float32)
    columns = {"observations": numbers, "actions": numbers, "rewards": numbers, "next_observations": numbers + 1}
    return fl.DatasetReader(columns | {"terminals": numbers % 5 == 4, "timeouts": numbers < 0}, 3)


SIZED = {
    "steps": lambda: single_stepper(ENVS, 5).nstep(3).firstlast().map(len),
    "batches": lambda: fl.VectorStepper(["CartPole-v1"] * 3, n=50, rollout_len=4).scale_rewards(),
    "batch_steps": lambda: fl.VectorStepper("CartPole-v1", num_envs=3, n=50).nstep(3).firstlast().batch_steps(8),
    "drop_last": lambda: vector_stepper(ENVS, 9).batch_steps(4, drop_last=True).batch(2),
    "block": lambda: fl.GymTransformBlock(None, nsteps=2, nskips=2, bs=4, n=31)(ENVS),
    "header": lambda: single_stepper(ENVS[:1]).header(5),
    "samples": lambda: fl.SampleReader(filled(), 4, count=5),
    "lists": lambda: dp.iter.IterableWrapper(range(7)).cycle(2).shuffle().concat([1]).zip(range(99)).sharding_filter(),
}


@pytest.mark.parametrize("name", SIZED)
def test_len_is_the_items_of_a_pass(name):
    for pipe in (SIZED[name](), fl.data_loader(SIZED[name]()), fl.data_loader(SIZED[name](), 2)):
        assert len(pipe) == sum(1 for _ in pipe) == len(pipe) > 0


def test_len_of_what_runs_in_one_process():
    rollouts = fl.data_loader(fl.VectorStepper(ENVS), 2).rollouts(6, count=3).gae(lambda state: state)
    for pipe in (
        rollouts,
        dataset(),
        fl.data_loader(range(7), batch_size=2),
    ):
        assert len(pipe) == sum(1 for _ in pipe) == len(pipe) > 0


@pytest.mark.parametrize(
    "build",
    [
        lambda: fl.VectorStepper(ENVS).batch_steps(4),
        lambda: fl.VectorStepper("CartPole-v1", num_envs=3, n=50, rollout_len=4),
        lambda: single_stepper(ENVS, 5).filter(bool),
        lambda: single_stepper(ENVS, 5).nskip(2),
        lambda: vector_stepper(ENVS, 5).map(lambda rows: rows[1:]).batch_steps(2),
        lambda: Delay(range(3)),
        lambda: fl.SampleReader(filled(), 4),
    ],
)
def test_an_unknown_len_is_a_type_error(build):
    for pipe in (build(), fl.data_loader(build())):
        with pytest.raises(TypeError, match="len"):
            len(pipe)
        assert pipe


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["steps", "lists"])
def test_a_trainer_that_stops_at_len_gets_whole_passes_also_after_a_resume(name, workers):
    loader, resumed = (fl.data_loader(SIZED[name](), workers) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    wanted = [len(loader) - 1, len(loader), len(loader)]
    assert [len(list(itertools.islice(resumed, most))) for most in wanted] == wanted


def test_profile_charges_each_pipe_its_own_time(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(seconds, answer=None):
        def spend(item):
            clock[0] += seconds
            return item if answer is None else answer

        return spend

    steps = single_stepper([count(99)], None, taking(3, 0)).map(taking(2)).zip(range(99)).map(taking(5))
    found = steps.profile(items=10)
    assert list(found.columns) == ["pipe", "seconds", "share"]
    assert sorted(map(tuple, found.values.tolist())) == [
        ("GymStepper: agent", 30, 0.3),
        ("GymStepper: envs", 0, 0),
        ("Mapper", 20, 0.2),
        ("Mapper", 50, 0.5),
        ("Zipper", 0, 0),
        ("iterable", 0, 0),
    ]
    assert int(next(iter(steps))[0].step_n) == 11


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("prefetch", [False, True])
def test_a_loader_resumes_inside_a_pipeline_of_torchdata_nodes(workers, prefetch):
    def build():
        loader = fl.data_loader(vector_stepper(ENVS, 9, seed=0).nstep(2).firstlast().batch_steps(4), workers)
        node = tn.Mapper(tn.IterableWrapper(loader), table)
        return tn.Loader(tn.Prefetcher(node, 2) if prefetch else node)

    first, resumed = build(), build()
    before = list(itertools.islice(first, 3))
    resumed.load_state_dict(first.state_dict())
    assert before + list(resumed) == list(build())
