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
    """Cut chains into runs of up to `length` rows, laid end to end. Returns each row's place, and the run count."""

class RingLinks:
    """The links of a ring's rows from key `first` up to `end`, in the order in which the rows came.

    Each row is linked to the next of its episode, unless that is a `REPEAT`, and an episode's last row to the first of
    its env's next. Rows that lie over 2**29 keys apart are not linked. `kinds` has a bit for each `Kind` to go along.
    """

    capacity: int
    first: int
    end: int
    newest_merged: int
    """The key of the newest row that does not span exactly one step, or -1. It may have been evicted."""
    newest_overlap: int
    """The same for a row that the next of its episode overlaps."""
    newest_step_0: int
    """The same for a row whose `step_n` is below 1."""

    def __init__(self, capacity: int) -> None: ...
    def evict(self, first: int) -> None:
        """Forget the rows before this key."""

    def extend(self, steps: Steps) -> None:
        """Link the rows whose keys start at `end`."""

    def walk(self, anchors: np.ndarray, before: int, length: int, kinds: int) -> np.ndarray:
        """`[anchors, before + length]` keys around each anchor, padded with -1 where the links run out."""

    def starts_episode(self, keys: np.ndarray) -> np.ndarray:
        """Whether each row is linked to from another episode."""

    def list_stops(self) -> np.ndarray:
        """The keys of the rows that no row follows."""

    def find_whole_runs(self, run_lengths: np.ndarray, start: int, stop: int, length: int, kinds: int) -> np.ndarray:
        """The keys from which a run of `length` rows starts, now that the rows from `start` up to `stop` have come.

        It keeps `run_lengths` up to date: for each slot, an int32 count of the rows from it on, up to `length`.
        """

class Stretches:
    """Random access along the episodes of a ring. A stretch is the rows of an episode from one gap to the next.

    It keeps up with `links` by itself. A look-up costs the same however long the stretch is.
    """

    def __init__(self, links: RingLinks) -> None: ...
    def reach(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The steps from each row to the first of its stretch, which are negative or zero, and to the last."""

    def move(self, keys: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The keys so many rows further on, or back, but no further than the stretch goes."""
