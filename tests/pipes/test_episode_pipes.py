"""`returns_to_go`, `scale_rewards`, `on_episode` and `evaluate`."""

import collections
import itertools

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stepping import KINDS, MODES, make_stepper, nested
from toy_envs import Count, by_env, collect, count, single_stepper, table, vector_stepper
from toy_games import Visits

from fastrl_lite import (
    EpisodeHook,
    ReplayBuffer,
    ReturnsToGo,
    RewardScaler,
    SimpleStep,
    StoreReader,
    VectorStepper,
    data_loader,
    evaluate,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastrl_lite")

ENVS = [count(3), count([5, 1], "terminated"), count(4, "both")]
STEPPERS = [single_stepper, vector_stepper]


def naive_returns(rows, gamma):
    steps = table(rows, "episode_id", "step_n", "reward")
    return [
        sum(gamma ** (later - step) * reward for other, later, reward in steps if other == episode and later >= step)
        for episode, step, _ in steps
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_return_to_go(kind):
    items = make_stepper(kind, [nested(count(3))]).returns_to_go(0.5)
    assert table(itertools.islice(items, 3), "return_to_go")[:3] == [(2.75,), (3.5,), (3,)]
    assert isinstance(next(iter(items)), SimpleStep) == (kind == "single")


@pytest.mark.parametrize("place", ["alone", "in workers", "after workers", "in workers that took over"])
@pytest.mark.parametrize("stepper", STEPPERS)
def test_returns_match_a_naive_sum_and_partial_ones_come_at_the_end_of_the_source(stepper, place):
    steps = stepper(ENVS, 11)
    pipe = ReturnsToGo(data_loader(steps, 2) if place == "after workers" else steps, 0.5, unfinished="partial")
    before = list(itertools.islice(pipe, 1)) if place == "in workers that took over" else []
    rows = collect([*before, *(data_loader(pipe, 2) if place.startswith("in") else pipe)])
    assert len(set(table(rows, "env_id", "state"))) == len(rows) >= 33
    assert rows.return_to_go.tolist() == naive_returns(rows, 0.5)


@pytest.mark.parametrize("place", ["alone", "in workers", "after workers", "resumed"])
def test_an_unfinished_episode_waits_for_the_next_pass(place):
    def build():
        steps = vector_stepper([count(15, reward=1)] * 2, 5)
        pipe = ReturnsToGo(data_loader(steps, 2) if place == "after workers" else steps)
        return pipe if place == "alone" else data_loader(pipe, 2 * (place == "in workers"))

    pipe = build()
    assert not [*pipe, *pipe]
    if place == "resumed":
        state, pipe = pipe.state_dict(), build()
        pipe.load_state_dict(state)
    assert by_env(pipe, "return_to_go") == {env: [(left,) for left in range(15, 0, -1)] for env in (0, 1)}


def test_single_steps_wait_too():
    pipe = single_stepper([count(15, reward=1)]).header(5).returns_to_go()
    assert not [*pipe, *pipe] and [step.return_to_go for step in pipe] == list(range(15, 0, -1))


@pytest.mark.parametrize("form", [list, lambda rows: [rows[:1], rows[1:]]])
@pytest.mark.parametrize(
    ("kept", "whole", "partial"),
    [([0, 1, 3], [4], [3, 2, 4]), ([0, 1, 2, 3, 4, 5], [10, 9, 7, 4], [10, 9, 7, 4, 3, 2])],
)
def test_rows_before_a_gap_or_at_the_end_of_a_store_are_left_out(form, kept, whole, partial):
    source = form(collect(vector_stepper([count(4)], 6))[kept])
    with pytest.warns(UserWarning, match="2 rows.*unfinished="):
        assert collect(ReturnsToGo(source)).return_to_go.tolist() == whole
    assert collect(ReturnsToGo(source, unfinished="partial")).return_to_go.tolist() == partial


def test_an_episode_whose_end_was_filtered_out_is_not_held_for_ever():
    pipe = single_stepper([count(3)], 6).filter(lambda step: bool(step.state != 2)).returns_to_go()
    with pytest.warns(UserWarning, match="2 rows"):
        assert table(pipe, "state", "return_to_go") == [(100, 6), (101, 5), (102, 3)]


def test_workers_get_whole_stored_episodes(tmp_path):
    buffer = ReplayBuffer(99, tmp_path / "buffer")
    vector_stepper(ENVS, 12).sink(buffer).run()
    rows = collect(data_loader(StoreReader(buffer, 4).returns_to_go(unfinished="partial"), 2))
    assert len(rows) == 36 and rows.return_to_go.tolist() == naive_returns(rows, 1)


def naive_scaling(rows, gamma, clip):
    so_far, returns, scaled = collections.defaultdict(float), [], []
    is_mature = False
    for episode, reward, step_n, episode_n in table(rows, "episode_id", "reward", "step_n", "episode_n"):
        is_mature |= step_n > 100 or episode_n > 1
        so_far[episode] = gamma * so_far[episode] + reward
        returns.append(so_far[episode])
        weight = len(returns) + 1e-4  # the prior is a sliver of a row, with mean 0 and variance 1
        variance = (np.sum(np.square(returns)) + 1e-4) / weight - (sum(returns) / weight) ** 2
        least = 0 if is_mature and len(set(returns)) > 1 else 1
        scaled.append(np.clip(reward / max(least, np.sqrt(variance + 1e-8)), -clip, clip))
    return scaled


@pytest.mark.parametrize("kind", KINDS)
def test_scaling_matches_a_naive_loop_wherever_batches_are_cut(kind):
    raw = collect(make_stepper(kind, ENVS).rollouts(7, count=8))
    scaled = collect(make_stepper(kind, ENVS).scale_rewards(0.9, clip=1.5).rollouts(7, count=8))
    assert scaled.reward.dtype == torch.float32 and scaled.reward.max() == 1.5 > scaled.reward[-1]
    np.testing.assert_allclose(scaled.reward, naive_scaling(raw, 0.9, 1.5), rtol=1e-5)
    assert scaled.total_reward.tolist() == raw.total_reward.tolist()


@pytest.mark.parametrize(
    ("steps", "is_scaled_up"),
    [
        (lambda: VectorStepper("CartPole-v1", num_envs=256, seed=0, n=4000, rollout_len=1), False),
        (lambda: vector_stepper([count(1)] * 2, 20), False),  # all its returns are equal
        (lambda: vector_stepper([count(999, reward=1e-3)], 120), True),
    ],
)
def test_no_reward_is_scaled_up_before_there_is_a_deviation(steps, is_scaled_up):
    loader, resumed = (data_loader(steps().scale_rewards()) for _ in range(2))
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    raw, scaled = collect(steps()), collect([first, *resumed])
    assert (scaled.reward[:100] <= raw.reward[:100]).all() and (scaled.reward > raw.reward).any() == is_scaled_up
    np.testing.assert_allclose(scaled.reward[:600], naive_scaling(raw[:600], 0.99, 10), rtol=1e-4)


def test_each_worker_scales_its_own_rows_and_ended_episodes_are_forgotten():
    scaler = vector_stepper(ENVS[:2], 30).scale_rewards()
    together = by_env(data_loader(scaler, 2), "reward")
    for env, rewards in together.items():
        assert rewards == table(vector_stepper([ENVS[env]], 30).scale_rewards(), "reward")
    list(scaler)
    assert scaler.state_dict()["returns"] == {}


def test_a_reward_that_is_not_finite_leaves_the_scale_alone():
    rows = collect(vector_stepper([count(4)], 4))
    scaler = RewardScaler([rows[:2].replace(reward=[1, np.nan]), rows])
    with pytest.raises(ValueError, match="a reward of nan"):
        list(scaler)
    assert table(scaler, "reward") == table(RewardScaler([rows]), "reward")


AFTER = {
    "nothing": lambda pipe: pipe,
    "n-step": lambda pipe: pipe.nstep(3).firstlast(),
    "n-step, cut": lambda pipe: pipe.nstep(3).firstlast().batch_steps(2),
    "flattened": lambda pipe: pipe.nstep(2).flatten_nstep(),
    "workers": lambda pipe: data_loader(pipe.nstep(3).firstlast(), 2),
    "skipped": lambda pipe: pipe.nskip(3),
    "a list": list,
}


@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("stepper", STEPPERS)
def test_the_hook_hears_what_a_buffer_lists(stepper, after):
    heard, buffer = [], ReplayBuffer(999)
    EpisodeHook(AFTER[after](stepper(ENVS, 13, terminate_on_truncation=True)), heard.append).sink(buffer).run()
    listed = [episode for episode in buffer.episodes().to_dict("records") if episode["end"] != "unfinished"]
    assert len(listed) == 11 and all(episode.pop("rows_seen") for episode in heard)
    assert sorted(heard, key=str) == sorted(listed, key=str)


@pytest.mark.parametrize("kind", KINDS)
def test_the_hook_is_called_as_the_last_step_passes(kind):
    heard = []
    list(make_stepper(kind, [nested(count(3))]).on_episode(heard.append).rollouts(3, count=1))
    assert [(episode["length"], episode["return"], episode["end"]) for episode in heard] == [(3, 6, "truncated")]


@pytest.mark.parametrize(("stepper", "counts"), [(single_stepper, [3, 6, 9, 12]), (vector_stepper, [4, 6, 10, 12])])
def test_the_hook_counts_rows_across_passes_and_a_resume(stepper, counts):
    heard = []
    first, resumed = (data_loader(stepper([count(3)], 6).on_episode(heard.append, ["state"])) for _ in range(2))
    list(first)
    items = iter(first)
    next(items)
    resumed.load_state_dict(first.state_dict())
    list(resumed)
    assert [episode["rows_seen"] for episode in heard] == counts


@pytest.mark.parametrize("after", ["nothing", "n-step", "workers"])
@pytest.mark.parametrize("stepper", STEPPERS)
def test_the_hook_gives_the_last_info(stepper, after):
    heard = []
    list(AFTER[after](stepper([count(2), count(5)], 5, info_keys=["mask"])).on_episode(heard.append, info=["mask"]))
    assert sorted((episode["env_id"], episode["mask"]) for episode in heard) == [(0, 2), (0, 102), (1, 5)]
    assert {type(episode["mask"]) for episode in heard} == {float}
    with pytest.raises(ValueError, match=r"info_keys.*'next_mask'"):
        next(iter(stepper([count(9)], 5).on_episode(heard.append, info=["mask"])))
    with pytest.raises(ValueError, match="info cannot hold 'length'"):
        EpisodeHook([], heard.append, ["length"])


def test_the_episodes_of_a_game_name_their_agents():
    heard, buffer = [], ReplayBuffer(99)
    VectorStepper(Visits, n=8, info_keys={"seen.x": 0.0}).on_episode(heard.append, info="seen_x").sink(buffer).run()
    expected = {0: 4, 1: 2, 2: 2}
    for episodes in (pd.DataFrame(heard), buffer.episodes(), evaluate(Visits, None, 3)):
        assert dict(zip(episodes.agent_id, episodes.length)) == expected
    assert list(evaluate(Visits, None, 3)) == list(buffer.episodes())
    assert {episode["agent_id"]: episode["seen_x"] for episode in heard} == {0: 4, 1: 1002, 2: 2004}


def test_an_error_in_the_hook_costs_no_row_and_repeats_no_call():
    heard, counts = [], []

    def fail_once(episode):
        heard.append(episode["episode_id"])
        counts.append(episode["rows_seen"])
        if len(heard) == 2:
            raise LookupError

    pipe = VectorStepper([count(2)], n=8).on_episode(fail_once).header(1)
    with pytest.raises(LookupError):
        list(pipe)
    assert len(collect(pipe)) == 8 and len(set(heard)) == len(heard) == 4 and counts == [8] * 4


@pytest.mark.parametrize(
    ("build", "field"),
    [(ReturnsToGo, "step_n"), (RewardScaler, "episode_id"), (lambda rows: EpisodeHook(rows, id), "total_reward")],
)
def test_a_missing_field_is_named(build, field):
    rows = collect(vector_stepper([count(2)], 2)).drop(field)
    for source in ([rows], list(rows)):
        with pytest.raises(ValueError, match=f"needs '{field}'"):
            list(build(source))


def test_wrong_arguments():
    for build, name in [
        (ReturnsToGo, "gamma"),
        (ReturnsToGo, "unfinished"),
        (RewardScaler, "gamma"),
        (RewardScaler, "clip"),
        (EpisodeHook, "fn"),
        (lambda rows, info: EpisodeHook(rows, id, info), "info"),
    ]:
        with pytest.raises((TypeError, ValueError), match=name):
            build([], **{name: -1})


@pytest.mark.parametrize("mode", [None, *MODES.values()])
def test_evaluation_does_not_favour_short_episodes(mode):
    factories = [count(2), count(50, "terminated")]
    envs = factories if mode is None else lambda: gym.vector.SyncVectorEnv(factories, autoreset_mode=mode)
    assert evaluate(envs, None, 4).length.tolist() == [2, 2, 50, 50]
    assert evaluate(envs, None, 3).end.tolist() == ["truncated", "truncated", "terminated"]
    assert evaluate(envs, None, 1).length.tolist() == [2]


def test_evaluation_gives_the_table_of_a_buffer():
    buffer = ReplayBuffer(999)
    VectorStepper("CartPole-v1", seed=3, n=999).sink(buffer).run()
    found, expected = evaluate("CartPole-v1", None, 5, seed=3), buffer.episodes()[:5]
    assert found.episode_id.dtype == expected.episode_id.dtype
    pd.testing.assert_frame_equal(found.drop(columns="episode_id"), expected.drop(columns="episode_id"))


def test_evaluation_takes_a_steppers_options_and_closes_its_envs():
    closed = []

    class Closing(Count):
        def close(self):
            closed.append(self)

    def agent(state, memory):
        return 0, {"next_memory": memory}

    assert len(evaluate(lambda: Closing(3), agent, 2, num_envs=5, memory=torch.zeros(1))) == 2 and len(closed) == 5
    with pytest.raises(TypeError, match="takes no n"):
        evaluate(count(3), None, 2, n=4)
    with pytest.raises(ValueError, match="episodes"):
        evaluate(count(3), None, 0)


def test_rows_with_no_return_are_counted_once_over_the_pass():
    gapped = vector_stepper([count(4)], 12).map(lambda rows: rows[rows.step_n != 2]).returns_to_go()
    with pytest.warns(UserWarning, match="left out 3 rows") as caught:
        assert collect(gapped).step_n.tolist() == [3, 4] * 3
    assert len(caught) == 1
