"""What flows between pipes: steps, batches, windows, and dicts and lists of them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fastrl_lite._core.steps import is_one_step
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.convert import is_single
from fastrl_lite.data.dataframe import is_dataframe
from fastrl_lite.data.ragged import Ragged
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.tree import Tree, flatten
from fastrl_lite.episodes.windows import WindowBatch
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.pipe import ItemKind


def as_batch(item: object) -> StepBatch:
    if isinstance(item, StepBatch):
        return item
    if isinstance(item, SimpleStep):
        return StepBatch(item) if item.is_collated else StepBatch.stack([item])
    hint = ": merge or flatten windows first" if isinstance(item, tuple | WindowBatch) else ""
    raise TypeError(f"this pipe takes a SimpleStep or a StepBatch, not a {type(item).__name__}{hint}")


def like(item: object, rows: Rows) -> Sequence[object]:
    """These rows as single steps if `item` is one, and otherwise as a batch."""
    batch = StepBatch.from_rows(rows)
    return list(batch) if is_one_step(item) else [batch]


def is_one_row(item: object, taker: Stage) -> bool:
    """A dict of arrays alone could be one row or columns. The shapes that its fields had in a row tell which."""
    if is_single(item):
        return True
    if not isinstance(item, dict) or taker.source_kind() in (ItemKind.MANY, ItemKind.WINDOW):
        return False
    known = {leaf.path: leaf.shape for leaf in taker.row_leaves() if not leaf.varies}
    pairs = [(_shape(value), known[path]) for path, value in flatten(item) if path in known]
    if pairs and all(shape == in_a_row for shape, in_a_row in pairs):
        return True
    has_row_axis = bool(pairs) and all(shape[1:] == in_a_row for shape, in_a_row in pairs)
    # Behind a user's pipe, the shapes of fields under other names are the only sign that it may be one step.
    looks_like_a_step = all(_shape(value) in known.values() for _, value in flatten(item))
    if not has_row_axis and (taker.source_kind() is ItemKind.ROW or looks_like_a_step):
        raise ValueError(
            f"this dict of {', '.join(item)} may be one step, and has no scalar to show whether it is that "
            "or columns: hand on SimpleStep(the_dict) or StepBatch(the_dict)"
        )
    return False


def _shape(value: Tree) -> tuple[int, ...]:
    """That of a ragged column matches none in a row."""
    return (len(value), -1) if isinstance(value, Ragged) else tuple(np.shape(value))


def count_rows(item: object, taker: Stage) -> int:
    """The number of rows in an item. Workers that sink may send just that number."""
    if isinstance(item, StepBatch):
        return len(item)
    if is_one_row(item, taker):
        return 1
    if isinstance(item, Mapping):
        return len(StepBatch(item))
    if isinstance(item, WindowBatch):
        return int(item.lengths.sum())
    if isinstance(item, int):
        return item
    if is_dataframe(item):
        return len(item)
    if not isinstance(item, Iterable) or isinstance(item, str | bytes):
        raise TypeError(f"rows must be a batch, a mapping of columns or a list of rows, not a {type(item).__name__}")
    return sum(1 if isinstance(part, dict) else count_rows(part, taker) for part in item)
