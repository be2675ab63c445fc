"""The first collection and draw of a process, against importing torch."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

ROUNDS = 5


def costs_in_torch_imports() -> tuple[float, float]:
    """The processor time of importing the library, and of its first work, in a process that has imported nothing."""
    start = time.process_time()
    import torch  # noqa: F401

    torch_imported = time.process_time()
    from fastrl_lite import ReplayBuffer, VectorStepper

    imported = time.process_time()
    with tempfile.TemporaryDirectory() as directory, ReplayBuffer(10_000, directory) as buffer:
        VectorStepper("CartPole-v1", num_envs=8, seed=0, n=1000).nstep(3).firstlast().sink(buffer).run()
        batch = buffer.sample(256)
        _ = batch.state, batch.action, batch.reward, batch.next_state, batch.discount
    unit = torch_imported - start
    return (imported - torch_imported) / unit, (time.process_time() - imported) / unit


def first_collection() -> Iterator[dict]:
    from harness import result

    rounds = [subprocess.check_output([sys.executable, __file__]).split() for _ in range(ROUNDS)]
    importing, collecting = (statistics.median(map(float, costs)) for costs in zip(*rounds))
    yield result("import fastrl_lite, after torch", "processor time of import torch", importing)
    yield result("first collection and draw", "processor time of import torch", collecting, at_most=0.1)


if __name__ == "__main__":
    print(*costs_in_torch_imports())
