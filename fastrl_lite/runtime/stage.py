"""The public base of a pipe with one source."""

import functools
import inspect
from collections.abc import Iterable
from typing import Self, TypeGuard

from gymnasium import Space
from torch.utils.data import get_worker_info

from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.datapipes.graph import DataPipe
from fastrl_lite.datapipes.workarounds import TORCH_ATTRIBUTES
from fastrl_lite.runtime import plain
from fastrl_lite.runtime.adapter import Stateful
from fastrl_lite.runtime.arguments import Arguments
from fastrl_lite.runtime.held import CONTAINERS, duplication_error, find_rows
from fastrl_lite.runtime.node import Setting, State
from fastrl_lite.runtime.node_pipe import NodePipe
from fastrl_lite.runtime.relay import Relay
from fastrl_lite.runtime.sharding import Shard
from fastrl_lite.runtime.whole_episodes import pass_on_need

# What `Stage` and torch put on a pipe. All other attributes are the subclass's.
_BASE_ATTRIBUTES = {
    "source_datapipe",
    "source_nodes",
    "_flow",
    "_restricted_to",
    "_arguments",
    "_attributes_at_start",
    *TORCH_ATTRIBUTES,
}


class Stage(Relay, NodePipe):
    """The base of a pipe with one source. Write `push`, and keep what you hold in attributes.

    Such a pipe goes on after a `break` or Ctrl-C, resumes exactly, and runs in workers and on Ray. What it was
    handed stays the caller's object: data that it changes in place is restored in place, and a model is left alone.
    """

    _arguments: Arguments
    _attributes_at_start: dict[str, Setting] | None = None  # the plain ones

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        stage: Self = super().__new__(cls)
        stage._arguments = Arguments(cls, args, kwargs)
        return stage

    def __init__(self, source: Iterable[object]) -> None:
        if not isinstance(source, Iterable):
            raise TypeError(f"the source of {type(self).__name__} must be iterable, not a {type(source).__name__}")
        super().__init__()
        self.source_datapipe = source

    def check_chain(self) -> None:
        """Raise if this pipe would give wrong rows where it stands. It runs before each pass: pipelines get edited."""
        if not self.source_nodes:  # it is being built, so the runtime has not done this yet
            pass_on_need(self)

    def describe_settings(self) -> dict[str, Setting]:
        """What a chain must share with this one to load its state. By default, the arguments that are data."""
        return self._started_arguments().settings()

    def state_dict(self) -> State:
        """What this one pipe holds between items; a loader's `state_dict` is the checkpoint of a whole chain.

        By default, every attribute that is plain data, rows or a random generator, or that has a `state_dict` itself.
        """
        state: State = {}
        for name, value in self._own_attributes().items():
            if plain.is_data(value):
                state[name] = dict(value) if isinstance(value, dict) else value  # a defaultdict's factory is code
            elif _has_own_state(value):
                was_built_later = (self._attributes_at_start or {}).get(name) is None
                state[name] = value if was_built_later else value.state_dict()
        return state

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`. By default, each entry goes back into its attribute."""
        arguments = self._started_arguments()
        for name, value in state.items():
            present = vars(self).get(name)
            if _has_own_state(present) and not _has_own_state(value):
                present.load_state_dict(value)
            elif not ((arguments.was_handed(present) or isinstance(present, dict)) and plain.copy_into(present, value)):
                setattr(self, name, value)

    def held_items(self) -> list[object]:
        """The items that it has taken and will release later. By default, the rows in its attributes."""
        return list(find_rows(self._own_attributes())) if self._flow.taken else []

    def keep_share(self, shard: Shard) -> None:
        """Drop what is held for other workers, as in `self.held = shard.keep(self.held)`.

        Without this, a pipe that holds items when the workers start is refused.
        """
        if shard.workers > 1 and self._may_hold_items():
            raise duplication_error(pipe_name(self), "give it a keep_share(shard) method")

    # The contract

    def list_feeders(self) -> list[object]:
        if "_flow" not in vars(self):
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__(source)")
        self._started_arguments()
        return [self.source_datapipe]

    def prepare_pass(self) -> None:
        self.check_chain()
        super().prepare_pass()

    def begin_pass(self, restart: bool) -> None:
        super().begin_pass(restart and self.has_given_all())

    def check_workers(self, workers: int) -> None:
        if type(self).keep_share is Stage.keep_share:
            self.keep_share(Shard(workers))

    def resume_warnings(self) -> list[str]:
        lost = self._unsaved_attributes() if type(self).state_dict is Stage.state_dict else self._added_attributes()
        return [f"{pipe_name(self)}.{name} does not resume by itself: give the pipe a state_dict" for name in lost]

    def __getstate__(self) -> dict[str, object]:
        self._started_arguments()
        return super().__getstate__()

    def _attributes(self) -> dict[str, object]:
        attributes = vars(self).items()
        return {
            name: value
            for name, value in attributes
            if name not in _BASE_ATTRIBUTES and value is not self.source_datapipe
        }

    def _started_arguments(self) -> Arguments:
        """The first call comes after `__init__` and before any `push`, so it sees what the stage starts from."""
        attributes = self._attributes()
        if self._attributes_at_start is None:
            self._attributes_at_start = dict.fromkeys(attributes, "an object") | plain.settings_among(attributes)
        self._arguments.start(self.source_datapipe, attributes)
        return self._arguments

    def _own_attributes(self) -> dict[str, object]:
        """What it made itself, and the data that it was handed and has changed."""
        arguments = self._started_arguments()
        return {
            name: value
            for name, value in self._attributes().items()
            if not arguments.was_handed(value) or (plain.is_data(value) and arguments.was_changed(value))
        }

    def _unsaved_attributes(self) -> list[str]:
        own, arguments = self._own_attributes(), self._started_arguments()
        lost = [
            name
            for name, value in own.items()
            if not (plain.is_data(value) or _has_own_state(value) or _is_code(value))
        ]
        for name, value in self._attributes().items():
            # The caller can save an object that it handed in, but not what became of that in a worker.
            if name not in own and (
                isinstance(value, DataPipe) or (get_worker_info() and arguments.was_changed(value))
            ):
                lost.append(name)
        return lost

    def _added_attributes(self) -> list[str]:
        """Those that have changed in a subclass of one of our pipes, whose `state_dict` knows nothing of them."""
        if _is_ours(type(self)) or not _is_ours(type(self).state_dict):
            return []
        at_start, now = self._attributes_at_start or {}, plain.settings_among(self._attributes())
        return [name for name, value in now.items() if not name.startswith("_") and at_start.get(name) != value]

    def _may_hold_items(self) -> bool:
        if self.held_items():
            return True
        flow = self._flow
        is_one_for_one = flow.taken == flow.given.total + len(flow.ready)
        if is_one_for_one or type(self).held_items is not Stage.held_items:
            return False
        # Items that are not rows cannot be told from other contents, so any container or object might have some.
        return any(map(_may_contain_items, self._own_attributes().values()))


def _has_own_state(value: object) -> TypeGuard[Stateful]:
    return isinstance(value, Stateful) and not isinstance(value, DataPipe | type)


def _is_ours(code: object) -> bool:
    return code.__module__.startswith("fastrl_lite.")


def _is_code(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | functools.partial | Space)


def _may_contain_items(value: object) -> bool:
    if isinstance(value, CONTAINERS):
        return len(value) > 0
    return not (plain.is_data(value) or _is_code(value) or _has_own_state(value))
