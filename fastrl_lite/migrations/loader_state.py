"""Turning a loader's state of version 1 or 2 into one of version 3.

The rows that such a state holds lack `next_step_n` and their gamma. The pipes before them say what they are. Single
steps get `step_n + 1`, if their source now gives that field. Merged rows get the gamma of the pipe that merged them,
and stay without a span, since a terminal row does not show its own. The exception is a skip's rows that still have to
go into windows, which need one.
"""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.columns import device_of
from fastrl_lite.data.merged import NEXT_STEP_N
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.tree import MAX_DEPTH
from fastrl_lite.episodes.windows import WindowBatch, fold_steps
from fastrl_lite.migrations import loader_state_1
from fastrl_lite.migrations.loader_state_1 import kind_of
from fastrl_lite.runtime import plain
from fastrl_lite.runtime.checkpoint import check_checksum, check_same_pipeline, load_parts
from fastrl_lite.runtime.held import find_rows
from fastrl_lite.runtime.loader import PipeLoader
from fastrl_lite.runtime.node import Description, State
from fastrl_lite.runtime.runner import Runner

Pipe = Any  # a node, of a class that is known by its name


class _Origin(NamedTuple):
    """What the pipes up to some point make of rows."""

    is_standard: bool = False  # whether they come from a source that gives `next_step_n`
    gamma: float | None = None
    stride: int | None = None  # of the skip that merged them, if nothing has merged them since
    window: int | None = None  # the `n` of the last `nstep`


def upgrade(state: State, runner: Runner) -> State:
    """The same state for `runner`, in today's form but for its checksum. A ValueError says why it does not fit."""
    if state["version"] == 1:
        _check_firstlast(state.get("pipes"), runner)
        loader_state_1.check_same_pipes(state.get("pipes"), runner)
        workers, undelivered = load_parts(state, loader_state_1.loads)
        workers, warnings = loader_state_1.upgrade_workers(workers, runner)
        state = state | {"warnings": [*filter(None, [state.get("warning")]), *warnings]}
    else:
        check_checksum(state)
        _check_firstlast([entry["pipe"] for entry in state["pipeline"]], runner)
        check_same_pipeline(list(map(_upgrade_settings, state["pipeline"])), runner.describe())
        workers, undelivered = load_parts(state, plain.loads)
    root = runner.nodes()[0]
    for worker in workers:
        _upgrade_tree(root, worker["pipes"])
    undelivered = _upgrade_items(undelivered, _origin_of(root))
    return state | {"workers": list(map(plain.dumps, workers)), "undelivered": plain.dumps(undelivered)}


def _check_firstlast(names: object, runner: Runner) -> None:
    """`GymTransformBlock` used to flatten windows unless it was told to merge them."""
    own = [entry["pipe"] for entry in runner.describe()]
    if (
        isinstance(names, list)
        and "NStepFlattener" in names
        and "NStepFlattener" not in own
        and "FirstLastMerger" in own
    ):
        raise ValueError(
            "state_dict was taken with NStepFlattener, but this loader has FirstLastMerger. "
            "A GymTransformBlock needs firstlast=False to go on from it"
        )


def _upgrade_settings(entry: Description) -> Description:
    settings = entry["settings"]
    if entry["pipe"] == "NSkipper" and settings.get("n") == 1:  # which has nothing to accumulate
        return {"pipe": "NSkipper", "settings": settings | {"accumulate": False}}
    return entry


def _origin_of(node: Pipe) -> _Origin:
    """Of the rows that it gives."""
    kind = kind_of(node)
    if kind in ("GymStepper", "VectorStepper"):
        return _Origin(is_standard=True)
    if kind == "DatasetReader":
        return _Origin(is_standard=any(leaf.name == NEXT_STEP_N for leaf in node.row_leaves()))
    if kind == "Replay":
        return _Origin()
    if isinstance(node, PipeLoader):
        return _origin_of(node._runner.nodes()[0])  # noqa: SLF001
    before = _origin_before(node)
    if kind == "NSkipper" and node.joins_rows():
        return _Origin(gamma=node.gamma, stride=node.n if before.gamma is None else None)
    if kind == "FirstLastMerger" and before.window != 1:
        return _Origin(gamma=node.gamma)
    return before._replace(window=node.n) if kind == "NStepper" else before


def _origin_before(node: Pipe) -> _Origin:
    """Of the rows that it takes. Those of unlike sources are left as they are."""
    origins = set(map(_origin_of, node.source_nodes))
    return origins.pop() if len(origins) == 1 else _Origin()


