"""Each env's episode counters, called its ledger, and the packer that turns them into a row's scalar fields."""

import secrets
from collections.abc import Iterable, Sequence

import numpy as np

from fastrl_lite._core.stepping import LEDGER, SCALAR_DTYPES, Packer
from fastrl_lite.data.rows import Rows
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
    """Give episodes that start from now on fresh random ids."""
    ledgers["next_id"] = [first_episode_id() for _ in ledgers]


def make_packer(schema: Schema, leaves: Iterable[Leaf], ledgers: np.ndarray, clips_rewards: bool = False) -> Packer:
    """Build a packer that takes the values of `leaves` in that order."""
    offsets = dict(zip(schema.leaves, schema.offsets))
    scalars = {leaf.name: offsets[leaf] for leaf in SCALARS}
    spans = [(offsets[leaf], leaf.nbytes) for leaf in leaves]
    return Packer(schema.row_bytes, scalars, spans, ledgers, clips_rewards)


def find_bad_reward(rows: Rows) -> tuple[int, ValueError]:
    """The first row whose `reward` or `total_reward` is not finite, and the error to raise for it."""
    rewards, totals = (rows.numbers(name, np.float64) for name in ("reward", "total_reward"))
    row = int(np.argmin(np.isfinite(rewards) & np.isfinite(totals)))
    env_id, step_n, episode_n = (rows.numbers(name, np.int64)[row] for name in ("env_id", "step_n", "episode_n"))
    what = f"a total_reward of {totals[row]}" if np.isfinite(rewards[row]) else f"a reward of {rewards[row]}"
    return row, ValueError(
        f"env {env_id} has {what}, as float32, at step {step_n} of its episode {episode_n}. Rewards must be finite: "
        "fix the env, or scale them with gymnasium.wrappers.TransformReward."
    )
