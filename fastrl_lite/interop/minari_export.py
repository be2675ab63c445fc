"""Writing rows as a local Minari dataset."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from fastrl_lite._files import reported
from fastrl_lite._optional import require
from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data import StepBatch
from fastrl_lite.data.display import counted
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import FieldPath
from fastrl_lite.interop.minari_layout import DATA_FILE, KEY, POSITION, VERSION, Layout, dataset_path
from fastrl_lite.interop.minari_spaces import Ranges
from fastrl_lite.interop.reading import STORE_BATCH, arrays, keyed_columns, pieces, spooled

_SCALARS = ("episode_id", "step_n", "reward", "terminated", "truncated", "discount")
_COMPRESSED_FROM = 1024  # bytes in a frame


def export(source: Any, dataset_id: str, advance: Callable[[int], Any] = lambda rows: None) -> int:
    """Write all rows of a buffer, a store or a `MinariSource` as a new dataset, and return their number.

    Episodes that lack their end or their start are written as far as they go, with a warning.
    """
    path = dataset_path(dataset_id)
    if os.path.lexists(path):
        raise ValueError(f"the Minari dataset {dataset_id} exists already, at {path}; choose another name or version")
    minari = require("minari", "minari")
    with ExitStack() as stack:
        if isinstance(buffer := source, ReplayBuffer):
            notes = source._ring.notes()
        else:  # a store can only be read in order, and its episodes are interleaved
            count = len(source) if hasattr(source, "__len__") else sum(map(len, source.scan(STORE_BATCH)))
            buffer, notes = stack.enter_context(spooled(source.scan(STORE_BATCH), count)), getattr(source, "notes", {})
        layout = Layout(_checked_schema(buffer))
        episodes, ranges = _Episodes(buffer), Ranges(layout.schema)
        # Built in a hidden directory and then renamed, so that Minari sees all of it or nothing.
        stack.enter_context(reported(path))
        root = minari.storage.get_dataset_path().absolute()  # Minari's writer fails on a relative path
        draft = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=root)))
        with require("h5py", "minari").File(draft / DATA_FILE, "w", track_order=True) as file:
            _write(file, layout, episodes, ranges, advance)
        data = draft / "dataset" / "data"
        data.mkdir(parents=True)
        spaces = getattr(source, "spaces", None) or ranges.choose(notes)
        storage = minari.dataset.minari_storage.MinariStorage.new(data, *spaces, "hdf5", jpeg_encoding=False)
        (draft / DATA_FILE).replace(data / DATA_FILE)
        rows = len(episodes.order)
        own = {"version": VERSION, "fields": layout.schema.to_json(), "rows": rows, "notes": notes}
        own |= {"interleaved": bool((np.diff(episodes.order) < 0).any()), "frames": getattr(source, "frames", None)}
        totals = {"total_episodes": len(episodes.lengths), "total_steps": rows, "dataset_size": storage.get_size()}
        storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__, **totals, KEY: own})
        if (namespace := dataset_id.rpartition("/")[0]) and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
        data.parent.rename(path)
    episodes.warn()
    return rows


def _checked_schema(buffer: ReplayBuffer) -> Schema:
    if not len(buffer) or (schema := buffer._ring.schema) is None:
        raise ValueError("there are no rows to export")
    missing = [name for name in ("state", "action", "next_state") if name not in schema.fields]
    if missing := missing + [name for name in _SCALARS if schema.scalar(schema.zeros(0), name) is None]:
        raise ValueError(
            f"Minari needs single steps with the standard fields, and these rows lack {', '.join(missing)}"
        )
    before, after = (
        {(leaf.path[1:], *leaf[1:]) for leaf in schema.leaves if leaf.path[0] == name}
        for name in ("state", "next_state")
    )
    if before != after:
        raise ValueError("Minari needs 'state' and 'next_state' to have the same shapes and dtypes")
    for leaf in schema.leaves:
        if leaf.path[0] in ("state", "action") and "complex" in leaf.dtype:
            raise ValueError(f"field {leaf.name!r} is {leaf.dtype}, which no Gymnasium space holds")
    return schema


class _Episodes:
    """A buffer's rows by episode and step, checked to be whole, single steps. Only their small fields are held."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        self.first_key, index = keyed_columns(buffer, _SCALARS)
        ids, step_n, _, terminated, truncated, discount = arrays(index).values()
        _, firsts, episode = np.unique(ids, return_index=True, return_inverse=True)
        self.order = np.lexsort((step_n, firsts[episode]))
        self.ids, self.step_n, discount = ids[self.order], step_n[self.order].astype(np.int64), discount[self.order]
        ends = (terminated != 0)[self.order] | (truncated != 0)[self.order] | (discount == 0)
        self.goes_on = np.append(self.ids[1:] == self.ids[:-1], False)
        gaps = np.diff(self.step_n, append=0)
        self.refuse((discount != 0) & (discount != 1), "has a discount that is neither 0 nor 1, as after merging")
        self.refuse(self.goes_on & (gaps == 0), "is there twice, as after flattening windows")
        self.refuse(self.goes_on & (gaps > 1), "is not followed by the next, as after skipping")
        self.refuse(self.goes_on & ends, "ends it before its last step, as after merging")
        lasts = np.flatnonzero(~self.goes_on)
        self.lengths = np.diff(lasts, prepend=-1)
        self.unfinished = int((~ends[lasts]).sum())
        self.headless = int((self.step_n[lasts - self.lengths + 1] > 1).sum())

    def refuse(self, wrong: np.ndarray, reason: str, start: int = 0) -> None:
        if wrong.any():
            at = start + int(wrong.argmax())
            raise ValueError(
                f"Minari needs unmerged steps, but step {self.step_n[at]} of episode {self.ids[at]} {reason}. "
                "Collect without n-step windows or skips (--nsteps 1 --nskips 1)."
            )

    def batches(self) -> Iterator[tuple[int, StepBatch]]:
        """The rows in order, each piece with the number of rows before it."""
        start = 0
        previous: list[StepBatch] = []
        for batch in pieces(self.buffer, self.first_key + self.order):
            found = arrays(StepBatch.cat([*previous, batch]))
            for path in (path for path in found if path[0] == "state"):
                state, next_state = (_bits(found[name, *path[1:]]) for name in ("state", "next_state"))
                at = start - len(previous)
                jumps = (next_state[:-1] != state[1:]).any(axis=1) & self.goes_on[at : at + len(state) - 1]
                self.refuse(jumps, "has a next_state that is not the next step's state, as after merging", at)
            yield start, batch
            start, previous = start + len(batch), [batch[-1:]]

    def warn(self) -> None:
        facts = [f"{self.unfinished:,} unfinished, which Minari shows as truncated"] if self.unfinished else []
        facts += [f"{self.headless:,} whose start is missing (evicted)"] if self.headless else []
        if facts:
            warnings.warn(f"exported {counted(len(self.lengths), 'episode')}: {'; '.join(facts)}", stacklevel=3)


