"""The replay buffer: one class over every back end and sampler.

A `ReplayBuffer` is a handle. Its ring holds the rows, which other handles and processes may share; its `DrawState`
holds the sampler and the random generator, which are its own. Whatever reads rows is a function of a `Span`, and runs
through `_held`, so that it sees the ring at one moment.
"""

import copy
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastrl_lite._arguments import check_choice, check_float, check_int, check_optional_int
from fastrl_lite._files import Result, as_bytes
from fastrl_lite._optional import require
from fastrl_lite._process import scratch_directory
from fastrl_lite.buffers import by_key, snapshot, summaries
from fastrl_lite.buffers.draw_state import DrawState
from fastrl_lite.buffers.frames import FRAME_MODES
from fastrl_lite.buffers.indexing import RowIndex, as_keys, as_priorities, is_one_position, keys_at
from fastrl_lite.buffers.rings.base import Ring, Wait
from fastrl_lite.buffers.rings.directory import DirectoryRing
from fastrl_lite.buffers.rings.memory import MemoryRing
from fastrl_lite.buffers.rings.opening import directory_of, open_or_create_ring, open_ring, ring_exists
from fastrl_lite.buffers.rings.redis_server import RedisServer
from fastrl_lite.buffers.rings.view import ViewRing, check_has_episodes
from fastrl_lite.buffers.span import MAX_CAPACITY, Span
from fastrl_lite.data import SimpleStep, StepBatch, display
from fastrl_lite.data.convert import Row, RowsLike, to_rows
from fastrl_lite.data.packer import pack_quickly, packed_already
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.step import Device
from fastrl_lite.data.tree import Tree, tree_map
from fastrl_lite.errors import NothingToSample, StorageError
from fastrl_lite.locations import PathOrUrl
from fastrl_lite.places import Reach
from fastrl_lite.samplers import RingView, Sampler
from fastrl_lite.samplers.anchored import has_priorities
from fastrl_lite.samplers.episode_index import episode_index
from fastrl_lite.samplers.ring_view import PADDING

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


_NEVER, _IF_EMPTY = Wait.NEVER, Wait.IF_EMPTY  # an enum's members are slow to look up


