"""Where the rows that reach a pipe come from."""

from collections.abc import Iterator

from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.node_pipe import Source
from fastrl_lite.runtime.whole_episodes import RowDivider, count_copies, row_dividers, row_feeders, walk_rows


def upstream(stage: Stage) -> Iterator[object]:
    """The pipes and loaders that its rows have been through."""
    return walk_rows(stage.source_datapipe)


def is_fed_by_steppers(stage: Stage) -> bool:
    """Whether all its rows come from envs in this chain, so that nothing has happened to them out of sight."""
    firsts = [part for part in upstream(stage) if not row_feeders(part)]
    return all(isinstance(part, Source) and not isinstance(part, RowDivider) for part in firsts)


def gathers_stored_rows(stage: Stage) -> bool:
    """Whether it gets rows that several workers have shared out among them."""
    return any(count_copies(part) > 1 and row_dividers(part) for part in upstream(stage))
