"""The gamma of merged rows, which releases before 0.2 kept only in a buffer's notes."""

from collections.abc import Mapping


def noted_gamma(notes: Mapping[str, object]) -> float | None:
    """The gamma of the merged rows that a buffer was last given, if its notes say. Other notes are ignored."""
    gammas = [notes.get("gamma")]
    runs = notes.get("runs")  # of `fastrl-lite collect`, which are all that 0.1.0 noted
    if isinstance(runs, list):
        gammas += [run.get("gamma") for run in reversed(runs) if isinstance(run, dict) and _has_merged(run)]
    numbers = (gamma for gamma in gammas if isinstance(gamma, int | float) and not isinstance(gamma, bool))
    return next((float(gamma) for gamma in numbers if 0 <= gamma <= 1), None)


def _has_merged(run: dict[str, object]) -> bool:
    return run.get("nsteps", 1) != 1 or run.get("nskips", 1) != 1
