"""The one derivation of episodes: which rows are given, in which order, and how each episode ends.

It works on runs, which `marks.py` explains, and never sees a state or a reward.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastrl_lite.datasets.ends import TimeLimit, ignore_goal_flags, settle_ends
from fastrl_lite.datasets.episode_tables import EPISODE
from fastrl_lite.datasets.marks import EpisodeFields, StateJumps
from fastrl_lite.tables.base import DatasetError

RUN = np.dtype(
    [
        ("start", np.int64),  # in the source
        ("length", np.int64),
        ("position", np.int64),  # of its first row among those that are given
        ("episode", np.int64),  # counted from 0
        ("step_n", np.int64),  # of its first row
        ("successor", np.int64),  # the source's row whose state is the next state of its last row
        ("terminated", np.bool_),
        ("truncated", np.bool_),
        ("span", np.int64),  # of each of its rows
        ("masked", np.bool_),  # whether its last row has discount 0, even if it is not terminal
    ]
)


class Rules(NamedTuple):
    derives_next_state: bool
    keeps_step_n: bool  # or else each episode counts from 1
    keeps_unfinished: bool  # or else an episode that just stops is truncated there
    time_limit: TimeLimit


def derive_episodes(
    marked: np.ndarray, marks: EpisodeFields, rules: Rules, jumps: StateJumps, describe_row: Callable[[int], str]
) -> np.ndarray:
    """The runs to give, episode by episode."""
    runs = _in_episode_order(ignore_goal_flags(marked, marks, jumps), marks)
    if marks.episode and (marks.episode == EPISODE or _numbers_each_file_anew(runs, marks)):
        runs = _in_episode_order(_apart_by_file(marked), marks)
    runs = _attach_final_rows(runs, marks, describe_row)
    opens = _find_episode_starts(runs, marks, jumps)
    _refuse_repeated_steps(runs, opens, marks, describe_row)
    files_are_episodes = marks.layout.is_one_episode and runs["table"].any()
    if marks.has_only_flags and not (marks.records_ends or files_are_episodes) and isinstance(rules.time_limit, int):
        runs, opens = _split_at(rules.time_limit, runs, opens)
    runs, episodes = _by_first_row(runs, opens)
    is_last = _is_last(episodes)
    if not marks.may_be_merged:  # an episode's last few merged rows all reach its end
        runs["terminated"] &= is_last
        runs["truncated"] &= is_last
    steps = _count_steps(runs, episodes, marks, rules)
    settle_ends(runs, is_last, steps + runs["length"] - 1, marks, rules.time_limit)

    derived = np.zeros(len(runs), RUN)
    for name in ("start", "length", "terminated", "truncated", "span", "masked"):
        derived[name] = runs[name]
    derived["episode"], derived["step_n"] = episodes, steps
    if rules.derives_next_state:
        derived = _link_successors(derived, runs["final"])
    if not rules.keeps_unfinished:
        derived["truncated"] |= _is_last(derived["episode"]) & ~derived["terminated"]
    derived["episode"] = _is_first(derived["episode"]).cumsum() - 1  # some may have lost their only row
    derived["position"] = derived["length"].cumsum() - derived["length"]
    return derived


def _in_episode_order(runs: np.ndarray, marks: EpisodeFields) -> np.ndarray:
    """Sort the runs by episode, and by step if there are ids. Without ids, each env keeps the file's order."""
    keys = [runs["step"], runs["is_final"], runs["group"]] if marks.episode and marks.step else [runs["group"]]
    return runs[np.lexsort(keys)]


def _attach_final_rows(runs: np.ndarray, marks: EpisodeFields, describe_row: Callable[[int], str]) -> np.ndarray:
    """The runs of steps, each with the final observation that follows it, and that row's flags if it has none."""
    if not runs["is_final"].any():
        return runs
    earlier, later = runs[:-1], runs[1:]
    is_same = (earlier["group"] == later["group"]) & (earlier["table"] == later["table"])
    is_misplaced = (
        is_same
        & bool(marks.episode)
        & (earlier["is_final"] | (later["is_final"] & (later["start"] < earlier["start"])))
    )
    if is_misplaced.any():
        at = is_misplaced.argmax()
        row = (earlier if earlier["is_final"][at] else later)["start"][at]
        raise DatasetError(f"{describe_row(row)} has only a state, as a final observation has, but its episode goes on")
    is_followed = is_same & later["is_final"]
    if not (marks.episode or marks.final or marks.is_step):
        _refuse_missing_actions(runs, is_same, marks, describe_row)
    earlier["final"][is_followed] = later["start"][is_followed]
    takes_flags = is_followed & ~(earlier["terminated"] | earlier["truncated"])
    for flag in ("terminated", "truncated"):
        earlier[flag][takes_flags] = later[flag][takes_flags]
    runs = runs[~runs["is_final"]]
    if not len(runs):
        raise DatasetError(f"{describe_row(0)} has only a state, and so has every row")
    return runs


