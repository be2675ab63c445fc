"""Making envs from ids, tasks and factories."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from fastrl_lite._holders import Local, Portable
from fastrl_lite._optional import require
from fastrl_lite.datapipes.map import MapDataPipe
from fastrl_lite.envs.kinds import AnyEnv, is_env, unwrap_turns
from fastrl_lite.envs.vendors import ale
from fastrl_lite.runtime import plain
from fastrl_lite.runtime.torch_internals import torch_is_traversing

EnvOrFactory = AnyEnv | Callable[..., AnyEnv]
Function = Callable[[Any], object]


@dataclasses.dataclass(frozen=True)
class Task:
    """A registered env. It carries its spec, since a spawned worker has not seen the parent's registrations."""

    spec: registration.EnvSpec
    kwargs: dict[str, Any]

    def __call__(self) -> gym.Env:
        return gym.make(self.spec, **self.kwargs)

    @property
    def has_vector_form(self) -> bool:
        if self.spec.vector_entry_point is None or self.spec.additional_wrappers:
            return False
        # To `gym.make`, -1 means no time limit. A vector form would take it for a limit that has been passed.
        limit = self.kwargs.get("max_episode_steps")
        lifts_limit = limit is not None and limit < 1 and self.spec.max_episode_steps is not None
        return not lifts_limit or self.spec.entry_point is None

    @property
    def is_atari(self) -> bool:
        """Whether its vector form is ALE's, which preprocesses frames as a single env does not."""
        return str(self.spec.vector_entry_point).endswith(":AtariVectorEnv")

    def vector_form(self, num_envs: int) -> gym.vector.VectorEnv:
        # `gym.make` reads these two itself, while `make_vec` would hand them to the env.
        kwargs = {name: value for name, value in self.kwargs.items() if name != "disable_env_checker"}
        limit = kwargs.get("max_episode_steps")
        if limit is None or (limit == -1 and self.spec.max_episode_steps is None):  # as the spec has it
            kwargs.pop("max_episode_steps", None)
        make = functools.partial(gym.make_vec, self.spec, num_envs, "vector_entry_point")
        try:
            if self.is_atari:
                return ale.make_vector(make, self.spec.kwargs | kwargs)
            return make(**kwargs)
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            raise TypeError(
                f"the vector form of {self.spec.id} does not take these kwargs ({error}). "
                "To step single envs, pass a list of tasks in place of num_envs."
            ) from error


def resolve(source: object) -> EnvOrFactory:
    """An env or a factory for `source`. An unknown id fails here, and nothing is made yet."""
    if isinstance(source, registration.EnvSpec):
        return Task(source, {})
    if isinstance(source, str):
        return Task(_find_spec(source), {})
    if isinstance(source, Mapping):
        if not isinstance(source.get("id"), str) or not isinstance(source.get("kwargs") or {}, Mapping):
            raise ValueError(f"a task needs an env 'id', and may have a dict of 'kwargs'; this one is {source!r}")
        return Task(_find_spec(source["id"]), dict(source.get("kwargs") or {}))
    if is_env(source):
        return unwrap_turns(source)
    if callable(source):
        return source
    factory = next((name for name in ("parallel_env", "env") if hasattr(source, name)), None)  # of a game's module
    advice = f": pass its {factory}" if factory else ""
    raise TypeError(f"envs come from an id, a factory, an env or a task dict, not from {source!r}{advice}")


def make_env(source: object) -> AnyEnv:
    resolved = resolve(source)
    if is_env(resolved):
        return resolved
    assert callable(resolved)
    try:
        env = resolved()
    except AssertionError as error:
        if "daemonic processes" not in str(error):
            raise
        raise ValueError(
            "an env that starts processes, as AsyncVectorEnv does, cannot be made in a loader's worker. "
            "Pass a list of envs, which the workers divide, or use num_workers=0."
        ) from error
    if not is_env(env):
        raise TypeError(
            f"the env factory {resolved!r} returned a {type(env).__name__}, not a Gymnasium env or a PettingZoo game"
        )
    return unwrap_turns(env)


