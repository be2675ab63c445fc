"""The raw results of stepping many envs, and their assembly into packed rows."""

import math
import os
from collections.abc import Iterable, Sequence

import numpy as np

from fastrl_lite.data.kernels import kernel
from fastrl_lite.data.raw_memory import copy_span
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import Tree
from fastrl_lite.data.values import NUMPY_DTYPES
from fastrl_lite.envs.fields import Spaces, nested
from fastrl_lite.envs.info_keys import Info, InfoKeys, RawInfo
from fastrl_lite.envs.ledger import LEDGERS, SCALARS, first_episode_id, record_step
from fastrl_lite.runtime.node import State

Where = int | tuple[int, int]  # a call, or a call and an env


class Rollout:
    """Arrays of shape `[call, env, ...]` that a group of envs fills. Between rollouts, call 0 holds their states.

    With `resets_by_stepping`, each call's next state is the next call's state, and the two share their memory.
    With `most_bytes`, `calls` falls as far as is needed, though not below 1, to keep the packed rows within that.
    """

    def __init__(
        self,
        spaces: Spaces,
        env_ids: Sequence[int],
        calls: int,
        most_bytes: int | None,
        resets_by_stepping: bool,
        info_keys: InfoKeys,
    ) -> None:
        self.spaces, self.info_keys = spaces, info_keys
        self.calls, self.size, self._most_bytes = calls, len(env_ids), most_bytes
        self._extras: dict[Leaf, np.ndarray] = {}
        self._lay_out([])
        calls = self.calls
        self.resets_by_stepping = resets_by_stepping
        self.states = [self._array(leaf, calls + 1) for leaf in spaces.state]
        self.next_states = [states[1:] if resets_by_stepping else np.zeros_like(states[1:]) for states in self.states]
        self.actions = [self._array(leaf, calls) for leaf in spaces.action]
        self.reward = np.zeros((calls, self.size))
        self.terminated, self.truncated = np.zeros((2, calls, self.size), bool)
        self.is_filler = np.zeros((calls + 1, self.size), bool)  # the call only reset this env, or did not step it
        self.infos: list[Info] = [{} for _ in env_ids]
        self.ledgers = np.zeros(self.size, LEDGERS)
        self.ledgers["env_id"] = env_ids
        self.draw_new_ids()
        self.has_huge_reward = False  # in the rows last finished: one that float32 turned into infinity
        # What an agent is told of the last call.
        self.is_first = np.ones(self.size, bool)
        self.last_reward = np.zeros(self.size, np.float32)
        self.last_actions = [np.zeros_like(array[0]) for array in self.actions]

    def _lay_out(self, extras: list[Leaf]) -> None:
        """Work out where each leaf lies in a record, and how many calls fit, with these extras."""
        spaces = self.spaces
        self._extra_leaves = sorted(extras, key=lambda leaf: leaf.path[0] in self.info_keys.taken)
        schema = self._schema = spaces.schema(self._extra_leaves)
        offsets = dict(zip(schema.leaves, schema.offsets))
        self._scalar_offsets = np.array([offsets[leaf] for leaf in SCALARS])
        leaves = [*spaces.state, *spaces.action, *spaces.next_state, *self._extra_leaves]
        self._spans = [(offsets[leaf], leaf.nbytes) for leaf in leaves]
        if self._most_bytes is not None:
            self.calls = min(self.calls, max(1, self._most_bytes // (schema.row_bytes * self.size)))

    def _array(self, leaf: Leaf, calls: int) -> np.ndarray:
        return np.zeros((calls, self.size, *leaf.shape), NUMPY_DTYPES[leaf.dtype])

    def put_extra(self, leaf: Leaf, where: Where, value: np.ndarray) -> None:
        if leaf not in self._extras:
            self._lay_out([*self._extras, leaf])
            self._extras[leaf] = self._array(leaf, len(self.reward))
        self._extras[leaf][where] = value

    def forget_extras(self) -> None:
        self._extras = {}
        self._lay_out([])

    def clear_flags(self) -> None:
        """Start a rollout. A group need then write only the flags that are set."""
        self.terminated.fill(False)
        self.truncated.fill(False)
        self.is_filler[1:] = False

    def put_info(self, call: int, env: int, info: RawInfo) -> None:
        """Record the info of a real step."""
        before, self.infos[env] = self.infos[env], self.info_keys.copy(info)
        values = self.info_keys.extras(before, self.infos[env])
        for leaf in self.info_keys.extra_leaves():
            self.put_extra(leaf, (call, env), values[leaf.name])

    def draw_new_ids(self) -> None:
        self.ledgers["next_id"] = [first_episode_id() for _ in range(self.size)]

    def restart(self, envs: list[int]) -> None:
        """Note that these envs have been reset, wherever they were."""
        self.ledgers["step_n"][envs] = 0
        self.is_filler[0, envs] = False
        self._forget_last_call(envs)

    def _forget_last_call(self, envs: list[int] | np.ndarray) -> None:
        self.is_first[envs] = True
        for array in (self.last_reward, *self.last_actions):
            array[envs] = 0

    def remember(self, call: int, stepped: int) -> None:
        """Keep what the agent will be told of this call."""
        for last, array in zip((self.last_reward, *self.last_actions), (self.reward, *self.actions)):
            last[:stepped] = array[call, :stepped]
        self.is_first[:stepped] = False
        was_reset = self.is_filler[call] if self.resets_by_stepping else self.terminated[call] | self.truncated[call]
        self._forget_last_call(np.flatnonzero(was_reset[:stepped]))

    def context(self) -> dict[str, Tree]:
        return {
            "env_id": self.ledgers["env_id"].copy(),
            "first": self.is_first.copy(),
            "action": nested((array.copy() for array in self.last_actions), self.spaces.action),
            "reward": self.last_reward.copy(),
            **self.info_keys.for_agent(self.infos),
        }

    def _carried_arrays(self) -> list[np.ndarray]:
        first_call = [array[0] for array in (*self.states, self.is_filler)]
        return [self.is_first, self.last_reward, *self.last_actions, *first_call]

    def save_carried(self) -> State:
        """A copy of all that one rollout hands to the next, with an entry for each env."""
        return {
            "ledger": {name: self.ledgers[name].copy() for name in LEDGERS.names or ()},
            "infos": list(self.infos),
            "arrays": [array.copy() for array in self._carried_arrays()],
        }

    def load_carried(self, carried: State) -> None:
        for name, column in carried["ledger"].items():
            self.ledgers[name] = column
        self.infos[:] = carried["infos"]
        for array, saved in zip(self._carried_arrays(), carried["arrays"], strict=True):
            array[:] = saved

    def finish(self, calls: int, terminate_on_truncation: bool) -> Rows:
        """The rows of the first `calls` calls. The next rollout starts where these end."""
        is_filler = self.is_filler[:calls]
        records = np.empty((is_filler.size - np.count_nonzero(is_filler), self._schema.row_bytes), np.uint8)
        views = records, records.view(np.float32), records.view(np.int64)
        outcomes = is_filler, self.reward, self.terminated, self.truncated
        self.has_huge_reward = _write_scalars(
            *views, self._scalar_offsets, *outcomes, terminate_on_truncation, self.ledgers, os.getpid()
        )
        arrays = [*self.states, *self.actions, *self.next_states, *(self._extras[leaf] for leaf in self._extra_leaves)]
        for array, (offset, width) in zip(arrays, self._spans):
            _scatter(records, offset, array.reshape(-1).view(np.uint8), width, is_filler.reshape(-1))
        for array in (*self.states, self.is_filler):
            array[0] = array[calls]
        return Rows(self._schema, records)


def select_carried(carried: State, positions: list[int]) -> State:
    """What `save_carried` would have given for only these envs."""
    return {
        "ledger": {name: column[positions] for name, column in carried["ledger"].items()},
        "infos": [carried["infos"][position] for position in positions],
        "arrays": [np.asarray(array)[positions] for array in carried["arrays"]],
    }


def put(arrays: list[np.ndarray], where: Where, values: Iterable[np.ndarray]) -> None:
    """Write a value for each leaf of a space into a rollout's arrays for that space."""
    for array, value in zip(arrays, values):
        array[where] = value


@kernel
def _write_scalars(
    records: np.ndarray,
    floats: np.ndarray,
    integers: np.ndarray,
    offsets: np.ndarray,
    is_filler: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    terminate_on_truncation: bool,
    ledgers: np.ndarray,
    process: int,
) -> bool:
    """Write the fields of `SCALARS`, which lie at `offsets`, move each env's ledger on, and say if a reward overflowed.

    `floats` and `integers` are the records again, seen as those types.
    """
    at_reward, at_total, at_discount = offsets[0] // 4, offsets[1] // 4, offsets[4] // 4
    at_terminated, at_truncated = offsets[2], offsets[3]
    at_env, at_process, at_step = offsets[5] // 8, offsets[6] // 8, offsets[7] // 8
    at_episode, at_id = offsets[8] // 8, offsets[9] // 8
    row = 0
    has_overflowed = False
    for call in range(is_filler.shape[0]):
        for env in range(is_filler.shape[1]):
            if is_filler[call, env]:
                continue
            integers[row, integers.shape[1] - 1] = 0  # the padding
            (
                floats[row, at_reward],
                floats[row, at_total],
                records[row, at_terminated],
                records[row, at_truncated],
                floats[row, at_discount],
                integers[row, at_env],
                integers[row, at_process],
                integers[row, at_step],
                integers[row, at_episode],
                integers[row, at_id],
            ) = record_step(
                ledgers[env],
                reward[call, env],
                terminated[call, env],
                truncated[call, env],
                terminate_on_truncation,
                process,
            )
            if math.isinf(floats[row, at_reward]) or math.isinf(floats[row, at_total]):
                has_overflowed |= math.isfinite(ledgers[env].total_reward)
            row += 1
    return has_overflowed


@kernel
def _scatter(records: np.ndarray, offset: int, source: np.ndarray, width: int, is_filler: np.ndarray) -> None:
    """Put the values of `source` that are no filler, each `width` bytes, at `offset` in the records."""
    for position in range(len(is_filler)):
        if is_filler[position]:
            continue
        start = position * width
        if 8 <= width <= 16:  # two copies of a fixed size, which may overlap, need no call of memcpy
            copy_span(records, offset, source, start, 8)
            copy_span(records, offset + width - 8, source, start + width - 8, 8)
        else:
            copy_span(records, offset, source, start, width)
        offset += records.shape[1]
