"""The raw results of stepping many envs, and their assembly into packed rows."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastrl_lite.data.kernels import address, copy_bytes, kernel
from fastrl_lite.data.packing import Packed
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import pick
from fastrl_lite.data.values import NUMPY_DTYPES
from fastrl_lite.envs.fields import SCALARS, Info, InfoKeys, Spaces, nested
from fastrl_lite.envs.seeding import first_episode_id

# Each env's episode so far. A `step_n` of 0 means that its next row opens a new one.
_COUNTERS = ("env_id", "step_n", "episode_n", "episode_id", "next_id")
_LEDGER = np.dtype([*((name, "i8") for name in _COUNTERS), ("total_reward", "f8")])


class Rollout:
    """Arrays of shape `[call, env, ...]` that a fleet fills. Between rollouts, call 0 holds where the envs stand.

    When `chained`, each call's next state is the next call's state, and the two share their memory.
    """

    def __init__(self, spaces: Spaces, env_ids: Sequence[int], calls: int, chained: bool, info_keys: InfoKeys) -> None:
        self.spaces, self.calls, self.chained, self.info_keys = spaces, calls, chained, info_keys
        self.size = size = len(env_ids)
        self.states = [self._array(leaf, calls + 1) for leaf in spaces.state]
        self.next_states = [s[1:] for s in self.states] if chained else [np.zeros_like(s[1:]) for s in self.states]
        self.actions = [self._array(leaf, calls) for leaf in spaces.action]
        self.extras: dict[Leaf, np.ndarray] = {}
        self.reward = np.zeros((calls, size))
        self.terminated, self.truncated = np.zeros((2, calls, size), bool)
        self.no_row = np.zeros((calls + 1, size), bool)  # reset filler, or an env that was not stepped
        self.infos: list[Info] = [{} for _ in env_ids]
        self.ledger = np.zeros(size, _LEDGER)
        self.ledger["env_id"] = env_ids
        self.renumber()
        # What an agent is told of the last call.
        self.first, self.last_reward = np.ones(size, bool), np.zeros(size, np.float32)
        self.last_actions = [np.zeros_like(array[0]) for array in self.actions]
        self.put_state = _writer(self.states, spaces.state)
        self.put_next_state = _writer(self.next_states, spaces.state)
        self.put_action = _writer(self.actions, spaces.action)

    def _array(self, leaf: Leaf, calls: int) -> np.ndarray:
        return np.zeros((calls, self.size, *leaf.shape), NUMPY_DTYPES[leaf.dtype])

    def put_extra(self, leaf: Leaf, where: Any, value: np.ndarray) -> None:
        if leaf not in self.extras:
            self.extras[leaf] = self._array(leaf, self.calls)
        self.extras[leaf][where] = value

    def put_info(self, call: int, env: int, info: dict[str, Any]) -> None:
        """Record the info of a real step."""
        before, self.infos[env] = self.infos[env], self.info_keys.copy(info)
        values = self.info_keys.extras(before, self.infos[env])
        for leaf in self.info_keys.extra_leaves():
            self.put_extra(leaf, (call, env), values[leaf.name])

    def renumber(self) -> None:
        self.ledger["next_id"] = [first_episode_id() for _ in range(self.size)]

    def restart(self, envs: Any) -> None:
        """Note that these envs have been reset, wherever they were."""
        self.ledger["step_n"][envs] = 0
        self.no_row[0, envs] = False
        self._forget_last_call(envs)

    def _forget_last_call(self, envs: Any) -> None:
        self.first[envs] = True
        for array in (self.last_reward, *self.last_actions):
            array[envs] = 0

    def remember(self, call: int, stepped: int) -> None:
        """Keep what the agent will be told of this call."""
        for last, array in zip((self.last_reward, *self.last_actions), (self.reward, *self.actions)):
            last[:stepped] = array[call, :stepped]
        self.first[:stepped] = False
        was_reset = self.no_row[call] if self.chained else self.terminated[call] | self.truncated[call]
        self._forget_last_call(np.flatnonzero(was_reset[:stepped]))

    def context(self) -> dict[str, Any]:
        return {
            "env_id": self.ledger["env_id"].copy(),
            "first": self.first.copy(),
            "action": nested((array.copy() for array in self.last_actions), self.spaces.action),
            "reward": self.last_reward.copy(),
            **self.info_keys.for_agent(self.infos),
        }

    def standing(self) -> list[Any]:
        """Everything that outlasts a rollout, in place, each with an entry an env."""
        current = [array[0] for array in (*self.states, self.no_row)]
        return [self.ledger, self.infos, self.first, self.last_reward, *self.last_actions, *current]

    def finish(self, calls: int, terminate_on_truncation: bool) -> Packed:
        """The rows of the first `calls` calls. The next rollout starts where these end."""
        extras = sorted(self.extras, key=lambda leaf: leaf.path[0] in self.info_keys.taken)
        schema = self.spaces.schema(extras)
        real = np.flatnonzero(~self.no_row[:calls])
        rows = np.empty((len(real), schema.row_bytes), np.uint8)
        offsets = np.array([schema.offsets[schema.positions[leaf.path]] for leaf in SCALARS])
        flags = self.terminated, self.truncated, terminate_on_truncation
        _tally(rows, offsets, self.no_row[:calls], self.reward, *flags, self.ledger, os.getpid())
        leaves = [*self.spaces.state, *self.spaces.action, *self.spaces.next_state, *extras]
        for leaf, array in zip(leaves, [*self.states, *self.actions, *self.next_states, *map(self.extras.get, extras)]):
            offset = schema.offsets[schema.positions[leaf.path]]
            _scatter(rows, offset, array.reshape(-1).view(np.uint8), leaf.nbytes, real)  # type: ignore[union-attr]
        for array in (*self.states, self.no_row):
            array[0] = array[calls]
        self.no_row[1:] = False
        return schema, rows


def _writer(arrays: list[np.ndarray], leaves: list[Leaf]) -> Callable[[Any, Any], None]:
    if len(leaves[0].path) == 1:
        return arrays[0].__setitem__

    def write(where: Any, value: Any) -> None:
        for array, leaf in zip(arrays, leaves):
            array[where] = pick(value, leaf.path[1:])

    return write


@kernel
def _tally(
    rows: np.ndarray,
    offsets: np.ndarray,
    no_row: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    terminate_on_truncation: bool,
    ledger: np.ndarray,
    process: int,
) -> None:
    """Write the fields of `SCALARS`, which lie at `offsets`, and move each env's ledger on."""
    floats, integers = rows.view(np.float32), rows.view(np.int64)
    at_reward, at_total, at_discount = offsets[0] // 4, offsets[1] // 4, offsets[4] // 4
    at_terminated, at_truncated = offsets[2], offsets[3]
    at_env, at_process, at_step, at_episode, at_id = offsets[5:] // 8
    row = 0
    for call in range(no_row.shape[0]):
        for env in range(no_row.shape[1]):
            if no_row[call, env]:
                continue
            entry, ended, cut = ledger[env], terminated[call, env], truncated[call, env]
            if entry.step_n == 0:
                entry.episode_n += 1
                entry.episode_id = entry.next_id
                entry.next_id += 1
                entry.total_reward = 0.0
            entry.step_n += 1
            entry.total_reward += reward[call, env]
            integers[row, integers.shape[1] - 1] = 0  # the padding
            floats[row, at_reward] = reward[call, env]
            floats[row, at_total] = entry.total_reward
            floats[row, at_discount] = 0.0 if ended else 1.0
            rows[row, at_terminated] = ended or (cut and terminate_on_truncation)
            rows[row, at_truncated] = cut
            integers[row, at_env] = entry.env_id
            integers[row, at_process] = process
            integers[row, at_step] = entry.step_n
            integers[row, at_episode] = entry.episode_n
            integers[row, at_id] = entry.episode_id
            if ended or cut:
                entry.step_n = 0
            row += 1


@kernel
def _scatter(rows: np.ndarray, offset: int, source: np.ndarray, width: int, picks: np.ndarray) -> None:
    target, start = address(rows) + offset, address(source)
    for row in range(len(picks)):
        copy_bytes(target + row * rows.shape[1], start + picks[row] * width, width)
