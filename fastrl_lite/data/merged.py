"""What rows record about having been merged: the steps that each spans, and the gamma of their rewards.

A row spans `next_step_n - step_n` steps. Rows without `next_step_n` count as single steps, unless they carry a gamma or
are discounted, in which case their span is unknown.

A plain mapping has no place for the gamma. So the `next_step_n` tensor of merged rows is marked with it, which serves
`dict(rows)` and a DataLoader, and a DataFrame has it in its `attrs`. Where both are lost, the discounts still hold it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

NEXT_STEP_N = "next_step_n"
GAMMA_MARK = "fastrl_lite_gamma"  # the attribute of a tensor, and the key in a DataFrame's `attrs`
_ROUNDING = 2e-7  # of a gamma that is taken from a float32 discount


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


def mark_gamma(next_step_n: Any, gamma: float | None) -> Any:
    if gamma is not None and isinstance(next_step_n, torch.Tensor):
        setattr(next_step_n, GAMMA_MARK, gamma)
    return next_step_n


def recover_gamma(fields: Mapping[str, Any]) -> float | None:
    """The gamma of one row or of columns that have `next_step_n`. None if only terminal rows span several steps.

    A row of k steps that is not terminal has the discount `gamma ** (k - 1)`. This gives the shortest decimal that
    fits all such rows, and raises if none does.
    """
    marked: float | None = getattr(fields[NEXT_STEP_N], GAMMA_MARK, None)
    if marked is not None or torch.compiler.is_compiling() or (implied := _implied_gammas(fields)) is None:
        return marked
    gammas, powers = implied
    for digits in range(1, 9):
        gamma = round(float(gammas[powers.argmax()]), digits)
        if gamma <= 1 and np.abs(gammas - gamma).max() < _ROUNDING:
            return gamma
    raise ValueError(
        f"these rows span several steps, and their discounts fit no one gamma, but {gammas.min():.6g} to "
        f"{gammas.max():.6g}. Keep rows of different gammas apart, or say which it is: StepBatch(columns, gamma=...)"
    )


def discounts_fit(fields: Any, gamma: float) -> bool:
    """Whether no discount of these columns, which have `next_step_n`, shows another gamma."""
    implied = _implied_gammas(fields)
    return implied is None or np.abs(implied[0] - gamma).max() < _ROUNDING


def _implied_gammas(fields: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray] | None:
    """For the rows whose discount shows their gamma, if any: that gamma, and its power in the discount."""
    if "step_n" not in fields or "discount" not in fields:
        return None
    try:
        powers = _as_numbers(fields[NEXT_STEP_N]) - _as_numbers(fields["step_n"]) - 1
        if not powers.any():
            return None
        discounts = _as_numbers(fields["discount"])
        is_telling = (powers > 0) & (discounts > 1e-30)  # smaller ones have lost digits as float32
        powers, discounts = powers[is_telling], discounts[is_telling]
    except (TypeError, ValueError, IndexError, RuntimeError):  # not one number a row, which packing explains
        return None
    return (discounts ** (1 / powers), powers) if len(powers) else None


def _as_numbers(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.double().numpy(force=True) if values.dtype == torch.bfloat16 else values.numpy(force=True)
    return np.array(values, np.float64, ndmin=1)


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
