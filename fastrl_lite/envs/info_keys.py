"""Chosen keys of an env's `info`, as fields of its rows."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastrl_lite.data.convert import SAMPLER_FIELDS
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.values import NUMPY_DTYPES, cast, common_dtype, to_array
from fastrl_lite.envs.ledger import SCALARS
from fastrl_lite.runtime.node import State

_STANDARD = {"state", "action", "next_state", "image", *(leaf.name for leaf in SCALARS), *SAMPLER_FIELDS}

RawInfo = Mapping[str, Any]  # as an env gives it
Info = dict[str, tuple[np.ndarray, str]]  # the chosen keys that an env gave, copied, with their dtypes


class InfoKeys:
    """Turns chosen keys of `info` into the extras `k` and `next_k`.

    `keys` may map each to a default, which fixes its dtype and shape. Otherwise, or for None, the first step does.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self.keys = (keys,) if isinstance(keys, str) else tuple(keys)
        self.taken = set(_STANDARD)
        for key in self.keys:
            if not isinstance(key, str):
                raise TypeError(f"info_keys must be strings, not {key!r}")
            if key in self.taken or key.startswith("next_"):
                raise ValueError(f"info_keys cannot hold {key!r}: that name, like any next_*, is taken")
            self.taken |= {key, f"next_{key}"}
        self.defaults = _checked_defaults(keys) if isinstance(keys, Mapping) else {}
        self.leaves = {key: Leaf((key,), dtype, array.shape) for key, (array, dtype) in self.defaults.items()}

    def copy(self, info: RawInfo) -> Info:
        return self.defaults | {key: self._copied(key, info[key]) for key in self.keys if key in info}

    def _copied(self, key: str, value: object) -> tuple[np.ndarray, str]:
        # A Python float means float32, but must not pass through that on its way into a field of another dtype.
        array, dtype = to_array(value, (key,), "float64" if type(value) is float and key in self.leaves else None)
        return array.copy(), dtype

    def of_one(self, vector_info: RawInfo, env: int) -> RawInfo:
        """One env's part of a vector env's info, in which `_k` marks the envs that gave `k`."""
        present = (key for key in self.keys if key in vector_info)
        given = (key for key in present if f"_{key}" not in vector_info or vector_info[f"_{key}"][env])
        return {key: vector_info[key][env] for key in given}

    def describe_defaults(self) -> str:
        return ", ".join(f"{key}: {dtype} {array.tolist()}" for key, (array, dtype) in self.defaults.items())

    def save_leaves(self) -> State:
        return {key: [leaf.dtype, list(leaf.shape)] for key, leaf in self.leaves.items()}

    def load_leaves(self, saved: State) -> None:
        self.leaves |= {key: Leaf((key,), dtype, tuple(shape)) for key, (dtype, shape) in saved.items()}

    def extras(self, before: Info, after: Info) -> dict[str, np.ndarray]:
        """The fields of one row."""
        fields = {}
        for key in self.keys:
            if key not in after:
                raise ValueError(
                    f"info_keys names {key!r}, but a step's info has no such key. "
                    f"If only some steps give it, add a default: info_keys={{{key!r}: 0.0}}"
                )
            if key not in self.leaves:
                dtype = common_dtype({info[key][1] for info in (before, after) if key in info})
                self.leaves[key] = Leaf((key,), dtype, after[key][0].shape)
            fields[key], fields[f"next_{key}"] = _fitted(before, self.leaves[key]), _fitted(after, self.leaves[key])
        return fields

    def extra_leaves(self) -> list[Leaf]:
        """In the order of `extras`, though a key with a default has its leaf sooner."""
        leaves = (self.leaves[key] for key in self.keys if key in self.leaves)
        return [part for leaf in leaves for part in (leaf, leaf._replace(path=(f"next_{leaf.name}",)))]

    def for_agent(self, infos: list[Info]) -> dict[str, np.ndarray]:
        """Each `next_k`, a row an env. Before any env has given `k`, it is a zero."""
        columns = {}
        for key in self.keys:
            seen = (Leaf((key,), info[key][1], info[key][0].shape) for info in infos if key in info)
            leaf = self.leaves.get(key) or next(seen, Leaf((key,), "float32"))
            columns[f"next_{key}"] = np.stack([_fitted(info, leaf) for info in infos])
        return columns


def _checked_defaults(given: Mapping[str, object]) -> Info:
    defaults = {}
    for key, default in given.items():
        if default is None:
            continue
        if "." in key:  # or its default would stand in at every step, in silence
            raise ValueError(f"info_keys cannot reach into a nested info, as {key!r} would: flatten it in a wrapper")
        array, dtype = to_array(default, (key,))
        defaults[key] = array.copy(), dtype
    return defaults


def _fitted(info: Info, leaf: Leaf) -> np.ndarray:
    if leaf.name not in info:
        return np.zeros(leaf.shape, NUMPY_DTYPES[leaf.dtype])
    array, dtype = info[leaf.name]
    if array.shape != leaf.shape:
        raise ValueError(f"info key {leaf.name!r} has shape {array.shape} here and {leaf.shape} elsewhere")
    if dtype == leaf.dtype:
        return array
    try:
        return cast(array, dtype, leaf.dtype, leaf.path)
    except ValueError as error:
        default = f"np.zeros({leaf.shape}, np.float64)" if leaf.shape else "np.float64(0)"
        raise ValueError(
            f"{error}. An info key takes its dtype from its first value, unless you declare it with a default: "
            f"info_keys={{{leaf.name!r}: {default}}}"
        ) from None
