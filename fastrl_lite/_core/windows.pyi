from collections.abc import Callable, Iterable

import numpy as np

from fastrl_lite.data.schema import Schema
from fastrl_lite.data.step import SimpleStep

_Record = bytes | bytearray

class StepFields:
    """Where a record has the fields that place it in its episode.

    `offsets` are those of `env_id`, `episode_id`, `step_n` and `next_step_n` (int64), and of `terminated` and
    `truncated` (bool). None stands for a field that the rows lack. `convert`, if given, first turns a single step's
    record into one of this layout.
    """

    def __init__(
        self, row_bytes: int, offsets: Iterable[int | None], convert: Callable[[_Record], bytes] | None = None
    ) -> None: ...
    def read(self, record: _Record) -> tuple[tuple[int, int], int, bool]:
        """A row's `(env_id, episode_id)`, the number of steps that it spans, and whether it ends its episode."""

    def keeps_step(self, record: _Record, n: int) -> bool:
        """Whether a skip by `n` keeps this row."""

    def keeps_rows(self, records: np.ndarray, n: int) -> np.ndarray:
        """The same for a batch, as a mask."""

class Cutter:
    """Cuts episodes into windows. If sliding, one of up to `n` rows starts at each row. Otherwise a skip's are cut.

    An episode's end and a gap release shorter windows. With `envs_keep_order`, so does its env's next `episode_id`.
    `fields_of` gives a schema's `StepFields`.
    """

    n: int
    is_sliding: bool
    envs_keep_order: bool
    interleaves: bool
    """Whether an episode has gone on after its env began the next."""
    schema: Schema | None
    """That of the steps that `push_step` takes."""

    def __init__(
        self, n: int, is_sliding: bool, envs_keep_order: bool, fields_of: Callable[[Schema], StepFields]
    ) -> None: ...
    def push_step(self, step: SimpleStep) -> list[tuple[SimpleStep, ...]] | None:
        """Take one step, and return the windows that are due. A step of another schema is not taken, and gives None."""

    def held_steps(self) -> list[SimpleStep]: ...
    def hold_steps(self, steps: Iterable[SimpleStep]) -> None:
        """Hold these in place of all others."""

    def find_before(self, step: SimpleStep) -> SimpleStep | None:
        """The latest held step of this one's episode."""

    def flush_steps(self) -> list[tuple[SimpleStep, ...]]:
        """The windows of all held steps."""

    def cut_rows(
        self, fields: StepFields, held: np.ndarray, new: np.ndarray, is_last: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Cut the held records and then the new ones. With `is_last`, none stays held.

        Returns int32 arrays: the row that follows each row, the first row and the length of each window, and the rows
        that are still held.
        """

def list_members(following: np.ndarray, firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The rows of each window in turn."""

def pick_records(held: np.ndarray, new: np.ndarray, row_bytes: int, picks: np.ndarray) -> np.ndarray:
    """Some records of two parts, which are numbered as if they were joined. `picks` is int32."""

class Fold:
    """Merges each window into one record. `reward` and `discount` are the offsets of those float32 fields.

    `spans` divides a record: the size of each piece, and whether it comes from a window's last row or its first.
    """

    def __init__(self, row_bytes: int, reward: int, discount: int, spans: Iterable[tuple[int, bool]]) -> None: ...
    def linked(
        self,
        held: np.ndarray,
        new: np.ndarray,
        following: np.ndarray,
        firsts: np.ndarray,
        lengths: np.ndarray,
        gamma: float,
    ) -> np.ndarray:
        """The windows that `Cutter.cut_rows` found."""

    def padded(self, records: np.ndarray, positions: np.ndarray, gamma: float) -> np.ndarray:
        """Windows that are given as `int64[windows, n]`, padded with -1."""

class StepFolder:
    """Merges windows of single steps.

    `plan_for(schema, gamma, merges)` gives the `Fold` of such records, or None if they need converting first, and the
    schema of the result. Windows that need converting, or that mix schemas, go to `convert_and_fold`.
    """

    def __init__(
        self,
        fields_of: Callable[[Schema], StepFields],
        plan_for: Callable[[Schema, float, bool], tuple[Fold | None, Schema]],
        convert_and_fold: Callable[[list[SimpleStep], float, bool], SimpleStep],
    ) -> None: ...
    def fold(self, window: Iterable[SimpleStep], gamma: float, merges: bool) -> SimpleStep:
        """Merge one window, each of whose steps must follow the one before it."""
