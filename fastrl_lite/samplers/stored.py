"""A sampler as bytes: one row in our codec, with a JSON header and the sampler's arrays, and then its CRC-32."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fastrl_lite.data import codec
from fastrl_lite.data.arrays import row_arrays
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError
from fastrl_lite.samplers.anchored import base_of
from fastrl_lite.samplers.base import Sampler, UniformSampler
from fastrl_lite.samplers.chunk import ChunkSampler
from fastrl_lite.samplers.epoch import EpochSampler
from fastrl_lite.samplers.goal import GoalSampler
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
    "ChunkSampler": ChunkSampler,
    "GoalSampler": GoalSampler,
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
        """Restore the settings that have a setter, such as `n` and `beta`."""
        parts = [(sampler, self.settings)]
        if base_of(sampler) is not sampler and "base" in self.settings:
            parts.append((base_of(sampler), self.settings["base"]["settings"]))
        for part, settings in parts:
            for name, value in settings.items():
                member = getattr(type(part), name, None)
                if isinstance(member, property) and member.fset is not None:
                    setattr(part, name, value)

    def rebuild(self) -> Sampler:
        settings = dict(self.settings)
        if self.kind not in BUILT_IN or ("base" in settings and settings["base"]["kind"] not in BUILT_IN):
            return MissingSampler(self)
        if "base" in settings:
            settings["base"] = BUILT_IN[settings["base"]["kind"]](**settings["base"]["settings"])
        return BUILT_IN[self.kind](**settings)

    @staticmethod
    def of(sampler: Sampler, rng_state: Mapping[str, Any] | None) -> "StoredSampler":
        if isinstance(sampler, MissingSampler):
            return sampler.stored._replace(rng_state=rng_state)
        return StoredSampler(type(sampler).__name__, sampler.settings(), sampler.state_dict(), rng_state)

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


class MissingSampler(Sampler):
    """Stands for a stored sampler that needs the user's code. It draws nothing, and keeps the state for a save."""

    def __init__(self, stored: StoredSampler) -> None:
        self.stored = stored

    def draw(self, *arguments: object) -> NoReturn:
        raise ValueError(
            f"this buffer was stored with {self!r}, whose code is not stored. "
            f"To sample, open it with sampler={self.stored.kind}(...), or with sampler=UniformSampler()"
        )

    def update_priorities(self, *arguments: object) -> NoReturn:
        self.draw()

    def __repr__(self) -> str:
        return f"{self.stored.kind}({', '.join(f'{name}={value!r}' for name, value in self.stored.settings.items())})"


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(CRC_BYTES, "little")
