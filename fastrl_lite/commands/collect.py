"""`fastrl-lite collect`."""

import importlib
import operator
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Annotated

from fastrl_lite import _interrupts
from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite._seeding import later_seed
from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.buffers.frames import FRAME_MODES
from fastrl_lite.commands.progress import progress_bar
from fastrl_lite.commands.targets import count_rows_added, open_target
from fastrl_lite.data.display import printable
from fastrl_lite.envs import VectorStepper
from fastrl_lite.pipes import StorageSink
from fastrl_lite.runtime import data_loader
from fastrl_lite.stores import ParquetStorage

_REQUIRED = {"opt": True, "required": True}
_RUNS_KEPT = 1000

Run = dict[str, object]  # the settings of one run of this command, as a buffer's notes keep them


def collect(
    env: str,  # A Gymnasium id, such as CartPole-v1, ALE/Breakout-v5 or my_module:MyEnv-v0
    steps: Annotated[int, _REQUIRED],  # Env steps to take, over all envs
    out: Annotated[str, _REQUIRED],  # A directory, a Redis or database URL, or a .parquet, .jsonl or .db file
    num_envs: int = 1,  # Envs stepped together
    nsteps: int = 1,  # Steps merged into each row
    nskips: int = 1,  # Keep every so many steps, merging in the rewards of the others
    gamma: float = 0.99,  # The discount for merging
    seed: int | None = None,  # Seeds the envs and the random actions, together with the rows that --out has had
    capacity: int | None = None,  # Rows that a new buffer holds (default: --steps)
    policy: str | None = None,  # An agent, as module:callable (default: random actions)
    workers: int = 0,  # Processes to divide the envs among, each with a copy of the policy
    processes: int = 0,  # Processes that only step envs: the policy stays in this one, and acts for all at once
    frames: Annotated[str | None, {"choices": FRAME_MODES}] = None,  # Store each frame of a stack once
    evict: bool = False,  # Allow this run to evict earlier rows
) -> None:
    """Step envs into a buffer or a store, continuing one that exists."""
    for flag, value in (("--steps", steps), ("--num-envs", num_envs), ("--nsteps", nsteps), ("--nskips", nskips)):
        check_int(flag, value)
    check_int("--workers", workers, 0)
    check_int("--processes", processes, 0)
    if workers and processes:
        raise ValueError("--workers and --processes both divide the envs: give one of them")
    check_optional_int("--capacity", capacity)
    check_optional_int("--seed", seed, 0)
    sys.path.insert(0, os.getcwd())  # for the user's own policy or env, as under `python -m`
    agent = None if policy is None else _load_policy(policy)
    rows_before = 0 if seed is None else count_rows_added(out)
    own_seed = later_seed(seed, rows_before) if rows_before else seed  # so that a second run repeats no row
    stepper = VectorStepper(env, agent, num_envs=num_envs, seed=own_seed, n=steps, processes=processes)
    kept_steps = stepper.nskip(nskips, accumulate=True, gamma=gamma) if nskips > 1 else stepper
    rows = kept_steps.nstep(nsteps).firstlast(gamma)
    expected_rows = steps if nskips == 1 else None
    run: Run = {"env": env, "seed": seed, "gamma": gamma, "nsteps": nsteps, "nskips": nskips}

    started = time.perf_counter()
    written = 0
    merged_gamma = gamma if nsteps > 1 or nskips > 1 else None
    opening = open_target(out, steps, gamma=merged_gamma, capacity=capacity, frames=frames, evict=evict)
    with closing(stepper), opening as target:
        earlier_runs = _noted_runs(target) if isinstance(target, ReplayBuffer) else []
        if earlier_runs and (before := earlier_runs[-1].get("env")) != env:
            warnings.warn(f"{target.location} was filled with env {before}, not {env}", stacklevel=2)
        counts: Iterable[int]
        if isinstance(target, ParquetStorage):  # which workers cannot write to
            loader = data_loader(rows, workers)
            counts = map(len, StorageSink(loader, target))
        else:
            counts = loader = data_loader(rows.sink(target).map(len), workers)
        with closing(loader), progress_bar(expected_rows) as bar:
            for count in counts:
                if not written and isinstance(target, ReplayBuffer):  # a run that writes nothing leaves no note
                    target.write_notes({"runs": [*earlier_runs, run][-_RUNS_KEPT:]})
                written += count
                bar.update(count)
                _interrupts.check()
    print(printable(f"wrote {written:,} rows to {target.location} in {time.perf_counter() - started:.1f} s"))


def _load_policy(name: str) -> Callable[..., object]:
    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise ValueError(f"--policy must be module:callable, not {name!r}")
    try:
        policy = operator.attrgetter(attribute)(importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load --policy {name}: {error}") from error
    if not callable(policy):
        raise ValueError(f"--policy {name} is not callable")
    return policy


def _noted_runs(buffer: ReplayBuffer) -> list[Run]:
    """The runs that filled this buffer before. Notes of any other form are ignored."""
    noted = buffer.read_notes().get("runs")
    if not isinstance(noted, list):
        return []
    return [run for run in noted if isinstance(run, dict)]
