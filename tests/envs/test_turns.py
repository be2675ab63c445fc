"""Turn-based games: an agent's row runs from one of its turns to its next."""

import contextlib
import functools
import pickle

import numpy as np
import pytest
import torch
from mpe2.simple_spread import simple_spread
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper, OrderEnforcingWrapper
from pettingzoo.utils.conversions import parallel_to_aec, turn_based_aec_to_parallel
from toy_envs import assert_same_rows, collect, table
from toy_games import FIELDS, Turns, Visits, plain_turns

from fastrl_lite import VectorStepper, data_loader, evaluate

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastrl_lite")

a_wins = functools.partial(Turns, [("a", {}, ""), ("b", {}, ""), ("a", {"a": 1, "b": -1}, "")], "ab")
# `b` is paid before its first move and then moves twice running; `d` is out before its first; `c` is out early.
TANGLE = [("a", {"b": 50}, ""), ("b", {"a": 4}, "d"), ("b", {"a": 8}, ""), ("c", {"b": 16}, "")]
TANGLE += [("b", {"c": 32}, "c"), ("a", {}, ""), ("b", {"a": 64}, "")]
tangle = functools.partial(Turns, TANGLE, "abcd")
GAMES = {
    "tic-tac-toe": tictactoe.env,
    "Connect Four": connect_four.env,
    "tangle": tangle,
    "cut short": functools.partial(tangle, truncates=True),
}


def still(state):
    return 0


def erratic(states, masks):
    """A legal action that depends on each state alone."""
    states, masks = np.asarray(states, np.int64).reshape(len(states), -1), np.asarray(masks)
    hashes = states @ np.arange(1, 1 + states.shape[1]) ** 2
    return np.array([np.flatnonzero(mask)[number % mask.sum()] for number, mask in zip(hashes, masks)])


def player(state, step):
    """Its extra, `choice`, must end up in the row of the same move."""
    is_dict = isinstance(state, dict)
    action = erratic(*((state["observation"], state["action_mask"]) if is_dict else (state, step.next_action_mask)))
    return action, {"choice": action}


def by_agent(rows, *fields):
    rows = collect([rows] if hasattr(rows, "fields") else rows)
    if isinstance(rows.state, dict):
        state, next_state = rows.state["observation"], rows.next_state["observation"]
        rows = rows.replace(state=state, next_state=next_state, action_mask=rows.state["action_mask"])
    seats = sorted(set(table(rows, "env_id", "agent_id")))
    return {seat: table(rows[(rows.env_id == seat[0]) & (rows.agent_id == seat[1])], *fields) for seat in seats}


def assert_plain(rows, make, games):
    got, expected = by_agent(rows, *FIELDS, "action_mask"), plain_turns(make, games, len(rows) + 4, erratic, seed=0)
    assert got == {seat: steps[: len(got[seat])] for seat, steps in expected.items()}
    assert rows.choice.equal(rows.action) and rows.discount.equal(1 - rows.terminated.float())
    assert len(rows.episode_id.unique()) == (rows.step_n == 1).sum() and rows.next_step_n.equal(rows.step_n + 1)


def test_the_loser_gets_its_last_row():
    rows = collect(VectorStepper(a_wins, still, n=3))
    assert by_agent(rows) == {(0, 0): [(0, 0, 2, 1), (2, 1, 3, 0)], (0, 1): [(1001, -1, 1003, 0)]}


def test_a_row_has_all_that_was_paid_between_two_turns():
    rows = collect(VectorStepper(tangle, still, n=7, info_keys=["move"], global_state=True))
    assert by_agent(rows, "move", "next_move", "reward", "terminated") == {
        (0, 0): [(0, 5, 12, False), (5, 7, 64, True)],
        (0, 1): [(1, 2, 0, False), (2, 4, 16, False), (4, 6, 0, False), (6, 7, 0, True)],
        (0, 2): [(3, 5, 32, True)],
    }
    assert table(rows, "global_state", "next_global_state") == [([a], [b]) for a, b in table(rows, "move", "next_move")]


