"""Under the real Stable-Baselines3, with its own buffers as the oracle."""

import functools
import os
import pickle
import shutil
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pixel_envs import Noise, pixels
from processes import start
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers as own
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toy_envs import Count, count

import fastrl_lite
from fastrl_lite import NothingToSample, StepBatch, VectorStepper
from fastrl_lite.interop.sb3 import ReplayBuffer

BOX = spaces.Box(-1, 1, (3,), np.float32)
WIDE_ACTIONS = spaces.Box(-2, 4, (2,), np.float64)
PARTS = spaces.Dict(goal=BOX, hand=spaces.Discrete(4), lamps=spaces.MultiBinary(2), pose=spaces.Box(0, 9, (2,), float))


def noisy(observation_space, action_space=None, n_envs=3):
    """Each env has its own length, and its episodes terminate and are truncated in turn."""
    copies = (pickle.loads(pickle.dumps((observation_space, action_space))) for _ in range(n_envs))
    return DummyVecEnv([functools.partial(Noise, *copy, length=3 + env) for env, copy in enumerate(copies)])


def cartpoles(n_envs=1):
    return DummyVecEnv([lambda: gym.make("CartPole-v1", max_episode_steps=15)] * n_envs)


def make_model(env, algorithm=DQN, buffer=ReplayBuffer, options=None, **settings):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    settings = {"buffer_size": 100, "learning_starts": 60, "batch_size": 16, "train_freq": 4, "seed": 0} | settings
    return algorithm(
        policy,
        env,
        replay_buffer_class=buffer,
        replay_buffer_kwargs=options,
        policy_kwargs={"net_arch": [8]},
        **settings,
    )


def draw(buffer, env=None, size=400):
    np.random.seed(1)
    return buffer.sample(size, env=env)


def assert_same_samples(ours, theirs, **tolerance):
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours._asdict(), theirs._asdict(), **tolerance or {"rtol": 0, "atol": 0})


def assert_whole_episodes(rows):
    """Each episode's rows count their steps and rewards, and lead from one to the next."""
    for episode in rows.episode_id.unique():
        steps = rows[rows.episode_id == episode]
        assert steps.step_n.tolist() == list(range(1, len(steps) + 1)) and len(steps.env_id.unique()) == 1
        assert torch.equal(steps.next_state[:-1], steps.state[1:])
        assert not (steps.terminated | steps.truncated)[:-1].any()
        torch.testing.assert_close(steps.total_reward, steps.reward.cumsum(0))


CASES = {
    "time limits": (DQN, cartpoles, {}),
    "several envs": (DQN, lambda: cartpoles(3), {}),
    "time limits as ends": (DQN, lambda: noisy(BOX), {"handle_timeout_termination": False}),
    "Discrete": (DQN, lambda: noisy(spaces.Discrete(5)), {}),
    "MultiDiscrete": (DQN, lambda: noisy(spaces.MultiDiscrete([3, 4])), {}),
    "Dict": (SAC, lambda: noisy(PARTS, WIDE_ACTIONS), {}),
    "scaled actions": (TD3, lambda: noisy(BOX, WIDE_ACTIONS), {}),
    "VecNormalize": (SAC, lambda: VecNormalize(noisy(BOX, WIDE_ACTIONS), clip_obs=1.2, clip_reward=1), {}),
    "normalized Dict": (DQN, lambda: VecNormalize(noisy(PARTS), norm_obs_keys=["goal", "pose"]), {}),
    "pictures": (DQN, lambda: noisy(pixels(12, 10, 3)), {}),
    "stacks": (DQN, lambda: VecFrameStack(noisy(pixels(12, 10, 1)), 4), {"frames": "dedupe"}),
    "compressed": (DQN, lambda: VecFrameStack(noisy(pixels(12, 10, 1)), 4), {"frames": "compress"}),
}


