"""The raw results of stepping many envs, and their assembly into packed rows."""

import os
from collections.abc import Callable, Sequence

import numpy as np

from fastrl_lite.data.kernels import kernel
from fastrl_lite.data.raw_memory import copy_span
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import Tree, pick
from fastrl_lite.data.values import NUMPY_DTYPES
from fastrl_lite.envs.fields import Info, InfoKeys, RawInfo, Spaces, nested
from fastrl_lite.envs.ledger import LEDGERS, SCALARS, first_episode_id, record_step
from fastrl_lite.runtime.node import State

Where = int | tuple[int, int]  # a call, or a call and an env


class Rollout:
    """Arrays of shape `[call, env, ...]` that a group of envs fills. Between rollouts, call 0 holds their states.

    With `resets_by_stepping`, each call's next state is the next call's state, and the two share their memory.
    """

    def __init__(
        self, spaces: Spaces, env_ids: Sequence[int], calls: int, resets_by_stepping: bool, info_keys: InfoKeys
    ) -> None:
        self.spaces, self.info_keys = spaces, info_keys
        self.calls, self.size = calls, len(env_ids)
        self.resets_by_stepping = resets_by_stepping
        self.states = [self._array(leaf, calls + 1) for leaf in spaces.state]
        self.next_states = [states[1:] if resets_by_stepping else np.zeros_like(states[1:]) for states in self.states]
        self.actions = [self._array(leaf, calls) for leaf in spaces.action]
        self.extras: dict[Leaf, np.ndarray] = {}
        self.reward = np.zeros((calls, self.size))
        self.terminated, self.truncated = np.zeros((2, calls, self.size), bool)
        self.is_filler = np.zeros((calls + 1, self.size), bool)  # the call only reset this env, or did not step it
        self.infos: list[Info] = [{} for _ in env_ids]
        self.ledgers = np.zeros(self.size, LEDGERS)
        self.ledgers["env_id"] = env_ids
        self.draw_new_ids()
        # What an agent is told of the last call.
        self.is_first = np.ones(self.size, bool)
        self.last_reward = np.zeros(self.size, np.float32)
        self.last_actions = [np.zeros_like(array[0]) for array in self.actions]
        self.put_state = _writer(self.states, spaces.state)
        self.put_next_state = _writer(self.next_states, spaces.state)
        self.put_action = _writer(self.actions, spaces.action)

    def _array(self, leaf: Leaf, calls: int) -> np.ndarray:
        return np.zeros((calls, self.size, *leaf.shape), NUMPY_DTYPES[leaf.dtype])

    def put_extra(self, leaf: Leaf, where: Where, value: np.ndarray) -> None:
        if leaf not in self.extras:
            self.extras[leaf] = self._array(leaf, self.calls)
        self.extras[leaf][where] = value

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
        extras = sorted(self.extras, key=lambda leaf: leaf.path[0] in self.info_keys.taken)
        schema = self.spaces.schema(extras)
        real = np.flatnonzero(~self.is_filler[:calls])
        records = np.empty((len(real), schema.row_bytes), np.uint8)
        offsets = np.array([schema.offsets[schema.positions[leaf.path]] for leaf in SCALARS])
        outcomes = self.is_filler[:calls], self.reward, self.terminated, self.truncated
        views = records, records.view(np.float32), records.view(np.int64)
        _write_scalars(*views, offsets, *outcomes, terminate_on_truncation, self.ledgers, os.getpid())
        leaves = [*self.spaces.state, *self.spaces.action, *self.spaces.next_state, *extras]
        arrays = [*self.states, *self.actions, *self.next_states, *(self.extras[leaf] for leaf in extras)]
        for leaf, array in zip(leaves, arrays):
            offset = schema.offsets[schema.positions[leaf.path]]
            _scatter(records, offset, array.reshape(-1).view(np.uint8), leaf.nbytes, real)
        for array in (*self.states, self.is_filler):
            array[0] = array[calls]
        self.is_filler[1:] = False
        return Rows(schema, records)


def select_carried(carried: State, positions: list[int]) -> State:
    """What `save_carried` would have given for only these envs."""
    return {
        "ledger": {name: column[positions] for name, column in carried["ledger"].items()},
        "infos": [carried["infos"][position] for position in positions],
        "arrays": [np.asarray(array)[positions] for array in carried["arrays"]],
    }


def _writer(arrays: list[np.ndarray], leaves: list[Leaf]) -> Callable[[Where, Tree], None]:
    if len(leaves[0].path) == 1:
        return arrays[0].__setitem__

    def write(where: Where, value: Tree) -> None:
        for array, leaf in zip(arrays, leaves):
            array[where] = pick(value, leaf.path[1:])

    return write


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
) -> None:
    """Write the fields of `SCALARS`, which lie at `offsets`, and move each env's ledger on.

    `floats` and `integers` are the records again, seen as those types.
    """
    at_reward, at_total, at_discount = offsets[0] // 4, offsets[1] // 4, offsets[4] // 4
    at_terminated, at_truncated = offsets[2], offsets[3]
    at_env, at_process, at_step = offsets[5] // 8, offsets[6] // 8, offsets[7] // 8
    at_episode, at_id = offsets[8] // 8, offsets[9] // 8
    row = 0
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
            row += 1


@kernel
def _scatter(records: np.ndarray, offset: int, source: np.ndarray, width: int, picks: np.ndarray) -> None:
    """Put the picked values of `source`, each `width` bytes, at `offset` in the records."""
    for row in range(len(picks)):
        copy_span(records, row * records.shape[1] + offset, source, picks[row] * width, width)