def _refuse_missing_actions(
    runs: np.ndarray, is_same: np.ndarray, marks: EpisodeFields, describe_row: Callable[[int], str]
) -> None:
    """Without ids, the other marks have to agree that an episode ends at a row with only a state."""
    is_flagged = (runs["terminated"] | runs["truncated"]) & ~runs["is_final"]
    has_final = np.append(is_same & runs["is_final"][1:], False)
    before, row, after = runs[:-2], runs[1:-1], runs[2:]
    is_doubtful = row["is_final"] & is_same[:-1] & is_same[1:] & ~is_flagged[:-2]
    is_doubtful &= ~(row["terminated"] | row["truncated"] | after["opens"])
    if marks.step:
        is_doubtful &= after["step"] >= before["step"] + before["length"]
    elif not marks.flags_every_end:
        # It may follow a timeout that has no flag, in a log whose other episodes end with such a row too.
        is_usual = has_final[is_flagged].all() and (is_flagged.any() or marks.has_reward)
        is_doubtful &= bool(marks.terminated or marks.truncated) and not is_usual
    if is_doubtful.any():
        raise DatasetError(
            f"{describe_row(row['start'][is_doubtful.argmax()])} has only a state, as a final observation has, but no "
            "episode ends before it. Fill in its action, or give names= the 'episode_id' that shows the end"
        )


