"""The ledgers of envs' episodes, from which both steppers take the scalar fields of a row."""

import secrets
from collections.abc import Iterable, Sequence

import numpy as np

from fastrl_lite._core.stepping import LEDGER, SCALAR_DTYPES, Packer
from fastrl_lite.data.schema import Leaf, Schema

SCALARS = tuple(Leaf((name,), dtype) for name, dtype in SCALAR_DTYPES.items())


def first_episode_id() -> int:
    """Each env counts its episodes up from a random start, which no seed affects."""
    return secrets.randbits(62)


def new_ledgers(env_ids: Sequence[int]) -> np.ndarray:
    ledgers = np.zeros(len(env_ids), LEDGER)
    ledgers["env_id"] = env_ids
    draw_new_ids(ledgers)
    return ledgers


def draw_new_ids(ledgers: np.ndarray) -> None:
    """For the episodes that start from now on."""
    ledgers["next_id"] = [first_episode_id() for _ in ledgers]


def make_packer(schema: Schema, leaves: Iterable[Leaf], ledgers: np.ndarray) -> Packer:
    """One that is given the values of `leaves`, in that order."""
    offsets = dict(zip(schema.leaves, schema.offsets))
    scalars = {leaf.name: offsets[leaf] for leaf in SCALARS}
    return Packer(schema.row_bytes, scalars, [(offsets[leaf], leaf.nbytes) for leaf in leaves], ledgers)
