"""What makes rows an episode. Each rule is stated once, for single steps, arrays and compiled loops alike."""

import numpy as np

from fastrl_lite.data.arrays import Arrays
from fastrl_lite.data.kernels import shared_with_kernels
from fastrl_lite.data.schema import Schema

Steps = int | np.ndarray
Flags = bool | np.ndarray


@shared_with_kernels
def follows(step_before: Steps, step_n: Steps, starts_at_next_state: Flags) -> Flags:
    """Whether a row follows the one before it of the same `episode_id`. Anything else is a gap.

    It does if it has the next `step_n`. It also does if it has a later one and starts from that row's `next_state`,
    as after a row that stands for several merged steps.
    """
    return (step_n == step_before + 1) | ((step_n > step_before) & starts_at_next_state)


@shared_with_kernels
def episode_hash(env: int, episode_id: int) -> int:
    """For a kernel's hash table. Ids that count up must not land side by side."""
    return (episode_id + env * 0x632BE5AB) * 0x2545F4914F6CDD1D >> 32


def is_terminal(terminated: Flags, discount: float | np.ndarray) -> Flags:
    """The flag alone may come from `terminate_on_truncation`, and a zero discount alone from merging with gamma 0."""
    return terminated & (discount == 0)


def has_states(schema: Schema) -> bool:
    """Whether each leaf of `state` has a twin in `next_state` to be compared with."""
    states = [leaf for leaf in schema.leaves if leaf.path[0] == "state"]
    twins = [leaf._replace(path=("next_state", *leaf.path[1:])) for leaf in states]
    return bool(twins) and set(twins) <= set(schema.leaves)


def starts_at_next_state(earlier: Arrays, later: Arrays) -> np.ndarray:
    """For rows that `has_states`: whether each later `state` is, bit for bit, the earlier `next_state`."""
    are_equal = []
    for path, (state, _) in later.items():
        if path[0] == "state":
            next_state, _ = earlier["next_state", *path[1:]]
            are_equal.append((_parts_by_row(state) == _parts_by_row(next_state)).all(axis=1))
    return np.all(are_equal, axis=0)


def digest_states(arrays: Arrays, name: str, episode_id: np.ndarray) -> np.ndarray:
    """For rows that `has_states` but are not at hand together: a number for each row's `state`, or its `next_state`.

    Within one process, two are equal if they are of one episode and the same bit for bit.
    """
    leaves = [_parts_by_row(arrays[name, *path[1:]][0]) for path in sorted(arrays, key=str) if path[0] == "state"]
    hashable = (map(tuple if leaf.dtype == object else np.ndarray.tobytes, leaf) for leaf in leaves)
    rows = zip(episode_id.tolist(), *hashable)
    return np.fromiter(map(hash, rows), np.int64, len(episode_id))


def _parts_by_row(column: np.ndarray) -> np.ndarray:
    """The bytes of each row, or its cells."""
    parts = np.ascontiguousarray(column).reshape(len(column), -1)
    return parts if parts.dtype == object else parts.view(np.uint8)


@shared_with_kernels
def fold(
    reward: float, discount: float, later_reward: float, later_discount: float, gamma: float
) -> tuple[float, float]:
    """The reward and the discount of a row that has taken in the step after it.

    `reward + gamma * discount * value(next_state)` stays right, with the later step's `next_state`.
    """
    discount *= gamma
    return reward + discount * later_reward, discount * later_discount
