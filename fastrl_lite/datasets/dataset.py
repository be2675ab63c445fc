"""Opening a dataset: one read that finds its layout, its fields and its episodes.

`tables/` reads a file into columns. `layouts/` and `matching.py` say which column is which field. `marks.py` reads the
columns that mark episodes, and `episodes.py` and `ends.py` derive what is missing. This first read, the survey, finds
most faults before any row is given, and keeps only the runs of rows. `batches.py` reads the rows at each pass.
"""

import bisect
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.recfunctions import repack_fields

from fastrl_lite import _interrupts
from fastrl_lite._arguments import check_int
from fastrl_lite.data.display import counted, printable
from fastrl_lite.data.merged import NEXT_STEP_N, joint_gamma, recover_gamma
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.values import dtype_name
from fastrl_lite.datasets.columns import Names
from fastrl_lite.datasets.ends import TimeLimit, check_time_limit
from fastrl_lite.datasets.episodes import Rules, derive_episodes
from fastrl_lite.datasets.fields import FieldSurvey
from fastrl_lite.datasets.labels import find_labels
from fastrl_lite.datasets.layouts.flat import BY_NAMES, OURS
from fastrl_lite.datasets.marks import EpisodeFields, RunFinder, StateJumps
from fastrl_lite.datasets.matching import (
    ARRAY_FIELDS,
    Match,
    check_dropped,
    check_names,
    match_table,
)
from fastrl_lite.datasets.sources import DataSource, naming_file, open_tables
from fastrl_lite.envs.ledger import SCALARS
from fastrl_lite.tables.base import DatasetError, Table
from fastrl_lite.tables.inference import numbers_in

_COLUMNS_SHOWN = 8
_CHECKSUMMED = ["start", "length", "position", "episode", "step_n", "successor", "terminated", "truncated"]
_SAYS_ALL_ENDS = ("terminated", "truncated", "step_n", "episode_id")


class Summary(NamedTuple):
    """How a source was read, as `inspect` reports it."""

    layout: str
    derived: list[str]
    rows_left_out: int
    columns_left_out: dict[str, str]  # with the reason


