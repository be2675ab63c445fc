"""The spaces of an exported dataset: those of the env that made the rows, or else ones that hold the rows."""

from contextlib import closing, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.spaces import space_leaves
from fastrl_lite.data.tree import FieldPath, unflatten

_MAX_CHOICES = 2**20  # an integer with a wider range is a quantity


class Ranges:
    """The lowest and highest values of the observations and actions that may be choices."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        choices = (leaf for leaf in schema.leaves if leaf.dtype == "int64" and leaf.nbytes)
        self.bounds = {
            leaf.path: np.zeros((2, *leaf.shape), np.int64)
            for leaf in choices
            if leaf.path[0] == "action" or (leaf.path[0] == "state" and not leaf.shape)
        }

    def note(self, found: dict[FieldPath, np.ndarray]) -> None:
        for path, bounds in self.bounds.items():
            values = np.concatenate([bounds, found[path], found.get((f"next_{path[0]}", *path[1:]), bounds)])
            bounds[:] = values.min(0), values.max(0)

    def choose(self, notes: dict[str, Any]) -> tuple[spaces.Space, spaces.Space, Any]:
        """The observation space, the action space, and the env's spec if the rows fit it."""
        leaves = [[leaf for leaf in self.schema.leaves if leaf.path[0] == name] for name in ("state", "action")]
        with suppress(Exception):  # whatever stops the env from being made here
            # Only an env that is registered already: stored text must not choose a module to import.
            (name,) = {run["env"].rpartition(":")[2] for run in notes["runs"]} if "runs" in notes else {notes["env"]}
            with closing(gym.make(gym.spec(name))) as env:
                own = space_leaves(env.observation_space, ("state",)), space_leaves(env.action_space, ("action",))
                if list(map(set, own)) == list(map(set, leaves)):
                    return env.observation_space, env.action_space, env.spec
        state, action = (_nested(unflatten((leaf.path[1:], self._infer(leaf)) for leaf in part)) for part in leaves)
        return state, action, None

    def _infer(self, leaf: Leaf) -> spaces.Space:
        dtype: Any = np.dtype("float32" if leaf.dtype == "bfloat16" else leaf.dtype)
        if leaf.path in self.bounds:
            low, high = self.bounds[leaf.path]
            if low.min() > -_MAX_CHOICES and high.max() < _MAX_CHOICES:
                return (spaces.MultiDiscrete if leaf.shape else spaces.Discrete)(high - low + 1, start=low)
        if dtype.kind in "iu":
            return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, leaf.shape, dtype)
        return (
            spaces.Box(0, 1, leaf.shape, dtype) if dtype.kind == "b" else spaces.Box(-np.inf, np.inf, leaf.shape, dtype)
        )


def _nested(tree: Any) -> spaces.Space:
    if isinstance(tree, dict):
        return spaces.Dict({key: _nested(part) for key, part in tree.items()})
    return spaces.Tuple(map(_nested, tree)) if isinstance(tree, tuple) else tree
