"""Two Ray actors against two DataLoader workers, on an env of about 0.5 ms a step."""

import logging
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from harness import OURS, Busy, Result, race

from fastrl_lite import RayCollector, VectorStepper, data_loader

ROWS = 4096  # in each timed pass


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