def _upgrade_tree(node: Pipe, tree: State | None) -> None:
    """In place."""
    if tree is None:
        return
    state, sources, before = tree["state"], tree["sources"], _origin_before(node)
    kind, source_kinds = kind_of(node), list(map(kind_of, node.source_nodes))
    source_state = sources[0]["state"] if sources and sources[0] else {}
    fills_windows = kind == "NStepper" and node.n > 1 and before.gamma is not None
    if kind == "FirstLastMerger" and before.gamma is not None and before.window != 1:
        state["unpushed"] = [_merged(item, node.gamma) for item in state["unpushed"]]
        if source_kinds == ["NStepper"] and source_state:
            source_state["ready"] = [_merged(item, node.gamma) for item in source_state["ready"]]
    if fills_windows and source_kinds == ["NSkipper"] and _has_whole_strides(node.source_nodes[0], source_state):
        state["own"] = _map_rows(state["own"], lambda rows: _upgrade_rows(rows, before, are_whole=True))

    for source, saved in zip(node.source_nodes, sources, strict=True):
        _upgrade_tree(source, saved)
    for name in state:
        state[name] = _upgrade_items(state[name], _origin_of(node) if name == "ready" else before)

    waiting = [state["own"], state["unpushed"], source_state.get("ready")] if fills_windows else []
    if any(NEXT_STEP_N not in rows for rows in find_rows(waiting) if not isinstance(rows, WindowBatch)):
        raise ValueError(
            "state_dict is from an earlier release, and holds rows that nskip has merged and whose 'next_step_n' it "
            "does not show, so nstep cannot go on from them. Load another checkpoint, or start without one"
        )


def _has_whole_strides(skipper: Pipe, state: State) -> bool:
    """Whether no gap or flush can have cut short a row that this skip gave and that the next pipe still holds."""
    has_no_gaps = all(kind_of(source) in ("GymStepper", "VectorStepper") for source in skipper.source_nodes)
    return has_no_gaps and bool(state) and not any(map(state.get, ("ready", "has_gap", "is_flushed", "may_be_flushed")))


def _merged(item: object, gamma: float) -> object:
    """Windows of a skip's rows are merged here, since their rows are known to follow each other but cannot show it."""

    def merge(window: tuple[SimpleStep, ...]) -> SimpleStep:
        stops = itertools.chain((step.step_n for step in window[1:]), [window[-1].step_n + 1])
        merged = fold_steps([step.replace(next_step_n=stop) for step, stop in zip(window, stops)], gamma, True)
        return StepBatch.from_rows(merged.to_rows(omit=[NEXT_STEP_N]))[0]

    if isinstance(item, WindowBatch):
        return StepBatch.stack(list(map(merge, item)))
    return merge(tuple(item)) if isinstance(item, tuple | list) else item


def _upgrade_items(value: Any, origin: _Origin) -> Any:
    return _map_rows(value, lambda rows: _upgrade_rows(rows, origin))


def _upgrade_rows(rows: Rows, origin: _Origin, are_whole: bool = False) -> Rows:
    schema = rows.schema
    if schema.gamma is not None:  # upgraded already
        return rows
    if NEXT_STEP_N in schema.fields:  # a user's own
        return rows.with_gamma(origin.gamma)
    spans: np.ndarray | int | None = None
    if ("step_n",) in schema.positions and origin.is_standard:
        spans = 1
    elif origin.stride and all(schema.scalar(rows.records, name) is not None for name in ("step_n", "discount")):
        spans = _skipped_spans(rows, origin, are_whole)
    if spans is None:
        return rows.with_gamma(origin.gamma)
    arrays = {}
    for path, (array, dtype) in rows.arrays().items():
        arrays[path] = array, dtype
        if path == ("step_n",):
            arrays[NEXT_STEP_N,] = array.astype(np.int64) + spans, "int64"
    return Rows.from_arrays(arrays, gamma=origin.gamma)


def _skipped_spans(rows: Rows, origin: _Origin, are_whole: bool) -> np.ndarray | None:
    """A skip's row reaches the next kept step, unless it was cut short. None if that leaves any row's span open."""
    assert origin.stride is not None and origin.gamma is not None
    step_n = rows.numbers("step_n", np.int64)
    longest = np.where(step_n == 1, 1, -step_n % origin.stride + 1)
    # A row of k steps has the discount gamma ** (k - 1), unless it is terminal.
    candidates = np.arange(1, origin.stride + 1)
    fits = np.isclose(rows.numbers("discount", np.float64)[:, None], origin.gamma ** (candidates - 1), 1e-5, 0)
    fits = (fits | (longest == 1)[:, None]) & (candidates <= longest[:, None])
    if (fits.sum(axis=1) == 1).all():
        return fits.argmax(axis=1) + 1
    return longest if are_whole else None


def _map_rows(value: Any, change: Callable[[Rows], Rows], depth: int = MAX_DEPTH) -> Any:
    """`value` with the rows of each item in it changed. Containers that can be are changed in place."""
    if isinstance(value, WindowBatch):
        rows, held = change(Rows.join(value.parts)), len(value.parts[0])
        return WindowBatch([rows[:held], rows[held:]], value.following, value.firsts, value.lengths)
    if type(value) in (SimpleStep, StepBatch) and value.fields:
        before = value.to_rows()
        if (rows := change(before)) is before:
            return value
        item: Any = StepBatch.from_rows(rows)
        if type(value) is SimpleStep:
            item = item[0]
            item.is_collated = value.is_collated
        device = device_of(value.unpacked_fields)
        return item if device == "cpu" else item.to(device)
    if not depth or next(find_rows(value, depth), None) is None:
        return value
    if type(value) is tuple:
        return tuple(_map_rows(part, change, depth - 1) for part in value)
    if isinstance(value, dict | list | deque):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _map_rows(value[key], change, depth - 1)
    return value
