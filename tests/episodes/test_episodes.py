import math
import random

import pytest
import torch
from toy_envs import collect, count, vector_stepper

from fastrl_lite import ReplayBuffer, StepBatch, VectorStepper
from fastrl_lite.episodes.statistics import EpisodeStatistics

ENVS = [count(3, "terminated"), count(4, "truncated"), count(5, "both")]
# Seven steps of each, as (env_id, length, return, end).
EXPECTED = [
    *[(0, 1, 1, "unfinished"), (0, 3, 6, "terminated"), (0, 3, 6, "terminated")],
    *[(1, 3, 6, "unfinished"), (1, 4, 10, "truncated")],
    *[(2, 2, 3, "unfinished"), (2, 5, 15, "terminated")],
]


def statistics(batches):
    return EpisodeStatistics(batches).statistics()


def episodes_of(rows, capacity=1000):
    buffer = ReplayBuffer(capacity)
    buffer.extend(rows)
    return buffer.episodes()


def lines(frame):
    return list(frame[["env_id", "length", "return", "end"]].itertuples(index=False, name=None))


@pytest.mark.parametrize("flagged", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.nstep(3).firstlast(0.5),
        lambda pipe: pipe.nstep(3).flatten_nstep(),
        lambda pipe: pipe.nstep(9).firstlast(0.0),
    ],
)
def test_windows_and_flags_change_no_episode(change, flagged):
    rows = collect(change(vector_stepper(ENVS, 7, terminate_on_truncation=flagged)))
    found = episodes_of(rows)
    assert sorted(lines(found)) == EXPECTED
    assert sorted(found.episode_id) == rows.episode_id.unique().tolist()
    assert found.dtypes.astype(str).tolist()[:4] == ["int64", "int64", "int64", "float64"]


@pytest.mark.parametrize("seed", range(5))
def test_statistics_hold_in_any_order_and_any_batches(seed):
    rows, rng = collect(vector_stepper(ENVS, 7).nstep(3).firstlast(0.5)), random.Random(seed)
    rows, size = rows[rng.sample(range(len(rows)), len(rows))], rng.randint(1, 9)
    found = statistics([rows[:0], StepBatch({}), *(rows[at : at + size] for at in range(0, len(rows), size))])
    counts = {"rows": 21, "episodes": 4, "terminated": 3, "truncated": 1, "unfinished": 3}
    assert found == counts | {"mean_return": 9.25, "min_return": 6, "max_return": 15, "mean_length": 3.75}
    last_rows = list(dict.fromkeys(reversed(rows.episode_id.tolist())))[::-1]
    assert episodes_of(rows).episode_id.tolist() == last_rows


def test_evicted_steps_still_count():
    found = episodes_of(collect(vector_stepper([count(4)], 6)), capacity=3)
    assert lines(found) == [(0, 4, 10, "truncated"), (0, 2, 3, "unfinished")]


def test_skipping_keeps_the_return_and_the_ending():
    assert lines(episodes_of(collect(vector_stepper([count(6)], 6).nskip(4, accumulate=False)))) == [
        (0, 6, 21, "truncated")
    ]
    merged = episodes_of(collect(vector_stepper([count(6)], 6).nskip(4, accumulate=True, gamma=0.0)))
    assert lines(merged) == [(0, 6, 21, "truncated")]


@pytest.mark.parametrize("nsteps", [1, 3])
@pytest.mark.parametrize("nskips", [1, 10])
def test_a_length_counts_steps_and_not_rows(nskips, nsteps):
    steps = VectorStepper(["Pendulum-v1"], seed=3, n=200)
    rows = collect(steps.nskip(nskips, accumulate=True).nstep(nsteps).firstlast())
    assert episodes_of(rows).length.tolist() == [200] and in_pieces(rows)["mean_length"] == 200
    if nskips == 1:  # as a place of an earlier release holds them
        assert episodes_of(without(rows, "next_step_n")).length.tolist() == [200]


