"""Two Ray actors against two DataLoader workers, on an env of about 0.5 ms a step. Prints one JSON object.

Run it as `tools/offline python benchmarks/ray_actors.py`.
"""

import json
import logging
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from harness import OURS, Result, race

from fastrl_lite import RayCollector, VectorStepper, data_loader

STEP_SECONDS = 0.0005
ROWS = 8192  # in each timed pass


class Busy(gym.Env):
    """Each step burns half a millisecond of processor time. A sleep would leave room to hide overheads in."""

    observation_space = gym.spaces.Box(-1, 1, (17,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self.steps = 0
        return np.zeros(17, np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        until = time.thread_time() + STEP_SECONDS
        while time.thread_time() < until:
            pass
        self.steps += 1
        return np.zeros(17, np.float32), 1.0, False, self.steps == 200, {}


def rows_a_second(source: Any) -> float:
    began = time.perf_counter()
    got = sum(map(len, source))
    seconds = time.perf_counter() - began
    if got != ROWS:
        raise RuntimeError(f"a pass gave {got} rows, not {ROWS}")
    return ROWS / seconds


def actors() -> list[Result]:
    if subprocess.run([Path(__file__).resolve().parent.parent / "tools" / "offline", "--inside"]).returncode:
        sys.exit(1)  # it has said why
    torch.set_num_threads(1)
    loader = data_loader(VectorStepper([Busy] * 8, seed=0, n=ROWS), num_workers=2)
    rows_a_second(loader)  # its workers fork here, before Ray has any threads
    import ray

    ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    try:
        with RayCollector(VectorStepper([Busy] * 8, seed=0, n=ROWS), num_actors=2) as collector:
            peer = "two DataLoader workers"
            rivals = {OURS: lambda: rows_a_second(collector), peer: lambda: rows_a_second(loader)}
            return race("collect, two Ray actors, 0.5 ms a step", "rows/s", rivals, {peer: 0.85}, rounds=5)
    finally:
        ray.shutdown()
        loader.close()


if __name__ == "__main__":
    print(json.dumps(actors()[0]))
