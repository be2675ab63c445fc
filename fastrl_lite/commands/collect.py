"""`fastrl-lite collect`."""

import importlib
import operator
import os
import sys
import time
import warnings
from contextlib import closing
from typing import Annotated, Any

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.buffers.frames import FRAME_MODES
from fastrl_lite.commands.places import open_target, progress_bar
from fastrl_lite.envs import VectorStepper
from fastrl_lite.loader import data_loader

_REQUIRED = {"opt": True, "required": True}
_RUNS_KEPT = 1000


def collect(
    env: str,  # A Gymnasium id, such as CartPole-v1, ALE/Breakout-v5 or my_module:MyEnv-v0
    steps: Annotated[int, _REQUIRED],  # Env steps to take, over all envs
    out: Annotated[str, _REQUIRED],  # A directory, a Redis or database URL, or a .jsonl or .db file
    num_envs: int = 1,  # Envs stepped together
    nsteps: int = 1,  # Steps merged into each row
    nskips: int = 1,  # Keep every so many steps, merging in the rewards of the others
    gamma: float = 0.99,  # The discount for merging
    seed: int | None = None,  # Seeds the envs and the random actions
    capacity: int | None = None,  # Rows that a new buffer holds (default: --steps)
    policy: str | None = None,  # An agent, as module:callable (default: random actions)
    workers: int = 0,  # Processes to divide the envs among
    frames: Annotated[str | None, {"choices": FRAME_MODES}] = None,  # Store each frame of a stack once
    evict: bool = False,  # Allow this run to evict earlier rows
) -> None:
    """Step envs into a buffer or a store, continuing one that exists."""
    for flag, value in (("--steps", steps), ("--num-envs", num_envs), ("--nsteps", nsteps), ("--nskips", nskips)):
        check_int(flag, value)
    check_int("--workers", workers, 0)
    check_optional_int("--capacity", capacity)
    sys.path.insert(0, os.getcwd())  # for the user's own policy or env, as under `python -m`
    stepper = VectorStepper(env, policy and _load_policy(policy), num_envs=num_envs, seed=seed, n=steps)
    pipe = stepper.nskip(nskips, accumulate=True, gamma=gamma) if nskips > 1 else stepper
    pipe = pipe.nstep(nsteps).firstlast(gamma)
    run = {"env": env, "seed": seed, "gamma": gamma, "nsteps": nsteps, "nskips": nskips}
    started, written = time.perf_counter(), 0
    with closing(stepper), open_target(out, steps, capacity, frames, evict) as target:
        earlier = _earlier_runs(target, run)
        counts = data_loader(pipe.sink(target).map(len), workers)
        with closing(counts), progress_bar(steps if nskips == 1 else None) as bar:
            for count in counts:
                if not written and isinstance(target, ReplayBuffer):
                    target._ring.notes(runs=[*earlier, run][-_RUNS_KEPT:])
                written += count
                bar.update(count)
    print(f"wrote {written:,} rows to {target.location} in {time.perf_counter() - started:.1f} s")


def _load_policy(name: str) -> Any:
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


def _earlier_runs(target: Any, run: dict[str, Any]) -> list[dict[str, Any]]:
    """The runs that filled a buffer before, with a warning where this one does not suit them."""
    noted = target._ring.notes().get("runs") if isinstance(target, ReplayBuffer) else None
    runs = [earlier for earlier in noted if isinstance(earlier, dict)] if isinstance(noted, list) else []
    if run["seed"] is not None and any(earlier.get("seed") == run["seed"] for earlier in runs):
        warnings.warn(f"seed {run['seed']} was used for {target.location} before, so rows may repeat", stacklevel=2)
    for key in ("env", "gamma"):
        if runs and runs[-1].get(key) != run[key]:
            warnings.warn(f"{target.location} was filled with {key} {runs[-1].get(key)}, not {run[key]}", stacklevel=2)
    return runs
