"""A dataset as a store that can only be read, and telling which paths are one."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress

from fastrl_lite.data.convert import RowsLike
from fastrl_lite.data.rows import Rows
from fastrl_lite.datasets.batches import read_batches
from fastrl_lite.datasets.columns import ColumnNames
from fastrl_lite.datasets.dataset import Dataset
from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.datasets.layouts.flat import D4RL, RLLIB, STABLE_BASELINES
from fastrl_lite.datasets.layouts.lerobot import LEROBOT
from fastrl_lite.datasets.sources import holds_dataset
from fastrl_lite.envs.ledger import first_episode_id
from fastrl_lite.errors import StorageError
from fastrl_lite.locations import Backend, Location
from fastrl_lite.places import Reach
from fastrl_lite.stores import FileStorage
from fastrl_lite.stores.jsonl.values import FLOAT_WORDS, NAN_WITH_BITS
from fastrl_lite.stores.sequential import PartsStorage
from fastrl_lite.tables.arrays import MemoryTable
from fastrl_lite.tables.arrow.parquet import ParquetFile, is_unwritten
from fastrl_lite.tables.base import StampedFile
from fastrl_lite.tables.json.table import first_object, is_batch, list_columns

_PART_BYTES = 1 << 20
_JSON_LAYOUTS = (RLLIB, LEROBOT, D4RL, STABLE_BASELINES)


class DatasetStorage(PartsStorage):
    """The rows that a `DatasetReader` gives."""

    reach = Reach.MACHINE

    def __init__(self, location: str, dataset: Dataset, first_id: int | None = None) -> None:
        self.location = location
        self.summary = dataset.summary
        self._dataset = dataset
        self._first_id = first_episode_id() if first_id is None else first_id
        super().__init__()

    @classmethod
    def open(cls, location: Location, dataset: Dataset | None = None) -> "DatasetStorage":
        dataset = dataset or Dataset(location.text)
        if warning := dataset.warning():
            warnings.warn(warning, stacklevel=3)
        return cls(str(location.path), dataset)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.location, self._dataset, self._first_id)

    def count_rows(self) -> int:
        return self._dataset.row_count

    def write(self, rows: RowsLike) -> None:
        raise StorageError(f"{self.location} is data that another program made, and is only read")

    def _parts_reader(self) -> Callable[[int], Iterator[Rows]]:
        return functools.partial(_read_parts, self._dataset, self._first_id)


def _read_parts(dataset: Dataset, first_id: int, position: int) -> Iterator[Rows]:
    size = max(1, _PART_BYTES // dataset.schema.likely_bytes)
    return (rows for rows, _ in read_batches(dataset, dataset.runs, position, size, first_id))


def is_dataset(location: Location) -> bool:
    """Whether it is data that others made, and that no buffer or store of ours would read."""
    path = location.path
    if path is None or location.backend is Backend.SQL:
        return False
    if path.is_dir():
        return holds_dataset(path)
    if location.backend is Backend.PARQUET:
        return not is_unwritten(path) and not ParquetFile(StampedFile(str(path)).path).is_ours
    if location.backend is Backend.JSON:
        return foreign_json_layout(location) is not None and not _is_read_as_it_is(str(path))
    return holds_dataset(path)


def foreign_json_layout(location: Location) -> Layout | None:
    """The layout of a JSON file's first object, if it is another library's."""
    with suppress(StorageError, ValueError):  # left to `FileStorage` to report
        first = first_object(str(location.path))
        columns = ColumnNames(list(list_columns(first, is_batch(first))), nests_by_slash=False)
        candidate = Candidate(MemoryTable("", {}), columns, {}, {})
        return next((layout for layout in _JSON_LAYOUTS if layout.open(candidate) is not None), None)
    return None


def _is_read_as_it_is(path: str) -> bool:
    """Whether `FileStorage` reads this JSON file: its objects hold only numbers, and are rows, not columns."""
    first = first_object(path)
    if not _is_numbers(first):
        return False
    if not is_batch(first):
        return True
    with suppress(StorageError), FileStorage(path, read_only=True) as store:
        next(store.scan(1), None)
        return True
    return False


def _is_numbers(value: object) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(map(_is_numbers, value.values()))
    while isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, str):
        return value in FLOAT_WORDS or NAN_WITH_BITS.fullmatch(value) is not None
    return value is None or isinstance(value, int | float | list)
