"""OGBench, whose `terminals` ends a trajectory and marks no terminal state. With rewards, `masks` is the discount."""

from collections.abc import Callable

import numpy as np

from fastrl_lite.datasets.columns import looks_like_an_id
from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.tables.base import DatasetError, Table

_OTHER_MARKS = ("truncated", "done", "episode_id", "episode_n", "step_n", "episode_start")


def _find_form(candidate: Candidate) -> str | None:
    """What `terminals` is set on, if it is not D4RL's flag. The layouts ask in turn, and the columns are read once."""
    if candidate.shared.get(__name__, (None,))[0] is not candidate.table:
        candidate.shared[__name__] = candidate.table, _read_form(candidate)
    form: str | None = candidate.shared[__name__][1]
    return form


def _read_form(candidate: Candidate) -> str | None:
    whole = candidate.with_dropped()
    if not candidate.has("terminals") or not whole.has("observations", "actions") or "terminated" in candidate.names:
        return None
    if whole.has_any(*_OTHER_MARKS) or any(map(looks_like_an_id, candidate.columns.names)):
        return None
    has_reward, has_next = whole.has_any("reward"), candidate.has_any("next_state")
    masks = candidate.load_flags(candidate.find("masks")[0]) if candidate.has("masks") else None
    if masks is None and (has_reward or candidate.has("masks")):
        return None
    if candidate.has("valids") and not has_next:
        return "final observations"
    ends = candidate.load_flags(candidate.find("terminals")[0])
    if ends is None or (masks is not None and masks.shape != ends.shape):
        return None
    if not ends.any() and not (has_next and has_reward):
        return None if has_reward else "nothing"
    if masks is not None and np.array_equal(masks, ~ends):  # as jaxrl has them
        return None
    if has_next:
        return "last steps"
    if masks is None or not masks[~ends].all():
        return "final observations"
    if masks.all():
        raise DatasetError(
            f"{candidate.table.label}: 'masks' is never 0, so it does not show what 'terminals' marks. Give "
            "names={'terminated': 'terminals'} if those steps are terminal, or else names={'truncated': 'terminals'}"
        )
    return "last steps"


def _set_on(form: str) -> Callable[[Candidate], Table | None]:
    return lambda candidate: candidate.table if _find_form(candidate) == form else None


# As it is downloaded, `terminals` is on the final observation. Its loader adds `valids` or the next observations.
OGBENCH = Layout(
    "OGBench",
    _set_on("final observations"),
    {"is_step": "valids", "final_state": "terminals", "mask": "masks", "terminated": None},
    records_ends=True,
    needs_next_state=True,
)
OGBENCH_TRANSITIONS = OGBENCH._replace(
    open=_set_on("last steps"), columns={"truncated": "terminals", "mask": "masks", "terminated": None}
)
# A flag that is never set marks nothing, so episodes are told apart by next states or by `time_limit`.
UNSET_TERMINALS = Layout("D4RL with no ends", _set_on("nothing"), {"terminated": None}, markers=("terminals",))