def test_rows_made_by_hand_are_counted_and_summed():
    rows = StepBatch(
        {"episode_id": [7, 8, 7, 7], "reward": torch.tensor([1, 2, 3, 0.5]).bfloat16(), "terminated": [0, 0, 0, 1]}
    )
    assert lines(episodes_of(rows)) == [(0, 1, 2, "unfinished"), (0, 3, 4.5, "terminated")]
    found = statistics(rows[at : at + 1] for at in range(4))
    assert (found["mean_return"], found["mean_length"]) == (4.5, 3)
    assert lines(episodes_of({"episode_id": [1, 1], "reward": [1, 1], "discount": [1, 0]})) == [(0, 2, 2, "terminated")]
    assert episodes_of({"episode_id": [1], "reward": [[1.0, 2.0]]})["return"].isna().all()


def test_without_ids_only_endings_are_counted():
    rows = StepBatch({"reward": [1.0, 1.0, 1.0], "terminated": [True, False, True]})
    found = statistics([rows])
    assert (found["episodes"], found["mean_return"], found["mean_length"]) == (2, None, None)
    with pytest.raises(ValueError, match="'episode_id'"):
        episodes_of(rows)


def test_an_empty_buffer_has_the_columns():
    found = ReplayBuffer(3).episodes()
    assert (len(found), list(found)) == (0, ["episode_id", "env_id", "length", "return", "end"])


def without(rows, *names):
    return rows.drop(*names)


def from_0(rows):
    return rows.replace(step_n=rows.step_n - 1, next_step_n=rows.step_n)


def in_pieces(rows):
    return statistics(rows[at : at + 2] for at in range(0, len(rows), 2))


@pytest.mark.parametrize("dropped", [(), ("total_reward",), ("episode_id",)], ids=str)
def test_a_nan_return_shows(dropped):
    rows = collect(vector_stepper([count(2)] * 2, 10))
    rows = rows.replace(**{name: rows[name].where(rows.env_id == 0, math.nan) for name in ("reward", "total_reward")})
    found = in_pieces(without(rows, *dropped))
    assert found["episodes"] == 10 and all(math.isnan(found[f"{name}_return"]) for name in ("mean", "min", "max"))
    if "episode_id" not in dropped:
        assert episodes_of(without(rows, *dropped))["return"].isna().sum() == 5


def test_a_nan_total_is_not_replaced_by_a_sum_and_infinities_cancel_to_nan():
    ends = {"episode_id": [1, 2], "reward": [1.0, 1.0], "terminated": [True, True]}
    assert episodes_of(ends | {"total_reward": [math.nan, 1]})["return"].isna().tolist() == [True, False]
    found = statistics([StepBatch(ends | {"total_reward": [math.inf, -math.inf]})])
    assert math.isnan(found["mean_return"]) and (found["min_return"], found["max_return"]) == (-math.inf, math.inf)


