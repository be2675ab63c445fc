"""Reading a loader's state of version 1, and turning its workers' states into those of version 2.

That format pickled the private objects of release 0.1.0, in a flat list with an entry for each pipe that it covered.
Here they are unpickled as bare attributes, and their values are moved into a state for each node.
"""

import copy
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.rows import Rows
from fastrl_lite.datapipes import iter as pipes
from fastrl_lite.datapipes.combining import Splitter
from fastrl_lite.datapipes.transforms import ListStage
from fastrl_lite.episodes.windows import WindowBatch
from fastrl_lite.runtime.checkpoint import check_same_settings
from fastrl_lite.runtime.foreign import IteratorSource
from fastrl_lite.runtime.graph import RunsPipeline, depth_first, feeders_of, pipe_name, walk
from fastrl_lite.runtime.pipe import Node, State, walk_nodes
from fastrl_lite.runtime.plain import Stateful
from fastrl_lite.runtime.runner import Runner
from fastrl_lite.runtime.sharding import Shard
from fastrl_lite.runtime.stage import Stage
from fastrl_lite.runtime.trust import OwnClasses, Unpickler

Old = types.SimpleNamespace  # an object of a class that is gone

_GONE = {
    "datapipes.pipe": ("Pass",),
    "datapipes.cursor": ("Cursor",),
    "pipes.stage": ("_State",),
    "pipes.batcher": ("_Batch",),
    "pipes.nstep": ("_Skip", "_Accumulate", "_Merge", "_Flatten"),
    "pipes.replay": ("_Tally",),
    "pipes.windows": ("Windower",),
    "envs.fields": ("InfoKeys", "Spaces"),
    "envs.gym_stepper": ("_Run", "_Slot"),
    "envs.handle": ("EnvHandle",),
    "envs.vector_stepper": ("_Run",),
}
_ROW_NAMES = {  # what its pickles of rows name
    "fastrl_lite": ("SimpleStep", "StepBatch"),
    "fastrl_lite.data.batch": ("_unpickle",),
    "fastrl_lite.data.step": ("_unpickle",),
    "fastrl_lite.data.schema": ("Leaf", "Schema.of"),
}
_NO_WARM_UP = [0, 0, *Shard()]
_HOLDING = (pipes.UnBatcher, pipes.Shuffler, pipes.Multiplexer, Splitter)  # version 1 did not save their items
# The settings that version 1 happened to keep: an attribute of the old logic -> today's name.
_SETTINGS = {"n": "n", "gamma": "gamma", "size": "bs", "drop_last": "drop_last"}


class _OldShard(tuple):
    def __new__(cls, *values: int) -> "_OldShard":
        return super().__new__(cls, values)


class _OldWindowBatch(WindowBatch):
    """Unpickled from the attributes of version 1, and pickled again as an ordinary `WindowBatch`."""

    def __setstate__(self, state: State) -> None:
        parts = [Rows(*part) for part in state["_parts"]]
        super().__init__(parts, state["_following"], state["_firsts"], state["_lengths"])

    def __reduce__(self) -> tuple[object, ...]:
        # Whole and as an argument, so that a state dict stores it as plain data and names no class of ours.
        return copy.copy, (WindowBatch(self.parts, self.following, self.firsts, self.lengths),)


class _Unpickler(Unpickler):
    def is_plain(self, module: str, name: str) -> bool:
        return name in _ROW_NAMES.get(module, ()) or super().is_plain(module, name)

    def find_class(self, module: str, name: str) -> object:
        inner = module.removeprefix("fastrl_lite.")
        if inner != module:
            if name in _GONE.get(inner, ()):
                return Old
            if name in ("Shard", "WindowBatch"):
                return _OldShard if name == "Shard" else _OldWindowBatch
            public_names = sys.modules["fastrl_lite"].__all__
            if name in public_names:  # its module may have moved
                module = "fastrl_lite"
        return super().find_class(module, name)


def loads(data: bytes, own: OwnClasses | None) -> Any:
    return _Unpickler(data, own).load()


def check_same_pipes(names: object, runner: Runner) -> None:
    own = [type(pipe).__name__ for pipe in _saved_pipes(runner.pipe)]
    if names != own:
        raise ValueError(f"state_dict was taken with the pipes {names}, but this loader has {own}")


