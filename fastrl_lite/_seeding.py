"""Seeds, the `torch.distributed` rank that they take in, and the global random generators."""

import hashlib
import multiprocessing.context
import random
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from fastrl_lite._arguments import check_int

_SEED_RANGE = 2**31 - 2**20  # simulators take an int32, and some add each env's position to it
_HAS_DISTRIBUTED = dist.is_available()


class Rank(NamedTuple):
    """A process's place under `torch.distributed`."""

    world_size: int = 1
    number: int = 0


_parents_rank = Rank()


def is_distributed() -> bool:
    return _HAS_DISTRIBUTED and dist.is_initialized()


def find_rank() -> Rank:
    """Of this process, or of the one that it works for. Ask late: a pipeline may be built before the group is."""
    return Rank(dist.get_world_size(), dist.get_rank()) if is_distributed() else _parents_rank


def adopt_rank(rank: Rank) -> None:
    """In a worker or an actor, which is in no process group itself."""
    global _parents_rank
    _parents_rank = rank


class RankCarrier:
    """An attribute that tells a spawned worker its parent's rank, as it is unpickled there. Other pickles hold none."""

    def __getstate__(self) -> Rank | None:
        return None if multiprocessing.context.get_spawning_popen() is None else find_rank()

    def __setstate__(self, rank: Rank) -> None:
        adopt_rank(rank)


def rank_seed(seed: int | None) -> int | None:
    """`seed` itself on rank 0, and a hash of it and the rank on the others."""
    rank = find_rank().number
    return _hashed(f"{seed} rank {rank}") if rank and seed is not None else seed


def select_stream(generator: np.random.Generator, rank: int) -> None:
    """Put a PCG64 generator on this rank's stream. A second call changes nothing, so a saved one goes on exactly."""
    state = generator.bit_generator.state
    state["state"]["inc"] = int.from_bytes(hashlib.sha256(f"rank {rank}".encode()).digest()[:16], "little") | 1
    generator.bit_generator.state = state


def env_seed(seed: int, i: int) -> int:
    """Return the seed that a stepper with `seed` gives to env `i`.

    It is `seed` itself for env 0, and a 31-bit hash of both for the others, so runs with nearby seeds share no env.
    """
    seed, i = check_int("seed", seed, 0), check_int("i", i, 0)
    return _hashed(f"{seed} env {i}") if i else seed


def later_seed(seed: int | None, restart_count: int) -> int | None:
    """The seed for whatever takes the place of something that was seeded with `seed`, so that no row repeats."""
    return None if seed is None else _hashed(f"{seed} life {restart_count}")


def copy_seed(seed: int, copy: tuple[int, ...]) -> int:
    """The seed for one of several copies of something that was seeded with `seed`."""
    return _hashed(f"{seed} copy {copy}")


def save_global_generators() -> list[object]:
    """Those of Python, NumPy and torch, then one for each CUDA device. Saving never starts CUDA."""
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    torch_states = [state.numpy() for state in (torch.get_rng_state(), *cuda_states)]
    return [random.getstate(), np.random.get_state(), *torch_states]


def load_global_generators(saved: Any) -> None:
    python_state, numpy_state, torch_state, *cuda_states = saved
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch.from_numpy(torch_state))
    if cuda_states and torch.cuda.is_available():
        torch.cuda.init()  # or an earlier `manual_seed`, which waits for this, would be applied after the states
        torch.cuda.set_rng_state_all(map(torch.from_numpy, cuda_states[: torch.cuda.device_count()]))


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") % _SEED_RANGE
