"""Seeds, scores and shared envs: what default arguments must get right on every stepper."""

import functools
import itertools
import pickle
import threading

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from stepping import KINDS, make_stepper
from toy_envs import Count, by_env, collect, count, env_source, single_stepper, table, vector_stepper
from toy_games import Visits

from fastrl_lite import (
    ActionClip,
    AgentBase,
    AgentHead,
    EpsilonSelector,
    GymStepper,
    GymTransformBlock,
    Normalizer,
    SimpleModelRunner,
    StepFieldSelector,
    SyncedPolicy,
    VectorStepper,
    data_loader,
    env_seed,
    evaluate,
)
from fastrl_lite.datapipes.iter import IterableWrapper, IterDataPipe

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastrl_lite")
gym.register_envs(ale_py)


def piped(model):
    return SimpleModelRunner(StepFieldSelector(AgentBase(model)))


class Guess(Count):
    """Pays for hitting one of five numbers, drawn from its own generator."""

    action_space = gym.spaces.Discrete(5)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action == self.np_random.integers(5)), *rest


class GuessingGame(Visits):
    def reset(self, seed=None, options=None):
        self.generator = np.random.default_rng(seed) if seed is not None else self.generator
        return super().reset()

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, {agent: float(a == self.generator.integers(5)) for agent, a in actions.items()}, *rest


@pytest.mark.parametrize("kind", [*KINDS, "block", "game"])
def test_random_actions_do_not_know_an_envs_hidden_draws(kind):
    envs = [lambda: Guess(999)]
    if kind == "block":
        steps = GymTransformBlock(None, seed=3)(envs)
    else:
        steps = VectorStepper(GuessingGame, seed=3) if kind == "game" else make_stepper(kind, envs, seed=3)
    assert 0.12 < next(iter(steps.batch_steps(400))).reward.mean() < 0.28


def test_a_time_limit_is_not_terminal():
    for steps in (GymStepper(env_source([count(3)], 3)), GymTransformBlock(None, n=3)([count(3)])):
        assert table(steps, "terminated", "truncated", "discount")[-1] == (False, True, 1)


def cartpoles(num_envs, kind="sync"):
    return gym.wrappers.vector.ClipReward(gym.make_vec("CartPole-v1", num_envs, kind), 0, 1)


@pytest.mark.parametrize(("kind", "workers"), [("sync", 0), ("sync", 2), ("async", 0)])
def test_each_sub_env_has_the_seed_that_it_would_in_a_list(kind, workers):
    steps = VectorStepper(functools.partial(cartpoles, kind=kind), num_envs=4, seed=41, n=4)
    with steps:
        starts = by_env(data_loader(steps, workers), "state")
    assert starts == {i: [(gym.make("CartPole-v1").reset(seed=env_seed(41, i))[0].tolist(),)] for i in range(4)}


INVADERS = "ALE/SpaceInvaders-v5"


def fire(state):
    return 1


def naive_game(seeds):
    """The raw rewards of the first env's first game."""
    env, rewards, has_ended = gym.make_vec(INVADERS, len(seeds), reward_clipping=False), [], False
    starts = env.reset(seed=np.array(seeds))[0].copy()
    while not has_ended:
        _, reward, terminated, truncated, _ = env.step(np.ones(len(seeds), int))
        rewards.append(float(reward[0]))
        has_ended = terminated[0] or truncated[0]
    return starts, rewards


def test_atari_rewards_are_clipped_and_totals_are_scores():
    starts, raw = naive_game([env_seed(41, 0), env_seed(41, 1)])
    clipped, told = np.clip(raw, -1, 1).tolist(), []

    def agent(state, step):
        told.append(float(step.reward[0]))
        return 1

    for envs in (INVADERS, lambda: gym.make_vec(INVADERS, 2)):
        rows = collect(VectorStepper(envs, agent, num_envs=2, seed=41, n=400))
        assert np.array_equal(rows.state[:2], starts) and max(told) == 1 < max(raw[:200])
        assert by_env(rows, "reward", "total_reward")[0] == list(zip(clipped, itertools.accumulate(raw)))[:200]
    assert evaluate(INVADERS, fire, 1, seed=41)["return"].tolist() == [sum(raw)]
    unclipped = VectorStepper({"id": INVADERS, "kwargs": {"reward_clipping": False}}, fire, seed=41, n=200)
    assert collect(unclipped).reward.tolist() == raw[:200]


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (lambda: {"id": INVADERS, "kwargs": {"episodic_life": True}}, "episodic_life"),
        (lambda: {"id": INVADERS, "kwargs": {"life_loss_info": True, "autoreset_mode": "SameStep"}}, "life_loss_info"),
        (lambda: gym.make_vec(INVADERS, 1), "reward_clipping"),
    ],
)
def test_evaluate_counts_whole_games_or_refuses(make, option):
    with pytest.raises(ValueError, match=option):
        evaluate(make(), fire, 1)


