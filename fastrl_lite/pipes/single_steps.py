"""Refusing merged rows, for pipes that add up rewards step by step.

A chain that merges is refused as it is built. Rows from anywhere else are looked at as they come.
"""

from collections.abc import Iterable

import numpy as np

from fastrl_lite._arguments import check_float
from fastrl_lite.data import StepBatch
from fastrl_lite.data.arrays import Arrays, number_column
from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.episodes.links import Links, link_rows, states_join
from fastrl_lite.pipes.merging import check_overlap
from fastrl_lite.pipes.nstep import NSkipper, NStepper, overlap_alarm
from fastrl_lite.pipes.overlap import OverlapAlarm
from fastrl_lite.pipes.upstream import upstream
from fastrl_lite.runtime import Stage


class SummingStage(Stage):
    """A pipe that adds up rewards, discounted by `gamma`."""

    _alarm: OverlapAlarm | None = None  # unless the chain shows that rows are single

    def __init__(self, pipe: Iterable[object], gamma: float) -> None:
        super().__init__(pipe)
        self.gamma = check_float("gamma", gamma, 0, 1)
        self.check_chain()

    def check_chain(self) -> None:
        super().check_chain()
        name = pipe_name(self)
        for pipe in upstream(self):
            if isinstance(pipe, NStepper | NSkipper) and pipe.joins_rows():
                raise ValueError(
                    f"{name} needs single steps, not the merged rows or windows of {pipe_name(pipe)}: put it first"
                )
        explanation = f"merged: each stands for several steps, and {name} needs single ones"
        self._alarm = overlap_alarm(self, explanation)

    def check_single_steps(self, batch: StepBatch, arrays: Arrays, links: Links | None = None) -> None:
        """`arrays` and `links` are those of the batch."""
        alarm = self._alarm
        if alarm is None or alarm.has_warned or "step_n" not in batch:
            return
        links = links or link_rows(arrays)
        discounts = number_column(arrays, "discount", np.float64)[links.jumps]
        spans_steps = ((discounts > 0) & (discounts < 1)).any()
        ends_twice = not states_join(arrays, *links.past_end).all()  # each window over an episode's last step ends it
        if spans_steps or ends_twice:
            alarm.report(is_sure=True)
        elif "discount" in batch:
            check_overlap(batch.to_rows(), links.following, alarm)
