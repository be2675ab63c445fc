import collections

import gymnasium as gym
import numpy as np
import pytest
import torch
from replay_parts import At, counted, mixed_rows, stacked
from toy_envs import assert_same_rows, collect, count, table, vector_stepper

from fastrl_lite import HindsightSampler, PrioritizedSampler, ReplayBuffer, VectorStepper


def with_goals(rows, goal=9.0):
    def observed(state):
        parts = {"achieved_goal": state, "desired_goal": torch.full_like(state, goal)}
        return parts | {"pixels": state[..., None].repeat(1, 1, 16)}

    return rows.replace(state=observed(rows.state), next_state=observed(rows.next_state), reward=-torch.ones(len(rows)))


def is_reached(achieved, desired, info):
    return (achieved == desired).all(-1)


def reward(achieved, desired, info):
    return is_reached(achieved, desired, info) - 1.0


def goals(batch):
    assert batch.state["desired_goal"].equal(batch.next_state["desired_goal"])
    return batch.state["desired_goal"][:, 0].tolist()


@pytest.mark.parametrize(("compute_terminated", "discounts"), [(is_reached, [1, 1, 0]), (None, [1, 1, 1])])
def test_worked_case(holding, compute_terminated, discounts):
    rows = with_goals(counted([count(3)], 3))
    buffer = holding(rows, HindsightSampler(reward, compute_terminated, ratio=1, strategy="final", base=At(0, 1, 2)))
    batch = buffer.sample(3)
    assert (goals(batch), batch.reward.tolist(), batch.discount.tolist()) == ([3, 3, 3], [-1, -1, 0], discounts)
    assert batch.terminated.tolist() == [not discount for discount in discounts]
    assert batch.sample_relabelled.all() and batch.sample_weight.tolist() == [0, 1, 2]
    assert_same_rows(buffer[:], rows)


def test_terminal_rows_need_a_word_on_whether_goals_end_episodes(make_buffer):
    buffer = make_buffer(9, sampler=HindsightSampler(reward))
    buffer.extend(with_goals(counted([count(3, "truncated")], 3)))
    assert buffer.sample(9).discount.all()
    buffer.extend(with_goals(counted([count(3, "terminated")], 3)))
    with pytest.raises(ValueError, match="compute_terminated="):
        buffer.sample(1)


def test_goals_that_are_pictures_and_rewards_that_are_integers(holding):
    rows = with_goals(counted([count(3)], 3)).replace(reward=[-1] * 3)
    rows = rows.replace(**{name: rows[name] | {"wish": 0 * rows[name]["pixels"]} for name in ("state", "next_state")})
    options = {"ratio": 1, "strategy": "final", "achieved": "pixels", "desired": "wish", "base": At(0, 1, 2)}
    batch = holding(rows, HindsightSampler(lambda a, d, info: (a - d).mean((-1, -2)) / 2, **options)).sample(3)
    assert (batch.state["wish"] == 3).all() and batch.reward.tolist() == [-1, -0.5, 0]
    assert batch.state["pixels"].equal(rows.state["pixels"])


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("seed", range(3))
def test_goals_are_those_that_a_naive_search_finds(seed, strategy):
    buffer = ReplayBuffer(40, sampler=HindsightSampler(reward, None, ratio=0.75, strategy=strategy), seed=0)
    buffer.extend(with_goals(mixed_rows(np.random.default_rng(seed))))
    held, batch = buffer[:], buffer.sample(20_000)
    # Each step of an episode achieves one more than the last, so those of a stretch with no gap are successive.
    reached = sorted(held.next_state["achieved_goal"][:, 0].tolist())
    steps = [(achieved - position, achieved) for position, achieved in enumerate(reached)]
    expected = set()
    for stretch, achieved in steps:
        own = [goal for other, goal in steps if other == stretch and (goal >= achieved or strategy == "episode")]
        expected |= {(achieved, goal) for goal in (own[-1:] if strategy == "final" else own)}
    relabelled, kept = batch[batch.sample_relabelled], batch[~batch.sample_relabelled]
    pairs = list(zip(relabelled.next_state["achieved_goal"][:, 0].tolist(), goals(relabelled)))
    assert set(pairs) == expected and len(pairs) == 15_000
    assert relabelled.reward.tolist() == [-(achieved != goal) for achieved, goal in pairs]
    assert set(goals(kept)) == {9} and (kept.reward == -1).all()


def test_future_goals_are_equally_likely_and_anchors_follow_the_base():
    sampler = HindsightSampler(reward, None, ratio=1, base=PrioritizedSampler())
    buffer = ReplayBuffer(5, sampler=sampler, seed=0)
    buffer.extend(with_goals(counted([count(5)], 5)))
    buffer.update_priorities(range(5), [0, 1, 0, 0, 0])
    found = collections.Counter(goals(buffer.sample(8000)))
    assert [found[goal] for goal in (2, 3, 4, 5)] == pytest.approx([2000] * 4, rel=0.08)


