"""Unpickling a checkpoint without running code that came with it.

An untrusted pickle may name only plain data, and the classes of objects that the loading pipeline holds itself. A
class of a script or a notebook is saved with its definition, which only a trusted load runs: any other takes the
pipeline's own class of that name. What passes is pickled again, so workers load only bytes that this process wrote.
"""

import contextlib
import hashlib
import io
import pickle
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np
import torch

Name = tuple[str, str]  # a module, and a qualified name in it

_PATHS = "PosixPath PurePosixPath WindowsPath PureWindowsPath"
_PLAIN_NAMES = {
    "builtins": "bool int float complex str bytes bytearray list tuple dict set frozenset range slice",
    "collections": "deque OrderedDict defaultdict Counter",
    "datetime": "date time datetime timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,
    "random": "Random",
    "types": "SimpleNamespace",
    "numpy": " ".join(["dtype", "ndarray", *(kind.__name__ for kind in np.sctypeDict.values())]),
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric": "_frombuffer",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64 PCG64DXSM",
    "numpy.random._philox": "Philox",
    "numpy.random._sfc64": "SFC64",
    "torch": " ".join(["Size", "device", *(name for name, got in vars(torch).items() if type(got) is torch.dtype)]),
    "torch._C": "Generator",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter",
}
_PLAIN = {(module, name) for module, names in _PLAIN_NAMES.items() for name in names.split()}
# By the digest of a definition. Running one again would give the live class's methods copies of their globals.
_local_classes: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()


class UntrustedError(ValueError):
    """A state names something that only `trust=True` loads."""

    def __str__(self) -> str:
        return (
            f"state_dict holds {self.args[0]}, which is neither plain data nor a class that this pipeline holds when "
            "it is new. Loading it could run any code. If you trust whoever wrote it, pass trust=True to "
            "load_state_dict or data_loader"
        )


class Admitted(dict[str, Any]):
    """A node's state whose pickles have been checked, or are trusted. No untrusted pickle can name this class."""


class Pickler(cloudpickle.Pickler):
    """It saves a class that cannot be imported as its name beside its definition."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._classes: dict[Name, type] = {}
        self._tagged: dict[Name, tuple[object, ...]] = {}
        self._is_listing = False

    def list_classes(self, value: object) -> dict[Name, type]:
        """Those that a pickle of `value` names, but not those that its functions use."""
        self._is_listing = True
        with contextlib.suppress(Exception):  # no state holds what cannot be pickled
            self.dump(value)
        return self._classes

    def persistent_id(self, value: Any) -> object:
        if not isinstance(value, type) or issubclass(value, type):  # a metaclass would build classes
            return "function" if self._is_listing and type(value) is types.FunctionType else None
        name = value.__module__, value.__qualname__
        if self._classes.setdefault(name, value) is not value or not (name[0] == "__main__" or "<locals>" in name[1]):
            return None
        if name not in self._tagged:
            definition = b"" if self._is_listing else cloudpickle.dumps(value)
            _local_classes[hashlib.sha256(definition).digest()] = value
            self._tagged[name] = "class", *name, definition
        return self._tagged[name]


class OwnClasses:
    """The classes in a pipeline's own objects. `examples` is read only as far as needed, since it may make envs."""

    def __init__(self, examples: Iterable[object], pickler: Callable[[io.BytesIO], Pickler]) -> None:
        self._lists = (pickler(io.BytesIO()).list_classes(example) for example in examples)
        self._classes: dict[Name, type] = {}

    def find(self, name: Name) -> type:
        while name not in self._classes and (listed := next(self._lists, None)) is not None:
            self._classes = listed | self._classes
        if name not in self._classes or name[1] == "CloudpickleWrapper":  # which unpickles the bytes that it is given
            raise UntrustedError(".".join(name))
        return self._classes[name]


class Unpickler(pickle.Unpickler):
    """With `own`, it resolves only those classes and plain data. With None, it trusts the pickle."""

    def __init__(self, data: bytes, own: OwnClasses | None) -> None:
        super().__init__(io.BytesIO(data))
        self._own = own

    def is_plain(self, module: str, name: str) -> bool:
        """Whether any state may name this."""
        return (module, name) in _PLAIN

    def find_class(self, module: str, name: str) -> object:
        if self._own is None or self.is_plain(module, name):
            return super().find_class(module, name)
        if (module, name) == ("torch.storage", "_load_from_bytes"):  # which would trust the pickle inside a tensor
            return _load_storage
        if module.startswith("cloudpickle"):
            raise UntrustedError("code, such as a lambda or a local function")
        return self._own.find((module, name))

    def persistent_load(self, tagged: Any) -> object:
        match tagged:
            case "class", module, name, definition:
                if self._own is not None:
                    return self._own.find((module, name))
                digest = hashlib.sha256(definition).digest()
                return _local_classes.get(digest) or _local_classes.setdefault(digest, pickle.loads(definition))
        raise pickle.UnpicklingError("it holds an unknown kind of item")


def _load_storage(data: bytes) -> object:
    return torch.load(io.BytesIO(data), weights_only=True)