@pytest.mark.parametrize("stepper", [single_stepper, vector_stepper])
@pytest.mark.parametrize("given", [lambda env: env, lambda env: lambda: gym.Wrapper(env)])
def test_evaluate_refuses_an_env_that_a_stepper_holds(stepper, given):
    env = Count(9)
    steps = stepper([env], 2)
    list(steps)
    with pytest.raises(ValueError, match="envs"):
        evaluate(given(env), None, 1)
    assert table(steps, "state", "next_state") == [(2, 3), (3, 4)]
    steps.close()
    assert evaluate(given(env), None, 1).length.tolist() == [9]


@pytest.mark.parametrize("stepper", [single_stepper, vector_stepper])
def test_a_stepper_does_not_go_on_in_an_env_that_another_has_reset(stepper):
    env = Count(9)
    first, second = stepper([env], 2), stepper([env], 2)
    assert table(first, "state") + table(second, "state") == [(0,), (1,), (100,), (101,)]
    with pytest.raises(ValueError, match="envs"):
        list(first)


class Normed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(1)

    def forward(self, state):
        assert not self.training
        return self.norm(state[:, None])[:, 0].long() * 0


class Slotted:
    __slots__ = ("module", "unset")

    def __init__(self, module):
        self.module = module

    def __call__(self, state):
        return self.module(state)


@pytest.mark.parametrize(
    "as_agent",
    [
        lambda m: m,
        lambda m: lambda s: m(s),
        lambda m: AgentHead(piped(m)),
        lambda m: SyncedPolicy(m, training=True),
        Slotted,
    ],
)
def test_evaluate_runs_modules_in_eval_mode_and_puts_that_back(as_agent):
    module = Normed()
    assert len(evaluate(count(3), as_agent(module), 2, num_envs=2)) == 2
    assert module.training and module.norm.training and module.norm.num_batches_tracked == 0


class Counting(IterDataPipe):
    def __init__(self, source_datapipe):
        self.source_datapipe, self.calls = source_datapipe, 0

    def __iter__(self):
        for actions in self.source_datapipe:
            self.calls += 1
            yield actions + self.calls


def test_evaluate_leaves_agent_pipes_as_they_were():
    def actions(evaluates):
        agent = AgentHead(EpsilonSelector(Counting(piped(lambda state: torch.zeros(1).long())), 0, 1, max_steps=20))
        steps = vector_stepper([count(4)], 8, agent, seed=0)
        before = table(steps, "action")
        if evaluates:
            evaluate(count(30), agent, 1)
        return before + table(steps, "action")

    assert actions(evaluates=True) == actions(evaluates=False)


def test_the_agent_is_asked_once_for_each_step():
    asked = []

    def model(state, step):
        asked.extend(zip(step.env_id.tolist(), state.tolist()))
        return torch.full((len(state), 1), 9.0), {"log_prob": state}

    def bounded(high):
        return gym.wrappers.TransformAction(Count(9), lambda action: action, gym.spaces.Box(0, high, (1,)))

    steps = VectorStepper([bounded(high) for high in (1, 2, 3)], AgentHead(ActionClip(piped(model))), n=4)
    rows = collect([*steps, *steps])
    assert asked == table(rows, "env_id", "state") == table(rows, "env_id", "log_prob") and len(asked) == 8


def test_in_a_game_too_rows_keep_the_action_of_their_log_prob():
    class Continuous(Visits):
        def action_space(self, agent):
            return gym.spaces.Box(0, 1, ())

    agent = AgentHead(ActionClip(piped(lambda state: (state + 5, {"log_prob": 0.0}))))
    rows = collect(VectorStepper(Continuous, agent, n=8))
    assert torch.equal(rows.action, rows.state + 5) and torch.equal(rows.reward, rows.next_state % 100 + 1)


def normalized():
    env = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")))
    return gym.wrappers.RecordEpisodeStatistics(env)


