"""Everything that we need from torch's datapipes and DataLoader, and that they offer only in private."""

from collections.abc import Callable, Iterator
from typing import Self

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, IterDataPipe
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.datapipes import iter as torch_pipes
from torch.utils.data.datapipes import map as torch_maps
from torch.utils.data.datapipes.iter.combining import _ChildDataPipe as ForkOutput
from torch.utils.data.datapipes.iter.combining import _DemultiplexerIterDataPipe as DemuxHub
from torch.utils.data.datapipes.iter.combining import _ForkerIterDataPipe as ForkHub

__all__ = ["DemuxHub", "ExceptionWrapper", "ForkHub", "ForkOutput", "pin_memory"]

TorchShuffler = torch_pipes.Shuffler | torch_maps.Shuffler
TORCH_HOOK = "_fast_forward_iterator"  # torch restores a snapshot by putting an iterator here, for the next `iter`
TORCH_ATTRIBUTES = {TORCH_HOOK, "_valid_iterator_id", "_number_of_samples_yielded", "_snapshot_state", "_profile_name"}
OUR_HOOK = "_redirected_iterator"  # the same for our pipes and loaders, whose `__iter__` torch does not wrap


def torch_is_traversing() -> bool:
    """Whether the pickling under way is only torch's way of listing a pipe's sources, as a DataLoader's pass starts."""
    return IterDataPipe.getstate_hook is not None


def iterator_number(pipe: object) -> int | None:
    """Counts a pipe's iterators, of which torch lets only the newest go on. None if there has been none."""
    return getattr(pipe, "_valid_iterator_id", None)


def count_iterator(pipe: IterDataPipe) -> None:
    pipe._valid_iterator_id = (pipe._valid_iterator_id or 0) + 1  # type: ignore[attr-defined]  # noqa: SLF001


def apply_mapper(mapper: torch_pipes.Mapper, item: object) -> object:
    return mapper._apply_fn(item)  # noqa: SLF001


def apply_filter(pipe: torch_pipes.Filter, item: object) -> list[object]:
    is_kept, kept = pipe._returnIfTrue(item)  # noqa: SLF001
    return [kept] if is_kept else []


def is_shuffling(shuffler: TorchShuffler) -> bool:
    return shuffler._enabled  # noqa: SLF001


def pending_shuffle_seed(shuffler: TorchShuffler) -> int | None:
    return shuffler._seed  # noqa: SLF001


def set_shuffle_seed(shuffler: TorchShuffler, seed: int | None) -> None:
    shuffler.set_seed(seed)  # type: ignore[arg-type]


def take_shuffle_seed(shuffler: TorchShuffler) -> int:
    """The seed that its next pass would use, which is then spent."""
    seed = pending_shuffle_seed(shuffler)
    set_shuffle_seed(shuffler, None)
    return int(torch.empty((), dtype=torch.int64).random_()) if seed is None else seed


def workers_are_alive(loader: DataLoader) -> bool:
    return all(worker.is_alive() for worker in loader._iterator._workers)  # type: ignore[union-attr]  # noqa: SLF001


def end_workers(loader: DataLoader) -> None:
    """End a loader's persistent workers. Its next pass starts new ones."""
    iterator, loader._iterator = loader._iterator, None  # noqa: SLF001
    if iterator is not None:
        iterator._shutdown_workers()  # type: ignore[attr-defined]  # noqa: SLF001


class Redirect:
    """Between `start` and `stop`, whoever begins to iterate `pipe` gets the items of `iterate()` instead.

    It is how a pipe that is not ours comes to read its source through us, with no change to the pipeline.
    """

    def __init__(self, pipe: object, iterate: Callable[[], Iterator[object]], hook: str) -> None:
        self.iterate = iterate
        self.is_on = False
        self._attributes, self._hook = vars(pipe), hook

    def start(self) -> None:
        self.is_on = True
        self._attributes[self._hook] = _RedirectedIterator(self)

    def stop(self) -> None:
        self.is_on = False
        self._attributes.pop(self._hook, None)


class _RedirectedIterator:
    def __init__(self, redirect: Redirect) -> None:
        self._redirect = redirect
        self._items: Iterator[object] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        redirect = self._redirect
        was_on = redirect.is_on
        redirect.stop()  # the items may well come from iterating the pipe itself
        try:
            if self._items is None:
                self._items = redirect.iterate()
            return next(self._items)
        finally:
            if was_on:
                redirect.start()

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # a copy of the pipe is not redirected


def take_redirected(pipe: object) -> Iterator[object] | None:
    """What one of our own `__iter__` methods must give in place of its own items, if anything."""
    return vars(pipe).pop(OUR_HOOK, None)