def upgrade_workers(workers: list[object], runner: Runner) -> list[State]:
    """Each worker's state in version 2. Version 1 has no checksum, so any part may be damaged."""
    try:
        migrations = [_Migration(saved, runner) for saved in workers]
        states = [migration.runner_state() for migration in migrations]
        kept_settings = migrations[0].settings()
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise ValueError(f"state_dict is damaged: {error!r}") from error
    for node, settings in kept_settings:
        check_same_settings(pipe_name(node), settings, node.describe_settings())
    for name in (name for migration in migrations for name in migration.incomplete):
        raise ValueError(f"state_dict is of release 0.1.0, which did not save what {name} held. Start again without it")
    return states


def _saved_pipes(end: object) -> list[object]:
    """The pipes that version 1 had an entry for, in its order."""
    return [
        pipe for pipe in _walk_one_loader(end) if _had_state_dict(pipe) or (_was_ours(pipe) and _could_resume(pipe))
    ]


def _walk_one_loader(end: object) -> list[object]:
    return list(depth_first(end, lambda part: [] if isinstance(part, RunsPipeline) else feeders_of(part)))


def _was_ours(pipe: object) -> bool:
    """Whether release 0.1.0 had its own class for this pipe. `map`, `zip` and the like were torch's."""
    if isinstance(pipe, pipes.Header | pipes.Cycler | pipes.InMemoryCacheHolder | pipes.MapToIterConverter):
        return True
    kind = next((base.__module__ for base in type(pipe).__mro__ if base.__module__.startswith("fastrl_lite.")), "")
    return kind.split(".")[1:2] in (["envs"], ["pipes"], ["agents"], ["block"]) and hasattr(pipe, "__iter__")


def _had_state_dict(pipe: object) -> bool:
    """Of our own pipes, only `EpsilonSelector` and the loader had one."""
    if not isinstance(pipe, Stateful):
        return False
    is_new = isinstance(pipe, Node) and type(pipe).state_dict.__module__.startswith("fastrl_lite.")
    return not is_new or isinstance(pipe, RunsPipeline)


def _could_resume(end: object) -> bool:
    """Whether version 1 kept a position for this pipe: it did if more than lists and agents feed it."""
    parts = _walk_one_loader(end)
    stages = [part for part in parts if isinstance(part, Stage) and not isinstance(part, ListStage)]
    return bool(stages) or any(_had_state_dict(part) or getattr(type(part), "starts_rows", False) for part in parts)


def kind_of(node: Node) -> str:
    """The name of its class, or of the one of ours that a user's class derives from."""
    return next(base.__name__ for base in type(node).__mro__ if base.__module__.startswith("fastrl_lite."))


