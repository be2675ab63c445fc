"""Agents as pipelines, from `AgentBase` to `AgentHead`. Each call sends one batch through, a row an env."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from fastrl_lite._arguments import check_float, check_int, check_optional_int
from fastrl_lite._holders import Local
from fastrl_lite._seeding import later_seed, rank_seed
from fastrl_lite.agents.calling import (
    Agent,
    call,
    join_extras,
    refuse_log_prob,
    split_extras,
    step_parameter,
    takes_memory,
)
from fastrl_lite.agents.masks import argmax_legal, find_mask, list_legal
from fastrl_lite.agents.streams import Actor, list_actors, load_generator, new_generator, save_generator
from fastrl_lite.data import StepBatch
from fastrl_lite.data.columns import map_tensors
from fastrl_lite.data.tree import Tree
from fastrl_lite.datapipes.iter import IterDataPipe
from fastrl_lite.datapipes.transforms import FunctionStage
from fastrl_lite.runtime.display import chain_text
from fastrl_lite.runtime.function_state import load_function, save_function
from fastrl_lite.runtime.graph import Links, find_dp, pipe_name, walk
from fastrl_lite.runtime.pipe import END, Description, Node, Setting, Source, State
from fastrl_lite.runtime.plain import Stateful


@dataclasses.dataclass
class CallContext:
    """The context of one call of the agent, which all of its pipes can read."""

    step: StepBatch | None = None
    action_spaces: Sequence[spaces.Space] = ()  # one for all rows, or one for each; they agree in shapes and dtypes
    seed: int | None = None
    unclipped: Tree = None  # the actions that `ActionClip` got along with a `log_prob`
    reads_state: bool = False  # the step is a stored row, and the agent acts on its `state`, not its `next_state`

    def find_mask(self) -> np.ndarray | None:
        return find_mask(self.step, "" if self.reads_state else "next_")

    @property
    def action_space(self) -> spaces.Space | None:
        """The first env's action space. Another's may have other bounds, or more choices."""
        return self.action_spaces[0] if self.action_spaces else None


class AgentBase(Source):
    """The first pipe of an agent. It holds the model, and yields the agent's input at each call.

    That input is a `StepBatch` with a row for each env, whose `next_state` is the current observation.

    Args:
        model: What `SimpleModelRunner` calls, or None if no pipe needs one.
        action_iterator: Inputs to yield when the agent is iterated directly, with no stepper.
    """

    def __init__(self, model: Agent | None, action_iterator: Iterable[object] | None = None) -> None:
        super().__init__()
        self.model = model
        self.iterable = [] if action_iterator is None else list(action_iterator)
        self.context = Local(CallContext)

    def next_item(self) -> object:
        return self.iterable.pop(0) if self.iterable else END


class AgentPipe(IterDataPipe):
    """The base class of the pipes between `AgentBase` and `AgentHead`. Each yields once for each input."""

    def __init__(self, source_datapipe: IterDataPipe) -> None:
        self.source_datapipe = source_datapipe
        _check_base(self, source_datapipe)

    def iterate(self) -> Iterator[object]:
        """One output for each input of `source_datapipe`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return chain_text(self)

    def _base(self) -> AgentBase:
        return find_dp(self.source_datapipe, AgentBase)

    def describe_settings(self) -> dict[str, Setting]:
        """The settings that must match for a checkpoint of this pipe to load."""
        return {}

    def reseed(self, restart_count: int) -> None:
        """Take fresh seeds, derived from `restart_count`, when this copy replaces a worker that died."""


# Set from outside, since torch wraps an `__iter__` in a class body: three more calls an item, and rewritten errors.
AgentPipe.__iter__ = lambda pipe: pipe.iterate()  # type: ignore[method-assign, attr-defined]


def _check_base(pipe: object, source: IterDataPipe) -> None:
    try:
        find_dp(source, AgentBase)
    except (LookupError, TypeError):
        raise TypeError(f"source_datapipe of {type(pipe).__name__} must start from an AgentBase") from None


class StepFieldSelector(AgentPipe):
    """Select one field of the agent's input, by default the current observation.

    Args:
        source_datapipe: The agent's pipes so far, usually an `AgentBase`.
        field: The field's name. The current observation is `next_state`, for which `state` also stands.
    """

    def __init__(self, source_datapipe: IterDataPipe, field: str = "next_state") -> None:
        super().__init__(source_datapipe)
        self.field = field

    def iterate(self) -> Iterator[object]:
        base = self._base()
        for step in self.source_datapipe:
            base.context.value.reads_state = reads_state = self.field == "state" and "state" in step
            yield step["next_state" if self.field == "state" and not reads_state else self.field]


