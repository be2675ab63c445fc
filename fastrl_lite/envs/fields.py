"""Converting an env's observations and actions to arrays, and checking them against their spaces."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized

import numpy as np
import torch
from gymnasium import Space, spaces

from fastrl_lite._core.stepping import Encoder
from fastrl_lite.agents.masks import MASK, join_mask
from fastrl_lite.data.cells import (
    TEXT,
    as_shown,
    cell_array,
    cell_values,
    checked_cells,
    item_of,
    raw_bytes,
    text_cells,
)
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.spaces import space_leaves, space_parts
from fastrl_lite.data.tree import FieldPath, Tree, pick, unflatten
from fastrl_lite.data.values import NUMPY_DTYPES
from fastrl_lite.envs.ledger import SCALARS

Raw = bytes | list[bytes]  # see `raw_bytes`


class Spaces:
    """An env's observation and action spaces, flattened into the leaf fields of a row."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.state = space_leaves(observation_space, ("state",))
        self.action = space_leaves(action_space, ("action",))
        self.next_state = space_leaves(observation_space, ("next_state",))
        sequences = _sequences(observation_space, ("state",)) | _sequences(action_space, ("action",))
        self._tuples = {path for path, space in sequences.items() if not space.stack}  # whose values are no arrays
        self.nested_sequences = [
            path for path, space in sequences.items() if isinstance(space.feature_space, spaces.Dict | spaces.Tuple)
        ]
        self.has_plain_actions = plain_dtype(self.action) is not None
        self._has_cells_in_actions = any(leaf.varies for leaf in self.action)
        self._has_choices = not isinstance(action_space, spaces.Box)
        self.mask_leaves = [at for at, leaf in enumerate(self.state) if leaf.path[1:2] == (MASK,)]
        is_flat = all(len(leaf.path) == 2 and not leaf.varies for leaf in self.state)
        self._flat_dict = [(leaf.path[1], NUMPY_DTYPES[leaf.dtype], leaf.shape) for leaf in self.state if is_flat]

    def is_masked(self, info_keys: Collection[str]) -> bool:
        """Whether an action mask binds random actions."""
        return self._has_choices and (bool(self.mask_leaves) or MASK in info_keys)

    def find_masks(
        self, states: Sequence[np.ndarray], infos: Sequence[Mapping[str, tuple[np.ndarray, str]]], envs: Sequence[int]
    ) -> Iterable[np.ndarray | None]:
        """The mask of each of these envs, from its row of an array for each leaf, or else from its kept info."""
        if self.mask_leaves:
            return join_mask([states[at].take(envs, 0) for at in self.mask_leaves], len(envs))
        return [join_mask([infos[env][MASK][0]])[0] if MASK in infos[env] else None for env in envs]

    def checked_state(self, observation: Tree) -> list[np.ndarray]:
        """As `checked_leaves`, and quicker for a dict of arrays that are just as their spaces say."""
        if self._flat_dict and type(observation) is dict:
            found = []
            for key, dtype, shape in self._flat_dict:
                part = observation.get(key)
                if type(part) is not np.ndarray or part.dtype is not dtype or part.shape != shape:
                    break
                found.append(part)
            else:
                return found
        return checked_leaves(observation, self.state)

    def action_for_env(self, arrays: Iterable[np.ndarray]) -> Tree:
        """From an array for each leaf, of one env or of a vector env, to a value of the action space."""
        if self._has_cells_in_actions:
            arrays = [self._as_in_space(*pair) if pair[1].varies else pair[0] for pair in zip(arrays, self.action)]
        return nested(arrays, self.action)

    def action_of_one_env(self, arrays: list[np.ndarray], env: int) -> Tree:
        """The same for one row of arrays that have an env axis."""
        return arrays[0][env] if self.has_plain_actions else self.action_for_env(array[env] for array in arrays)

    def _as_in_space(self, cells: np.ndarray | bytes, leaf: Leaf) -> Tree:
        if isinstance(cells, np.ndarray):
            return tuple(self._as_in_space(cell, leaf) for cell in cells)
        (value,) = cell_values(cell_array([cells], (1,)), leaf.dtype)
        if leaf.dtype == TEXT:
            return value
        return tuple(value.copy()) if leaf.path in self._tuples else value.copy()

    def fit(self, other: "Spaces") -> bool:
        return (self.state, self.action) == (other.state, other.action)

    def schema(self, extras: Iterable[Leaf]) -> Schema:
        return Schema.of([*self.state, *self.action, *self.next_state, *SCALARS, *extras])


def _sequences(space: Space, path: FieldPath) -> dict[FieldPath, spaces.Sequence]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return dict(found for key, part in space_parts(space, path) for found in _sequences(part, (*path, key)).items())
    return {path: space} if isinstance(space, spaces.Sequence) else {}


def checked_leaves(value: Tree, leaves: list[Leaf], lead: tuple[int, ...] = ()) -> list[np.ndarray]:
    """A value of a space as an array for each leaf, which may share its memory. `lead` is the axis of a vector env."""
    if len(leaves[0].path) == 1:
        return [checked_leaf(value, leaves[0], lead)]
    return [checked_leaf(part, leaf, lead) for leaf, part in zip(leaves, parts(value, leaves))]


