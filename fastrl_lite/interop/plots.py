"""A figure of returns, episode lengths and actions."""

import functools
import io
import math
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastrl_lite._optional import require
from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data import StepBatch
from fastrl_lite.data.display import counted
from fastrl_lite.data.tree import label
from fastrl_lite.interop.episodes import FIELDS, episode_table
from fastrl_lite.interop.reading import STORE_BATCH, arrays

_POINTS = 200  # of the return curve
_BINS = 40
_ACTION_PANELS = 7
_ACTIONS_KEPT = 100_000  # for each panel


def plot(source: Any, path: str | os.PathLike | None = None) -> Any:
    """A matplotlib figure of a buffer or a store, from one pass in bounded memory. It is saved to `path` if given."""
    figures = require("matplotlib.figure", "plot")  # not pyplot, which wants a display and keeps its figures
    actions = _Actions()
    batches = source.scan(fields=(*FIELDS, "action")) if isinstance(source, ReplayBuffer) else source.scan(STORE_BATCH)
    with episode_table(actions.watch(batches)) as (table, _):
        panels = 2 + max(1, len(actions.kept))
        across = 2 if panels == 4 else 3
        down = math.ceil(panels / across)
        figure = figures.Figure(figsize=(4 * across, 3 * down + 0.2), layout="constrained")
        returns, lengths, *others = (figure.add_subplot(down, across, at + 1) for at in range(panels))
        _draw_returns(returns, table)
        _draw_lengths(lengths, table)
    actions.draw(others)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure._repr_png_ = functools.partial(_png, figure)  # a notebook knows figures only once pyplot has made one
    if path is not None:
        figure.savefig(os.path.expanduser(path))
    return figure


def _png(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def _draw_returns(axes: Any, table: sqlite3.Connection) -> None:
    usable = 'FROM episodes WHERE finished AND ABS("return") < 1e300'
    (count,) = table.execute(f"SELECT COUNT(*) {usable}").fetchone()
    if not count:
        return _draw_nothing(axes, "Return", "no finished episode with a return")
    size = math.ceil(count / _POINTS)
    ranked = f'SELECT position + 1 AS at, "return" AS value, ROW_NUMBER() OVER (ORDER BY position) - 1 AS rank {usable}'
    query = f"SELECT AVG(at), AVG(value), MIN(value), MAX(value) FROM ({ranked}) GROUP BY rank / {size} ORDER BY 1"
    rows, means, lowest, highest = np.array(table.execute(query).fetchall()).T
    axes.set(title=f"Return of {counted(count, 'episode')}", xlabel="row", ylabel="return")
    axes.xaxis.set_major_formatter(require("matplotlib.ticker", "plot").EngFormatter(sep=""))
    axes.plot(rows, means, ".-" if size == 1 else "-", linewidth=1, label=f"mean of {size:,}")
    if size > 1:
        axes.fill_between(rows, lowest, highest, alpha=0.2, linewidth=0, label="range")
        axes.legend(ncols=2, fontsize="small")


def _draw_lengths(axes: Any, table: sqlite3.Connection) -> None:
    found = table.execute("SELECT length, COUNT(*) FROM episodes WHERE finished AND length GROUP BY length").fetchall()
    if not found:
        return _draw_nothing(axes, "Episode length", "no finished episode with a length")
    _histogram(axes, *np.array(found).T)
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.set(title="Episode length", xlabel="steps", ylabel="episodes")


class _Actions:
    """An even sample of each number of the action: whenever one grows too large, half of it goes."""

    def __init__(self) -> None:
        self.kept: dict[str, tuple[float, np.ndarray]] = {}  # name -> the share of rows that is kept, and their values
        self.width, self.rng = 0, np.random.default_rng(0)

    def watch(self, batches: Iterator[StepBatch]) -> Iterator[StepBatch]:
        for batch in filter(len, batches):
            leaves = {label(path): array for path, array in arrays(batch).items() if path[0] == "action"}
            self.width = max(self.width, sum(array[0].size for array in leaves.values()))
            for name, array in leaves.items():
                for at, column in enumerate(array.reshape(len(batch), -1).T[:_ACTION_PANELS]):
                    self._add(f"{name}[{at}]" if array[0].size > 1 else name, column.real)
            yield batch

    def _add(self, name: str, column: np.ndarray) -> None:
        if name in self.kept or len(self.kept) < _ACTION_PANELS:
            share, values = self.kept.get(name, (1.0, column[:0]))
            values = np.append(values, column[np.isfinite(column) & (self.rng.random(len(column)) < share)])
            while len(values) > _ACTIONS_KEPT:
                share, values = share / 2, values[self.rng.random(len(values)) < 0.5]
            self.kept[name] = share, values

    def draw(self, panels: list[Any]) -> None:
        if not self.kept:
            _draw_nothing(panels[0], "Action", "no actions")
        of = f" (first {len(self.kept)} of {self.width})" if self.width > len(self.kept) else ""
        for axes, (name, (_, values)) in zip(panels, self.kept.items()):
            if not len(values):
                _draw_nothing(axes, "Action", "no finite values")
                continue
            _histogram(axes, values, np.full(len(values), 100 / len(values)))
            axes.set(title=f"Action{of}", ylabel="% of rows")
            axes.set_xlabel(name, parse_math=False)


def _histogram(axes: Any, values: np.ndarray, weights: np.ndarray) -> None:
    whole, values = values.dtype.kind != "f", values.astype(np.float64).clip(-1e300, 1e300)
    low, high = values.min(), values.max()
    size = max(abs(low), abs(high))
    if whole and size < 2**50:  # each bar covers the same count of integers
        width = (high - low) // _BINS + 1
        edges = low - 0.5 + width * np.arange((high - low) // width + 2)
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    else:
        margin = 0 if high - low > size * 1e-9 else max(0.5, size * 0.05)
        edges = np.linspace(low - margin, high + margin, _BINS + 1)
    axes.hist(values, edges, weights=weights, rwidth=0.9)


def _draw_nothing(axes: Any, title: str, reason: str) -> None:
    axes.set(title=title, xticks=[], yticks=[])
    axes.text(0.5, 0.5, reason, ha="center", color="gray", transform=axes.transAxes)
