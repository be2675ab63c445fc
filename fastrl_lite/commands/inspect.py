"""`fastrl-lite inspect`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from json import dumps
from typing import NamedTuple

import numpy as np

from fastrl_lite import _interrupts
from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.commands.progress import progress_bar
from fastrl_lite.commands.sources import Place, open_source
from fastrl_lite.data import StepBatch
from fastrl_lite.data.display import counted, printable, size_text
from fastrl_lite.data.merged import joint_gamma
from fastrl_lite.data.schema import MAX_LEAVES, Leaf
from fastrl_lite.datasets.dataset import Summary
from fastrl_lite.datasets.sources import list_files
from fastrl_lite.datasets.store import DatasetStorage
from fastrl_lite.episodes.statistics import FIELDS, EpisodeStatistics, Statistics
from fastrl_lite.errors import StorageError
from fastrl_lite.interop.plots import charts
from fastrl_lite.interop.reading import rows_in_piece
from fastrl_lite.interop.sources import scan
from fastrl_lite.locations import parse_location


class _BufferFacts(NamedTuple):
    """What a buffer has, and a store has not."""

    capacity: int
    total_added: int
    frames: str | None
    sampler: str


class _Report(NamedTuple):
    location: str
    statistics: Statistics
    gamma: float | None
    verified: int | None
    fields: dict[str, Leaf]
    bytes_on_disk: int | None
    buffer: _BufferFacts | None
    dataset: Summary | None


def inspect(
    location: str,  # A directory, a Redis or database URL, a store's or a dataset's file, or minari:NAME/ID-v0
    json: bool = False,  # Print one JSON object
    plot: str | None = None,  # Also draw returns, episode lengths and actions into this image file
    names: str | None = None,  # A data file's columns for our fields, as in state=x,y,action=a,episode_id=run
    drop: str | None = None,  # A data file's columns to ignore, with commas between
    derive: bool = False,  # Read a JSON or Parquet file of ours as a data file too, deriving the fields it lacks
    verify: bool = False,  # Read every field of every row, and fail if one is damaged
    time_limit: str | None = None,  # For a data file with one end flag or none: the env's limit in steps, inf or all
    image_size: str | None = None,  # The size that a dataset's videos and encoded pictures get, as HEIGHTxWIDTH
) -> None:
    """Show the fields, size and episode statistics of a buffer, a store or a dataset."""
    with closing(open_source(location, names, drop, derive, time_limit, image_size)) as source:
        report = _report(source, _verify(source) if verify else None)
        if plot is not None:
            charts.plot(source, plot)
    _interrupts.check()
    print(_as_json(report) if json else _as_text(report))


def _verify(source: Place) -> int:
    """The number of rows, all of which are sound. Reading a field checks its checksum, where the place has them."""
    sound = 0
    try:
        with progress_bar(len(source) if isinstance(source, ReplayBuffer) else None, "verifying") as bar:
            for batch in scan(source):
                sound += len(batch)
                bar.update(len(batch))
    except StorageError as error:
        if isinstance(source, ReplayBuffer):
            keys = np.arange(source.total_added - len(source), source.total_added)
            extent = f"{_count_sound(source, keys):,} of {counted(len(keys), 'row')}"
        else:
            extent = f"at least {counted(sound, 'row')} before it"
        raise StorageError(f"{error}. Sound: {extent}") from error
    return sound


def _count_sound(buffer: ReplayBuffer, keys: np.ndarray) -> int:
    """By halves, until a piece can be read or is one damaged row."""
    _interrupts.check()
    schema = buffer.row_schema()
    if schema is None or not len(keys):
        return 0
    if len(keys) <= rows_in_piece(schema.likely_bytes):
        with suppress(StorageError):
            return len(buffer.read_keys(keys))
    return sum(_count_sound(buffer, half) for half in np.array_split(keys, 2)) if len(keys) > 1 else 0


def _report(source: Place, verified: int | None) -> _Report:
    if isinstance(source, ReplayBuffer):
        statistics, leaves, gamma = *_survey_buffer(source), source.gamma
        buffer = _BufferFacts(source.capacity, source.total_added, source.frames, repr(source.sampler))
    else:
        statistics, leaves, gamma = _survey_store(source)
        buffer = None
    location = str(source.location)
    fields = {leaf.name: leaf for leaf in leaves}
    dataset = source.summary if isinstance(source, DatasetStorage) else None
    size = _bytes_on_disk(location, dataset is not None)
    return _Report(location, statistics, gamma, verified, fields, size, buffer, dataset)


def _survey_buffer(buffer: ReplayBuffer) -> tuple[Statistics, Sequence[Leaf]]:
    schema = buffer.row_schema()
    rows = len(buffer)
    statistics = EpisodeStatistics(scan(buffer, FIELDS)).statistics()
    statistics["rows"] = rows  # the scan counts none if the rows have none of those fields
    return statistics, () if schema is None else schema.leaves


def _survey_store(store: Place) -> tuple[Statistics, Sequence[Leaf], float | None]:
    """A store's rows may differ in their fields, so these and the gamma are gathered along with the statistics."""
    leaves: dict[Leaf, None] = {}  # an ordered set
    gammas: set[float | None] = set()

    def batches() -> Iterator[StepBatch]:
        for batch in scan(store):
            if len(leaves) < MAX_LEAVES:
                leaves.update(dict.fromkeys(batch.list_leaves()))
            gammas.add(batch.merged_gamma)
            yield batch

    statistics = EpisodeStatistics(batches()).statistics()
    return statistics, list(leaves), joint_gamma(gammas, str(store.location))


