"""Turning a loader's state of version 1 or 2 into one of version 3.

Both become a state of version 2 for each node, and those are then converted. A list with the pipes after it used to be
one node, which kept only the number of items taken, so it is run up to there when the state is loaded.

The rows that such a state holds lack `next_step_n` and their gamma. The pipes before them say what they are. Single
steps get `step_n + 1`, if their source now gives that field. Merged rows get the gamma of the pipe that merged them,
and stay without a span, since a terminal row does not show its own. The exception is a skip's rows that still have to
go into windows, which need one.
"""

import functools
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
from fastrl_lite.datapipes import combining, transforms
from fastrl_lite.episodes.windows import WindowBatch, fold_steps
from fastrl_lite.migrations import loader_state_1
from fastrl_lite.migrations.loader_state_1 import kind_of
from fastrl_lite.runtime import plain
from fastrl_lite.runtime.checkpoint import check_checksum, check_same_pipeline, load_parts
from fastrl_lite.runtime.foreign import IteratorSource, is_ours
from fastrl_lite.runtime.graph import feeders_of, pipe_name, walk
from fastrl_lite.runtime.loader import PipeLoader
from fastrl_lite.runtime.pipe import END, Description, Node, Outlet, State, chain_to, load_nodes, rewind, walk_nodes
from fastrl_lite.runtime.plain import Stateful, find_rows
from fastrl_lite.runtime.runner import Runner
from fastrl_lite.runtime.trust import OwnClasses

Pipe = Any  # a node, of a class that is known by its name
States = dict[int, State]  # by the `id` of a node

# Names that only one of the two versions has in its description of a pipeline.
_UNMATCHED = ("iterable", "ByReference", "fork or demux", "_Forker", "_Demultiplexer", "Branch", "Splitter")


class _Origin(NamedTuple):
    """What is known of rows at some point of a pipeline, from the pipes before it."""

    is_standard: bool = False  # whether they come from a source that gives `next_step_n`
    gamma: float | None = None
    stride: int | None = None  # of the skip that merged them, if nothing has merged them since
    window: int | None = None  # the `n` of the last `nstep`


def upgrade(state: State, runner: Runner, own: OwnClasses | None) -> State:
    """The same state for `runner`, in today's form but for its checksum. A ValueError says why it does not fit."""
    root = runner.root
    if state["version"] == 1:
        _check_firstlast(state.get("pipes"), runner)
        loader_state_1.check_same_pipes(state.get("pipes"), runner)
        workers, undelivered = load_parts(state, loader_state_1.loads, own)
        workers = loader_state_1.upgrade_workers(workers, runner)
        state = state | {"warnings": list(filter(None, [state.get("warning")]))}
    else:
        check_checksum(state)
        _check_firstlast([entry["pipe"] for entry in state["pipeline"]], runner)
        check_same_pipeline(_matched(map(_upgrade_settings, state["pipeline"])), _matched(runner.describe()))
        workers, undelivered = load_parts(state, plain.loads, own)
        for worker in workers:
            found: States = {}
            _read_tree(root, worker["pipes"], found)
            worker["pipes"] = found
    workers = [plain.dumps(_upgrade_worker(root, worker, len(workers))) for worker in workers]
    undelivered = _upgrade_items(undelivered, _origin_of(root))
    return state | {"workers": workers, "undelivered": plain.dumps(undelivered), "given": 0, "stored": []}


def load_and_replay(runner: Runner, state: State) -> None:
    """Load an upgraded state, and fast-forward each list, with the pipes after it, to its saved position."""

    def load(root: Node, entries: list[State | None]) -> None:
        load_nodes(root, entries)
        nodes = list(walk_nodes(root))
        for position, old in state["replays"].items():
            _replay(nodes[position], old)

    runner.load(state, load)


def _replay(node: Node, old: State) -> None:
    pipes: list[Any] = list(walk(node))
    stateful = [pipe for pipe in pipes if isinstance(pipe, Stateful) and not is_ours(pipe)]
    start = old["pass_start"] or {"seeds": [], "states": []}
    for shuffler, seed in zip((pipe for pipe in pipes if pipe_name(pipe) == "Shuffler"), start["seeds"]):
        shuffler.set_seed(seed)
    for pipe, saved in zip(stateful, start["states"]):
        if saved is not None:
            pipe.load_state_dict(saved)
    rewind(node)
    node.begin_pass(restart=True)
    chain = chain_to(node)
    for _ in range(old["taken"] + old["has_ended"]):
        if chain.next_item() is END:
            break
    for pipe, saved in zip(stateful, old["states"]):
        if plain.dumps(pipe.state_dict()) != plain.dumps(saved):
            pipe.load_state_dict(saved)
    node.outlet.ready.extendleft(reversed(old["ready"]))


