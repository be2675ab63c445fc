"""Making envs from ids, tasks and factories."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs import registration

from fastrl_lite._optional import require
from fastrl_lite.datapipes.map import MapDataPipe
from fastrl_lite.datapipes.pipe import Local, Portable, torch_is_traversing

LIVE = (gym.Env, gym.vector.VectorEnv)


class Task(NamedTuple):
    """A registered env. It carries its spec, since a spawned worker has not seen the parent's registrations."""

    spec: registration.EnvSpec
    kwargs: dict[str, Any]

    def __call__(self) -> gym.Env:
        return gym.make(self.spec, **self.kwargs)

    @property
    def has_vector_form(self) -> bool:
        return self.spec.vector_entry_point is not None and not self.spec.additional_wrappers

    def vector_form(self, num_envs: int) -> gym.vector.VectorEnv:
        return gym.make_vec(self.spec, num_envs, "vector_entry_point", **self.kwargs)


def resolve(source: Any) -> Any:
    """An env or a factory for `source`. An unknown id fails here, and nothing is made yet."""
    if isinstance(source, registration.EnvSpec):
        return Task(source, {})
    if isinstance(source, str):
        return Task(_find_spec(source), {})
    if isinstance(source, Mapping):
        if not isinstance(source.get("id"), str) or not isinstance(source.get("kwargs") or {}, Mapping):
            raise ValueError(f"a task needs an env 'id', and may have a dict of 'kwargs'; this one is {source!r}")
        return Task(_find_spec(source["id"]), dict(source.get("kwargs") or {}))
    if isinstance(source, LIVE) or callable(source):
        return source
    raise TypeError(f"envs come from an id, a factory, an env or a task dict, not from {source!r}")


def make_env(source: Any) -> Any:
    source = resolve(source)
    env = source if isinstance(source, LIVE) else source()
    if not isinstance(env, LIVE):
        raise TypeError(f"the env factory {source!r} returned a {type(env).__name__}, not a Gymnasium env")
    return env


def _find_spec(env_id: str) -> registration.EnvSpec:
    module, _, name = env_id.rpartition(":")
    if name.startswith("ALE/") or "NoFrameskip-" in name:
        require("ale_py", "atari")  # importing it registers its envs
    try:
        if module:
            importlib.import_module(module)
        namespace, base, version = registration.parse_env_id(name)
        if version is None:
            version = registration.find_highest_version(namespace, base)
        return gym.spec(registration.get_env_id(namespace, base, version))
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise ValueError(f"unknown env id {env_id!r}: {error}") from None


class GymTypeTransform:
    """Makes an env from an id, a factory, an env, or a task `{"id": ..., "kwargs": {...}}`."""

    def __new__(cls, *source: Any) -> Any:
        return make_env(*source) if source else super().__new__(cls)

    def __call__(self, source: Any) -> gym.Env:
        return make_env(source)


class Deferred(functools.partial):
    """An env that is not made until the worker that owns it asks."""


class TypeTransformer(MapDataPipe):
    """Applies `type_tfms`, in turn and once, to each item of an indexed pipe."""

    def __init__(self, datapipe: Any, type_tfms: Iterable[Callable[..., Any]] | Callable[..., Any] | None) -> None:
        if not (hasattr(datapipe, "__getitem__") and hasattr(datapipe, "__len__")) or isinstance(datapipe, str):
            raise TypeError(f"datapipe must be a MapDataPipe or a list, not a {type(datapipe).__name__}")
        self.datapipe = datapipe
        self._transforms = Portable(as_functions("type_tfms", type_tfms))
        self._made = Local(items={}, deferring=False)

    @property
    def type_tfms(self) -> list[Callable[..., Any]]:
        return self._transforms.value

    def __len__(self) -> int:
        return len(self.datapipe)

    def __getitem__(self, index: int) -> Any:
        if self._made.deferring and index not in self._made.items:
            return self._made.items.setdefault(index, Deferred(self._transform, index))
        if index not in self._made.items:
            self._made.items[index] = self._transform(index)
        return self._made.items[index]

    def __getstate__(self) -> dict[str, Any]:
        # Its source holds factories, which torch cannot list by pickling if they are lambdas.
        return {} if torch_is_traversing() else dict(super().__getstate__())

    def _transform(self, index: int) -> Any:
        item = self.datapipe[index]
        for transform in self.type_tfms:
            item = transform(item)
        return item

    def _made_envs(self) -> list[Any]:
        made = self._made.items.items()
        return [env for index, env in made if isinstance(env, LIVE) and not isinstance(self.datapipe[index], LIVE)]


def as_functions(name: str, functions: Any) -> list[Callable[..., Any]]:
    found = [] if functions is None else list(functions) if isinstance(functions, Iterable) else [functions]
    if not all(map(callable, found)):
        raise TypeError(f"{name} must be a list of callables, not {functions!r}")
    return [f() if isinstance(f, type) and issubclass(f, GymTypeTransform) else f for f in found]
