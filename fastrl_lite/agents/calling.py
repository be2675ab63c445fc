"""How an agent is called, and how its answer is split."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces


def step_parameter(agent: Any) -> int | None:
    """The position of the agent's parameter named `step`, if it has one."""
    if hasattr(agent, "_step_parameter"):
        return agent._step_parameter
    try:
        names = list(inspect.signature(agent.forward if isinstance(agent, torch.nn.Module) else agent).parameters)
    except (TypeError, ValueError):  # builtins have no signature
        return None
    return names.index("step") if "step" in names else None


def call(agent: Any, position: int | None, observation: Any, step: Any) -> Any:
    if position is None:
        return agent(observation)
    return agent(step=step) if position == 0 else agent(observation, step=step)


class WithExtras(tuple):
    """`(value, extras)`, marked as such, so that a Tuple action cannot be mistaken for it."""


def split_extras(answer: Any, space: spaces.Space | None = None) -> tuple[Any, Mapping[str, Any]]:
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
        return answer, {}
    if isinstance(space, spaces.Tuple) and len(space) == 2 and not isinstance(answer, WithExtras):
        second = space[1]
        if isinstance(second, spaces.Dict) and set(second.spaces) == set(answer[1]):
            return answer, {}
    return answer[0], answer[1]


def join_extras(value: Any, extras: Mapping[str, Any]) -> Any:
    return WithExtras((value, extras)) if extras else value
