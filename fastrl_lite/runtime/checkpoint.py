"""A loader's state dict: what is in it, and the checks that it passes before anything is changed."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from fastrl_lite.runtime import plain
from fastrl_lite.runtime.pipe import Description, Node, State
from fastrl_lite.runtime.runner import Restart, Runner
from fastrl_lite.runtime.trust import OwnClasses, UntrustedError

VERSION = 3
_TYPES = {"num_workers": int, "in_pass": bool, "turn": int, "workers": list, "undelivered": bytes}
_KEPT = ("in_pass", "turn", "workers", "warnings", "given", "stored")  # in a `Checkpoint`, as they are


@dataclasses.dataclass
class Checkpoint:
    """`workers` has one entry, for this process, when there are no workers."""

    in_pass: bool
    turn: int  # the worker whose item is next
    workers: list[bytes]
    undelivered: list[list[object]]  # of each worker: items that it had made and that nobody had got
    warnings: list[str]
    given: int  # items, in this pass
    stored: list[int | None]  # see `Runner.count_stored_rows`


def read_checkpoint(state: Mapping[str, object], num_workers: int, runner: Runner, trust: bool) -> Checkpoint:
    """Raises a ValueError that names the cause, unless `state` is whole and of a loader like this one."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is not int or version < 1:
        raise ValueError("state_dict is not from data_loader: it has no version")
    if version > VERSION:
        raise ValueError(f"state_dict has format version {version}, from a newer release than this one: upgrade")
    given: State = dict(state)
    for key, kind in _TYPES.items():
        if not isinstance(given.get(key), kind):
            raise ValueError(f"state_dict is damaged: {key!r} is missing or is not a {kind.__name__}")
    if version == VERSION:
        check_checksum(given)
    if given["num_workers"] != num_workers:
        raise ValueError(
            f"state_dict was taken with num_workers {given['num_workers']}, but this loader has {num_workers}"
        )
    nodes = runner.nodes()
    own = None if trust else plain.classes_in(_present_states(nodes))
    if version == VERSION:
        check_same_pipeline(given["pipeline"], runner.describe())
    else:
        from fastrl_lite.migrations.loader_state import upgrade  # which builds on this module

        given, own = upgrade(given, runner, own), None  # it has checked the pickles, and written new ones
    workers, undelivered = load_parts(given, plain.loads, own)
    with reporting_damage():
        entries = [pair for worker in workers for pair in zip(nodes, worker["pipes"], strict=True)]
    for node, entry in entries:
        if entry is not None:
            entry["own"] = node.admit_state(entry["own"], trust)
    given["workers"] = list(map(plain.dumps, workers))
    return Checkpoint(undelivered=undelivered, **{key: given[key] for key in _KEPT})


def _present_states(nodes: list[Node]) -> Iterator[State]:
    """A node that admits its own state is not asked, since it would capture envs or start workers."""
    for node in nodes:
        if type(node).admit_state is Node.admit_state:
            with contextlib.suppress(AttributeError):  # a user's pipe may have no state until it runs
                yield node.state_dict()


def load_parts(
    state: State, loads: Callable[[bytes, OwnClasses | None], Any], own: OwnClasses | None
) -> tuple[list[Any], list[list[object]]]:
    """Each worker's state, and its undelivered items."""
    with reporting_damage():
        undelivered = loads(state["undelivered"], own) or [[]]
        workers = [loads(worker, own) for worker in state["workers"]]
        if len(workers) != max(1, state["num_workers"]) or len(undelivered) != len(workers):
            raise ValueError("it lacks a worker")
    return workers, undelivered


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except UntrustedError:
        raise
    except Exception as error:
        raise ValueError(f"state_dict is damaged, or holds an object that cannot be rebuilt here: {error!r}") from error


class Saved(NamedTuple):
    """One runner's part of a checkpoint."""

    state: bytes
    pipeline: list[Description]
    warnings: list[str]


def save_runner(runner: Runner) -> Saved:
    state = runner.save()
    warnings = runner.check_checkpoint()
    return Saved(plain.dumps(state), runner.describe(), warnings)


def write_checkpoint(parts: list[Saved], undelivered: list[list[object]], in_pass: bool, turn: int) -> State:
    """All but what `seal` adds."""
    pipeline = parts[0].pipeline
    for entries in zip(*(part.pipeline for part in parts)):
        # An argument that any worker has changed is state, and no setting.
        settings = entries[0]["settings"].items()
        entries[0]["settings"] = {
            name: value for name, value in settings if all(name in entry["settings"] for entry in entries)
        }
    return {
        "version": VERSION,
        "pipeline": pipeline,
        "in_pass": in_pass,
        "turn": turn,
        "workers": [part.state for part in parts],
        "undelivered": plain.dumps(undelivered),
        "warnings": [warning for part in parts for warning in part.warnings],
    }


def seal(state: State, num_workers: int, given: int, stored: list[int | None]) -> State:
    """With what only the loader's own process knows, and the checksum."""
    state = state | {"num_workers": num_workers, "given": given, "stored": stored}
    return state | {"checksum": _checksum(state)}


def load_runner(runner: Runner, saved: bytes, restart: Restart | None) -> None:
    state = plain.loads(saved)
    if "replays" in state:
        from fastrl_lite.migrations.loader_state import load_and_replay

        load_and_replay(runner, state)
    else:
        runner.load(state)
    if restart is not None:
        runner.restart(restart)


def check_same_pipeline(saved: list[Description], own: list[Description]) -> None:
    saved_names, own_names = ([entry["pipe"] for entry in reversed(pipeline)] for pipeline in (saved, own))
    if saved_names != own_names:
        raise ValueError(
            f"state_dict was taken with the pipes {saved_names[:-1]}, but this loader has {own_names[:-1]}"
        )
    for saved_entry, own_entry in zip(reversed(saved), reversed(own)):
        check_same_settings(own_entry["pipe"], saved_entry["settings"], own_entry["settings"])


def check_same_settings(pipe: str, saved: Mapping[str, object], own: Mapping[str, object]) -> None:
    for name, now in own.items():
        then = saved.get(name, now)
        if then != now and repr(then) != repr(now):  # NaN is not equal to itself
            raise ValueError(f"state_dict was taken with {name}={then!r} in {pipe}, but this loader has {name}={now!r}")


def check_checksum(state: State) -> None:
    if state.get("checksum") != _checksum(state):
        raise ValueError("state_dict is damaged: it does not match its checksum")


def _checksum(state: State) -> str:
    def digest(value: object) -> str:
        if not isinstance(value, bytes):
            raise TypeError
        return hashlib.sha256(value).hexdigest()

    try:
        keys = [key for key in (*_TYPES, *_KEPT, "pipeline") if key in state]
        text = json.dumps({key: state[key] for key in keys}, default=digest, sort_keys=True)
    except (TypeError, ValueError):
        return "none"  # which no state dict has
    return digest(text.encode())
