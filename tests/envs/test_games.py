"""PettingZoo games: each agent's life is an episode."""

import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from mpe2.simple_adversary import simple_adversary
from mpe2.simple_speaker_listener import simple_speaker_listener
from mpe2.simple_spread import simple_spread
from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies
from pettingzoo.classic.rps import rps
from pettingzoo.utils import BaseParallelWrapper
from toy_envs import assert_same_rows, collect, count, single_stepper, table
from toy_games import FIELDS, Visits, plain_loop

from fastrl_lite import (
    ActionClip,
    AgentBase,
    AgentHead,
    EpsilonSelector,
    OrnsteinUhlenbeck,
    SimpleModelRunner,
    StepFieldSelector,
    VectorStepper,
    data_loader,
    evaluate,
)

spread = functools.partial(simple_spread.parallel_env, max_cycles=5)
returning = functools.partial(Visits, {"twice": [(1, 2), (4, 6)], "once": [(1, 5)], "late": [(6, 6)]})
zombies = functools.partial(knights_archers_zombies.parallel_env, max_cycles=12)
GAMES = {
    "come and go": (Visits, 5),
    "returning": (returning, 5),
    "simple_spread": (spread, 5),
    "rock paper scissors": (functools.partial(rps.parallel_env, max_cycles=4), 3),
    "knights archers zombies": (zombies, 6),
}


def still(state):
    return 0


def erratic(states, choices=5):
    """An action that depends on each state alone."""
    states = np.asarray(states, np.float64).reshape(len(states), -1)
    return (np.abs(states).max(1) * 997 + states[:, 0] * 31).astype(np.int64) % choices


def by_agent(rows, *fields):
    rows = collect([rows] if hasattr(rows, "fields") else rows)
    seats = sorted(set(table(rows, "env_id", "agent_id")))
    return {seat: table(rows[(rows.env_id == seat[0]) & (rows.agent_id == seat[1])], *fields) for seat in seats}


def test_agents_come_and_go():
    rows = collect(VectorStepper(Visits(), still, n=8))
    assert table(rows, "agent_id", "step_n", "state", "reward", "next_state", "discount", "truncated") == [
        (0, 1, 0, 1, 1, 1, False),
        (1, 1, 1000, 1, 1001, 1, False),
        (0, 2, 1, 2, 2, 1, False),
        (1, 2, 1001, 2, 1002, 0, False),
        (0, 3, 2, 3, 3, 1, False),
        (2, 1, 2002, 3, 2003, 1, False),
        (0, 4, 3, 4, 4, 1, True),
        (2, 2, 2003, 4, 2004, 1, True),
    ]
    assert len(set(table(rows, "agent_id", "episode_id"))) == len(rows.episode_id.unique()) == 3
    assert rows.total_reward[[3, 6, 7]].tolist() == [3, 10, 7]
    assert not rows.env_id.any() and rows.agent_id.dtype == torch.int64


