"""Turn-based games as a group of envs.

Agents have seats, as in a parallel game, but each call moves only one agent of each game. That move opens a row, which
ends in the call that brings the agent's next turn or ends its life. For that seat, all other calls are filler.
"""

import functools
import math
from collections.abc import Hashable, Mapping

import numpy as np

from fastrl_lite._core.stepping import as_reward
from fastrl_lite.agents.masks import MASK
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.groups.games import GameGroup
from fastrl_lite.envs.groups.rollout import Rollout, Where, put
from fastrl_lite.envs.info_keys import RawInfo
from fastrl_lite.envs.kinds import TurnBasedGame, read_turn, skip_checkers
from fastrl_lite.runtime.pipe import State


class TurnRollout(Rollout):
    """Keeps each move's action and the agent's extras until its row ends, which may be in a later rollout."""

    _moves: Mapping[str, np.ndarray] = {}  # each seat's last move before this rollout, by `_describe(leaf)`

    def asked_columns(self, call: int, count: int) -> np.ndarray:
        return self.is_to_move[call].nonzero()[0]

    def put_extra(self, leaf: Leaf, where: Where, value: np.ndarray) -> None:
        is_new = leaf not in self._extras and self._is_of_move(leaf) and _describe(leaf) not in self._moves
        if is_new and self.count_open_rows():
            raise ValueError(
                f"agent was replaced in mid-game by one that gives {leaf.name!r}, which the moves so far lack. "
                "Iterate again to start new games, or give the new agent a stepper of its own."
            )
        super().put_extra(leaf, where, value)

    def _is_of_move(self, leaf: Leaf) -> bool:
        return leaf.path[0] not in self.info_keys.taken

    def remember(self, call: int, stepped: int) -> None:
        moved = self.asked_columns(call, stepped)
        memories = [] if self._memory is None else [self._extras[leaf] for leaf in self._memory.next_leaves]
        for last, array in zip((*self.last_actions, *self.memories), (*self.actions, *memories)):
            last[moved] = array[call, moved]
        self.is_first[moved] = False
        np.copyto(self.last_reward, self.reward[call], where=~self.is_filler[call])
        self._forget_last_call(np.flatnonzero(self.terminated[call] | self.truncated[call]))

    def finish(self, calls: int, terminate_on_truncation: bool) -> Rows:
        moved = self.is_to_move[:calls]
        last_move = np.maximum.accumulate(moved * np.arange(calls)[:, None]), np.arange(self.size)
        extras = [(leaf, array) for leaf, array in self._extras.items() if self._is_of_move(leaf)]
        earlier, moves = self._moves, {}
        for leaf, array in (*zip(self.spaces.action, self.actions), *extras):
            name = _describe(leaf)
            if name in earlier:
                array[0, ~moved[0]] = earlier[name][~moved[0]]
            array[:calls] = array[last_move]
            moves[name] = array[calls - 1].copy()
        rows = super().finish(calls, terminate_on_truncation)
        self._moves, self.is_to_move[0], self.has_moved[0] = moves, self.is_to_move[calls], self.has_moved[calls]
        return rows

    def _carried_arrays(self) -> list[np.ndarray]:
        return [*super()._carried_arrays(), self.is_to_move[0], self.has_moved[0]]

    def save_carried(self) -> State:
        return super().save_carried() | {"moves": dict(self._moves)}

    def load_carried(self, carried: State) -> None:
        super().load_carried(carried)
        self._moves = carried["moves"]


def _describe(leaf: Leaf) -> str:
    return f"{leaf.name}: {leaf}"


class _RewardCheck:
    """Refuses a game whose `last()` gives running totals, or nothing of what its `rewards` paid.

    It only watches, so a checkpoint needs none of its state.
    """

    def __init__(self, game: TurnBasedGame) -> None:
        self._game = game
        self._before: dict[Hashable, float] = {}  # what each waiting agent had accumulated when it moved
        self._paid: dict[Hashable, float] = {}  # the sum of its `rewards` since

    def clear(self) -> None:
        self._paid.clear()

    def add_move(self) -> None:
        paid = self._paid
        for agent, reward in self._game.rewards.items():
            if agent in paid:
                paid[agent] += as_reward(reward)

    def begin_turn(self, agent: Hashable, is_out: bool) -> None:
        total = as_reward(self._game._cumulative_rewards[agent])  # noqa: SLF001
        paid, before = self._paid.pop(agent, total), self._before.get(agent, 0.0)
        if not is_out:
            self._before[agent], self._paid[agent] = total, 0.0
        if total != paid and not _is_close(total, paid) and (not total or _is_close(total, before + paid)):
            raise ValueError(
                f"{self._game} has paid {agent!r} {paid} since its move, but last() gives {total}. Its step must set "
                "self._cumulative_rewards[agent] = 0 for the agent that moves, fill self.rewards anew, and then call "
                "self._accumulate_rewards(). Check it with pettingzoo.test.api_test."
            )


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-6)  # a game may sum in float32


