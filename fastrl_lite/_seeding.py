"""Seeds, and the global random generators."""

import hashlib
import random
from typing import Any

import numpy as np
import torch

from fastrl_lite._arguments import check_int

_SEED_RANGE = 2**31 - 2**20  # ALE takes an int32, and adds each env's position to it


def env_seed(seed: int, i: int) -> int:
    """The seed of env `i`: `seed` itself for env 0, and a hash of both for the rest."""
    seed, i = check_int("seed", seed, 0), check_int("i", i, 0)
    return _hashed(f"{seed} env {i}") if i else seed


def later_seed(seed: int | None, restart_count: int) -> int | None:
    """The seed for whatever takes the place of something that was seeded with `seed`, so that no row repeats."""
    return None if seed is None else _hashed(f"{seed} life {restart_count}")


def save_global_generators() -> list[object]:
    return [random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()]


def load_global_generators(saved: Any) -> None:
    python_state, numpy_state, torch_state = saved
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch.from_numpy(torch_state))


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") % _SEED_RANGE
