"""What the tests of samplers share."""

import numpy as np
import torch
from toy_envs import collect, count, vector_stepper

from fastrl_lite import Ragged, Sampler, StepBatch


class At(Sampler):
    """A base that gives these positions in turn, each with itself as its weight."""

    def __init__(self, *positions):
        self.positions = positions

    def draw(self, rows, batch_size, rng):
        positions = np.resize(self.positions, batch_size)
        return rows.first + positions, {"sample_weight": positions.astype(np.float32)}


def counted(envs, steps):
    """Rows of `Count`, with each state as a stack of one frame, so that any back end takes them."""
    return stacked(collect(vector_stepper(envs, steps)))


def stacked(rows):
    return rows.replace(state=rows.state[:, None], next_state=rows.next_state[:, None])


def states(batch):
    return batch.state.squeeze(-1).tolist()


def mixed_rows(rng):
    """Rows of two writers with two envs each, interleaved at random, and a few of them missing."""
    streams = []
    for writer in range(2):
        envs = [count(rng.integers(1, 9, 3).tolist(), rng.choice(["terminated", "truncated"])) for _ in range(2)]
        rows = counted(envs, 24)
        offset = 10_000 * (1 + 2 * writer + rows.env_id[:, None])
        streams.append(rows.replace(state=rows.state + offset, next_state=rows.next_state + offset))
    writers = rng.permutation(np.repeat([0, 1], 48))
    rows = StepBatch.cat(streams)[np.argsort(np.argsort(writers, kind="stable"))]
    return rows[rng.random(len(rows)) > 0.05]


def robot_rows():
    """Three episodes of four steps, with wide and narrow arrays, a tuple, text and a ragged field."""
    rng, at = np.random.default_rng(0), np.arange(12)
    pixels, joints = rng.integers(250, size=(15, 3, 20, 20), dtype=np.uint8), rng.random((15, 2), np.float32)

    def observe(at):
        arms = torch.tensor(joints[at]).bfloat16(), at.astype(np.uint16)
        return {"pixels": pixels[at], "joints": joints[at], "target": -joints[at], "arms": arms}

    columns = {"state": observe(at + at // 4), "action": rng.random((12, 2), np.float32)}
    columns |= {"next_state": observe(at + at // 4 + 1), "task": [f"lift {'é' * row}" for row in at]}
    columns |= {"tokens": Ragged([np.arange(row % 5) for row in at]), "reward": at.astype(np.float32)}
    columns |= {"discount": np.ones(12, np.float32), "truncated": at % 4 == 3, "episode_id": at // 4}
    return StepBatch(columns | {"step_n": at % 4 + 1, "next_step_n": at % 4 + 2})