def _matched(pipeline: Any) -> list[Description]:
    return [entry for entry in pipeline if entry["pipe"] not in _UNMATCHED]


def _read_tree(node: Node, tree: State | None, found: States) -> None:
    """Find each node's state in a tree of version 2, which also had a node for each third-party pipe."""
    if tree is None:
        return
    state = found[id(node)] = tree["state"]
    if "pass_start" in state:
        return
    if not isinstance(node, IteratorSource) or is_ours(node.iterable):
        for source, saved in zip(node.list_inputs(), tree["sources"]):
            _read_tree(source, saved, found)
        return
    by_part: States = {}
    _read_foreign(node.iterable, tree, by_part, found)
    parts, _ = node.find_parts()
    states = [by_part[id(part)] for part in parts if id(part) in by_part]
    found[id(node)] = {"has_ended": state.get("has_ended", False), "states": states, "tables": []}


def _read_foreign(part: object, tree: State | None, by_part: States, found: States) -> None:
    if is_ours(part) or tree is None:
        return _read_tree(part, tree, found)  # type: ignore[arg-type]
    if isinstance(part, Node):  # a subclass with an `__iter__` of its own
        return _read_tree(part, tree["sources"][0], found)
    state = tree["state"]
    if state.get("ready") or state.get("own", {}).get("held") or (state.get("taken") and "pass_start" in state):
        raise ValueError(
            f"state_dict holds items of torch's own {pipe_name(part)}, which no longer resumes: "
            "use the pipe of that name in fastrl_lite.datapipes.iter"
        )
    if isinstance(part, Stateful):
        by_part[id(part)] = state["states"][0]
    for feeder, saved in zip(feeders_of(part), tree["sources"]):
        _read_foreign(feeder, saved, by_part, found)


def _upgrade_worker(root: Node, worker: State, workers: int) -> State:
    nodes, position = list(walk_nodes(root)), worker["position"] | {"has_workers": workers > 1}
    old = {id(node): worker["pipes"][id(node)] for node in nodes if id(node) in worker["pipes"]}
    entries = {id(node): _entry_of(node, old[id(node)], position) for node in nodes if id(node) in old}
    for node in nodes:  # an item whose push had failed now waits on the pipe before
        if unpushed := old.get(id(node), {}).get("unpushed"):
            entries[id(node.list_inputs()[0])]["ready"][:0] = unpushed
    _upgrade_entries(nodes, entries, old)
    replays = {}
    for at, node in enumerate(nodes):
        if "pass_start" in old.get(id(node), {}):
            replays[at] = old[id(node)] | {"ready": entries.pop(id(node))["ready"]}
    return worker | {"pipes": [entries.get(id(node)) for node in nodes], "replays": replays}


def _entry_of(node: Pipe, old: State, position: State) -> State:
    """A node's state of version 2, as the entry that `save_nodes` would write for it."""
    entry: State = Outlet().save() | {"own": old, "is_drained": old.get("has_ended", False), "ready": []}
    is_new, is_over = position["restarts"] < 0, position["is_exhausted"]
    if "pass_start" in old:
        return entry
    if kind_of(node) != "VectorStepper":  # which keeps rows of its own under that name
        entry["ready"] = list(old.get("ready", ()))
        entry["own"] = {name: value for name, value in old.items() if name != "ready"}
    entry["total"], entry["start"] = old.get("count" if isinstance(node, transforms.Header) else "given", (0, 0))
    if isinstance(node, IteratorSource):
        own = {"taken": 0, "has_ended": entry["is_drained"], "pass_start": None, "states": old.get("states", [])}
        return entry | {"own": own}
    if "is_flushed" in old:
        own = old["own"] | {"seed": None} if isinstance(node, transforms.Shuffler) else old["own"]
        if kind_of(node) == "EpisodeHook":  # which counted no rows
            own = own | {"rows_seen": 0}
        return entry | {"own": own, "taken": old["taken"], "is_drained": old["is_flushed"], "has_gap": old["has_gap"]}
    if isinstance(node, transforms.Header):
        return entry | {"own": {"held": []}, "taken": entry["total"], "is_drained": is_new}
    if isinstance(node, combining.Cycler):
        return entry | {"is_drained": is_new or old["count"][0] - old["count"][1] == node.count}
    if isinstance(node, combining.Zipper):
        return entry | {"is_drained": is_new or old["ended_by"] is not None}
    if isinstance(node, combining.Concater | combining.Branch):
        return entry | {"is_drained": is_over}
    if isinstance(node, PipeLoader):
        return entry | {"own": old["loader"], "is_drained": not old["loader"]["in_pass"]}
    if kind_of(node) == "StoreReader":
        entry["own"].setdefault("division", "row")
        if old["seen"] and entry["own"]["division"] == "row" and position.get("has_workers") and node.goes_by_episode():
            raise ValueError(
                "state_dict is of workers that took turns by row in a StoreReader, so the windows after it would get "
                "pieces of episodes. Start again without it"
            )
    if kind_of(node).endswith("Stepper"):
        entry["own"] |= {"life": 0}
        entry["is_drained"] = old.get("source_has_ended", False)
    return entry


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
    if "state_keys" in settings:  # of a stepper
        return {"pipe": entry["pipe"], "settings": settings | {"dtype": None}}
    if entry["pipe"] == "NSkipper" and settings.get("n") == 1:  # which has nothing to accumulate
        return {"pipe": "NSkipper", "settings": settings | {"accumulate": False}}
    return entry


