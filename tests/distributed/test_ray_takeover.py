"""What a replacement actor owes, wherever the last one died. An actor is a plain object, so this needs no Ray."""

import pickle
import random

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from toy_envs import Count, collect, count, single_stepper, table, vector_stepper
from toy_games import Visits
from user_pipes import Delay, Passing

import fastrl_lite.datapipes as dp
from fastrl_lite import FileStorage, GymTransformBlock, StepBatch, StoreReader, VectorStepper
from fastrl_lite.distributed import actor
from fastrl_lite.distributed.actor import Actor, Handover, Job, Request
from fastrl_lite.runtime.sharding import Shard

ENVS = ["CartPole-v1"] * 3  # of which the actor under test has two
PIPELINES = {
    "batches": lambda: vector_stepper(ENVS, 15, seed=0),
    "native": lambda: VectorStepper("CartPole-v1", num_envs=3, seed=0, n=45, rollout_len=4).nstep(3).firstlast(),
    "windows": lambda: vector_stepper(ENVS, 15, seed=0).nstep(4).firstlast().batch_steps(7),
    "small batches": lambda: vector_stepper(ENVS, 15, seed=0).batch_steps(1),
    "steps": lambda: single_stepper(ENVS, 15, seed=0),
    "step windows": lambda: single_stepper(ENVS, 15, seed=0).nstep(4).firstlast().batch_steps(4),
    "header": lambda: single_stepper(ENVS, seed=0).header(30).nstep(3).firstlast(),
    "a user's stage": lambda: Delay(Delay(vector_stepper(ENVS, 15, seed=0))),
    "torch's pipes": lambda: Passing(single_stepper(ENVS, 15, seed=0).batch(4).unbatch().shuffle(buffer_size=3)),
    "block": lambda: GymTransformBlock(None, seed=0, nsteps=3, firstlast=True, bs=4, n=45)(ENVS),
}


@pytest.fixture(autouse=True)
def one_item_a_chunk(monkeypatch):
    monkeypatch.setattr(actor, "_CHUNK_ROWS", 1)
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([]):  # an actor seeds its process
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])


def lives(pipe, deaths, break_at=None):
    """The items of a pass, with a death after each of `deaths` items. With `break_at`, those of the next pass."""
    job, handover, life, items, start = Job(cloudpickle.dumps(pipe), 0, None, ""), Handover(), 0, [], 0
    living = Actor(job, Shard(2, 0), life, handover)
    while True:
        if len(items) in deaths[life:]:
            life += 1
            living = Actor(job, Shard(2, 0), life, handover)
        broken = break_at is not None and len(items) >= break_at + 2  # two items had been made ahead
        start = break_at if broken else 0
        chunk = pickle.loads(living.pull(Request(1 + broken, not broken, start, max(0, len(items) - 2)), {}))
        if chunk.error:
            chunk.error.reraise()
        items, handover = [*items, *chunk.items], chunk.handover
        if chunk.has_ended:
            return items[start:]


@pytest.mark.parametrize("name", PIPELINES)
def test_the_share_is_exact_and_no_row_repeats_wherever_an_actor_dies(name):
    pipe = PIPELINES[name]()
    length = len(lives(pipe, []))
    for deaths in [*([at] for at in range(length + 1)), [2, 3, 4]]:
        rows = collect(lives(pipe, deaths))
        assert len(rows) == len(rows.state.unique(dim=0)) == 30, deaths
        assert set(rows.env_id.tolist()) == {0, 2}


@pytest.mark.parametrize("deaths", [[], [4], [5], [6], [7]])
def test_a_pass_after_a_break_has_a_fresh_limit_whenever_an_actor_dies(deaths):
    assert len(collect(lives(PIPELINES["batches"](), deaths, break_at=3))) == 30


def test_steps_held_from_before_the_pipeline_was_wrapped_are_given_once():
    pipe = vector_stepper(ENVS, 15, seed=0).nstep(3).firstlast()
    next(iter(pipe))
    rows = collect(lives(pipe, [3]))
    assert len(rows) == len(rows.state.unique(dim=0))


def test_no_window_joins_two_lives():
    items = lives(vector_stepper([count(1000)], 20), [3])
    rows = collect(dp.iter.IterableWrapper(items).nstep(3).firstlast())
    assert len(rows) == 20 and len(rows.episode_id.unique()) == 2
    assert all(1 <= after - before <= 3 for before, after in table(rows, "state", "next_state"))


@pytest.mark.parametrize("consume", [True, False])
def test_a_reader_goes_on_where_it_was(tmp_path, consume):
    store = FileStorage(tmp_path / "rows.jsonl")
    store.write(StepBatch({"x": torch.arange(20)}))
    assert collect(lives(StoreReader(store, 4, consume), [2])).x.tolist() == list(range(0, 20, 2))


def test_a_plain_source_goes_on_where_it_was():
    assert lives(dp.iter.IterableWrapper(range(10)).sharding_filter(), [2]) == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    ("build", "holder"),
    [
        (lambda: dp.iter.IterableWrapper(range(9)).map(abs).batch(2), None),
        (lambda: dp.iter.IterableWrapper(range(9)).shuffle(buffer_size=3), "Shuffler"),
        (lambda: dp.iter.IterableWrapper(range(9)).batch(3).unbatch(), "UnBatcher"),
        (lambda: Delay(range(9)), "Delay"),
        (lambda: dp.iter.IterableWrapper(list(single_stepper([count(9)], 6))).nstep(3).firstlast(), "NStepper"),
        (PIPELINES["windows"], None),
        (PIPELINES["torch's pipes"], None),
    ],
)
def test_an_actor_says_which_pipe_holds_rows_that_its_replacement_could_not_give(build, holder):
    living = Actor(Job(cloudpickle.dumps(build()), 0, None, ""), Shard(), 0, Handover())
    assert pickle.loads(living.pull(Request(1, True, 0, 0), {})).handover.holder == holder


@pytest.mark.parametrize("kind", ["single", "list", "games"])
def test_random_steps_are_taken_once_wherever_an_actor_dies(kind):
    class Echo(Count):
        action_space = gym.spaces.Discrete(9, start=1)

    class EchoGame(Visits):
        def action_space(self, agent):
            return Echo.action_space

    stepper = single_stepper if kind == "single" else vector_stepper
    envs = [EchoGame if kind == "games" else lambda: Echo(4)] * 3
    pipe = stepper(envs, 6, lambda state: 0, seed=0, random_steps=11)
    for death in range(4):
        assert (collect(lives(pipe, [death])).action != 0).tolist() == [True] * 7 + [False] * 5
