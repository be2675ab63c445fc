"""Calling any kind of agent for actions, and checking its answer against the action space."""

import time
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from gymnasium import spaces

from fastrl_lite.agents.calling import (
    Agent,
    Extras,
    call,
    fits_envs,
    refuse_log_prob,
    split_extras,
    step_parameter,
    takes_memory,
    watch_first_weight,
)
from fastrl_lite.agents.memory import MEMORY_FIELDS, Memory
from fastrl_lite.agents.pipes import AgentHead
from fastrl_lite.agents.synced import SyncedPolicy
from fastrl_lite.data import StepBatch
from fastrl_lite.data.arrays import Arrays, check_paths, column_array, fit_leaf
from fastrl_lite.data.cells import as_shown
from fastrl_lite.data.columns import move
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.spaces import space_leaves
from fastrl_lite.data.tree import Tree, flatten, pick, unflatten
from fastrl_lite.data.values import NUMPY_DTYPES, TORCH_DTYPES, cast, is_inexact, to_array
from fastrl_lite.runtime.graph import DataPipe

_Answer = tuple[list[np.ndarray], Arrays]  # the leaves of the action, and the extras

# What `torch.no_grad` calls. Its context manager takes as long as the rest of `Driver.act`.
_set_grad_enabled = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)  # noqa: SLF001


def check_agent(agent: Agent | None) -> Agent | None:
    if isinstance(agent, DataPipe) and not isinstance(agent, AgentHead):
        raise TypeError("agent is a pipe that does not end in AgentHead: pass AgentHead(agent)")
    if agent is not None and not callable(agent):
        raise TypeError(f"agent must be None, a callable or an agent pipe, not a {type(agent).__name__}")
    return agent


def check_device(device: torch.device | str | None, agent: Agent | None) -> torch.device | None:
    if device is None:
        return None
    try:
        checked = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must name a device of torch, such as 'cuda', not {device!r}") from None
    if isinstance(agent, SyncedPolicy) and checked.type != "cpu":
        raise ValueError("a SyncedPolicy acts on the CPU: leave out device, or pass the module itself")
    return checked


def check_memory(initial: Tree, agent: Agent | None, taken: Collection[str]) -> Memory | None:
    """`taken` are the names of the rows' other fields."""
    if initial is None:
        return None
    if agent is None or not (isinstance(agent, AgentHead) or takes_memory(agent)):
        raise TypeError("memory= needs an agent with a parameter named memory")
    if "memory" in taken:
        raise ValueError("info_keys cannot hold 'memory' along with memory=, whose field has that name")
    return Memory(initial)