@pytest.mark.parametrize(
    "change",
    [
        lambda pipe: pipe.nstep(3).firstlast(0.5),
        lambda pipe: pipe.nstep(3).firstlast(1),
        lambda pipe: pipe.nstep(2).flatten_nstep(),
        lambda pipe: pipe.nskip(3, accumulate=False),
        lambda pipe: pipe.nskip(3, accumulate=True, gamma=0.5),
        lambda pipe: pipe.map(lambda rows: rows[rows.step_n != 2]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Lambda")
def test_merged_or_gapped_rows_with_no_total_have_no_return(change):
    rows = without(collect(change(vector_stepper(ENVS, 7))), "total_reward")
    found = in_pieces(rows)
    assert (found["episodes"], found["mean_return"], found["min_return"], found["max_return"]) == (4, None, None, None)
    with pytest.raises(ValueError, match="no 'total_reward', and are merged or have gaps"):
        episodes_of(rows)


def test_single_steps_with_no_total_are_summed_unless_the_first_are_gone():
    rows = without(collect(vector_stepper(ENVS, 7)), "total_reward")
    assert sorted(lines(episodes_of(rows))) == EXPECTED
    assert sorted(lines(episodes_of(rows.replace(discount=rows.discount * 0.9)))) == EXPECTED
    rows = without(collect(vector_stepper([count(3)], 6)), "total_reward")
    assert episodes_of(rows, capacity=5)["return"].isna().tolist() == [True, False]
    assert in_pieces(rows[1:])["mean_return"] == 6


def test_steps_that_count_from_0():
    from_1 = collect(vector_stepper(ENVS, 7))
    rows = from_0(from_1)
    assert sorted(lines(episodes_of(rows))) == sorted(lines(episodes_of(without(rows, "total_reward")))) == EXPECTED
    assert in_pieces(without(rows, "episode_id"))["mean_length"] == 3.75
    for evicted in (3, 6):  # one and two steps of each env
        assert sorted(lines(episodes_of(rows, capacity=len(rows) - evicted))) == EXPECTED
    both = StepBatch.cat([rows, from_1.replace(episode_id=-from_1.episode_id)])
    assert sorted(lines(episodes_of(both))) == sorted(EXPECTED * 2)


@pytest.mark.parametrize("steps_from_1", [6, 12])
def test_steps_from_1_before_steps_from_0_keep_their_length(steps_from_1):
    from_1, later = (collect(vector_stepper([count(6)], n)) for n in (steps_from_1, 12))
    rows = StepBatch.cat([from_1, from_0(later)])
    assert set(episodes_of(rows).length) == {6}
    if steps_from_1 == 12:  # a stream does not say whether rows were evicted, but the second episode starts at 1
        assert in_pieces(rows)["mean_length"] == 6


@pytest.mark.parametrize(("steps", "returns"), [(12, [21, 21]), (4, [10])])
def test_discounts_of_their_own_keep_only_rows_of_unknown_span_from_being_summed(steps, returns):
    rows = without(collect(vector_stepper([count(6)], steps)), "total_reward")
    rows = rows.replace(discount=torch.linspace(0.9, 0.99, steps))
    assert episodes_of(rows)["return"].tolist() == returns
    with pytest.raises(ValueError, match="next_step_n"):
        episodes_of(without(rows, "next_step_n"))


def test_rows_are_summed_if_they_cover_each_step_once_whatever_their_states():
    steps = without(collect(vector_stepper([count(6)], 12)), "total_reward")
    rows = without(collect(vector_stepper([count(6)], 12).nskip(2, accumulate=True, gamma=1)), "total_reward")
    for summable in (rows, without(rows, "next_state"), steps.replace(state=steps.state + 0.01)):
        assert episodes_of(summable)["return"].tolist() == [21, 21]
    assert in_pieces(rows[list(range(len(rows)))[::-1]])["mean_return"] == 21
    with pytest.raises(ValueError, match="total_reward"):
        episodes_of(steps[[0, 1, 1, 3, 4, 5]])  # as many rows as steps


@pytest.mark.parametrize("dropped", [(), ("step_n", "next_step_n"), ("next_step_n",)], ids=str)
def test_unfinished_rows_that_were_merged_with_gamma_1_are_not_summed(dropped):
    rows = collect(vector_stepper([count(6)], 5).nstep(3).firstlast(1))
    with pytest.raises(ValueError, match="are merged"):
        episodes_of(without(rows, "total_reward", *dropped))


def test_many_episodes_in_many_batches_are_each_counted_once():
    ids = torch.arange(200_000) % 100_000
    rows = StepBatch({"episode_id": ids, "reward": ids.float(), "terminated": torch.arange(200_000) >= 100_000})
    found = statistics(rows[at : at + 7000] for at in range(0, len(rows), 7000))
    assert (found["episodes"], found["mean_length"], found["mean_return"]) == (100_000, 2, 99_999)


def test_envs_that_each_count_their_episodes_from_0_are_kept_apart():
    buffer = ReplayBuffer(9)
    buffer.extend({"env_id": [0] * 3 + [1] * 5, "episode_id": [0] * 8, "step_n": [1, 2, 3, 1, 2, 3, 4, 5]})
    assert buffer.episodes()[["env_id", "length"]].values.tolist() == [[0, 3], [1, 5]]


def test_an_episode_id_that_is_text_is_refused():
    buffer = ReplayBuffer(9)
    buffer.add({"episode_id": "a", "terminated": True})
    with pytest.raises(ValueError, match="episode_id"):
        buffer.episodes()
