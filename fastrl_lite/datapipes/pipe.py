"""What all our pipes add to torch's: quick iteration, `close`, a repr, and a method to build them by."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from torch.utils.data import IterDataPipe, MapDataPipe

from fastrl_lite.datapipes import display
from fastrl_lite.datapipes.graph import sources, walk
from fastrl_lite.datapipes.workarounds import count_iterator, take_redirected, torch_is_traversing

PipeClass = TypeVar("PipeClass", bound=type)

METHODS: dict[str, Callable[..., object]] = {}  # those of an IterDataPipe that build our pipes


class Pipe(IterDataPipe):
    """Subclasses write `iterate` in place of `__iter__`."""

    def iterate(self) -> Iterator[Any]:
        raise NotImplementedError

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Any]: ...

    def close(self) -> None:
        """Close the envs that this pipeline made."""
        for pipe in walk(self):
            if isinstance(pipe, Pipe):
                pipe.close_own()

    def close_own(self) -> None:
        """Release what this one pipe has opened."""

    def __repr__(self) -> str:
        return display.chain_text(self)

    def _repr_html_(self) -> str:
        return display.chain_html(self)

    def __getstate__(self) -> dict[str, object]:
        if torch_is_traversing():
            return {"sources": sources(self)}  # torch would pickle every list and dict as well
        return dict(super().__getstate__())


def _iterate(pipe: Pipe) -> Iterator[Any]:
    redirected = take_redirected(pipe)
    if redirected is not None:
        return redirected
    if type(pipe).__iter__ is _iterate:  # or else torch has counted it, for a subclass's own `__iter__`
        count_iterator(pipe)
    return pipe.iterate()


# Set from outside, since torch wraps an `__iter__` in the class body: three more calls an item, and rewritten errors.
Pipe.__iter__ = _iterate  # type: ignore[method-assign]


def has_our_iter(pipe: object) -> bool:
    """False for other people's pipes, and for a subclass of one of ours that has its own `__iter__`."""
    return isinstance(pipe, Pipe) and type(pipe).__iter__ is _iterate


def method(name: str, on: type[IterDataPipe | MapDataPipe] = IterDataPipe) -> Callable[[PipeClass], PipeClass]:
    """Make `pipe.name(...)` build the class. Unlike `functional_datapipe`, it survives a module reload."""

    def register(cls: PipeClass) -> PipeClass:
        on.register_function(name, functools.wraps(cls, assigned=["__doc__"], updated=[])(functools.partial(cls)))
        if on is IterDataPipe:
            METHODS[name] = cls
        return cls

    return register