@pytest.mark.parametrize("rollout_len", [1, 5])
@pytest.mark.parametrize("name", GAMES)
def test_rows_are_those_of_a_plain_loop(name, rollout_len):
    steps = VectorStepper(GAMES[name], player, num_envs=2, seed=0, n=45, rollout_len=rollout_len)
    rows = collect([*steps, *steps])
    assert len(rows) == 90 and (rows.terminated | rows.truncated).sum() >= 4
    assert_plain(rows, GAMES[name], 2)


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in GAMES), ("tic-tac-toe", 2), ("tangle", 2)])
def test_workers_and_a_resume_change_no_row(name, workers):
    def build():
        return data_loader(VectorStepper(GAMES[name], player, num_envs=3, seed=0, n=90, rollout_len=3), workers)

    with contextlib.closing(build()) as loader, contextlib.closing(build()) as resumed:
        items = iter(loader)
        head = [next(items) for _ in range(3)]
        resumed.load_state_dict(loader.state_dict())
        rows = collect([*head, *resumed])
    assert len(rows) == 90
    assert_plain(rows, GAMES[name], 3)


def test_games_in_processes_resume_with_another_number_of_them():
    def build(processes):
        return data_loader(VectorStepper(tangle, player, num_envs=3, seed=0, n=60, rollout_len=2, processes=processes))

    with contextlib.closing(build(2)) as loader, contextlib.closing(build(3)) as resumed:
        head = next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
        assert_plain(collect([head, *resumed]), tangle, 3)


def test_games_in_mid_play_pass_to_workers_and_to_a_copy():
    steps = VectorStepper(tangle, player, num_envs=3, seed=0, n=9, rollout_len=2)
    head = collect(steps)
    assert_plain(collect([head, *pickle.loads(pickle.dumps(steps))]), tangle, 3)
    with contextlib.closing(data_loader(steps, 2)) as loader:
        assert_plain(collect([head, *loader]), tangle, 3)


@pytest.mark.parametrize("name", ["Connect Four", "tangle"])
def test_random_moves_are_legal_and_resume_exactly(name):
    loader, resumed = (data_loader(VectorStepper(GAMES[name], num_envs=2, seed=0, n=300, rollout_len=5)) for _ in "12")
    items = iter(loader)
    next(items)
    resumed.load_state_dict(loader.state_dict())
    rows = collect(resumed)
    assert_same_rows(rows, collect(items), ignore=["episode_id"])
    moves = [move for steps in by_agent(rows, "action", "action_mask").values() for move in steps]
    assert all(mask[action] for action, mask in moves) and len({action for action, _ in moves}) == len(moves[0][1])


def test_a_mask_that_state_keys_leaves_out_is_kept_beside_the_state():
    rows = collect(VectorStepper(tictactoe.env, seed=0, n=60, state_keys=["observation"]))
    assert list(rows.state) == ["observation"] and rows.action_mask[torch.arange(60), rows.action].all()
    assert rows.action_mask.equal(1 - rows.state["observation"].sum(-1).flatten(1).to(torch.int8))


@pytest.mark.parametrize("rollout_len", [1, 32])
def test_random_steps_counts_moves(rollout_len):
    def marked(state):
        return 100  # which this game takes, and pays

    rows = collect(VectorStepper(tangle, marked, num_envs=2, n=28, random_steps=9, rollout_len=rollout_len))
    random = rows[rows.action != 100]
    assert sorted((random.state % 1000).tolist()) == [0, 0, 1, 1, 2, 2, 3, 3, 4]
    assert random.action_mask[torch.arange(9), random.action].all()


@pytest.mark.parametrize("is_live", [False, True])
def test_a_game_made_parallel_gives_the_same_rows(is_live):
    def make():
        return turn_based_aec_to_parallel(tictactoe.env())

    rows = collect(VectorStepper([make() if is_live else make], player, seed=0, n=30))
    assert (rows.reward == -1).any()
    assert_plain(rows, tictactoe.env, 1)


