"""Nested fields: dicts and tuples with arrays at the leaves."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

FieldPath = tuple[str | int, ...]  # a str is a dict key, an int a tuple position
# A leaf, or dicts and tuples of trees. Only the data says which, so `batch.state["pixels"]` cannot be type-checked.
Tree = Any
MAX_DEPTH = 16


def label(path: FieldPath) -> str:
    """A path as people read it: `state.pixels`, `state.0`."""
    return ".".join(map(str, path))


def flatten(tree: object, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Tree]]:
    """Each leaf with its path, which starts with `path`. A tree that could not be stored is an error."""
    children: Iterable[tuple[str | int, object]]
    if isinstance(tree, tuple):
        children = enumerate(tree)
    elif isinstance(tree, Mapping):
        for key in tree:
            if not isinstance(key, str):
                where = f" in {label(path)!r}" if path else ""
                raise TypeError(f"field names must be strings, not {key!r}{where}")
        children = tree.items()
    else:
        yield path, tree
        return
    if path and not len(tree):
        raise ValueError(f"field {label(path)!r} is an empty {type(tree).__name__}, which holds nothing to store")
    if len(path) >= MAX_DEPTH:
        raise ValueError(f"field {path[0]!r} is nested more than {MAX_DEPTH} deep")
    for key, child in children:
        yield from flatten(child, (*path, key))


def unflatten(leaves: Iterable[tuple[FieldPath, object]]) -> Tree:
    """The inverse of `flatten`."""
    root: dict[str | int, Tree] = {}
    for path, value in leaves:
        if not path:
            return value
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = value
    return _restore_tuples(root)


def _restore_tuples(node: object) -> object:
    """Turn each dict whose keys are positions into a tuple."""
    if type(node) is not dict:
        return node
    if 0 in node:
        return tuple(_restore_tuples(node[position]) for position in range(len(node)))
    return {key: _restore_tuples(child) for key, child in node.items()}


def tree_map(function: Callable[[Any], object], tree: object) -> Tree:
    """Map over a tree of plain dicts and tuples."""
    if type(tree) is dict:
        return {key: tree_map(function, child) for key, child in tree.items()}
    if type(tree) is tuple:
        return tuple(tree_map(function, child) for child in tree)
    return function(tree)


def pick(tree: Tree, path: FieldPath) -> Tree:
    """The part of `tree` at `path`."""
    for key in path:
        tree = tree[key]
    return tree
