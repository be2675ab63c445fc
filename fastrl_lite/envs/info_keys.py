"""Chosen keys of an env's `info`, as fields of its rows."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from fastrl_lite.agents.masks import MASK
from fastrl_lite.data.cells import TEXT, as_shown, blank, text_cells
from fastrl_lite.data.convert import SAMPLER_FIELDS
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import Tree
from fastrl_lite.data.values import cast, common_dtype, to_array
from fastrl_lite.envs.fields import to_numpy
from fastrl_lite.envs.ledger import SCALARS
from fastrl_lite.runtime.pipe import State

_STANDARD = {"state", "action", "next_state", "image", *(leaf.name for leaf in SCALARS), *SAMPLER_FIELDS}
GLOBAL_STATE = "global_state"  # of a game

RawInfo = Mapping[str, Any]  # as an env gives it
Info = dict[str, tuple[np.ndarray, str]]  # the chosen keys that an env gave, copied, with their dtypes


class InfoKeys:
    """Turns chosen keys of `info` into the extras `k` and `next_k`.

    `keys` may map each to a default, which fixes its dtype and shape. Otherwise, or for None, the first step does.
    A dotted key with a default reaches into a nested info, and its fields are named with `_`.
    """

    def __init__(self, keys: Iterable[str], has_global_state: bool = False) -> None:
        self.keys = (keys,) if isinstance(keys, str) else tuple(keys)
        for key in self.keys:
            if not isinstance(key, str):
                raise TypeError(f"info_keys must be strings, not {key!r}")
        self.keys += (GLOBAL_STATE,) if has_global_state else ()
        self.defaults = _checked_defaults(keys) if isinstance(keys, Mapping) else {}
        self._paths = {key: key.split(".") for key in self.defaults if "." in key}
        self._names = {key: "_".join(self._paths.get(key, [key])) for key in self.keys}
        self.taken = set(_STANDARD)
        for key in self.keys:
            name = self._names[key]
            if name in self.taken or name.startswith("next_"):
                raise ValueError(f"info_keys cannot hold {key!r}: the name {name!r}, like any next_*, is taken")
            self.taken |= {name, f"next_{name}"}
        self.leaves = {key: self._leaf(key, dtype, array.shape) for key, (array, dtype) in self.defaults.items()}

    def reserve(self, name: str) -> None:
        """Note another field that the rows will have."""
        if name in self._names.values():
            raise ValueError(f"info_keys cannot hold {name!r}: these rows have a field of that name already")
        self.taken.add(name)

    def add_mask(self, example: object) -> None:
        """Also keep the action mask that a turn-based game gives. Where it gives none, the rows have zeros."""
        array, dtype = _to_array(example, MASK)
        self._add_mask(dtype, array.shape)

    def _add_mask(self, dtype: str, shape: tuple[int, ...]) -> None:
        self.reserve(MASK)
        self.reserve(f"next_{MASK}")
        self.keys, self._names[MASK] = (*self.keys, MASK), MASK
        self.defaults[MASK], self.leaves[MASK] = (blank(shape, dtype), dtype), self._leaf(MASK, dtype, shape)

    def _leaf(self, key: str, dtype: str, shape: tuple[int, ...] = ()) -> Leaf:
        return Leaf((self._names[key],), dtype, shape)

    def flattened(self, info: RawInfo) -> RawInfo:
        """The info, with the value of each dotted key under that key."""
        if not self._paths:
            return info
        found = {key: _levels(info, path) for key, path in self._paths.items()}
        return {key: levels[-1][self._paths[key][-1]] for key, levels in found.items() if levels} | dict(info)

    def copy(self, info: RawInfo) -> Info:
        if self._paths:
            info = self.flattened(info)
        return self.defaults | {key: self._copied(key, info[key]) for key in self.keys if key in info}

    def _copied(self, key: str, value: object) -> tuple[np.ndarray, str]:
        # A Python float means float32, but must not pass through that on its way into a field of another dtype.
        array, dtype = _to_array(value, key, "float64" if type(value) is float and key in self.leaves else None)
        return array.copy(), dtype

    def split(self, vector_info: RawInfo, envs: list[int]) -> list[dict[str, object]]:
        """These envs' parts of a vector env's info. At each level of it, `_k` marks the envs that gave `k`."""
        infos: list[dict[str, object]] = [{} for _ in envs]
        for key in self.keys:
            path = [key] if key in vector_info else self._paths.get(key, [key])
            levels = _levels(vector_info, path)
            if not levels:
                by_env = vector_info.get(path[0])
                if isinstance(by_env, np.ndarray) and by_env.dtype.hasobject:  # dicts, as before Gymnasium 1.0
                    for info, env in zip(infos, envs):
                        if inner := _levels(by_env[env], path[1:]):
                            info[key] = inner[-1][path[-1]]
                continue
            masks = [to_numpy(level[f"_{name}"]) for level, name in zip(levels, path) if f"_{name}" in level]
            values = levels[-1][path[-1]]
            if isinstance(values, torch.Tensor):
                values = values.cpu()  # all at once, and not a transfer for each env
            # A simulator also logs single numbers, such as a mean over its envs.
            is_shared = not isinstance(values, list | tuple) and not getattr(values, "ndim", 0)
            for info, env in zip(infos, envs):
                if all(mask[env] for mask in masks):
                    info[key] = values if is_shared else values[env]
        return infos

    def describe_defaults(self) -> str:
        return ", ".join(f"{key}: {dtype} {array.tolist()}" for key, (array, dtype) in self.defaults.items())

    def save_leaves(self) -> State:
        return {key: [leaf.dtype, list(leaf.shape)] for key, leaf in self.leaves.items()}

    def load_leaves(self, saved: State) -> None:
        if MASK in saved and MASK not in self.keys:
            self._add_mask(saved[MASK][0], tuple(saved[MASK][1]))
        self.leaves |= {key: self._leaf(key, dtype, tuple(shape)) for key, (dtype, shape) in saved.items()}

    def extras(self, before: Info, after: Info) -> dict[str, np.ndarray]:
        """The fields of one row."""
        fields = {}
        for key in self.keys:
            if key not in after:
                raise ValueError(
                    f"info_keys names {key!r}, but a step's info has no such key. "
                    f"If only some steps give it, or it is nested, add a default: info_keys={{{key!r}: 0.0}}"
                )
            if key not in self.leaves:
                dtypes = {info[key][1] for info in (before, after) if key in info}
                dtype = TEXT if TEXT in dtypes else common_dtype(dtypes)
                self.leaves[key] = self._leaf(key, dtype, after[key][0].shape)
            leaf, name = self.leaves[key], self._names[key]
            fields[name], fields[f"next_{name}"] = _fitted(before, key, leaf), _fitted(after, key, leaf)
        return fields

    def extra_leaves(self) -> list[Leaf]:
        """In the order of `extras`, though a key with a default has its leaf sooner."""
        leaves = (self.leaves[key] for key in self.keys if key in self.leaves)
        return [part for leaf in leaves for part in (leaf, leaf._replace(path=(f"next_{leaf.name}",)))]

    def for_agent(self, infos: list[Info]) -> dict[str, Tree]:
        """Each `next_k`, a row an env. Before any env has given `k`, it is a zero."""
        columns = {}
        for key in self.keys:
            seen = (self._leaf(key, info[key][1], info[key][0].shape) for info in infos if key in info)
            leaf = self.leaves.get(key) or next(seen, self._leaf(key, "float32"))
            columns[f"next_{leaf.name}"] = as_shown(np.stack([_fitted(info, key, leaf) for info in infos]), leaf.dtype)
        return columns


def _to_array(value: object, key: str, dtype: str | None = None) -> tuple[np.ndarray, str]:
    return (text_cells(value, (key,)), TEXT) if isinstance(value, str) else to_array(value, (key,), dtype)


def _checked_defaults(given: Mapping[str, object]) -> Info:
    defaults = {}
    for key, default in given.items():
        if default is None:
            continue
        array, dtype = _to_array(default, key)
        defaults[key] = array.copy(), dtype
    return defaults


def _levels(info: RawInfo, path: list[str]) -> list[RawInfo]:
    """The mappings that hold each name of a path in turn, or none if the path leads nowhere."""
    levels = []
    for name in path:
        if not isinstance(info, Mapping) or name not in info:
            return []
        levels.append(info)
        info = info[name]
    return levels


def _fitted(info: Info, key: str, leaf: Leaf) -> np.ndarray:
    if key not in info:
        return blank(leaf.shape, leaf.dtype)
    array, dtype = info[key]
    if array.shape != leaf.shape:
        raise ValueError(f"info key {key!r} has shape {array.shape} here and {leaf.shape} elsewhere")
    if dtype == leaf.dtype:
        return array
    if TEXT in (dtype, leaf.dtype):
        raise ValueError(f"info key {key!r} is {dtype} here and {leaf.dtype} elsewhere")
    try:
        return cast(array, dtype, leaf.dtype, leaf.path)
    except ValueError as error:
        default = f"np.zeros({leaf.shape}, np.float64)" if leaf.shape else "np.float64(0)"
        raise ValueError(
            f"{error}. An info key takes its dtype from its first value, unless you declare it with a default: "
            f"info_keys={{{key!r}: {default}}}"
        ) from None
