"""Calling the learner's own functions on rows: its critic, and its log-probabilities."""

import inspect
from collections.abc import Callable

import numpy as np
import torch

from fastrl_lite._holders import Portable
from fastrl_lite.agents.calling import eval_mode, find_modules, unwrapped_parameters, watch_first_weight
from fastrl_lite.data import StepBatch
from fastrl_lite.data.columns import move

RowFunction = Callable[..., object]

_BYTES_A_CALL = 32 << 20  # of its inputs, so that a rollout of pictures does not fill a GPU
_RECURRENT_ROWS = 512  # in a call on the CPU: a cell's gates are several times its memory, and more leave the cache
_STEPPER_OPTIONS = ("memory", "global_state")  # a parameter of such a name never gets `state` in its place


class Critic:
    """A function that gives one number for each row. `name` is the argument that it was given as.

    A parameter that is named like a field with a `next_` twin gets that field, and a first one of another name gets
    `state`. With `takes_action`, the parameter named `action` gets that field, or else the next that has none.
    """

    def __init__(self, name: str, function: RowFunction, takes_action: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function or a module, not a {type(function).__name__}")
        self.name = name
        self._function = Portable(function)
        self._extra = ["action"] if takes_action else []
        parameters = unwrapped_parameters(function).values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._first = next((each.name for each in parameters), None)
        self._positional = [each.name for each in named if each.kind is not each.KEYWORD_ONLY]
        self._is_required = {each.name: each.default is inspect.Parameter.empty for each in named}

    def __call__(self, batch: StepBatch, prefix: str = "") -> np.ndarray:
        """Call it in eval mode on copies of its fields, or with `prefix` of their twins. The outputs are float32."""
        positional, keywords = self._choose_fields(batch)
        names = [prefix + name for name in (*positional, *keywords)]
        row_bytes = sum(leaf.likely_bytes for leaf in batch.list_leaves() if leaf.path[0] in names)
        rows_a_call = max(1, _BYTES_A_CALL // max(1, row_bytes))
        modules, first_weight = find_modules(self._function.value), watch_first_weight(self._function.value)
        if f"{prefix}memory" in names and all(weight.is_cpu for module in modules for weight in module.parameters()):
            rows_a_call = min(rows_a_call, _RECURRENT_ROWS)
        answers = np.empty(len(batch), np.float32)
        with torch.no_grad(), eval_mode(modules):
            for start in range(0, len(batch), rows_a_call):
                part = batch if len(batch) <= rows_a_call else batch[start : start + rows_a_call]
                columns = part.select(*names).unpacked_fields
                inputs = columns if first_weight is None else move(columns, first_weight().device)
                by_name = {name: inputs[prefix + name] for name in keywords}
                answer = self._function.value(*(inputs[prefix + name] for name in positional), **by_name)
                answers[start : start + len(part)] = self._checked(answer, len(part))
        return answers

    def _choose_fields(self, batch: StepBatch) -> tuple[list[str], list[str]]:
        """The fields to pass by position, and those to pass by name."""
        named = [
            name for name in self._is_required if name in self._extra or (name in batch and f"next_{name}" in batch)
        ]
        unnamed = [] if self._first in named or self._first in _STEPPER_OPTIONS else ["state"]
        unnamed += (name for name in self._extra if name not in named)
        positional = []
        for name in self._positional:
            if name not in named and (not unnamed or name in _STEPPER_OPTIONS):
                break
            positional.append(name if name in named else unnamed.pop(0))
        given = self._positional[: len(positional)]
        for name, is_required in self._is_required.items():
            if is_required and name not in named and name not in given:
                lacking = f"next_{name}" if name in batch else name
                remedy = f"give the stepper {name}=" if name in _STEPPER_OPTIONS else "add that field"
                raise ValueError(
                    f"{self.name} has a parameter named {name}, but these rows have no {lacking!r}: {remedy}"
                )
        return positional + unnamed, [name for name in named if name not in given]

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
