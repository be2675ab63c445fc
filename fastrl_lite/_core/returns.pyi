from typing import Any

import numpy as np

_Key = tuple[int, int]
_Episodes = dict[_Key, list[tuple[Any, list[bytes | bytearray]]]]

def sum_td_errors(
    order: np.ndarray,
    following: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    values: np.ndarray,
    end_values: np.ndarray,
    rho: np.ndarray,
    c: np.ndarray,
    gamma: float,
) -> np.ndarray:
    """For each row, `rho` times its TD error, plus `c` times the discounted sum of the row that follows it.

    A row with no follower bootstraps from its entry in `end_values`. The links are int32. `rho` and `c` are float64,
    one for each row or one for all. All else is float32.
    """

def sum_returns(
    order: np.ndarray, following: np.ndarray, rewards: np.ndarray, discounts: np.ndarray, ends: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's discounted return, and whether it reaches an episode's end. `ends` is uint8, and numbers float64."""

def hold_record(episodes: _Episodes, key: _Key, schema: object, record: bytes | bytearray) -> bool:
    """Append a record to its episode, which keeps them in runs of one schema. Returns whether it begins the episode."""

def hold_records(
    episodes: _Episodes, env_id: np.ndarray, episode_id: np.ndarray, schema: object, records: list[bytes]
) -> list[_Key]:
    """The same for each row of a batch, whose ids are int64. Returns the episodes that begin in it."""

def scale_rewards(
    episodes: np.ndarray,
    rewards: np.ndarray,
    returns: np.ndarray,
    moments: np.ndarray,
    gamma: float,
    least_variance: float,
) -> np.ndarray:
    """Each reward over the running deviation of the discounted return.

    It updates `returns`, one for each episode, and `moments`: the count, the mean and the variance.
    """
