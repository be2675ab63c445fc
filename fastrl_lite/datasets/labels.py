"""Whether a column such as `agent` or `worker` tells envs apart, or only labels the rows of one episode."""

from collections.abc import Hashable, Iterable

import numpy as np

from fastrl_lite.datasets.marks import EpisodeFields, RunFinder, StateJumps

_OFTEN_LABELS = ("agent", "actor")  # an agent's position, or who chose the action


def find_labels(finder: RunFinder, marks: EpisodeFields, jumps: StateJumps) -> set[str]:
    """The columns of `marks.envs` that only label rows, and must not split episodes."""
    labels = set(finder.without_ids)
    if len(finder.envs) < 2:
        return set()
    runs = finder.join_runs()
    for at, name in enumerate(marks.envs):
        if name in labels or name not in marks.guessed_envs or name.lower().startswith("env"):
            continue
        others = [place for place, other in enumerate(marks.envs) if other != name and other not in labels]
        envs = _number(tuple(key[place] for place in others) for key in finder.envs)
        groups = _number((envs[int(str(env))], *ids) for env, *ids in finder.groups)[runs["group"]]
        values = _number(key[at] for key in finder.envs)[runs["env"]]
        is_likely = name.lower() in _OFTEN_LABELS
        is_label = _is_label(runs, groups, values, is_likely, marks, jumps)
        if is_label is None and is_likely:
            raise ValueError(
                f"column {name!r} changes in mid-episode. If it tells interleaved episodes apart, give "
                f"names={{'env_id': {name!r}}}. If not, drop= it, or rename it as in names={{'label': {name!r}}}"
            )
        if is_label:
            labels.add(name)
    return labels


def _is_label(
    runs: np.ndarray, groups: np.ndarray, values: np.ndarray, is_likely: bool, marks: EpisodeFields, jumps: StateJumps
) -> bool | None:
    """Judged at the rows where the column changes within an episode, as found without it. None if nothing shows."""
    steps = [runs["step"], runs["is_final"]] if marks.episode and marks.step else []
    order = np.lexsort([*steps, runs["table"], groups])
    runs, groups, values = runs[order], groups[order], values[order]
    earlier, later = runs[:-1], runs[1:]
    is_same = (groups[:-1] == groups[1:]) & (earlier["table"] == later["table"])
    is_flagged = runs["terminated"] | runs["truncated"]
    has_ended = is_same & ((is_flagged | runs["is_final"])[:-1] | (bool(marks.start) & later["opens"]))
    changes = is_same & (values[:-1] != values[1:]) & ~has_ended
    if not changes.any():
        return False
    gaps = later["step"] - earlier["step"] - earlier["length"]
    if marks.episode and marks.step:
        return not (is_same & ~later["is_final"] & (gaps < 0)).any()
    if marks.step:
        restarts = is_same & (later["step"] == runs["step"].min()) & (gaps < -1)
        if (gaps[changes & ~restarts & ~later["is_final"]] != 0).any() or not (changes & ~restarts).any():
            return False
        if restarts.any() or (is_likely and (gaps[has_ended] < 0).all()):  # or else all envs may share a counter
            return True
    is_adjacent = changes & (earlier["start"] + earlier["length"] == later["start"])
    if jumps.are_known and is_adjacent.any():
        return not jumps.at(later["start"][is_adjacent]).any()
    if marks.episode:
        if (has_ended & ~later["is_final"]).any():  # envs that share an id each end it
            return False
        is_ended = np.isin(np.unique(groups[1:][changes]), groups[is_flagged])
        if (marks.flags_every_end or is_ended.all()) and is_ended.sum() >= (1 if is_likely else 2):
            return True
    return None


def _number(keys: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
