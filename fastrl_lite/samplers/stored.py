"""A sampler as bytes: one row in our codec, with a JSON header and the sampler's arrays, and then its CRC-32."""

import json
import warnings
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastrl_lite.data import codec
from fastrl_lite.data.arrays import row_arrays
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError
from fastrl_lite.samplers.anchored import base_of
from fastrl_lite.samplers.base import Sampler, UniformSampler
from fastrl_lite.samplers.epoch import EpochSampler
from fastrl_lite.samplers.nstep import NStepSampler
from fastrl_lite.samplers.prioritized import PrioritizedSampler
from fastrl_lite.samplers.sequence import SequenceSampler

# These are rebuilt from their stored names, and their keys are trusted. A subclass gets neither.
BUILT_IN: dict[str, type[Sampler]] = {
    "UniformSampler": UniformSampler,
    "PrioritizedSampler": PrioritizedSampler,
    "EpochSampler": EpochSampler,
    "SequenceSampler": SequenceSampler,
    "NStepSampler": NStepSampler,
}
CRC_BYTES = 4
_STATE_PREFIX = "state."


class StoredSampler(NamedTuple):
    kind: str  # the name of its class
    settings: Mapping[str, Any]
    state: dict[str, np.ndarray]
    rng_state: Mapping[str, Any] | None  # as NumPy gives it

    def has_state_of(self, sampler: Sampler) -> bool:
        """State is a base's, so priorities pass between all samplers that have the same kind of base.

        What a `PrioritizedSampler` stored also fits `NStepSampler(3, base=PrioritizedSampler())`, and the reverse.
        """
        stored_base = self.settings.get("base")
        stored_kind = stored_base.get("kind") if isinstance(stored_base, dict) else self.kind
        if type(base_of(sampler)) is UniformSampler or base_of(sampler) is sampler:  # any state is its own
            return type(sampler).__name__ in (self.kind, stored_kind)
        return type(base_of(sampler)).__name__ == stored_kind

    def restore_settings(self, sampler: Sampler) -> None:
        """Those that may be set at any time, such as `n` and `beta`."""
        parts = [(sampler, self.settings)]
        if base_of(sampler) is not sampler and "base" in self.settings:
            parts.append((base_of(sampler), self.settings["base"]["settings"]))
        for part, settings in parts:
            for name, value in settings.items():
                member = getattr(type(part), name, None)
                if isinstance(member, property) and member.fset is not None:
                    setattr(part, name, value)

    def rebuild(self) -> Sampler:
        if self.kind not in BUILT_IN:
            # The warning points at the line that opened the buffer.
            warnings.warn(f"pass sampler={self.kind}(...) to go on with it; sampling uniformly", stacklevel=5)
            return UniformSampler()
        settings = dict(self.settings)
        if "base" in settings:
            kind = settings["base"]["kind"]
            if kind not in BUILT_IN:
                warnings.warn(
                    f"pass sampler={self.kind}(..., base={kind}(...)) to go on with it; choosing anchors uniformly",
                    stacklevel=5,
                )
            settings["base"] = BUILT_IN[kind](**settings["base"]["settings"]) if kind in BUILT_IN else UniformSampler()
        return BUILT_IN[self.kind](**settings)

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