@pytest.mark.parametrize("name", GAMES)
@pytest.mark.parametrize("rollout_len", [1, 7])
def test_rows_are_those_of_a_plain_loop(name, rollout_len):
    make, choices = GAMES[name]
    policy = functools.partial(erratic, choices=choices)
    with VectorStepper(make, policy, num_envs=2, seed=3, rollout_len=rollout_len) as steps:
        assert by_agent(steps.header(14 // rollout_len), *FIELDS) == plain_loop(make, 2, 14, policy, seed=3)


@pytest.mark.filterwarnings("error:the state of")
@pytest.mark.parametrize(
    ("name", "workers"),
    [("returning", 0), ("returning", 2), ("simple_spread", 0), ("simple_spread", 2), ("knights archers zombies", 0)],
)
def test_workers_and_a_resume_change_no_row(name, workers):
    def build(workers):
        steps = VectorStepper(GAMES[name][0], num_envs=3, seed=0, n=180, rollout_len=3, global_state=True)
        return data_loader(steps, workers)

    loader, resumed = build(workers), build(workers)
    items = iter(loader)
    head = [next(items), next(items)]
    resumed.load_state_dict(loader.state_dict(), trust="zombies" in name)  # pygame's sprites need functions
    rows, fields = collect([*head, *resumed]), (*FIELDS, "global_state", "next_global_state")
    assert len(rows) == 180 and len(rows.proc_id.unique()) == max(1, 2 * workers)
    assert len(rows.episode_id.unique()) == (rows.step_n == 1).sum() and rows.next_step_n.equal(rows.step_n + 1)
    got, expected = by_agent(rows, *fields), by_agent(build(0), *fields)
    assert got.keys() == expected.keys()
    for seat, steps in got.items():  # `n` can end a pass in the middle of a call
        assert steps[: len(expected[seat])] == expected[seat][: len(steps)]
        assert abs(len(steps) - len(expected[seat])) <= 1


def test_live_games_get_their_state_back_and_stay_open():
    games, others = [spread(), spread()], [spread(), spread()]
    loader, resumed = (
        data_loader(VectorStepper(envs, erratic, seed=0, n=48, rollout_len=2)) for envs in (games, others)
    )
    items = iter(loader)
    next(items)
    resumed.load_state_dict(loader.state_dict())
    assert_same_rows(collect(resumed), collect(items))
    resumed.close()
    np.testing.assert_array_equal(others[1].state(), games[1].state())


def test_games_that_have_begun_go_on_in_workers():
    def build():
        return VectorStepper([Visits, returning, Visits], erratic, n=18, rollout_len=3)

    steps, alone = build(), build()
    got = by_agent([*steps, *data_loader(steps, 2)], *FIELDS)
    expected = by_agent([*alone, *alone, *alone], *FIELDS)
    assert sum(map(len, got.values())) == 36
    assert all(rows == expected[seat][: len(rows)] for seat, rows in got.items())


def test_unseeded_workers_do_not_share_a_cached_space():
    space = gym.spaces.Discrete(1000, seed=0)

    class Cached(Visits):
        def action_space(self, agent):
            return space

    actions = by_agent(data_loader(VectorStepper(Cached, num_envs=2, n=16), 2), "action")
    assert actions[0, 0] != actions[1, 0]


def test_n_counts_rows_and_the_next_pass_goes_on():
    steps = VectorStepper([Visits, returning], erratic, n=7)
    passes = [collect(steps) for _ in range(4)]
    assert list(map(len, passes)) == [7] * 4
    assert table(passes) == table(VectorStepper([Visits, returning], erratic, n=28))


def test_the_agent_is_asked_once_about_all_live_agents():
    calls = []

    def agent(state, step, memory):
        calls.append(len(state))
        told = {f"told_{name}": step[name] for name in ("env_id", "agent_id", "first", "action", "reward")}
        return erratic(state), told | {"told_x": step.next_seen_x, "next_memory": memory + 1}

    options = {"memory": torch.zeros(()), "info_keys": {"seen.x": -1.0}, "rollout_len": 4}
    loader, resumed = (data_loader(VectorStepper([Visits, returning], agent, n=46, **options)) for _ in range(2))
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    rows = collect([first, *resumed])
    assert calls == [4, 4, 3, 4, 4, 4] * 2
    assert table(rows, "told_env_id", "told_agent_id") == table(rows, "env_id", "agent_id")
    assert torch.equal(rows.told_first, rows.step_n == 1) and torch.equal(rows.memory, rows.step_n - 1.0)
    assert table(rows, "told_x", "seen_x", "next_seen_x") == table(rows, "state", "state", "next_state")
    for steps in by_agent(rows, "step_n", "told_action", "told_reward", "action", "reward").values():
        for before, (step_n, *told, _, _) in zip([None, *steps], steps):
            assert told == ([0, 0] if step_n == 1 else list(before[3:]))


def test_the_global_state_is_the_games_own_also_at_its_end():
    rows = collect(VectorStepper([Visits, returning], n=60, global_state=True))
    assert torch.equal(rows.global_state[:, 0], rows.state % 1000)
    assert torch.equal(rows.next_global_state[:, 0], rows.next_state % 1000)
    rows = collect(VectorStepper(spread, n=33, global_state=True))
    assert torch.equal(rows.next_global_state[::3], rows.next_state.view(11, -1))


def test_each_agent_explores_by_itself():
    def actions(pipe, make, answer):
        agent = AgentHead(pipe(SimpleModelRunner(StepFieldSelector(AgentBase(answer)))))
        loader, resumed = (data_loader(VectorStepper(make, agent, seed=0, n=60, rollout_len=2)) for _ in range(2))
        items = iter(loader)
        first = next(items)
        state, rest = loader.state_dict(), collect(items)
        resumed.load_state_dict(state)
        assert torch.equal(collect(resumed).action, rest.action)
        return collect([first, rest]).action

    continuous = functools.partial(spread, continuous_actions=True)
    noisy = actions(
        lambda pipe: ActionClip(OrnsteinUhlenbeck(pipe, 0.1)), continuous, lambda s: torch.full((3, 5), 0.5)
    )
    assert noisy[:3].unique().numel() == 15
    chosen = actions(lambda pipe: EpsilonSelector(pipe, 0, 1, max_steps=10), spread, lambda s: torch.zeros(3).long())
    assert chosen[12:30].any() and not chosen[30:].any()  # ten decisions of each agent, and not of all together


def test_random_steps_count_rows():
    class Wide(Visits):
        def action_space(self, agent):
            return gym.spaces.Discrete(1000, start=1)

    rows = collect(VectorStepper([Wide, Wide], still, seed=0, n=24, random_steps=11))
    assert (rows.action != 0).tolist() == [True] * 11 + [False] * 13
    assert torch.equal(rows.reward, rows.action + rows.next_state % 100)


def test_nested_spaces_and_state_keys():
    class Nested(BaseParallelWrapper):
        def observation_space(self, agent):
            hint = gym.spaces.Text(9) if agent == "joins" else gym.spaces.Discrete(2)
            return gym.spaces.Dict(at=self.env.observation_space(agent), hint=hint)

        def action_space(self, agent):
            return gym.spaces.Dict(move=self.env.action_space(agent))

        def reset(self, **arguments):
            observations, infos = self.env.reset(**arguments)
            return {agent: {"at": x, "hint": "go"} for agent, x in observations.items()}, infos

        def step(self, actions):
            observations, *rest = self.env.step({agent: action["move"] for agent, action in actions.items()})
            return {agent: {"at": x, "hint": "go"} for agent, x in observations.items()}, *rest

    for agent, plain in [(lambda state: {"move": erratic(state["at"])}, erratic), (None, None)]:
        steps = VectorStepper(Nested(Visits()), agent, n=20, state_keys=["at"])
        assert list(steps.observation_space) == ["at"] and list(steps.action_space) == ["move"]
        rows = collect(steps)
        rows = rows.replace(state=rows.state["at"], next_state=rows.next_state["at"], action=rows.action["move"])
        fields = FIELDS if plain else ("state", "next_state")
        assert table(rows, *fields) == table(VectorStepper(Visits(), plain, n=20), *fields)
        assert torch.equal(rows.reward, rows.action + rows.next_state % 100)


def test_evaluate_does_not_favour_short_lives():
    long_and_short = functools.partial(Visits, {"long": [(1, 9)], "short": [(1, 1), (3, 3), (5, 5), (7, 7)]})
    assert sorted(evaluate(long_and_short, still, 4, num_envs=2).length) == [1, 1, 9, 9]
    unequal = functools.partial(Visits, {"a": [(1, 1)], "b": [(1, 2)], "c": [(1, 3)]})
    for games in (1, 3, 6):
        assert sorted(evaluate(unequal, still, 6, num_envs=games).length) == [1, 1, 2, 2, 3, 3]


# Games that bend the rules


def altered(change, spans=None):
    """`change(game, observations, rewards, terminations, truncations)` is called after turn 2, as an agent leaves."""

    class Altered(Visits):
        def step(self, actions):
            results = super().step(actions)
            if self.turn == 2:
                change(self, *results[:4])
            return results

    return Altered(*[spans] if spans else [])


def last_row_of_the_leaver(game, **options):
    return table(VectorStepper(game, still, n=8, **options), "state", "next_state", "discount", "truncated")[3]


def test_an_agent_that_leaves_unannounced_is_truncated():
    game = altered(lambda game, seen, paid, terminations, cut: terminations.update(leaves=False))
    assert last_row_of_the_leaver(game) == (1001, 1002, 1, True)


def test_a_last_observation_may_be_missing_only_where_no_target_needs_it():
    def cut_short(game, observations, rewards, terminations, truncations):
        terminations["leaves"], truncations["leaves"] = False, True
        del observations["leaves"]

    assert last_row_of_the_leaver(altered(lambda game, seen, *rest: seen.pop("leaves"))) == (1001, 1001, 0, False)
    assert last_row_of_the_leaver(altered(cut_short), final_obs="repeat") == (1001, 1001, 1, True)
    with pytest.raises(ValueError, match=r"no last observation for 'leaves'.*final_obs='repeat'"):
        last_row_of_the_leaver(altered(cut_short))


def test_a_game_that_ends_and_still_lists_its_agents_is_reset():
    game = altered(lambda game, *results: game.agents.extend("ba"), {"a": [(1, 2)], "b": [(1, 2)]})
    assert table(VectorStepper(game, n=6), "state", "step_n")[2:] == [(1, 2), (1001, 2), (100, 1), (1100, 1)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda game, *results: game.agents.append("leaves"), "ended the episode of 'leaves'"),
        (lambda game, *results: game.agents.append("ghost"), "'ghost' has joined.*possible_agents"),
        (lambda game, seen, *rest: seen.pop("joins"), "'joins' has joined.*no observation"),
        (lambda game, seen, *rest: seen.pop("stays"), "no observation for 'stays'"),
        (lambda game, seen, rewards, *rest: rewards.pop("stays"), "no reward.*'stays'"),
    ],
)
def test_a_broken_step_is_named_and_costs_no_earlier_row(change, message):
    steps = VectorStepper(altered(change), still, n=4)
    with pytest.raises(ValueError, match=message):
        list(steps)
    assert table(steps.header(1), "state", "step_n") == [(0, 1), (1000, 1)]
    steps.rollout_len = 1
    assert table(steps.header(1), "state", "step_n") == [(100, 1), (1100, 1)]


