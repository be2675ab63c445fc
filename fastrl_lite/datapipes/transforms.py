"""torch's usual pipes with one source, as stages. Each is documented at the method that builds it."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from torch.utils.data import DataChunk, default_collate

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite._holders import Portable
from fastrl_lite.runtime.function_state import load_function, save_function
from fastrl_lite.runtime.pipe import ItemKind, Length, rewind
from fastrl_lite.runtime.plain import Setting, State
from fastrl_lite.runtime.sharding import Shard, count_batches, without_ranks
from fastrl_lite.runtime.stage import Stage
from fastrl_lite.runtime.torch_internals import draw_shuffle_seed

Column = str | int | Sequence[str | int] | None


class ListStage(Stage):
    """A stage whose state is the items in `held`. Over a list it has no place of its own to go on from."""

    def __init__(self, datapipe: Iterable[Any]) -> None:
        super().__init__(datapipe)
        self.held: list[object] = []

    @property
    def datapipe(self) -> Iterable[Any]:
        return self.source_datapipe

    def goes_on(self) -> bool:
        return self.list_inputs()[0].goes_on()

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def held_items(self) -> list[object]:
        return self.held

    def keep_share(self, shard: Shard) -> None:
        self.held = shard.keep(self.held)

    def discard_items(self) -> None:
        self.held = []
        super().discard_items()

    def describe_settings(self) -> dict[str, Setting]:
        return {}

    def state_dict(self) -> State:
        return {"held": self.held}

    def load_state_dict(self, state: State) -> None:
        self.refuse_loading_alone()
        self.held = state["held"]


class FunctionStage(ListStage):
    """A stage that calls `fn` on each item, and saves the state behind it."""

    def __init__(self, datapipe: Iterable[Any], fn: Callable[..., Any], input_col: Column) -> None:
        if not callable(fn):
            raise TypeError(f"{type(self).__name__} needs a function, not a {type(fn).__name__}")
        super().__init__(datapipe)
        self._fn = Portable(fn)
        self.input_col = input_col

    @property
    def fn(self) -> Callable[..., Any]:
        return self._fn.value

    @fn.setter
    def fn(self, fn: Callable[..., Any]) -> None:
        self._fn.value = fn

    def state_dict(self) -> State:
        return super().state_dict() | save_function(self, self.fn)

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        load_function(self.fn, state)

    def _columns(self) -> Sequence[Any]:
        return self.input_col if isinstance(self.input_col, list | tuple) else [self.input_col]

    def _call(self, item: Any) -> Any:
        return self.fn(item) if self.input_col is None else self.fn(*(item[column] for column in self._columns()))


class Mapper(FunctionStage):
    """Gives `fn(item)` for each item, as `pipe.map(fn)` does."""

    def __init__(
        self, datapipe: Iterable[Any], fn: Callable[..., Any], input_col: Column = None, output_col: Column = None
    ) -> None:
        super().__init__(datapipe, fn, input_col)
        columns = output_col if isinstance(output_col, list | tuple) else [output_col]
        if len(columns) != 1 or (input_col is None and output_col is not None):
            raise ValueError(f"output_col must be one column, and needs an input_col; it is {output_col!r}")
        self.output_col: Any = columns[0]

    def push(self, item: Any) -> tuple[object]:
        if self.input_col is None:
            return (self._fn.value(item),)
        result, (first, *others) = self._call(item), self._columns()
        changed = list(item) if isinstance(item, tuple) else item
        if self.output_col is None:
            changed[first] = result
            for column in sorted(others, reverse=True):
                del changed[column]
        elif self.output_col == -1:
            changed.append(result)
        else:
            changed[self.output_col] = result
        return (tuple(changed) if isinstance(item, tuple) else changed,)

    def measure_pass(self, shard: Shard) -> Length:
        items, rows = self.source_length(shard)
        return Length(items, rows if rows == math.inf else None)  # it may drop some of a batch's rows


class Collator(Mapper):
    """Turns each list of items into tensors, as `pipe.collate()` does."""

    def __init__(
        self,
        datapipe: Iterable[Any],
        conversion: Callable[..., Any] = default_collate,
        collate_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(datapipe, collate_fn or conversion)


class Filter(FunctionStage):
    """Keeps the items for which `filter_fn` is true, as `pipe.filter(filter_fn)` does."""

    def __init__(self, datapipe: Iterable[Any], filter_fn: Callable[..., Any], input_col: Column = None) -> None:
        super().__init__(datapipe, filter_fn, input_col)

    def push(self, item: object) -> Sequence[object]:
        answer = self._call(item)
        if not isinstance(answer, bool) and not (getattr(answer, "shape", None) == () and "bool" in str(answer.dtype)):
            raise ValueError(f"filter_fn must return one bool for an item, not {answer!r}")
        return (item,) if answer else ()


class Batcher(ListStage):
    """Gives lists of `batch_size` items, as `pipe.batch(batch_size)` does."""

    def __init__(
        self,
        datapipe: Iterable[Any],
        batch_size: int,
        drop_last: bool = False,
        wrapper_class: type[list[Any]] = DataChunk,
    ) -> None:
        super().__init__(datapipe)
        self.batch_size = check_int("batch_size", batch_size)
        self.drop_last, self.wrapper_class = bool(drop_last), wrapper_class

    def push(self, item: object) -> Sequence[object]:
        self.held.append(item)
        if len(self.held) < self.batch_size:
            return ()
        batch, self.held = self.held, []
        return (self.wrapper_class(batch),)

    def flush(self) -> Sequence[object]:
        rest, self.held = self.held, []
        return (self.wrapper_class(rest),) if rest and not self.drop_last else ()

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def measure_pass(self, shard: Shard) -> Length:
        return Length(count_batches(self.source_length(shard).items, self.batch_size, self.drop_last))

    def describe_settings(self) -> dict[str, Setting]:
        return {"batch_size": self.batch_size, "drop_last": self.drop_last}


class UnBatcher(ListStage):
    """Gives the items of each list in turn, as `pipe.unbatch()` does."""

    def __init__(self, datapipe: Iterable[Any], unbatch_level: int = 1) -> None:
        super().__init__(datapipe)
        self.unbatch_level = check_int("unbatch_level", unbatch_level, -1)

    def push(self, item: object) -> list[object]:
        return list(self._dive(item, self.unbatch_level))

    def _dive(self, item: object, levels: int) -> Iterator[object]:
        if levels and isinstance(item, list):
            for part in item:
                yield from self._dive(part, levels - 1)
        elif levels > 0:
            raise IndexError(f"unbatch_level {self.unbatch_level} is deeper than the lists in these items")
        else:
            yield item

    def item_kind(self) -> ItemKind:
        source = self.source_datapipe
        return source.source_kind() if isinstance(source, Batcher) else ItemKind.UNKNOWN

    def describe_settings(self) -> dict[str, Setting]:
        return {"unbatch_level": self.unbatch_level}


class Shuffler(ListStage):
    """Gives the items in a random order, as `pipe.shuffle()` does. From the same seed, it is the order of torch's."""

    def __init__(self, datapipe: Iterable[Any], *, buffer_size: int = 10000, unbatch_level: int = 0) -> None:
        super().__init__(UnBatcher(datapipe, unbatch_level) if unbatch_level else datapipe)
        self.buffer_size = check_int("buffer_size", buffer_size)
        self._is_enabled = True
        self._random: random.Random | None = None  # of this pass
        self._seed: int | None = None  # of the next

    def set_shuffle(self, shuffle: bool = True) -> Self:
        """Turn it on or off."""
        self._is_enabled = shuffle
        return self

    def set_seed(self, seed: int) -> Self:
        """Seed the next pass. Those after it follow from that, so that workers shuffle each cycle alike."""
        self._seed = seed
        return self

    def begin_pass(self, restart: bool) -> None:
        if self._random is None or (restart and self.has_given_all()):
            self._random = random.Random(draw_shuffle_seed() if self._seed is None else self._seed)
            self._seed = None if self._seed is None else random.Random(self._seed).getrandbits(62)
        super().begin_pass(restart)

    def push(self, item: object) -> Sequence[object]:
        if not self._is_enabled:
            return (item,)
        if len(self.held) < self.buffer_size:
            self.held.append(item)
            return ()
        position = self._draw()
        released, self.held[position] = self.held[position], item
        return (released,)

    def flush(self) -> list[object]:
        return [self.held.pop(self._draw()) for _ in range(len(self.held))]

    def _draw(self) -> int:
        self._random = self._random or random.Random(self._seed)
        return self._random.randrange(len(self.held))

    def measure_pass(self, shard: Shard) -> Length:
        return self.source_length(shard)

    def describe_settings(self) -> dict[str, Setting]:
        return {"buffer_size": self.buffer_size}

    def state_dict(self) -> State:
        return super().state_dict() | {"random": self._random, "seed": self._seed}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._random, self._seed = state["random"], state["seed"]


