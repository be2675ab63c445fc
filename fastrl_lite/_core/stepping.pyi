from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fastrl_lite.data import SimpleStep
from fastrl_lite.data.schema import Schema

LEDGER: np.dtype
"""One env's episode so far. A `step_n` of 0 means that its next step opens the episode `next_id`."""

SCALAR_DTYPES: dict[str, str]
"""The standard fields that are worked out from a ledger, a reward and two flags, in the order that rows have them."""

def as_reward(value: object) -> float:
    """A reward as envs give it: any number, or an array or a tensor of one element."""

class Encoder:
    """Takes the bytes of a value that has just the dtype and shape of `example`. Others go to `fallback`."""

    def __init__(self, example: np.ndarray | None, fallback: Callable[[Any], list[Any]]) -> None: ...
    def encode(self, value: object) -> list[Any]:
        """A list of the value's bytes, or what `fallback` returns."""

class Packer:
    """Counts steps in `ledgers`, a vector of `LEDGER` with an entry for each env, and packs them into records.

    `scalars` has the offset of each of `SCALAR_DTYPES`, and `leaves` the offset and the size of each other array of a
    record. Its rows get the `proc_id` of the process that built it. With `clips_rewards`, `reward` is clipped to
    [-1, 1], while `total_reward` sums the raw rewards.
    """

    has_bad_reward: bool
    """Whether a reward or a total of the rows last packed is NaN, or infinite as float32."""

    def __init__(
        self,
        row_bytes: int,
        scalars: Mapping[str, int],
        leaves: Iterable[tuple[int, int]],
        ledgers: np.ndarray,
        clips_rewards: bool = False,
    ) -> None: ...
    def pack_step(
        self, values: list[Any], reward: float, terminated: object, truncated: object, terminate_on_truncation: bool
    ) -> bytes:
        """The record of one step of the first env. `values` has the bytes of each leaf."""

    def pack_rollout(
        self,
        arrays: tuple[np.ndarray, ...],
        state_leaves: int,
        reward: np.ndarray,
        flags: np.ndarray,
        calls: int,
        terminate_on_truncation: bool,
    ) -> np.ndarray:
        """The records of the first `calls` calls of a rollout, less the fillers.

        `arrays` has one `[call, env, ...]` for each leaf. The first `state_leaves` of them are states, which have one
        more call. `flags` is `bool[3, len(reward) + 1, envs]`: terminated, truncated and filler. Afterwards the states
        and the fillers that follow those calls are the first, and the other flags are clear.
        """

class StepRecorder:
    """One env, stepped into one `SimpleStep` at a time. `SingleEnv` sets the attributes and has the five hooks."""

    env: Any
    state_encoder: Encoder
    action_encoder: Encoder
    schema: Schema | None
    packer: Packer | None
    """None when it has to be made again, by `make_packer()`, which also sets `schema` and `has_cells`."""
    state: list[Any]
    """The bytes of each leaf of the latest observation. `action` and `reward` led to it."""
    action: list[Any]
    reward: float
    is_running: bool
    """Whether it is in an episode."""
    observes_extras: bool
    """Whether `observe_extras(info)` has further values for each row."""
    has_cells: bool
    """Whether values vary in length, so that `swap_cells_for_stubs(values)` must take them out."""
    terminate_on_truncation: bool

    def step_env(self, action: object, stored_action: object, extras: list[Any] | None = None) -> SimpleStep:
        """Step it with `action`. The row gets `stored_action`, and the bytes of the agent's `extras`.

        A `ValueError` of the env is shown to `explain(error)`, and a reward that is not finite raises
        `reward_error(step)`.
        """

def put_step(
    states: np.ndarray | None,
    next_states: np.ndarray | None,
    rewards: np.ndarray,
    call: int,
    env: int,
    observation: object,
    reward: object,
) -> bool:
    """Set `rewards[call, env]`, and make the observation `next_states[call, env]` and `states[call + 1, env]`.

    Returns False if the observation is left to the caller, since it is not an array of just their dtype and shape.
    """

def sum_in_episodes(rewards: np.ndarray, episodes: np.ndarray) -> None:
    """Turn float64 `rewards` into running totals, in place. The sum starts again wherever int64 `episodes` changes."""
