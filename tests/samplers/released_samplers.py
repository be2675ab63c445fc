"""The runs behind `fixtures/samplers_v2.pt`. Commit 81447c2 wrote it, by running this file with the fixture's path."""

import itertools
import sys

import numpy as np
import torch

from fastrl_lite import (
    EpochSampler,
    HindsightSampler,
    NStepSampler,
    PrioritizedSampler,
    ReplayBuffer,
    SequenceSampler,
    StepBatch,
    UniformSampler,
)


def near(achieved, desired, info):
    return -np.abs(achieved - desired).sum(-1)


BASES = {"uniform": UniformSampler, "priorities": lambda: PrioritizedSampler(0.7, 0.5), "epochs": EpochSampler}
KINDS = {
    "alone": lambda base: base,
    "n-step": lambda base: NStepSampler(3, 0.5, base=base),
    "runs": lambda base: SequenceSampler(3, base=base),
    "streams": lambda base: SequenceSampler(3, True, before=1, edge="repeat", cross_episodes=True, base=base),
    "hindsight": lambda base: HindsightSampler(near, None, achieved="at", desired="goal", base=base),
}
CASES = [*itertools.product(KINDS, BASES), ("runs", "none"), ("n-step", "none")]


def make_sampler(kind, base):
    return KINDS[kind](BASES[base]() if base in BASES else None)


def rows_between(start, stop):
    """Those of two envs, with episodes of 5 steps."""
    key = np.arange(start, stop)
    (episode, step), env = np.divmod(key // 2, 5), key % 2
    at = key.astype(np.float32)[:, None]
    ids = {"env_id": env, "episode_id": 100 * env + episode, "step_n": step + 1}
    states = {"state": {"at": at, "goal": -at}, "next_state": {"at": at + 2, "goal": -at}}
    ends = {"terminated": step == 4, "truncated": step < 0, "discount": (step < 4).astype(np.float32)}
    return StepBatch(ids | states | ends | {"reward": at[:, 0] % 7})


def train(buffer, start, stop):
    """Add, sample and update in turn. Returns the keys, rewards and weights that were drawn."""
    found = []
    for first in range(start, stop, 10):
        buffer.extend(rows_between(first, first + 10))
        batch = buffer.sample(6)
        found += [batch[name].reshape(-1) for name in ("sample_key", "reward", "sample_weight") if name in batch]
        if "sample_weight" in batch:
            buffer.update_priorities(batch.sample_key, 1 + batch.sample_key % 5)
    return torch.cat(found)


if __name__ == "__main__":
    fixture = {}
    for case in CASES:
        buffer = ReplayBuffer(24, sampler=make_sampler(*case), seed=0)
        train(buffer, 0, 40)
        fixture[" ".join(case)] = buffer.state_dict()["sampler"], train(buffer, 40, 70).tolist()
    torch.save(fixture, sys.argv[1])
