"""Agents as pipelines, from `AgentBase` to `AgentHead`. Each call sends one batch through, a row an env."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from fastrl_lite._arguments import check_float, check_int, check_optional_int
from fastrl_lite.agents.calling import call, join_extras, split_extras, step_parameter
from fastrl_lite.data import StepBatch
from fastrl_lite.data.tree import tree_map
from fastrl_lite.datapipes import graph
from fastrl_lite.datapipes.pipe import Local, Pipe

_NOTHING = object()


class AgentBase(Pipe):
    """The start of an agent: holds the `model`, and yields each batch that the agent is asked about."""

    def __init__(self, model: Any, action_iterator: list[Any] | None = None) -> None:
        super().__init__()
        self.model = model
        self.iterable = [] if action_iterator is None else list(action_iterator)
        # What the stepper knows, for later pipes.
        self._asked = Local(step=None, action_space=None, seed=None)

    def _items(self, fresh: bool) -> Iterator[Any]:
        while self.iterable:
            yield self.iterable.pop(0)


class _AgentPipe(Pipe):
    def __init__(self, source_datapipe: Any) -> None:
        super().__init__()
        self.source_datapipe = source_datapipe
        try:
            self._base()
        except (LookupError, TypeError):
            raise TypeError(f"source_datapipe of {type(self).__name__} must start from an AgentBase") from None

    def _base(self) -> AgentBase:
        return graph.find_dp(self.source_datapipe, AgentBase)


class StepFieldSelector(_AgentPipe):
    """Picks one column. The current observation is `next_state`, for which `state` also stands."""

    def __init__(self, source_datapipe: Any, field: str = "next_state") -> None:
        super().__init__(source_datapipe)
        self.field = field

    def _items(self, fresh: bool) -> Iterator[Any]:
        for step in self.source_datapipe:
            yield step["next_state" if self.field == "state" and "state" not in step else self.field]


class SimpleModelRunner(_AgentPipe):
    """Runs the base's model, with its input moved to `device`: by default, where the model's parameters are."""

    def __init__(self, source_datapipe: Any, device: torch.device | str | None = None) -> None:
        super().__init__(source_datapipe)
        self.device = device
        if not callable(self._base().model):
            raise TypeError("SimpleModelRunner needs a callable model in its AgentBase")

    def _items(self, fresh: bool) -> Iterator[Any]:
        base = self._base()
        position = step_parameter(base.model)
        for value in self.source_datapipe:
            yield call(base.model, position, self._moved(value, base.model), base._asked.step)

    def _moved(self, value: Any, model: Any) -> Any:
        device = self.device
        if device is None and isinstance(model, torch.nn.Module):
            device = next((parameter.device for parameter in model.parameters()), None)
        return value if device is None else tree_map(lambda tensor: tensor.to(device), value)


class ArgMaxer(_AgentPipe):
    """The index of the largest value along `axis`."""

    def __init__(self, source_datapipe: Any, axis: int = -1) -> None:
        super().__init__(source_datapipe)
        self.axis = axis

    def _items(self, fresh: bool) -> Iterator[Any]:
        for answer in self.source_datapipe:
            values, extras = split_extras(answer)
            yield join_extras(torch.as_tensor(values).argmax(self.axis), extras)


class EpsilonSelector(_AgentPipe):
    """Explores in a Discrete space, after `ArgMaxer` or before it.

    The chance of a random action falls from `max_epsilon` to `min_epsilon` over each env's first `max_steps`
    decisions, unless `epsilon` is set, which fixes it. Without a `seed`, the stepper's is used.
    """

    def __init__(
        self,
        source_datapipe: Any,
        min_epsilon: float = 0.2,
        max_epsilon: float = 1.0,
        max_steps: int = 100,
        *,
        epsilon: float | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(source_datapipe)
        self.min_epsilon = check_float("min_epsilon", min_epsilon, 0, 1)
        self.max_epsilon = check_float("max_epsilon", max_epsilon, self.min_epsilon, 1)
        self.max_steps = check_int("max_steps", max_steps)
        self.epsilon = None if epsilon is None else check_float("epsilon", epsilon, 0, 1)
        self.seed = check_optional_int("seed", seed, 0)
        # A generator and a count for each env, so that its actions do not depend on which worker has it.
        self._envs: dict[int, tuple[np.random.Generator, int]] = {}

    def state_dict(self) -> dict[str, Any]:
        return {env: (rng.bit_generator.state, count) for env, (rng, count) in self._envs.items()}  # type: ignore[misc]

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        self._envs = {env: (np.random.default_rng(), count) for env, (_, count) in state.items()}
        for env, (rng, _) in self._envs.items():
            rng.bit_generator.state = state[env][0]

    def _items(self, fresh: bool) -> Iterator[Any]:
        asked = self._base()._asked
        for answer in self.source_datapipe:
            values, extras = split_extras(answer)
            values = torch.as_tensor(values)
            envs = asked.step.env_id.tolist() if "env_id" in asked.step else range(len(asked.step))
            if values.ndim == 2:
                start, choices = 0, values.shape[1]
            elif isinstance(asked.action_space, spaces.Discrete):
                start, choices = int(asked.action_space.start), int(asked.action_space.n)
            else:
                raise TypeError(f"EpsilonSelector needs a Discrete action space, not {asked.action_space}")
            drawn = torch.tensor([self._draw(env, choices, asked.seed) for env in envs], device=values.device)
            if values.ndim == 2:
                one_hot = torch.nn.functional.one_hot(drawn.clamp(min=0), choices).to(values.dtype)
                yield join_extras(torch.where(drawn[:, None] >= 0, one_hot, values), extras)
            else:
                yield join_extras(torch.where(drawn >= 0, drawn + start, values), extras)

    def _draw(self, env: int, choices: int, stepper_seed: int | None) -> int:
        """A random choice, or -1 to keep the greedy one."""
        if env not in self._envs:
            seed = stepper_seed if self.seed is None else self.seed
            self._envs[env] = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(env,))), 0
        rng, count = self._envs[env]
        self._envs[env] = rng, count + 1
        epsilon = self.epsilon
        if epsilon is None:
            epsilon = self.max_epsilon - (self.max_epsilon - self.min_epsilon) * min(1.0, count / self.max_steps)
        return int(rng.integers(choices)) if rng.random() < epsilon else -1


class AgentHead(_AgentPipe):
    """The end of an agent, and what a stepper is given. Calling it with a batch gives the actions."""

    _step_parameter = 0

    def __init__(self, source_datapipe: Any) -> None:
        super().__init__(source_datapipe)
        # One iterator serves every call, so that a user's pipe can keep state in its generator.
        self._running = Local(edits=None, answers=None, base=None)

    def _items(self, fresh: bool) -> Iterator[Any]:
        yield from self.source_datapipe

    def __call__(self, step: StepBatch) -> Any:
        running = self._running
        answers, running.answers = running.answers, None  # dropped unless this call succeeds
        if answers is None or running.edits != graph.edits:
            running.edits, running.base, answers = graph.edits, self._base(), iter(())
        waiting = running.base.iterable
        waiting[:] = [step]
        running.base._asked.step = step
        answer = next(answers, _NOTHING)
        if answer is _NOTHING and waiting:
            answers = iter(self.source_datapipe)
            answer = next(answers, _NOTHING)
        if answer is _NOTHING:
            raise ValueError("the agent yielded nothing: its pipes must yield one batch of actions for each input")
        if waiting:
            raise ValueError("the agent yielded without reading its input: its pipes must yield once for each input")
        running.answers = answers
        return answer
