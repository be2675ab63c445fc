"""Seeding an EnvPool, which takes its seeds when it is made and ignores those of `reset`."""

import sys
from typing import Any

from fastrl_lite._seeding import copy_seed
from fastrl_lite.envs.kinds import AnyEnv, list_wrappers


def find_pool(env: object) -> Any:
    """The EnvPool that `env` is or wraps, or None."""
    module = sys.modules.get("envpool.python.envpool")  # if it was never imported, there is no such env
    pool = getattr(env, "unwrapped", env)
    return pool if module is not None and isinstance(pool, module.EnvPoolMixin) else None


def reseeded(env: AnyEnv, seeds: list[int] | None, copy: tuple[int, ...]) -> AnyEnv:
    """What a factory returned, with the pool in it made again with a seed for each sub-env.

    Without `seeds`, they are derived from the factory's and from `copy`, which tells apart the pools of workers and
    of resumes. The first copy, which is all zeros, keeps the factory's.
    """
    pool = find_pool(env)
    config = pool.spec.config
    if seeds is None:
        if not any(copy):
            return env
        own = getattr(config, "env_seed", None) or range(config.seed, config.seed + config.num_envs)
        seeds = [copy_seed(seed, copy) for seed in own]
    holder = next((wrapper for wrapper in list_wrappers(env) if wrapper.env is pool), None)
    if env is not pool and holder is None:
        raise ValueError(
            f"the EnvPool inside {env} cannot be replaced by one with other seeds, so runs or workers would repeat "
            "each other. Have the factory in envs return the pool bare, or in gymnasium.vector.VectorWrappers."
        )
    if max(seeds) >= 2**31:
        raise ValueError(f"seed must be below 2**31 for an EnvPool, not {max(seeds)}")
    # Releases without `env_seed` add each sub-env's position to `seed`, so near seeds must be moved apart.
    changes = (
        {"seed": seeds[0], "env_seed": seeds} if hasattr(config, "env_seed") else {"seed": copy_seed(seeds[0], ())}
    )
    fresh = type(pool)(type(pool.spec)(config._replace(**changes)))
    vars(fresh).update(vars(pool) | vars(fresh))  # options that are not in its config, such as the render mode
    pool.close()
    if holder is None:
        return fresh
    holder.env = fresh
    return env


def why_not_game_scores(env: object) -> str | None:
    """The option by which an Atari pool's returns are not the scores of whole games, if there is one."""
    config = None if (pool := find_pool(env)) is None else pool.spec.config
    return next((name for name in ("reward_clip", "episodic_life") if getattr(config, name, False)), None)
