"""Gymnasium spaces as leaves."""

from collections.abc import Iterable

from gymnasium import spaces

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
        for key, part in _parts(space, path):
            leaves += space_leaves(part, (*path, key))
        return leaves
    if not isinstance(space, spaces.Space):
        raise TypeError(f"{label(path)!r} needs a Gymnasium space, not {space!r}")
    if space.dtype is not None and space.dtype.kind in "US":
        raise TypeError(f"{_named(space, path)} holds text, which cannot be stored. {_advice(path)}")
    if space.shape is None or space.dtype is None:
        raise TypeError(f"{_named(space, path)} has no fixed shape, and cannot be stored. {_advice(path)}")
    return [Leaf(path, dtype_name(space.dtype, path), tuple(map(int, space.shape)))]


def _named(space: spaces.Space, path: FieldPath) -> str:
    return f"the {type(space).__name__} space of {label(path)!r}"


def _advice(path: FieldPath) -> str:
    if path[0] == "action":
        return "Give the env a space of numbers, as with gymnasium.wrappers.TransformAction."
    if len(path) == 2:
        return "Leave it out with gymnasium.wrappers.FilterObservation, or make it numbers with TransformObservation."
    return "Give the env a space of numbers, as with gymnasium.wrappers.TransformObservation."


def _parts(space: spaces.Dict | spaces.Tuple, path: FieldPath) -> Iterable[tuple[str | int, spaces.Space]]:
    if isinstance(space, spaces.Tuple):
        return enumerate(space.spaces)
    if not all(isinstance(key, str) for key in space):
        raise TypeError(f"the Dict space of {label(path)!r} needs strings as keys")
    return space.spaces.items()