def test_a_wrappers_rewards_and_an_illegal_moves_penalty_are_kept():
    class Doubled(BaseWrapper):
        @property
        def _cumulative_rewards(self):
            return {agent: 2 * reward for agent, reward in self.env._cumulative_rewards.items()}

    for game in (Doubled(OrderEnforcingWrapper(a_wins())), OrderEnforcingWrapper(Doubled(a_wins()))):
        assert table(VectorStepper(game, still, n=3), "reward") == [(0,), (2,), (-2,)]
    rows = VectorStepper(tictactoe.env, still, n=2)
    assert table(rows, "agent_id", "reward", "discount") == [(0, 0, 0), (1, -1, 0)]


def test_a_parallel_game_played_in_turns_gives_the_same_rows():
    def policy(state):
        return (state.abs().sum(1) * 997).long() % 5

    def converted(**options):
        return parallel_to_aec(simple_spread.parallel_env(**options))  # which zeroes no reward until a round ends

    in_turns, made_turns, at_once = (
        by_agent(VectorStepper(functools.partial(make, max_cycles=4), policy, seed=0, n=24), *FIELDS)
        for make in (simple_spread.env, converted, simple_spread.parallel_env)
    )
    assert in_turns == made_turns == at_once


def test_a_wrapper_may_shape_the_reward_of_last():
    class Costly(BaseWrapper):
        def last(self):
            observation, reward, *rest = self.env.last()
            return observation, reward - 0.5, *rest

    assert table(VectorStepper(Costly(a_wins()), still, n=3), "reward") == [(-0.5,), (0.5,), (-1.5,)]


def test_the_policy_is_called_once_for_all_games_and_told_of_its_own_last_move():
    told = []

    def policy(state, step, memory):
        told.append([*table(step, "env_id", "agent_id", "first", "action", "reward"), memory.tolist()])
        return 1 + step.env_id, {"next_memory": memory + state}

    rows = collect(VectorStepper([tangle, a_wins], policy, n=14, memory=np.float32(0.5), rollout_len=3))
    assert [(*call[0][1:], call[2][0]) for call in told[:8]] == [
        (0, True, 0, 0, 0.5),
        (1, True, 0, 0, 0.5),
        (1, False, 1, 1, 1001.5),
        (2, True, 0, 0, 0.5),
        (1, False, 1, 17, 2003.5),
        (0, False, 1, 13, 0.5),
        (1, False, 1, 1, 3007.5),
        (0, True, 0, 0, 0.5),
    ]
    assert all([row[0] for row in call[:-1]] == [0, 1] for call in told)
    for steps in by_agent(rows, "step_n", "state", "memory", "next_memory").values():
        carried = None
        for step_n, state, memory, next_memory in steps:
            assert memory == (0.5 if step_n == 1 else carried) and next_memory == memory + state
            carried = next_memory


def test_a_resume_keeps_the_memory_and_the_text_of_open_rows():
    def policy(state, memory):
        return 0, {"next_memory": memory + state, "remark": [f"at {seen}" for seen in state.tolist()]}

    loader, resumed = (data_loader(VectorStepper(tangle, policy, n=14, memory=0.0, rollout_len=2)) for _ in "12")
    items = iter(loader)
    next(items)
    resumed.load_state_dict(loader.state_dict())
    rows = collect(resumed)
    assert_same_rows(rows, collect(items), ignore=["episode_id", "remark"])
    assert list(rows.remark) == [f"at {seen}" for seen in rows.state.tolist()]


def test_windows_follow_one_agent():
    rows = VectorStepper(tangle, still, n=7, rollout_len=2).nstep(2).firstlast(0.5)
    assert by_agent(rows) == {
        (0, 0): [(0, 44, 7, 0), (5, 64, 7, 0)],
        (0, 1): [(1001, 8, 1004, 0.5), (1002, 16, 1006, 0.5), (1004, 0, 1007, 0), (1006, 0, 1007, 0)],
        (0, 2): [(2003, 32, 2005, 0)],
    }


