"""The replay buffer: one class over every back end and sampler.

It is a handle on a `Ring`, which holds the rows and may be shared with other handles and processes. Its `Sampling` is
its own. Whatever reads rows runs through `Ring.at_one_moment`, so that it sees them as they were at one time.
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
from fastrl_lite._files import Result
from fastrl_lite._finalizer import Finalizer
from fastrl_lite._optional import require
from fastrl_lite._process import scratch_directory
from fastrl_lite.buffers import access, opening, snapshot, summaries
from fastrl_lite.buffers.access import RowIndex
from fastrl_lite.buffers.frames import FRAME_MODES
from fastrl_lite.buffers.rings.base import Ring, Wait
from fastrl_lite.buffers.rings.directory.manifest import MANIFEST_NAME
from fastrl_lite.buffers.rings.directory.ring import DirectoryRing
from fastrl_lite.buffers.rings.memory import MemoryRing
from fastrl_lite.buffers.rings.redis.server import RedisServer
from fastrl_lite.buffers.rings.view import ViewRing, check_has_episodes
from fastrl_lite.buffers.sampling import Sampling, as_priorities
from fastrl_lite.buffers.span import MAX_CAPACITY, Span
from fastrl_lite.data import SimpleStep, StepBatch, display
from fastrl_lite.data.columns import move
from fastrl_lite.data.convert import Row, RowsLike, to_rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.step import Device
from fastrl_lite.data.tree import Tree, tree_map
from fastrl_lite.errors import StorageError
from fastrl_lite.locations import PathOrUrl
from fastrl_lite.places import Reach
from fastrl_lite.samplers import Sampler
from fastrl_lite.samplers.anchored import has_priorities
from fastrl_lite.samplers.fields import check_fields

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class ReplayBuffer:
    """A ring buffer of rows with any named fields. The first write fixes their names, shapes and dtypes.

    A buffer with a location is flushed by `close`, when its handle is dropped, and at exit.

    Args:
        capacity: How many rows it holds. Each further row evicts the oldest.
        location: None for memory, a directory for memory-mapped files, or a Redis URL. A buffer that is stored there
            already is continued.
        sampler: What chooses the rows of `sample`. By default the stored one, or else uniform sampling.
        seed: For the sampler's random generator.
        device: Where reads and samples are moved to.
        shared: Keep the rows in shared memory, so that other processes can write and sample them.
        frames: "dedupe" stores each frame of stacked observations once, and "compress" also compresses it.
    """

    _free_shared_memory: Callable[[], object] | None = None  # only on the handle that made it
    _finalizer: Finalizer | None = None  # only on a writable handle with a location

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

        if location is not None:
            ring, stored_sampler = opening.open_or_create_ring(location, capacity, frames)
            self._attach(ring, stored_sampler, location)
            if stored_sampler is None:
                self._sampling.save_changes()  # at once, so that no kill leaves a buffer that opens as uniform
        elif shared:
            directory, self._free_shared_memory = scratch_directory(self)
            DirectoryRing.create_if_absent(directory, capacity, frames, durable=False)
            self._attach(DirectoryRing.open(directory, read_only=False, durable=False))
        else:
            self._attach(MemoryRing(capacity, frames))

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
        """Open a stored buffer or a snapshot.

        A read-only open changes nothing that is stored, and without a `seed` draws new random rows. A writable open
        resumes a stored random state, and upgrades a buffer of an earlier release. A sampler that needs your code, such
        as a `HindsightSampler`, must be given again before `sample` can be called.

        Args:
            location: A directory or a Redis URL.
            read_only: Whether writes are refused.
            sampler: Replaces the stored sampler. It takes over the stored priorities or epoch, if it has such state
                too.
            seed: Seeds the sampler's random generator, in place of its stored state.
            device: The device that reads and samples are moved to.
        """
        buffer: Self = object.__new__(cls)
        buffer._configure(sampler, seed, device, read_only)
        buffer._attach(*opening.open_ring(location, read_only), location)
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
        """Restore a buffer from a checkpoint, in memory.

        Args:
            state: What `state_dict()` returned.
            sampler: Replaces the stored sampler. It takes over the stored priorities or epoch, if it has such state
                too.
            seed: Seeds the sampler's random generator, in place of its stored state.
            device: The device that reads and samples are moved to.
        """
        buffer: Self = object.__new__(cls)
        buffer._configure(sampler, seed, device, read_only=False)
        buffer._attach(*opening.open_state_dict(state))
        return buffer

    @staticmethod
    def exists(location: PathOrUrl) -> bool:
        """Whether a buffer is stored at `location`, a directory or a Redis URL."""
        return opening.ring_exists(location)

    def _configure(self, sampler: Sampler | None, seed: int | None, device: Device | None, read_only: bool) -> None:
        """The first half of making a handle. It comes before the ring, so that a bad argument creates nothing."""
        self._sampling = Sampling(sampler, seed)
        self.device = _checked_device(device)
        self.read_only = read_only
        self._closed = False

    def _attach(self, ring: Ring, stored_sampler: bytes | None = None, location: PathOrUrl | None = None) -> None:
        self._ring = ring
        self.location = None if location is None else os.fspath(location)
        if ring.reach is Reach.NETWORK and location is not None:
            self.location = ring.name  # which has no password
        self._sampling.start(ring, stored_sampler, is_resume=not self.read_only)
        self._flush_unless_closed(ReplayBuffer.flush)

    def _flush_unless_closed(self, flush: Callable[["ReplayBuffer"], None]) -> None:
        if self.location is not None and not self.read_only:
            ring = self._ring
            manifest = ring.directory / MANIFEST_NAME if isinstance(ring, DirectoryRing) else None
            self._finalizer = Finalizer(self, flush, manifest, ring, ring.thread_lock)

    def __del__(self) -> None:
        if self._finalizer is not None:
            self._finalizer.run(self)

    # What it holds

    @property
    def capacity(self) -> int:
        """The most rows that it holds at a time."""
        return self._ring.capacity

    @property
    def total_added(self) -> int:
        """The number of rows ever added, which is the next row's key."""
        return self.open_ring().at_one_moment(lambda span: span.end, wait=Wait.NEVER)

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the columns; none before the first write."""
        schema = self.row_schema()
        return () if schema is None else tuple(schema.fields)

    @property
    def gamma(self) -> float | None:
        """The gamma that its merged rows were made with, or None if it has had only single steps since it was empty."""
        schema = self.open_ring().at_one_moment(lambda span: self._ring.schema, wait=Wait.NEVER)
        return None if schema is None else schema.gamma

    @property
    def frames(self) -> str | None:
        """How stacked observations are stored: "dedupe", "compress", or None for plainly."""
        return self._ring.frames

    @property
    def sampler(self) -> Any:
        """This handle's sampler, for changing its settings."""
        return self._sampling.sampler

    def __len__(self) -> int:
        return self.open_ring().at_one_moment(lambda span: span.end - span.first)

    # Writing

    def add(self, row: Row) -> None:
        """Append `row`, a `SimpleStep` or a mapping from field names to values. A full buffer evicts its oldest."""
        if self._closed or self.read_only:
            self._check_writable()
        self._ring.add(row)

    def extend(self, rows: RowsLike) -> None:
        """Append several rows: all of them, or on an error none.

        Args:
            rows: A `StepBatch`, a mapping of columns, a DataFrame or a list of rows.
        """
        self._check_writable()
        packed = to_rows(rows, self._ring.load_schema(), single=False)
        if packed is not None:
            self._ring.append(packed)

    def __setitem__(self, index: RowIndex | str, rows: Tree) -> None:
        """Overwrite a row, rows or a column."""
        self._check_writable()
        if self.frames:
            raise StorageError(f"a buffer with frames={self.frames!r} refuses assignment, since its rows share frames")
        self._ring.at_one_moment(lambda span: access.assign(self._ring, span, index, rows), write=True)

    def update(self, keys: ArrayLike, **columns: Tree) -> int:
        """Overwrite some fields of sampled rows, and return how many rows were written. An error writes none.

        Args:
            keys: The rows' `sample_key`s. Evicted keys and the padding key -1 are skipped.
            **columns: The new values of each field, with the axes of `keys` first, or one number for all rows.
        """
        self._check_writable()
        if not columns:
            raise TypeError("update needs the fields to write, as in update(keys, latent=...)")
        key_array = access.checked_keys(keys)

        def write(span: Span) -> int:
            return 0 if self._sampling.restart_if_rewound() else access.update(self._ring, span, key_array, columns)

        return self._ring.at_one_moment(write, write=True)

    def clear(self) -> None:
        """Evict every row. The fields stay, keys go on growing, and rows of any gamma may follow."""
        self._check_writable()
        self._ring.clear()

    # Sampling

    def sample(self, batch_size: int, fields: str | Iterable[str] | None = None) -> StepBatch:
        """A batch of rows that the sampler chose, with their keys as the field `sample_key`.

        Args:
            batch_size: How many rows, runs or chunks.
            fields: Read only these fields, or dotted parts of fields such as `"state.pixels"`. The sampler's own
                fields, such as `sample_key`, come anyway.
        """
        if type(batch_size) is not int or batch_size < 1 or self._closed:
            self.open_ring()
            batch_size = check_int("batch_size", batch_size)
        batch = self._sampling.sample(batch_size, None if fields is None else check_fields(fields))
        return batch if self.device is None else batch.to(self.device)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of sampled rows, for a `PrioritizedSampler`.

        Args:
            keys: The rows' `sample_key`s. Evicted keys are ignored.
            priorities: A finite number of at least 0 for each key, or one for all. For sequences, one for each run or
                for each step. Rows of priority 0 are never drawn.
        """
        self.open_ring()
        self._sampling.update_priorities(access.as_keys(keys), as_priorities(priorities))
        if self._finalizer is not None and self._finalizer.process != os.getpid():  # a forked copy
            self._flush_unless_closed(ReplayBuffer._flush_priorities)

    # Reading

    def __getitem__(self, index: RowIndex | str) -> Any:
        """A step, a batch or a column, as copies, oldest row first."""
        if isinstance(index, str):
            return self._on_device(self._read(access.read_columns, [index]))[index]
        batch = self._on_device(self._read(access.read_positions, index))
        return batch[0] if access.is_one_position(index) else batch

    def get(self, keys: ArrayLike, fields: Collection[str] | None = None) -> Any:
        """Read rows by key: a `StepBatch`, or a `SimpleStep` for a single key.

        Args:
            keys: `sample_key`s, with up to two axes. The padding key -1 gives zeros, and an evicted key a `KeyError`.
            fields: Read only these fields.
        """
        key_array, names = access.checked_keys(keys), [fields] if isinstance(fields, str) else fields
        batch = self._on_device(self._read(access.read_keys, np.atleast_1d(key_array), names))
        return batch if key_array.ndim else batch[0]

    def __iter__(self) -> Iterator[SimpleStep]:
        return itertools.chain.from_iterable(map(self._on_device, self.scan()))

    def scan(self, batch_size: int | None = None, fields: Collection[str] | None = None) -> Iterator[StepBatch]:
        """Iterate over the present rows in batches, oldest first. Rows that are evicted meanwhile are skipped.

        Args:
            batch_size: The rows in each batch. By default, as many as fit in 8 MiB.
            fields: Read only these fields.
        """
        for batch in access.scan(self.open_ring(), check_optional_int("batch_size", batch_size), fields):
            yield batch
            self.open_ring()

    def stats(self, field: str) -> tuple[Tree, Tree]:
        """The mean and the standard deviation of `field` over all rows, each in the shape of one row's value."""
        self._read(lambda ring, span: access.check_field(ring, field))
        found = summaries.mean_and_deviation(self.scan(fields=[field]), field)
        return found if self.device is None else move({field: found}, self.device)[field]

    def view(
        self, episodes: Iterable[int], *, sampler: Sampler | None = None, seed: int | None = None
    ) -> "ReplayBuffer":
        """A read-only buffer over some episodes of this one. It copies no rows, and they keep their keys.

        Args:
            episodes: The `episode_id`s to include.
            sampler: The view's sampler, by default uniform. A prioritized one starts from this buffer's priorities.
            seed: Seeds the view's random generator.
        """
        check_has_episodes(self.row_schema())
        ids = np.unique(access.as_keys(episodes if isinstance(episodes, np.ndarray | torch.Tensor) else list(episodes)))
        view: ReplayBuffer = object.__new__(ReplayBuffer)
        view._configure(sampler, seed, self.device, read_only=True)
        view._attach(self._ring.narrowed(ids) if isinstance(self._ring, ViewRing) else ViewRing(self, ids))
        view._sampling.inherit_priorities(self._sampling)
        return view

    def split(self, fraction: float, seed: int | None = None) -> tuple["ReplayBuffer", "ReplayBuffer"]:
        """Split the present episodes at random into two views, as for training and validation.

        Each view has its own copy of this buffer's sampler, which starts from this buffer's priorities.

        Args:
            fraction: The share of the episodes that the second view gets.
            seed: Seeds the split, and the samplers of both views.
        """
        fraction = check_float("fraction", fraction, 0, 1)
        rng = np.random.default_rng(check_optional_int("seed", seed, 0))
        check_has_episodes(self.row_schema())
        ids = rng.permutation(summaries.list_episode_ids(self.scan(fields=["episode_id"])))
        second, first = np.split(ids, [round(fraction * len(ids))])
        seeds = [None, None] if seed is None else rng.integers(2**62, size=2).tolist()
        first_view = self.view(first, sampler=self.sampler, seed=seeds[0])
        second_view = self.view(second, sampler=self.sampler, seed=seeds[1])
        return first_view, second_view

    # Saving and closing

    def flush(self) -> None:
        """Put the rows on the disk, so that they outlast a power cut, and save any change to the sampler's state."""
        ring = self.open_ring()
        if not self.read_only:
            ring.flush()  # first, so that the rows are safe even if the sampler finds no room
            self._sampling.save_changes()
        elif self._sampling.has_updated and self.reach is not Reach.PROCESS:
            remedy = "save() the view" if isinstance(ring, ViewRing) else "open it with read_only=False"
            raise StorageError(f"{ring.name} is read-only, so flush cannot store its changed priorities; {remedy}")

    def _flush_priorities(self) -> None:
        if self._sampling.has_updated:
            self.flush()

    def close(self) -> None:
        """Flush, and release the files or the connection. Rows in memory are lost.

        So are those in shared memory, if this is the handle that created it.
        """
        if self._closed:
            return
        try:
            if not self.read_only and self._free_shared_memory is None and self.reach is not Reach.PROCESS:
                self.flush()
        finally:
            self._release()

    def delete(self) -> None:
        """Remove the buffer's files or Redis keys, and close it. Other files and keys are left alone."""
        self._check_writable()
        self._ring.delete()
        self._release()

    def _release(self) -> None:
        self._closed = True
        if self._finalizer is not None:
            self._finalizer.cancel()
        self._sampling.release()
        self._ring.close()
        if self._free_shared_memory is not None:
            self._free_shared_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def save(self, directory: PathOrUrl) -> None:
        """Write a snapshot of the rows and the sampler, which `ReplayBuffer.open` reads. Writers need not pause.

        Args:
            directory: A new or empty directory, or an earlier snapshot, which is replaced atomically. Saving to the
                buffer's own directory flushes it, and stores the random state too.
        """
        ring, path = self.open_ring(), opening.directory_of(directory)
        if self.reach is Reach.MACHINE and self.location and path.exists() and os.path.realpath(path) == ring.identity:
            self._check_writable()
            ring.flush()
            ring.save_sampler(ring.at_one_moment(lambda span: self._sampling.encode(with_rng=True)))
        else:
            snapshot.to_directory(ring, self._sampling.encode, path)

    def state_dict(self) -> dict[str, Any]:
        """The rows, the sampler and its random state, as tensors and plain values, for `from_state_dict`."""
        return snapshot.to_state_dict(self.open_ring(), self._sampling.encode)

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
        """Upload the rows and the sampler to a server under a new name, and return the buffer there.

        Its `location` has that name, but no password. An upload that fails is removed, if the server still answers.

        Args:
            backend: "redis" or "dragonfly".
            host: The server's host.
            port: The server's port.
            db: The number of the database.
            unix_socket_path: A Unix socket to use in place of `host` and `port`.
            prefix: The start of the new name, and so of its Redis keys.
            device: The device that the result's reads and samples are moved to. By default this buffer's.
            **kwargs: Options of the redis-py client, such as `password` or `ssl`.
        """
        ring = self.open_ring()
        uploaded: Self = object.__new__(type(self))
        uploaded._configure(None, None, self.device if device is None else device, read_only=False)
        server = RedisServer.with_unused_name(backend, host, port, db, unix_socket_path, prefix, kwargs)
        remote = snapshot.to_server(ring, self._sampling.encode, server)
        uploaded._attach(remote, remote.load_sampler(), server.location)
        return uploaded

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # a shallow one would share this handle's sampler and files

    def __getstate__(self) -> dict[str, object]:
        state = vars(self) | {"_free_shared_memory": None, "_finalizer": None}
        if isinstance(self.open_ring(), MemoryRing):
            state["_ring"] = tree_map(_tensor_to_array, self.state_dict())  # arrays cost a worker no descriptors
        elif self.location is not None:
            state["location"] = self._ring.name  # absolute, since the copy may have another working directory
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if isinstance(state["_ring"], dict):
            self._ring, _ = snapshot.from_state_dict(tree_map(_array_to_tensor, state["_ring"]))
        self._sampling.ring = self._ring
        self._flush_unless_closed(ReplayBuffer._flush_priorities)  # the rows are for the original to flush

    # For pipes, commands, views and mixtures

    @property
    def reach(self) -> Reach:
        """Who can share these rows: this process, this machine, or any machine on the network."""
        return self._ring.reach

    def open_ring(self) -> Ring:
        """The back end that holds the rows. Raises `StorageError` once the buffer is closed."""
        if self._closed:
            raise StorageError(f"{self._ring.name} has been closed")
        return self._ring

    def row_schema(self) -> Schema | None:
        """The layout of the rows; None before the first write."""
        return self.open_ring().load_schema()

    def stored_identity(self) -> str:
        """Equal for handles of the same stored buffer, however its location was spelled."""
        return self._ring.identity

    def read_notes(self) -> dict[str, Any]:
        """A small JSON object that is kept with the rows."""
        return self._ring.read_notes()

    def write_notes(self, changes: Mapping[str, object]) -> None:
        """Merge `changes`, a mapping of JSON values, into the notes that are kept with the rows."""
        self._check_writable()
        self._ring.write_notes(changes)

    def read_columns(self, fields: Collection[str]) -> tuple[int, StepBatch]:
        """The key of the oldest row, and a consistent copy of these `fields` of all rows."""
        return self._read(lambda ring, span: (span.first, access.read_columns(ring, span, fields)))

    def read_stops(self, fields: Collection[str]) -> StepBatch | None:
        """These `fields` of the rows that end an episode or have no successor.

        None if there is no such row, or if some row has a `step_n` below 1.
        """
        return self._read(access.read_stops, fields)

    def read_keys(self, keys: np.ndarray) -> StepBatch:
        """The rows of `keys`, on the CPU. Raises `StorageError` if a writer has evicted one since it was chosen."""

        def read(ring: Ring, span: Span, rewinds: int) -> StepBatch:
            access.check_not_rewound(ring, rewinds)
            if keys.min() < span.first:
                raise StorageError(f"a writer evicted rows of {ring.name} while they were read; use a snapshot")
            return ring.read(keys)

        return self._read(read, self._ring.rewinds)

    def has_priorities(self) -> bool:
        """Whether the sampler accepts `update_priorities`."""
        return has_priorities(self.sampler)

    def stamp_private_rows(self) -> object:
        """A value that changes with each write to a buffer in private memory, and None for any other."""
        if self.reach is not Reach.PROCESS:
            return None
        return self._read(lambda ring, span: (id(ring), ring.rewinds, span))

    def stamp_sampler(self) -> object:
        """A value that changes when priorities or the sampler's settings are set."""
        return self._sampling.priority_updates, self.sampler.settings()

    def count_left_in_epoch(self) -> int | None:
        """How many draws are left in this epoch. None without an `EpochSampler`, or with no row to draw."""
        return self.open_ring().at_one_moment(self._sampling.count_left_in_epoch)

    def list_anchors(self) -> np.ndarray | None:
        """The keys that a whole epoch draws, or None without an `EpochSampler`."""
        return self.open_ring().at_one_moment(self._sampling.list_anchors)

    def seed_epoch(self, number: int | None) -> tuple[int, int]:
        """A seed that all ranks share, and the epoch's `number`, which for None is one more than the last."""
        return self._sampling.seed_epoch(number)

    def sample_anchors(self, anchors: np.ndarray, fields: Iterable[str] | None) -> StepBatch:
        """Sample `fields` at `anchors`, which are some of `list_anchors()`, without advancing the epoch."""
        with self._sampling.fixing_anchors(anchors):
            return self.sample(len(anchors), fields)

    def draw_share(self) -> float:
        """A random number in [0, 1), from the generator that is saved with the sampler."""
        return self._sampling.draw_share()

    def keep_share_of_draws(self, workers: int, worker: int, restart_count: int) -> None:
        """Reseed this copy for `worker` of `workers`, and shard an epoch's rows among them.

        `restart_count` keeps a restarted worker from repeating the draws of the one that died.
        """
        self._sampling.keep_share(workers, worker, restart_count)

    def save_draws(self) -> dict[str, Any]:
        """The state of the sampler and its random generator, for a loader's checkpoint."""
        return self.open_ring().at_one_moment(lambda span: self._sampling.checkpoint())

    def load_draws(self, saved: dict[str, Any]) -> None:
        """Restore the sampler and its random generator from `saved`, a result of `save_draws`."""
        self.open_ring().at_one_moment(lambda span: self._sampling.resume(saved))

    def _read(self, function: Callable[..., Result], *arguments: object) -> Result:
        ring = self.open_ring()
        return ring.at_one_moment(lambda span: function(ring, span, *arguments))

    def _on_device(self, batch: StepBatch) -> StepBatch:
        return batch if self.device is None else batch.to(self.device)

    def _check_writable(self) -> None:
        if self._closed or self.read_only:
            if isinstance(ring := self.open_ring(), ViewRing):
                ring.refuse()
            raise StorageError(f"{ring.name} is open read-only; pass read_only=False to write to it")

    # Seeing

    def to_pandas(self) -> "pd.DataFrame":
        """A DataFrame of all rows, oldest first."""
        from fastrl_lite.interop.pandas import to_pandas

        return to_pandas(self[:])

    def episodes(self) -> "pd.DataFrame":
        """A DataFrame with a row for each episode: its env, length and return, and how it ended."""
        from fastrl_lite.episodes.statistics import list_episodes

        return list_episodes(self)

    def plot(self, path: PathOrUrl | None = None) -> "Figure":
        """A figure of returns over time, episode lengths and actions, also saved to `path` if one is given."""
        from fastrl_lite.interop.plots.charts import plot

        return plot(self, path)

    def save_gif(self, path: PathOrUrl, episode: int, *, fps: float = 30) -> None:
        """Animate one episode, from the field `image` or from pixel observations.

        Args:
            path: The GIF file to write.
            episode: An `episode_id`, or else a position in `episodes()`.
            fps: Frames per second.
        """
        from fastrl_lite.interop.plots.gifs import save_gif

        save_gif(self, path, episode, fps=fps)

    def __repr__(self) -> str:
        return display.fields_text(*self._summary(3))

    def _repr_html_(self) -> str:
        return display.fields_html(*self._summary(5))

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
        if schema is not None and schema.gamma is not None:
            facts.append(f"gamma={schema.gamma}")
        facts.append(repr(self.sampler))
        return ", ".join(facts), () if schema is None else schema.leaves, first_rows

    def _describe_place(self) -> str:
        if isinstance(self._ring, ViewRing):
            return f"as a view of {display.counted(len(self._ring.episodes), 'episode')}"
        if self.location:
            return f"at {self.location}"
        return "in memory" if self.reach is Reach.PROCESS else "shared"


def _tensor_to_array(value: object) -> object:
    return value.numpy() if isinstance(value, torch.Tensor) else value


def _array_to_tensor(value: object) -> object:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _checked_device(device: Device | None) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from None
