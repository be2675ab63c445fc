"""The base of our own pipes: where a pass stands, and what survives a pickle."""

import copy
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle
from torch.utils.data import IterDataPipe

from fastrl_lite.datapipes import display
from fastrl_lite.datapipes.graph import walk

PipeClass = TypeVar("PipeClass", bound=type)


@dataclasses.dataclass
class Pass:
    """What a pipe has counted against its limit: `total` in its life, `used` in this pass."""

    total: int = 0
    start: int = 0
    resumed: bool = False  # the next iteration carries this pass on, and does not begin another

    @property
    def used(self) -> int:
        return self.total - self.start

    def begin(self) -> bool:
        """Start iterating, and say whether that is a fresh pass."""
        fresh, self.resumed = not self.resumed, False
        if fresh:
            self.start = self.total
        return fresh


class Pipe(IterDataPipe):
    """State lives on plain objects, not in generators, so that it outlasts a `break`, a pickle and a restart."""

    _valid_iterator_id: int | None  # torch's count of iterators
    _goes_on = False  # whether iterating again goes on where the last pass stopped
    _period: int | None = None  # of an endless pipe that repeats, once it is known

    def __init__(self) -> None:
        self._pass = Pass()

    def _iterate(self) -> Iterator[Any]:
        self._valid_iterator_id = (self._valid_iterator_id or 0) + 1
        return self._items(self._pass.begin())

    if TYPE_CHECKING:
        __iter__ = _iterate

    def _items(self, fresh: bool) -> Iterator[Any]:
        raise NotImplementedError

    def _save(self) -> dict[str, Any]:
        """This pipe's own state, to be pickled at once. Text under `warning` is shown when it is restored."""
        return {"pass": self._pass}

    def _load(self, saved: dict[str, Any]) -> None:
        self._pass = dataclasses.replace(saved["pass"], resumed=True)

    def close(self) -> None:
        """Close the envs that this pipeline made."""
        for pipe in walk(self):
            if isinstance(pipe, Pipe):
                pipe._close()

    def _close(self) -> None:
        pass

    def __repr__(self) -> str:
        return display.chain_text(self)

    def _repr_html_(self) -> str:
        return display.chain_html(self)


# Set from outside, since torch wraps an `__iter__` in the class body: three more calls an item, and rewritten errors.
Pipe.__iter__ = Pipe._iterate


def method(name: str, on: Any = IterDataPipe) -> Callable[[PipeClass], PipeClass]:
    """Make `pipe.name(...)` build the class. Unlike `functional_datapipe`, it survives a module reload."""

    def register(cls: PipeClass) -> PipeClass:
        on.register_function(name, functools.wraps(cls, assigned=["__doc__"], updated=[])(functools.partial(cls)))
        return cls

    return register


def torch_is_traversing() -> bool:
    """Whether the pickling under way is only torch's way of listing a pipe's sources."""
    return IterDataPipe.getstate_hook is not None


class Local:
    """Attributes that stay in this process: a pickled copy starts from the initial values again."""

    def __init__(self, **initial: Any) -> None:
        vars(self).update(copy.deepcopy(initial), _initial=initial)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Local, **self._initial), ()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value


class Portable:
    """Holds a value that reaches a spawned worker even if it is a lambda or was defined in a notebook."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_portable, (cloudpickle.dumps(self.value),)


def _load_portable(pickled: bytes) -> Portable:
    return Portable(pickle.loads(pickled))
