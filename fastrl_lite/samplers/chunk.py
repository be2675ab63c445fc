"""Chunks of observations and actions around each anchor, as imitation learning takes them."""

import functools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastrl_lite.data import StepBatch
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import label
from fastrl_lite.episodes.index import EpisodeIndex
from fastrl_lite.samplers.anchored import RowBuilder
from fastrl_lite.samplers.base import Sampler
from fastrl_lite.samplers.fields import (
    Fields,
    Paths,
    check_names_are_free,
    is_named,
    read_leaves,
    select_paths,
    to_batch,
)
from fastrl_lite.samplers.ring_view import RingView

Offsets = tuple[tuple[str, tuple[int, ...]], ...]


class ChunkSampler(RowBuilder):
    """Samples each field at its own steps around an anchor row, such as two observations and the next 16 actions.

    A field in `offsets` has the shape `[batch, len(steps), ...]`. A step that the buffer lacks, because it lies beyond
    the episode or beyond a gap in it, is padded with the nearest row, and the bool field `NAME_is_pad` marks it. Other
    fields and `sample_key` are the anchor's. Pictures and other wide arrays are read only at the steps that are given.

    Args:
        offsets: Maps a field, or a dotted part of one such as `"state.pixels"`, to its steps from the anchor:
            `{"state": [-1, 0], "action": range(16)}`. A row that `nskip` accumulated counts as one step.
        base: The sampler that chooses the anchors. The default is uniform.
    """

    def __init__(self, offsets: Mapping[str, Iterable[int]], *, base: Sampler | None = None) -> None:
        super().__init__(base)
        if not isinstance(offsets, Mapping) or not all(isinstance(name, str) for name in offsets):
            raise TypeError(f"offsets must map field names to steps, as {{'action': range(16)}} does, not {offsets!r}")
        if not offsets:
            raise ValueError("offsets must name at least one field")
        self._offsets: Offsets = tuple((name, _check_steps(name, steps)) for name, steps in offsets.items())

    @property
    def offsets(self) -> dict[str, list[int]]:
        """For each chunked field, its steps from the anchor."""
        return {name: list(steps) for name, steps in self._offsets}

    def settings(self) -> dict[str, object]:
        return {"offsets": self.offsets} | super().settings()

    def list_added_fields(self) -> dict[str, tuple[int, ...]]:
        return {_pad_name(name): (len(steps),) for name, steps in self._offsets}

    def _check_rows(self, rows: RingView, index: EpisodeIndex) -> None:
        if index.links.newest_overlap >= rows.first:
            raise ValueError(
                f"ChunkSampler needs rows that follow each other, but row {index.links.newest_overlap} overlaps "
                "the next of its episode, whose step_n is below its next_step_n. Store the steps without firstlast"
            )

    def _build_around(
        self, rows: RingView, index: EpisodeIndex, anchors: np.ndarray, rng: np.random.Generator, fields: Fields
    ) -> StepBatch:
        ring, stretches = rows.ring, index.stretches
        paths, anchor_paths, chunks = _plan(self._offsets, ring.schema, fields)
        back, ahead = (reach[:, None] for reach in stretches.reach(anchors))
        requests, pads = [(anchors, anchor_paths)], {}
        for chunk in chunks:
            steps = np.minimum(np.maximum(chunk.steps, back), ahead)
            keys = stretches.move(anchors.repeat(len(chunk.steps)), steps.reshape(-1))
            requests.append((keys.reshape(steps.shape), chunk.paths))
            pads[chunk.pad_name,] = steps != chunk.steps, "bool"
        found = {path: leaf for arrays in read_leaves(ring, requests) for path, leaf in arrays.items()}
        return to_batch({path: found[path] for path in paths} | pads, len(anchors), ring.stored_schema.gamma)


class _Chunk(NamedTuple):
    pad_name: str
    steps: np.ndarray
    paths: Paths


@functools.lru_cache(maxsize=64)
def _plan(offsets: Offsets, schema: Schema, fields: Fields) -> tuple[Paths, Paths, list[_Chunk]]:
    """All leaves of a sample, those that are the anchor's, and the chunks."""
    paths, chunks = select_paths(schema, fields), []
    for path in schema.positions:
        if len(names := [name for name, _ in offsets if is_named(path, [name])]) > 1:
            raise ValueError(f"offsets names {label(path)!r} twice, as {names[0]!r} and as {names[1]!r}")
    for name, steps in offsets:
        if not any(is_named(path, [name]) for path in schema.positions):
            stored = ", ".join(leaf.name for leaf in schema.leaves)
            raise ValueError(f"offsets names {name!r}, which the rows lack; they have {stored}")
        own = tuple(path for path in paths if is_named(path, [name]))
        if own or _pad_name(name) in (fields or ()):
            chunks.append(_Chunk(_pad_name(name), np.array(steps, np.int64), own))
    check_names_are_free(paths, [chunk.pad_name for chunk in chunks], "ChunkSampler")
    chunked = {path for chunk in chunks for path in chunk.paths}
    return paths, tuple(path for path in paths if path not in chunked), chunks


def _pad_name(name: str) -> str:
    return f"{name}_is_pad"


def _check_steps(name: str, steps: Iterable[int]) -> tuple[int, ...]:
    given = steps.tolist() if hasattr(steps, "tolist") else steps
    listed: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    if not all(isinstance(step, numbers.Integral) and not isinstance(step, bool) for step in listed):
        raise TypeError(f"offsets[{name!r}] must be a list of integers, not {steps!r}")
    if not listed or max(map(abs, listed)) >= 2**63:
        raise ValueError(f"offsets[{name!r}] must have at least one step, each within int64, not {steps!r}")
    return tuple(map(int, listed))
