"""Rows with text and ragged arrays, which several tests share."""

import numpy as np
import torch

from fastrl_lite import Ragged, StepBatch

TEXTS = ["", "é\n", "a\0b", "\0", "🙂 \ufffd\u2028", "NaN", "'); DROP TABLE experience; --", '<b>"\\</b>\x1b[2J']


def three_rows():
    return StepBatch({"tokens": Ragged([[1], [], [2, 3, 4]]), "text": ["", "é\n", "a\0b"]})


def varied(count, first=0):
    """Row `n` is the same in whichever batch it is made."""
    numbers = range(first, first + count)
    rngs = [np.random.default_rng(n) for n in numbers]

    def bits(dtype, width=()):
        shapes = ((n * 5 % 7, *width, dtype.itemsize) for n in numbers)
        arrays = [rng.integers(0, 256, shape, np.uint8) for rng, shape in zip(rngs, shapes)]
        return Ragged([torch.from_numpy(array.ravel()).view(dtype).reshape(array.shape[:-1]) for array in arrays])

    return StepBatch(
        {
            "n": list(numbers),
            "state": {"mission": [TEXTS[n % len(TEXTS)] * (n % 3) for n in numbers], "x": [[n, 0.5] for n in numbers]},
            "pair": (Ragged([np.arange(n % 4, dtype=np.int16) for n in numbers]), [[str(n), ""] for n in numbers]),
            "points": bits(torch.float32, (3,)),
            "half": bits(torch.bfloat16),
            "mask": Ragged([np.arange(n % 5) % 2 == 0 for n in numbers]),
        }
    )


def episode(length, episode_id=0):
    """Steps whose state is the text and the tokens of their `step_n`."""

    def states(steps):
        return {"text": [f"step {n}" for n in steps], "tokens": Ragged([[episode_id] * n for n in steps])}

    steps = range(1, length + 1)
    is_last = torch.arange(1, length + 1) == length
    return StepBatch(
        {
            "state": states(steps),
            "next_state": states(range(2, length + 2)),
            "action": [f"act {n}" for n in steps],
            "reward": torch.ones(length),
            "discount": (~is_last).float(),
            "terminated": is_last,
            "truncated": torch.zeros(length, dtype=torch.bool),
            "step_n": list(steps),
            "episode_id": [episode_id] * length,
            "env_id": [0] * length,
        }
    )
