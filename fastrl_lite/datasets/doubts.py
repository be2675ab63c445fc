"""Signs that a source means other ends than it says. They change no row, and only go into the warning."""

import numpy as np

from fastrl_lite.datasets.marks import Marks
from fastrl_lite.datasets.matching import EPISODE_ADVICE

_ROUND_STEPS = 50  # time limits are multiples of this, and few episodes end at one by chance


def doubt_ends(marks: Marks, marked: np.ndarray, runs: np.ndarray) -> list[str]:
    """`marked` has the flags as the source has them, and `runs` the episodes that were derived."""
    doubts = []
    terminated, truncated = marked["terminated"], marked["truncated"]
    has_only_flags = not (marks.episode or marks.step or marks.states or marks.flags_every_end)
    if has_only_flags and not (terminated | truncated).any():
        doubts.append(f"no row ends an episode, so a file is read as one. If there are more, {EPISODE_ADVICE}")
    if marks.unused_ends and not marks.terminated:
        name = marks.unused_ends[0]
        doubts.append(f"every end is taken for a truncation. If {name!r} is 'terminated', say so in names=")
    elif marks.unused_ends and not marks.truncated:
        name = marks.unused_ends[0]
        doubts.append(f"{name!r} is not taken for an end. If it is 'truncated', say so in names=")
    if truncated.sum() > 1 and terminated[truncated].all():
        doubts.append(
            f"wherever {marks.truncated!r} is set, so is {marks.terminated!r}, which makes the end terminal. "
            "If these are timeouts, clear the latter there"
        )
    if not marks.truncated and not truncated.any():
        doubts += _doubt_longest_episodes(marks, runs)
    return doubts


def _doubt_longest_episodes(marks: Marks, runs: np.ndarray) -> list[str]:
    """A library with one flag, such as imitation or an old RLlib, also sets it at the env's time limit."""
    last_steps = runs["step_n"] + runs["length"] - 1
    longest = int(last_steps.max(initial=0))
    count = int((runs["terminated"] & (last_steps == longest)).sum())
    if count < 2 or longest % _ROUND_STEPS:
        return []
    return [
        f"the {count:,} longest episodes all end at step {longest:,}, as at a time limit, but {marks.terminated!r} "
        f"makes them terminal. To take every end for a truncation, give names={{'truncated': {marks.terminated!r}}}"
    ]
