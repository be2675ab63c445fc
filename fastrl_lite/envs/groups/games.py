"""Multi-agent games as a group of envs.

Each of a game's `possible_agents` has a seat: a column of the rollout, with a ledger of its own. So each life of an
agent is an episode like any other, and a call in which the agent is absent is filler, which never becomes a row.
A game is reset when no agent is left.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import cast

import numpy as np

from fastrl_lite._core.stepping import as_reward
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.fields import Spaces, plain_dtype, stacked
from fastrl_lite.envs.groups.base import EnvGroup
from fastrl_lite.envs.groups.rollout import Rollout, put
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.info_keys import GLOBAL_STATE, RawInfo
from fastrl_lite.envs.kinds import ByAgent, Game, TurnBasedGame, list_agents, refuse_wrapped_turns
from fastrl_lite.envs.spaces import StateFormat, spaces_of


class GameGroup(EnvGroup):
    """PettingZoo parallel envs. With `repeats_final`, an agent that leaves with no observation keeps its last one."""

    resets_by_stepping = False
    can_step_some = False

    def __init__(
        self, handles: list[EnvHandle], state_format: StateFormat, has_global_state: bool, repeats_final: bool
    ) -> None:
        self._handles = handles
        self._games = [cast(Game, handle.env) for handle in handles]
        self._has_global_state, self._repeats_final = has_global_state, repeats_final
        first, *others = (spaces_of(game, state_format) for game in self._games)
        self.action_spaces, self.spaces = [first.action], Spaces(*first)
        for game, spaces in zip(self._games[1:], others):
            if spaces.action != first.action or not self.spaces.fit(Spaces(*spaces)):
                raise ValueError(f"games must all have like spaces, but {game} differs from {self._games[0]}")
        self._dtype, self._shape = plain_dtype(self.spaces.state), self.spaces.state[0].shape
        self._seats: list[dict[Hashable, int]] = []  # for each game, by agent
        self._spans: list[slice] = []  # the same seats, side by side
        self.game_of_seat: list[int] = []
        self.agent_of_seat: list[int] = []
        for position, game in enumerate(self._games):
            refuse_wrapped_turns(game)
            agents, start = list_agents(game), len(self.game_of_seat)
            self._seats.append({agent: start + number for number, agent in enumerate(agents)})
            self._spans.append(slice(start, start + len(agents)))
            self.game_of_seat += [position] * len(agents)
            self.agent_of_seat += range(len(agents))
        self.size = len(self.game_of_seat)

    def reset(self, rollout: Rollout, positions: list[int]) -> None:
        for position in positions:
            rollout.restart(list(self._seats[position].values()))
            self._reset_game(rollout, 0, position)

    def draw_actions(self, rollout: Rollout, call: int, columns: Sequence[int]) -> list[np.ndarray]:
        handles, games, masks = self._handles, self.game_of_seat, rollout.find_masks(call, columns)
        drawn = [handles[games[seat]].actions.sample_legal(mask) for seat, mask in zip(columns, masks)]
        return stacked(drawn, self.spaces.action)

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        by_seat = self._take_actions(rollout, call, actions)
        rollout.is_filler[call + 1] = rollout.is_filler[call]
        for position in range(len(self._games)):
            self._step_game(rollout, call, position, by_seat)

    def _take_actions(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None) -> dict[int, Tree]:
        """An action for each seat that acts. They are recorded first, since a game may change them in place."""
        asked = rollout.asked_columns(call, self.size)
        seats = range(self.size) if asked is None else asked.tolist()
        if actions is None:
            actions = self.draw_actions(rollout, call, seats)
        put(rollout.actions, (call, slice(None) if asked is None else asked), actions)
        if self.spaces.has_plain_actions:
            return dict(zip(seats, actions[0]))
        return {seat: self.spaces.action_of_one_env(actions, row) for row, seat in enumerate(seats)}

    def _step_game(self, rollout: Rollout, call: int, position: int, actions: dict[int, Tree]) -> None:
        game, seats, span = self._games[position], self._seats[position], self._spans[position]
        acting = list(game.agents)
        results = game.step({agent: actions[seats[agent]] for agent in acting})
        if len(results) != 5:
            raise ValueError(f"the step of {game} must return observations, rewards, terminations, truncations, infos")
        observations, rewards, terminations, truncations, infos = results
        remaining = list(game.agents)
        gone = set() if remaining == acting else set(acting).difference(remaining)
        lingering = []  # agents that have ended, and that the game still lists
        for agent in acting:
            seat = seats[agent]
            try:
                reward, terminated, truncated = rewards[agent], terminations[agent], truncations[agent]
            except KeyError:
                raise ValueError(f"the step of {game} gave no reward, or no end flag, for {agent!r}") from None
            rollout.reward[call, seat] = as_reward(reward)
            if terminated or truncated or agent in gone:
                _end_life(rollout, call, seat, bool(terminated), bool(truncated))
                if agent not in gone:
                    lingering.append(agent)
        self._take_observations(rollout, call, position, acting, observations)
        shared_info = self._shared_info(game)
        for agent in acting if rollout.info_keys.keys else ():
            rollout.put_info(call, seats[agent], {**infos.get(agent, {}), **shared_info})

        if len(lingering) == len(remaining):
            self._reset_game(rollout, call + 1, position)
            return
        if lingering:
            raise ValueError(f"{game} has ended the episode of {lingering[0]!r}, and must then take it out of agents")
        for states, next_states in zip(rollout.states, rollout.next_states):
            states[call + 1, span] = next_states[call, span]
        if len(remaining) > len(acting) - len(gone):
            joined = [agent for agent in remaining if seats.get(agent) not in actions]
            self._seat_agents(rollout, call + 1, position, joined, observations, infos, shared_info)

    def _take_observations(
        self, rollout: Rollout, call: int, position: int, agents: list[Hashable], observations: ByAgent
    ) -> None:
        seats, dtype, shape = self._seats[position], self._dtype, self._shape
        next_states = rollout.next_states[0][call]
        for agent in agents:
            seat, observation = seats[agent], observations.get(agent)
            if type(observation) is np.ndarray and observation.dtype is dtype and observation.shape == shape:
                next_states[seat] = observation
            elif observation is None:
                self._repeat_state(rollout, call, seat, self._games[position], agent)
            else:
                put(rollout.next_states, (call, seat), self.spaces.checked_state(observation))

    def _repeat_state(self, rollout: Rollout, call: int, seat: int, game: object, agent: Hashable) -> None:
        """For an agent that got no observation. After a terminal step, no target looks at it."""
        if not (rollout.terminated[call, seat] or rollout.truncated[call, seat]):
            raise ValueError(f"the step of {game} gave no observation for {agent!r}, which goes on")
        if not (rollout.terminated[call, seat] or self._repeats_final):
            raise ValueError(
                f"the step of {game} gave no last observation for {agent!r}, whose episode it cut short. "
                "Return one, or pass final_obs='repeat' to let the last state stand in."
            )
        put(rollout.next_states, (call, seat), (states[call, seat] for states in rollout.states))

    def _reset_game(self, rollout: Rollout, call: int, position: int) -> None:
        game = self._games[position]
        observations, infos = self._handles[position].reset()
        if not game.agents:
            raise ValueError(f"{game} has no agents after its reset")
        rollout.is_filler[call, self._spans[position]] = True
        self._seat_agents(rollout, call, position, game.agents, observations, infos, self._shared_info(game))

    def _seat_agents(
        self,
        rollout: Rollout,
        call: int,
        position: int,
        agents: Iterable[Hashable],
        observations: ByAgent,
        infos: ByAgent,
        shared_info: RawInfo,
    ) -> None:
        """Have these agents act from this call on."""
        game, seats = self._games[position], self._seats[position]
        for agent in agents:
            if agent not in seats:
                raise ValueError(f"{agent!r} has joined {game}, but is not among its possible_agents")
            if agent not in observations:
                raise ValueError(f"{agent!r} has joined {game} with no observation")
            seat = seats[agent]
            rollout.is_filler[call, seat] = False
            put(rollout.states, (call, seat), self.spaces.checked_state(observations[agent]))
            if rollout.info_keys.keys:
                rollout.infos[seat] = rollout.info_keys.copy({**infos.get(agent, {}), **shared_info})

    def _shared_info(self, game: Game | TurnBasedGame) -> RawInfo:
        """The global state goes into the rows as a key of every agent's info does."""
        if not self._has_global_state:
            return {}
        try:
            return {GLOBAL_STATE: game.state()}
        except (NotImplementedError, TypeError) as error:  # some games keep other data under that name
            raise ValueError(f"global_state=True needs a game that has state(), and {game} does not") from error


def _end_life(rollout: Rollout, call: int, seat: int, terminated: bool, truncated: bool) -> None:
    """An end that is not said to be terminal is a truncation."""
    rollout.terminated[call, seat], rollout.truncated[call, seat] = terminated, truncated or not terminated
    rollout.is_filler[call + 1, seat] = True
