"""Agent pipes for continuous actions: noise, and clipping to the action space."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from gymnasium import spaces

from fastrl_lite._arguments import check_float, check_optional_int
from fastrl_lite._seeding import later_seed, rank_seed
from fastrl_lite.agents.calling import fits_envs, join_extras, refuse_log_prob, split_extras
from fastrl_lite.agents.pipes import AgentPipe, CallContext
from fastrl_lite.agents.streams import Actor, list_actors, load_generator, new_generator, save_generator
from fastrl_lite.data.tree import Tree
from fastrl_lite.data.values import as_tensor
from fastrl_lite.datapipes.iter import IterDataPipe
from fastrl_lite.runtime.graph import walk
from fastrl_lite.runtime.pipe import Setting, State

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

    def _from_shocks(self, shocks: np.ndarray, actors: list[Actor], context: CallContext) -> np.ndarray:
        raise NotImplementedError

    def iterate(self) -> Iterator[object]:
        base = self._base()
        for answer in self.source_datapipe:
            actions, extras = split_extras(answer)
            refuse_log_prob(extras, type(self).__name__)
            yield join_extras(self._add_noise(actions, base.context.value), extras)

    def _add_noise(self, answer: Tree, context: CallContext) -> torch.Tensor:
        space = context.action_space
        if space is not None and not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            raise TypeError(f"{type(self).__name__} needs a Box action space of floats, not {space}")
        actions = as_tensor(answer, ("action",))
        actors = list_actors(context.step, len(actions) if actions.ndim else 1)
        shape = tuple(actions.shape[1:]) if space is None else space.shape
        _check_shape(actions, len(actors), shape)
        sigma = _checked_sigma(self.sigma)
        if sigma.ndim and sigma.shape != shape:
            raise ValueError(f"sigma has shape {sigma.shape}, but an action has {shape}")
        shocks = np.empty((len(actors), *shape))
        for row, actor in enumerate(actors):
            shocks[row] = self._generator_of(actor, context).standard_normal(shape)
        noise = self._from_shocks(sigma * shocks, actors, context)
        dtype = torch.promote_types(actions.dtype, torch.float32)  # half precision would round small noise away
        return actions + torch.from_numpy(noise).to(actions.device, dtype)

    def _generator_of(self, actor: Actor, context: CallContext) -> np.random.Generator:
        if actor not in self._generators:
            seed = context.seed if self.seed is None else rank_seed(self.seed)
            noises_before = sum(isinstance(pipe, _Noise) for pipe in walk(self.source_datapipe))
            self._generators[actor] = new_generator(seed, actor, (_NOISE, noises_before))
        return self._generators[actor]

    def describe_settings(self) -> dict[str, Setting]:
        return {"sigma": self._first_sigma}

    def reseed(self, restart_count: int) -> None:
        self.seed, self._generators = later_seed(self.seed, restart_count), {}

    def state_dict(self) -> State:
        """Return `sigma` and the state of each env's noise, for a checkpoint."""
        generators = {actor: save_generator(generator) for actor, generator in self._generators.items()}
        return {"sigma": _checked_sigma(self.sigma).tolist(), "generators": generators}

    def load_state_dict(self, state: State) -> None:
        """Resume from `state`, which `state_dict` returned."""
        self.sigma = state["sigma"]
        self._generators = {actor: load_generator(saved) for actor, saved in state["generators"].items()}


class NormalExploration(_Noise):
    """Add independent Gaussian noise to each action. It does not clip: put `ActionClip` after it.

    An agent that gives `log_prob` is refused, since that would belong to another action.

    Args:
        pipe: The agent's pipes so far.
        sigma: The standard deviation: a number, or one for each entry of an action. It can be set at any time.
        seed: The seed of the noise. By default, the stepper's.
    """

    def __init__(self, pipe: IterDataPipe, sigma: Sigma, *, seed: int | None = None) -> None:
        super().__init__(pipe, sigma, seed)

    def _from_shocks(self, shocks: np.ndarray, actors: list[Actor], context: CallContext) -> np.ndarray:
        return shocks


class OrnsteinUhlenbeck(_Noise):
    """Add correlated noise to each action: at each step, `x += -theta * x * dt + sigma * sqrt(dt) * normal`.

    Each env has its own `x`, which starts from zero in each episode. An agent that gives `log_prob` is refused.

    Args:
        pipe: The agent's pipes so far.
        sigma: The scale of the noise: a number, or one for each entry of an action. It can be set at any time.
        theta: How strongly the noise is pulled back to zero.
        dt: The time step.
        seed: The seed of the noise. By default, the stepper's.
    """

    def __init__(
        self, pipe: IterDataPipe, sigma: Sigma, theta: float = 0.15, dt: float = 0.01, *, seed: int | None = None
    ) -> None:
        super().__init__(pipe, sigma, seed)
        self.theta, self.dt = check_float("theta", theta), check_float("dt", dt)
        if not self.dt or self.theta * self.dt >= 2:
            raise ValueError(f"dt must be above 0, and theta * dt below 2 or the noise diverges; not {theta} and {dt}")
        self._noise: dict[Actor, np.ndarray] = {}

    def _from_shocks(self, shocks: np.ndarray, actors: list[Actor], context: CallContext) -> np.ndarray:
        step = context.step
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
    """Clip actions to the bounds of each env's action space: a Box, or each Box in a Dict or a Tuple.

    Rows store the clipped action. If the agent gives a `log_prob`, they store the sampled action that it belongs to,
    and only the env gets the clipped one.

    Args:
        pipe: The agent's pipes so far.
    """

    def __init__(self, pipe: IterDataPipe) -> None:
        super().__init__(pipe)

    def iterate(self) -> Iterator[object]:
        base = self._base()
        for answer in self.source_datapipe:
            context = base.context.value
            space = context.action_space
            if space is None or context.step is None:
                raise TypeError("ActionClip takes its bounds from a stepper's envs: give this agent to a stepper")
            if not _has_box(space):
                raise TypeError(f"ActionClip needs a Box action space, not {space}")
            actions, extras = split_extras(answer, space)
            if "log_prob" in extras and context.unclipped is None:
                context.unclipped = actions
            yield join_extras(self._clipped(actions, context.action_spaces, len(context.step)), extras)

    def _clipped(self, answer: Tree, action_spaces: Sequence[spaces.Space], envs: int) -> Tree:
        space, parts = action_spaces[0], zip(*map(_parts, action_spaces))
        if isinstance(space, spaces.Dict):
            return {key: self._clipped(answer[key], part, envs) for key, part in zip(space, parts) if key in answer}
        if isinstance(space, spaces.Tuple):
            return tuple(self._clipped(*pair, envs) for pair in zip(answer, parts))
        if not isinstance(space, spaces.Box):
            return answer
        actions = as_tensor(answer, ("action",))
        _check_shape(actions, envs, space.shape)
        bounds = np.array([(box.low, box.high) for box in action_spaces if isinstance(box, spaces.Box)])
        low, high = torch.from_numpy(bounds).to(actions.device).unbind(1)
        # In a dtype that holds both, so that no bound is rounded outward.
        dtype = torch.promote_types(actions.dtype, low.dtype)
        clipped = actions.to(dtype).clamp(low.to(dtype), high.to(dtype))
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
    if not fits_envs(shape, envs, shape_of_one):
        raise ValueError(f"the agent's action has shape {shape}, but {envs} env(s) need {wanted}")