@pytest.mark.parametrize("case", CASES)
def test_one_seed_gives_the_same_transitions_samples_and_weights(case):
    algorithm, make_env, options = CASES[case]
    their_options = {name: value for name, value in options.items() if name != "frames"}
    theirs = make_model(make_env(), algorithm, None, their_options).learn(140)
    ours = make_model(make_env(), algorithm, options=options).learn(140)
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict(), rtol=0, atol=0)
    mine, other = ours.replay_buffer, theirs.replay_buffer
    assert_same_samples(draw(mine, ours.get_vec_normalize_env()), draw(other, theirs.get_vec_normalize_env()))
    assert (mine.pos, mine.full, mine.size(), mine.buffer_size) == (other.pos, True, other.size(), other.buffer_size)

    def assert_holds(column, array):
        if isinstance(array, dict):
            return [assert_holds(column[key], part) for key, part in array.items()]
        oldest_first = np.roll(array, -other.pos, axis=0)
        np.testing.assert_array_equal(column.numpy().astype(array.dtype).reshape(array.shape), oldest_first)

    rows = mine.buffer[:]
    assert_holds(rows.state, other.observations)
    assert_holds(rows.next_state, other.next_observations)
    assert_holds(rows.action, other.actions)
    assert_holds(rows.reward, other.rewards)
    assert_holds(rows.terminated | rows.truncated, other.dones)
    assert rows.truncated.any() and rows.terminated.any() and torch.equal(rows.discount == 0, rows.terminated)
    if other.handle_timeout_termination:
        assert_holds(rows.truncated, other.timeouts)


def test_its_rows_are_those_of_a_stepper():
    envs = [count([3, 2], "terminated"), count(4, "truncated")]
    buffer = ReplayBuffer(100, Count.observation_space, Count.action_space, n_envs=2)
    vector = DummyVecEnv(envs)
    state = vector.reset()
    for _ in range(10):
        following, reward, done, infos = vector.step(np.array([7, 7]))
        final = np.array([info.get("terminal_observation", one) for info, one in zip(infos, following)])
        buffer.add(state, final, np.array([7, 7]), reward, done, infos)
        state = following
    rows, expected = (
        buffer.buffer[:],
        StepBatch.cat(VectorStepper(envs, lambda state: torch.full((len(state),), 7), n=20)),
    )
    assert rows.list_leaves() == expected.list_leaves()
    torch.testing.assert_close(dict(rows.drop("episode_id")), dict(expected.drop("episode_id")))
    assert_whole_episodes(rows)


@pytest.mark.parametrize("case", ["time limits", "several envs", "time limits as ends", "VecNormalize", "compressed"])
@pytest.mark.parametrize("steps", [48, 140])
def test_n_step_samples_agree_with_its_own(case, steps):
    algorithm, make_env, options = CASES[case]
    options = options | {"n_steps": 3, "gamma": 0.9}
    their_options = {name: value for name, value in options.items() if name != "frames"}
    theirs = make_model(make_env(), algorithm, own.NStepReplayBuffer, their_options, learning_starts=999).learn(steps)
    ours = make_model(make_env(), algorithm, options=options, learning_starts=999, gamma=0.9).learn(steps)
    samples = [draw(model.replay_buffer, model.get_vec_normalize_env()) for model in (ours, theirs)]
    assert_same_samples(*samples, rtol=1e-5, atol=1e-6)
    assert len(samples[0].discounts.unique()) == 3
    ours.train(1, 16)


@pytest.mark.parametrize("space", [BOX, PARTS])
def test_samples_go_to_the_device(space):
    buffer = make_model(noisy(space), options={"n_steps": 2, "gamma": 0.5}, gamma=0.5).learn(12).replay_buffer
    buffer.device = torch.device("meta")  # as `load_replay_buffer` sets it
    assert all(tensor.is_meta for tensor in torch.utils._pytree.tree_leaves(buffer.sample(4)))


@pytest.mark.filterwarnings("ignore:.*is ignored")  # newer releases of Stable-Baselines3 warn of the second
@pytest.mark.parametrize(("options", "settings"), [({"n_steps": 3, "gamma": 0.9}, {}), ({}, {"n_steps": 3})])
def test_a_model_with_another_gamma_or_n_steps_is_refused(options, settings):
    model = make_model(cartpoles(2), options=options, **settings)
    with pytest.raises(ValueError, match="replay_buffer_kwargs"):
        model.learn(4)
    assert len(model.replay_buffer.buffer) == 0