def _split_at(limit: int, runs: np.ndarray, opens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Begin a new episode wherever one has reached `limit` steps."""
    before = runs["length"].cumsum() - runs["length"]
    before -= before[opens][opens.cumsum() - 1]  # the steps of its episode
    counts = (before + runs["length"] - 1) // limit - before // limit + 1
    parts, before = runs.repeat(counts), before.repeat(counts)
    boundaries = (before // limit + np.arange(len(parts)) - (counts.cumsum() - counts).repeat(counts)) * limit
    first, stop = np.maximum(boundaries, before), np.minimum(boundaries + limit, before + parts["length"])
    is_cut = stop < before + parts["length"]
    parts["start"] += first - before
    parts["length"] = stop - first
    for name, value in (("terminated", False), ("truncated", False), ("final", -1)):
        parts[name][is_cut] = value
    return parts, first % limit == 0


def _numbers_each_file_anew(runs: np.ndarray, marks: EpisodeFields) -> bool:
    """Whether an id that is in two files means two episodes. True if unsure, so that no transition is invented."""
    earlier, later = runs[:-1], runs[1:]
    crosses = (earlier["group"] == later["group"]) & (earlier["table"] != later["table"])
    if marks.step:
        begins_twice = _is_first(runs["group"])[:-1] & (earlier["step"] == later["step"])
        return bool((crosses & begins_twice).any())
    had_ended = earlier["terminated"] | earlier["truncated"]
    if not marks.flags_every_end:
        is_adjacent = earlier["start"] + earlier["length"] == later["start"]
        had_ended |= ~is_adjacent | (earlier["group"] == 0)  # files of one episode each may all have the first id
    return bool((crosses & had_ended).any())


def _apart_by_file(runs: np.ndarray) -> np.ndarray:
    runs = runs.copy()
    runs["group"] += runs["table"] * (runs["group"].max() + 1)
    return runs


def _find_episode_starts(runs: np.ndarray, marks: EpisodeFields, jumps: StateJumps) -> np.ndarray:
    """Whether each run begins an episode."""
    earlier, later = runs[:-1], runs[1:]
    if marks.layout.has_whole_episodes:
        return _is_first(runs["group"])
    opens = earlier["terminated"] | earlier["truncated"]
    next_step = earlier["step"] + earlier["length"]
    if marks.episode:
        opens &= ~_stays_set(runs, marks, jumps)
    elif marks.step:
        is_repeat = (later["step"] == next_step - 1) & (later["step"] > runs["step"].min())
        opens |= (later["step"] < next_step) & ~is_repeat
    if not marks.episode and not marks.start:
        is_carried_on = bool(marks.step) & (later["step"] == next_step)
        opens |= (earlier["table"] != later["table"]) & ~is_carried_on
    return _is_first(runs["group"]) | runs["opens"] | np.append(True, opens | (earlier["final"] >= 0))


def _stays_set(runs: np.ndarray, marks: EpisodeFields, jumps: StateJumps) -> np.ndarray:
    """Whether each run's flag merely stays set, up to the last row of an id that is one episode."""
    earlier, later = runs[:-1], runs[1:]
    is_flagged = runs["terminated"] | runs["truncated"]
    goes_on = is_flagged[:-1] & (earlier["group"] == later["group"])
    is_repeated = (later["terminated"] & earlier["terminated"]) | (later["truncated"] & earlier["truncated"])
    stays = goes_on & is_repeated & (later["length"] == 1)
    if not marks.may_be_merged:  # an episode's last few merged rows all have its flag and its last next state
        if stays.all() and runs["length"][0] == 1:
            return ~stays  # a log of one-step episodes, such as a bandit's
        is_adjacent = stays & (earlier["start"] + earlier["length"] == later["start"])
        stays[is_adjacent] = ~jumps.at(later["start"][is_adjacent])
    return stays & ~np.isin(later["group"], later["group"][goes_on & ~stays])


def _refuse_repeated_steps(
    runs: np.ndarray, opens: np.ndarray, marks: EpisodeFields, describe_row: Callable[[int], str]
) -> None:
    if marks.step is None:
        return
    earlier, later = runs[:-1], runs[1:]
    is_same_episode = earlier["group"] == later["group"] if marks.episode else ~opens[1:]
    repeats = np.flatnonzero(is_same_episode & (later["step"] < earlier["step"] + earlier["length"]))
    if len(repeats):
        before, run = earlier[repeats[0]], later[repeats[0]]
        first, second = sorted([before["start"] + run["step"] - before["step"], run["start"]])
        advice = "" if marks.episode else ". If episodes are interleaved, give names= their 'episode_id' or 'env_id'"
        raise DatasetError(
            f"{describe_row(second)}: column {marks.step!r} repeats step {run['step']} of its episode, "
            f"which is also at {describe_row(first)}{advice}"
        )


def _by_first_row(runs: np.ndarray, opens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The runs and their episode numbers, with episodes sorted by first row so that few rows wait in memory."""
    first_rows = np.minimum.reduceat(runs["start"], np.flatnonzero(opens))[opens.cumsum() - 1]
    order = np.argsort(first_rows, kind="stable")
    return runs[order], _is_first(first_rows[order]).cumsum() - 1


def _count_steps(runs: np.ndarray, episodes: np.ndarray, marks: EpisodeFields, rules: Rules) -> np.ndarray:
    """The `step_n` of each run's first row. A gap in the source's steps stays a gap."""
    steps = runs["step"] if marks.step else runs["length"].cumsum() - runs["length"]
    if rules.keeps_step_n:
        return steps + max(0, 1 - steps.min())
    return steps - steps[_is_first(episodes)][episodes] + 1


def _link_successors(runs: np.ndarray, finals: np.ndarray) -> np.ndarray:
    """Find each run's last next state. A last row that has none is left out, unless it is terminal."""
    is_followed = ~_is_last(runs["episode"])
    is_followed[:-1] &= runs["step_n"][1:] == (runs["step_n"] + runs["length"])[:-1]
    last_rows = runs["start"] + runs["length"] - 1
    runs["successor"] = np.where(is_followed, np.roll(runs["start"], -1), np.where(finals < 0, last_rows, finals))
    loses_last_row = ~is_followed & (finals < 0) & ~runs["terminated"]
    runs["length"] -= loses_last_row
    runs["truncated"] &= ~loses_last_row
    runs["masked"] &= ~loses_last_row
    return runs[runs["length"] > 0]


def _is_first(labels: np.ndarray) -> np.ndarray:
    is_first = np.ones(len(labels), bool)
    is_first[1:] = labels[1:] != labels[:-1]
    return is_first


def _is_last(labels: np.ndarray) -> np.ndarray:
    return np.roll(_is_first(labels), -1)
