"""Everything that we need from torch's datapipes and DataLoader, and that they offer only in private."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterDataPipe
from torch.utils.data._utils.pin_memory import pin_memory

__all__ = ["ExceptionWrapper", "pin_memory", "tree_map_only"]

# What torch puts on a pipe as it runs.
TORCH_ATTRIBUTES = {
    "_fast_forward_iterator",
    "_valid_iterator_id",
    "_number_of_samples_yielded",
    "_snapshot_state",
    "_profile_name",
}


def torch_is_traversing() -> bool:
    """Whether the pickling under way is only torch's way of listing a pipe's sources, as a DataLoader's pass starts."""
    return IterDataPipe.getstate_hook is not None


def iterator_number(pipe: object) -> int | None:
    """Counts a pipe's iterators, of which torch lets only the newest go on. None if there has been none."""
    return getattr(pipe, "_valid_iterator_id", None)


def draw_shuffle_seed() -> int:
    """As torch's shufflers draw theirs."""
    return int(torch.empty((), dtype=torch.int64).random_())


def pending_shuffle_seed(shuffler: Any) -> int | None:
    """The seed that one of torch's shufflers has been given for its next pass."""
    return shuffler._seed  # noqa: SLF001


def call_before_each_item(iterator: Any, check: Callable[[], None]) -> None:
    """Make a DataLoader's iterator call `check` in this process. An error there loses no item."""
    fetch = weakref.WeakMethod(iterator._next_data)  # noqa: SLF001  (a cycle would keep the workers alive)

    def checked() -> object:
        check()
        return fetch()()  # type: ignore[misc]

    iterator._next_data = checked  # noqa: SLF001


def workers_are_alive(loader: DataLoader) -> bool:
    return all(worker.is_alive() for worker in loader._iterator._workers)  # type: ignore[union-attr]  # noqa: SLF001


def end_workers(loader: DataLoader) -> None:
    """End a loader's persistent workers. Its next pass starts new ones."""
    iterator, loader._iterator = loader._iterator, None  # noqa: SLF001
    if iterator is not None:
        iterator._shutdown_workers()  # type: ignore[attr-defined]  # noqa: SLF001
