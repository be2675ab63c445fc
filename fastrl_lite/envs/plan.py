"""What the `envs` argument of `VectorStepper` means."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping

import gymnasium as gym

from fastrl_lite.datapipes.iter import MapToIterConverter
from fastrl_lite.datapipes.map import MapDataPipe
from fastrl_lite.envs.factory import AnyEnv, EnvOrFactory, Task, resolve

HOW_TO_DIVIDE = "pass an id with num_envs, a list of ids or factories, or num_envs and a factory that takes num_envs"


class EnvPlan:
    """`sources` has an entry for each env, or one for a whole vector env. Nothing is made yet."""

    def __init__(self, envs: object, num_envs: int | None) -> None:
        self._make_vector: Callable[..., AnyEnv] | None = None  # of any number of envs
        if isinstance(envs, MapDataPipe) and not isinstance(envs, Iterable):
            envs = MapToIterConverter(envs)
        if isinstance(envs, Iterable) and not isinstance(envs, str | Mapping | gym.Env):
            self.sources = _listed(envs)
            found = len(self.sources)
        elif isinstance(source := resolve(envs), AnyEnv):
            self.sources = [source]
            found = source.num_envs if isinstance(source, gym.vector.VectorEnv) else 1
        else:
            found = num_envs or 1
            self.sources = [source] * found
            if isinstance(source, Task):
                self._make_vector = source.vector_form if source.has_vector_form else None
            elif num_envs is not None and "num_envs" in inspect.signature(source).parameters:
                self._make_vector = source
        if num_envs not in (None, found):
            raise ValueError(f"num_envs is {num_envs}, but envs holds {found}")

    @property
    def has_vector_form(self) -> bool:
        return self._make_vector is not None

    def source_of(self, env_id: int, own_envs: int) -> EnvOrFactory:
        """What makes this env; or, if there is a vector form, all of a worker's `own_envs` at once."""
        if self._make_vector is None:
            return self.sources[env_id]
        return functools.partial(self._make_vector, num_envs=own_envs)

    def check_divisible(self) -> None:
        if isinstance(self.sources[0], gym.vector.VectorEnv):
            raise ValueError(f"a live VectorEnv cannot be divided among workers: {HOW_TO_DIVIDE}")


def _listed(envs: Iterable[object]) -> list[EnvOrFactory]:
    sources = list(map(resolve, envs))
    if not sources:
        raise ValueError("envs is empty")
    live = [id(env) for env in sources if isinstance(env, gym.Env)]
    if len(set(live)) < len(live):
        raise ValueError("envs holds the same env twice; pass ids or factories, so that each is its own")
    return sources
