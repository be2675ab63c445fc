"""`prefetch` of compressed Breakout rows, beside a learner that takes as long as the draw."""

import statistics
from collections.abc import Iterator

import torch
from atari import make_envs
from harness import OURS, Result, memmap, race, repeating, timed

from fastrl_lite import SampleReader, VectorStepper

BATCHES = 30


def beside_a_learner() -> Iterator[Result]:
    weights = torch.randn(384, 384)
    with memmap(4_000, frames="compress") as buffer:
        VectorStepper(make_envs, seed=0, n=4_000).nstep(3).firstlast().sink(buffer).run()
        draws, layers = repeating(lambda: buffer.sample(256), 5), repeating(lambda: weights @ weights, 20)
        depth = round(statistics.median(layers() / draws() for _ in range(5)))

        def train(batches):
            for _ in batches:
                for _ in range(depth):
                    weights @ weights

        reader = SampleReader(buffer, 256, BATCHES)
        rivals = {
            OURS: lambda: timed(lambda: train(reader.prefetch()), BATCHES),
            "no prefetch": lambda: timed(lambda: train(reader), BATCHES),
        }
        work = 'prefetch 256 of Breakout, "compress", beside a learner'
        yield from race(work, "batches/s", rivals, {"no prefetch": 1.5}, rounds=5)
