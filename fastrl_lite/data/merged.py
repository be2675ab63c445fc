"""What rows record about having been merged: the steps that each spans, and the gamma of their rewards.

A row spans `next_step_n - step_n` steps. Rows without `next_step_n` count as single steps, unless they carry a gamma or
are discounted, in which case their span is unknown.
"""

from collections.abc import Iterable

import numpy as np

NEXT_STEP_N = "next_step_n"


class UnknownSpan(ValueError):
    """Rows without `next_step_n` may each stand for several steps."""


def check_single_steps(gamma: float | None, discount: np.ndarray | float, needed_by: str) -> None:
    """For rows without `next_step_n`: raise unless they count as single steps."""
    if gamma is not None:
        reason = f"they were merged with gamma {gamma}"
    elif np.any((discount > 0) & (discount < 1)):
        reason = "one has a discount between 0 and 1, as merged rows do"
    else:
        return
    raise UnknownSpan(
        f"{needed_by} needs the field 'next_step_n', which these rows lack, and {reason}. If you know how many steps "
        "each spans, add it: for single steps, rows.replace(next_step_n=rows.step_n + 1)"
    )


def joint_gamma(gammas: Iterable[float | None], holder: str) -> float | None:
    """The one gamma of rows that are to lie together in `holder`. Single steps have none, and go with any."""
    found = list(dict.fromkeys(gamma for gamma in gammas if gamma is not None))
    if len(found) > 1:
        raise ValueError(
            f"{holder} cannot mix rows that were merged with gamma {found[0]} and with gamma {found[1]}, since no one "
            "gamma gives right targets for both. Merge with one gamma, or keep the rows apart"
        )
    return found[0] if found else None


def stored_gamma(value: object) -> float | None:
    """A gamma as a header or a manifest gives it. Anything else is a ValueError."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"its gamma is {str(value)[:40]}")
    return float(value)
