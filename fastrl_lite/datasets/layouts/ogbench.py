"""OGBench, whose `terminals` ends a trajectory and marks no terminal state. With rewards, `masks` is the discount."""

from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.tables.base import Table


def _open(candidate: Candidate) -> Table | None:
    if not candidate.has("terminals") or not candidate.has_any("state") or not candidate.has_any("action"):
        return None
    if candidate.has_any("truncated", "done", "episode_id") or "terminated" in candidate.names:
        return None
    return candidate.table if candidate.has("masks") or not candidate.has_any("reward") else None


def _open_transitions(candidate: Candidate) -> Table | None:
    return _open(candidate) if candidate.has_any("next_state") else None


# As it is downloaded, `terminals` is on the final observation. Its loader adds `valids` or the next observations.
OGBENCH = Layout(
    "OGBench",
    _open,
    {"is_step": "valids", "final_state": "terminals", "mask": "masks", "terminated": None},
    records_ends=True,
    needs_next_state=True,
)
OGBENCH_TRANSITIONS = OGBENCH._replace(
    open=_open_transitions, columns={"truncated": "terminals", "mask": "masks", "terminated": None}
)