class _Migration:
    """One worker's state, fitted to the pipeline of `runner`."""

    def __init__(self, saved: Any, runner: Runner) -> None:
        entries, own, self._generators = saved
        self._partial, self._cursor, self._passes, self._has_ended, self._history, self._shuffle_seed = own
        self._runner = runner
        self._nodes = runner.nodes()
        covered = _saved_pipes(runner.pipe)
        self._entries = {id(pipe): entry for pipe, entry in zip(covered, entries, strict=True)}
        self._counted = [id(pipe) for pipe in covered if _was_ours(pipe)]  # the columns of the history
        self._states: dict[int, State] = {}
        self.incomplete: list[str] = []  # the pipes that cannot resume, since version 1 did not save what they held

    def runner_state(self) -> State:
        limited = [node for node in self._nodes if node.pass_limit() is not None]
        columns = [self._counted.index(id(pipe)) if id(pipe) in self._counted else None for pipe in limited]
        history = [[0 if column is None else totals[column] for column in columns] for totals in self._history]
        self._states[id(self._runner.root)] = _stage_state({"held": self._partial})
        self._visit(self._nodes[1], self._cursor)
        return {
            "pipes": self._states,
            "position": {
                "is_exhausted": self._is_between_passes(),
                "restarts": self._passes if history else -1,
                "shuffle_seed": self._shuffle_seed,
                "history": history,
            },
            "generators": self._generators,
        }

    def settings(self) -> list[tuple[Node, State]]:
        kept: list[tuple[Node, State]] = []
        for node in self._nodes:
            entry = self._entries.get(id(node), {})
            if isinstance(node, Stage) and "state" in entry and isinstance(entry["state"].logic, Old):
                logic = vars(entry["state"].logic)
                settings = {name: logic[old] for old, name in _SETTINGS.items() if logic.get(old) is not None}
                if kind_of(node) == "NSkipper":  # whose logic had a gamma only if it accumulated
                    settings["accumulate"] = "gamma" in logic and logic["n"] > 1
                kept.append((node, settings))
        return kept

    def _visit(self, node: Node, cursor: Old | None) -> None:
        """`cursor` counted the items that had been taken from this node, if anything did."""
        if id(node) in self._states:
            return
        entry = self._entries.get(id(node))
        if not node.goes_on() and not isinstance(node, pipes.Cycler):
            if cursor is None and not self._is_between_passes():
                self.incomplete.append(pipe_name(node))
            cursor = cursor or Old(taken=0, exhausted=False)
            state = {"taken": cursor.taken, "has_ended": cursor.exhausted, "pass_start": None}
            self._states[id(node)] = state | {"states": self._states_of(list(walk(node)))}
            return
        is_torchs = type(node).__module__.startswith(("fastrl_lite.datapipes", "fastrl_lite.runtime.foreign"))
        state, cursor = self._datapipe_state(node, entry, cursor) if is_torchs else self._own_state(node, entry)
        self._states[id(node)] = state
        for position, source in enumerate(node.list_inputs()):
            self._visit(source, None if position else cursor)

    def _states_of(self, parts: list[object]) -> list[State]:
        return [self._entries[id(part)] for part in parts if _had_state_dict(part)]

    def _datapipe_state(self, node: Node, entry: Any, cursor: Old | None) -> tuple[State, Old | None]:
        if isinstance(node, pipes.Cycler) and not node.goes_on() and cursor is not None:
            return self._cycle_state(node, cursor)
        if isinstance(node, pipes.Header | pipes.Cycler):
            return {"count": _limit(entry) if entry else [0, 0]}, None
        if isinstance(node, IteratorSource):
            return {"states": self._states_of(node.find_parts()[0])}, None
        if isinstance(node, _HOLDING) and not self._is_between_passes():
            self.incomplete.append(pipe_name(node))
        if isinstance(node, ListStage):
            return _stage_state({"held": [], "random": None, "position": 0}), None
        if isinstance(node, pipes.Concater):
            return {"current": self._last_used(node.list_inputs())}, None
        if isinstance(node, Splitter):
            return {"queues": [[]] * node.num_instances, "in_pass": []}, None
        return {"round": [], "ended_by": None, "may_be_spent": []}, None

    def _cycle_state(self, node: pipes.Cycler, cursor: Old) -> tuple[State, Old]:
        """Version 1 counted items over all cycles."""
        source = node.source_datapipe
        try:
            length = len(source)  # type: ignore[arg-type]
        except TypeError:
            length = sum(1 for _ in source)
        cycles, taken = divmod(cursor.taken, length or 1)
        return {"count": [cycles, 0]}, Old(taken=taken, exhausted=False)

    def _last_used(self, sources: list[Node]) -> int:
        """The last of these that has been used in this pass."""
        for position in reversed(range(len(sources))):
            for node in walk_nodes(sources[position]):
                entry = self._entries.get(id(node))
                if _had_state_dict(node) or entry is None:
                    continue
                cursor = vars(entry["run"]).get("cursor") if "run" in entry else None
                if entry["pass"].total > entry["pass"].start or (cursor and cursor.taken and not cursor.exhausted):
                    return position
        return 0

    def _own_state(self, node: Node, entry: Any) -> tuple[State, Old | None]:
        kind = kind_of(node)
        if isinstance(node, RunsPipeline):
            return {"loader": entry}, None
        if kind in ("AgentHead", "AgentBase"):
            return {"states": self._states_of(_walk_one_loader(node))}, None
        if kind in ("RowLimit", "Transform"):
            return _stage_state({}) | {"given": _limit(entry)}, None
        if kind == "StoreReader":
            return {"seen": entry["seen"], "has_ended": entry["ended"], "position": entry["seen"], "ready": []}, None
        if kind == "VectorStepper":
            return _vector_stepper_state(entry), None
        if kind == "GymStepper":
            return _gym_stepper_state(entry["run"]), entry["run"].cursor
        old = entry["state"]
        state = _stage_state(_LOGIC_STATES.get(kind, lambda logic: {})(old.logic))
        state |= {"unpushed" if kind == "StorageSink" else "ready": list(old.ready), "has_gap": old.interrupted}
        if kind == "NSkipper":
            state["may_be_flushed"] = self._may_have_ended(node.list_inputs()[0], Shard(*old.shard))
        # Version 1 recorded a source's end only if that source could not continue in the next pass.
        has_seen_end = self._is_between_passes() and node.list_inputs()[0].goes_on()
        return state | {"is_flushed": old.cursor.exhausted or has_seen_end or not self._history}, old.cursor

    def _may_have_ended(self, source: Any, shard: Shard) -> bool:
        entry = self._entries.get(id(source))
        if entry is None or kind_of(source) not in ("GymStepper", "VectorStepper"):
            return True
        if kind_of(source) == "GymStepper":
            return bool(entry["run"].cursor.exhausted)
        total, start = _limit(entry)
        return source.n is not None and total - start >= shard.share(source.n, source.count_envs())

    def _is_between_passes(self) -> bool:
        return self._has_ended or not self._history