class ShardingFilter(ListStage):
    """Deals the items out among workers in turn, as `pipe.sharding_filter()` does."""

    state_is_progress = True

    def __init__(self, source_datapipe: Iterable[Any]) -> None:
        super().__init__(source_datapipe)
        self._shard = Shard()
        self._position = 0

    def apply_sharding(self, num_of_instances: int, instance_id: int) -> None:
        """Called by a DataLoader in each worker."""
        self._shard = without_ranks(num_of_instances, instance_id)

    def find_shard(self) -> Shard:
        return max(self._shard, super().find_shard())

    def begin_pass(self, restart: bool) -> None:
        if restart and self.has_given_all():
            self._position = 0
        super().begin_pass(restart)

    def push(self, item: object) -> Sequence[object]:
        self._position += 1
        return (item,) if self._shard.owns(self._position - 1) else ()

    def measure_pass(self, shard: Shard) -> Length:
        items = self.source_length(Shard()).items
        own = items if items is None or items == math.inf else len(shard.envs(int(items)))
        return Length(own, own if self.item_kind() is ItemKind.ROW else None)

    def state_dict(self) -> State:
        return {"position": self._position}

    def load_state_dict(self, state: State) -> None:
        self._position = state["position"]


class Header(ListStage):
    """Gives the first items of each pass, and pulls none beyond them. A stepper goes on, and a list starts again.

    Args:
        source_datapipe: A pipe, a loader or any other iterable.
        limit: The items in a pass, in each worker, or None for all. A batch is one item.
    """

    def __init__(self, source_datapipe: Iterable[Any], limit: int | None = 10) -> None:
        super().__init__(source_datapipe)
        self.limit = check_optional_int("limit", limit, 0)

    def items_per_pass(self) -> int | None:
        return self.limit

    def begin_pass(self, restart: bool) -> None:
        if restart and self.limit is not None and self.outlet.total - self.outlet.start >= self.limit:
            rewind(self)
        super().begin_pass(restart)

    def measure_pass(self, shard: Shard) -> Length:
        length = self.source_length(shard)
        if self.limit is None or length.items is None or length.items <= self.limit:
            return length
        return Length(self.limit, self.limit if self.item_kind().is_one_step else None)

    def describe_settings(self) -> dict[str, Setting]:
        return {"limit": self.limit}