class ReplayBuffer:
    """A ring of rows with any named fields; the first write fixes their names, shapes and dtypes.

    `location` is `None` for memory (shared memory with `shared=True`), a directory, or a Redis URL. One that holds
    a buffer is continued. `frames` is "dedupe" or "compress", for stacked observations. Reads go to `device`.
    """

    _free_shared_memory: Callable[[], object] | None = None  # only on the handle that made it
    _view: ViewRing | None = None  # its ring, if it is a view

    def __init__(
        self,
        capacity: int,
        location: PathOrUrl | None = None,
        *,
        sampler: Sampler | None = None,
        seed: int | None = None,
        device: Device | None = None,
        shared: bool = False,
        frames: str | None = None,
    ) -> None:
        capacity = check_int("capacity", capacity)
        if capacity > MAX_CAPACITY:
            raise ValueError(f"capacity must be at most {MAX_CAPACITY:,}, not {capacity:,}")
        check_choice("frames", frames, (None, *FRAME_MODES))
        if frames == "compress":
            require("lz4.block", "compress")
        if shared and location is not None:
            raise ValueError("shared=True is for memory; a buffer with a location is shared already")
        self._configure(sampler, seed, device, read_only=False)
        ring: Ring
        if location is not None:
            ring = open_or_create_ring(location, capacity, frames)
        elif shared:
            directory, self._free_shared_memory = scratch_directory(self)
            ring = DirectoryRing.open_or_create(directory, capacity, frames, durable=False)
        else:
            ring = MemoryRing(capacity, frames)
        self._attach(ring, location)

    @classmethod
    def open(
        cls,
        location: PathOrUrl,
        *,
        read_only: bool = True,
        sampler: Sampler | None = None,
        seed: int | None = None,
        device: Device | None = None,
    ) -> Self:
        """Open a stored buffer or a snapshot, with the sampler that was saved there unless one is given."""
        buffer: Self = object.__new__(cls)
        buffer._configure(sampler, seed, device, read_only)
        ring, stored_sampler = open_ring(location, read_only)
        buffer._attach(ring, location, stored_sampler)
        return buffer

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, object],
        *,
        sampler: Sampler | None = None,
        seed: int | None = None,
        device: Device | None = None,
    ) -> Self:
        """A buffer in memory, equal to the one that gave `state`."""
        buffer: Self = object.__new__(cls)
        buffer._configure(sampler, seed, device, read_only=False)
        ring, stored_sampler = snapshot.from_state_dict(state)
        buffer._attach(ring, None, stored_sampler)
        return buffer

    @staticmethod
    def exists(location: PathOrUrl) -> bool:
        """Whether a buffer is stored there."""
        return ring_exists(location)

    def _configure(self, sampler: Sampler | None, seed: int | None, device: Device | None, read_only: bool) -> None:
        """The first half of making a handle. It comes before the ring, so that a bad argument creates nothing."""
        self._draw_state = DrawState(sampler, seed)
        self.device = _checked_device(device)
        self.read_only = read_only
        self._closed = False
        self._owner_process = os.getpid()  # a forked copy must not save the sampler

    def _attach(self, ring: Ring, location: PathOrUrl | None, stored_sampler: bytes | None = None) -> None:
        self._ring = ring
        self._rewinds = ring.rewinds
        self.location = None if location is None else os.fspath(location)
        if ring.reach is Reach.NETWORK and location is not None:
            self.location = ring.name  # which has no password
        self._draw_state.start(ring.capacity, stored_sampler or ring.load_sampler(), ring.sampler_place)

    @property
    def capacity(self) -> int:
        return self._ring.capacity

    @property
    def total_added(self) -> int:
        """The number of rows ever added, which is the next row's key."""
        return self._held(lambda span: span.end, wait=_NEVER)

    @property
    def sampler(self) -> Any:
        """This handle's sampler, for changing its settings."""
        return self._draw_state.sampler

    @property
    def frames(self) -> str | None:
        return self._ring.frames

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the columns; none before the first write."""
        schema = self._load_schema()
        return () if schema is None else tuple(schema.fields)

    @property
    def reach(self) -> Reach:
        return self._ring.reach

    def row_schema(self) -> Schema | None:
        """The layout of the rows; None before the first write."""
        return self._ring.schema or self._load_schema()

    def stored_identity(self) -> str:
        """Equal for handles of the same stored buffer, however its location was spelled."""
        return self._ring.identity

    def __len__(self) -> int:
        return self._held(lambda span: span.end - span.first)

    # Writing

    def add(self, row: Row) -> None:
        """Append one step or mapping."""
        if self._closed or self.read_only:
            self._check_writable()
        schema = self._ring.schema or self._load_schema()
        record = None if schema is None else pack_quickly(row, schema)
        if record is not None:
            self._ring.append_records(record)
        else:
            self._append(to_rows(row, schema, single=True))

    def extend(self, rows: RowsLike) -> None:
        """Append a batch, a mapping of columns or a list of rows: all of them, or on an error none."""
        if self._closed or self.read_only:
            self._check_writable()
        schema = self._ring.schema or self._load_schema()
        records = packed_already(rows, schema)
        if records is not None:
            self._ring.append_records(as_bytes(records))
        else:
            self._append(to_rows(rows, schema, single=False))

    def _append(self, rows: Rows | None) -> None:
        if rows is None:
            return
        if rows.schema is self._ring.schema and len(rows) and rows.cells is None:
            self._ring.append_records(as_bytes(rows.records))
        else:
            self._ring.append(rows)

    def __setitem__(self, index: RowIndex | str, rows: Tree) -> None:
        """Overwrite a row, rows or a column."""
        self._check_writable()
        if self.frames:
            raise StorageError(f"a buffer with frames={self.frames!r} refuses assignment, since its rows share frames")

        def write(span: Span) -> None:
            if isinstance(index, str):
                self._check_field(index)
                keys = np.arange(span.first, span.end)
                self._assign(keys, dict(self._ring.read(keys)) | {index: rows}, single=False)
            else:
                self._assign(keys_at(index, span), rows, single=is_one_position(index))

        self._held(write, write=True)

    def _assign(self, keys: np.ndarray, given: RowsLike, single: bool) -> None:
        rows = to_rows(given, self._ring.schema, single)
        count = 0 if rows is None else len(rows)
        if count != len(keys):
            raise ValueError(f"cannot assign {count} rows to {len(keys)} positions")
        if rows is not None:
            self._ring.assign(keys, rows)

    def update(self, keys: ArrayLike, **columns: Tree) -> int:
        """Write some fields of sampled rows, and return how many rows were written: all of them, or on an error none.

        Each column has the axes of `keys` first. Keys that have left the ring are skipped, and so is -1.
        """
        self._check_writable()
        if not columns:
            raise TypeError("update needs the fields to write, as in update(keys, latent=...)")
        key_array = by_key.checked_keys(keys)

        def write(span: Span) -> int:
            return 0 if self._restart_if_rewound() else by_key.write(self._ring, span, key_array, columns)

        return self._held(write, write=True)

    def clear(self) -> None:
        """Evict every row. The fields stay, and keys go on growing."""
        self._check_writable()
        self._ring.clear()

    def write_notes(self, changes: Mapping[str, object]) -> None:
        """Set these keys of the notes, and keep the others."""
        self._ring.write_notes(changes)

    # Sampling

    def sample(self, batch_size: int) -> StepBatch:
        """Rows that the sampler chose, with their keys as `sample_key`."""
        if type(batch_size) is not int or batch_size < 1:  # the full check is too slow for every draw
            batch_size = check_int("batch_size", batch_size)
        if self._closed:  # `_held` and `_on_device` are spelled out here, since their calls would show in a draw's time
            self._check_open()
        ring = self._ring

        def draw(span: Span) -> StepBatch:
            if span.first == span.end:
                raise NothingToSample(f"cannot sample: {ring.name} is empty")
            if ring.rewinds != self._rewinds:
                self._restart_if_rewound()
            batch = self._draw_state.sample(RingView(ring, span), batch_size)
            if self._view is not None:
                batch.unpacked_fields["sample_key"] = torch.from_numpy(self._view.outer_keys(batch.sample_key.numpy()))
            return batch

        batch = ring.at_one_moment(draw, False, _IF_EMPTY)
        return batch if self.device is None else batch.to(self.device)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of sampled rows. Keys that have left the ring are ignored.

        For sequences, give a priority for each run or for each step.
        """
        key_array, priority_array = as_keys(keys), as_priorities(priorities)

        def update(span: Span) -> None:
            if not self._restart_if_rewound():
                own_keys = key_array if self._view is None else self._view.inner_keys(key_array, PADDING)
                self._draw_state.update_priorities(RingView(self._ring, span), own_keys, priority_array)

        self._held(update, False, _NEVER)

    # What a `SampleReader` and a `Mixture` ask of it

    def has_priorities(self) -> bool:
        return has_priorities(self.sampler)

    def count_left_in_epoch(self) -> int | None:
        def count(span: Span) -> int | None:
            self._restart_if_rewound()
            return self._draw_state.count_left_in_epoch(RingView(self._ring, span))

        return self._held(count)

    def draw_share(self) -> float:
        return self._draw_state.draw_share()

    def keep_share_of_draws(self, workers: int, worker: int, restart_count: int) -> None:
        self._draw_state.keep_share(workers, worker, restart_count)

    def save_draws(self) -> dict[str, Any]:
        def save(span: Span) -> dict[str, Any]:
            return {"sampler": self._encode_sampler(with_rng=True), "numbering": self._view and self._view.numbering}

        return self._held(save)

    def load_draws(self, saved: dict[str, Any]) -> None:
        def load(span: Span) -> None:
            if self._view is not None and saved["numbering"]:
                self._view.renumber(*saved["numbering"])
            self._rewinds = self._ring.rewinds
            self._draw_state.resume(self.capacity, saved["sampler"])

        self._held(load)

    # Reading

    def __getitem__(self, index: RowIndex | str) -> Any:
        """A step, a batch or a column, as copies, oldest row first."""
        if isinstance(index, str):
            return self._on_device(self._held(lambda span: self._read_field(index, span)))[index]
        batch = self._on_device(self._held(lambda span: self._read_positions(index, span)))
        return batch[0] if is_one_position(index) else batch

    def get(self, keys: ArrayLike, fields: Collection[str] | None = None) -> Any:
        """The rows of these `sample_key`s, or only some `fields` of them. -1 gives zeros, an evicted key a KeyError."""
        key_array = by_key.checked_keys(keys)
        names = [fields] if isinstance(fields, str) else fields
        batch = self._on_device(self._held(lambda span: by_key.read(self._ring, span, np.atleast_1d(key_array), names)))
        return batch if key_array.ndim else batch[0]

    def stats(self, field: str) -> tuple[Tree, Tree]:
        """The mean and the standard deviation of a field over all rows, each in the shape that it has in one."""
        self._held(lambda span: self._check_field(field))
        found = summaries.mean_and_deviation(self.scan(fields=[field]), field)
        return found if self.device is None else tree_map(lambda tensor: tensor.to(self.device), found)

    def view(
        self, episodes: Iterable[int], *, sampler: Sampler | None = None, seed: int | None = None
    ) -> "ReplayBuffer":
        """A read-only buffer over the rows of these `episode_id`s, with no copy. Its rows keep their keys."""
        check_has_episodes(self._load_schema())
        ids = np.unique(as_keys(episodes if isinstance(episodes, np.ndarray | torch.Tensor) else list(episodes)))
        view: ReplayBuffer = object.__new__(ReplayBuffer)
        view._configure(sampler, seed, self.device, read_only=True)
        view._view = ViewRing(self, ids) if self._view is None else self._view.narrowed(ids)
        view._attach(view._view, None)
        return view

    def split(self, fraction: float, seed: int | None = None) -> tuple["ReplayBuffer", "ReplayBuffer"]:
        """Two views that share no episode, the second with that fraction of the episodes that are there now.

        Each samples as this buffer does, with a sampler of its own.
        """
        fraction = check_float("fraction", fraction, 0, 1)
        rng = np.random.default_rng(check_optional_int("seed", seed, 0))
        check_has_episodes(self._load_schema())
        ids = rng.permutation(summaries.list_episode_ids(self.scan(fields=["episode_id"])))
        second, first = np.split(ids, [round(fraction * len(ids))])
        seeds = [None, None] if seed is None else rng.integers(2**62, size=2).tolist()
        return self.view(first, sampler=self.sampler, seed=seeds[0]), self.view(
            second, sampler=self.sampler, seed=seeds[1]
        )

    def open_ring(self) -> Ring:
        """For a view of this buffer."""
        self._check_open()
        return self._ring

    def _read_field(self, name: str, span: Span) -> StepBatch:
        self._check_field(name)
        if span.first == span.end:
            return self._ring.columns(np.arange(0), [name])
        return self._read_fields([name], span)

    def _read_fields(self, fields: Collection[str], span: Span) -> StepBatch:
        return StepBatch.cat(self._ring.columns(keys, fields) for keys in self._ring.chunks(span.first, span.end))

    def _read_positions(self, index: RowIndex, span: Span) -> StepBatch:
        keys = keys_at(index, span)
        return StepBatch({}) if self._ring.schema is None else self._ring.read(keys)

    def __iter__(self) -> Iterator[SimpleStep]:
        return itertools.chain.from_iterable(map(self._on_device, self.scan()))

    def scan(self, batch_size: int | None = None, fields: Collection[str] | None = None) -> Iterator[StepBatch]:
        """The rows that are there now, oldest first and in bounded memory, less any that are evicted meanwhile."""
        size = check_optional_int("batch_size", batch_size)
        start, end = self._held(lambda span: (span.first, span.end))
        rewinds = self._ring.rewinds

        def read_next(span: Span) -> tuple[StepBatch | None, int]:
            """The next batch, and the key after it."""
            first = max(start, span.first)
            self._check_not_rewound(rewinds)
            if first >= end:
                return None, end
            keys = next(self._ring.chunks(first, end)) if size is None else np.arange(first, min(end, first + size))
            batch = self._ring.read(keys, fields)
            if fields is not None:
                batch = StepBatch({name: batch[name] for name in fields if name in batch})
            return batch, first + len(keys)

        while start < end:
            batch, start = self._held(read_next)
            if batch is not None:
                yield batch

    def read_columns(self, fields: Collection[str]) -> tuple[int, StepBatch]:
        """The key of the oldest row, and these fields of all rows, as they were at one moment."""
        return self._held(lambda span: (span.first, self._read_fields(fields, span)))

    def read_stops(self, fields: Collection[str]) -> StepBatch | None:
        """These fields of the rows that end an episode or that no row follows. None if a `step_n` is below 1."""

        def read(span: Span) -> StepBatch | None:
            rows = RingView(self._ring, span)
            index = episode_index(rows)
            keys = index.list_stops(rows)
            if index.has_step_0(rows) or not len(keys):
                return None
            parts = self._ring.chunks(0, len(keys))
            return StepBatch.cat(self._ring.columns(keys[positions], fields) for positions in parts)

        return self._held(read)

    def read_keys(self, keys: np.ndarray) -> StepBatch:
        """The rows of keys that were in the ring when they were chosen."""

        rewinds = self._ring.rewinds

        def read(span: Span) -> StepBatch:
            self._check_not_rewound(rewinds)
            if keys.min() < span.first:
                raise StorageError(f"a writer evicted rows of {self._ring.name} while they were read; use a snapshot")
            return self._ring.read(keys)

        return self._held(read)

    def read_notes(self) -> dict[str, Any]:
        """A small JSON object that is kept with the rows."""
        return self._ring.read_notes()

    # Keeping and letting go

    def flush(self) -> None:
        """Put the rows on the disk, and save the sampler's state if this handle has changed it."""
        self._check_open()
        if self.read_only:
            return
        self._ring.flush()  # first, so that the rows are safe even if the sampler finds no room
        if self._owner_process == os.getpid() and self._draw_state.may_differ_from_stored():
            self._held(self._save_changes_to_sampler, write=True)

    def _save_changes_to_sampler(self, span: Span) -> None:
        self._restart_if_rewound()
        encoded = self._draw_state.encode_changes(self._ring.load_sampler())
        if encoded is not None:
            self._ring.save_sampler(encoded)
        self._draw_state.mark_saved(encoded)

    def close(self) -> None:
        """Flush, and let go of the rows. Those in memory, or in shared memory that this handle made, are freed."""
        if self._closed:
            return
        rows_outlive_handle = self._free_shared_memory is None and self.reach is not Reach.PROCESS
        try:
            if rows_outlive_handle:
                self.flush()
        finally:
            self._release()

    def delete(self) -> None:
        """Remove the stored rows, and nothing else, and close."""
        self._check_writable()
        self._ring.delete()
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def save(self, directory: PathOrUrl) -> None:
        """Write a snapshot that `open` reads. It replaces an earlier snapshot in one step, and holds no writer up."""
        self._check_open()
        path = directory_of(directory)
        ring = self._ring
        is_own_directory = isinstance(ring, DirectoryRing) and path.exists() and path.samefile(ring.directory)
        if is_own_directory:
            self._check_writable()
            ring.flush()
            ring.save_sampler(self._held(lambda span: self._encode_sampler(with_rng=True)))
        else:
            snapshot.to_directory(ring, self._encode_sampler, path)

    def state_dict(self) -> dict[str, Any]:
        """The rows, the sampler and its random state, as tensors and plain values."""
        self._check_open()
        return snapshot.to_state_dict(self._ring, self._encode_sampler)

    def to_store(
        self,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "fastrl_lite",
        device: Device | None = None,
        **kwargs: object,
    ) -> Self:
        """Upload in chunks to a fresh name below `prefix`, and return the buffer there. `kwargs` go to redis-py."""
        self._check_open()
        uploaded: Self = object.__new__(type(self))
        uploaded._configure(None, None, self.device if device is None else device, read_only=False)
        server = RedisServer.with_unused_name(backend, host, port, db, unix_socket_path, prefix, kwargs)
        uploaded._attach(snapshot.to_server(self._ring, self._encode_sampler, server), server.location)
        return uploaded

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # a shallow one would share this handle's sampler and files

    def __getstate__(self) -> dict[str, object]:
        self._check_open()
        state = vars(self) | {"_free_shared_memory": None}
        state["_rewinds"] = self._rewinds - self._ring.rewinds  # the copy's ring counts from 0
        if isinstance(self._ring, MemoryRing):
            state["_ring"] = tree_map(_tensor_to_array, self.state_dict())  # arrays cost a worker no descriptors
        elif self.location is not None:
            state["location"] = self._ring.name  # absolute, since the copy may have another working directory
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._owner_process = os.getpid()
        self._draw_state.mark_saved(None)  # it is for the handle that changed the sampler to save it
        if isinstance(state["_ring"], dict):
            self._ring, _ = snapshot.from_state_dict(tree_map(_array_to_tensor, state["_ring"]))

    # Seeing

    def to_pandas(self) -> "pd.DataFrame":
        """A DataFrame of all rows, oldest first."""
        from fastrl_lite.interop.dataframes import to_pandas

        return to_pandas(self[:])

    def episodes(self) -> "pd.DataFrame":
        """A DataFrame with a row for each episode: its env, length and return, and how it ended."""
        from fastrl_lite.interop.episodes import episodes

        return episodes(self)

    def plot(self, path: PathOrUrl | None = None) -> "Figure":
        """A figure of returns over time, episode lengths and actions, also saved to `path` if one is given."""
        from fastrl_lite.interop.plots import plot

        return plot(self, path)

    def save_gif(self, path: PathOrUrl, episode: int, *, fps: float = 30) -> None:
        """Animate one episode, from `image` or from pixel observations."""
        from fastrl_lite.interop.gifs import save_gif

        save_gif(self, path, episode, fps=fps)

    def __repr__(self) -> str:
        return display.table_text(*self._summary(3))

    def _repr_html_(self) -> str:
        return display.table_html(*self._summary(5))

    def _summary(self, shown_rows: int) -> tuple[str, tuple[Leaf, ...], Iterable[SimpleStep]]:
        """A title, the leaves of a row, and the first rows."""
        title = f"ReplayBuffer {self._describe_place()}"
        try:
            length = len(self)
            first_rows = self[:shown_rows]
        except StorageError:
            return f"{title} ({'closed' if self._closed else 'out of reach'})", (), ()
        facts = [f"{title}: {length:,} of {display.counted(self.capacity, 'row')}"]
        schema = self._ring.schema
        if schema is not None:
            size = display.size_text(length * schema.row_bytes)
            if schema.cell_count:
                size += " and values of varying length"
            facts.append(f"frames={self.frames!r}" if self.frames else size)
        facts.append(repr(self.sampler))
        return ", ".join(facts), () if schema is None else schema.leaves, first_rows

    def _describe_place(self) -> str:
        if self._view is not None:
            return f"as a view of {display.counted(len(self._view.episodes), 'episode')}"
        if self.location:
            return f"at {self.location}"
        return "in memory" if self.reach is Reach.PROCESS else "shared"

    # Helpers

    def _held(self, action: Callable[[Span], Result], write: bool = False, wait: Wait = Wait.BRIEFLY) -> Result:
        if self._closed:
            self._check_open()
        return self._ring.at_one_moment(action, write, wait)

    def _restart_if_rewound(self) -> bool:
        """If the ring has been put back to an earlier time, what the sampler knows is of other rows."""
        ring = self._ring
        if ring.rewinds == self._rewinds:
            return False
        self._draw_state.restart(ring.capacity, ring.load_sampler(), ring.sampler_place)
        self._rewinds = ring.rewinds
        return True

    def _encode_sampler(self, with_rng: bool) -> bytes:
        self._restart_if_rewound()
        return self._draw_state.encode(with_rng)

    def _check_not_rewound(self, rewinds: int) -> None:
        if self._ring.rewinds != rewinds:
            raise StorageError(f"{self._ring.name} was put back to an earlier time while it was being read")

    def _load_schema(self) -> Schema | None:
        """Another handle may have made the first write."""
        return self._held(lambda span: self._ring.schema, wait=_NEVER)

    def _release(self) -> None:
        self._closed = True
        self._draw_state.release()
        self._ring.close()
        if self._free_shared_memory is not None:
            self._free_shared_memory()

    def _on_device(self, batch: StepBatch) -> StepBatch:
        return batch if self.device is None else batch.to(self.device)

    def _check_field(self, name: str) -> None:
        schema = self._ring.schema
        fields = () if schema is None else schema.fields
        if name not in fields:
            raise KeyError(f"this buffer has no field {name!r}; it has {', '.join(fields) or 'none yet'}")

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError(f"{self._ring.name} has been closed")

    def _check_writable(self) -> None:
        if self._closed or self.read_only:
            self._check_open()
            if self._view is not None:
                self._view.refuse()
            raise StorageError(f"{self._ring.name} is open read-only; pass read_only=False to write to it")


def _checked_device(device: Device | None) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from None


def _tensor_to_array(value: object) -> object:
    return value.numpy() if isinstance(value, torch.Tensor) else value


def _array_to_tensor(value: object) -> object:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value
