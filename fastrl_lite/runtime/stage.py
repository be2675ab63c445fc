"""The public base of a pipe with one source."""

import inspect
from collections.abc import Iterable
from typing import Self

from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.datapipes.graph import DataPipe
from fastrl_lite.runtime import plain
from fastrl_lite.runtime.held import CONTAINERS, duplication_error, find_rows, not_from_arguments
from fastrl_lite.runtime.node import Setting, State
from fastrl_lite.runtime.node_pipe import NodePipe
from fastrl_lite.runtime.relay import Relay
from fastrl_lite.runtime.sharding import Shard

# What `Stage` and torch put on a pipe. All other attributes are the subclass's.
_BASE_ATTRIBUTES = {"source_datapipe", "source_nodes", "_flow", "_restricted_to", "_arguments", "_profile_name"}
_BASE_ATTRIBUTES |= {"_valid_iterator_id", "_number_of_samples_yielded", "_snapshot_state", "_fast_forward_iterator"}


class Stage(Relay, NodePipe):
    """The base of a pipe with one source. Write `push`, and keep what you hold in attributes.

    Such a pipe goes on after a `break` or Ctrl-C, resumes exactly, and runs in workers and on Ray.
    """

    _arguments: dict[str, Setting]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        stage: Self = super().__new__(cls)
        stage._arguments = _plain_arguments(cls, args, kwargs)
        return stage

    def __init__(self, source: Iterable[object]) -> None:
        if not isinstance(source, Iterable):
            raise TypeError(f"the source of {type(self).__name__} must be iterable, not a {type(source).__name__}")
        super().__init__()
        self.source_datapipe = source

    def check_chain(self) -> None:
        """Raise if this pipe would give wrong rows where it stands. It runs before each pass: pipelines get edited."""

    def describe_settings(self) -> dict[str, Setting]:
        """What a chain must share with this one to load its state. By default, the plain arguments of `__init__`."""
        return dict(self._arguments)

    def state_dict(self) -> State:
        """All that it holds between items. By default, every attribute that is plain data, rows or a generator."""
        return {name: value for name, value in self._own_attributes().items() if plain.is_data(value)}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`. By default, each entry becomes an attribute."""
        for name, value in state.items():
            present = vars(self).get(name)
            # In place, since whoever handed in a list or a dict may still be looking at it.
            if type(present) is list and type(value) is list:
                present[:] = value
            elif type(present) is dict and type(value) is dict:
                present.clear()
                present.update(value)
            else:
                setattr(self, name, value)

    def held_items(self) -> list[object]:
        """The items that it has taken and will release later. By default, the rows in its attributes."""
        return list(find_rows(self._gathered()))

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
        return [self.source_datapipe]

    def prepare_pass(self) -> None:
        self.check_chain()
        super().prepare_pass()

    def begin_pass(self, restart: bool) -> None:
        # A source that cannot go on starts again only once all that it gave has left this pipe.
        super().begin_pass(restart and self._flow.is_flushed and not self._flow.ready)

    def check_workers(self, workers: int) -> None:
        if type(self).keep_share is Stage.keep_share:
            self.keep_share(Shard(workers))

    def resume_warnings(self) -> list[str]:
        if type(self).state_dict is not Stage.state_dict:
            return []
        return [
            f"{pipe_name(self)}.{name} is not plain data, so it does not resume: give the pipe a state_dict"
            for name, value in self._gathered().items()
            if not (plain.is_data(value) or callable(value) or isinstance(value, DataPipe))
        ]

    def _own_attributes(self) -> dict[str, object]:
        attributes = vars(self).items()
        return {
            name: value
            for name, value in attributes
            if name not in _BASE_ATTRIBUTES and value is not self.source_datapipe
        }

    def _gathered(self) -> dict[str, object]:
        return not_from_arguments(self, self._own_attributes())

    def _may_hold_items(self) -> bool:
        flow = self._flow
        if not flow.taken:
            return False
        if self.held_items():
            return True
        # Items that are not rows cannot be told from other data, but a pipe that holds any has a `flush`.
        owes_items = type(self).flush is not Relay.flush and not flow.is_flushed
        is_behind = flow.taken > flow.given.total + len(flow.ready)
        has_contents = any(isinstance(value, CONTAINERS) and len(value) for value in self._gathered().values())
        return owes_items and is_behind and has_contents


def _plain_arguments(cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, Setting]:
    try:
        bound = inspect.signature(cls.__init__).bind(None, *args, **kwargs)  # type: ignore[misc]
    except TypeError:  # it is being unpickled, or `__init__` is about to report the mistake
        return {}
    bound.apply_defaults()
    return plain.settings_among(dict(list(bound.arguments.items())[2:]))  # after `self` and the source
