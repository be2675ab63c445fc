"""The base of a pipe with one source, and the state that it saves by itself."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self, TypeGuard

import numpy as np
import torch
from gymnasium import Space
from torch.utils.data import get_worker_info

from fastrl_lite._arguments import signature_of
from fastrl_lite._core.chain import Link
from fastrl_lite.data import StepBatch
from fastrl_lite.data.ragged import Ragged
from fastrl_lite.episodes.windows import WindowBatch
from fastrl_lite.runtime import plain
from fastrl_lite.runtime.foreign import as_nodes
from fastrl_lite.runtime.graph import DataPipe, pipe_name
from fastrl_lite.runtime.pipe import ItemKind, Length, Node, Pipe
from fastrl_lite.runtime.plain import Setting, State, Stateful
from fastrl_lite.runtime.sharding import Shard, demand_whole_episodes, duplication_error
from fastrl_lite.runtime.torch_internals import TORCH_ATTRIBUTES

_BASE_ATTRIBUTES = {"source_datapipe", "outlet", "_arguments", *TORCH_ATTRIBUTES}  # all others are the subclass's
_ITEMS = (StepBatch, WindowBatch, Mapping, str, torch.Tensor, np.ndarray, Ragged)


class Stage(Pipe):
    """The base of a pipe with one source. Write `push`, and keep what you hold in attributes.

    Such a pipe goes on after a `break` or Ctrl-C, resumes exactly, and runs in workers and on Ray. What it was
    handed stays the caller's object: data that it changes in place is restored in place, and a model is left alone.

    Args:
        source: A pipe, a loader or any other iterable.
    """

    retries_failed_item: ClassVar[bool] = False  # whether an item whose `push` raised is pushed again at the next pass
    _arguments: "_Arguments"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        stage: Self = super().__new__(cls)
        stage._arguments = _Arguments(cls, args, kwargs)
        return stage

    def __init__(self, source: Iterable[Any]) -> None:
        if not isinstance(source, Iterable):
            raise TypeError(f"the source of {type(self).__name__} must be iterable, not a {type(source).__name__}")
        super().__init__()
        self.source_datapipe = source

    def push(self, item: Any) -> Iterable[object]:
        """Take one item, and return a list of those that it releases. By default it passes straight on."""
        return (item,)

    def flush(self) -> Iterable[object]:
        """Return what the end of a pass releases."""
        return ()

    def poll(self) -> Iterable[object]:
        """Return what is due with no new item. It is asked before each pull, for items that must not be made early."""
        return ()

    def after_gap(self) -> Iterable[object]:
        """Return what must be released because an exception may have cost an item."""
        return ()

    def check_chain(self) -> None:
        """Raise if this pipe would give wrong rows where it stands. It runs before each pass: pipelines get edited."""
        if self.needs_whole_episodes():
            demand_whole_episodes(self, workers=1)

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
                was_built_later = self._arguments.attributes_at_start.get(name) is None
                state[name] = value if was_built_later else value.state_dict()
        return state

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`. By default, each entry goes back into its attribute."""
        arguments = self._started_arguments()
        attributes = self._attributes()
        if type(self).state_dict is Stage.state_dict:
            for name in Stage.state_dict(self).keys() - state.keys() - arguments.attributes_at_start.keys():
                delattr(self, name)  # it was first set after the checkpoint
        for name, value in state.items():
            present = attributes.get(name)
            if _has_own_state(present) and not _has_own_state(value):
                present.load_state_dict(value)
            elif not ((arguments.was_handed(present) or isinstance(present, dict)) and plain.copy_into(present, value)):
                setattr(self, name, value)

    def held_items(self) -> list[object]:
        """The items that it has taken and will release later. By default, the rows in its attributes."""
        return list(plain.find_rows(self._own_attributes())) if self.outlet.taken else []

    def keep_share(self, shard: Shard) -> None:
        """Drop what is held for other workers, as in `self.held = shard.keep(self.held)`.

        Without this, a pipe that holds items when the workers start is refused.
        """
        if shard.workers > 1 and self.may_hold_items():
            raise duplication_error(pipe_name(self), "give it a keep_share(shard) method")

    def discard_items(self) -> None:
        """Drop all the items that it holds. By default, those that `flush` releases."""
        outlet = self.outlet
        flushed = [] if outlet.is_drained else self._as_list(self.flush())
        has_only_flush = type(self).discard_items is Stage.discard_items and not _is_in_package(type(self))
        if has_only_flush and outlet.taken != outlet.total + len(outlet.ready) + len(flushed) and self.held_items():
            raise ValueError(
                f"this pipeline must start over, but {pipe_name(self)} holds rows from before, and would give them "
                "twice. Release them in flush(), or drop them in discard_items()"
            )
        super().discard_items()

    def goes_on(self) -> bool:
        """Whether it keeps its place when a `header` or a `zip` after it ends a pass early. A list does not."""
        base = next(cls for cls in type(self).__mro__ if _is_in_package(cls))
        return base is not Stage or self.list_inputs()[0].goes_on()  # our pipes over rows keep what they hold

    def source_kind(self) -> ItemKind:
        """The `item_kind` of its source. Return it from `item_kind` if items pass through unchanged."""
        return self.list_inputs()[0].item_kind()

    def source_length(self, shard: Shard) -> Length:
        """The `measure_pass` of its source. Return it from `measure_pass` if no item is added or dropped."""
        return self.list_inputs()[0].measure_pass(shard)

    # What the runtime asks, and subclasses leave alone

    def list_inputs(self) -> list[Node]:
        if "outlet" not in vars(self):
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__(source)")
        return as_nodes(self, [self.source_datapipe])

    def prepare_pass(self) -> None:
        self._started_arguments()

    def make_link(self) -> Link:
        timed = self.outlet.timed
        poll = None if type(self).poll is Stage.poll else timed(self.poll)
        hooks = timed(self.push), timed(self.flush), poll, self.after_gap, timed(self._as_list)
        return Link(self.outlet, *hooks, self.retries_failed_item)

    def has_given_all(self) -> bool:
        outlet = self.outlet
        if outlet.ready or outlet.is_drained:
            return not outlet.ready
        holds_nothing = type(self).flush is Stage.flush or outlet.taken == outlet.total
        return holds_nothing and self.list_inputs()[0].has_given_all()

    def check_workers(self, workers: int) -> None:
        if type(self).keep_share is Stage.keep_share:
            self.keep_share(Shard(workers))

    def check_checkpoint(self) -> list[str]:
        lost = self._unsaved_attributes() if type(self).state_dict is Stage.state_dict else self._added_attributes()
        if lost:
            raise ValueError(
                f"{pipe_name(self)}.{lost[0]} cannot be saved by itself, so a resume would not bring it back: "
                "give the pipe state_dict and load_state_dict"
            )
        return []

    def __getstate__(self) -> Any:
        self._started_arguments()
        slots = {name: got for name, got in self._attributes().items() if name not in vars(self)}
        return (super().__getstate__(), slots) if slots else super().__getstate__()

    def _as_list(self, released: Iterable[object]) -> list[object]:
        # A batch or a step can be iterated too, which would give its rows or its names in silence.
        if not isinstance(released, Iterable) or isinstance(released, _ITEMS):
            raise TypeError(
                f"{pipe_name(self)} must return a list of the items that it releases, such as [item] or [], "
                f"not a {type(released).__name__}"
            )
        return list(released)

    def _attributes(self) -> dict[str, object]:
        source = self.source_datapipe
        state: Any = object.__getstate__(self)
        found = state[0] | state[1] if isinstance(state, tuple) else state  # the second has its `__slots__`
        return {name: got for name, got in found.items() if name not in _BASE_ATTRIBUTES and got is not source}

    def _started_arguments(self) -> "_Arguments":
        """The first call comes after `__init__` and before any `push`, so it sees what the stage starts from."""
        self._arguments.start(self.source_datapipe, self._attributes())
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
        own = self._own_attributes()
        lost = [name for name, value in own.items() if _is_opaque(value)]
        for name, value in self._attributes().items():
            # The caller can save an object that it handed in, but not what became of that in a worker.
            is_changed_copy = name not in own and get_worker_info() and self._arguments.was_changed(value)
            if isinstance(value, DataPipe) or is_changed_copy:
                lost.append(name)
        return lost

    def _added_attributes(self) -> list[str]:
        """Those that have changed in a subclass of one of our pipes, whose `state_dict` knows nothing of them."""
        if _is_in_package(type(self)) or not _is_in_package(type(self).state_dict):
            return []
        at_start, now = self._started_arguments().attributes_at_start, plain.settings_among(self._attributes())
        return [name for name, value in now.items() if not name.startswith("_") and at_start.get(name) != value]

    def may_hold_items(self) -> bool:
        if self.held_items():
            return True
        outlet = self.outlet
        if outlet.taken == outlet.total + len(outlet.ready) or type(self).held_items is not Stage.held_items:
            return False
        # Items that are not rows cannot be told from other contents, so any container or object might have some.
        own = self._own_attributes().values()
        return any(len(value) > 0 if isinstance(value, plain.CONTAINERS) else _is_opaque(value) for value in own)


