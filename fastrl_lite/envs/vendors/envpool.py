"""Seeding an EnvPool, which takes its seeds when it is made and ignores those of `reset`."""

import sys
import warnings
from typing import Any

import gymnasium as gym

from fastrl_lite._seeding import copy_seed
from fastrl_lite.envs.kinds import AnyEnv, GymEnv


def with_own_seeds(env: AnyEnv, copy: tuple[int, ...]) -> AnyEnv:
    """What a factory has just made, with any pool in it made again so that it repeats no other copy of itself.

    `copy` tells the copies apart. The first, which is all zeros, keeps the seeds that the factory chose.
    """
    pool = getattr(env, "unwrapped", env)
    if not any(copy) or not _is_pool(pool):
        return env
    if env is pool:
        return _made_again(pool, copy)
    layer: Any = env
    while isinstance(layer, gym.vector.VectorWrapper | gym.Wrapper):
        if layer.env is pool:
            layer.env = _made_again(pool, copy)
            return env
        layer = layer.env
    warnings.warn(
        f"the EnvPool inside {env} cannot be seeded from outside, so copies of it may repeat each other. "
        "Have the factory pass envpool.make a seed that differs at each call.",
        stacklevel=2,
    )
    return env


def _is_pool(env: object) -> bool:
    module = sys.modules.get("envpool.python.envpool")  # if it was never imported, there is no such env
    return module is not None and isinstance(env, module.EnvPoolMixin)


def _made_again(pool: Any, copy: tuple[int, ...]) -> GymEnv:
    config = pool.spec.config
    seeds: dict[str, object] = {"seed": copy_seed(config.seed, copy)}
    if getattr(config, "env_seed", None):  # one for each env, which then count instead
        seeds["env_seed"] = [copy_seed(seed, copy) for seed in config.env_seed]
    fresh = type(pool)(type(pool.spec)(config._replace(**seeds)))
    vars(fresh).update(vars(pool) | vars(fresh))  # options that are not in its config, such as the render mode
    pool.close()
    return fresh
