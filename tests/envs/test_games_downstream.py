"""Several episodes of one env_id are open at once in a game. Nothing further on may mix them.

The oracle is the same work on each agent's rows alone.
"""

import functools

import pytest
import torch
from toy_envs import collect, table
from toy_games import Visits

from fastrl_lite import (
    NStepSampler,
    ReplayBuffer,
    SequenceSampler,
    StoreReader,
    VectorStepper,
    data_loader,
    open_store,
)
from fastrl_lite.datapipes.iter import IterableWrapper

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GAMES = [Visits, functools.partial(Visits, {"twice": [(1, 2), (4, 6)], "once": [(1, 5)], "late": [(6, 6)]})]
ROWS = 24 + 22  # twelve turns, which end a round of both games
KEY = ("env_id", "agent_id", "state")


def games(**options):
    return VectorStepper(GAMES, lambda state: 0, **{"n": ROWS, "rollout_len": 5} | options)


def each_alone(work):
    rows = collect(games())
    seats = set(table(rows, "env_id", "agent_id"))
    parts = [rows[(rows.env_id == env) & (rows.agent_id == agent)] for env, agent in seats]
    return [item for part in parts for item in work(IterableWrapper([part]))]


def sorted_table(rows, *fields):
    return sorted(table(rows, *KEY, *fields))


def test_no_window_joins_two_agents():
    rows = collect(VectorStepper(Visits, lambda state: 0, n=8).nstep(3).firstlast(0.5))
    assert sorted(table(rows)) == [
        (0, 2.75, 3, 0.25),
        (1, 4.5, 4, 0.25),
        (2, 5, 4, 0.5),
        (3, 4, 4, 1),
        (1000, 2, 1002, 0),
        (1001, 2, 1002, 0),
        (2002, 5, 2004, 0.5),
        (2003, 4, 2004, 1),
    ]


@pytest.mark.parametrize("as_steps", [False, True])
@pytest.mark.parametrize(
    ("work", "fields"),
    [
        (lambda pipe: pipe.nstep(3).firstlast(0.5), ("reward", "next_state", "discount")),
        (lambda pipe: pipe.nskip(2, accumulate=True).nstep(2).firstlast(), ("reward", "next_state", "discount")),
        (lambda pipe: pipe.returns_to_go(0.5), ("return_to_go",)),
        (lambda pipe: pipe.batch_steps(ROWS).gae(lambda state: state, 0.5, 0.5), ("advantage", "value_target")),
    ],
)
def test_pipes_treat_each_agent_as_when_alone(work, fields, as_steps):
    source = IterableWrapper(list(collect(games()))) if as_steps else games()
    assert sorted_table(work(source), *fields) == sorted_table(each_alone(work), *fields)


def test_rewards_are_scaled_as_if_each_agent_had_an_env():
    rows = collect(games())
    apart = rows.replace(env_id=3 * rows.env_id + rows.agent_id)
    assert table(games().scale_rewards(), "reward") == table(IterableWrapper([apart]).scale_rewards(), "reward")


def test_rollouts_from_workers_are_fresh_and_their_runs_are_of_one_agent():
    rollouts = list(data_loader(games(n=None), 2).rollouts(20, count=3))
    assert all(20 <= len(rollout) < 20 + 6 for rollout in rollouts)
    steps = sorted_table(rollouts)
    assert len(set(steps)) == len(steps) and set(sorted_table(games(n=30))) <= set(steps)
    (runs,) = rollouts[1].minibatches(99, length=3)
    assert ((runs.state == runs.state[:, :1] + torch.arange(3)) | ~runs.sample_mask).all()
    assert runs.sample_mask.sum() == len(rollouts[1])


LIVES = sorted([(0, 4, 10), (0, 2, 3), (0, 2, 7)] * 3 + [(1, 2, 3), (1, 3, 15), (1, 5, 15), (1, 1, 6)] * 2)


@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize("n", [1, 3])
def test_each_life_is_reported_once(n, size):
    episodes = []
    list(games().nstep(n).firstlast().batch_steps(size).on_episode(episodes.append))
    assert sorted((episode["env_id"], episode["length"], episode["return"]) for episode in episodes) == LIVES


def as_stacks(rows):
    """As a buffer with `frames=` needs them."""
    return rows.replace(state=rows.state[:, None], next_state=rows.next_state[:, None])


def test_statistics_and_samplers_on_each_back_end(holding):
    buffer = holding(as_stacks(collect(games())), NStepSampler(3, 0.5))
    assert sorted(buffer.episodes()[["env_id", "length", "return"]].itertuples(index=False, name=None)) == LIVES
    fields = "reward", "next_state", "discount"
    drawn = buffer.sample(1000)
    drawn = drawn.replace(state=drawn.state[:, 0], next_state=drawn.next_state[:, 0])
    assert sorted(set(sorted_table(drawn, *fields))) == sorted_table(games().nstep(3).firstlast(0.5), *fields)


@pytest.mark.parametrize("first_row", [0, 5])
def test_a_run_across_episodes_follows_its_agent(holding, first_row):
    rows = collect(games())[first_row:]
    runs = holding(as_stacks(rows), SequenceSampler(3, pad=True, cross_episodes=True)).sample(1000)
    got = {tuple(run[mask].tolist()) for run, mask in zip(runs.state[..., 0] + 10_000 * runs.env_id, runs.sample_mask)}
    expected = set()
    for env, agent in set(table(rows, "env_id", "agent_id")):
        states = (rows.state[(rows.env_id == env) & (rows.agent_id == agent)] + 10_000 * env).tolist()
        expected |= {tuple(states[start : start + 3]) for start in range(len(states))}
    assert got == expected


@pytest.mark.parametrize("name", ["rows.db", "rows.jsonl"])
def test_stored_games_are_read_back_by_workers(tmp_path, name):
    with open_store(tmp_path / name) as store:
        games().sink(store).run()
    with open_store(tmp_path / name) as store:
        got = data_loader(StoreReader(store, 4, consume=False).nstep(3).firstlast(), 2)
        assert sorted_table(got, "reward") == sorted_table(games().nstep(3).firstlast(), "reward")


def test_workers_fill_a_directory(tmp_path):
    buffer = ReplayBuffer(100, tmp_path / "buffer")
    list(data_loader(games(n=44).nstep(3).firstlast().sink(buffer), 2))
    rows = collect(buffer.scan())
    assert len(rows) == 44 and torch.equal(rows.next_state // 1000, rows.agent_id.float())