class _Arguments:
    """What a stage was built with.

    An argument that still has the value that it started with is a setting, which a chain must share to load a state.
    One that the stage has changed in place, such as a list that it logs to or a generator that it draws from, is state.
    """

    def __init__(self, cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.attributes_at_start: dict[str, Setting] = {}
        self._values = _by_name(cls, args, kwargs)
        self._at_start: dict[str, Setting] = {}  # fingerprints
        self._settings: set[str] | None = None

    def start(self, source: object, attributes: Mapping[str, object]) -> None:
        """Call it once the stage is built, and before it runs. Later calls only forget what it has let go of."""
        if self._settings is None:
            given = {name: value for name, value in self._values.items() if value is not source}
            self._at_start = {name: plain.fingerprint(value) for name, value in given.items()}
            self._settings = {name for name, value in given.items() if plain.is_data(value)}
            self.attributes_at_start = dict.fromkeys(attributes, "an object") | plain.settings_among(attributes)
        # Only what the stage keeps can change, or be pickled for a worker.
        kept = set(map(id, attributes.values()))
        self._values = {name: got for name, got in self._values.items() if name in self._at_start and id(got) in kept}

    def settings(self) -> dict[str, Setting]:
        unchanged = (self._settings or set()) - {name for name, got in self._values.items() if self.was_changed(got)}
        return {name: value for name, value in self._at_start.items() if name in unchanged}

    def was_handed(self, value: object) -> bool:
        """Whether this is the caller's own object. Numbers and text are nobody's."""
        return not plain.settings_among({"": value}) and any(value is given for given in self._values.values())

    def was_changed(self, value: object) -> bool:
        names = [name for name, given in self._values.items() if value is given]
        return any(repr(plain.fingerprint(value)) != repr(self._at_start[name]) for name in names)


def _by_name(cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
    signature = signature_of(cls.__init__)  # type: ignore[misc]
    try:
        bound = signature.bind(None, *args, **kwargs)
    except TypeError:  # the stage is being unpickled, or `__init__` is about to report the mistake
        return {}
    bound.apply_defaults()
    named: dict[str, object] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named |= value
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{name}[{position}]": part for position, part in enumerate(value)}
        else:
            named[name] = value
    return named


def _has_own_state(value: object) -> TypeGuard[Stateful]:
    return isinstance(value, Stateful) and not isinstance(value, DataPipe | type)


def _is_in_package(code: object) -> bool:
    return code.__module__.startswith("fastrl_lite.")


def _is_opaque(value: object) -> bool:
    """Whether it is neither data nor code, and has no `state_dict`."""
    is_code = inspect.isroutine(value) or isinstance(value, type | functools.partial | Space)
    return not (is_code or plain.is_data(value) or _has_own_state(value))
