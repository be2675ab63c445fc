"""Release 0.1.0's way to write a pipe, with its work on a `Logic`. New code subclasses `fastrl_lite.Stage`."""

from collections.abc import Iterable, Sequence
from typing import Any

from fastrl_lite import runtime
from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.runtime.held import duplication_error, find_rows, not_from_arguments
from fastrl_lite.runtime.node import State
from fastrl_lite.runtime.sharding import Shard


class Logic:
    """What a stage does, and all that it holds between items."""

    def push(self, item: Any) -> Sequence[object]:
        """What `item` releases."""
        return (item,)

    def flush(self) -> Sequence[object]:
        """What the source's end releases."""
        return ()

    def after_gap(self) -> Sequence[object]:
        """What must be released because an exception may have cost an item."""
        return ()

    def keep(self, shard: Shard) -> None:
        """Drop what is held for the envs of other workers."""


class Stage(runtime.Stage):
    """A pipe that leaves its work to a `Logic`."""

    def __init__(self, source: Iterable[object], logic: Logic) -> None:
        super().__init__(source)
        self._logic = logic
        self._has_run = False

    def push(self, item: object) -> list[object]:
        self._has_run = True
        return list(self._logic.push(item))

    def flush(self) -> list[object]:
        return list(self._logic.flush())

    def after_gap(self) -> list[object]:
        return list(self._logic.after_gap())

    def held_items(self) -> list[object]:
        return list(find_rows(not_from_arguments(self._logic, vars(self._logic))))

    def check_workers(self, workers: int) -> None:
        if workers > 1 and type(self._logic).keep is Logic.keep and self._has_run and self.held_items():
            raise duplication_error(pipe_name(self), "give its Logic a keep(shard) method")

    def keep_share(self, shard: Shard) -> None:
        self.check_workers(shard.workers)
        self._logic.keep(shard)

    def state_dict(self) -> State:
        return dict(vars(self._logic))

    def load_state_dict(self, state: State) -> None:
        vars(self._logic).clear()
        vars(self._logic).update(state)
