"""What makes rows an episode. Each rule is stated once, for single steps, arrays and compiled loops alike."""

import numpy as np

from fastrl_lite.data.kernels import shared_with_kernels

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
def fold(
    reward: float, discount: float, later_reward: float, later_discount: float, gamma: float
) -> tuple[float, float]:
    """The reward and the discount of a row that has taken in the step after it.

    `reward + gamma * discount * value(next_state)` stays right, with the later step's `next_state`.
    """
    discount *= gamma
    return reward + discount * later_reward, discount * later_discount
