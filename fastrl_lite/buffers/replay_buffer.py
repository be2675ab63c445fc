"""The replay buffer: one class over every back end and sampler."""

import copy
import functools
import itertools
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastrl_lite._arguments import check_choice, check_int
from fastrl_lite._files import Result
from fastrl_lite._optional import require
from fastrl_lite._process import scratch_directory
from fastrl_lite.buffers import snapshot
from fastrl_lite.buffers.directory import DirectoryRing
from fastrl_lite.buffers.frames import FRAME_MODES
from fastrl_lite.buffers.local import MemoryRing
from fastrl_lite.buffers.redis_ring import RedisRing
from fastrl_lite.buffers.redis_server import RedisServer, is_redis_url
from fastrl_lite.buffers.ring import MAX_CAPACITY, Evicted, Ring, Span
from fastrl_lite.buffers.sampler import RingView, Sampler
from fastrl_lite.buffers.sampling import Sampling
from fastrl_lite.data import SimpleStep, StepBatch, display
from fastrl_lite.data.old_rows import pack_row, pack_rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import tree_map
from fastrl_lite.data.values import to_array
from fastrl_lite.errors import NothingToSample, StorageError
from fastrl_lite.places import Reach

Location = str | os.PathLike
Device = torch.device | str | int | None


class ReplayBuffer:
    """A ring of rows with any named fields; the first write fixes their names, shapes and dtypes.

    `location` is `None` for memory (shared memory with `shared=True`), a directory, or a Redis URL. One that holds
    a buffer is continued. `frames` is "dedupe" or "compress", for stacked observations. Reads go to `device`.
    """

    _discard: Callable[[], Any] | None = None  # frees shared memory, on the handle that made it

    def __init__(
        self,
        capacity: int,
        location: Location | None = None,
        *,
        sampler: Sampler | None = None,
        seed: int | None = None,
        device: Device = None,
        shared: bool = False,
        frames: str | None = None,
    ) -> None:
        if (capacity := check_int("capacity", capacity)) > MAX_CAPACITY:
            raise ValueError(f"capacity must be at most {MAX_CAPACITY:,}, not {capacity:,}")
        if check_choice("frames", frames, (None, *FRAME_MODES)) == "compress":
            require("lz4.block", "compress")
        if shared and location is not None:
            raise ValueError("shared=True is for memory; a buffer with a location is shared already")
        self._configure(sampler, seed, device, read_only=False)
        ring: Ring
        if shared:
            directory, self._discard = scratch_directory(self)
            ring = DirectoryRing.open_or_create(directory, capacity, frames, durable=False)
        elif location is None:
            ring = MemoryRing(capacity, frames)
        elif not is_redis_url(location):
            ring = DirectoryRing.open_or_create(_directory(location), capacity, frames)
        elif frames is None:
            ring = RedisRing(RedisServer(str(location)), capacity)
        else:
            raise ValueError("frames is for local buffers, not for Redis")
        for name, given, found in (("capacity", capacity, ring.capacity), ("frames", frames, ring.frames)):
            if given not in (None, found):
                ring.close()
                raise ValueError(f"{name} is {given!r}, but the buffer at {ring.name} has {name} {found!r}")
        self._attach(ring, location)

    @classmethod
    def open(
        cls,
        location: Location,
        *,
        read_only: bool = True,
        sampler: Sampler | None = None,
        seed: int | None = None,
        device: Device = None,
    ) -> "ReplayBuffer":
        """Open a stored buffer or a snapshot, with the sampler that was saved there unless one is given."""
        buffer = object.__new__(cls)._configure(sampler, seed, device, read_only)
        if is_redis_url(location):
            return buffer._attach(RedisRing(RedisServer(str(location))), location)
        return buffer._attach(DirectoryRing.open(_directory(location), read_only), location)

    @classmethod
    def from_state_dict(
        cls, state: dict[str, Any], *, sampler: Sampler | None = None, seed: int | None = None, device: Device = None
    ) -> "ReplayBuffer":
        """A buffer in memory, equal to the one that gave `state`."""
        buffer = object.__new__(cls)._configure(sampler, seed, device, read_only=False)
        ring, stored_sampler = snapshot.from_state_dict(state)
        return buffer._attach(ring, None, stored_sampler)

    def _configure(self, sampler: Sampler | None, seed: int | None, device: Device, read_only: bool) -> "ReplayBuffer":
        self._sampling, self.device, self.read_only = Sampling(sampler, seed), _checked_device(device), read_only
        self._closed, self._home = False, os.getpid()
        return self

    def _attach(self, ring: Ring, location: Location | None, stored_sampler: bytes | None = None) -> "ReplayBuffer":
        self._ring = ring
        self.location = ring.name if isinstance(ring, RedisRing) else location and os.fspath(location)
        self._sampling.start(ring.capacity, stored_sampler or ring.load_sampler(), ring.sampler_place())
        return self

    @property
    def capacity(self) -> int:
        return self._ring.capacity

    @property
    def total_added(self) -> int:
        """The number of rows ever added, which is the next row's key."""
        return self._held(lambda span: span.end)

    @property
    def sampler(self) -> Any:
        """This handle's sampler, for changing its settings."""
        return self._sampling.sampler

    @property
    def frames(self) -> str | None:
        return self._ring.frames

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the columns; none before the first write."""
        return self._held(lambda span: tuple(self._ring.schema.fields) if self._ring.schema else ())

    @property
    def reach(self) -> Reach:
        return self._ring.reach

    @property
    def schema(self) -> Schema | None:
        """The layout of the rows; None before the first write."""
        return self._ring.schema or self._schema_now()

    @property
    def identity(self) -> str:
        """Equal for handles of the same stored buffer, however its location was spelled."""
        return self._ring._id.decode() if isinstance(self._ring, RedisRing) else os.path.realpath(self._ring.name)

    def read_notes(self) -> dict[str, Any]:
        """A small JSON object that is kept with the rows."""
        return self._ring.notes()

    def write_notes(self, changes: dict[str, Any]) -> None:
        self._ring.notes(**changes)

    def read_columns(self, fields: Collection[str]) -> tuple[int, StepBatch]:
        """The key of the oldest row, and these fields of all rows, as they were at one moment."""

        def read(span: Span) -> tuple[int, StepBatch]:
            chunks = self._ring.chunks(span.first, span.end)
            return span.first, StepBatch.cat(self._ring.columns(keys, fields) for keys in chunks)

        return self._held(read)

    def read_keys(self, keys: np.ndarray) -> StepBatch:
        """The rows of keys that were in the ring when they were chosen."""

        def read(span: Span) -> StepBatch:
            if keys.min() < span.first:
                raise StorageError(f"a writer evicted rows of {self._ring.name} while they were read; use a snapshot")
            return self._ring.read(keys)

        return self._held(read)

    @staticmethod
    def exists(location: Location) -> bool:
        """Whether a buffer is stored there."""
        if is_redis_url(location):
            return RedisRing.exists(RedisServer(str(location)))
        return (Path(location).expanduser() / "manifest.json").exists()

    def __len__(self) -> int:
        return self._held(lambda span: span.end - span.first)

    def add(self, row: Any) -> None:
        """Append one step or mapping."""
        self._check_writable()
        self._ring.append(pack_row(row, self._ring.schema or self._schema_now()))

    def extend(self, rows: Any) -> None:
        """Append a batch, a mapping of columns or a list of rows: all of them, or on an error none."""
        self._check_writable()
        if (packed := pack_rows(rows, self._ring.schema or self._schema_now())) is not None:
            self._ring.append(packed)

    def sample(self, batch_size: int) -> StepBatch:
        """Rows that the sampler chose, with their keys as `sample_key`."""
        batch_size = batch_size if type(batch_size) is int and batch_size > 0 else check_int("batch_size", batch_size)

        def draw(span: Span) -> StepBatch:
            if span.first == span.end:
                raise NothingToSample(f"cannot sample: {self._ring.name} is empty")
            sampler, view = self._sampling.sampler, RingView(self._ring, span)
            drawn = sampler.draw(view, batch_size, self._sampling.rng())
            keys, extras = drawn if isinstance(drawn, tuple) else (drawn, {})
            if not vars(type(sampler)).get("_trusted"):
                keys = view._checked(keys, padding=True).copy()
                extras = dict(StepBatch({"sample_key": keys, **extras}))
            batch = self._ring.read(keys)
            batch._columns["sample_key"] = torch.from_numpy(keys)
            for name, column in extras.items():
                batch._columns[name] = torch.from_numpy(column) if type(column) is np.ndarray else column
            return batch

        return self._on_device(self._held(draw))

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Set the priorities of sampled rows. Keys that have left the ring are ignored."""
        as_sampled = type(keys) is torch.Tensor and keys.dtype is torch.int64 and keys.is_cpu
        keys = (keys.numpy() if as_sampled else to_array(keys, ("keys",), "int64")[0]).reshape(-1)
        if isinstance(priorities, torch.Tensor):
            priorities = priorities.detach().cpu().double().numpy()
        priorities = np.asarray(priorities, np.float64)
        if priorities.ndim and priorities.size != keys.size:
            raise ValueError(f"priorities has {priorities.size} values for {keys.size} keys")
        priorities = priorities.reshape(-1) if priorities.ndim else np.full(keys.size, priorities)
        self._held(lambda span: self.sampler.update_priorities(RingView(self._ring, span), keys, priorities))

    def __getitem__(self, index: Any) -> Any:
        """A step, a batch or a column, as copies, oldest row first."""

        def read(span: Span) -> Any:
            if isinstance(index, str):
                self._check_field(index)
                chunks = self._ring.chunks(span.first, span.end) if span.end > span.first else [np.arange(0)]
                return StepBatch.cat(self._ring.columns(keys, [index]) for keys in chunks)
            keys = _keys(index, span)
            return self._ring.read(keys) if self._ring.schema else StepBatch({})

        batch = self._on_device(self._held(read))
        return batch[index] if isinstance(index, str) else batch[0] if _is_position(index) else batch

    def __setitem__(self, index: Any, rows: Any) -> None:
        """Overwrite a row, rows or a column."""
        self._check_writable()
        if self.frames:
            raise StorageError(f"a buffer with frames={self.frames!r} refuses assignment, since its rows share frames")

        def write(span: Span) -> None:
            keys, given = _keys(slice(None) if isinstance(index, str) else index, span), rows
            if isinstance(index, str):
                self._check_field(index)
                given = dict(self._ring.read(keys)) | {index: rows}
            packed = (pack_row if _is_position(index) else pack_rows)(given, self._ring.schema)
            if (count := len(packed[1]) if packed else 0) != len(keys):
                raise ValueError(f"cannot assign {count} rows to {len(keys)} positions")
            if packed:
                self._ring.assign(keys, packed[1])

        self._held(write, write=True)

    def __iter__(self) -> Iterator[SimpleStep]:
        return itertools.chain.from_iterable(map(self._on_device, self.scan()))

    def scan(self, batch_size: int | None = None, fields: Collection[str] | None = None) -> Iterator[StepBatch]:
        """The rows that are there now, oldest first and in bounded memory, less any that are evicted meanwhile."""
        size = None if batch_size is None else check_int("batch_size", batch_size)
        start, end = self._held(lambda span: span[:2])

        def read(span: Span) -> tuple[int, StepBatch | None]:
            if (first := max(start, span.first)) >= end:
                return end, None
            keys = np.arange(first, min(end, first + size)) if size else next(self._ring.chunks(first, end))
            batch = self._ring.read(keys, fields)
            return first + len(keys), batch if fields is None else StepBatch(
                {n: batch[n] for n in fields if n in batch}
            )

        while start < end:
            start, batch = self._held(read)
            if batch is not None:
                yield batch

    def flush(self) -> None:
        """Put the rows on the disk, and save the sampler's state if this handle has changed it."""
        self._check_open()
        if not self.read_only:
            if self._home == os.getpid() and self._sampling.worth_saving(lambda: self._ring.load_sampler() is None):
                self._ring.save_sampler(self._held(lambda span: self._sampling.encode(with_rng=False)))
                self._sampling.saved()
            self._ring.flush()

    def close(self) -> None:
        """Flush, and let go of the rows. Those in memory, or in shared memory that this handle made, are freed."""
        if self._closed:
            return
        try:
            if self._discard is None and self.reach is not Reach.PROCESS:
                self.flush()
        finally:
            self._release()

    def delete(self) -> None:
        """Remove the stored rows, and nothing else, and close."""
        self._check_writable()
        self._ring.delete()
        self._release()

    def __enter__(self) -> "ReplayBuffer":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def save(self, directory: Location) -> None:
        """Write a snapshot that `open` reads. It replaces an earlier snapshot in one step; writers wait meanwhile."""
        self._check_open()
        path = _directory(directory)
        if isinstance(self._ring, DirectoryRing) and path.exists() and path.samefile(self._ring.directory):
            self._check_writable()
            self._ring.save_sampler(self._held(lambda span: self._sampling.encode(with_rng=True)))
            return self._ring.flush()
        snapshot.save(self._ring, self._sampling, path)

    def state_dict(self) -> dict[str, Any]:
        """The rows, the sampler and its random state, as tensors and plain values."""
        self._check_open()
        return self._ring.hold(functools.partial(snapshot.to_state_dict, self._ring, self._sampling), firm=True)

    def to_store(
        self,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "fastrl_lite",
        device: Device = None,
        **kwargs: Any,
    ) -> "ReplayBuffer":
        """Upload in chunks to a fresh name below `prefix`, and return the buffer there. `kwargs` go to redis-py."""
        self._check_open()
        target = object.__new__(type(self))._configure(None, None, self.device if device is None else device, False)
        server = RedisServer.fresh(backend, host, port, db, unix_socket_path, prefix, kwargs)
        ring = self._ring.hold(functools.partial(snapshot.upload, self._ring, self._sampling, server), firm=True)
        return target._attach(ring, ring.name)

    def to_pandas(self) -> Any:
        """A DataFrame of all rows, oldest first."""
        from fastrl_lite.interop.dataframes import to_pandas

        return to_pandas(self[:])

    def episodes(self) -> Any:
        """A DataFrame with a row for each episode: its env, length and return, and how it ended."""
        from fastrl_lite.interop.episodes import episodes

        return episodes(self)

    def plot(self, path: Location | None = None) -> Any:
        """A figure of returns over time, episode lengths and actions, also saved to `path` if one is given."""
        from fastrl_lite.interop.plots import plot

        return plot(self, path)

    def save_gif(self, path: Location, episode: int, *, fps: float = 30) -> None:
        """Animate one episode, from `image` or from pixel observations."""
        from fastrl_lite.interop.gifs import save_gif

        save_gif(self, path, episode, fps=fps)

    def __repr__(self) -> str:
        return display.table_text(*self._summary(3))

    def _repr_html_(self) -> str:
        return display.table_html(*self._summary(5))

    def _summary(self, rows: int) -> tuple[str, Any, Any]:
        place = f"at {self.location}" if self.location else "in memory" if self.reach is Reach.PROCESS else "shared"
        try:
            length, first_rows, schema = len(self), self[:rows], self._ring.schema
        except StorageError:
            return f"ReplayBuffer {place} ({'closed' if self._closed else 'out of reach'})", (), ()
        facts = [f"ReplayBuffer {place}: {length:,} of {display.counted(self.capacity, 'row')}"]
        facts += (
            [f"frames={self.frames!r}" if self.frames else display.size_text(length * schema.row_bytes)]
            if schema
            else []
        )
        return ", ".join([*facts, repr(self.sampler)]), schema.leaves if schema else (), first_rows

    def __copy__(self) -> "ReplayBuffer":
        return copy.deepcopy(self)  # a shallow one would share this handle's sampler and files

    def __getstate__(self) -> dict[str, Any]:
        self._check_open()
        state = vars(self) | {"_discard": None, "_home": None}
        if isinstance(self._ring, MemoryRing):
            # As arrays, which cost a worker no descriptors.
            plain = tree_map(lambda v: v.numpy() if isinstance(v, torch.Tensor) else v, self.state_dict())
            return state | {"_ring": plain}
        return state | {"location": self.location and self._ring.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _home=os.getpid())
        self._sampling.saved()  # it is for the handle that changed the sampler to save it
        if isinstance(plain := state["_ring"], dict):
            tensors = tree_map(lambda v: torch.tensor(v) if isinstance(v, np.ndarray) else v, plain)
            self._ring = snapshot.from_state_dict(tensors)[0]

    def _held(self, action: Callable[[Span], Result], write: bool = False) -> Result:
        """Run `action` on the ring as it stands. If writers evict its rows twice, hold them off for a third try."""
        self._check_open()
        for _ in range(2):
            try:
                return self._ring.hold(action, write)
            except Evicted:
                pass
        return self._ring.hold(action, write, firm=True)

    def _schema_now(self) -> Any:
        """Another handle may have made the first write."""
        return self._held(lambda span: self._ring.schema)

    def _release(self) -> None:
        self._closed, self.sampler._in_use = True, False
        self._ring.close()
        if self._discard is not None:
            self._discard()

    def _on_device(self, batch: StepBatch) -> StepBatch:
        return batch if self.device is None else batch.to(self.device)

    def _check_field(self, name: str) -> None:
        if name not in (fields := self._ring.schema.fields if self._ring.schema else ()):
            raise KeyError(f"this buffer has no field {name!r}; it has {', '.join(fields) or 'none yet'}")

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError(f"{self._ring.name} has been closed")

    def _check_writable(self) -> None:
        if self._closed or self.read_only:
            self._check_open()
            raise StorageError(f"{self._ring.name} is open read-only; pass read_only=False to write to it")