class Dataset:
    """The fields and episodes of a source. It keeps no file open. `on_rows` reports the survey's progress."""

    def __init__(
        self,
        source: DataSource,
        names: Names | None = None,
        drop: Sequence[str] | str = (),
        on_rows: Callable[[int], object] | None = None,
        *,
        dtype: torch.dtype | None = None,
        image_size: Sequence[int] | None = None,
        time_limit: TimeLimit = None,
    ) -> None:
        time_limit, floats, size = check_time_limit(time_limit), _check_dtype(dtype), _check_image_size(image_size)
        self.scales_pictures = size is not None
        self.tables, match = _match_tables(source, check_names(names), _check_drop(drop))
        self.has_bgr_pictures = match.layout.has_bgr_pictures
        others = len(self.tables) - 1
        self.label = self.tables[0].label + (f" and {counted(others, 'more file')}" if others else "")
        with naming_file(self.label):
            marks, survey = EpisodeFields(match, isinstance(time_limit, int)), FieldSurvey(match, floats, size)
        self.bounds = [0]  # where each table starts, and the last ends
        finder, jumps = self._survey(marks, survey, on_rows), StateJumps(self.tables, marks)
        with naming_file(self.label):
            labels = find_labels(finder, marks, jumps)
        if labels:
            finder = self._mark_again(marks, labels)
        marked = finder.list_runs(self.label)
        with naming_file(self.label):
            self.fields = survey.list_fields()
            is_merged = (marked["span"] > 1).any()
            gammas = (_find_gamma(table, match) if is_merged else table.gamma for table in self.tables)
            gamma = joint_gamma(gammas, "one dataset")
            self.schema = _standard_schema([field.leaf for field in self.fields], match).with_gamma(gamma)
            if marks.next_step is None and (gamma is not None or finder.has_unknown_spans):
                self.schema = self.schema.without([NEXT_STEP_N])
            if is_merged:
                _check_merged_rows(match)
            rules = _choose_rules(match, time_limit)
            self.runs = derive_episodes(marked, marks, rules, jumps, self._describe_row)
        self.derives_next_state = rules.derives_next_state
        self.row_count = int(self.runs["length"].sum())
        # OGBench's final observations have an action each, so those rows count as steps that are left out.
        self._step_count = int(marked["length"][~marked["is_final"] | bool(marks.final)].sum())
        self._final_flag = marks.final
        self.summary = self._summarize(match, survey)
        self._notes = [*filter(None, [match.layout.note]), *survey.list_notes()]

    def _survey(self, marks: EpisodeFields, survey: FieldSurvey, on_rows: Callable[[int], object] | None) -> RunFinder:
        finder = RunFinder(marks)
        ids = [marks.episode_id] if marks.episode_id else []
        for number, table in enumerate(self.tables):
            columns = survey.list_columns()
            whole = [name for name in columns if survey.must_see_whole(table, name)]
            if len(whole) < len(columns) and (first := table.peek(columns)) is not None:
                survey.observe(table, first, columns)
            wanted = list(dict.fromkeys([*whole, *marks.list_columns(table)]))
            for chunk in table.read(wanted, texts=set(ids).difference(whole)):
                _interrupts.check()
                survey.observe(table, chunk, whole)
                finder.observe(table, number, chunk)
                if on_rows is not None:
                    on_rows(chunk.size)
            self.bounds.append(finder.row_count)
        if not finder.row_count:
            raise DatasetError(f"{self.label} has no rows")
        return finder

    def _mark_again(self, marks: EpisodeFields, labels: set[str]) -> RunFinder:
        """Find the runs again, without taking these columns for env ids. They are still read, to count the rows."""
        marks.envs = [name for name in marks.envs if name not in labels]
        finder = RunFinder(marks)
        for number, table in enumerate(self.tables):
            columns = list(dict.fromkeys([*labels, *marks.list_columns(table)]))
            for chunk in table.read(columns, texts=[marks.episode_id] if marks.episode_id else []):
                _interrupts.check()
                finder.observe(table, number, chunk)
        return finder

    def _describe_row(self, row: int) -> str:
        number = bisect.bisect_right(self.bounds, row) - 1
        return f"{self.tables[number].label}, row {row - self.bounds[number]}"

    def _summarize(self, match: Match, survey: FieldSurvey) -> Summary:
        copied = {field.leaf.path[0] for field in self.fields}
        marked = {"terminated", "truncated", "step_n", NEXT_STEP_N}.intersection(match.fields)
        derived = [name for name in self.schema.fields if name not in copied | marked]
        layout = BY_NAMES if match.layout is OURS and "state" in match.named else match.layout
        return Summary(layout.name, derived, self._step_count - self.row_count, survey.left_out)

    def warning(self) -> str | None:
        """One message with the rows and columns that were left out, or None."""
        rows, columns = self.summary.rows_left_out, self.summary.columns_left_out
        parts = []
        if rows:
            parts.append(f"left out {counted(rows, 'row')} of {self._step_count:,}, for want of a next state")
        if rows and self._final_flag:
            parts[0] += (
                f": as in OGBench, {self._final_flag!r} is taken to mark final observations. If it marks terminal "
                f"steps, give names={{'terminated': {self._final_flag!r}}}"
            )
        if columns:
            reasons = [f"{name!r} {reason}" for name, reason in columns.items()]
            more = f"; and {len(columns) - _COLUMNS_SHOWN:,} more" if len(columns) > _COLUMNS_SHOWN else ""
            parts.append(f"left out {counted(len(columns), 'column')}: {'; '.join(reasons[:_COLUMNS_SHOWN])}{more}")
        parts += self._notes
        return printable(f"{self.label}: {'. And '.join(parts)}") if parts else None

    @functools.cached_property
    def checksum(self) -> int:
        """A CRC of the episode boundaries, by which a checkpoint tells this dataset from another."""
        ends = self.runs[self.runs["terminated"] | self.runs["truncated"]]
        return zlib.crc32(repack_fields(ends[_CHECKSUMMED]).tobytes())


def _check_dtype(dtype: object) -> str | None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating type of torch, such as torch.float32, not {dtype!r}")
    return None if dtype is None else dtype_name(dtype, ("state",))


