"""Detecting stale workers: this process has changed weights, rows or settings of which they hold a copy.

When workers start, we note a stamp of each setting, module and buffer that the pipes hold. They are compared at the
start of each pass, and at most once a second within it.
"""

import contextlib
import functools
import multiprocessing
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from fastrl_lite._arguments import signature_of
from fastrl_lite._holders import held_by_function, names_in
from fastrl_lite.errors import StorageError
from fastrl_lite.runtime.frameworks import find_starting_dataloader
from fastrl_lite.runtime.graph import (
    DataPipe,
    Links,
    RunsPipeline,
    depth_first,
    feeders_of,
    pipe_name,
    row_feeders,
    sources,
)
from fastrl_lite.runtime.torch_internals import call_before_each_item

_SECONDS_BETWEEN_CHECKS = 1.0
_SAMPLE = 4096  # entries of an array
_LONGEST_CONTAINER = 256  # a longer one is data, and is not searched
_DEPTH = 6
_COPIES = "fastrl_lite_copies"  # the attribute of a plain DataLoader's iterator
_SCALARS = (type(None), bool, int, float, str, np.generic)

_NEW_WORKERS = "start new workers after the change, with a new loader or collector, or use num_workers=0"
_SYNC = (
    "Give a stepper SyncedPolicy(module) and call its publish(); put a pipe that uses a module in training after the "
    "loader, as in data_loader(steps, n).gae(critic)"
)
_SHARE = "Give the buffer shared=True or a directory, or read it in this process"
_SAMPLE_HERE = "Sample it in this process, with num_workers=0"


class _Watch(NamedTuple):
    what: str
    remedy: str
    stamp: Callable[[], object]


class Copies:
    """What the pipeline that ends at `root` holds now, as workers copy it.

    Args:
        root: The pipeline's last node.
        loader: The one that starts the workers. If it forks them, they see later changes to tensors in shared memory.
    """

    def __init__(self, root: object, loader: DataLoader | None = None) -> None:
        context = None if loader is None else loader.multiprocessing_context or multiprocessing
        is_forked = context is not None and context.get_start_method() == "fork"
        pipes = list(depth_first(root, _parts_of))
        watches = [_Watch("the order of the pipes", f"To edit them, {_NEW_WORKERS}", Links(root).have_changed)]
        for pipe in pipes:
            watches += _watch_settings(pipe)
            watches += _watch_held(pipe, is_forked)
        self._stamps = [(watch, watch.stamp()) for watch in watches]
        self._due = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def check_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.check()

    def check(self) -> None:
        """Raise if any of it has changed. So does each later call, until the change is undone."""
        self._due = 0.0
        for watch, then in self._stamps:
            with contextlib.suppress(StorageError):  # a buffer that was closed here cannot change any more
                if watch.stamp() != then:
                    raise ValueError(
                        f"this process has changed {watch.what}, but the workers still run the copy that they started "
                        f"with. {watch.remedy}"
                    )
        self._due = time.monotonic() + _SECONDS_BETWEEN_CHECKS


def check_plain_workers() -> None:
    """If a plain DataLoader with workers is starting a pass, check what they copied, now and during the pass."""
    loader, iterator = find_starting_dataloader() or (None, None)
    if loader is None or not loader.num_workers:
        return
    # Kept on the iterator: the pipes may refer to it, so a table here would keep its workers alive.
    if _COPIES in vars(iterator):
        vars(iterator)[_COPIES].check()
    else:
        copies = vars(iterator)[_COPIES] = Copies(loader.dataset, loader)
        call_before_each_item(iterator, copies.check_if_due)


def _parts_of(pipe: Any) -> list[Any]:
    parts = [*sources(pipe), *row_feeders(pipe), *feeders_of(pipe)]
    return [part for part in parts if isinstance(part, Dataset | DataLoader)]


def _watch_settings(pipe: object) -> Iterator[_Watch]:
    """Its public attributes. An integer or a container that is no argument is the pipe's own counter or store."""
    arguments = signature_of(type(pipe).__init__).parameters
    for name, value in vars(pipe).items():
        may_be_state = type(value) is int or isinstance(value, list | dict | np.ndarray | torch.Tensor)
        is_setting = may_be_state or callable(value) or isinstance(value, (*_SCALARS, tuple))
        if is_setting and not name.startswith("_") and (name in arguments or not may_be_state):
            stamp = functools.partial(_stamp_attribute, pipe, name)
            yield _Watch(f"{pipe_name(pipe)}.{name}", f"To change a setting, {_NEW_WORKERS}", stamp)


def _stamp_attribute(pipe: object, name: str) -> object:
    return _stamp_value(vars(pipe).get(name), depth=2)