def _limit(entry: State) -> list[int]:
    return [entry["pass"].total, entry["pass"].start]


def _stage_state(own: State) -> State:
    return {"unpushed": [], "ready": [], "taken": 0, "given": [0, 0], "is_flushed": False, "has_gap": False, "own": own}


def _windows_state(logic: Old) -> State:
    held: list[SimpleStep | StepBatch] = [step for steps in vars(logic).get("steps", {}).values() for step in steps]
    if vars(logic).get("rows") is not None:
        held.append(StepBatch.from_rows(Rows(*logic.rows)))
    return {"held": held}


_LOGIC_STATES: dict[str, Callable[[Old], State]] = {
    "NSkipper": _windows_state,
    "NStepper": _windows_state,
    "StepBatcher": lambda logic: {"held": logic.parts},
    "Replay": lambda logic: {"pulled": logic.pulled, "sampled": logic.sampled},
}


def _handle_state(handle: Old) -> State:
    old = vars(handle)
    return {
        "seed": old["_seed"],
        "reseeds": old["_reseed"],
        "is_seeded": old["_seeded"],
        "losses": old["_life"],
        "captured": old["_frozen"],
        "why_lost": old["lost"] and f"{old['lost']}, so such envs start new episodes",
    }


def _info_leaves(info_keys: Old) -> State:
    return {key: [leaf.dtype, list(leaf.shape)] for key, leaf in info_keys.leaves.items()}


def _vector_stepper_state(entry: State) -> State:
    run, carried = entry["run"], None
    if run.standing is not None:
        ledger, infos, *arrays = run.standing
        ledger = np.array(ledger)
        carried = {
            "ledger": {name: ledger[name] for name in ledger.dtype.names or ()},
            "infos": infos,
            "arrays": arrays,
            "memories": [],
        }
    return {
        "limit": _limit(entry),
        "warm_up": _NO_WARM_UP,
        "info_leaves": _info_leaves(run.info_keys),
        "envs": {env_id: _handle_state(handle) for env_id, handle in run.by_env.items()},
        "is_vector": run.is_vector,
        "restart_count": run.life,
        "needs_reset": run.interrupted,
        "needs_new_ids": run.renumber,
        "ready": run.surplus,
        "carried": carried,
    }


def _gym_stepper_state(run: Old) -> State:
    return {
        "info_leaves": _info_leaves(run.info_keys),
        "warm_up": _NO_WARM_UP,
        "slots": {env_id: _slot_state(slot) for env_id, slot in run.slots.items()},
        "visits": run.cursor.taken,
        "visits_to_see_all": min(run.cursor.taken, 100_000),  # not saved; no source has more envs than that
        "source_has_ended": run.cursor.exhausted or not run.cursor.taken,
        "ready": [],
    }


def _slot_state(slot: Old) -> State:
    # Version 1 counted an episode at its reset, and today's ledger does at its first step.
    is_uncounted = slot.running and not slot.step_n
    ledger = {
        "env_id": slot.env_id,
        "step_n": slot.step_n if slot.running else 0,
        "episode_n": slot.episode_n - is_uncounted,
        "episode_id": slot.episode_id,
        "next_id": slot.next_id - is_uncounted,
        "total_reward": slot.total_reward,
    }
    return {
        "env": _handle_state(slot.handle),
        "ledger": ledger,
        "is_running": slot.running,
        "is_waiting": slot.waiting,
        "state": slot.state,
        "action": slot.action,
        "reward": slot.reward,
        "image": slot.image,
        "info": slot.info,
        "memory": [],
    }