def test_n_steps_take_dict_observations():
    model = make_model(noisy(PARTS), options={"n_steps": 2, "gamma": 0.5}, gamma=0.5).learn(80)
    samples, rows = draw(model.replay_buffer), model.replay_buffer.buffer[:]
    merged = StepBatch.cat(fastrl_lite.NStepper([rows], 2).firstlast(0.5))
    expected = {(*row.state["goal"].tolist(), *row.next_state["goal"].tolist(), row.reward.item()) for row in merged}
    found = torch.cat([samples.observations["goal"], samples.next_observations["goal"], samples.rewards], dim=1)
    assert set(map(tuple, found.tolist())) <= expected


def test_a_reset_between_calls_of_learn_starts_new_episodes():
    model = make_model(cartpoles(2), learning_starts=999).learn(8)
    model.learn(8, reset_num_timesteps=False)
    assert model.replay_buffer.buffer["step_n"].max() == 8
    rows = model.learn(8).replay_buffer.buffer[:]
    assert rows.step_n[16:18].tolist() == [1, 1]
    assert_whole_episodes(rows)


class Subclass(ReplayBuffer):
    def add(self, *arguments):
        super().add(*arguments)


@pytest.mark.parametrize("buffer", [ReplayBuffer, Subclass])
def test_a_reset_to_the_same_observation_starts_new_episodes(buffer, tmp_path):
    def make_env():
        return gym.wrappers.TransformObservation(Count(99), lambda _: np.zeros(3, np.float32), BOX)

    model = make_model(DummyVecEnv([make_env]), buffer=buffer, learning_starts=999).learn(4)
    model.learn(4, reset_num_timesteps=False).learn(4)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")
    for force_reset in (False, True):
        loaded = DQN.load(tmp_path / "model", model.env, force_reset=force_reset)
        loaded.load_replay_buffer(tmp_path / "rows")
        rows = loaded.learn(4, reset_num_timesteps=False).replay_buffer.buffer[:]
        lengths = [8, 4, 4] if force_reset else [8, 8]
        assert rows.step_n.tolist() == [step + 1 for length in lengths for step in range(length)]
        assert_whole_episodes(rows)


def test_a_cleanrl_script_needs_only_another_import():
    envs = gym.make_vec("Pendulum-v1", 2, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=5)
    envs.single_observation_space.dtype = np.float32
    arguments = 100, envs.single_observation_space, envs.single_action_space, "cpu"
    ours, theirs = (kind(*arguments, 2, handle_timeout_termination=False) for kind in (ReplayBuffer, own.ReplayBuffer))
    obs, _ = envs.reset(seed=0)
    for _ in range(12):
        actions = envs.action_space.sample()
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        real_next_obs = np.stack(infos["final_obs"]) if truncations.any() else next_obs
        for buffer in (ours, theirs):
            buffer.add(obs, real_next_obs, actions, rewards, terminations, infos)
        obs = next_obs
    assert_same_samples(draw(ours), draw(theirs))
    assert ours.buffer["step_n"].max() == 5
    assert_whole_episodes(ours.buffer[:])
    with pytest.raises(TypeError, match="handle_timeout_termination"):
        ReplayBuffer(*arguments, 2).add(obs, obs, actions, rewards, terminations, infos)


def test_a_cleanrl_time_limit_ends_an_episode_whose_reset_gives_the_same_observation():
    envs = gym.make_vec(
        "FrozenLake-v1", 2, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=3, is_slippery=False
    )
    spaces = envs.single_observation_space, envs.single_action_space
    buffer = ReplayBuffer(100, *spaces, "cpu", 2, handle_timeout_termination=False)
    (obs, _), left = envs.reset(seed=0), np.zeros(2, int)
    for _ in range(7):
        next_obs, rewards, terminations, _, infos = envs.step(left)
        buffer.add(obs, next_obs, left, rewards, terminations, infos)
    assert buffer.buffer["step_n"][::2].tolist() == [1, 2, 3, 1, 2, 3, 1] and not buffer.sample(50).dones.any()
    assert_whole_episodes(buffer.buffer[:])


