"""Keeping rows that were merged with different gammas out of one buffer, or at least saying so.

A merged row is right only for the gamma that it was merged with, and does not hold that gamma. So a buffer's notes keep
the last one that was used to fill it.
"""

import warnings
from collections.abc import Iterable

from fastrl_lite.places import NotedBuffer, NotedPlace


def noted_gamma(place: object) -> float | None:
    """The gamma of the merged rows that it was last given, if it says. Notes of any other form are ignored."""
    if not isinstance(place, NotedPlace):
        return None
    notes = place.read_notes()
    gammas = [notes.get("gamma")]
    runs = notes.get("runs")  # of `collect`, which are all that an earlier release noted
    if isinstance(runs, list):
        gammas += [run.get("gamma") for run in reversed(runs) if isinstance(run, dict) and _has_merged(run)]
    return next((gamma for gamma in gammas if isinstance(gamma, int | float)), None)


def warn_of_two_gammas(target: object, gammas: Iterable[float]) -> bool:
    """Warn if rows with these gammas would not agree, with each other or with those in `target`. Says if it did."""
    coming = list(dict.fromkeys(gammas))
    if not coming or not isinstance(target, NotedBuffer):
        return False
    noted = noted_gamma(target) if len(target) else None
    mixed = coming if noted is None else list(dict.fromkeys([noted, *coming]))
    if len(mixed) > 1:
        warnings.warn(
            f"{target.location or 'this buffer'} will mix rows that were merged with gamma "
            f"{' and with gamma '.join(map(str, mixed))}, and no one gamma gives right targets for all of them. "
            "Merge with one gamma, or use another buffer.",
            stacklevel=3,
        )
    return len(mixed) > 1


def note_gamma(target: object, gamma: float) -> None:
    if isinstance(target, NotedBuffer) and not target.read_only and target.read_notes().get("gamma") != gamma:
        target.write_notes({"gamma": gamma})


def _has_merged(run: dict[str, object]) -> bool:
    return run.get("nsteps", 1) != 1 or run.get("nskips", 1) != 1