def _directory(location: Location) -> Path:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise TypeError(f"location must be a directory or a Redis URL, not {location!r}")
    # A mistyped URL must not become a directory with a password in its name.
    if url := re.match(r"(?i)(rediss?|unix|postgres\w*|sqlite):/|[\w+]+://", os.fspath(location)):
        raise ValueError(f"location must be a directory, or start with redis://, rediss:// or unix://, not {url[0]}")
    return Path(location).expanduser().absolute()


def _checked_device(device: Device) -> torch.device | None:
    try:
        return None if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from None


def _is_position(index: Any) -> bool:
    return isinstance(index, numbers.Integral) or getattr(index, "ndim", None) == 0


def _keys(index: Any, span: Span) -> np.ndarray:
    length = span.end - span.first
    if isinstance(index, slice):
        return span.first + np.arange(*index.indices(length))
    positions = np.atleast_1d(np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index))
    if positions.dtype == bool and positions.shape == (length,):
        return span.first + np.flatnonzero(positions)
    if positions.ndim > 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise IndexError(f"index by a position, a slice, a list of positions, a mask of {length} or a field's name")
    if (outside := (positions < -length) | (positions >= length)).any():
        raise IndexError(f"row {positions[outside][0]} is outside a buffer of {length}")
    return span.first + positions.astype(np.int64) % max(1, length)
