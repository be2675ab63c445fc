"""The state behind a function of `map`, `filter` or `demux`: its own, its object's, or its bound arguments'."""

import contextlib
import functools
import types
from collections.abc import Iterator
from contextvars import ContextVar

from torch.nn import Module
from torch.optim import Optimizer

from fastrl_lite.runtime.graph import depth_first, row_feeders, sources
from fastrl_lite.runtime.plain import State, Stateful

_LIBRARIES = ("fastrl_lite.", "torch.", "torchdata.")
_asking: ContextVar[object] = ContextVar("asking", default=None)  # the pipe that is in `save_function`


class _OwnsPipeline(BaseException):
    """Unwinds the `state_dict` of an object, such as a trainer, that includes the pipeline's own."""


def save_function(pipe: object, function: object) -> State:
    """Entries for the state of the `pipe` that calls `function`. An object that saves this pipeline is left out."""
    if _asking.get() is pipe:  # the object saves the agent that `pipe` is in
        raise _OwnsPipeline
    states, token = {}, _asking.set(pipe)
    try:
        for position, holder in enumerate(_find_holders(function)):
            with contextlib.suppress(_OwnsPipeline):
                states[position] = holder.state_dict()
    finally:
        _asking.reset(token)
    return {"fn": states} if states else {}


def load_function(function: object, state: State) -> None:
    holders = list(_find_holders(function))
    for position, saved in state.get("fn", {}).items():
        if position >= len(holders):
            raise ValueError(f"state_dict holds the state of a function's object, and {function!r} has no such object")
        holders[position].load_state_dict(saved)


def stop_recursion(loader: object) -> None:
    """For a loader's `state_dict`, which one of its own pipes may be calling through the object of a function."""
    asking, pipes = _asking.get(), depth_first(loader, lambda pipe: [*row_feeders(pipe), *sources(pipe)])
    if asking is not None and any(pipe is asking for pipe in pipes):
        raise _OwnsPipeline


def _find_holders(value: object) -> Iterator[Stateful]:
    """Models, optimizers, buffers, learners and loaders are the caller's to save."""
    if isinstance(value, types.MethodType):
        yield from _find_holders(value.__self__)
    elif isinstance(value, functools.partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from _find_holders(part)
    elif isinstance(value, Stateful) and not isinstance(value, Module | type):
        is_library = getattr(value.state_dict, "__module__", "").startswith(_LIBRARIES)
        if not is_library and not hasattr(value, "follows_the_learner") and not _is_learner(value):
            yield value


def _is_learner(value: object) -> bool:
    """Whether it holds an optimizer or a replay buffer. Loading its state here would undo or replace the caller's."""
    parts = getattr(value, "__dict__", {}).values()
    return any(isinstance(part, Optimizer) or hasattr(type(part), "stamp_private_rows") for part in parts)