@pytest.mark.parametrize("given", [lambda env: [env], lambda env: gym.vector.SyncVectorEnv([lambda: env])])
def test_evaluate_leaves_running_statistics_as_they_were(given):
    env = normalized()
    with VectorStepper([env], n=50) as training:
        collect(training)
    statistics = env.env.return_rms, env.env.env.obs_rms
    before = [(part.count, part.mean.tolist()) for part in statistics]
    assert len(evaluate(given(env), None, 3)) == 3
    assert [(part.count, part.mean.tolist()) for part in statistics] == before
    assert env.env.update_running_mean and env.env.env.update_running_mean


@pytest.mark.parametrize("envs", [normalized, functools.partial(gym.vector.AsyncVectorEnv, [normalized])])
def test_evaluate_refuses_statistics_that_it_would_have_to_learn(envs):
    with pytest.raises(ValueError, match="update_running_mean"):
        evaluate(envs, None, 1)


def test_evaluate_stops_a_wrapper_of_your_own_that_has_the_flag():
    class Counting(gym.RewardWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.update_running_mean, self.seen = True, 0

        def reward(self, reward):
            self.seen += self.update_running_mean
            return reward

    env = Counting(Count(3))
    evaluate([env], None, 2)
    assert (env.seen, env.update_running_mean) == (0, True)


@pytest.mark.parametrize("kind", [gym.wrappers.utils.RunningMeanStd, functools.partial(Normalizer, ())])
def test_evaluate_freezes_the_statistics_of_a_wrapper_with_no_flag(kind):
    class Centering(gym.RewardWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.statistics = kind()

        def reward(self, reward):
            self.statistics.update(np.array([reward]))
            return reward - float(self.statistics.mean)

    env, raw = Centering(Count(3)), evaluate([Count(3)], None, 2)["return"]
    with pytest.raises(ValueError, match="update_running_mean"):
        evaluate([env], None, 2)
    env.reward(10.0)
    assert evaluate([env], None, 2)["return"].tolist() == pytest.approx((raw - 30).tolist(), abs=0.01)
    assert env.reward(20.0) == pytest.approx(5, abs=0.01)


def test_evaluate_does_not_freeze_statistics_that_each_episode_clears_in_silence():
    class PerEpisode(gym.RewardWrapper):
        def reset(self, **options):
            self.statistics.__init__()
            return super().reset(**options)

        def reward(self, reward):
            self.statistics.update(np.array([reward]))
            return reward - float(self.statistics.mean)

    env = PerEpisode(Count(3))
    env.statistics = gym.wrappers.utils.RunningMeanStd()
    env.reward(10.0)
    with pytest.raises(ValueError, match="update_running_mean"):
        evaluate([env], None, 2)


class Rebuilt(Count, gym.utils.EzPickle):
    """As with MuJoCo's envs and PettingZoo's games, a plain copy of it is made anew from its arguments."""

    def __init__(self):
        super().__init__(9)
        gym.utils.EzPickle.__init__(self)


LIVE_ENV_PIPES = {
    "list": lambda env: VectorStepper([env]),
    "factory": lambda env: VectorStepper(lambda: env),
    "single": lambda env: single_stepper([env]),
    "block": lambda env: GymTransformBlock(None)([env]),
    "cached": lambda env: GymStepper(IterableWrapper([env]).in_memory_cache().cycle()),
}


@pytest.mark.parametrize("kind", LIVE_ENV_PIPES)
def test_a_copy_keeps_the_changes_to_a_live_env(kind):
    env = gym.wrappers.TimeLimit(Rebuilt(), 5)
    env.unwrapped.reward = 7
    copied = pickle.loads(pickle.dumps(LIVE_ENV_PIPES[kind](env)))
    assert collect(itertools.islice(copied, 2)).reward.unique().tolist() == [7]


def test_a_spawned_worker_keeps_the_changes_to_a_live_env():
    env = gym.make("InvertedPendulum-v5", reset_noise_scale=0.0)
    env.unwrapped.init_qpos[0] = 0.5
    loader = torch.utils.data.DataLoader(
        VectorStepper([env], n=1), None, num_workers=1, multiprocessing_context="spawn"
    )
    assert collect(loader).state.tolist() == [[0.5, 0, 0, 0]]


def test_a_live_env_whose_changes_cannot_be_copied_is_refused():
    env = Rebuilt()
    env.lock = threading.Lock()
    with pytest.raises(TypeError, match="factories"):
        pickle.dumps(VectorStepper([env]))