def describe_envs(sources: Iterable[object]) -> str:
    """Describe envs without making them, as in `3 x CartPole-v1, 1 x a factory`."""
    counted: list[tuple[str, int]] = []
    for name in map(_env_name, sources):
        before = counted.pop()[1] if counted and counted[-1][0] == name else 0
        counted.append((name, before + 1))
    return ", ".join(f"{count} x {name}" for name, count in counted)


def _env_name(source: object) -> str:
    if isinstance(source, Task):
        kwargs = plain.settings_among(dict(sorted(source.kwargs.items())))
        return f"{source.spec.id} {kwargs}" if kwargs else source.spec.id
    if is_env(source):
        return type(getattr(source, "unwrapped", source)).__name__
    return source if isinstance(source, str) else "a factory or a task"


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
    """Make a Gymnasium env from an id, a factory, an env, or a task `{"id": ..., "kwargs": {...}}`.

    Use it among the `type_tfms` of a `TypeTransformer`, or call it directly, as in `GymTypeTransform("CartPole-v1")`.
    """

    def __new__(cls, *source: object) -> Any:
        return make_env(*source) if source else super().__new__(cls)

    def __call__(self, source: object) -> AnyEnv:
        return make_env(source)


class Deferred(functools.partial):
    """A lazy env, which only the worker that owns it makes."""


@dataclasses.dataclass
class _Made:
    items: dict[int, object] = dataclasses.field(default_factory=dict)
    is_deferring: bool = False


class TypeTransformer(MapDataPipe):
    """Apply functions to each item of an indexed pipe, once, and cache the results. It usually turns ids into envs.

    Args:
        datapipe: A `MapDataPipe` or a list.
        type_tfms: The functions, applied in turn, such as `[GymTypeTransform]`.
    """

    def __init__(
        self, datapipe: MapDataPipe | Sequence[object], type_tfms: Iterable[Function] | Function | None
    ) -> None:
        if not (hasattr(datapipe, "__getitem__") and hasattr(datapipe, "__len__")) or isinstance(datapipe, str):
            raise TypeError(f"datapipe must be a MapDataPipe or a list, not a {type(datapipe).__name__}")
        self.datapipe = datapipe
        self._transforms = Portable(as_functions("type_tfms", type_tfms))
        self._made = Local(_Made)

    @property
    def type_tfms(self) -> list[Function]:
        """The functions that are applied to each item, in turn."""
        return self._transforms.value

    def __len__(self) -> int:
        return len(self.datapipe)

    def __getitem__(self, index: int) -> Any:
        made = self._made.value
        if index not in made.items:
            made.items[index] = Deferred(self._transform, index) if made.is_deferring else self._transform(index)
        return made.items[index]

    def __getstate__(self) -> dict[str, object]:
        # Its source holds factories, which torch cannot list by pickling if they are lambdas.
        return {} if torch_is_traversing() else dict(super().__getstate__())

    def defer(self) -> None:
        """From now on give a `Deferred` for each item, so that a worker makes only its own envs."""
        self._made.value.is_deferring = True

    def close_envs(self) -> None:
        """Close the envs that this pipe made. Those that it was given stay open."""
        made = self._made.value.items
        for index, env in made.items():
            if is_env(env) and not is_env(self.datapipe[index]):
                env.close()
        made.clear()

    def _transform(self, index: int) -> object:
        item = self.datapipe[index]
        for transform in self.type_tfms:
            item = transform(item)
        return item


def as_functions(name: str, functions: Iterable[Function] | Function | None) -> list[Function]:
    if functions is None:
        return []
    found = list(functions) if isinstance(functions, Iterable) else [functions]
    if not all(map(callable, found)):
        raise TypeError(f"{name} must be a list of callables, not {functions!r}")
    return [f() if isinstance(f, type) and issubclass(f, GymTypeTransform) else f for f in found]
