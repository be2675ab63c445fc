"""From what a user hands in to tables."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Union

from fastrl_lite._files import reported
from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data import StepBatch
from fastrl_lite.data.cells import as_numpy
from fastrl_lite.data.dataframe import is_dataframe
from fastrl_lite.data.merged import joint_gamma
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import label
from fastrl_lite.datasets.columns import ColumnNames, Names
from fastrl_lite.datasets.layouts.lerobot import is_lerobot_folder
from fastrl_lite.locations import PathOrUrl, check_is_path
from fastrl_lite.stores import FileStorage
from fastrl_lite.stores.jsonl.reader import MARK
from fastrl_lite.tables.arrays import dataframe_table, mapping_table
from fastrl_lite.tables.arrow.table import ArrowTable, ParquetTable, is_arrow
from fastrl_lite.tables.base import CHUNK_BYTES, Chunk, DatasetError, StampedFile, Table, Unreadable
from fastrl_lite.tables.csv import CsvTable
from fastrl_lite.tables.hdf5 import Hdf5Table
from fastrl_lite.tables.json.table import JsonTable, first_object, is_batch, list_columns, unzipped
from fastrl_lite.tables.npz import NpzTable
from fastrl_lite.tables.zarr import ZarrTable, is_zarr_folder

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

DataSource = Union[PathOrUrl, Sequence[PathOrUrl], Mapping[str, object], StepBatch, "pd.DataFrame", "pa.Table"]

_SCAN_ROWS = 4096
_ABOUT_THE_DATA = re.compile(r"(.*[_.-])?(meta|metadata|infos?|stats|config|features|dataset_dict)\.json|state\.json")
_DESCRIBES_A_COLUMN = re.compile(r"\.(mean|std|min|max|count|q\d+|dtype|shape|names|_type|id|length)(\.|$)")
_KEY = re.compile(r'"([^"]+)"\s*:')
_START_LENGTH = 1 << 16
_NEVER_READ = {
    re.compile(r"\.tfrecords?(-\d+-of-\d+)?$"): (
        "holds RLDS or other TFRecords, which only TensorFlow reads. Load them with tensorflow_datasets, and save each "
        "episode's arrays with numpy.savez"
    ),
    re.compile(r"\.(pkl|pickle|pt|pth)(\.gz)?$"): (
        "holds pickles, which can run any code and are never loaded. If you trust them, load them yourself, and save "
        "each episode's arrays with numpy.savez"
    ),
}


class OwnJsonTable(Table):
    """A `FileStorage`'s file, whose headers give the dtypes."""

    def __init__(self, path: str) -> None:
        self._file = StampedFile(path)
        leaves: dict[str, Leaf] = {}
        for batch in self._scan():
            leaves |= {leaf.name: leaf for leaf in batch.list_leaves()}
            self.gamma = joint_gamma([self.gamma, batch.merged_gamma], "one dataset")
        super().__init__(path, list(leaves))
        self.declared = {name: leaf.dtype for name, leaf in leaves.items() if leaf.varies}

    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        first = 0
        missing = Unreadable("has no value", 0)
        for batch in self._scan():
            if first + len(batch) > start:
                columns = {label(path): as_numpy(*column) for path, column in batch.to_arrays().items()}
                yield Chunk(first, len(batch), {name: columns.get(name, missing) for name in names})
            first += len(batch)

    def _scan(self) -> Iterator[StepBatch]:
        with unzipped(self._file) as path, FileStorage(path, read_only=True) as store:
            yield from store.scan(_SCAN_ROWS, max_bytes=CHUNK_BYTES)


def open_json(path: str) -> Table:
    first = first_object(path)
    return OwnJsonTable(path) if MARK in first else JsonTable(path, is_batch(first))


_TEXT: dict[str, Callable[[str], Table]] = {
    ".csv": CsvTable,
    ".tsv": CsvTable,
    ".json": open_json,
    ".jsonl": open_json,
    ".ndjson": open_json,
}
_OPENERS: dict[str, Callable[[str], Table]] = {
    ".npz": NpzTable,
    ".h5": Hdf5Table,
    ".hdf5": Hdf5Table,
    ".parquet": ParquetTable,
    ".arrow": ArrowTable,
    ".zarr.zip": ZarrTable,
    **_TEXT,
    **{f"{suffix}.gz": opener for suffix, opener in _TEXT.items()},
}


def has_dataset_suffix(path: PathOrUrl) -> bool:
    return os.fspath(path).lower().endswith(tuple(_OPENERS))