def test_redis_gives_the_same_samples(redis_server):
    theirs = make_model(cartpoles(2), buffer=None).learn(140)
    ours = make_model(cartpoles(2), options={"location": redis_server.url()}).learn(140)
    assert_same_samples(draw(ours.replay_buffer), draw(theirs.replay_buffer))
    with pytest.warns(UserWarning, match="load_replay_buffer"):
        loaded = pickle.loads(pickle.dumps(ours.replay_buffer))
    assert_same_samples(draw(loaded), draw(theirs.replay_buffer))


class Kill(BaseCallback):
    def _on_step(self):
        if self.n_calls == 26:
            os.kill(os.getpid(), signal.SIGKILL)
        return True


@pytest.mark.parametrize("frames", [None, "compress"])
def test_a_killed_run_goes_on_with_its_rows(tmp_path, frames):
    options = {"location": tmp_path / "rows", "frames": frames, "n_steps": 3, "gamma": 0.99}

    def first_run():
        model = make_model(cartpoles(3), options=options, buffer_size=200)
        model.save(tmp_path / "model")
        model.learn(1000, Kill())

    child = start(first_run)
    child.join()
    assert child.exitcode == -signal.SIGKILL
    unbroken = make_model(cartpoles(3), options=options | {"location": None}, buffer_size=200)
    expected = unbroken.learn(1000, lambda *_: len(unbroken.replay_buffer.buffer) < 75).replay_buffer.buffer[:]

    model = DQN.load(tmp_path / "model", cartpoles(2), seed=9)  # 200 rounds to another capacity for two envs
    buffer = model.replay_buffer.buffer
    assert list(buffer[:].drop("episode_id", "proc_id")) == list(expected.drop("episode_id", "proc_id"))
    model.learn(80, reset_num_timesteps=False)
    assert len(buffer) == 75 + 80
    assert_whole_episodes(buffer[:])
    # No window runs from an episode that the kill cut into the new run.
    samples = draw(model.replay_buffer, size=2000)
    is_old = (samples.observations[:, None] == expected.state).all(2).any(1)
    assert is_old.any() and (samples.next_observations[is_old, None] == expected.next_state).all(2).any(1).all()
    assert len(fastrl_lite.ReplayBuffer.open(tmp_path / "rows").sample(5)) == 5


@pytest.mark.parametrize("in_directory", [False, True])
@pytest.mark.parametrize("frames", [None, "dedupe"])
def test_save_replay_buffer_keeps_the_rows_and_their_episodes(tmp_path, in_directory, frames):
    location = tmp_path / "rows" if in_directory else None
    model = make_model(cartpoles(2), options={"location": location, "frames": frames}).learn(40)
    saved, samples = list(model.replay_buffer.buffer), draw(model.replay_buffer)
    model.save_replay_buffer(tmp_path / "saved.pkl")
    model.load_replay_buffer(tmp_path / "saved.pkl")
    assert list(model.replay_buffer.buffer) == saved
    assert_same_samples(draw(model.replay_buffer), samples)
    rows = model.learn(40, reset_num_timesteps=False).replay_buffer.buffer[:]
    assert_whole_episodes(rows)
    assert rows.step_n[40:42].max() > 1
    if in_directory:
        for is_there in (True, False):
            assert not is_there or list(fastrl_lite.ReplayBuffer.open(location)) == list(rows)
            with pytest.warns(UserWarning, match="load_replay_buffer"):
                model.load_replay_buffer(tmp_path / "saved.pkl")
            assert list(model.replay_buffer.buffer) == saved and model.replay_buffer.buffer.location is None
            shutil.rmtree(location, ignore_errors=True)


def test_a_model_loads_without_its_directory(tmp_path):
    make_model(cartpoles(), options={"location": tmp_path / "rows"}).save(tmp_path / "model")
    shutil.rmtree(tmp_path / "rows")
    assert DQN.load(tmp_path / "model", replay_buffer_kwargs={}).replay_buffer.buffer.location is None
    assert not (tmp_path / "rows").exists()


def test_merged_rows_of_a_stepper_give_right_targets(tmp_path):
    with fastrl_lite.ReplayBuffer(100, tmp_path) as stored:
        VectorStepper([count(4)], n=4, terminate_on_truncation=True).nstep(3).firstlast(0.5).sink(stored).run()
    arguments = 100, Count.observation_space, Count.action_space
    for gamma in (None, 0.9):
        with pytest.raises(ValueError, match="gamma"):
            ReplayBuffer(*arguments, location=tmp_path, gamma=gamma)
    samples = draw(ReplayBuffer(*arguments, location=tmp_path, gamma=0.5))
    targets = samples.rewards[:, 0] + ((1 - samples.dones) * samples.discounts)[:, 0] * samples.next_observations
    assert set(zip(samples.observations.tolist(), targets.tolist())) == {(0, 3.125), (1, 5), (2, 6), (3, 6)}


