"""The linker against a naive loop, and under hostile arguments."""

import contextlib
import itertools

import numpy as np
import pytest

from fastrl_lite import StepBatch
from fastrl_lite._core.linking import Kind, Steps, link_batch, place_in_runs
from fastrl_lite.episodes.links import NO_ROW, link

EXTREMES = [-(2**63), -1, 0, 1, 2, 2**31, 2**63 - 1]


def random_columns(rng, count):
    step_n = rng.integers(0, 12, count)
    return {
        "env_id": rng.integers(0, 3, count),
        "episode_id": rng.integers(0, 1 + count // 20, count) << 40,
        "step_n": step_n,
        "next_step_n": step_n + rng.choice([1, 1, 1, 3], count),
        "terminated": rng.random(count) < 0.1,
    }


def naive_kind(columns, earlier, later):
    step_n, next_step_n = columns["step_n"][earlier], columns["next_step_n"][earlier]
    later_step_n = columns["step_n"][later]
    if later_step_n <= step_n:
        return Kind.REPEAT
    if later_step_n == next_step_n:
        return Kind.PAST_END if columns["terminated"][earlier] else Kind.FOLLOWS
    if later_step_n > next_step_n:
        return Kind.GAP
    return Kind.SLIDES if later_step_n == step_n + 1 else Kind.OVERLAP


@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize("count", [1, 30, 3000])
def test_links_of_a_batch_equal_a_naive_loop(count, sort):
    columns = random_columns(np.random.default_rng(count), count)
    episodes = {}
    for row in range(count):
        episodes.setdefault((columns["env_id"][row], columns["episode_id"][row]), []).append(row)
    next_row, kinds, numbers = np.full(count, NO_ROW), np.zeros(count), np.zeros(count)
    for number, rows in enumerate(episodes.values()):
        numbers[rows] = number
        for earlier, later in itertools.pairwise(sorted(rows, key=columns["step_n"].item) if sort else rows):
            next_row[earlier], kinds[earlier] = later, naive_kind(columns, earlier, later)

    for rows in StepBatch(columns).to_rows(), StepBatch(columns).to_arrays():
        links = link(rows, sort=sort)
        assert (links.next_row == next_row).all() and (links.kinds == kinds).all()
        assert (links.following == np.where(kinds == Kind.FOLLOWS, next_row, NO_ROW)).all()
        assert (links.episode == numbers).all() and links.episode_count == len(episodes)
        assert {kind for kind in Kind if links.has(kind)} == set(kinds) - {Kind.NO_LINK}
        merged = np.flatnonzero(columns["next_step_n"] - columns["step_n"] > 1)
        assert links.merged_row == (merged[0] if len(merged) else NO_ROW)
        place = np.argsort(links.order)
        assert (place[next_row] > place)[next_row != NO_ROW].all()


def test_missing_fields_mean_single_steps_in_order():
    assert link(StepBatch({"step_n": [1, 2, 4, 5]}).to_rows()).following.tolist() == [1, NO_ROW, 3, NO_ROW]
    rows = StepBatch({"env_id": [0, 1, 0, 1, 0], "truncated": [0, 0, 1, 0, 0]}).to_rows()
    assert link(rows).following.tolist() == [2, 3, NO_ROW, NO_ROW, NO_ROW]


def hostile_array(rng, count, dtype):
    array = rng.choice(EXTREMES, count).astype(dtype)
    wrong = [None, "text", array[1:], array.astype(np.float16 if dtype is bool else ">i8"), array[None], array[::-1]]
    return array if rng.random() < 0.85 else wrong[rng.integers(len(wrong))]


def hostile_steps(rng, count):
    return Steps(count, *(hostile_array(rng, count, dtype) for dtype in 4 * [np.int64] + [bool, bool, np.int64]))


def test_hostile_arguments_for_a_batch_are_refused_or_harmless():
    rng, linked = np.random.default_rng(0), 0
    for count in rng.integers(0, 40, 1000).tolist():
        with contextlib.suppress(ValueError, TypeError):
            following, *_ = link_batch(hostile_steps(rng, count))
            assert ((following == NO_ROW) | (following > np.arange(count))).all() and (following < count).all()
            linked += 1
        with contextlib.suppress(ValueError, TypeError):
            place_in_runs(
                hostile_array(rng, count, np.int32), hostile_array(rng, count, np.int32), rng.choice(EXTREMES)
            )
    assert linked > 100
    for call in (
        lambda: link_batch(None),
        lambda: Steps(-1),
        lambda: Steps(2**40),
        lambda: place_in_runs(None, None, 1),
    ):
        with pytest.raises((ValueError, TypeError)):
            call()
