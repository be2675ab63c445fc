"""The spaces of an exported dataset: those of the env that made the rows, or else ones that hold the rows."""

from collections.abc import Mapping
from contextlib import closing, suppress
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from fastrl_lite.data import StepBatch
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.spaces import dense_leaves
from fastrl_lite.data.tree import FieldPath, Tree, unflatten
from fastrl_lite.data.values import widened_dtype
from fastrl_lite.interop.reading import next_path

_MAX_CHOICES = 2**20  # an integer with a wider range is a quantity


class EnvSpaces(NamedTuple):
    observation: spaces.Space
    action: spaces.Space
    env_spec: EnvSpec | None = None

    def list_leaves(self) -> list[Leaf]:
        """The leaves of `state` and `action` in rows of these spaces."""
        return [
            *dense_leaves(self.observation, ("state",), "Minari"),
            *dense_leaves(self.action, ("action",), "Minari"),
        ]


def noted_env_spaces(notes: Mapping[str, object], schema: Schema) -> EnvSpaces | None:
    """The spaces of the one env that `notes` name, if it can be made here and the rows fit it."""
    env_id = _noted_env_id(notes)
    if env_id is None:
        return None
    stored = {leaf for leaf in schema.leaves if leaf.path[0] in ("state", "action")}
    # Through `gym.spec`, which knows only registered envs: stored text must not choose a module to import.
    with suppress(Exception), closing(gym.make(gym.spec(env_id))) as env:
        found = EnvSpaces(env.observation_space, env.action_space, env.spec)
        if set(found.list_leaves()) == stored:
            return found
    return None


def env_notes(spec: EnvSpec | None) -> dict[str, object]:
    """Notes with the env's id, if that alone makes the same env. A later export takes its spaces from there."""
    return {"env": spec.id} if spec is not None and is_as_registered(spec) else {}


def is_as_registered(spec: EnvSpec) -> bool:
    registered = gym.registry.get(spec.id)
    return (
        registered is not None
        and spec.kwargs == registered.kwargs
        and spec.max_episode_steps == registered.max_episode_steps
        and spec.additional_wrappers == registered.additional_wrappers
    )


def _noted_env_id(notes: Mapping[str, object]) -> str | None:
    """`collect` notes each of its runs, and an imported dataset notes its env."""
    match notes:
        case {"runs": [*runs]}:
            ids = {_env_id_of_run(run) for run in runs}
            return ids.pop() if len(ids) == 1 else None
        case {"env": str(env_id)}:
            return env_id
    return None


def _env_id_of_run(run: object) -> str | None:
    match run:
        case {"env": str(name)}:
            return name.rpartition(":")[2]  # less the module of `module:Env-v0`
    return None


class SpaceInference:
    """Spaces that hold all rows seen. Small integers are taken for choices, and anything else for a `Box`."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        # The lowest and the highest value so far. Both start at 0, which every space of choices then includes.
        self._bounds: dict[FieldPath, np.ndarray] = {
            leaf.path: np.zeros((2, *leaf.shape), np.int64) for leaf in schema.leaves if _may_be_choice(leaf)
        }

    def observe(self, batch: StepBatch) -> None:
        arrays = batch.to_arrays()
        for path, bounds in self._bounds.items():
            seen = [arrays[field][0] for field in (path, next_path(path)) if field in arrays]
            values = np.concatenate([bounds, *seen])
            bounds[:] = values.min(0), values.max(0)

    def infer(self) -> EnvSpaces:
        return EnvSpaces(self._field_space("state"), self._field_space("action"))

    def _field_space(self, name: str) -> spaces.Space:
        leaves = [leaf for leaf in self._schema.leaves if leaf.path[0] == name]
        return nested_space(unflatten((leaf.path[1:], self._leaf_space(leaf)) for leaf in leaves))

    def _leaf_space(self, leaf: Leaf) -> spaces.Space:
        if leaf.path in self._bounds:
            low, high = self._bounds[leaf.path]
            if low.min() > -_MAX_CHOICES and high.max() < _MAX_CHOICES:
                choices = spaces.MultiDiscrete if leaf.shape else spaces.Discrete
                return choices(high - low + 1, start=low)
        return widest_box(leaf)


def widest_box(leaf: Leaf) -> spaces.Box:
    dtype = np.dtype(widened_dtype(leaf.dtype))
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, leaf.shape, dtype.type)
    if dtype.kind == "b":
        return spaces.Box(0, 1, leaf.shape, dtype.type)
    return spaces.Box(-np.inf, np.inf, leaf.shape, dtype.type)


def _may_be_choice(leaf: Leaf) -> bool:
    if leaf.dtype != "int64" or not leaf.nbytes:
        return False
    return leaf.path[0] == "action" or (leaf.path[0] == "state" and not leaf.shape)


def nested_space(tree: Tree) -> spaces.Space:
    if isinstance(tree, dict):
        return spaces.Dict({key: nested_space(part) for key, part in tree.items()})
    if isinstance(tree, tuple):
        return spaces.Tuple(map(nested_space, tree))
    return tree
