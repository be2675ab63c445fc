"""Agent pipes for continuous actions: noise, and clipping to the action space."""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from gymnasium import spaces

from fastrl_lite._arguments import check_float, check_optional_int
from fastrl_lite._seeding import later_seed
from fastrl_lite.agents.calling import Extras, join_extras, split_extras
from fastrl_lite.agents.pipes import AgentPipe, Question
from fastrl_lite.agents.streams import Actor, list_actors, load_generator, new_generator, save_generator
from fastrl_lite.data.tree import Tree
from fastrl_lite.data.values import as_tensor
from fastrl_lite.datapipes.graph import walk
from fastrl_lite.datapipes.iter import IterDataPipe
from fastrl_lite.runtime.node import Setting, State

Sigma = float | Sequence[float] | np.ndarray | torch.Tensor
_NOISE = 0x6E6F6973  # sets these generators apart from those of an EpsilonSelector with the same seed


class _Noise(AgentPipe):
    """Adds noise to actions of a float Box. A subclass turns independent normal shocks into its own kind."""

    def __init__(self, pipe: IterDataPipe, sigma: Sigma, seed: int | None) -> None:
        super().__init__(pipe)
        self.sigma = sigma
        self.seed = check_optional_int("seed", seed, 0)
        self._first_sigma = _checked_sigma(sigma).tolist()
        self._generators: dict[Actor, np.random.Generator] = {}

    def _from_shocks(self, shocks: np.ndarray, actors: list[Actor], question: Question) -> np.ndarray:
        raise NotImplementedError

    def iterate(self) -> Iterator[object]:
        base = self._base()
        for answer in self.source_datapipe:
            actions, extras = split_extras(answer)
            noisy = self._add_noise(actions, base.question.value)
            _warn_of_log_prob(self, extras)
            yield join_extras(noisy, extras)

    def _add_noise(self, answer: Tree, question: Question) -> torch.Tensor:
        space = question.action_space
        if space is not None and not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            raise TypeError(f"{type(self).__name__} needs a Box action space of floats, not {space}")
        actions = as_tensor(answer, ("action",))
        actors = list_actors(question.step, len(actions) if actions.ndim else 1)
        shape = tuple(actions.shape[1:]) if space is None else space.shape
        _check_shape(actions, len(actors), shape)
        sigma = _checked_sigma(self.sigma)
        if sigma.ndim and sigma.shape != shape:
            raise ValueError(f"sigma has shape {sigma.shape}, but an action has {shape}")
        shocks = np.empty((len(actors), *shape))
        for row, actor in enumerate(actors):
            shocks[row] = self._generator_of(actor, question).standard_normal(shape)
        noise = self._from_shocks(sigma * shocks, actors, question)
        dtype = torch.promote_types(actions.dtype, torch.float32)  # half precision would round small noise away
        return actions + torch.from_numpy(noise).to(actions.device, dtype)

    def _generator_of(self, actor: Actor, question: Question) -> np.random.Generator:
        if actor not in self._generators:
            seed = question.seed if self.seed is None else self.seed
            noises_before = sum(isinstance(pipe, _Noise) for pipe in walk(self.source_datapipe))
            self._generators[actor] = new_generator(seed, actor, (_NOISE, noises_before))
        return self._generators[actor]

    def describe_settings(self) -> dict[str, Setting]:
        return {"sigma": self._first_sigma}

    def reseed(self, restart_count: int) -> None:
        self.seed, self._generators = later_seed(self.seed, restart_count), {}

    def state_dict(self) -> State:
        generators = {actor: save_generator(generator) for actor, generator in self._generators.items()}
        return {"sigma": _checked_sigma(self.sigma).tolist(), "generators": generators}

    def load_state_dict(self, state: State) -> None:
        self.sigma = state["sigma"]
        self._generators = {actor: load_generator(saved) for actor, saved in state["generators"].items()}


class NormalExploration(_Noise):
    """Adds independent normal noise to each action. It does not clip: put `ActionClip` after it.

    `sigma` is the deviation: a number, or one for each entry of an action. It can be set at any time, though
    workers that have started keep theirs. Without a `seed`, the stepper's is used.
    """

    def __init__(self, pipe: IterDataPipe, sigma: Sigma, *, seed: int | None = None) -> None:
        super().__init__(pipe, sigma, seed)

    def _from_shocks(self, shocks: np.ndarray, actors: list[Actor], question: Question) -> np.ndarray:
        return shocks