def holds_dataset(path: Path) -> bool:
    """Whether a file or a folder is data that others made, even of a kind that is refused."""
    return bool(list_files(path) or (path.exists() and _why_never_read(path)))


def open_tables(source: DataSource, names: Names) -> Iterator[Table]:
    if is_dataframe(source):
        yield dataframe_table(source)
    elif is_arrow(source):
        yield ArrowTable(source)
    elif isinstance(source, Mapping | StepBatch):
        table: Table = mapping_table(dict(source))
        table.gamma = source.merged_gamma if isinstance(source, StepBatch) else None
        yield table
    else:
        for path in _list_paths(source, names):
            openers = (opener for suffix, opener in _OPENERS.items() if path.name.lower().endswith(suffix))
            opener = ZarrTable if path.is_dir() else next(openers)
            with naming_file(str(path)):
                table = opener(str(path))
            yield table


@contextmanager
def naming_file(label: str) -> Iterator[None]:
    """Add the file's name to a `ValueError` from code that knows only a column."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, DatasetError):
            raise
        raise DatasetError(f"{label}: {error}") from error


def list_files(path: Path, names: Names | None = None) -> list[Path]:
    """The data files at any depth, with `part-2` before `part-10`. A zarr store is one."""
    if not path.is_dir():
        return [path] if has_dataset_suffix(path) else []
    files = []
    for parent, folders, file_names in os.walk(path):
        folder = Path(parent)
        if ReplayBuffer.exists(parent):  # whose JSON files are no steps
            folders.clear()
        elif is_zarr_folder(folder):
            folders.clear()
            files.append(folder)
        elif is_lerobot_folder(folder):  # whose other tables are no steps
            folders[:] = ["data"]
        else:
            folders[:] = filter(_is_visible, folders)
            files += [folder / name for name in filter(_is_visible, file_names) if has_dataset_suffix(name)]
    twins = {file.with_suffix(".json") for file in files if file.suffix in (".h5", ".hdf5", ".npz")}  # as ManiSkill's
    doubtful = {file for file in files if file in twins or _ABOUT_THE_DATA.fullmatch(file.name.lower())}
    steps = [file for file in files if file not in doubtful or _holds_steps(file, names or {})]
    return sorted(steps, key=_natural_order)


def _holds_steps(file: Path, names: Names) -> bool:
    """Whether a JSON file that is named like a description begins with a state and an action."""
    try:
        first = first_object(str(file))
        keys = [key for key in list_columns(first, is_batch(first)) if not _DESCRIBES_A_COLUMN.search(key)]
    except ValueError:  # it is read, and so refused, if it may be damaged steps
        with reported(str(file)), open(file, errors="replace") as text:
            first, keys = {}, _KEY.findall(text.read(_START_LENGTH))
    columns = ColumnNames(keys, nests_by_slash=False)

    def has(field: str) -> bool:
        parts = [name for name in names if name.partition(".")[0] == field]
        return any(columns.of_field(part, names) for part in parts or [field])

    return MARK in first or (has("state") and has("action"))


def _why_never_read(path: Path) -> str | None:
    if path.is_dir() and ReplayBuffer.exists(path):
        return None
    names = [name for _, _, names in os.walk(path) for name in names] if path.is_dir() else [path.name]
    return next(
        (why for pattern, why in _NEVER_READ.items() if any(pattern.search(name.lower()) for name in names)), None
    )


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _natural_order(path: Path) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", str(path)))]


def _list_paths(source: object, names: Names) -> list[Path]:
    given = source if isinstance(source, list | tuple) else [source]
    if not given:
        raise ValueError("source is an empty list of files")
    paths = []
    for part in given:
        if not isinstance(part, str | os.PathLike):
            raise TypeError(
                "source must be a file, a folder, a list of files, a DataFrame, an Arrow table or a mapping of arrays, "
                f"not {'a list with ' if given is source else ''}a {type(part).__name__}"
            )
        if not os.fspath(part) or "://" in os.fspath(part):
            raise ValueError("source must be a path, not empty or a URL: nothing is downloaded")
        check_is_path(part, "source")
        paths += _files_at(Path(os.path.abspath(os.path.expanduser(part))), names)
    return paths


def _files_at(path: Path, names: Names) -> list[Path]:
    if not path.exists():
        raise DatasetError(f"{path} is missing")
    files = list_files(path, names)
    if not files:
        if why := _why_never_read(path):
            raise DatasetError(f"{path} {why}")
        verb = "holds" if path.is_dir() else "is"
        raise DatasetError(f"{path} {verb} no file of a kind that can be read: {', '.join(_OPENERS)}")
    return files
