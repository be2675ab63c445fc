import itertools

import envpool
import gymnasium as gym
import numpy as np
import pytest
from toy_envs import by_env, collect

from fastrl_lite import VectorStepper, data_loader, env_seed

FIELDS = ("state", "action", "reward", "next_state", "terminated", "truncated", "discount", "step_n", "episode_n")
ENVS, CALLS = 3, 40


def pool(name, **options):
    return envpool.make_gymnasium(name, num_envs=ENVS, num_threads=2, seed=0, max_episode_steps=9, **options)


def naive(env, policy):
    rows = {at: [] for at in range(ENVS)}
    state, ended, step_n, episode_n = env.reset()[0].copy(), np.zeros(ENVS, bool), [0] * ENVS, [1] * ENVS
    for _ in range(CALLS):
        action = policy(state)
        after, reward, terminated, truncated, _ = env.step(action)
        for at in range(ENVS):
            if ended[at]:  # this call only reset it
                step_n[at], episode_n[at] = 0, episode_n[at] + 1
                continue
            step_n[at] += 1
            values = [column[at].tolist() for column in (state, action, reward, after, terminated, truncated)]
            rows[at].append((*values, 1 - terminated[at], step_n[at], episode_n[at]))
        state, ended = after.copy(), terminated | truncated
    return rows


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("CartPole-v1", lambda state: np.asarray(state[:, 2] < 0).astype(np.int64)),
        ("Pendulum-v1", lambda state: np.asarray(state[:, :1])),
        ("FrozenLake-v1", lambda state: np.asarray(state).astype(np.int64) % 2 + 1),
    ],
)
def test_rows_match_a_naive_loop(name, policy):
    expected = naive(pool(name), policy)
    total = sum(map(len, expected.values()))
    rows = collect(VectorStepper(pool(name), policy, n=total, rollout_len=7, info_keys=["elapsed_step"]))
    assert by_env(rows, *FIELDS) == expected
    assert total < ENVS * CALLS and (rows.truncated.any() if name == "Pendulum-v1" else rows.terminated.any())
    assert (rows.next_elapsed_step == rows.step_n).all() and (rows.elapsed_step == rows.step_n - 1).all()


def test_random_actions_differ_between_envs_and_repeat_with_a_seed():
    def run():
        return by_env(collect(VectorStepper(lambda: pool("CartPole-v1"), seed=1, n=60)), "action", "state")

    first = run()
    assert first == run()
    assert len({tuple(action for action, _ in rows[:15]) for rows in first.values()}) == ENVS


def seeded_pool(num_envs):
    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, num_threads=1, seed=0)


def pool_with_a_seed_for_each_env(num_envs):
    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, num_threads=1, seed=list(range(num_envs)))


def wrapped_pool(num_envs):
    return gym.vector.VectorWrapper(gym.vector.VectorWrapper(seeded_pool(num_envs)))


def first_states(batches):
    rows = collect(batches)
    return {env: states[0][0] for env, states in by_env(rows[rows.step_n == 1], "state").items()}


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("factory", [seeded_pool, pool_with_a_seed_for_each_env, wrapped_pool])
def test_workers_get_pools_of_their_own(factory, seed):
    def run():
        return first_states(data_loader(VectorStepper(factory, lambda state: 0, num_envs=4, seed=seed, n=8), 2))

    states = run()
    assert len(set(map(tuple, states.values()))) == 4 and states == run()
    if seed is None:  # the first worker keeps the factory's seeds
        assert [states[0], states[2]] == factory(2).reset()[0].tolist()
    else:
        expected = envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=[env_seed(seed, i) for i in range(4)])
        assert list(states.values()) == expected.reset()[0].tolist()


def test_a_live_pool_with_a_seed_is_refused():
    with pytest.raises(ValueError, match="seed"):
        VectorStepper(seeded_pool(2), seed=1)


@pytest.mark.filterwarnings("ignore:.*could not be captured")
def test_a_resumed_pool_does_not_repeat_its_episodes():
    state, seen = {}, []
    for _ in range(3):
        loader = data_loader(VectorStepper(seeded_pool, lambda state: 0, num_envs=2, rollout_len=1))
        loader.load_state_dict(state)
        seen += first_states(itertools.islice(loader, 1)).values()
        state = loader.state_dict()
    assert len(set(map(tuple, seen))) == 6


def test_a_pool_that_takes_over_from_a_dead_worker_has_other_seeds():
    first, second = (VectorStepper(seeded_pool, lambda state: 0, num_envs=2, n=2) for _ in range(2))
    second.take_over(1, None)
    assert first_states(first) != first_states(second)


def test_an_asynchronous_pool_is_refused():
    with pytest.raises(ValueError, match="batch_size"):
        collect(VectorStepper(pool("CartPole-v1", batch_size=2), n=10))