class Uneven(Visits):
    def action_space(self, agent):
        return gym.spaces.Discrete(len(agent))


@pytest.mark.parametrize(
    ("envs", "options", "error", "message"),
    [
        (simple_adversary.parallel_env, {}, ValueError, r"'adversary_0' and 'agent_0'.*pad_observations_v0\.$"),
        (simple_speaker_listener.parallel_env, {}, ValueError, "pad_observations_v0 and .*pad_action_space_v0"),
        (Uneven, {}, ValueError, r"Discrete\(5\) and Discrete\(6\).*pad_action_space_v0"),
        (simple_spread, {}, TypeError, "pass its parallel_env"),
        ([Visits, spread], {}, ValueError, "games must all have like spaces"),
        ([Visits, count(3)], {}, TypeError, "both games and single envs"),
        ([Visits()] * 2, {}, ValueError, "same env twice"),
        (count(3), {"global_state": True}, ValueError, "is for PettingZoo games"),
        (rps.parallel_env, {"global_state": True}, ValueError, r"needs a game that has state\(\)"),
        (Visits, {"autoreset": "same_step"}, ValueError, "how a vector env resets"),
        (Visits, {"info_keys": {"agent.id": 0}}, ValueError, "cannot hold 'agent_id'"),
        (Visits, {"agent": lambda state: (0, {"agent_id": 1})}, ValueError, "extra 'agent_id'"),
    ],
)
def test_what_is_refused(envs, options, error, message):
    with pytest.raises(error, match=message):
        list(VectorStepper(envs, n=2, **options))


@pytest.mark.parametrize("workers", [0, 2])
def test_gym_stepper_points_to_the_other(workers):
    with pytest.raises(TypeError, match="VectorStepper"):
        list(data_loader(single_stepper([Visits] * 2, 1), workers))


@pytest.mark.filterwarnings("error:the state of")
def test_a_pickled_copy_goes_on_as_a_spawned_workers_would():
    steps = VectorStepper([spread()], erratic, seed=0, n=9)
    head = collect(steps)
    rows = collect([head, *pickle.loads(pickle.dumps(steps))])
    assert by_agent(rows, *FIELDS) == plain_loop(spread, 1, 6, erratic, seed=0)
