"""Running a whole pipeline pass by pass, and saving and restoring all of it."""

import itertools
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import default_collate

from fastrl_lite._arguments import check_optional_int
from fastrl_lite.datapipes.cursor import Cursor, has_state_dict, parts_here, restores_itself
from fastrl_lite.datapipes.graph import walk
from fastrl_lite.datapipes.pipe import Pipe

END: Any = object()
_HISTORY = 1024  # items; far more than a loader prefetches


class Runner:
    """One process's run of a pipeline. The batching arguments are those of torch's DataLoader."""

    def __init__(
        self,
        pipe: Iterable[Any],
        batch_size: int | None = None,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        if not isinstance(pipe, Iterable):
            raise TypeError(f"pipe must be iterable, not a {type(pipe).__name__}")
        self.pipe, self.batch_size, self.drop_last = pipe, check_optional_int("batch_size", batch_size), drop_last
        self.collate = collate_fn or (default_collate if batch_size else None)
        self.shuffle_seed: int | None = None  # workers and resumed runs must shuffle alike
        self._cursor, self._passes, self._ended = Cursor(), 0, False
        self._history: deque[list[int]] = deque(maxlen=_HISTORY)  # the pipes' totals after each item
        self._counted: list[Pipe] = []
        self._partial: list[Any] = []
        self._items: Iterator[Any] = iter(())

    def begin(self, undelivered: int = 0) -> None:
        """Start a pass. The last `undelivered` items have reached nobody yet, and count against its limits."""
        self._counted = [pipe for pipe in self._stateful() if isinstance(pipe, Pipe)]
        totals = self._history[max(0, len(self._history) - undelivered - 1)] if undelivered and self._history else None
        for at, pipe in enumerate(self._counted):
            pipe._pass.resumed = totals is not None
            pipe._pass.start = pipe._pass.total if totals is None else totals[at]
        if totals is None:
            self._passes += self._cursor.exhausted
            self._mark()
        self._ended = False
        self._items = self._open(fresh=totals is None)

    def next(self) -> Any:
        """The next item, or `END`. An exception ends the pass."""
        if self._ended:
            return END
        self._ended = True
        if self.batch_size is None:
            item = next(self._items, END)
        else:
            for item in itertools.islice(self._items, self.batch_size - len(self._partial)):
                self._partial.append(item)  # where an exception cannot cost it
            item, self._partial = self._partial, []
            item = item if len(item) >= (self.batch_size if self.drop_last else 1) else END
        if item is not END:
            item = self.collate(item) if self.collate else item
            self._ended = False
            self._mark()
        return item

    def names(self) -> list[str]:
        return [type(pipe).__name__ for pipe in self._stateful()]

    def save(self) -> tuple[bytes, str]:
        """The state, and a warning to show when it is restored."""
        pipes = [pipe.state_dict() if has_state_dict(pipe) else pipe._save() for pipe in self._stateful()]
        notes = (saved.get("warning") for pipe, saved in zip(self._stateful(), pipes) if not has_state_dict(pipe))
        own = self._partial, self._cursor, self._passes, self._ended, self._history, self.shuffle_seed
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
        return cloudpickle.dumps((pipes, own, generators)), next(filter(None, notes), "")

    def load(self, state: bytes) -> None:
        pipes, own, generators = pickle.loads(state)
        for pipe, saved in zip(self._stateful(), pipes, strict=True):
            pipe.load_state_dict(saved) if has_state_dict(pipe) else pipe._load(saved)
        self._partial, self._cursor, self._passes, self._ended, self._history, self.shuffle_seed = own
        self._counted = [pipe for pipe in self._stateful() if isinstance(pipe, Pipe)]
        self._items = self._resumed()
        # Agents and envs draw from the global generators as often as from their own.
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        torch.set_rng_state(torch.from_numpy(generators[2]))

    def _resumed(self) -> Iterator[Any]:
        yield from self._open(fresh=False)

    def _open(self, fresh: bool) -> Iterator[Any]:
        for pipe in walk(self.pipe):
            if hasattr(pipe, "set_shuffle") and hasattr(pipe, "set_seed"):
                if self.shuffle_seed is None:
                    self.shuffle_seed = int(torch.randint(2**62, ()))
                pipe.set_seed(self.shuffle_seed + self._passes)
        return self._cursor.open(self.pipe, fresh)

    def _mark(self) -> None:
        self._history.append([pipe._pass.total for pipe in self._counted])

    def _stateful(self) -> list[Any]:
        """Our pipes, but for those that a cursor covers by skipping, and any of the user's with a state dict."""
        pipes = parts_here(self.pipe)
        return [pipe for pipe in pipes if has_state_dict(pipe) or (isinstance(pipe, Pipe) and restores_itself(pipe))]
