from enum import IntEnum

import numpy as np

class Kind(IntEnum):
    """How the next row of an episode relates to this one."""

    NO_LINK = 0
    """There is no next row."""
    NEXT_EPISODE = 1
    """In a ring only: this row ends its episode, and the link goes to the start of its env's next."""
    REPEAT = 2
    """Its `step_n` is no higher than this row's: a copy, or a row out of order."""
    GAP = 3
    """Its `step_n` is above this row's `next_step_n`."""
    OVERLAP = 4
    """Its `step_n` is below this row's `next_step_n`, and over one above this row's `step_n`."""
    SLIDES = 5
    """It overlaps, with a `step_n` that is exactly one higher, as n-step rows do."""
    PAST_END = 6
    """It would follow, but this row is terminated or truncated."""
    FOLLOWS = 7
    """Its `step_n` is this row's `next_step_n`."""

class Steps:
    """The columns that place `count` rows in their episodes, in place: int64 or bool, with any stride.

    A missing one reads as zeros, but `next_step_n` as `step_n + 1`. Without `step_n`, each row of a batch follows the
    one before it in its episode. `stream` tells apart the writers that use one `env_id` in a ring.
    """

    def __init__(
        self,
        count: int,
        env_id: np.ndarray | None = None,
        episode_id: np.ndarray | None = None,
        step_n: np.ndarray | None = None,
        next_step_n: np.ndarray | None = None,
        terminated: np.ndarray | None = None,
        truncated: np.ndarray | None = None,
        stream: np.ndarray | None = None,
    ) -> None: ...

def link_batch(steps: Steps) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int, int, int]:
    """Link each row to the next of its episode, in the order given. Returns the fields of `Links` before `order`."""

def place_in_runs(order: np.ndarray, following: np.ndarray, length: int) -> tuple[np.ndarray, int]:
    """Cut chains into runs of up to `length` rows, laid end to end. Returns each row's place, and the number of runs."""