class Driver:
    """Calls an agent for a stepper and validates its answers. Inputs and outputs are copied.

    `action_spaces` has one space for all envs, or one for each. They must agree in shapes and dtypes.
    """

    def __init__(
        self,
        agent: Agent,
        action_spaces: Sequence[spaces.Space],
        taken: Collection[str],
        seed: int | None,
        memory: Memory | None,
        device: torch.device | None,
    ) -> None:
        self._device = device
        self._first_weight = watch_first_weight(agent) if device is None else None
        self.agent, self._seed, self._memory = agent, seed, memory
        self._spaces, self._space = action_spaces, action_spaces[0]
        self._taken = taken if memory is None else {*taken, *MEMORY_FIELDS}
        self.seconds = 0.0  # spent in the agent
        self.is_acting = False
        self._position = step_parameter(agent)
        self._actions = space_leaves(self._space, ("action",))
        self.extras: tuple[Leaf, ...] | None = None  # fixed by the first answer
        self.unclipped: list[np.ndarray] | None = None  # the last actions before `ActionClip`, if the rows keep those
        self._wants_step = self._position is not None
        self.looks_back = self._wants_step or memory is not None  # whether a call needs anything of the one before
        self._head = agent if isinstance(agent, AgentHead) else None
        first = self._actions[0]
        self._plain_dtype = TORCH_DTYPES.get(first.dtype) if len(first.path) == 1 else None  # of an action of one array

    def act(
        self,
        leaves: list[Leaf],
        observation: list[np.ndarray],
        context: Callable[[], dict[str, Tree]],
        memory: list[np.ndarray],
    ) -> _Answer:
        """An array for each leaf of the action, and the extras, all with a leading env axis."""
        if len(leaves[0].path) == 1:
            tensors = as_shown(observation[0], leaves[0].dtype)
        else:
            tensors = unflatten((leaf.path[1:], as_shown(part, leaf.dtype)) for leaf, part in zip(leaves, observation))
        step = StepBatch({"next_state": tensors, **context()}) if self._wants_step else None
        recalled = None if self._memory is None else self._memory.for_agent(memory)
        device = self._device
        if self._first_weight is not None and not (weight := self._first_weight()).is_cpu:
            device = weight.device
        if device is not None:
            tensors = move({"state": tensors}, device)["state"]
            step = None if step is None else step.replace(next_state=tensors).to(device)
            recalled = None if recalled is None else move({"memory": recalled}, device)["memory"]
        envs = len(observation[0])
        if self._head is not None:
            self._head.act_for(self._spaces[:envs], self._seed)
            if step is not None and recalled is not None:  # an agent's pipes take all that they know from the step
                step, recalled = step.replace(memory=recalled), None
        had_gradients, began = torch.is_grad_enabled(), time.perf_counter()
        try:
            self.is_acting = True
            _set_grad_enabled(False)
            answer = call(self.agent, self._position, tensors, step, recalled)
        finally:
            self.is_acting = False
            _set_grad_enabled(had_gradients)
            self.seconds += time.perf_counter() - began
        if type(answer) is torch.Tensor and answer.dtype is self._plain_dtype and self.extras == ():
            array = answer.numpy(force=True)  # the commonest answer is copied inline, to save a call per step
            if array.shape == (envs, *self._actions[0].shape):
                return [array.copy()], {}
        return self._copy_exact(answer, envs, memory) or self._check_answer(answer, envs, memory)

    def _check_answer(self, answer: Tree, envs: int, memory: list[np.ndarray]) -> _Answer:
        """Convert an answer of any form, or raise an error that says what is wrong with it."""
        actions, extras = split_extras(answer, self._space)
        if actions is None:
            raise ValueError("the agent returned nothing: it must return actions, or (actions, extras)")
        columns: Arrays = {}
        if self._memory is not None:
            columns = self._memory.columns(memory, extras)
            extras = {name: value for name, value in extras.items() if name != "next_memory"}
        action_arrays = [self._action(actions, leaf, envs) for leaf in self._actions]
        unclipped = self._head.unclipped_actions() if self._head is not None and "log_prob" in extras else None
        self.unclipped = None if unclipped is None else [self._action(unclipped, leaf, envs) for leaf in self._actions]
        return action_arrays, self._checked_extras(extras, envs, columns)

    def _copy_exact(self, answer: Tree, envs: int, memory: list[np.ndarray]) -> _Answer | None:
        """The fast path, for `(actions, extras)` as tensors of exactly the stored dtypes and shapes. Otherwise None."""
        if not self.extras or self._plain_dtype is None or self._head is not None:
            return None
        if type(answer) is not tuple or len(answer) != 2 or type(answer[1]) is not dict:
            return None
        given = {"action": answer[0], **answer[1]}
        arrays: Arrays = {}
        for leaf in self._actions[0], *self.extras:
            if self._memory is not None and leaf.path == ("memory",):
                arrays[leaf.path] = memory[0].copy(), leaf.dtype
                continue
            value = given.pop(leaf.path[0], None) if len(leaf.path) == 1 and leaf.dtype != "bfloat16" else None
            if type(value) is not torch.Tensor or value.dtype is not TORCH_DTYPES.get(leaf.dtype):
                return None
            array = value.numpy(force=True)
            if array.shape != (envs, *leaf.shape):
                return None
            arrays[leaf.path] = array.copy(), leaf.dtype
        return None if given or "action" in answer[1] else ([arrays.pop(("action",))[0]], arrays)

    def check_random_steps(self) -> None:
        """Raise if the agent's last answer cannot be stored with a random action."""
        refuse_log_prob((leaf.path[0] for leaf in self.extras or ()), "random_steps")

    def _action(self, actions: Tree, leaf: Leaf, envs: int) -> np.ndarray:
        try:
            value = pick(actions, leaf.path[1:])
        except (LookupError, TypeError):
            raise ValueError(f"the agent's action has no part {leaf.name!r}, which {self._space} needs") from None
        if isinstance(value, tuple):
            value = list(value)
        if leaf.varies:
            cells = _like(*_for_each_env(*column_array(value, leaf.path, leaf.dtype), envs), leaf)
            if len(cells) != envs:
                raise ValueError(f"the agent's {leaf.name} has {len(cells)} rows, but there are {envs} env(s)")
            return cells
        # Straight to float64, since a Python float would otherwise pass through float32.
        array, dtype = to_array(value, leaf.path, "float64" if leaf.dtype == "float64" else None)
        wanted = (envs, *leaf.shape)
        if not fits_envs(array.shape, envs, leaf.shape):
            raise ValueError(
                f"the agent's {leaf.name} has shape {array.shape}, but {envs} env(s) of {self._space} need {wanted}"
            )
        if dtype != leaf.dtype:  # any number may round into a float space, but 0.7 for a Discrete one is a mistake
            array = cast(array, dtype, "float64" if is_inexact(leaf.dtype) else leaf.dtype, leaf.path)
        result = np.empty(wanted, NUMPY_DTYPES[leaf.dtype])
        result[...] = array
        return result

    def _checked_extras(self, extras: Extras, envs: int, arrays: Arrays) -> Arrays:
        """`arrays` are those that are checked already."""
        if not (extras or arrays or self.extras):
            self.extras = ()
            return {}
        for path, value in flatten(extras):
            array, dtype = column_array(value, path, None)
            if path[0] in self._taken:
                raise ValueError(f"the agent's extra {path[0]!r} has the name of a field that rows have already")
            if array.ndim and len(array) != envs:
                raise ValueError(f"the agent's extra {path[0]!r} has shape {array.shape}, not a row for {envs} env(s)")
            arrays[path] = _for_each_env(array, dtype, envs)
        if self.extras is None:
            if self._memory is None and "next_memory" in extras:
                raise ValueError("this agent gives next_memory, but would get none back: give the stepper memory=")
            self.extras = tuple(Leaf(path, dtype, array.shape[1:]) for path, (array, dtype) in arrays.items())
        check_paths(arrays, [leaf.path for leaf in self.extras])
        return {leaf.path: (_like(*arrays[leaf.path], leaf), leaf.dtype) for leaf in self.extras}


def _for_each_env(array: np.ndarray, dtype: str, envs: int) -> tuple[np.ndarray, str]:
    """A copy. One value stands for all envs."""
    return array.copy() if array.ndim else array.repeat(envs), dtype


def _like(array: np.ndarray, dtype: str, leaf: Leaf) -> np.ndarray:
    if array.shape[1:] != leaf.shape:
        raise ValueError(f"the agent's extra {leaf.name!r} changed its shape from {leaf.shape} to {array.shape[1:]}")
    return array if dtype == leaf.dtype else fit_leaf(array, dtype, leaf)
