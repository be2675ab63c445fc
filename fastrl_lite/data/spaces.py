"""The names, dtypes and shapes of the arrays in a Gymnasium space."""

import copy
from collections.abc import Iterable
from contextlib import suppress

from gymnasium import spaces

from fastrl_lite.data.cells import TEXT
from fastrl_lite.data.ragged import ragged_name
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import MAX_DEPTH, FieldPath, label
from fastrl_lite.data.values import dtype_name


def space_leaves(space: spaces.Space, path: FieldPath) -> list[Leaf]:
    """The arrays that a value of `space` consists of, named below `path`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        if not len(space):
            raise TypeError(f"{_named(space, path)} is empty, so it holds nothing to store. {_advice(path)}")
        if len(path) >= MAX_DEPTH:
            raise TypeError(f"{_named(space, path)} is nested more than {MAX_DEPTH} deep: flatten it in a wrapper")
        leaves = []
        for key, part in space_parts(space, path):
            leaves += space_leaves(part, (*path, key))
        return leaves
    if not isinstance(space, spaces.Space):
        raise TypeError(f"{label(path)!r} needs a Gymnasium space, not {space!r}")
    if isinstance(space, spaces.Sequence):
        return _sequence_leaves(space, path)
    if _holds_text(space):
        return [Leaf(path, TEXT)]
    if space.shape is None or space.dtype is None:
        raise TypeError(f"{_named(space, path)} has no fixed shape, and cannot be stored. {_advice(path)}")
    return [Leaf(path, dtype_name(space.dtype, path), tuple(map(int, space.shape)))]


def dense_leaves(space: spaces.Space, path: FieldPath, needed_by: str) -> list[Leaf]:
    """As `space_leaves`, but text and ragged arrays are refused, with an error that names `needed_by`."""
    leaves = space_leaves(space, path)
    for leaf in leaves:
        if leaf.varies:
            raise TypeError(f"{needed_by} needs numbers of a fixed shape, but the space of {leaf.name!r} gives {leaf}")
    return leaves


def _sequence_leaves(space: spaces.Sequence, path: FieldPath) -> list[Leaf]:
    items = dense_leaves(space.feature_space, path, "a Sequence space")
    if not space.stack and isinstance(space.feature_space, spaces.Dict | spaces.Tuple):
        raise TypeError(f"{_named(space, path)} has items of several parts, so it needs stack=True")
    return [Leaf(item.path, ragged_name(item.dtype, item.shape, item.path)) for item in items]


def _holds_text(space: spaces.Space) -> bool:
    if space.shape:
        return False
    if space.dtype is not None and space.dtype.kind != "O":
        return space.dtype.kind in "UT"
    with suppress(NotImplementedError):
        return isinstance(copy.deepcopy(space).sample(), str)  # of a copy, so that no seeded draw is used up
    return False


def _named(space: spaces.Space, path: FieldPath) -> str:
    return f"the {type(space).__name__} space of {label(path)!r}"


def _advice(path: FieldPath) -> str:
    if path[0] == "action":
        return "Give the env a space of numbers, as with gymnasium.wrappers.TransformAction."
    if len(path) == 2:
        return "Leave it out with state_keys=, or make it numbers with gymnasium.wrappers.TransformObservation."
    return "Give the env a space of numbers, as with gymnasium.wrappers.TransformObservation."


def space_parts(space: spaces.Dict | spaces.Tuple, path: FieldPath) -> Iterable[tuple[str | int, spaces.Space]]:
    if isinstance(space, spaces.Tuple):
        return enumerate(space.spaces)
    if not all(isinstance(key, str) for key in space):
        raise TypeError(f"the Dict space of {label(path)!r} needs strings as keys")
    return space.spaces.items()
