"""Our buffer under Stable-Baselines3, against its own in memory."""

import functools
import tempfile
from collections.abc import Iterator

import ale_py
import gymnasium as gym
import numpy as np
from harness import OURS, Result, race, result, timed
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from fastrl_lite.interop.sb3 import ReplayBuffer

gym.register_envs(ale_py)
SB3 = "Stable-Baselines3"


def add_and_sample() -> Iterator[Result]:
    """What SAC asks of its buffer at each step of HalfCheetah. Both buffers are full."""
    capacity, rng = 100_000, np.random.default_rng(0)
    spaces = gym.spaces.Box(-np.inf, np.inf, (17,), np.float64), gym.spaces.Box(-1, 1, (6,), np.float32)
    states, action = list(rng.normal(size=(1001, 1, 17))), rng.uniform(-1, 1, (1, 6)).astype(np.float32)
    reward, ends = np.ones(1, np.float32), [np.array([step == 999]) for step in range(1000)]
    episode = [
        (state, following, action, reward, done, [{"TimeLimit.truncated": done.item()}])
        for state, following, done in zip(states, states[1:], ends)
    ]

    def play(buffer: SB3Buffer) -> None:
        for step in episode:
            buffer.add(*step)
            buffer.sample(256)

    with tempfile.TemporaryDirectory() as directory:
        ours, theirs = ReplayBuffer(capacity, *spaces, "cpu", location=directory), SB3Buffer(capacity, *spaces, "cpu")
        for step in episode * (capacity // len(episode)):
            ours.add(*step)
            theirs.add(*step)
        rivals = {
            name: functools.partial(timed, functools.partial(play, buffer), len(episode))
            for name, buffer in ((OURS, ours), (SB3, theirs))
        }
        yield from race("add, and sample 256, under SAC, in a directory", "steps/s", rivals, {SB3: 1.5}, rounds=15)
        ours.buffer.delete()


def breakout() -> Iterator[Result]:
    """DQN with its defaults: a batch of 32 every four steps. The memory is that of the rows played here."""
    capacity, steps = 100_000, 24

    def make_model(**options: object) -> DQN:
        env = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=0), 4)
        return DQN("CnnPolicy", env, buffer_size=capacity, learning_starts=1000, seed=0, device="cpu", **options).learn(
            1000
        )

    ours = make_model(replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"frames": "compress"})
    theirs = make_model()
    rivals = {
        name: functools.partial(timed, functools.partial(model.learn, steps, reset_num_timesteps=False), steps)
        for name, model in ((OURS, ours), (SB3, theirs))
    }
    yield from race('DQN on Breakout, "compress"', "steps/s", rivals, {SB3: 0.9}, rounds=11)

    state, own = ours.replay_buffer.buffer.state_dict(), vars(theirs.replay_buffer).values()
    held = state["records"].nbytes + sum(piece.nbytes for *_, piece in state["frames"])
    their_row = sum(array.nbytes for array in own if isinstance(array, np.ndarray)) / capacity
    row = round(held / len(state["records"]))
    yield result('hold Breakout under DQN, "compress"', "bytes a row", row, at_most=int(their_row / 20))
