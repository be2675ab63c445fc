"""Which columns of another program's Parquet file are text or ragged.

Most programs write every array as a list of any size, so only a pass over the file tells whether the sizes differ.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from fastrl_lite.data.cells import TEXT
from fastrl_lite.data.ragged import ragged_name
from fastrl_lite.data.schema import Leaf
from fastrl_lite.stores.parquet.columns import Unreadable, arrow, from_arrow, split_structs

if TYPE_CHECKING:
    import pyarrow as pa


def find_varying_leaves(schema: "pa.Schema", batches: Iterable["pa.RecordBatch"]) -> dict[str, Leaf]:
    """By column: strings, and lists of numbers that are not all of one length. Only lists make it read `batches`."""
    pa = arrow()
    no_rows = pa.record_batch([pa.nulls(0, field.type) for field in schema], schema.names)
    texts: dict[str, Leaf] = {}
    list_names: list[str] = []
    for name, column in split_structs(no_rows).items():
        value_type = column.dictionary.type if pa.types.is_dictionary(column.type) else column.type
        if pa.types.is_string(value_type) or pa.types.is_large_string(value_type):
            texts[name] = Leaf(tuple(name.split(".")), TEXT)
        elif pa.types.is_list(value_type) or pa.types.is_large_list(value_type):
            list_names.append(name)
    return texts | _ragged_leaves(list_names, batches) if list_names else texts


def _ragged_leaves(list_names: list[str], batches: Iterable["pa.RecordBatch"]) -> dict[str, Leaf]:
    lengths: dict[str, set[int]] = {name: set() for name in list_names}
    samples: dict[str, pa.Array] = {}  # of each column, a list that is not empty, which shows the shape of its items
    for batch in batches:
        columns = split_structs(batch)
        for name in list_names:
            present = columns[name].drop_null()
            sizes = present.value_lengths().to_numpy()
            lengths[name].update(sizes.tolist())
            if name not in samples and sizes.any():
                samples[name] = present.take([int(sizes.argmax())])
    leaves = {name: _ragged_leaf(name, samples[name]) for name in list_names if len(lengths[name]) > 1}
    return {name: leaf for name, leaf in leaves.items() if leaf is not None}


def _ragged_leaf(name: str, column: "pa.Array") -> Leaf | None:
    """None unless the items of its lists are numbers, or arrays of one shape."""
    path, items = tuple(name.split(".")), from_arrow(column.flatten())
    if isinstance(items, Unreadable) or items.dtype.kind not in "biuf" or 0 in items.shape[1:]:
        return None
    return Leaf(path, ragged_name(items.dtype.name, items.shape[1:], path))