class SimpleModelRunner(AgentPipe):
    """Call the `AgentBase`'s model on each input, and yield its output.

    Args:
        source_datapipe: The agent's pipes so far.
        device: Where the input is moved first. By default, the device of the model's parameters.
    """

    def __init__(self, source_datapipe: IterDataPipe, device: torch.device | str | None = None) -> None:
        super().__init__(source_datapipe)
        self.device = device
        if not callable(self._base().model):
            raise TypeError("SimpleModelRunner needs a callable model in its AgentBase")

    def iterate(self) -> Iterator[object]:
        base = self._base()
        assert base.model is not None
        position, is_recurrent = step_parameter(base.model), takes_memory(base.model)
        for value in self.source_datapipe:
            step = base.context.value.step
            has_memory = is_recurrent and step is not None and "memory" in step
            memory = self._moved(step["memory"], base.model) if step is not None and has_memory else None
            yield call(base.model, position, self._moved(value, base.model), step, memory)

    def _moved(self, value: Tree, model: Agent) -> Tree:
        device = self.device
        if device is None and isinstance(model, torch.nn.Module):
            device = next((parameter.device for parameter in model.parameters()), None)
        return value if device is None else map_tensors(lambda tensor: tensor.to(device), value)


class ArgMaxer(AgentPipe):
    """Turn action values into greedy actions, counted from the `start` of a discrete action space.

    It keeps to the legal actions of an `action_mask` that is in a Dict observation, or among the stepper's `info_keys`.

    Args:
        source_datapipe: The agent's pipes so far, which yield a value for each env and action.
        axis: The axis of the actions.
    """

    def __init__(self, source_datapipe: IterDataPipe, axis: int = -1) -> None:
        super().__init__(source_datapipe)
        self.axis = axis

    def iterate(self) -> Iterator[object]:
        base = self._base()
        for answer in self.source_datapipe:
            values, extras = split_extras(answer)
            yield join_extras(self._best(torch.as_tensor(values), base.context.value), extras)

    def _best(self, values: torch.Tensor, context: CallContext) -> torch.Tensor:
        mask, action_spaces = context.find_mask(), context.action_spaces
        index = values.argmax(self.axis) if mask is None else argmax_legal(values, mask, self.axis)
        starts = [space.start for space in action_spaces if isinstance(space, spaces.Discrete | spaces.MultiDiscrete)]
        if not any(map(np.count_nonzero, starts)) or starts[0].shape not in ((), index.shape[1:]):
            return index
        return index + torch.tensor(starts[0] if len(starts) == 1 else np.array(starts), device=index.device)