@pytest.mark.parametrize(
    "options",
    [
        {"n_sampled_goal": 4},
        {"goal_selection_strategy": "future"},
        {"copy_info_dict": True},
        {"optimize_memory_usage": True},
        {"n_steps": 3},
        {"n_steps": 0},
        {"gamma": 2},
        {"frames": "zip"},
        {"observation_space": spaces.Tuple([BOX])},
        {"observation_space": spaces.Dict(inner=PARTS)},
        {"action_space": PARTS},
    ],
    ids=str,
)
def test_what_it_cannot_serve_is_refused_by_name(options, tmp_path):
    arguments = {"observation_space": BOX, "action_space": BOX, "location": tmp_path / "rows"} | options
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ReplayBuffer(10, **arguments)
    assert not (tmp_path / "rows").exists()


def test_misuse_is_refused_and_stores_nothing(tmp_path):
    buffer = ReplayBuffer(10, BOX, BOX, location=tmp_path)
    zeros, step = np.zeros((1, 3), np.float32), ([False], [{}])
    with pytest.raises(NothingToSample):
        buffer.sample(1)
    with pytest.raises(ValueError, match="reward"):
        buffer.add(zeros, zeros, zeros, [np.nan], *step)
    with pytest.raises(ValueError, match="shape"):
        buffer.add(zeros, zeros[:, :2], zeros, [1], *step)
    buffer.add(zeros, zeros, zeros, [1], *step)
    assert (buffer.size(), buffer.full, buffer.buffer["total_reward"].tolist()) == (1, False, [1])
    with pytest.raises(ValueError, match="batch_size"):
        buffer.sample(0)
    with pytest.raises(AttributeError, match="next_state"):
        _ = buffer.next_observations
    with pytest.raises(ValueError, match="buffer_size"):
        ReplayBuffer(20, BOX, BOX, location=tmp_path)
    with pytest.raises(ValueError, match=r"location.*action"):
        ReplayBuffer(10, BOX, WIDE_ACTIONS, location=tmp_path)
    buffer.reset()
    assert (buffer.pos, len(buffer.buffer)) == (0, 0)


def learns(model, env_id, goal, stages, steps):
    """Whether the greedy policy's mean return reaches `goal` after any of these stages."""
    envs = DummyVecEnv([lambda: Monitor(gym.make(env_id, max_episode_steps=200))] * 5)
    envs.seed(0)
    for _ in range(stages):
        model.learn(steps, reset_num_timesteps=False)
        if evaluate_policy(model, envs, n_eval_episodes=5)[0] >= goal:
            return True
    return False


def test_dqn_learns_cartpole(tmp_path):
    model = DQN(
        "MlpPolicy",
        DummyVecEnv([lambda: gym.make("CartPole-v1")] * 8),
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"location": tmp_path, "n_steps": 5, "gamma": 0.99},
        buffer_size=20_000,
        learning_rate=2e-3,
        batch_size=128,
        train_freq=1,
        target_update_interval=200,
        exploration_initial_eps=0.2,
        exploration_final_eps=0.2,
        seed=0,
    )
    assert learns(model, "CartPole-v1", 150, stages=20, steps=2000)  # random actions get 22


def test_sac_learns_pendulum():
    model = SAC(
        "MlpPolicy",
        DummyVecEnv([lambda: gym.make("Pendulum-v1")] * 8),
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"n_steps": 3, "gamma": 0.95},
        buffer_size=30_000,
        learning_rate=5e-3,
        batch_size=128,
        gamma=0.95,
        tau=0.05,
        ent_coef=0.1,
        policy_kwargs={"net_arch": [64, 64], "n_critics": 1},
        seed=0,
    )
    assert learns(model, "Pendulum-v1", -400, stages=12, steps=2000)  # random actions get -1,200
