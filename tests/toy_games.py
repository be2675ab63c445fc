"""Small PettingZoo games whose right rows can be worked out by hand, and the plain loop that any game is held to."""

import collections

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv, ParallelEnv

from fastrl_lite import env_seed

COME_AND_GO = {"stays": [(1, 4)], "leaves": [(1, 2)], "joins": [(3, 4)]}


class Visits(ParallelEnv):
    """Each agent acts in the turns of its spans, both ends included. The last turn truncates, and others terminate.

    After turn t of round r, agent number a observes 1000a + 100r + t, and gets t plus its action as its reward.
    """

    metadata = {"name": "visits"}  # noqa: RUF012

    def __init__(self, spans=COME_AND_GO):
        self.spans, self.possible_agents = spans, list(spans)
        self.turns = max(last for visits in spans.values() for _, last in visits)
        self.round, self.turn = -1, 0

    def observation_space(self, agent):
        return gym.spaces.Box(-np.inf, np.inf, (), np.float32)

    def action_space(self, agent):
        return gym.spaces.Discrete(5)

    def acting(self, turn):
        present = [name for name, visits in self.spans.items() if any(a <= turn <= b for a, b in visits)]
        return present[::-1]  # nothing says that agents are listed in the order of possible_agents

    def observe(self, agents):
        seen = {agent: 1000 * self.possible_agents.index(agent) + self.state()[0] for agent in agents}
        return {a: np.array(x, np.float32) for a, x in seen.items()}, {a: {"seen": {"x": x}} for a, x in seen.items()}

    def state(self):
        return np.array([100 * self.round + self.turn], np.float32)

    def reset(self, seed=None, options=None):
        self.round, self.turn, self.agents = self.round + 1, 0, self.acting(1)
        return self.observe(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        self.turn += 1
        self.agents = self.acting(self.turn + 1)
        told = [*actions, *self.agents]
        observations, infos = self.observe(told)
        rewards = {agent: self.turn + actions.get(agent, 0) for agent in told}
        truncations = dict.fromkeys(told, self.turn == self.turns)
        terminations = {agent: agent not in self.agents and not truncations[agent] for agent in told}
        return observations, rewards, terminations, truncations, infos


FIELDS = ("state", "action", "reward", "next_state", "terminated", "truncated", "step_n", "episode_n")


def plain_loop(make, games, turns, policy, seed):
    """The `FIELDS` of each agent's rows, by `(env_id, agent_id)`."""
    rows = collections.defaultdict(list)
    for env_id in range(games):
        game = make()
        observations, _ = game.reset(seed=env_seed(seed, env_id))
        dtype = game.observation_space(game.agents[0]).dtype
        steps, lives = collections.Counter(), collections.Counter()
        for _ in range(turns):
            states = {agent: np.array(observations[agent], dtype).tolist() for agent in game.agents}
            actions = {agent: policy(np.array([state], dtype))[0] for agent, state in states.items()}
            observations, rewards, terminations, truncations, _ = game.step(actions)
            for agent, action in actions.items():
                lives[agent] += not steps[agent]
                steps[agent] += 1
                outcome = float(np.float32(rewards[agent])), np.array(observations[agent], dtype).tolist()
                ends = terminations[agent], truncations[agent]
                row = (states[agent], action.tolist(), *outcome, *ends, steps[agent], lives[agent])
                rows[env_id, game.possible_agents.index(agent)].append(row)
                if any(ends):
                    steps[agent] = 0
            if not game.agents:
                observations, _ = game.reset()
    return dict(rows)


class Turns(AECEnv):
    """Plays a script of `(mover, what each agent is paid, who is out)`, and pays the mover its action too.

    After move t of round r, agent number a observes 1000a + 100r + t. Its info forbids the action t % 3, until it is
    out. The last move ends the game for all, by a truncation if `truncates`.
    """

    metadata = {"name": "turns"}  # noqa: RUF012

    def __init__(self, script, agents="abc", truncates=False):
        self.script, self.possible_agents, self.truncates, self.round = script, list(agents), truncates, -1

    def observation_space(self, agent):
        return gym.spaces.Box(-np.inf, np.inf, (), np.float32)

    def action_space(self, agent):
        return gym.spaces.Discrete(3)

    def state(self):
        return np.array([100 * self.round + self.move], np.float32)

    def observe(self, agent):
        return np.array(1000 * self.possible_agents.index(agent) + self.state()[0], np.float32)

    def reset(self, seed=None, options=None):
        self.round, self.move, self.agents = self.round + 1, 0, list(self.possible_agents)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.select()

    def select(self):
        mask = (np.arange(3) != self.move % 3).astype(np.int8)
        out = {agent for agent in self.agents if self.terminations[agent] or self.truncations[agent]}
        self.infos = {
            agent: {"move": self.move} | ({} if agent in out else {"action_mask": mask}) for agent in self.agents
        }
        self.agent_selection = self.script[self.move % len(self.script)][0]
        self._deads_step_first()

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        _, paid, out = self.script[self.move]
        self.move += 1
        self.rewards = {other: paid.get(other, 0) + int(action) * (other == agent) for other in self.agents}
        self._cumulative_rewards[agent] = 0
        self._accumulate_rewards()
        self.terminations |= dict.fromkeys(out, True)
        if self.move == len(self.script):
            (self.truncations if self.truncates else self.terminations).update(dict.fromkeys(self.agents, True))
        return self.select()

    def close(self):
        pass


def plain_turns(make, games, moves, policy, seed):
    """As `plain_loop`, with the mask as a last field. It sums each move's `rewards`, and never reads `last()`'s."""
    rows = collections.defaultdict(list)
    for env_id in range(games):
        game = make()
        game.reset(seed=env_seed(seed, env_id))
        opened, paid, steps, lives = {}, collections.Counter(), collections.Counter(), collections.Counter()
        moved = 0
        while True:
            if not game.agents:
                game.reset()
            agent = game.agent_selection
            seen, _, *ends, info = game.last()
            is_dict = isinstance(seen, dict)
            state = (seen["observation"] if is_dict else seen).tolist()
            if agent in opened:
                before, action, mask = opened.pop(agent)
                lives[agent] += not steps[agent]
                steps[agent] += 1
                row = before, action, paid[agent], state, *ends, steps[agent], lives[agent], mask
                rows[env_id, game.possible_agents.index(agent)].append(row)
            if any(ends):
                steps[agent] = 0
                game.step(None)
                continue
            if moved == moves:
                break
            mask = (seen if is_dict else info)["action_mask"]
            action = int(policy(np.array([state]), mask[None])[0])
            opened[agent], paid[agent], moved = (state, action, mask.tolist()), 0, moved + 1
            game.step(action)
            paid.update(game.rewards)
    return dict(rows)
