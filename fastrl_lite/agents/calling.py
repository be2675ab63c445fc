"""How an agent is called, and how its answer is split."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

import torch
from gymnasium import spaces

from fastrl_lite.data import StepBatch
from fastrl_lite.data.tree import Tree

Agent = Callable[..., object]  # gives actions, or (actions, extras)
Extras = Mapping[str, Tree]


@runtime_checkable
class SaysStepParameter(Protocol):
    """An agent whose own signature does not show whether it wants the `step`."""

    def step_parameter(self) -> int | None: ...


@runtime_checkable
class SaysTakesMemory(Protocol):
    """The same for `memory`."""

    def takes_memory(self) -> bool: ...


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).parameters
    except (TypeError, ValueError):  # builtins have no signature
        return {}


def step_parameter(agent: Agent) -> int | None:
    """The position of the agent's parameter named `step`, if it has one."""
    if isinstance(agent, SaysStepParameter) and not isinstance(agent, type):
        return agent.step_parameter()
    names = list(parameters_of(agent))
    return names.index("step") if "step" in names else None


def memory_parameter(function: Callable[..., object]) -> inspect.Parameter | None:
    """Also behind torch's wrappers of a module, which hand on whatever they are given."""
    while isinstance(function, torch.nn.Module) and "memory" not in parameters_of(function):
        is_parallel = isinstance(function, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
        wrapped = dict(function.named_children()).get("module" if is_parallel else "_orig_mod")  # as compiled
        if wrapped is None:
            return None
        function = wrapped
    return parameters_of(function).get("memory")


def find_module(function: object) -> torch.nn.Module | None:
    """The module that it is, or is a method of."""
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else None


def learns_here_only(function: object) -> bool:
    """Whether it has weights to train, which its copies in workers would not follow."""
    module = find_module(function)
    return module is not None and any(part.requires_grad and not part.is_shared() for part in module.parameters())


def takes_memory(agent: Agent) -> bool:
    """Whether the agent has a parameter named `memory`."""
    if isinstance(agent, SaysTakesMemory) and not isinstance(agent, type):
        return agent.takes_memory()
    return memory_parameter(agent) is not None


def call(agent: Agent, position: int | None, observation: Tree, step: StepBatch | None, memory: Tree = None) -> object:
    if memory is not None:
        agent = functools.partial(agent, memory=memory)
    if position is None:
        return agent(observation)
    return agent(step=step) if position == 0 else agent(observation, step=step)


class WithExtras(tuple):
    """`(value, extras)`, marked as such, so that a Tuple action cannot be mistaken for it."""


def split_extras(answer: object, space: spaces.Space | None = None) -> tuple[Tree, Extras]:
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
        return answer, {}
    if isinstance(space, spaces.Tuple) and len(space) == 2 and not isinstance(answer, WithExtras):
        second = space[1]
        if isinstance(second, spaces.Dict) and set(second.spaces) == set(answer[1]):
            return answer, {}
    return answer[0], answer[1]


def join_extras(value: object, extras: Extras) -> object:
    return WithExtras((value, extras)) if extras else value
