"""Refusing merged rows, for pipes that add up rewards step by step.

A chain that merges is refused as it is built. Rows from anywhere else are looked at as they come.
"""

import numpy as np

from fastrl_lite.data import StepBatch
from fastrl_lite.data.arrays import Arrays, number_column
from fastrl_lite.data.links import Links, states_join
from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.pipes.merging import check_overlap
from fastrl_lite.pipes.nstep import NSkipper, NStepper
from fastrl_lite.pipes.overlap import OverlapAlarm
from fastrl_lite.pipes.upstream import has_foreign_pipe, is_fed_by_steppers, upstream
from fastrl_lite.runtime import Stage


def refuse_merged_rows(stage: Stage) -> OverlapAlarm | None:
    """Raise if the chain shows them. Returns the alarm for `check_single_steps`, if the chain does not tell."""
    name = pipe_name(stage)
    for pipe in upstream(stage):
        if isinstance(pipe, NStepper | NSkipper) and pipe.joins_rows():
            raise ValueError(
                f"{name} needs single steps, not the merged rows or windows of {pipe_name(pipe)}: put it first"
            )
    if is_fed_by_steppers(stage):
        return None
    return OverlapAlarm(
        not has_foreign_pipe(stage), f"merged: each stands for several steps, and {name} needs single ones"
    )


def check_single_steps(batch: StepBatch, arrays: Arrays, links: Links, alarm: OverlapAlarm | None) -> None:
    """`arrays` and `links` are those of the batch."""
    if alarm is None or alarm.has_warned:
        return
    discounts = number_column(arrays, "discount", np.float64)[links.jumps]
    spans_steps = ((discounts > 0) & (discounts < 1)).any()
    ends_twice = not states_join(arrays, *links.past_end).all()  # each window over an episode's last step ends it
    if spans_steps or ends_twice:
        alarm.report(is_sure=True)
    elif "discount" in batch:
        check_overlap(batch.to_rows(), links.following, alarm)
