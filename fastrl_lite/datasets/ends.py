"""Deciding whether an episode's end is terminal or a truncation, or refusing a file that needs `time_limit`."""

import math
import numbers
from typing import Literal

import numpy as np

from fastrl_lite._arguments import check_int
from fastrl_lite.datasets.marks import EpisodeFields, StateJumps
from fastrl_lite.datasets.matching import EPISODE_ADVICE

TimeLimit = int | float | Literal["all"] | None  # the only float is infinity

_OTHER_LIMITS = "math.inf if there is none, or 'all' if every end is a truncation"


def check_time_limit(limit: object) -> TimeLimit:
    if limit is None:
        return None
    if isinstance(limit, str) and limit == "all":
        return "all"
    if isinstance(limit, numbers.Real) and limit == math.inf:
        return math.inf
    if not isinstance(limit, numbers.Integral):
        raise (ValueError if isinstance(limit, str) else TypeError)(
            f"time_limit must be a whole number of steps, {_OTHER_LIMITS}, not {limit!r}"
        )
    return check_int("time_limit", limit)


def ignore_goal_flags(runs: np.ndarray, marks: EpisodeFields, jumps: StateJumps) -> np.ndarray:
    """Turn terminal flags that reset no env into a discount of 0, as for D4RL's antmaze, which sets them at the goal.

    Such flags stay set for several rows, between timeouts that come at one fixed interval through the file.
    """
    has_both_flags = marks.has_only_flags and marks.terminated and marks.truncated
    if not has_both_flags or marks.says_terminal or runs["env"].any():
        return runs
    runs = runs.copy()
    for part in np.split(runs, np.flatnonzero(np.diff(runs["table"])) + 1):
        is_goal = part["terminated"] & ~part["truncated"]
        if _goes_on_at_goals(part, is_goal) and not jumps.at(part["start"][1:][is_goal[:-1]]).any():
            part["masked"] = is_goal
            part["terminated"] &= part["truncated"]
    return runs


def _goes_on_at_goals(runs: np.ndarray, is_goal: np.ndarray) -> bool:
    stops = runs["start"] + runs["length"] - runs["start"][0]
    intervals = np.diff(stops[runs["truncated"]], prepend=0)
    if len(intervals) < 2 or (intervals != intervals[0]).any() or stops[-1] - intervals.sum() >= intervals[0]:
        return False
    stays_set = is_goal[:-1] & runs["terminated"][1:] & (runs["length"][1:] == 1)
    is_end = runs["terminated"] | runs["truncated"]
    lengths = np.diff(stops[is_end], prepend=0)  # of the episodes, if each flag ends one
    fits_a_time_limit = (lengths[runs["truncated"][is_end]] == lengths.max()).all()
    return bool(stays_set.any() and not fits_a_time_limit)


def settle_ends(
    runs: np.ndarray, is_last: np.ndarray, last_steps: np.ndarray, marks: EpisodeFields, limit: TimeLimit
) -> None:
    """Set the flags of each episode's last run. `last_steps` has the number of each run's last step."""
    ends, lengths = runs[is_last], last_steps[is_last]
    terminated, truncated = ends["terminated"] | ends["masked"], ends["truncated"]
    # Where every timeout is terminal too, that flag may well be set at any end.
    are_alike = truncated.sum() > 1 and ends["terminated"][truncated].all() and not ends["masked"].any()
    is_doubtful = are_alike and not (marks.says_terminal or marks.may_be_merged or runs["masked"].any())
    if is_doubtful and limit is None and marks.has_reward:
        raise ValueError(
            f"wherever {marks.truncated!r} is set, so is {marks.terminated!r}, which may be set at a time limit too. "
            f"Give time_limit={lengths[truncated].max()} if so, or math.inf if those ends are terminal"
        )
    if is_doubtful and limit is not None:
        terminated &= ~(truncated & _reaches(lengths, limit))
    elif marks.records_ends or (truncated.any() and marks.flags_terminals):
        pass
    elif limit is not None:
        if marks.has_reward and isinstance(limit, int) and lengths.max() > limit:
            raise ValueError(f"time_limit={limit} cannot be right: an episode has {lengths.max():,} steps")
        is_over = terminated if marks.flags_terminals else ~truncated & ~_is_cut_off(ends, marks)
        truncated = truncated | _reaches(lengths, limit)
        terminated = is_over & ~truncated
    elif marks.has_reward and marks.flags_terminals:
        _check_one_flag(ends, lengths, marks)
    elif marks.has_reward and not marks.truncated:
        _check_no_flag(runs, is_last, lengths)
    runs["terminated"][is_last], runs["truncated"][is_last] = terminated, truncated & ~(terminated & ends["masked"])


def _reaches(lengths: np.ndarray, limit: int | float | str) -> np.ndarray:
    return lengths >= (0 if isinstance(limit, str) else limit)


def _is_cut_off(ends: np.ndarray, marks: EpisodeFields) -> np.ndarray:
    """Whether an episode is its env's last, in the source or in a file that is one stretch of a log."""
    is_log = marks.has_only_flags and not marks.layout.is_one_episode
    streams = ends["env"] + is_log * ends["table"].astype(np.int64) * (ends["env"].max() + 1)
    latest_first = np.argsort(-ends["start"])
    is_cut_off = np.zeros(len(ends), bool)
    is_cut_off[latest_first[np.unique(streams[latest_first], return_index=True)[1]]] = True
    return is_cut_off


def _check_one_flag(ends: np.ndarray, lengths: np.ndarray, marks: EpisodeFields) -> None:
    """Refuse a lone end flag that is never set, or that may also be set at a time limit."""
    flag, longest = marks.terminated or marks.done, lengths.max()
    if marks.has_only_flags and not marks.states and not (ends["terminated"] | (ends["final"] >= 0)).any():
        raise ValueError(
            f"{flag!r} is never set, so nothing shows where episodes end. Give time_limit= their length, or math.inf "
            f"if a file is one episode; or {EPISODE_ADVICE}"
        )
    count = int((ends["terminated"] & (lengths == longest)).sum())
    if count > 1 and not marks.says_terminal:
        raise ValueError(
            f"{count:,} episodes end at step {longest}, the greatest length, and {flag!r} does not say whether that is "
            f"terminal. Give time_limit={longest} if it is the env's time limit, {_OTHER_LIMITS}"
        )


def _check_no_flag(runs: np.ndarray, is_last: np.ndarray, lengths: np.ndarray) -> None:
    """With no flags, only episodes of one length with rewards along the way are known to end at a time limit."""
    pays_early = (runs["pays_early"] | (runs["pays_last"] & ~is_last)).any()
    if lengths.min() < lengths.max():
        sign = f"episodes have from {lengths.min()} to {lengths.max()} steps"
    elif runs["pays_last"].any() and not pays_early:
        sign = "episodes are paid only on their last row"
    else:
        return
    raise ValueError(
        f"{sign}, and no column says which ends are terminal. Give time_limit= the env's step limit, {_OTHER_LIMITS}"
    )