@pytest.mark.parametrize(("workers", "exact"), [(0, False), (0, True), (2, False)])
def test_rollouts_and_advantages(workers, exact):
    steps = VectorStepper(tangle, player, num_envs=2, seed=0)
    with contextlib.closing(data_loader(steps, workers)) as loader:
        rollouts = list(loader.rollouts(11, count=3, exact=exact).gae(lambda state: state / 8, 0.5, 0.5))
    assert all(len(rows) == 11 if exact else 11 <= len(rows) < 11 + 8 for rows in rollouts)
    if not exact:
        assert_plain(collect(rollouts), tangle, 2)
    for rows in rollouts:
        for steps in by_agent(rows, "state", "reward", "next_state", "discount", "advantage").values():
            expected = 0
            for state, reward, next_state, discount, advantage in reversed(steps):
                expected = reward + 0.5 * discount * (next_state / 8 + 0.5 * expected) - state / 8
                assert advantage == pytest.approx(expected)


@pytest.mark.parametrize("rollout_len", [1, 32])
def test_evaluate_counts_each_agents_life(rollout_len):
    twice = functools.partial(Turns, [("a", {}, ""), ("a", {}, ""), ("b", {"a": -2, "b": 2}, "")], "ab")
    lives = evaluate([twice, a_wins], still, 8, rollout_len=rollout_len)
    assert sorted(zip(lives["return"], lives.length)) == sorted([(-2, 2), (2, 1), (1, 2), (-1, 1)] * 2)


def test_an_agent_with_new_extras_cannot_take_over_open_rows():
    steps = VectorStepper(tangle, n=2, seed=0)
    list(steps)
    steps.agent = player
    with pytest.raises(ValueError, match=r"agent was replaced.*'choice'"):
        list(steps)
    rows = collect(steps)
    assert rows.choice.equal(rows.action) and (rows.state % 1000 >= 100).all()


class Blind(Turns):
    def observe(self, agent):
        return None if self.terminations[agent] or self.truncations[agent] else super().observe(agent)


def test_a_last_observation_may_be_missing_only_where_no_target_needs_it():
    def last_rows(truncates, **options):
        return table(VectorStepper(Blind(*a_wins.args, truncates), still, n=3, **options))[1:]

    assert last_rows(False) == [(2, 1, 2, 0), (1001, -1, 1001, 0)]
    assert last_rows(True, final_obs="repeat") == [(2, 1, 2, 1), (1001, -1, 1001, 1)]
    with pytest.raises(ValueError, match="final_obs"):
        last_rows(True)


class Lingers(Turns):
    def _was_dead_step(self, action):
        pass


class Vanishes(Turns):
    def _was_dead_step(self, action):
        self.agents = []


class NeverZeroes(Turns):
    def step(self, action):
        mover, before = self.agent_selection, self._cumulative_rewards[self.agent_selection]
        super().step(action)
        if action is not None:
            self._cumulative_rewards[mover] += before


class NeverAccumulates(Turns):
    def _accumulate_rewards(self):
        pass


class MasksLate(Turns):
    def select(self):
        super().select()
        self.infos = self.infos if self.move else {agent: {} for agent in self.agents}


@pytest.mark.parametrize(
    ("envs", "error", "message"),
    [
        ([Lingers(*a_wins.args)], ValueError, r"step\(None\) must remove"),
        ([Vanishes(*a_wins.args)], ValueError, "'b' has left"),
        ([NeverZeroes(*tangle.args)], ValueError, "_cumulative_rewards"),
        ([NeverAccumulates(*a_wins.args)], ValueError, "_accumulate_rewards"),
        ([MasksLate(*a_wins.args)], ValueError, "info_keys"),
        ([Turns([("z", {}, "")])], ValueError, "'z' has joined"),
        ([a_wins, Visits], TypeError, "both turn-based and parallel"),
        (lambda: BaseParallelWrapper(turn_based_aec_to_parallel(a_wins())), TypeError, "turn_based_aec_to_parallel"),
        (tictactoe, TypeError, "pass its env"),
    ],
)
def test_what_is_refused(envs, error, message):
    with pytest.raises(error, match=message):
        list(VectorStepper(envs, n=9))