def _bits(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)


def _write(file: Any, layout: Layout, episodes: _Episodes, ranges: Ranges, advance: Callable[[int], Any]) -> None:
    number = done = 0  # the episode in hand, and its steps that are written
    written = [(path, name) for path, name in layout.arrays.items() if path[0] != "next_state"]
    for start, batch in episodes.batches():
        found, exact = arrays(batch), batch._arrays()
        ranges.note(found)
        exact[POSITION] = episodes.order[start : start + len(batch)], "int64"
        records = layout.record.zeros(len(batch))
        for at, leaf in enumerate(layout.recorded):
            layout.record.view(records, at)[...] = exact[leaf.path][0]
        terminations = found["discount",] == 0
        cut = ~episodes.goes_on[start : start + len(batch)] & ~terminations
        columns = {name: (found[path], _final(found, path)) for path, name in written}
        columns |= {"terminations": (terminations, None), "truncations": (cut | (found["truncated",] != 0), None)}
        columns[KEY] = records, None
        row = 0
        while row < len(batch):
            length = int(episodes.lengths[number])
            end = min(len(batch), row + length - done)
            group = file.require_group(f"episode_{number}")
            is_last = done + end - row == length
            for name, (values, final) in columns.items():
                part = values[row:end]
                part = np.concatenate([part, final[end - 1 : end]]) if is_last and final is not None else part
                _put(group, name, part, done, length + (final is not None))
            row, done = end, done + end - row
            if is_last:
                group.attrs.update(id=number, total_steps=length)
                group.require_group("infos")  # Minari's repr of an episode fails without
                number, done = number + 1, 0
        advance(len(batch))


def _final(found: dict[FieldPath, np.ndarray], path: FieldPath) -> np.ndarray | None:
    """Observations and infos have one more entry than steps. What would it be, after each row?"""
    if path[0] in ("action", "reward"):
        return None
    own, following = found[path], found.get((f"next_{path[0]}", *path[1:]))
    alike = following is not None and (following.shape, following.dtype) == (own.shape, own.dtype)
    return following if alike else np.broadcast_to(np.zeros((), own.dtype), own.shape)


def _put(group: Any, name: str, values: np.ndarray, start: int, length: int) -> None:
    if not start:
        frames = values.dtype == np.uint8 and values[0].size >= _COMPRESSED_FROM
        options = {"chunks": (1, *values.shape[1:]), "compression": "gzip", "compression_opts": 1} if frames else {}
        if len(values) == length:
            group.create_dataset(name, data=values, **options)
            return
        group.create_dataset(name, (length, *values.shape[1:]), values.dtype, **options)
    group[name][start : start + len(values)] = values