def _check_image_size(size: object) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, list | tuple) or len(size) != 2:
        raise TypeError(f"image_size must be (height, width), not {size!r}")
    return check_int("image_size", size[0]), check_int("image_size", size[1])


def _check_drop(drop: object) -> list[str]:
    listed = [drop] if isinstance(drop, str) else drop
    if not isinstance(listed, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"drop must be the names of columns, not {drop!r}")
    return list(listed)


def _match_tables(source: DataSource, names: Names, drop: list[str]) -> tuple[list[Table], Match]:
    """Files must agree on their fields. An extra is kept if all have it."""
    tables, matches = [], []
    shared: dict[object, Any] = {}
    for opened in open_tables(source, names):
        if not opened.names:
            raise DatasetError(f"{opened.label} is empty")
        with naming_file(opened.label):
            table, match = match_table(opened, names, drop, shared)
        tables.append(table)
        matches.append(match)
        _check_same_fields(tables[0], matches[0], table, match)
    with naming_file(tables[0].label):
        check_dropped(tables, drop)
    common = matches[0]
    for match in matches:
        common.left_out.update(match.left_out)
        for name in set(common.extras.values()) ^ set(match.extras.values()):
            common.left_out[name] = "is not in every file"
    return tables, common


def _check_same_fields(first_table: Table, first: Match, table: Table, match: Match) -> None:
    meanings = [(at.layout.align, at.layout.has_bgr_pictures, at.layout.note, at.marks) for at in (first, match)]
    if meanings[0] != meanings[1]:
        raise DatasetError(
            f"{first_table.label} has the layout {first.layout.name!r}, and {table.label} {match.layout.name!r}, "
            "which mean other things by their columns. Read files of different layouts each with a reader of its own"
        )
    for field in {**first.fields, **match.fields}:
        differing = set(first.columns(field)) ^ set(match.columns(field))
        if differing:
            name = min(differing)
            has, lacks = (first_table, table) if name in first.columns(field) else (table, first_table)
            raise DatasetError(
                f"{has.label} has column {name!r} for {field!r}, and {lacks.label} has not. "
                "Read files of different layouts each with a reader of its own"
            )


def _find_gamma(table: Table, match: Match) -> float | None:
    """That of a table's merged rows: as it records it, or else as their discounts show it."""
    columns = {field: name for field in ("step_n", NEXT_STEP_N, "discount") if (name := match.column(field))}
    if table.gamma is not None or len(columns) < 3:
        return table.gamma
    names = list(columns.values())
    parts = [
        [np.ravel(table.checked(chunk, name, numbers_in(chunk.columns[name], True))) for name in names]
        for chunk in table.read(names)
    ]
    return recover_gamma(dict(zip(columns, map(np.concatenate, zip(*parts))))) if parts else None


def _check_merged_rows(match: Match) -> None:
    lacking = [field for field in ("next_state", "discount", "total_reward") if field not in match.fields]
    if lacking and "reward" in match.fields:
        raise ValueError(
            f"by column {match.column(NEXT_STEP_N)!r}, some rows span several steps, so {lacking[0]!r} cannot be "
            "derived. Give its column in names="
        )


def _choose_rules(match: Match, time_limit: TimeLimit) -> Rules:
    is_standard = all(match.column(field) == field for field in _SAYS_ALL_ENDS)
    return Rules(
        derives_next_state=match.has_transitions and "next_state" not in match.fields,
        keeps_step_n=match.column("step_n") == "step_n",
        keeps_unfinished=is_standard and "next_state" in match.fields,
        time_limit=time_limit,
    )


def _standard_schema(copied: list[Leaf], match: Match) -> Schema:
    """The copied and the derived fields, in the order that a stepper gives them."""
    state, action, next_state = ([leaf for leaf in copied if leaf.path[0] == name] for name in ARRAY_FIELDS)
    if match.has_transitions and not next_state:
        next_state = [leaf._replace(path=("next_state", *leaf.path[1:])) for leaf in state]
    has_reward = "reward" in match.fields
    is_given = {"reward": has_reward, "total_reward": has_reward, "discount": match.has_transitions}
    scalars = [leaf for leaf in SCALARS if is_given.get(leaf.name, True)]
    return Schema.of(dict.fromkeys([*state, *action, *next_state, *scalars, *copied]))