def checked_leaf(value: object, leaf: Leaf, lead: tuple[int, ...] = ()) -> np.ndarray:
    """Check a value against one leaf. Numbers may round into a float dtype, and any other change is an error."""
    if leaf.varies:
        return _checked_ragged(value, leaf, lead)
    if isinstance(value, torch.Tensor):
        value = to_numpy(value)
    array = np.asarray(value)
    if array.shape != lead + leaf.shape:
        raise ValueError(f"the env's {leaf.name} has shape {array.shape}, but its space says {lead + leaf.shape}")
    dtype = NUMPY_DTYPES[leaf.dtype]
    if array.dtype == dtype:
        return array
    try:
        stored = _cast_unless_it_overflows(value, dtype)  # not `array`, in which a list of large integers has rounded
    except (ArithmeticError, TypeError, ValueError):
        raise _does_not_fit(array, leaf) from None
    may_round = dtype.kind == "c" or (dtype.kind == "f" and array.dtype.kind != "c")
    if not may_round and (stored != array).any():
        raise _does_not_fit(array[stored != array], leaf)
    return stored


def _checked_ragged(value: Tree, leaf: Leaf, lead: tuple[int, ...]) -> np.ndarray:
    """A vector env gives a tuple, with a value for each env."""
    if lead and (isinstance(value, str) or not isinstance(value, Sized) or (len(value),) != lead):
        raise ValueError(f"the env's {leaf.name} needs a value for each of {lead[0]} envs")
    values = list(value) if lead else [value]
    if leaf.dtype == TEXT:
        for text in values:
            if not isinstance(text, str):
                raise ValueError(f"the env's {leaf.name} is of type {type(text).__name__}, but its space says text")
        return text_cells(values, leaf.path).reshape(lead)
    item = item_of(leaf.dtype)
    cells = []
    for items in values:
        if isinstance(items, str) or not isinstance(items, Sized) or getattr(items, "ndim", 1) == 0:
            raise ValueError(f"the env's {leaf.name} is of type {type(items).__name__}, but its space is a Sequence")
        dense = Leaf(leaf.path, item.dtype, (len(items), *item.shape))
        cells.append(checked_leaf(items, dense).tobytes() if len(items) else b"")
    return checked_cells(cells, lead, leaf.path)


def to_numpy(value: object) -> np.ndarray:
    """Convert a value, or a tensor on any device, to a NumPy array."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)


@np.errstate(over="raise", under="ignore", invalid="ignore")
def _cast_unless_it_overflows(value: object, dtype: np.dtype) -> np.ndarray:
    return np.asarray(value, dtype)


def _does_not_fit(values: np.ndarray, leaf: Leaf) -> ValueError:
    shown = np.array2string(values.ravel(), threshold=6, separator=", ")
    return ValueError(
        f"the env's {leaf.name} is declared as {leaf.dtype}, which cannot hold {shown}. "
        "Declare a dtype that can, or convert the values in the env."
    )


def plain_dtype(leaves: list[Leaf]) -> np.dtype | None:
    """The dtype of a space that is one array. Hot loops skip the checks for a value of just that dtype and shape."""
    return NUMPY_DTYPES[leaves[0].dtype] if len(leaves[0].path) == 1 and not leaves[0].varies else None


def encoder(leaves: list[Leaf]) -> Encoder:
    """Like `checked_leaves`, but gives the `raw_bytes` of each leaf."""
    dtype = plain_dtype(leaves)
    example = None if dtype is None else np.zeros(leaves[0].shape, dtype)
    return Encoder(example, lambda value: [raw_bytes(array) for array in checked_leaves(value, leaves)])


def from_bytes(raw: list[Raw], leaves: list[Leaf]) -> list[np.ndarray]:
    """The inverse of an `encoder`, as read-only arrays with an env axis."""
    return [
        cell_array(part, (1,))
        if isinstance(part, list)
        else np.ndarray((1, *leaf.shape), NUMPY_DTYPES[leaf.dtype], part)
        for part, leaf in zip(raw, leaves)
    ]


def parts(value: Tree, leaves: list[Leaf]) -> list[np.ndarray]:
    """The arrays of a nested value, in the order of its leaves."""
    try:
        return [pick(value, leaf.path[1:]) for leaf in leaves]
    except (LookupError, TypeError) as error:
        raise ValueError(f"the env's {leaves[0].path[0]} lacks a part that its space declares: {error}") from None


def stacked(values: list[Tree], leaves: list[Leaf]) -> list[np.ndarray]:
    """Samples of a space as an array for each leaf, with a row for each sample."""
    columns = [values] if len(leaves[0].path) == 1 else zip(*(parts(value, leaves) for value in values))
    return [
        _checked_ragged(column, leaf, (len(values),)) if leaf.varies else np.array(column, NUMPY_DTYPES[leaf.dtype])
        for column, leaf in zip(columns, leaves)
    ]


def action_for_agent(arrays: Iterable[np.ndarray], leaves: list[Leaf]) -> Tree:
    """Copy the previous actions into the tensors that an agent's `step` shows."""
    return nested((as_shown(array, leaf.dtype) for array, leaf in zip(arrays, leaves)), leaves)


def nested(arrays: Iterable[np.ndarray], leaves: list[Leaf]) -> Tree:
    """The inverse of `parts`."""
    return unflatten((leaf.path[1:], array) for leaf, array in zip(leaves, arrays))