class EpsilonSelector(AgentPipe):
    """Epsilon-greedy exploration in a Discrete action space, before or after `ArgMaxer`.

    It draws only the legal actions of an `action_mask` that is in a Dict observation, or among the stepper's
    `info_keys`. An agent that gives `log_prob` is refused, since that would belong to another action.

    Args:
        source_datapipe: The agent's pipes so far.
        min_epsilon: The chance of a random action at the end of the linear schedule.
        max_epsilon: The chance at its start.
        max_steps: The length of the schedule, in decisions of each env.
        epsilon: A fixed chance, in place of the schedule. It can be set at any time.
        seed: The seed of the random draws. By default, the stepper's.
    """

    def __init__(
        self,
        source_datapipe: IterDataPipe,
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
        self._envs: dict[Actor, tuple[np.random.Generator, int]] = {}  # with the count of its decisions

    def state_dict(self) -> dict[Actor, tuple[State, int]]:
        """Return each env's random generator and its place in the schedule, for a checkpoint."""
        return {env: (save_generator(rng), count) for env, (rng, count) in self._envs.items()}

    def load_state_dict(self, state: dict[Actor, tuple[State, int]]) -> None:
        """Resume from `state`, which `state_dict` returned."""
        self._envs = {env: (load_generator(saved), count) for env, (saved, count) in state.items()}

    def describe_settings(self) -> dict[str, Setting]:
        return {"max_steps": self.max_steps, "min_epsilon": self.min_epsilon, "max_epsilon": self.max_epsilon}

    def reseed(self, restart_count: int) -> None:
        self.seed, self._envs = later_seed(self.seed, restart_count), {}

    def iterate(self) -> Iterator[object]:
        base = self._base()
        for answer in self.source_datapipe:
            values, extras = split_extras(answer)
            refuse_log_prob(extras, "EpsilonSelector")
            yield join_extras(self._explore(torch.as_tensor(values), base.context.value), extras)

    def _explore(self, values: torch.Tensor, context: CallContext) -> torch.Tensor:
        """`values` has an action for each env, or a value for each env and action."""
        envs = list_actors(context.step, len(values) if values.ndim else 1)
        discrete = [space for space in context.action_spaces if isinstance(space, spaces.Discrete)]
        if values.ndim == 2:
            choices = [values.shape[1]]
        elif discrete:
            choices = [int(space.n) for space in discrete]
        else:
            raise TypeError(f"EpsilonSelector needs a Discrete action space, not {context.action_space}")
        mask, each_choices = context.find_mask(), itertools.cycle(choices)
        legal: Iterator[range | np.ndarray]
        legal = map(range, each_choices) if mask is None else map(list_legal, mask, each_choices)
        draws = [self._draw(env, own, context.seed) for env, own in zip(envs, legal)]
        drawn = torch.tensor(draws, device=values.device)
        if values.ndim != 2:
            actions = [draw + int(space.start) for draw, space in zip(draws, itertools.cycle(discrete))]
            return torch.where(drawn >= 0, drawn if actions == draws else drawn.new_tensor(actions), values)
        one_hot = torch.nn.functional.one_hot(drawn.clamp(min=0), values.shape[1]).to(values.dtype)
        return torch.where(drawn[:, None] >= 0, one_hot, values)

    def _draw(self, env: Actor, legal: range | np.ndarray, stepper_seed: int | None) -> int:
        """A random choice, or -1 to keep the greedy one."""
        if env not in self._envs:
            seed = stepper_seed if self.seed is None else rank_seed(self.seed)
            self._envs[env] = new_generator(seed, env), 0
        rng, count = self._envs[env]
        self._envs[env] = rng, count + 1
        epsilon = self.epsilon
        if epsilon is None:
            epsilon = self.max_epsilon - (self.max_epsilon - self.min_epsilon) * min(1.0, count / self.max_steps)
        return int(legal[rng.integers(len(legal))]) if rng.random() < epsilon else -1


@dataclasses.dataclass
class _Live:
    """One iterator serves every call, so that a user's pipe can keep state in its generator."""

    answers: Iterator[object] | None = None
    base: AgentBase | None = None
    links: Links | None = None


class AgentHead(Source):
    """Turn a chain of agent pipes into a policy, which a stepper takes as its `agent`.

    To get actions without a stepper, call it with a `StepBatch` whose `next_state` holds the observations.

    Args:
        source_datapipe: The agent's pipes, starting from an `AgentBase`.
    """

    def __init__(self, source_datapipe: IterDataPipe) -> None:
        super().__init__()
        self.source_datapipe = source_datapipe
        _check_base(self, source_datapipe)
        self._live = Local(_Live)
        self._context = Local(CallContext)

    def step_parameter(self) -> int | None:
        """The position of `step` in a call of this agent: it is the only argument."""
        return 0

    def act_for(self, action_spaces: Sequence[spaces.Space], seed: int | None) -> None:
        """Set the stepper's `seed` and `action_spaces`, one for all envs or one for each, for the next calls."""
        context = self._context.value
        context.action_spaces, context.seed = action_spaces, seed

    def unclipped_actions(self) -> Tree:
        """The last call's actions as they were sampled, if `ActionClip` got them with a `log_prob`; otherwise None."""
        return self._context.value.unclipped

    def __call__(self, step: StepBatch) -> Any:
        live = self._live.value
        answers, live.answers = live.answers, None  # dropped unless this call succeeds
        if answers is None or live.base is None or live.links is None or live.links.have_changed():
            live.links, live.base, answers = Links(self), find_dp(self, AgentBase), iter(())
        context = live.base.context.value = self._context.value
        context.step, context.unclipped = step, None
        waiting = live.base.iterable
        waiting[:] = [step]
        answer = next(answers, END)
        if answer is END and waiting:
            answers = iter(self.source_datapipe)
            answer = next(answers, END)
        if answer is END:
            raise ValueError("the agent yielded nothing: its pipes must yield one batch of actions for each input")
        if waiting:
            raise ValueError("the agent yielded without reading its input: its pipes must yield once for each input")
        live.answers = answers
        return answer

    # Hooks of the runtime. An agent holds no items between calls, so the head handles the state of all its pipes.

    def begin_pass(self, restart: bool) -> None:
        self._live.value.answers = None

    def next_item(self) -> object:
        live = self._live.value
        answers, live.answers = live.answers or iter(self.source_datapipe), None
        answer = next(answers, END)
        live.answers = answers
        return answer

    def describe(self) -> list[Description]:
        return [
            {"pipe": pipe_name(pipe), "settings": pipe.describe_settings() if isinstance(pipe, AgentPipe) else {}}
            for pipe in self._stateful()
        ]

    def state_dict(self) -> State:
        functions = [save_function(pipe, pipe.fn) for pipe in self._function_stages()]
        states = {"states": [pipe.state_dict() for pipe in self._stateful()]}
        return states | {"functions": functions} if any(functions) else states

    def load_state_dict(self, state: State) -> None:
        for pipe, saved in zip(self._stateful(), state["states"], strict=True):
            pipe.load_state_dict(saved)
        if "functions" in state:
            for stage, saved in zip(self._function_stages(), state["functions"], strict=True):
                load_function(stage.fn, saved)

    def take_over(self, life: int, progress: State | None) -> None:
        for pipe in walk(self):
            if isinstance(pipe, AgentPipe):
                pipe.reseed(life)

    def _function_stages(self) -> list[FunctionStage]:
        return [pipe for pipe in walk(self.source_datapipe) if isinstance(pipe, FunctionStage)]

    def _stateful(self) -> list[Stateful]:
        """Our own sources and stages, such as a `map`, hold no items to save here."""
        pipes = [pipe for pipe in walk(self.source_datapipe) if isinstance(pipe, Stateful)]
        return [pipe for pipe in pipes if not (isinstance(pipe, Node) and pipe.__module__.startswith("fastrl_lite."))]
