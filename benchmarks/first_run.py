"""The first collection and draw on a machine, which compile their kernels, against importing torch."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

ROUNDS = 3


def cost_in_torch_imports() -> float:
    """Processor time, in a process that has imported nothing yet. Importing the library counts against it."""
    start = time.process_time()
    import torch  # noqa: F401

    torch_import = time.process_time() - start
    from fastrl_lite import ReplayBuffer, VectorStepper

    with tempfile.TemporaryDirectory() as directory, ReplayBuffer(10_000, directory) as buffer:
        VectorStepper("CartPole-v1", num_envs=8, seed=0, n=1000).nstep(3).firstlast().sink(buffer).run()
        batch = buffer.sample(256)
        _ = batch.state, batch.action, batch.reward, batch.next_state, batch.discount
    return (time.process_time() - start - torch_import) / torch_import


def compiling() -> Iterator[dict]:
    from harness import result

    ratios = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"NUMBA_CACHE_DIR": empty}
            ratios.append(float(subprocess.check_output([sys.executable, __file__], env=environment)))
    yield result(
        "first collection and draw, with compiling",
        "processor time of import torch",
        statistics.median(ratios),
        at_most=2.5,
    )


if __name__ == "__main__":
    print(cost_in_torch_imports())