def _origin_of(node: Pipe) -> _Origin:
    """What is known of the rows that `node` emits."""
    kind = kind_of(node)
    if kind in ("GymStepper", "VectorStepper"):
        return _Origin(is_standard=True)
    if kind == "DatasetReader":
        return _Origin(is_standard=any(leaf.name == NEXT_STEP_N for leaf in node.row_leaves()))
    if kind == "Replay":
        return _Origin()
    if isinstance(node, PipeLoader):
        return _origin_of(node._runner.root)  # noqa: SLF001
    before = _origin_before(node)
    if kind == "NSkipper" and node.joins_rows():
        return _Origin(gamma=node.gamma, stride=node.n if before.gamma is None else None)
    if kind == "FirstLastMerger" and before.window != 1:
        return _Origin(gamma=node.gamma)
    return before._replace(window=node.n) if kind == "NStepper" else before


def _origin_before(node: Pipe) -> _Origin:
    """What is known of the rows that `node` receives: nothing, if its sources differ."""
    origins = set(map(_origin_of, node.list_inputs()))
    return origins.pop() if len(origins) == 1 else _Origin()


def _upgrade_entries(nodes: list[Pipe], entries: States, old: States) -> None:
    """Add `next_step_n` and gamma to the rows that these entries hold, in place."""
    nodes = [node for node in nodes if id(node) in entries]
    waiting = []  # rows that still have to go into windows
    for node in nodes:
        kind, entry, before = kind_of(node), entries[id(node)], _origin_before(node)
        if kind not in ("FirstLastMerger", "NStepper") or before.gamma is None:
            continue
        (source,) = node.list_inputs()
        source_entry = entries.get(id(source), {"ready": []})
        if kind == "FirstLastMerger" and before.window != 1:
            source_entry["ready"] = [_merged(item, node.gamma) for item in source_entry["ready"]]
        elif kind == "NStepper" and node.n > 1:
            waiting += [(entry, "own"), (source_entry, "ready")]
            if kind_of(source) == "NSkipper" and _has_whole_strides(source, old[id(source)]):
                entry["own"] = _map_rows(entry["own"], functools.partial(_upgrade_rows, origin=before, are_whole=True))
    for node in nodes:
        entry, origin = entries[id(node)], _origin_of(node)
        entry["own"] = _upgrade_items(entry["own"], origin if node.starts_rows else _origin_before(node))
        entry["ready"] = _upgrade_items(entry["ready"], origin)
    found = find_rows([entry[name] for entry, name in waiting])
    if any(NEXT_STEP_N not in rows for rows in found if not isinstance(rows, WindowBatch)):
        raise ValueError(
            "state_dict is from an earlier release, and holds rows that nskip has merged and whose 'next_step_n' it "
            "does not show, so nstep cannot go on from them. Load another checkpoint, or start without one"
        )


def _has_whole_strides(skipper: Pipe, state: State) -> bool:
    """Whether no gap or flush can have cut short a row that this skip gave and that the next pipe still holds."""
    has_no_gaps = all(kind_of(source) in ("GymStepper", "VectorStepper") for source in skipper.list_inputs())
    return has_no_gaps and bool(state) and not any(map(state.get, ("ready", "has_gap", "is_flushed", "may_be_flushed")))


def _merged(item: object, gamma: float) -> object:
    """Merge a saved window of `nskip` rows now: without `next_step_n`, `firstlast` cannot tell they are adjacent."""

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
    """How many steps each `nskip` row covers, judging by its discount. None if that is ambiguous for any row."""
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
    """`value` with the rows of each item in it changed. Mutable containers are changed in place."""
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