def _bytes_on_disk(location: str, is_dataset: bool) -> int | None:
    path = parse_location(location).path
    if path is None:
        return None
    try:
        files = [path]
        if path.is_dir():
            files = list_files(path) if is_dataset else list(path.iterdir())
        return sum(file.stat().st_size for file in files)
    except OSError:
        return None


def _as_json(report: _Report) -> str:
    statistics = {name: value if _is_finite(value) else None for name, value in report.statistics.items()}
    facts: dict[str, object]
    if report.buffer is None:
        facts = {"location": report.location, "capacity": None, **statistics}
    else:
        facts = {**statistics, "location": report.location, **report.buffer._asdict()}
    if report.dataset is not None:
        facts |= report.dataset._asdict()
    facts["gamma"] = report.gamma
    if report.verified is not None:
        facts["verified"] = report.verified
    facts["bytes_on_disk"] = report.bytes_on_disk
    facts["fields"] = {name: {"dtype": leaf.dtype, "shape": leaf.shape} for name, leaf in report.fields.items()}
    return dumps(facts, indent=2)


def _as_text(report: _Report) -> str:
    statistics, buffer = report.statistics, report.buffer
    facts = {"location": printable(report.location), "rows": f"{statistics['rows']:,}"}
    if buffer is not None:
        facts["rows"] += f" of {buffer.capacity:,} ({buffer.total_added:,} added in all)"
    if report.bytes_on_disk is not None:
        facts["size"] = f"{size_text(report.bytes_on_disk)} on disk"
        if buffer is not None and buffer.frames:
            facts["size"] += f", frames={buffer.frames}"
    if report.verified is not None:
        facts["verified"] = f"{counted(report.verified, 'row')}, all sound"
    if report.gamma is not None:
        facts["gamma"] = f"{report.gamma} (of the merged rows)"
    facts["episodes"] = (
        f"{statistics['episodes']:,} finished "
        f"({statistics['terminated']:,} terminated, {statistics['truncated']:,} truncated), "
        f"{statistics['unfinished']:,} unfinished"
    )
    mean, lowest, highest = statistics["mean_return"], statistics["min_return"], statistics["max_return"]
    if mean is not None:
        facts["return"] = f"mean {mean:.2f}"
        if lowest is not None and highest is not None:
            facts["return"] += f", from {lowest:g} to {highest:g}"
    if _is_finite(statistics["mean_length"]):
        facts["length"] = f"mean {statistics['mean_length']:.1f}"

    lines = [f"{name:10}{text}" for name, text in facts.items()]
    if report.dataset is not None:
        lines += _describe_dataset(report.dataset)
    lines.append("fields")
    names = [printable(name) for name in report.fields]
    width = max(map(len, names), default=0)
    lines += [f"  {name:{width}}  {leaf}" for name, leaf in zip(names, report.fields.values())]
    return "\n".join(lines)


def _describe_dataset(dataset: Summary) -> list[str]:
    left_out = [f"column {name!r}, which {reason}" for name, reason in dataset.columns_left_out.items()]
    if dataset.rows_left_out:
        left_out.insert(0, f"{counted(dataset.rows_left_out, 'row')}, for want of a next state")
    first, *others = map(printable, left_out or ["nothing"])
    lines = [f"layout    {dataset.layout}", f"derived   {', '.join(dataset.derived)}", f"left out  {first}"]
    return lines + [f"{'':10}{text}" for text in others]


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
