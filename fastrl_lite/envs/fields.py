"""The fields of a stepper's rows, and copying their values out of an env."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from fastrl_lite.data.convert import SAMPLER_FIELDS
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.spaces import space_leaves
from fastrl_lite.data.tree import Tree, pick, unflatten
from fastrl_lite.data.values import NUMPY_DTYPES, cast, common_dtype, to_array
from fastrl_lite.envs.ledger import SCALARS
from fastrl_lite.runtime.node import State

_STANDARD = {"state", "action", "next_state", "image", *(leaf.name for leaf in SCALARS), *SAMPLER_FIELDS}

RawInfo = Mapping[str, Any]  # as an env gives it
Info = dict[str, tuple[np.ndarray, str]]  # the chosen keys that an env gave, copied, with their dtypes


class Spaces:
    """The leaves of an env's observations and actions."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.state = space_leaves(observation_space, ("state",))
        self.action = space_leaves(action_space, ("action",))
        self.next_state = space_leaves(observation_space, ("next_state",))

    def fit(self, other: "Spaces") -> bool:
        return (self.state, self.action) == (other.state, other.action)

    def schema(self, extras: Iterable[Leaf]) -> Schema:
        return Schema.of([*self.state, *self.action, *self.next_state, *SCALARS, *extras])


def copied(value: Tree, leaves: list[Leaf], lead: tuple[int, ...] = ()) -> Tree:
    """A copy of a value of a space, in the space's dtypes. `lead` is the axis of a vector env."""
    if len(leaves[0].path) == 1:
        return _copied_leaf(value, leaves[0], lead)
    try:
        parts = [pick(value, leaf.path[1:]) for leaf in leaves]
    except (LookupError, TypeError) as error:
        raise ValueError(f"the env's {leaves[0].path[0]} lacks a part that its space declares: {error}") from None
    return unflatten((leaf.path[1:], _copied_leaf(part, leaf, lead)) for leaf, part in zip(leaves, parts))


def _copied_leaf(value: object, leaf: Leaf, lead: tuple[int, ...]) -> np.ndarray:
    array = np.array(value, NUMPY_DTYPES[leaf.dtype])
    if array.shape != lead + leaf.shape:
        raise ValueError(f"the env's {leaf.name} has shape {array.shape}, but its space says {lead + leaf.shape}")
    return array


def to_bytes(value: Tree, leaves: list[Leaf]) -> list[bytes]:
    """As `copied`, with the bytes of each leaf."""
    path, dtype, shape = leaves[0]
    if len(path) == 1 and getattr(value, "dtype", None) is NUMPY_DTYPES[dtype] and value.shape == shape:
        return [value.tobytes() if shape else bytes(value.data)]
    return [array.tobytes() for array in parts(copied(value, leaves), leaves)]


def from_bytes(raw: list[bytes], leaves: list[Leaf]) -> list[np.ndarray]:
    """The inverse of `to_bytes`, as read-only arrays with an env axis."""
    return [np.ndarray((1, *leaf.shape), NUMPY_DTYPES[leaf.dtype], part) for part, leaf in zip(raw, leaves)]


def parts(value: Tree, leaves: list[Leaf]) -> list[np.ndarray]:
    """The arrays of a nested value, in the order of its leaves."""
    return [pick(value, leaf.path[1:]) for leaf in leaves]


def nested(arrays: Iterable[np.ndarray], leaves: list[Leaf]) -> Tree:
    """The inverse of `parts`."""
    return unflatten((leaf.path[1:], array) for leaf, array in zip(leaves, arrays))


class InfoKeys:
    """Turns chosen keys of `info` into the extras `k` and `next_k`. The first step fixes their dtypes and shapes."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.keys = (keys,) if isinstance(keys, str) else tuple(keys)
        self.leaves: dict[str, Leaf] = {}
        self.taken = set(_STANDARD)
        for key in self.keys:
            if not isinstance(key, str):
                raise TypeError(f"info_keys must be strings, not {key!r}")
            if key in self.taken or key.startswith("next_"):
                raise ValueError(f"info_keys cannot hold {key!r}: that name, like any next_*, is taken")
            self.taken |= {key, f"next_{key}"}

    def copy(self, info: RawInfo) -> Info:
        found = {key: to_array(info[key], (key,)) for key in self.keys if key in info}
        return {key: (array.copy(), dtype) for key, (array, dtype) in found.items()}

    def of_one(self, vector_info: RawInfo, env: int) -> RawInfo:
        """One env's part of a vector env's info, in which `_k` marks the envs that gave `k`."""
        present = (key for key in self.keys if key in vector_info)
        given = (key for key in present if f"_{key}" not in vector_info or vector_info[f"_{key}"][env])
        return {key: vector_info[key][env] for key in given}

    def save_leaves(self) -> State:
        return {key: [leaf.dtype, list(leaf.shape)] for key, leaf in self.leaves.items()}

    def load_leaves(self, saved: State) -> None:
        self.leaves = {key: Leaf((key,), dtype, tuple(shape)) for key, (dtype, shape) in saved.items()}

    def extras(self, before: Info, after: Info) -> dict[str, np.ndarray]:
        """The fields of one row."""
        fields = {}
        for key in self.keys:
            if key not in after:
                raise ValueError(f"info_keys names {key!r}, but a step's info has no such key")
            if key not in self.leaves:
                dtype = common_dtype({info[key][1] for info in (before, after) if key in info})
                self.leaves[key] = Leaf((key,), dtype, after[key][0].shape)
            fields[key], fields[f"next_{key}"] = _fitted(before, self.leaves[key]), _fitted(after, self.leaves[key])
        return fields

    def extra_leaves(self) -> list[Leaf]:
        return [part for key, leaf in self.leaves.items() for part in (leaf, leaf._replace(path=(f"next_{key}",)))]

    def for_agent(self, infos: list[Info]) -> dict[str, np.ndarray]:
        """Each `next_k`, a row an env. Before any env has given `k`, it is a zero."""
        columns = {}
        for key in self.keys:
            seen = (Leaf((key,), info[key][1], info[key][0].shape) for info in infos if key in info)
            leaf = self.leaves.get(key) or next(seen, Leaf((key,), "float32"))
            columns[f"next_{key}"] = np.stack([_fitted(info, leaf) for info in infos])
        return columns


def _fitted(info: Info, leaf: Leaf) -> np.ndarray:
    if leaf.name not in info:
        return np.zeros(leaf.shape, NUMPY_DTYPES[leaf.dtype])
    array, dtype = info[leaf.name]
    if array.shape != leaf.shape:
        raise ValueError(f"info key {leaf.name!r} has shape {array.shape} here and {leaf.shape} elsewhere")
    return array if dtype == leaf.dtype else cast(array, dtype, leaf.dtype, leaf.path)
