"""A sampler as bytes: one row in our codec, with a JSON header and the sampler's arrays, and then its CRC-32."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastrl_lite.data import codec
from fastrl_lite.data.arrays import row_arrays
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError
from fastrl_lite.samplers.base import Sampler
from fastrl_lite.samplers.prioritized import PrioritizedSampler
from fastrl_lite.samplers.sequence import SequenceSampler
from fastrl_lite.samplers.uniform import UniformSampler

# These are rebuilt from their stored names, and their keys are trusted. A subclass gets neither.
BUILT_IN: dict[str, type[Sampler]] = {
    "UniformSampler": UniformSampler,
    "PrioritizedSampler": PrioritizedSampler,
    "SequenceSampler": SequenceSampler,
}
CRC_BYTES = 4
_STATE_PREFIX = "state."


class StoredSampler(NamedTuple):
    kind: str  # the name of its class
    settings: Mapping[str, object]
    state: dict[str, np.ndarray]
    rng_state: Mapping[str, Any] | None  # as NumPy gives it

    def encode(self) -> bytes:
        header = json.dumps({"kind": self.kind, "settings": self.settings, "rng": self.rng_state})
        row = {"header": np.frombuffer(header.encode(), np.uint8)}
        row |= {f"{_STATE_PREFIX}{name}": array for name, array in self.state.items()}
        body = codec.encode(Rows.from_arrays(row_arrays([row])))
        return body + _checksum(body)

    @staticmethod
    def decode(data: bytes, place: str) -> "StoredSampler":
        body, checksum = data[:-CRC_BYTES], data[-CRC_BYTES:]
        if _checksum(body) != checksum:
            raise StorageError(f"{place} is damaged or cut short")
        with codec.damaged(place):
            columns = codec.decode(body, place).arrays()
            row = {str(path[0]): np.array(column[0]) for path, (column, _) in columns.items()}
            header = codec.parse_json(row.pop("header").tobytes(), place)
            state = {name.removeprefix(_STATE_PREFIX): array for name, array in row.items()}
            return StoredSampler(header["kind"], header.get("settings", {}), state, header.get("rng"))


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(CRC_BYTES, "little")
