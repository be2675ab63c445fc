"""Teaches torch about steps, batches and ragged columns: how to collate them, and how to take them apart as pytrees.

As torch expects, rebuilding checks nothing, since `tree_map` and `vmap` may put anything at the leaves.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import GetAttrKey, KeyEntry, MappingKey, register_pytree_node
from torch.utils.data._utils.collate import default_collate_fn_map

from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.ragged import Ragged, is_marked, mark_ragged, unchecked_ragged
from fastrl_lite.data.step import SimpleStep
from fastrl_lite.data.tree import Tree, flatten, pick

Context = tuple[Any, ...]  # the names of the children, and then whatever else a rebuilt object keeps
Flattened = tuple[list[Tree], Context]


def _collate_steps(steps: list[SimpleStep], **_: object) -> SimpleStep:
    batch = StepBatch.stack(steps)
    return SimpleStep.from_tensors(dict(batch), is_collated=True, gamma=batch.merged_gamma)


def _collate_batches(batches: list[StepBatch], **_: object) -> StepBatch:
    return StepBatch.cat(batches)


def _flatten_batch(batch: StepBatch) -> Flattened:
    return [column for _, column in batch.items()], (batch.fields, batch.merged_gamma)


def _unflatten_batch(children: Iterable[Tree], context: Context) -> StepBatch:
    names, gamma = context
    columns = dict(zip(names, children))
    return StepBatch.from_tensors(columns, _count_rows(columns) or 0, gamma)


def _count_rows(tree: Tree) -> int | None:
    """The length of the first column that has one."""
    if not isinstance(tree, dict | tuple):
        column = tree.lengths if isinstance(tree, Ragged) else tree
        return len(column) if isinstance(column, list) or getattr(column, "ndim", 0) > 0 else None
    for child in tree.values() if isinstance(tree, dict) else tree:
        count = _count_rows(child)
        if count is not None:
            return count
    return None


def _flatten_step(step: SimpleStep) -> Flattened:
    fields = {name: step[name] for name in step}
    ragged = tuple(path for path, value in flatten(fields) if is_marked(value))
    return list(fields.values()), (tuple(fields), step.merged_gamma, step.is_collated, ragged)


def _unflatten_step(children: Iterable[Tree], context: Context) -> SimpleStep:
    names, gamma, is_collated, ragged = context
    fields = dict(zip(names, children))
    for path in ragged:
        value = pick(fields, path)
        if isinstance(value, torch.Tensor) and value.ndim:
            mark_ragged(value)
    return SimpleStep.from_tensors(fields, is_collated, gamma)


def _flatten_ragged(column: Ragged) -> Flattened:
    return [column.values, column.lengths], (("values", "lengths"),)


def _unflatten_ragged(children: Iterable[Tree], _: Context) -> Ragged:
    return unchecked_ragged(*children)


def _register(
    kind: type, take_apart: Callable[[Any], Flattened], rebuild: Callable[..., object], key: Callable[[str], KeyEntry]
) -> None:
    def with_keys(node: object) -> tuple[list[tuple[KeyEntry, Tree]], Context]:
        children, context = take_apart(node)
        return [(key(name), child) for name, child in zip(context[0], children)], context

    register_pytree_node(kind, take_apart, rebuild, flatten_with_keys_fn=with_keys)


default_collate_fn_map.update({SimpleStep: _collate_steps, StepBatch: _collate_batches})
_register(StepBatch, _flatten_batch, _unflatten_batch, MappingKey)
_register(SimpleStep, _flatten_step, _unflatten_step, MappingKey)
_register(Ragged, _flatten_ragged, _unflatten_ragged, GetAttrKey)
