"""One pass over a dataset: reading its files forward, and building standard rows from the runs of its episodes."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from fastrl_lite._core.stepping import sum_in_episodes
from fastrl_lite.data.cells import TEXT
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.tree import FieldPath
from fastrl_lite.datasets.dataset import Dataset
from fastrl_lite.tables.base import CHUNK_BYTES, DatasetError
from fastrl_lite.tables.pictures import PictureDecoder

Columns = dict[FieldPath, np.ndarray]

MAX_BATCH_BYTES = 256 << 20
_PICTURE_BYTES, _PICTURE_ROWS = 8 << 20, 64  # a batch of decoded pictures stops at the greater of these
_DECODED_ROWS = 32  # the most pictures decoded at once. A worker skips each piece that has none of its rows
_BLOCK_BYTES = 2 << 20  # built at once, however small the batches are; much more would not fit the cache


def read_batches(
    dataset: Dataset, runs: np.ndarray, position: int, batch_size: int, first_id: int
) -> Iterator[tuple[Rows, int]]:
    """The rows of `runs`, which are whole episodes, from `position` on. Each batch comes with the position after it."""
    stops = runs["position"] + runs["length"]
    first_run = int(np.searchsorted(stops, position, side="right"))
    if first_run == len(runs):
        return
    runs = runs[np.searchsorted(runs["episode"], runs["episode"][first_run]) :]
    given = int(np.clip(position - runs["position"], 0, runs["length"]).sum())

    row_bytes = dataset.schema.likely_bytes
    if any(field.is_picture for field in dataset.fields):
        batch_size = min(batch_size, max(_PICTURE_ROWS, _PICTURE_BYTES // row_bytes))
    batch_size = max(1, min(batch_size, MAX_BATCH_BYTES // row_bytes))
    block_size = batch_size * max(1, _BLOCK_BYTES // (batch_size * row_bytes))
    builder = _RowBuilder(dataset, runs, first_id)
    for start in range(0, given, block_size):
        builder.build(start, min(start + block_size, given))  # for the episode's rewards so far
    for start in range(given, builder.row_count, block_size):
        rows = builder.build(start, min(start + block_size, builder.row_count))
        firsts = np.arange(0, len(rows), batch_size)
        positions = builder.positions_after(start + np.minimum(firsts + batch_size, len(rows)))
        for first, after in zip(firsts.tolist(), positions.tolist()):
            yield rows[first : first + batch_size], after


class _RowBuilder:
    """Builds the rows of some runs, numbered from 0. Blocks must be asked for in order."""

    def __init__(self, dataset: Dataset, runs: np.ndarray, first_id: int) -> None:
        self._dataset = dataset
        self._runs = runs
        self._first_id = first_id
        self._stops = runs["length"].cumsum()
        self.row_count = int(self._stops[-1])
        # For each run, the first row of the source that a later one needs, or that follows its last row.
        needed = np.append(runs["start"][1:], np.iinfo(np.int64).max)
        if dataset.derives_next_state:
            needed = np.minimum(needed, runs["successor"])
        self._needed_later = np.minimum.accumulate(needed[::-1])[::-1]
        self._window = _Window(_read_pieces(dataset, runs))
        self._copied = [field.leaf.path for field in dataset.fields]
        self._states = [path for path in self._copied if path[0] == "state"]
        self._episode, self._total_reward = -1, 0.0  # of the last row

    def positions_after(self, counts: np.ndarray) -> np.ndarray:
        """The dataset's position once so many of these rows have been given."""
        at = self._stops.searchsorted(counts)
        return np.asarray(self._runs["position"][at] + self._runs["length"][at] - (self._stops[at] - counts))

    def build(self, start: int, stop: int) -> Rows:
        first, last = self._stops.searchsorted([start, stop - 1], side="right")
        runs, stops = self._runs[first : last + 1], self._stops[first : last + 1]
        starts = stops - runs["length"]
        counts = np.minimum(stops, stop) - np.maximum(starts, start)
        numbers = np.arange(start, stop)
        is_ended = stops <= stop
        ended, last_rows = runs[is_ended], stops[is_ended] - 1 - start

        source_rows = numbers + (runs["start"] - starts).repeat(counts)
        self._window.release_before(int(min(source_rows[0], self._needed_later[first])))
        columns = self._window.take(source_rows, self._copied)
        schema = self._dataset.schema
        rows = Rows.zeros(schema, stop - start)
        for path, values in columns.items():
            rows.fill_leaf(schema.positions[path], values)
        if self._dataset.derives_next_state:
            # A next state is the state of the row below, except at the end of a run or of the block.
            edges, successors = last_rows, ended["successor"]
            if not is_ended[-1]:
                edges, successors = np.append(edges, len(rows) - 1), np.append(successors, source_rows[-1] + 1)
            for path, at_edges in self._window.take(successors, self._states).items():
                position = schema.positions["next_state", *path[1:]]
                rows.fill_leaf(position, columns[path][1:], slice(-1))
                rows.fill_leaf(position, at_edges, edges)

        def derive(name: str, values: np.ndarray, where: np.ndarray | slice = slice(None)) -> None:
            if (name,) in schema.positions and (name,) not in columns:
                rows.fill_leaf(schema.positions[name,], values, where)

        episodes, step_n = runs["episode"].repeat(counts), numbers + (runs["step_n"] - starts).repeat(counts)
        derive("terminated", ended["terminated"], last_rows)
        derive("truncated", ended["truncated"], last_rows)
        derive("discount", np.ones((), np.float32))
        derive("discount", ~(ended["terminated"] | ended["masked"]), last_rows)
        derive("step_n", step_n)
        derive("next_step_n", step_n + runs["span"].repeat(counts))
        derive("episode_n", episodes + 1)
        derive("episode_id", episodes + self._first_id)
        if ("reward",) in columns:
            with np.errstate(over="ignore"):
                derive("total_reward", self._add_up(columns["reward",], episodes))
        return rows

    def _add_up(self, rewards: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        totals = rewards.astype(np.float64)
        if episodes[0] == self._episode:
            totals[0] += self._total_reward
        sum_in_episodes(totals, episodes)  # differences of one long sum would carry a NaN into every later episode
        self._episode, self._total_reward = int(episodes[-1]), float(totals[-1])
        return totals


class _Piece(NamedTuple):
    """The fields of the source's rows from `start` up to `stop`."""

    start: int
    stop: int
    columns: Columns


class _Window:
    """Gives source rows in any order from one forward read, by holding the pieces that are still needed."""

    def __init__(self, pieces: Iterator[_Piece]) -> None:
        self._unread = pieces
        self._held: deque[_Piece] = deque()
        self._first_wanted = 0

    def release_before(self, row: int) -> None:
        self._first_wanted = row
        while self._held and self._held[0].stop <= row:
            self._held.popleft()

    def take(self, rows: np.ndarray, paths: Sequence[FieldPath]) -> Columns:
        """These rows' columns, which may be views and must not be written to."""
        is_sorted = bool((rows[1:] > rows[:-1]).all())
        lowest, highest = (int(rows[0]), int(rows[-1])) if is_sorted else (int(rows.min()), int(rows.max()))
        while not self._held or self._held[-1].stop <= highest:
            piece = next(self._unread)
            if piece.stop > self._first_wanted:
                self._held.append(piece)
        pieces = [piece for piece in self._held if piece.start <= highest and piece.stop > lowest]
        if is_sorted and highest - lowest + 1 == len(rows):
            cuts = [(columns, slice(max(0, lowest - start), highest + 1 - start)) for start, _, columns in pieces]
            parts = {path: [columns[path][cut] for columns, cut in cuts] for path in paths}
            return {path: part[0] if len(part) == 1 else np.concatenate(part) for path, part in parts.items()}
        if len(pieces) > 1:
            return _gather(pieces, rows, paths)
        start, _, columns = pieces[0]
        own = rows - start
        return {path: columns[path].take(own, axis=0) for path in paths}


def _gather(pieces: list[_Piece], rows: np.ndarray, paths: Sequence[FieldPath]) -> Columns:
    models = pieces[0].columns
    taken = {path: np.empty((len(rows), *models[path].shape[1:]), models[path].dtype) for path in paths}
    order = np.argsort(rows, kind="stable")
    bounds = np.searchsorted(rows[order], [piece.start for piece in pieces[1:]])
    for piece, places in zip(pieces, np.split(order, bounds)):
        if len(places):
            own = rows[places] - piece.start
            is_stretch = (np.diff(places) == 1).all()
            where = slice(places[0], places[-1] + 1) if is_stretch else places  # a slice is much quicker to fill
            for path in paths:
                taken[path][where] = piece.columns[path].take(own, axis=0)
    return taken


def _read_pieces(dataset: Dataset, runs: np.ndarray) -> Iterator[_Piece]:
    """The copied fields of the source's rows, in order. Files and pictures that these runs do not need are skipped."""
    successors = runs["successor"] if dataset.derives_next_state else runs["start"][:0]
    starts = np.sort(np.append(runs["start"], successors))
    stops = np.sort(np.append(runs["start"] + runs["length"], successors + 1))

    def is_needed(start: int, stop: int) -> bool:
        return bool(starts.searchsorted(stop) > stops.searchsorted(start, "right"))

    names = list(dict.fromkeys(name for field in dataset.fields for name in field.selection.columns))
    texts = {field.selection.columns[0] for field in dataset.fields if field.leaf.dtype == TEXT}
    pictures = [field for field in dataset.fields if field.is_picture]
    picture_rows = max(1, min(_DECODED_ROWS, CHUNK_BYTES // max(1, sum(field.leaf.nbytes for field in pictures))))
    with ExitStack() as stack:
        decoders = {field: stack.enter_context(PictureDecoder(dataset.has_bgr_pictures)) for field in pictures}
        for table, start, stop in zip(dataset.tables, dataset.bounds, dataset.bounds[1:]):
            for chunk in table.read(names, max(0, int(starts[0]) - start), texts) if is_needed(start, stop) else ():
                for part in chunk.split(picture_rows) if pictures else [chunk]:
                    first = start + part.start
                    if is_needed(first, first + part.size):
                        columns = {
                            field.leaf.path: field.decode(table, part, decoders[field], dataset.scales_pictures)
                            if field.is_picture
                            else field.read(table, part)
                            for field in dataset.fields
                        }
                        yield _Piece(first, first + part.size, columns)
    raise DatasetError(f"{dataset.label} has fewer rows than when it was opened")
