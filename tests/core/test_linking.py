"""The linker against a naive loop, and under hostile arguments."""

import contextlib
import itertools

import numpy as np
import pytest

from fastrl_lite import StepBatch
from fastrl_lite._core.linking import Kind, RingLinks, Steps, Stretches, link_batch, place_in_runs
from fastrl_lite.episodes.links import NO_ROW, link

EXTREMES = [-(2**63), -1, 0, 1, 2, 2**31, 2**63 - 1]


def random_columns(rng, count):
    step_n = rng.integers(0, 12, count)
    return {
        "env_id": rng.choice([0, 1, -1024], count),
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


@pytest.mark.parametrize("capacity", [1, 7, 500])
def test_a_ring_links_its_rows_as_a_batch_does(capacity):
    rng, ring = np.random.default_rng(capacity), RingLinks(capacity)
    stretches, episode_id = Stretches(ring), rng.integers(3, size=4000) + np.arange(4000) // rng.choice([5, 900], 4000)
    step_n = np.empty(4000, np.int64)
    for episode in np.unique(episode_id):
        is_own = episode_id == episode
        step_n[is_own] = rng.choice([1] * 30 + [2, -1], is_own.sum()).cumsum()
    rows = StepBatch({"episode_id": episode_id, "step_n": step_n}).to_rows()
    while ring.end < 3000:
        end = ring.end + int(rng.integers(1, min(capacity, 80) + 1))
        ring.evict(max(ring.first, end - capacity))
        ring.extend(Steps(end - ring.end, episode_id=episode_id[ring.end : end], step_n=step_n[ring.end : end]))
        keys, following = np.arange(ring.first, end), link(rows[ring.first : end], sort=False).following
        expected = np.where(following == NO_ROW, NO_ROW, following + ring.first)
        assert (ring.walk(keys, 0, 2, 1 << Kind.FOLLOWS)[:, 1] == expected).all()
        assert (ring.list_stops() == keys[following == NO_ROW]).all()
        for key in rng.choice(keys, 3)[:, None]:
            run = ring.walk(key, capacity, capacity, 1 << Kind.FOLLOWS)[0]
            steps = np.flatnonzero(run != NO_ROW) - capacity
            assert [found.item() for found in stretches.reach(key)] == [steps[0], steps[-1]]
            moved = stretches.move(key.repeat(len(steps) + 2), np.array([-(2**63), *steps, 2**63 - 1]))
            assert (moved == run[capacity + np.array([steps[0], *steps, steps[-1]])]).all()


def test_hostile_arguments_for_a_ring_are_refused_or_harmless():
    rng, walked = np.random.default_rng(0), []

    def number():
        return int(rng.choice([-(2**63), -1, 0, 1, 1, 2, 2, 3, 255, 2**63 - 1]))

    def key(ring):
        return number() if rng.random() < 0.1 else int(rng.integers(ring.first - 1, ring.end + 2))

    def keys(ring):
        return np.array([key(ring), key(ring)]) if rng.random() < 0.8 else hostile_array(rng, 2, np.int64)

    def walk(ring, stretches):
        found = ring.walk(keys(ring), number(), number(), number())
        assert ((found == NO_ROW) | ((found >= ring.first) & (found < ring.end))).all()
        walked.append(found)

    calls = [
        walk,
        walk,
        lambda ring, _: ring.evict(ring.first + 1 if rng.random() < 0.9 else key(ring)),
        lambda ring, _: ring.extend(hostile_steps(rng, int(rng.integers(9))) if rng.random() < 0.9 else None),
        lambda ring, _: (ring.list_stops(), ring.starts_episode(keys(ring))),
        lambda ring, _: ring.find_whole_runs(
            hostile_array(rng, 20, np.int32), key(ring), key(ring), number(), number()
        ),
        lambda ring, stretches: stretches.reach(keys(ring)),
        lambda ring, stretches: stretches.move(keys(ring), hostile_array(rng, 2, np.int64)),
        lambda ring, _: Stretches(RingLinks(number()) if rng.random() < 0.9 else None),
    ]
    ring = RingLinks(20)
    stretches = Stretches(ring)
    for call in rng.choice(calls, 10_000):
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            call(ring, stretches)
    assert len(walked) > 100 and ring.first > 100
