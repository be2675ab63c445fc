"""The public base of a pipe with one source."""

import functools
import inspect
from collections.abc import Iterable
from typing import Self, TypeGuard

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

# What `Stage` and torch put on a pipe. All other attributes are the subclass's.
_BASE_ATTRIBUTES = {"source_datapipe", "source_nodes", "_flow", "_restricted_to", "_arguments", *TORCH_ATTRIBUTES}


class Stage(Relay, NodePipe):
    """The base of a pipe with one source. Write `push`, and keep what you hold in attributes.

    Such a pipe goes on after a `break` or Ctrl-C, resumes exactly, and runs in workers and on Ray. An object that it
    was handed, such as a model or a list to log to, stays the caller's: a resume neither saves nor replaces it.
    """

    _arguments: Arguments

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        stage: Self = super().__new__(cls)
        stage._arguments = Arguments(cls, args, kwargs)
        return stage

    def __init__(self, source: Iterable[object]) -> None:
        if not isinstance(source, Iterable):
            raise TypeError(f"the source of {type(self).__name__} must be iterable, not a {type(source).__name__}")
        super().__init__()
        self.source_datapipe = source
        self._arguments.leave_out(source)

    def check_chain(self) -> None:
        """Raise if this pipe would give wrong rows where it stands. It runs before each pass: pipelines get edited."""

    def describe_settings(self) -> dict[str, Setting]:
        """What a chain must share with this one to load its state. By default, the plain arguments of `__init__`."""
        return dict(self._arguments.settings)

    def state_dict(self) -> State:
        """What this one pipe holds between items; a loader's `state_dict` is the checkpoint of a whole chain.

        By default, every attribute that is plain data, rows or a random generator, or that has a `state_dict` itself.
        """
        attributes = self._own_attributes()
        state = {name: value for name, value in attributes.items() if plain.is_data(value)}
        return state | {name: value.state_dict() for name, value in attributes.items() if _has_own_state(value)}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`. By default, each entry goes back into its attribute."""
        for name, value in state.items():
            present = vars(self).get(name)
            if isinstance(present, Stateful):
                present.load_state_dict(value)
            else:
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
        self._arguments.note_attributes(vars(self))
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
        if type(self).state_dict is not Stage.state_dict:
            return []
        own = self._own_attributes()
        lost = [
            name
            for name, value in own.items()
            if not (plain.is_data(value) or _has_own_state(value) or _is_code(value))
        ]
        lost += [name for name, value in self._attributes().items() if name not in own and isinstance(value, DataPipe)]
        return [f"{pipe_name(self)}.{name} does not resume by itself: give the pipe a state_dict" for name in lost]

    def __getstate__(self) -> dict[str, object]:
        self._arguments.note_attributes(vars(self))
        return super().__getstate__()

    def _attributes(self) -> dict[str, object]:
        attributes = vars(self).items()
        return {
            name: value
            for name, value in attributes
            if name not in _BASE_ATTRIBUTES and value is not self.source_datapipe
        }

    def _own_attributes(self) -> dict[str, object]:
        self._arguments.note_attributes(vars(self))
        return {name: value for name, value in self._attributes().items() if name not in self._arguments.handed_in}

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


def _is_code(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | functools.partial)


def _may_contain_items(value: object) -> bool:
    if isinstance(value, CONTAINERS):
        return len(value) > 0
    return not (plain.is_data(value) or _is_code(value) or _has_own_state(value))
