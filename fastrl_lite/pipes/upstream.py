"""Where the rows that reach a pipe come from."""

from collections.abc import Iterator

from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.graph import pipe_name, row_feeders, walk_rows
from fastrl_lite.runtime.pipe import ShardedSource
from fastrl_lite.runtime.sharding import RowDivider, count_copies, row_dividers


def upstream(stage: Stage) -> Iterator[object]:
    """The pipes and loaders that its rows have been through."""
    return walk_rows(stage.source_datapipe)


def is_fed_by_steppers(stage: Stage) -> bool:
    """Whether all its rows come from envs in this chain, so that nothing has happened to them out of sight."""
    firsts = [part for part in upstream(stage) if not row_feeders(part)]
    return all(isinstance(part, ShardedSource) and not isinstance(part, RowDivider) for part in firsts)


def check_for_training(stage: Stage) -> None:
    """Raise if a stepper before it is set to repeat one episode."""
    for part in upstream(stage):
        if check := getattr(type(part), "check_for_training", None):
            check(part, pipe_name(stage))


def gathers_stored_rows(stage: Stage) -> bool:
    """Whether it gets rows that several workers have shared out among them."""
    return any(count_copies(part) > 1 and row_dividers(part) for part in upstream(stage))
