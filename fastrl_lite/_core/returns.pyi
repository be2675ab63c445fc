import numpy as np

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

    A row with no follower bootstraps from its entry in `end_values`. The links are int32, `rho` and `c` float64, and
    all else float32.
    """

def sum_returns(
    order: np.ndarray, following: np.ndarray, rewards: np.ndarray, discounts: np.ndarray, ends: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's discounted return, and whether it reaches an episode's end. `ends` is uint8, and numbers float64."""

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
