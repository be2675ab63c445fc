"""The arrays in which a group of envs collects its steps, until they are packed into rows."""

from collections.abc import Iterable, Sequence

import numpy as np

from fastrl_lite._core.stepping import Packer
from fastrl_lite.agents.memory import Memory
from fastrl_lite.data.cells import TEXT, blank
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.fields import Spaces, action_for_agent
from fastrl_lite.envs.info_keys import Info, InfoKeys, RawInfo
from fastrl_lite.envs.ledger import find_bad_reward, make_packer, new_ledgers
from fastrl_lite.runtime.pipe import State
from fastrl_lite.runtime.sharding import Shard

Where = int | tuple[int, int | slice | list[int] | np.ndarray]  # a call, or a call and some of its columns
AGENT_ID = Leaf(("agent_id",), "int64")


class Rollout:
    """Arrays of shape `[call, env, ...]` that a group of envs fills. Between rollouts, call 0 holds their states.

    With `resets_by_stepping`, each call's next state is the next call's state, and the two share their memory.
    With `most_bytes`, `calls` falls as far as is needed, though not below 1, to keep the packed rows within that.
    With `agent_ids`, each column is an agent of a game, and is filler while that agent is absent.
    With `clips_rewards`, `reward` holds raw rewards, which the rows and the agent get clipped to [-1, 1].
    """

    def __init__(
        self,
        spaces: Spaces,
        env_ids: Sequence[int],
        calls: int,
        most_bytes: int | None,
        resets_by_stepping: bool,
        info_keys: InfoKeys,
        memory: Memory | None,
        agent_ids: Sequence[int] = (),
        clips_rewards: bool = False,
    ) -> None:
        self.spaces, self.info_keys = spaces, info_keys
        self.calls, self.size, self._most_bytes = calls, len(env_ids), most_bytes
        self.has_agents, self._clips_rewards = bool(agent_ids), clips_rewards
        self._agent_ids = np.array(agent_ids, np.int64)
        self._own_extras = {AGENT_ID: np.tile(self._agent_ids, (calls, 1))} if self.has_agents else {}
        self._extras: dict[Leaf, np.ndarray] = dict(self._own_extras)
        self._packer: Packer | None = None  # made when it is first needed
        self._choose_schema()
        calls = self.calls
        self.resets_by_stepping = resets_by_stepping
        self.states = [self._array(leaf, calls + 1) for leaf in spaces.state]
        self.next_states = [
            states[1:] if resets_by_stepping else self._array(leaf, calls)
            for states, leaf in zip(self.states, spaces.state)
        ]
        self.actions = [self._array(leaf, calls) for leaf in spaces.action]
        self.reward = np.zeros((calls, self.size))
        self.flags = np.zeros((5, calls + 1, self.size), bool)  # they start clear, so a group writes only those set
        # A filler is a call that only reset this env, or did not step it.
        self.terminated, self.truncated, self.is_filler = self.flags[:3]
        # In a turn-based game, as a call begins: whose turn it is, and who else has a row that has not ended.
        self.is_to_move, self.has_moved = self.flags[3:]
        self.infos: list[Info] = [{} for _ in env_ids]
        self.ledgers = new_ledgers(env_ids)
        self.reward_error: ValueError | None = None  # why the rows last finished were cut short
        # What an agent is told of the last call.
        self.is_first = np.ones(self.size, bool)
        self.last_reward = np.zeros(self.size, np.float32)
        self.last_actions = [self._array(leaf, 1)[0] for leaf in spaces.action]
        self.memories = [] if memory is None else memory.start(self.size)
        self._memory = memory

    def _choose_schema(self) -> None:
        """Work out the rows' layout with the present extras, and how many calls fit."""
        extras = sorted(self._extras, key=lambda leaf: leaf.path[0] in self.info_keys.taken)
        self._schema = self.spaces.schema(extras)
        if self._most_bytes is not None:
            self.calls = min(self.calls, max(1, self._most_bytes // (self._schema.likely_bytes * self.size)))

    def _make_packer(self) -> Packer:
        spaces = self.spaces
        leaves = [*spaces.state, *spaces.action, *spaces.next_state, *self._extras]
        arrays = dict(zip(leaves, [*self.states, *self.actions, *self.next_states, *self._extras.values()]))
        self._cells = {leaf: arrays.pop(leaf) for leaf in leaves if leaf.varies}  # which are objects, and not packed
        state_leaves = sum(not leaf.varies for leaf in spaces.state)
        self._packed = tuple(arrays.values()), state_leaves, self.reward, self.flags[:3]
        self._packer = make_packer(self._schema, arrays, self.ledgers, self._clips_rewards)
        return self._packer

    def _set_extras(self, extras: dict[Leaf, np.ndarray]) -> None:
        self._packer = None
        self._extras = extras
        self._choose_schema()

    def _array(self, leaf: Leaf, calls: int) -> np.ndarray:
        return blank((calls, self.size, *leaf.shape), leaf.dtype)

    def put_extra(self, leaf: Leaf, where: Where, value: np.ndarray) -> None:
        if leaf not in self._extras:
            self._set_extras(self._extras | {leaf: self._array(leaf, len(self.reward))})
        self._extras[leaf][where] = value[()]

    def forget_extras(self) -> None:
        self._set_extras(dict(self._own_extras))

    def asked_columns(self, call: int, count: int) -> np.ndarray | None:
        """The columns that take an action in a call that steps the first `count`, or None for all."""
        if count < self.size:
            return np.arange(count)
        if not (self.has_agents and self.is_filler[call].any()):
            return None
        return np.flatnonzero(~self.is_filler[call])

    def count_open_rows(self) -> int:
        """Actions that were taken before this rollout, and whose rows have not ended."""
        return int(np.count_nonzero(self.has_moved[0]))

    def is_masked(self) -> bool:
        return self.spaces.is_masked(self.info_keys.keys)

    def find_masks(self, call: int, columns: Sequence[int]) -> Iterable[np.ndarray | None]:
        if not (columns and self.is_masked()):
            return [None] * len(columns)
        return self.spaces.find_masks([states[call] for states in self.states], self.infos, columns)

    def clear_flags(self) -> None:
        """Forget those of a call that failed half way."""
        self.terminated.fill(False)
        self.truncated.fill(False)
        self.is_filler[1:] = False

    def put_info(self, call: int, env: int, info: RawInfo) -> None:
        """Record the info of a real step."""
        self.put_copied_info(call, env, self.info_keys.copy(info))

    def put_copied_info(self, call: int, env: int, info: Info) -> None:
        before, self.infos[env] = self.infos[env], info
        values = self.info_keys.extras(before, self.infos[env])
        for leaf in self.info_keys.extra_leaves():
            self.put_extra(leaf, (call, env), values[leaf.name])

    def restart(self, envs: list[int]) -> None:
        """Note that these envs have been reset, wherever they were."""
        self.ledgers["step_n"][envs] = 0
        self.is_filler[0, envs] = False
        self._forget_last_call(envs)

    def _forget_last_call(self, envs: list[int] | np.ndarray) -> None:
        self.is_first[envs] = True
        for array in (self.last_reward, *self.last_actions):
            array[envs] = b"" if array.dtype.hasobject else 0
        if self._memory is not None:
            for array, initial in zip(self.memories, self._memory.initial):
                array[envs] = initial

    def remember(self, call: int, stepped: int) -> None:
        """Keep what the agent will be told of this call."""
        for last, array in zip((self.last_reward, *self.last_actions), (self.reward, *self.actions)):
            last[:stepped] = array[call, :stepped]
        if self._memory is not None:
            for array, leaf in zip(self.memories, self._memory.next_leaves):
                array[:stepped] = self._extras[leaf][call, :stepped]
        if self._clips_rewards:
            self.last_reward.clip(-1, 1, self.last_reward)
        self.is_first[:stepped] = False
        was_reset = self.is_filler[call] if self.resets_by_stepping else self.terminated[call] | self.truncated[call]
        if self.has_agents:
            was_reset |= self.is_filler[call]  # so that an agent that joins finds nothing of before
        self._forget_last_call(np.flatnonzero(was_reset[:stepped]))

    def context(self) -> dict[str, Tree]:
        ids = {"agent_id": self._agent_ids.copy()} if self.has_agents else {}
        return {
            "env_id": self.ledgers["env_id"].copy(),
            **ids,
            "first": self.is_first.copy(),
            "action": action_for_agent(self.last_actions, self.spaces.action),
            "reward": self.last_reward.copy(),
            **self.info_keys.for_agent(self.infos),
        }

    def _carried_arrays(self) -> list[np.ndarray]:
        first_call = [array[0] for array in (*self.states, self.is_filler)]
        return [self.is_first, self.last_reward, *self.last_actions, *first_call]

    def save_carried(self) -> State:
        """A copy of all that one rollout hands to the next, with an entry for each env."""
        return {
            "ledger": {name: self.ledgers[name].copy() for name in self.ledgers.dtype.names or ()},
            "infos": list(self.infos),
            "arrays": [array.copy() for array in self._carried_arrays()],
            "memories": [array.copy() for array in self.memories],
        }

    def load_carried(self, carried: State) -> None:
        for name, column in carried["ledger"].items():
            self.ledgers[name] = column
        self.infos[:] = carried["infos"]
        for array, saved in zip(self._carried_arrays(), carried["arrays"], strict=True):
            array[:] = saved
        for array, saved in zip(self.memories, carried["memories"]):
            array[:] = saved

    def finish(self, calls: int, terminate_on_truncation: bool) -> Rows:
        """The rows of the first `calls` calls. The next rollout starts where these end, with its flags clear."""
        packer = self._packer or self._make_packer()
        is_row = ~self.is_filler[:calls] if self._cells else None
        arrays, state_leaves, reward, flags = self._packed
        records = packer.pack_rollout(arrays, state_leaves, reward, flags, calls, terminate_on_truncation)
        rows, self.reward_error = Rows(self._schema, records), None
        if is_row is not None:
            self._move_cells(rows, is_row)
        if packer.has_bad_reward:
            good_rows, self.reward_error = find_bad_reward(rows)
            return rows[:good_rows]
        return rows

    def _move_cells(self, rows: Rows, is_row: np.ndarray) -> None:
        calls = len(is_row)
        rows.cells = blank((len(rows), self._schema.cell_count), TEXT)
        for leaf, array in self._cells.items():
            rows.fill_leaf(self._schema.positions[leaf.path], array[:calls][is_row])
        for leaf, array in self._cells.items():
            if leaf.path[0] == "state":
                array[0] = array[calls]


def select_carried(carried: State, shard: Shard) -> State:
    """What `save_carried` would have given for only this worker's envs."""
    positions = np.flatnonzero(shard.owns(np.asarray(carried["ledger"]["env_id"]))).tolist()
    return {
        "ledger": {name: column[positions] for name, column in carried["ledger"].items()},
        "infos": [carried["infos"][position] for position in positions],
        "arrays": [np.asarray(array)[positions] for array in carried["arrays"]],
        "memories": [array[positions] for array in carried["memories"]],
        "moves": {name: array[positions] for name, array in carried.get("moves", {}).items()},  # see `TurnRollout`
    }


def put(arrays: list[np.ndarray], where: Where | slice | np.ndarray, values: Iterable[np.ndarray]) -> None:
    """Write a value for each leaf of a space into a rollout's arrays for that space."""
    for array, value in zip(arrays, values):
        # An array of objects would take an array with no axes as it is, and not the cell in it.
        array[where] = value[()] if array.dtype.hasobject and isinstance(value, np.ndarray) else value
