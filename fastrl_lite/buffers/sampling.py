"""One handle's sampler and random generator, and their stored form."""

import copy
import json
import os
import warnings
import zlib
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from fastrl_lite._arguments import check_optional_int
from fastrl_lite.buffers.prioritized import PrioritizedSampler
from fastrl_lite.buffers.sampler import Sampler, UniformSampler
from fastrl_lite.buffers.sequence import SequenceSampler
from fastrl_lite.data import codec, packing
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError

_BUILT_IN: dict[str, type[Sampler]] = {c.__name__: c for c in (UniformSampler, PrioritizedSampler, SequenceSampler)}


class Sampling:
    """The stored form is one row in our codec, with a JSON header and the sampler's arrays, and then its CRC-32."""

    def __init__(self, sampler: Sampler | None, seed: int | None) -> None:
        if not isinstance(sampler, Sampler | None):
            raise TypeError(f"sampler must be a Sampler, such as PrioritizedSampler(), not {sampler!r}")
        self._given, self._seed = sampler, check_optional_int("seed", seed, 0)
        self._rng = np.random.default_rng(self._seed)
        self._process = os.getpid()
        self._differs = self._drawn = False

    def start(self, capacity: int, stored: bytes | None, place: str) -> None:
        """Take up the given sampler, or else the stored one; and the stored state, if it is of that kind."""
        header, arrays = _decode(stored, place) if stored is not None else ({"kind": UniformSampler.__name__}, {})
        sampler = self._given
        with codec.damaged(place):
            if sampler is None and header["kind"] in _BUILT_IN:
                sampler = _BUILT_IN[header["kind"]](**header.get("settings", {}))
            elif sampler is None:
                warnings.warn(f"pass sampler={header['kind']}(...) to go on with it; sampling uniformly", stacklevel=4)
                sampler = UniformSampler()
            # State belongs to one handle, so a second buffer gets a sampler of its own.
            self.sampler: Sampler = copy.copy(sampler) if sampler._in_use else sampler
            self.sampler.start(capacity)
            if stored is not None and header["kind"] == type(sampler).__name__:
                self.sampler.load_state_dict(arrays)
            if self._seed is None and header.get("rng"):
                self._rng.bit_generator.state = header["rng"]
        self.sampler._in_use, self.sampler.changed = True, False
        described = header["kind"], header.get("settings", {})
        self._differs = self._given is not None and described != (type(sampler).__name__, sampler.settings())

    def rng(self) -> np.random.Generator:
        if self._process != os.getpid():
            self._moved()
        self._drawn = True
        return self._rng

    def _moved(self) -> None:
        # Copies of one handle in several workers must not all draw the same rows.
        self._process, worker = os.getpid(), get_worker_info()
        if worker is not None:
            self._rng = np.random.default_rng([worker.seed, int(self._rng.integers(2**62))])
        elif self._seed is None:
            self._rng = np.random.default_rng()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_given": None}

    def worth_saving(self, nothing_stored: Any) -> bool:
        """A handle that only collects, or only samples, must not overwrite the priorities of the one that learns."""
        return self.sampler.changed or (self._differs and (self._drawn or nothing_stored()))

    def saved(self) -> None:
        self.sampler.changed = self._differs = False

    def encode(self, with_rng: bool) -> bytes:
        rng = self._rng.bit_generator.state if with_rng else None
        header = json.dumps({"kind": type(self.sampler).__name__, "settings": self.sampler.settings(), "rng": rng})
        row = {"header": np.frombuffer(header.encode(), np.uint8)}
        row |= {f"state.{name}": value for name, value in self.sampler.state_dict().items()}
        encoded = codec.encode(Rows.from_arrays(packing.row_arrays([row])))
        return encoded + zlib.crc32(encoded).to_bytes(4, "little")


def _decode(stored: bytes, place: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if zlib.crc32(stored[:-4]).to_bytes(4, "little") != stored[-4:]:
        raise StorageError(f"{place} is damaged or cut short")
    with codec.damaged(place):
        row = {
            str(path[0]): np.array(array[0]) for path, (array, _) in codec.decode(stored[:-4], place).arrays().items()
        }
        header = codec.parse_json(row.pop("header").tobytes(), place)
    return header, {name.removeprefix("state."): array for name, array in row.items()}