@pytest.mark.parametrize("omit", [(), ("next_step_n",)])
@pytest.mark.parametrize("gamma", [0.5, 1])
def test_one_row_that_spans_several_steps_is_refused(holding, gamma, omit):
    rows = stacked(collect(vector_stepper([count(9)], 9).nstep(3).firstlast(gamma)))[:1]
    with pytest.raises(ValueError, match="next_step_n"):
        holding(with_goals(rows.drop(*omit)), HindsightSampler(reward)).sample(1)


def test_goals_keep_up_with_an_episode_that_outlasts_the_ring():
    rows = with_goals(counted([count(999)], 90))
    buffer = ReplayBuffer(8, sampler=HindsightSampler(reward, None, ratio=1, strategy="episode"), seed=0)
    for end in range(3, 91, 3):
        buffer.extend(rows[end - 3 : end])
        assert set(goals(buffer.sample(200))) == set(range(max(1, end - 7), end + 1))


FUNCTIONS = [
    lambda achieved, desired, info: -float(np.linalg.norm(achieved - desired) > 0.5),
    lambda achieved, desired, info: 0 if achieved[0] == desired[0] else -1,
    lambda achieved, desired, info: -1.0 * (achieved != desired).any(axis=0),
    lambda achieved, desired, info: -float(np.linalg.norm(achieved - desired) > 0.5) - 0 * info["step"],
    lambda achieved, desired, info: -1.0 * (achieved != desired).any(axis=1),  # only for batches
    lambda achieved, desired, info: [-float(not np.array_equal(*pair)) for pair in zip(achieved, desired)],
    lambda achieved, desired, info: torch.tensor(-1.0 * (info["step"] != 3)),
]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_row_gets_its_own_answer(function, size):
    rows = counted([count(3)], 3)
    rows = with_goals(rows.replace(state=rows.state.repeat(1, 2), next_state=rows.next_state.repeat(1, 2)))
    buffer = ReplayBuffer(3, sampler=HindsightSampler(function, ratio=1, strategy="final", base=At(2, 0, 1)))
    buffer.extend(rows.replace(next_step=rows.step_n))
    assert buffer.sample(size).reward.tolist() == [0, -1, -1][:size]


def test_a_real_maze_with_its_own_functions():
    pytest.importorskip("gymnasium_robotics")
    with gym.make("PointMaze_UMaze-v3", continuing_task=False, max_episode_steps=60) as env:
        maze = env.unwrapped
        buffer = ReplayBuffer(300, sampler=HindsightSampler(maze.compute_reward, maze.compute_terminated), seed=0)
        VectorStepper([env], seed=0, n=300).sink(buffer).run()
        batch = buffer.sample(256)
    is_near = (batch.next_state["achieved_goal"] - batch.next_state["desired_goal"]).norm(dim=1) <= 0.45
    assert table(batch, "reward", "terminated", "discount") == [(near, near, 1 - near) for near in is_near.tolist()]
    assert is_near[batch.sample_relabelled].any() and not is_near[batch.sample_relabelled].all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"achieved": "where"}, ValueError, r"needs the field 'next_state\.where'"),
        ({"desired": "pixels"}, ValueError, r"cannot stand for state\.pixels"),
        (
            {"compute_reward": lambda a, d, info: np.stack([a, d], -1)},
            ValueError,
            "compute_reward must give one number",
        ),
        ({"compute_reward": lambda a, d, info: a[:-1, 0]}, ValueError, r"gave the shape \(3,\) for 4"),
        ({"compute_terminated": lambda a, d, info: None}, TypeError, "compute_terminated must give numbers"),
        ({"compute_reward": lambda a, d, info: info["heat"]}, KeyError, "heat"),
        ({"compute_reward": 3}, TypeError, "must be a function"),
        ({"ratio": 1.5}, ValueError, "ratio"),
        ({"strategy": "past"}, ValueError, "strategy"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        buffer = ReplayBuffer(3, sampler=HindsightSampler(**{"compute_reward": reward} | options))
        buffer.extend(with_goals(counted([count(3)], 3)))
        buffer.sample(5)


def test_info_has_only_the_steps_own_extras_and_goals_take_the_desired_dtype():
    rows, seen = with_goals(counted([count(3)], 3)), set()
    states = {name: rows[name] | {"desired_goal": torch.zeros(3, 1).double()} for name in ("state", "next_state")}
    sampler = HindsightSampler(lambda a, d, info: seen.update(info) or reward(a, d, info), ratio=1, strategy="final")
    buffer = ReplayBuffer(3, sampler=sampler)
    buffer.extend(rows.replace(**states, next_cost=rows.reward))
    assert goals(buffer.sample(4)) == [3] * 4 and seen == {"cost"}


def test_bfloat16_in_info_and_in_the_discount():
    rows = with_goals(counted([count(3)], 3))
    sampler = HindsightSampler(lambda a, d, info: info["cost"], is_reached, ratio=1, strategy="final", base=At(0, 1, 2))
    buffer = ReplayBuffer(3, sampler=sampler)
    buffer.extend(rows.replace(discount=rows.discount.bfloat16(), next_cost=torch.tensor([0.5, 1, -2]).bfloat16()))
    batch = buffer.sample(3)
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([0.5, 1, -2], [1, 1, 0])