class TurnGroup(GameGroup):
    """PettingZoo AEC envs. All that they pay an agent before its first move is in no row."""

    rollout_type = TurnRollout
    _games: list[TurnBasedGame]  # type: ignore[assignment]

    @functools.cached_property
    def _inner_games(self) -> list[TurnBasedGame]:
        return list(map(skip_checkers, self._games))

    @functools.cached_property
    def _reward_checks(self) -> list[_RewardCheck]:
        return list(map(_RewardCheck, self._inner_games))

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        moves = self._take_actions(rollout, call, actions)
        rollout.is_filler[call], rollout.is_to_move[call + 1] = True, False
        np.logical_or(rollout.has_moved[call], rollout.is_to_move[call], rollout.has_moved[call + 1])
        for states in rollout.states:
            states[call + 1] = states[call]
        for position, action in enumerate(moves.values()):
            self._games[position].step(action)
            self._reward_checks[position].add_move()
            if not self._find_next_mover(rollout, call + 1, position):
                self._check_all_rows_ended(rollout, call + 1, position)
                self._reset_game(rollout, call + 1, position)

    def _reset_game(self, rollout: Rollout, call: int, position: int) -> None:
        self._handles[position].reset()
        self._reward_checks[position].clear()
        span = self._spans[position]
        rollout.is_to_move[call, span] = rollout.has_moved[call, span] = False
        if not self._find_next_mover(rollout, call, position):
            raise ValueError(f"{self._games[position]} has no agent to move after its reset")

    def _find_next_mover(self, rollout: Rollout, call: int, position: int) -> bool:
        """End the rows of the agents that the game selects, up to one that moves in `call`. False if none is left."""
        game, inner, seats = self._games[position], self._inner_games[position], self._seats[position]
        retired: list[Hashable] = []
        while inner.agents:
            agent = inner.agent_selection
            if agent not in seats:
                raise ValueError(f"{agent!r} has joined {game}, but is not among its possible_agents")
            seat = seats[agent]
            observation, reward, terminated, truncated, info = read_turn(game, inner, agent)
            is_out = terminated or truncated
            self._reward_checks[position].begin_turn(agent, is_out)
            if observation is None and not is_out:
                raise ValueError(f"{game} gave no observation for {agent!r}, whose turn it is")
            parts = None if observation is None else self.spaces.checked_state(observation)
            if self._has_global_state or not self.spaces.mask_leaves:
                info = self._complete_info(rollout, call, position, observation, info)
            if rollout.has_moved[call, seat]:
                row = call - 1, seat
                rollout.has_moved[call, seat] = rollout.is_filler[row] = False
                rollout.reward[row] = as_reward(reward)
                if is_out:
                    rollout.terminated[row], rollout.truncated[row] = bool(terminated), bool(truncated)
                if parts is None:
                    self._repeat_state(rollout, *row, game, agent)
                else:
                    put(rollout.next_states, row, parts)
                if rollout.info_keys.keys:
                    rollout.put_info(*row, info)
            elif rollout.info_keys.keys:
                rollout.infos[seat] = rollout.info_keys.copy(info)
            if parts is not None and not is_out:
                put(rollout.states, (call, seat), parts)
                rollout.is_to_move[call, seat] = True
                return True
            if agent in retired:
                raise ValueError(
                    f"{game} has ended the episode of {agent!r}, and its step(None) must remove that agent"
                )
            retired.append(agent)
            game.step(None)
        return False

    def _complete_info(self, rollout: Rollout, call: int, position: int, observation: Tree, info: RawInfo) -> RawInfo:
        """Add the global state. A mask that the rows' `state` lacks becomes an info key, at the games' first turn."""
        if not self.spaces.mask_leaves:
            if isinstance(observation, Mapping) and MASK in observation:
                info = {**info, MASK: observation[MASK]}
            if MASK in info and MASK not in rollout.info_keys.keys:
                if call:
                    raise ValueError(
                        f"{self._games[position]} gives an {MASK} only after its first turn. Declare it with a "
                        f"default: info_keys={{{MASK!r}: np.ones({np.shape(info[MASK])}, np.int8)}}"
                    )
                rollout.info_keys.add_mask(info[MASK])
        return {**info, **self._shared_info(self._games[position])}

    def _check_all_rows_ended(self, rollout: Rollout, call: int, position: int) -> None:
        for agent, seat in self._seats[position].items():
            if rollout.has_moved[call, seat]:
                raise ValueError(
                    f"{agent!r} has left {self._games[position]} with no last turn, so its last reward is lost. An "
                    "agent that has ended must stay in agents until it is selected and given step(None)."
                )
