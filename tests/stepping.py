"""The same envs through each kind of stepper."""

import functools

import gymnasium as gym
from gymnasium.vector import AutoresetMode
from toy_envs import single_stepper

from fastrl_lite import VectorStepper

MODES = {"next step": AutoresetMode.NEXT_STEP, "same step": AutoresetMode.SAME_STEP, "disabled": AutoresetMode.DISABLED}
KINDS = ["single", "list", *MODES]


def make_stepper(kind, envs, agent=None, **options):
    """An endless stepper. A vector env stays whole in the first of any workers."""
    if kind == "single":
        return single_stepper(envs, None, agent, **options)
    if kind == "list":
        return VectorStepper(envs, agent, **options)
    return VectorStepper(
        functools.partial(gym.vector.SyncVectorEnv, envs, autoreset_mode=MODES[kind]), agent, **options
    )


def nested(make_env):
    """A factory of the same env, with its observation `x` given as `{"at": x, "rest": (-x,)}`."""

    def make():
        env = make_env()
        part = env.observation_space
        space = gym.spaces.Dict({"at": part, "rest": gym.spaces.Tuple([part])})
        return gym.wrappers.TransformObservation(env, lambda x: {"at": x, "rest": (-x,)}, space)

    return make
