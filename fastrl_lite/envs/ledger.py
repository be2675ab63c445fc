"""The ledger of an env's episodes, from which both steppers take the scalar fields of a row."""

import dataclasses
import secrets

import numpy as np

from fastrl_lite.data.kernels import shared_with_kernels
from fastrl_lite.data.schema import Leaf

SCALARS = (
    Leaf(("reward",), "float32"),
    Leaf(("total_reward",), "float32"),
    Leaf(("terminated",), "bool"),
    Leaf(("truncated",), "bool"),
    Leaf(("discount",), "float32"),
    Leaf(("env_id",), "int64"),
    Leaf(("proc_id",), "int64"),
    Leaf(("step_n",), "int64"),
    Leaf(("next_step_n",), "int64"),
    Leaf(("episode_n",), "int64"),
    Leaf(("episode_id",), "int64"),
)


def first_episode_id() -> int:
    """Each env counts its episodes up from a random start, which no seed affects."""
    return secrets.randbits(62)


@dataclasses.dataclass(slots=True)
class Ledger:
    """One env's episode so far."""

    env_id: int
    step_n: int = 0  # 0 means that its next step opens a new episode
    episode_n: int = 0
    episode_id: int = 0
    next_id: int = dataclasses.field(default_factory=first_episode_id)
    total_reward: float = 0.0


# The same for many envs. A kernel reads an element of such an array by the same attributes.
LEDGERS = np.dtype([(field.name, "f8" if field.type is float else "i8") for field in dataclasses.fields(Ledger)])


@shared_with_kernels
def record_step(
    ledger: Ledger, reward: float, terminated: bool, truncated: bool, terminate_on_truncation: bool, process: int
) -> tuple[float, float, bool, bool, float, int, int, int, int, int, int]:
    """Count one step, and return the values of `SCALARS` for its row."""
    if ledger.step_n == 0:
        ledger.episode_n += 1
        ledger.episode_id = ledger.next_id
        ledger.next_id += 1
        ledger.total_reward = 0.0
    step_n = ledger.step_n + 1
    ledger.step_n = 0 if terminated or truncated else step_n
    ledger.total_reward += reward
    return (
        reward,
        ledger.total_reward,
        terminated or (truncated and terminate_on_truncation),
        truncated,
        0.0 if terminated else 1.0,
        ledger.env_id,
        process,
        step_n,
        step_n + 1,
        ledger.episode_n,
        ledger.episode_id,
    )
