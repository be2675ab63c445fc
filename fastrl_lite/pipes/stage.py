"""The shell around a pipe's logic."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastrl_lite.datapipes.cursor import Cursor
from fastrl_lite.datapipes.pipe import Pipe
from fastrl_lite.datapipes.sharding import Shard, shard_of


class Logic:
    """What a stage does, and all that it holds between items."""

    def push(self, item: Any) -> Sequence[Any]:
        """What `item` releases."""
        return (item,)

    def flush(self) -> Sequence[Any]:
        """What the source's end releases."""
        return ()

    def after_gap(self) -> Sequence[Any]:
        """What must be released because an exception may have cost an item."""
        return ()

    def keep(self, shard: Shard) -> None:
        """Drop what is held for the envs of other workers."""


class _State:
    def __init__(self, logic: Any) -> None:
        self.logic = logic
        self.ready: deque[Any] = deque()
        self.cursor = Cursor()
        self.shard = Shard()
        self.interrupted = False


class Stage(Pipe):
    """A pipe with one source, which goes on where it stopped."""

    _goes_on = True

    def __init__(self, source: Iterable[Any], logic: Logic) -> None:
        super().__init__()
        if not isinstance(source, Iterable):
            raise TypeError(f"the source of {type(self).__name__} must be iterable, not a {type(source).__name__}")
        self.source_datapipe = source
        self._state = _State(logic)
        self._check()

    def _check(self) -> None:
        """Raise if this pipe would give wrong rows where it stands. It runs again at each pass: graphs get edited."""

    def _open(self, fresh: bool) -> Iterator[Any]:
        self._check()
        state = self._state
        if (shard := shard_of(self)) != state.shard:
            state.ready, state.shard = deque(shard.keep(state.ready)), shard
            state.logic.keep(shard)
        return state.cursor.open(self.source_datapipe, fresh)

    def _items(self, fresh: bool) -> Iterator[Any]:
        source, state = self._open(fresh), self._state
        ready, push = state.ready, state.logic.push
        if state.interrupted:
            ready.extend(state.logic.after_gap())
            state.interrupted = False
        try:
            while ready:
                yield ready.popleft()
            for item in source:
                ready.extend(push(item))
                while ready:
                    yield ready.popleft()
        except BaseException as error:
            state.interrupted |= not isinstance(error, GeneratorExit)
            raise
        ready.extend(state.logic.flush())
        while ready:
            yield ready.popleft()

    def _save(self) -> dict[str, Any]:
        return super()._save() | {"state": self._state}

    def _load(self, saved: dict[str, Any]) -> None:
        super()._load(saved)
        self._state = saved["state"]
