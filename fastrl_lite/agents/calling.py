"""How an agent is called, and how its answer is split."""

import contextlib
import functools
import inspect
import itertools
import math
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from gymnasium import spaces

from fastrl_lite._holders import held_by_function
from fastrl_lite.data import StepBatch
from fastrl_lite.data.tree import Tree

_SIGNATURE_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # which would evaluate annotations, though they may name what was never imported
    import annotationlib

    _SIGNATURE_OPTIONS["annotation_format"] = annotationlib.Format.STRING

Agent = Callable[..., object]  # gives actions, or (actions, extras)
Extras = Mapping[str, Tree]

_LONGEST_CONTAINER = 256  # a longer one is data, and is not searched for modules


@runtime_checkable
class HasStepParameter(Protocol):
    """An agent whose own signature does not show whether it wants the `step`."""

    def step_parameter(self) -> int | None: ...


@runtime_checkable
class HasTakesMemory(Protocol):
    """An agent whose own signature does not show whether it wants `memory`."""

    def takes_memory(self) -> bool: ...


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        called = function.forward if isinstance(function, torch.nn.Module) else function
        return inspect.signature(called, **_SIGNATURE_OPTIONS).parameters
    except (TypeError, ValueError):  # builtins have no signature
        return {}


def step_parameter(agent: Agent) -> int | None:
    """The position of the agent's parameter named `step`, if it has one."""
    if isinstance(agent, HasStepParameter) and not isinstance(agent, type):
        return agent.step_parameter()
    names = list(parameters_of(agent))
    return names.index("step") if "step" in names else None


def unwrapped_parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Its parameters, or those of the module behind DDP and `torch.compile`, which pass on any argument."""
    while isinstance(function, torch.nn.Module):
        is_parallel = isinstance(function, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
        wrapped = dict(function.named_children()).get("module" if is_parallel else "_orig_mod")  # as compiled
        if wrapped is None:
            break
        function = wrapped
    return parameters_of(function)


def find_module(function: object) -> torch.nn.Module | None:
    """The module that a function is, or is a method of."""
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else None


def watch_first_weight(function: object) -> Callable[[], torch.Tensor] | None:
    """A fast getter of the first weight of a function's own module, which tells its current device. None if none."""
    module = find_module(function)
    if module is not None:
        for path, _ in itertools.chain(module.named_parameters(), module.named_buffers()):
            *parents, name = path.split(".")
            return functools.partial(getattr, functools.reduce(getattr, parents, module), name)
    return None


def find_modules(holder: object, depth: int = 4) -> list[torch.nn.Module]:
    """The modules that a function or an object holds.

    It looks in a method's owner, a partial's arguments, a function's closure, defaults and named globals, an object's
    attributes, and short containers, down to `depth` levels.
    """
    found: list[torch.nn.Module] = []
    seen, level = {id(holder)}, [holder]
    for _ in range(depth + 1):
        found += (value for value in level if isinstance(value, torch.nn.Module))
        held = {id(part): part for value in level for part in _held_by(value) if id(part) not in seen}
        seen.update(held)
        level = list(held.values())
    return found


def _held_by(value: Any) -> Iterable[object]:
    if isinstance(value, torch.nn.Module | types.ModuleType | type):
        return ()
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.FunctionType):
        return held_by_function(value)
    if isinstance(value, list | tuple | dict):
        return () if len(value) > _LONGEST_CONTAINER else list(value.values() if isinstance(value, dict) else value)
    members = (member for kind in type(value).__mro__ if "__slots__" in vars(kind) for member in vars(kind).values())
    slots = [getattr(value, slot.__name__, None) for slot in members if isinstance(slot, types.MemberDescriptorType)]
    return [*getattr(value, "__dict__", {}).values(), *slots]


@contextlib.contextmanager
def eval_mode(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Put modules in eval mode, and afterwards give each submodule the mode that it had."""
    training = [module for module in modules if any(part.training for part in module.modules())]
    modes = {part: part.training for module in training for part in module.modules()}
    try:
        for module in training:
            module.eval()
        yield
    finally:
        for module in training:
            module.train(modes[module])  # which a module may override
        for part, mode in modes.items():
            part.training = mode


def takes_memory(agent: Agent) -> bool:
    """Whether the agent has a parameter named `memory`."""
    if isinstance(agent, HasTakesMemory) and not isinstance(agent, type):
        return agent.takes_memory()
    return "memory" in unwrapped_parameters(agent)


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


def fits_envs(shape: tuple[int, ...], envs: int, action_shape: tuple[int, ...]) -> bool:
    """Whether an answer has an action for each env. A scalar serves all envs only where an action has one entry."""
    if not shape:
        return math.prod(action_shape) == 1
    return shape == (envs, *action_shape) or (envs == 1 and shape == action_shape)


def refuse_log_prob(names: Iterable[object], changer: str) -> None:
    """Raise if an agent's extras have a `log_prob`, since `changer` replaces the actions that it belongs to."""
    if "log_prob" in names:
        raise ValueError(
            f"{changer} cannot be used with an agent that gives log_prob, which would be that of another action than "
            "the one that is stored. Leave out one of the two."
        )


def join_extras(value: object, extras: Extras) -> object:
    return WithExtras((value, extras)) if extras else value
