"""A figure of returns, episode lengths and actions."""

import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from fastrl_lite._optional import require
from fastrl_lite.data import StepBatch
from fastrl_lite.data.display import counted
from fastrl_lite.data.tree import label
from fastrl_lite.episodes.statistics import FIELDS, EpisodeStatistics
from fastrl_lite.interop.reading import numeric_leaves
from fastrl_lite.interop.sources import BatchSource, scan

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CURVE_POINTS = 200
_BINS = 40
_ACTION_PANELS = 7
_ACTIONS_KEPT = 100_000  # for each panel
_LARGEST_DRAWN = 1e300  # leaves room to add and subtract without overflow


def plot(source: BatchSource, path: str | os.PathLike | None = None) -> "Figure":
    """A matplotlib figure of a buffer or a store, from one pass over its rows. It is saved to `path` if given."""
    require("matplotlib.figure", "plot")
    actions = _Actions()
    episodes = EpisodeStatistics(actions.watch(scan(source, (*FIELDS, "action"))))
    figure = _new_figure(panels=2 + max(1, len(actions.samples)))
    return_axes, length_axes, *action_axes = figure.axes
    _draw_returns(return_axes, episodes)
    _draw_lengths(length_axes, episodes)
    _draw_actions(action_axes, actions)
    if path is not None:
        figure.savefig(os.path.expanduser(path))
    return figure


class _Sample:
    """An even sample of a stream of numbers. Whenever it grows too large, half of it goes."""

    def __init__(self, dtype: np.dtype, rng: np.random.Generator) -> None:
        self.values = np.empty(0, dtype)
        self._share_kept = 1.0
        self._rng = rng

    def add(self, numbers: np.ndarray) -> None:
        chosen = self._rng.random(len(numbers)) < self._share_kept
        self.values = np.append(self.values, numbers[chosen & np.isfinite(numbers)])
        while len(self.values) > _ACTIONS_KEPT:
            self.values = self.values[self._rng.random(len(self.values)) < 0.5]
            self._share_kept /= 2


class _Actions:
    """A sample of each of the first few dimensions of the action."""

    def __init__(self) -> None:
        self.samples: dict[str, _Sample] = {}
        self.dimensions = 0  # of the whole action
        self._rng = np.random.default_rng(0)

    def watch(self, batches: Iterator[StepBatch]) -> Iterator[StepBatch]:
        """Pass these batches on, and sample their actions on the way."""
        for batch in filter(len, batches):
            leaves = {label(path): array for path, array in numeric_leaves(batch).items() if path[0] == "action"}
            self.dimensions = max(self.dimensions, sum(array[0].size for array in leaves.values()))
            for name, array in leaves.items():
                columns = array.reshape(len(batch), -1).T
                for index, column in enumerate(columns[:_ACTION_PANELS]):
                    self._add(f"{name}[{index}]" if len(columns) > 1 else name, column.real)
            yield batch

    def _add(self, name: str, column: np.ndarray) -> None:
        if name not in self.samples:
            if len(self.samples) == _ACTION_PANELS:
                return
            self.samples[name] = _Sample(column.dtype, self._rng)
        self.samples[name].add(column)


def _new_figure(panels: int) -> "Figure":
    from fastrl_lite.interop.plots.figure import Figure

    columns = 2 if panels == 4 else 3
    rows = math.ceil(panels / columns)
    figure = Figure(figsize=(4 * columns, 3 * rows + 0.2), layout="constrained")
    for number in range(1, panels + 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_returns(axes: "Axes", episodes: EpisodeStatistics) -> None:
    from matplotlib.ticker import EngFormatter

    has_return = episodes.finished & episodes.knows_return
    is_drawn = has_return & (np.abs(episodes.returns) < _LARGEST_DRAWN)
    count, nans = int(is_drawn.sum()), int(np.isnan(episodes.returns[has_return]).sum())
    infinite = int(has_return.sum()) - count - nans
    undrawn = " and ".join(f"{number:,} {kind}" for number, kind in ((nans, "NaN"), (infinite, "infinite")) if number)
    note = f"\n(not drawn: {undrawn})" if undrawn else ""
    if not count:
        reason = "no finished episode with a return"
        if not episodes.is_summable:
            reason = "no total_reward, and rows\nare merged or have gaps"
        _draw_nothing(axes, f"Return{note}", reason)
        return
    episodes_a_point = math.ceil(count / _CURVE_POINTS)
    starts, returns = np.arange(0, count, episodes_a_point), episodes.returns[is_drawn]
    sizes = np.diff(starts, append=count)
    rows, means = (np.add.reduceat(values, starts) / sizes for values in (episodes.positions[is_drawn] + 1, returns))
    lowest, highest = np.minimum.reduceat(returns, starts), np.maximum.reduceat(returns, starts)
    axes.set(title=f"Return of {counted(count, 'episode')}{note}", xlabel="row", ylabel="return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    style = ".-" if episodes_a_point == 1 else "-"
    axes.plot(rows, means, style, linewidth=1, label=f"mean of {episodes_a_point:,}")
    if episodes_a_point > 1:
        axes.fill_between(rows, lowest, highest, alpha=0.2, linewidth=0, label="range")
        axes.legend(ncols=2, fontsize="small")


def _draw_lengths(axes: "Axes", episodes: EpisodeStatistics) -> None:
    lengths, counts = np.unique(episodes.lengths[episodes.finished & (episodes.lengths > 0)], return_counts=True)
    if not len(lengths):
        _draw_nothing(axes, "Episode length", "no finished episode with a length")
        return
    _draw_histogram(axes, lengths, counts)
    axes.locator_params("y", integer=True)
    axes.set(title="Episode length", xlabel="steps", ylabel="episodes")


def _draw_actions(panels: list["Axes"], actions: _Actions) -> None:
    if not actions.samples:
        _draw_nothing(panels[0], "Action", "no actions")
        return
    title = "Action"
    if actions.dimensions > len(actions.samples):
        title += f" (first {len(actions.samples)} of {actions.dimensions})"
    for axes, (name, sample) in zip(panels, actions.samples.items()):
        count = len(sample.values)
        if not count:
            _draw_nothing(axes, "Action", "no finite values")
            continue
        _draw_histogram(axes, sample.values, np.full(count, 100 / count))
        axes.set(title=title, ylabel="% of rows")
        axes.set_xlabel(name, parse_math=False)


def _draw_histogram(axes: "Axes", values: np.ndarray, weights: np.ndarray) -> None:
    are_integers = values.dtype.kind != "f"
    values = values.astype(np.float64).clip(-_LARGEST_DRAWN, _LARGEST_DRAWN)
    low, high = values.min(), values.max()
    magnitude = max(abs(low), abs(high))
    if are_integers and magnitude < 2**50:  # beyond that, a float64 cannot hold the edges between them
        integers_a_bar = (high - low) // _BINS + 1
        bars = (high - low) // integers_a_bar + 1
        edges = low - 0.5 + integers_a_bar * np.arange(bars + 1)
        axes.locator_params("x", integer=True, min_n_ticks=1)
    else:
        is_constant = high - low <= magnitude * 1e-9
        margin = max(0.5, magnitude * 0.05) if is_constant else 0
        edges = np.linspace(low - margin, high + margin, _BINS + 1)
    axes.hist(values, edges.tolist(), weights=weights, rwidth=0.9)


def _draw_nothing(axes: "Axes", title: str, reason: str) -> None:
    axes.set(title=title, xticks=[], yticks=[])
    axes.text(0.5, 0.5, reason, ha="center", color="gray", transform=axes.transAxes)