def _stamp_value(value: object, depth: int) -> object:
    if isinstance(value, _SCALARS):
        return str(value)  # NaN is not equal to itself
    if isinstance(value, torch.Tensor):
        return _stamp_tensor(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.flat[:: value.size // _SAMPLE + 1].tobytes()
    if not isinstance(value, list | tuple | dict):
        return id(value)
    parts = value.items() if isinstance(value, dict) else value
    return (
        [_stamp_value(part, depth - 1) for part in parts] if depth and len(value) <= _LONGEST_CONTAINER else len(value)
    )


def _stamp_tensor(tensor: torch.Tensor) -> object:
    """A sample of its values, since a fused optimizer and an edit through `.data` leave torch's count as it was."""
    try:
        stride = tensor.numel() // _SAMPLE + 1
        sample = tensor.detach().reshape(-1)[::stride].cpu().clone(memory_format=torch.contiguous_format)
        # A sample can miss the few rows that an embedding's update changes.
        edits = tensor._version if stride > 1 and not tensor.is_inference() else 0  # noqa: SLF001
        return edits, hash(sample.view(torch.uint8).numpy().tobytes())
    except (RuntimeError, TypeError, ValueError):  # it is lazy, sparse or the like
        return None


def _stamp_module(module: torch.nn.Module, is_forked: bool) -> object:
    tensors = [*module.parameters(), *module.buffers()]
    return [_stamp_tensor(tensor) for tensor in tensors if not (is_forked and tensor.is_cpu and tensor.is_shared())]


def holds_module(pipe: object) -> bool:
    """Whether it uses a module that is not a `SyncedPolicy`."""
    return any(isinstance(held, torch.nn.Module) for held, _ in _held_by_pipe(pipe))


def _held_by_pipe(pipe: object) -> Iterator[tuple[Any, frozenset[str]]]:
    names = {"value"}  # of a `Portable`
    for kind in type(pipe).__mro__:
        used = {name for got in vars(kind).values() if type(got) is types.FunctionType for name in names_in(got)}
        is_library = kind.__module__.startswith(("fastrl_lite.", "torch."))
        names |= set(filter(_samples, used)) if is_library else used
    return _find_held(vars(pipe).values(), frozenset(names), _DEPTH, {})


def _watch_held(pipe: object, is_forked: bool) -> Iterator[_Watch]:
    for held, its_names in _held_by_pipe(pipe):
        what = f"the {type(held).__name__} that {pipe_name(pipe)} uses"
        if isinstance(held, torch.nn.Module):
            yield _Watch(f"the weights of {what}", _SYNC, functools.partial(_stamp_module, held, is_forked))
            continue
        yield _Watch(f"the rows of {what}, which is in private memory", _SHARE, held.stamp_private_rows)
        if any(map(_samples, its_names)):  # workers that only write to it do not care
            yield _Watch(f"the priorities or the sampler's settings of {what}", _SAMPLE_HERE, held.stamp_sampler)


def _samples(name: str) -> bool:
    return name.startswith("sample")


def _find_held(
    values: Iterable[Any], names: frozenset[str], depth: int, seen: dict[object, object]
) -> Iterator[tuple[Any, frozenset[str]]]:
    """The modules and buffers among `values`, or within their reach, each with the names in the code that uses it.

    Of any other object, only the attributes that this code names are followed. So a method of a trainer that acts with
    its `SyncedPolicy` does not count as using the trainer's critic.
    """
    for value in values:
        kind = type(value)
        if (id(value), names) in seen or isinstance(value, (*_SCALARS, DataPipe, RunsPipeline, type, types.ModuleType)):
            continue
        seen[id(value), names] = value
        if isinstance(value, torch.nn.Module) or hasattr(kind, "stamp_private_rows"):
            yield value, names
        elif depth and not getattr(kind, "follows_the_learner", False):
            yield from _find_held(*_held_by(value, names), depth - 1, seen)


def _held_by(value: Any, names: frozenset[str]) -> tuple[Iterable[object], frozenset[str]]:
    if isinstance(value, types.MethodType):
        return (value.__self__, value.__func__), frozenset([value.__name__, *names_in(value.__func__)])
    if isinstance(value, types.FunctionType):
        return held_by_function(value), frozenset(names_in(value))
    if isinstance(value, functools.partial):
        return (value.func, *value.args, *value.keywords.values()), names | set(names_in(value.func))
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return list(parts) if len(value) <= _LONGEST_CONTAINER else (), names
    methods = [getattr(type(value), name, None) for name in ("__call__", "__iter__", *names)]
    attributes = [part for name, part in getattr(value, "__dict__", {}).items() if name in names]
    bound = [method.__get__(value) for method in methods if type(method) is types.FunctionType]
    return [*attributes, *bound], names