class OrnsteinUhlenbeck(_Noise):
    """Adds noise that drifts: at each step `x += -theta * x * dt + sigma * sqrt(dt) * normal`.

    Each env has its own `x`, which starts from zero with each episode. `sigma` and `seed` are as in
    `NormalExploration`.
    """

    def __init__(
        self, pipe: IterDataPipe, sigma: Sigma, theta: float = 0.15, dt: float = 0.01, *, seed: int | None = None
    ) -> None:
        super().__init__(pipe, sigma, seed)
        self.theta, self.dt = check_float("theta", theta), check_float("dt", dt)
        if not self.dt or self.theta * self.dt >= 2:
            raise ValueError(f"dt must be above 0, and theta * dt below 2 or the noise diverges; not {theta} and {dt}")
        self._noise: dict[Actor, np.ndarray] = {}

    def _from_shocks(self, shocks: np.ndarray, actors: list[Actor], question: Question) -> np.ndarray:
        step = question.step
        firsts = step["first"].tolist() if step is not None and "first" in step else [False] * len(actors)
        before = np.zeros_like(shocks)
        for row, (actor, is_first) in enumerate(zip(actors, firsts)):
            if not is_first and actor in self._noise:
                before[row] = self._noise[actor]
        noise = (1 - self.theta * self.dt) * before + math.sqrt(self.dt) * shocks
        self._noise.update(zip(actors, noise))
        return noise

    def describe_settings(self) -> dict[str, Setting]:
        return super().describe_settings() | {"theta": self.theta, "dt": self.dt}

    def state_dict(self) -> State:
        return super().state_dict() | {"noise": {actor: noise.tolist() for actor, noise in self._noise.items()}}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._noise = {actor: np.array(noise) for actor, noise in state["noise"].items()}


class ActionClip(AgentPipe):
    """Clips actions to the bounds of each env's action space: a Box, or each Box in a Dict or a Tuple."""

    def __init__(self, pipe: IterDataPipe) -> None:
        super().__init__(pipe)

    def iterate(self) -> Iterator[object]:
        base = self._base()
        for answer in self.source_datapipe:
            question = base.question.value
            space = question.action_space
            if space is None or question.step is None:
                raise TypeError("ActionClip takes its bounds from a stepper's envs: give this agent to a stepper")
            if not _has_box(space):
                raise TypeError(f"ActionClip needs a Box action space, not {space}")
            actions, extras = split_extras(answer, space)
            yield join_extras(self._clipped(actions, question.action_spaces, len(question.step), extras), extras)

    def _clipped(self, answer: Tree, action_spaces: Sequence[spaces.Space], envs: int, extras: Extras) -> Tree:
        space, parts = action_spaces[0], zip(*map(_parts, action_spaces))
        if isinstance(space, spaces.Dict):
            return {
                key: self._clipped(answer[key], part, envs, extras) for key, part in zip(space, parts) if key in answer
            }
        if isinstance(space, spaces.Tuple):
            return tuple(self._clipped(*pair, envs, extras) for pair in zip(answer, parts))
        if not isinstance(space, spaces.Box):
            return answer
        actions = as_tensor(answer, ("action",))
        _check_shape(actions, envs, space.shape)
        bounds = np.array([(box.low, box.high) for box in action_spaces if isinstance(box, spaces.Box)])
        low, high = torch.from_numpy(bounds).to(actions.device).unbind(1)
        # In a dtype that holds both, so that no bound is rounded outward.
        dtype = torch.promote_types(actions.dtype, low.dtype)
        clipped = actions.to(dtype).clamp(low.to(dtype), high.to(dtype))
        if "log_prob" in extras and (clipped != actions).any():
            _warn_of_log_prob(self, extras)
        return clipped.expand(envs, *space.shape)


def _parts(space: spaces.Space) -> list[spaces.Space]:
    if isinstance(space, spaces.Dict):
        return list(space.values())
    return list(space) if isinstance(space, spaces.Tuple) else []


def _has_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) or any(map(_has_box, _parts(space)))


def _checked_sigma(sigma: Sigma) -> np.ndarray:
    array = sigma.numpy(force=True) if isinstance(sigma, torch.Tensor) else np.asarray(sigma)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"sigma must be a number or an array of numbers, not {sigma!r}")
    if not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"sigma must be finite and at least 0, not {sigma}")
    return array


def _check_shape(actions: torch.Tensor, envs: int, shape_of_one: tuple[int, ...]) -> None:
    """Broadcasting would hide from the stepper's own check that the model's output has the wrong shape."""
    shape, wanted = tuple(actions.shape), (envs, *shape_of_one)
    if shape and shape != wanted and (envs > 1 or shape != shape_of_one):
        raise ValueError(f"the agent's action has shape {shape}, but {envs} env(s) need {wanted}")


def _warn_of_log_prob(pipe: AgentPipe, extras: Extras) -> None:
    if "log_prob" in extras:
        warnings.warn(
            f"{type(pipe).__name__} changes actions whose log_prob the agent has given, so the rows' log_prob is of "
            "other actions than theirs. To store the actions as they were drawn, change them in a wrapper of the env.",
            stacklevel=2,
        )
