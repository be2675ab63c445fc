"""Interpreting the `envs` argument of `VectorStepper`."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing

from fastrl_lite._holders import Local
from fastrl_lite.agents.calling import parameters_of
from fastrl_lite.datapipes.iter import MapToIterConverter
from fastrl_lite.datapipes.map import MapDataPipe
from fastrl_lite.envs.factory import EnvOrFactory, Task, make_env, resolve
from fastrl_lite.envs.kinds import AnyEnv, is_env
from fastrl_lite.envs.spaces import EnvSpaces, StateFormat, spaces_of
from fastrl_lite.envs.vendors.simulators import as_vector_env

HOW_TO_DIVIDE = "pass an id with num_envs, a list of ids or factories, or num_envs and a factory that takes num_envs"
NEEDS_SINGLE_ENVS = "processes divides single envs or games: pass a list of those, or leave out processes"


class EnvPlan:
    """How to make each env, or one whole vector env. `sources` lists them, and nothing is made yet."""

    def __init__(self, envs: object, num_envs: int | None) -> None:
        self._make_vector: Callable[..., AnyEnv] | None = None  # of any number of envs
        self._early: Local[dict[int, AnyEnv]] = Local(dict)  # the first env if it was made for its spaces, by process
        if isinstance(envs, MapDataPipe) and not isinstance(envs, Iterable):
            envs = MapToIterConverter(envs)
        if isinstance(envs, Iterable) and not (isinstance(envs, str | Mapping) or is_env(envs)):
            self.sources = _listed(envs)
            found = len(self.sources)
        elif is_env(source := resolve(envs)):
            self.sources = [source]
            vector = as_vector_env(source)
            found = 1 if vector is None else vector.num_envs
        else:
            assert callable(source)
            found = num_envs or 1
            self.sources = [source] * found
            if isinstance(source, Task):
                self._make_vector = source.vector_form if source.has_vector_form else None
            elif num_envs is not None and "num_envs" in parameters_of(source):
                self._make_vector = source
        if num_envs not in (None, found):
            raise ValueError(f"num_envs is {num_envs}, but envs holds {found}")

    @property
    def has_vector_form(self) -> bool:
        return self._make_vector is not None

    def use_single_envs(self) -> None:
        """Do without the vector form, or raise if single envs would not be the same task."""
        first = self.sources[0]
        is_task = isinstance(first, Task) and first.spec.entry_point is not None and not first.is_atari
        if as_vector_env(first) is not None or (self._make_vector is not None and not is_task):
            raise ValueError(f"envs gives a vector env, and {NEEDS_SINGLE_ENVS}")
        self._make_vector = None

    def source_of(self, env_id: int, own_envs: int) -> EnvOrFactory:
        """What makes this env; or, if there is a vector form, all of a worker's `own_envs` at once."""
        is_same_env = env_id == 0 and (self._make_vector is None or own_envs == len(self.sources))
        if is_same_env and os.getpid() in self._early.value:
            return functools.partial(self._early.value.pop, os.getpid())
        if self._make_vector is None:
            return self.sources[env_id]
        return functools.partial(self._make_vector, num_envs=own_envs)

    def find_spaces(self, state_format: StateFormat) -> EnvSpaces:
        """Find the spaces before any env is open. The env made for it is reused: a simulator may allow only one."""
        first = self.sources[0]
        if is_env(first):
            return spaces_of(first, state_format)
        if isinstance(first, Task) and self._make_vector is not None:  # all of its envs may be many, and have threads
            with closing(self._make_vector(num_envs=1)) as env:
                return spaces_of(env, state_format)
        env = self._early.value[os.getpid()] = make_env(self.source_of(0, len(self.sources)))
        return spaces_of(env, state_format)

    def list_examples(self) -> Iterator[EnvOrFactory]:
        """One of each kind of env in it."""
        if self._make_vector is None:
            yield from {id(source): source for source in self.sources}.values()
        else:
            with closing(self._make_vector(num_envs=1)) as env:
                yield env

    def close(self) -> None:
        """Close an env that was made for its spaces and never stepped."""
        env = self._early.value.pop(os.getpid(), None)
        if env is not None:
            env.close()

    def check_divisible(self) -> None:
        if as_vector_env(self.sources[0]) is not None:
            raise ValueError(f"a live VectorEnv cannot be divided among workers: {HOW_TO_DIVIDE}")


def _listed(envs: Iterable[object]) -> list[EnvOrFactory]:
    sources = list(map(resolve, envs))
    if not sources:
        raise ValueError("envs is empty")
    live = [id(env) for env in sources if is_env(env)]
    if len(set(live)) < len(live):
        raise ValueError("envs holds the same env twice; pass ids or factories, so that each is its own")
    return sources
