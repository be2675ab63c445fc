"""Gymnasium spaces as leaves."""

from collections.abc import Iterable

from gymnasium import spaces

from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import MAX_DEPTH, FieldPath, label
from fastrl_lite.data.values import dtype_name


def space_leaves(space: spaces.Space, path: FieldPath) -> list[Leaf]:
    """The arrays that a value of `space` consists of, named below `path`."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space) and len(path) < MAX_DEPTH:
        leaves = []
        for key, part in _parts(space, path):
            leaves += space_leaves(part, (*path, key))
        return leaves
    if not isinstance(space, spaces.Space):
        raise TypeError(f"{label(path)!r} needs a Gymnasium space, not {space!r}")
    if space.shape is None or space.dtype is None:
        raise TypeError(f"the {type(space).__name__} space of {label(path)!r} has no fixed shape, and cannot be stored")
    return [Leaf(path, dtype_name(space.dtype, path), tuple(map(int, space.shape)))]


def _parts(space: spaces.Dict | spaces.Tuple, path: FieldPath) -> Iterable[tuple[str | int, spaces.Space]]:
    if isinstance(space, spaces.Tuple):
        return enumerate(space.spaces)
    if not all(isinstance(key, str) for key in space):
        raise TypeError(f"the Dict space of {label(path)!r} needs strings as keys")
    return space.spaces.items()
