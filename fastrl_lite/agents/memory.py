"""The state that a recurrent agent carries from one step of an episode to the next."""

from collections.abc import Mapping

import numpy as np
import torch

from fastrl_lite.agents.calling import Extras
from fastrl_lite.data.arrays import Arrays
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import MAX_DEPTH, Tree, flatten, label, unflatten
from fastrl_lite.data.values import cast, to_array, to_tensor

MEMORY_FIELDS = ("memory", "next_memory")


class Memory:
    """The layout and the initial value of a recurrent agent's hidden state. Values are an array for each leaf."""

    def __init__(self, initial: Tree) -> None:
        arrays = {path: to_array(value, path) for path, value in flatten(_with_tuples(initial), ("memory",))}
        self.initial = [array.copy() for array, _ in arrays.values()]
        self.leaves = [Leaf(path, dtype, array.shape) for path, (array, dtype) in arrays.items()]
        self.next_leaves = [leaf._replace(path=("next_memory", *leaf.path[1:])) for leaf in self.leaves]

    def __str__(self) -> str:
        return ", ".join(f"{leaf.name}: {leaf}" for leaf in self.leaves)

    def start(self, envs: int) -> list[np.ndarray]:
        return [np.repeat(array[None], envs, axis=0) for array in self.initial]

    def for_agent(self, values: list[np.ndarray]) -> Tree:
        parts = zip(self.leaves, values)
        return unflatten((leaf.path[1:], to_tensor(array.copy(), leaf.dtype)) for leaf, array in parts)

    def columns(self, values: list[np.ndarray], extras: Extras) -> Arrays:
        """The rows' `memory` and `next_memory`, from what the agent was given and what it answered."""
        if "next_memory" not in extras:
            raise ValueError("with memory=, the agent must return (actions, {'next_memory': ...})")
        answered = dict(flatten(_with_tuples(extras["next_memory"]), ("next_memory",)))
        if answered.keys() != {leaf.path for leaf in self.next_leaves}:
            raise ValueError(f"the agent gave {', '.join(map(label, answered))}, but its memory is {self}")
        columns: Arrays = {leaf.path: (array.copy(), leaf.dtype) for leaf, array in zip(self.leaves, values)}
        for leaf, given in zip(self.next_leaves, values):
            array, dtype = to_array(answered[leaf.path], leaf.path)
            if array.shape != given.shape:
                raise ValueError(
                    f"the agent's {leaf.name} has shape {array.shape}, but it was given {given.shape}: "
                    "a memory keeps its shape, with the envs on the first axis"
                )
            stored = array.copy() if dtype == leaf.dtype else cast(array, dtype, leaf.dtype, leaf.path)
            columns[leaf.path] = stored, leaf.dtype
        return columns


def _with_tuples(tree: Tree, depth: int = MAX_DEPTH) -> Tree:
    """A list of tensors is a nest here, as `[h, c]` is meant. Anywhere else it would be stacked into one."""
    if not depth:
        return tree
    if isinstance(tree, Mapping):
        return {key: _with_tuples(part, depth - 1) for key, part in tree.items()}
    has_tensors = isinstance(tree, list) and any(isinstance(part, torch.Tensor | Mapping | tuple) for part in tree)
    if has_tensors or isinstance(tree, tuple):
        return tuple(_with_tuples(part, depth - 1) for part in tree)
    return tree
