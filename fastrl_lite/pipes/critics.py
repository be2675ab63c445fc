"""Calling the learner's own functions on rows: its critic, and its log-probabilities."""

import inspect
import itertools
from collections.abc import Callable

import numpy as np
import torch

from fastrl_lite._holders import Portable
from fastrl_lite.agents.calling import eval_mode, find_module, find_modules, memory_parameter
from fastrl_lite.data import StepBatch
from fastrl_lite.data.columns import map_tensors
from fastrl_lite.data.tree import Tree

RowFunction = Callable[..., object]

_BYTES_A_CALL = 32 << 20  # of its inputs, so that a rollout of pictures does not fill a GPU


class Critic:
    """A function that gives one number for each row. `name` is the argument that it was given as."""

    def __init__(self, name: str, function: RowFunction) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function or a module, not a {type(function).__name__}")
        self.name = name
        self._function = Portable(function)
        self._memory = memory_parameter(function)

    def __call__(self, batch: StepBatch, fields: list[str], memory_field: str) -> np.ndarray:
        """Call it in eval mode on copies of these fields, and return its outputs as float32."""
        names = [*fields, memory_field] if self._wants_memory(batch, memory_field) else fields
        row_bytes = sum(leaf.likely_bytes for leaf in batch.list_leaves() if leaf.path[0] in names)
        rows_a_call = max(1, _BYTES_A_CALL // max(1, row_bytes))
        modules = find_modules(self._function.value)
        answers = np.empty(len(batch), np.float32)
        for start in range(0, len(batch), rows_a_call):
            part = batch if len(batch) <= rows_a_call else batch[start : start + rows_a_call]
            inputs = self._moved(dict(part.select(*names)))
            memory = {"memory": inputs.pop(memory_field)} if memory_field in inputs else {}
            with torch.no_grad(), eval_mode(modules):
                answer = self._function.value(*inputs.values(), **memory)
            answers[start : start + len(part)] = self._checked(answer, len(part))
        return answers

    def _wants_memory(self, batch: StepBatch, field: str) -> bool:
        if self._memory is None:
            return False
        if field not in batch and self._memory.default is inspect.Parameter.empty:
            raise ValueError(
                f"{self.name} has a parameter named memory, but these rows have no {field!r}: give the stepper memory="
            )
        return field in batch

    def _moved(self, inputs: dict[str, Tree]) -> dict[str, Tree]:
        module = find_module(self._function.value)
        weight = None if module is None else next(itertools.chain(module.parameters(), module.buffers()), None)
        return inputs if weight is None else map_tensors(lambda tensor: tensor.to(weight.device), inputs)

    def _checked(self, answer: object, rows: int) -> np.ndarray:
        if not isinstance(answer, torch.Tensor | np.ndarray):
            raise TypeError(f"{self.name} must return a tensor, not a {type(answer).__name__}")
        if answer.shape not in ((rows,), (rows, 1)) and not (rows == 1 and answer.shape == ()):  # as `squeeze` leaves
            raise ValueError(
                f"{self.name} returned the shape {list(answer.shape)} for {rows} rows, "
                f"where [{rows}] or [{rows}, 1] is needed"
            )
        if isinstance(answer, torch.Tensor):
            answer = answer.detach().cpu().float().numpy()
        return answer.reshape(rows)
