"""From what a user hands in to tables."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Union

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data import StepBatch
from fastrl_lite.data.dataframe import is_dataframe
from fastrl_lite.datasets.tables.arrays import dataframe_table, mapping_table
from fastrl_lite.datasets.tables.arrow import ArrowTable, ParquetTable, is_arrow
from fastrl_lite.datasets.tables.base import DatasetError, Table
from fastrl_lite.datasets.tables.csv import CsvTable
from fastrl_lite.datasets.tables.hdf5 import Hdf5Table
from fastrl_lite.datasets.tables.json import open_json
from fastrl_lite.datasets.tables.npz import NpzTable
from fastrl_lite.locations import PathOrUrl, check_is_path

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

DataSource = Union[PathOrUrl, Sequence[PathOrUrl], Mapping[str, object], StepBatch, "pd.DataFrame", "pa.Table"]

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
    **_TEXT,
    **{f"{suffix}.gz": opener for suffix, opener in _TEXT.items()},
}


def has_dataset_suffix(path: PathOrUrl) -> bool:
    return os.fspath(path).lower().endswith(tuple(_OPENERS))


def open_tables(source: DataSource) -> Iterator[Table]:
    if is_dataframe(source):
        yield dataframe_table(source)
    elif is_arrow(source):
        yield ArrowTable(source)
    elif isinstance(source, Mapping | StepBatch):
        table: Table = mapping_table(dict(source))
        table.gamma = source.merged_gamma if isinstance(source, StepBatch) else None
        yield table
    else:
        for path in _list_paths(source):
            opener = next(opener for suffix, opener in _OPENERS.items() if path.name.lower().endswith(suffix))
            with naming_file(str(path)):
                table = opener(str(path))
            yield table


@contextmanager
def naming_file(label: str) -> Iterator[None]:
    """For the errors of code that knows only a column."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, DatasetError):
            raise
        raise DatasetError(f"{label}: {error}") from error


def list_files(folder: Path) -> list[Path]:
    """Those that can be read, at any depth, with `part-2` before `part-10`."""
    if (folder / "meta" / "info.json").is_file() and (folder / "data").is_dir():
        folder = folder / "data"  # LeRobot's, whose other tables are not steps
    files = []
    for parent, folders, names in os.walk(folder):
        if ReplayBuffer.exists(parent):  # whose JSON files are no steps
            folders.clear()
            continue
        folders[:] = filter(_is_visible, folders)
        files += [Path(parent, name) for name in filter(_is_visible, names) if has_dataset_suffix(name)]
    return sorted(files, key=_natural_order)


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _natural_order(path: Path) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", str(path)))]


def _list_paths(source: object) -> list[Path]:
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
        paths += _files_at(Path(os.path.abspath(os.path.expanduser(part))))
    return paths


def _files_at(path: Path) -> list[Path]:
    if not path.exists():
        raise DatasetError(f"{path} is missing")
    files = list_files(path) if path.is_dir() else list(filter(has_dataset_suffix, [path]))
    if not files:
        verb = "holds" if path.is_dir() else "is"
        raise DatasetError(f"{path} {verb} no file of a kind that can be read: {', '.join(_OPENERS)}")
    return files
