"""The replay buffer: one class over every back end and sampler.

This file makes, keeps and shows a buffer. `handle.py` says what one is, and its other methods are in `writing.py`,
`drawing.py` and `reading.py`.
"""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from fastrl_lite._arguments import check_choice, check_float, check_int, check_optional_int
from fastrl_lite._optional import require
from fastrl_lite._process import scratch_directory
from fastrl_lite.buffers import snapshot, summaries
from fastrl_lite.buffers.drawing import Drawing
from fastrl_lite.buffers.frames import FRAME_MODES
from fastrl_lite.buffers.indexing import as_keys
from fastrl_lite.buffers.reading import Reading
from fastrl_lite.buffers.rings.base import Ring
from fastrl_lite.buffers.rings.directory import DirectoryRing
from fastrl_lite.buffers.rings.memory import MemoryRing
from fastrl_lite.buffers.rings.opening import directory_of, open_or_create_ring, open_ring, ring_exists
from fastrl_lite.buffers.rings.redis.server import RedisServer
from fastrl_lite.buffers.rings.view import ViewRing, check_has_episodes
from fastrl_lite.buffers.span import MAX_CAPACITY, Span
from fastrl_lite.buffers.writing import Writing
from fastrl_lite.data import SimpleStep, display
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.step import Device
from fastrl_lite.data.tree import tree_map
from fastrl_lite.errors import StorageError
from fastrl_lite.locations import PathOrUrl
from fastrl_lite.places import Reach
from fastrl_lite.samplers import Sampler

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class ReplayBuffer(Writing, Drawing, Reading):
    """A ring of rows with any named fields; the first write fixes their names, shapes and dtypes.

    `location` is `None` for memory (shared memory with `shared=True`), a directory, or a Redis URL. One that holds
    a buffer is continued. `frames` is "dedupe" or "compress", for stacked observations. Reads go to `device`.
    """

    _free_shared_memory: Callable[[], object] | None = None  # only on the handle that made it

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
        first_view = self.view(first, sampler=self.sampler, seed=seeds[0])
        second_view = self.view(second, sampler=self.sampler, seed=seeds[1])
        return first_view, second_view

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

    def _release(self) -> None:
        self._closed = True
        self._draw_state.release()
        self._ring.close()
        if self._free_shared_memory is not None:
            self._free_shared_memory()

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
        from fastrl_lite.episodes.statistics import list_episodes

        return list_episodes(self)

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


def _tensor_to_array(value: object) -> object:
    return value.numpy() if isinstance(value, torch.Tensor) else value


def _array_to_tensor(value: object) -> object:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value
