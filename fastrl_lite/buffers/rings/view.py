"""Some episodes of another ring, seen as a ring of their own.

Samplers need keys with no holes, so a view numbers its rows afresh, and keeps the other ring's key for each. Users see
only those of the other ring. It holds no rows: each read is one of the other ring, at the same moment.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Protocol

import numpy as np

from fastrl_lite._files import Result
from fastrl_lite.buffers.rings.base import LogPiece, Ring, Wait
from fastrl_lite.buffers.span import Span
from fastrl_lite.data import StepBatch
from fastrl_lite.data.arrays import number_column
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.samplers.ring_view import PADDING


class RingOwner(Protocol):
    """The handle of the other ring, which knows how to take that to another process."""

    def open_ring(self) -> Ring: ...


class ViewRing(Ring):
    def __init__(self, owner: RingOwner, episodes: np.ndarray) -> None:
        self._owner = owner
        self.episodes = episodes  # their ids, rising
        whole = self._whole = owner.open_ring()
        self.capacity, self.reach, self.frames, self.schema = whole.capacity, whole.reach, whole.frames, whole.schema
        self.name = f"a view of {whole.name}"
        self._keys = np.empty(0, np.int64)  # the other ring's, rising; the first `_count` are in use
        self._count = 0
        self._offset = 0  # the view's own key of the first of those
        self._scanned = 0  # the other ring's keys below this have been looked at
        self._history: tuple[int, int] | None = None
        self.first = 0  # its own key of the oldest row, when it last looked
        self._is_renumbered = False  # since `take_earlier_keys`
        self._earlier: tuple[np.ndarray, int] | None = None  # `_keys` and `_offset` before that, if they still hold
        super().__init__()

    def __reduce__(self) -> tuple[object, ...]:
        state = {"_keys": self._keys[: self._count], "_count": self._count, "_offset": self._offset}
        names = "_scanned", "first", "_is_renumbered", "_earlier"
        return ViewRing, (self._owner, self.episodes), state | {name: getattr(self, name) for name in names}

    @property
    def numbering(self) -> list[int]:
        """A key of its own and one of the other ring's, which the same rows lie below."""
        return [self._offset + self._count, self._scanned]

    def renumber(self, inner: int, outer: int) -> None:
        """Take up the `numbering` of an earlier view, which may have counted rows that have since been evicted."""
        self._offset = max(0, inner - int(np.searchsorted(self._keys[: self._count], outer)))
        self.rewinds += 1
        self._is_renumbered, self._earlier = False, None

    def list_keys(self) -> np.ndarray:
        """The other ring's keys of its rows, from `first` on."""
        return self._keys[self.first - self._offset : self._count]

    def take_earlier_keys(self) -> np.ndarray | None:
        """After rows have joined or left in the middle: the key that each of its rows had before, or -1.

        None if the other ring has gone back, so that keys name other rows.
        """
        earlier, self._earlier, self._is_renumbered = self._earlier, None, False
        return None if earlier is None else _positions(self.list_keys(), *earlier, PADDING)

    def narrowed(self, episodes: np.ndarray) -> "ViewRing":
        """A view of a view is one of the same other ring."""
        return ViewRing(self._owner, np.intersect1d(episodes, self.episodes))

    def outer_keys(self, keys: np.ndarray) -> np.ndarray:
        """From the view's keys to the other ring's."""
        if not self._count:
            return np.full(keys.shape, PADDING)
        return np.where(keys < 0, PADDING, self._keys[(keys - self._offset).clip(min=0)])

    def inner_keys(self, keys: np.ndarray, absent: int) -> np.ndarray:
        """The inverse, with `absent` for a row that is not in the view."""
        return np.where(keys == PADDING, PADDING, _positions(keys, self._keys[: self._count], self._offset, absent))

    def at_one_moment(self, action: Callable[[Span], Result], write: bool = False, wait: Wait = Wait.BRIEFLY) -> Result:
        return self._owner.open_ring().at_one_moment(lambda span: action(self._catch_up(span)), False, wait)

    def hold(self, action: Callable[[Span], Result], write: bool = False) -> Result:
        return self.at_one_moment(action)

    def _catch_up(self, span: Span) -> Span:
        """The view's part of the other ring's span."""
        whole = self._whole
        self.schema = whole.schema
        history = whole.rewinds, whole.count_regroupings(span.edits)
        if history != self._history:
            self._find_rows_again(span, has_gone_back=self._history is not None and history[0] != self._history[0])
            self._history = history
        for keys in whole.chunks(max(span.first, self._scanned), span.end):
            self._add(self._own_among(keys), span.first)
            self._scanned = int(keys[-1]) + 1
        self.first = self._offset + int(np.searchsorted(self._keys[: self._count], span.first))
        return span._replace(first=self.first, end=self._offset + self._count)

    def _find_rows_again(self, span: Span, has_gone_back: bool) -> None:
        """If they are others than before, they are numbered afresh."""
        self._scanned = min(self._scanned, span.end)
        known = self._keys[: self._count]
        found = [known[:0], *map(self._own_among, self._whole.chunks(span.first, self._scanned))]
        if has_gone_back or not np.array_equal(np.concatenate(found), known[known >= span.first]):
            self.rewinds += 1
            if has_gone_back or not self._is_renumbered:
                self._is_renumbered, self._earlier = True, None if has_gone_back else (known, self._offset)
            self._keys, self._offset = np.concatenate(found), self._offset + self._count
            self._count = len(self._keys)

    def _own_among(self, keys: np.ndarray) -> np.ndarray:
        check_has_episodes(self.schema)
        episode_ids = number_column(self._whole.columns(keys, ["episode_id"]).to_arrays(), "episode_id", np.int64)
        if not len(self.episodes):
            return keys[:0]
        positions = np.searchsorted(self.episodes, episode_ids).clip(max=len(self.episodes) - 1)
        return keys[self.episodes[positions] == episode_ids]

    def _add(self, keys: np.ndarray, first: int) -> None:
        if self._count + len(keys) > len(self._keys):
            kept = self._keys[np.searchsorted(self._keys[: self._count], first) : self._count]
            room = np.empty(len(kept) + 2 * len(keys), np.int64)
            offset = self._offset + self._count - len(kept)
            self._keys, self._offset, self._count = np.concatenate([kept, room]), offset, len(kept)
        self._keys[self._count : self._count + len(keys)] = keys
        self._count += len(keys)

    # Reading

    @property
    def stored_schema(self) -> Schema:
        return self._whole.stored_schema

    @property
    def identity(self) -> str:
        return self._whole.identity

    def count_regroupings(self, edits: int) -> int:
        return self._whole.count_regroupings(edits)

    def fetch_rows(self, keys: np.ndarray) -> tuple[Rows, int]:
        return self.stored_rows(keys), 0

    def read_fields(self, keys: np.ndarray, fields: Collection[str]) -> Rows:
        return self._whole.read_fields(self.outer_keys(keys), fields)

    def stored_rows(self, keys: np.ndarray) -> Rows:
        return self._whole.stored_rows(self.outer_keys(keys))

    def read(self, keys: np.ndarray, fields: Collection[str] | None = None) -> StepBatch:
        return self._whole.read(self.outer_keys(keys), fields)

    def unpack(self, rows: Rows, keys: np.ndarray) -> StepBatch:
        return self._whole.unpack(rows, self.outer_keys(keys))

    def keep_frames(self) -> None:
        self._whole.keep_frames()

    def log_pieces(self, chunks: Iterable[np.ndarray]) -> Iterator[LogPiece]:
        return self._whole.log_pieces(chunks)

    def read_notes(self) -> dict[str, Any]:
        return self._whole.read_notes()

    def load_sampler(self) -> None:
        return None

    def flush(self) -> None:
        """It has nothing to keep."""

    def close(self) -> None:
        """The other ring stays open."""

    # Writing

    def refuse(self) -> NoReturn:
        raise StorageError("a view is read-only: write to the buffer that it was made from, which has the same keys")

    def append(self, rows: Rows) -> None:
        self.refuse()

    def assign(self, keys: np.ndarray, rows: Rows, regroups: bool = True) -> None:
        self.refuse()

    def clear(self) -> None:
        self.refuse()

    def write_notes(self, changes: Mapping[str, object]) -> None:
        self.refuse()

    def save_sampler(self, state: bytes) -> None:
        self.refuse()

    def delete(self) -> None:
        self.refuse()


def _positions(keys: np.ndarray, rising: np.ndarray, offset: int, absent: int) -> np.ndarray:
    """Where each key is in `rising`, counted from `offset`."""
    if not len(rising):
        return np.full(keys.shape, absent)
    positions = np.searchsorted(rising, keys).clip(max=len(rising) - 1)
    return np.where(rising[positions] == keys, positions + offset, absent)


def check_has_episodes(schema: Schema | None) -> None:
    if schema is not None and "episode_id" not in schema.fields:
        raise ValueError("a view needs the field 'episode_id', which these rows lack")
