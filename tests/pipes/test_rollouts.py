import itertools
import os
import signal
import time
import warnings

import pytest
import torch
from stepping import KINDS, make_stepper
from toy_envs import Count, assert_same_rows, by_env, collect, count, vector_stepper
from user_pipes import CarefulDelay, Passing

import fastrl_lite.datapipes as dp
from fastrl_lite import (
    GymTransformBlock,
    Rollouts,
    StepBatch,
    StoreReader,
    SyncedPolicy,
    VectorStepper,
    data_loader,
)

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:fastrl_lite", "ignore:This DataLoader will create", "ignore:one worker steps all"
)

ENVS = [count(2), count(3, "terminated"), count(7)]


class Left(torch.nn.Module):
    def forward(self, state):
        return 0


def publishing(rollouts, policy):
    """The rollouts of a pass, each of which must hold only the weights that were published before it."""
    found = []
    for rollout in rollouts:
        assert rollout.model_version.unique().tolist() == [policy.model_version]
        found.append(rollout)
        policy.publish()
    return found


def assert_no_step_is_missing(rollouts, envs):
    rows = by_env(rollouts, "episode_n", "step_n", "terminated", "truncated")
    assert list(rows) == list(range(envs))
    for own in rows.values():
        assert own[0][:2] == (1, 1)
        for (episode, step, *ends), later in itertools.pairwise(own):
            assert later[:2] == ((episode + 1, 1) if any(ends) else (episode, step + 1))


@pytest.mark.parametrize("workers", [0, 2])
def test_native_cartpole_is_fresh_and_whole(workers):
    policy = SyncedPolicy(Left())
    steps = data_loader(VectorStepper("CartPole-v1", policy, num_envs=8, seed=0), workers)
    rollouts = Rollouts(steps, 600, count=3)
    found = publishing(rollouts, policy) + publishing(rollouts, policy)
    assert len(found) == 6 and all(600 <= len(rollout) < 608 for rollout in found)
    assert_no_step_is_missing(found, 8)


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_sizes(kind, workers):
    policy = SyncedPolicy(Left())
    steps = make_stepper(kind, ENVS, policy)
    steps = data_loader(steps, workers) if workers else steps
    found = []
    for size in (1, 3, 7, 99, 200):
        found += publishing(steps.rollouts(size, count=2), policy)
        is_exact = kind == "single" or (kind != "next step" and size % 3 == 0)
        assert all(len(rows) == size if is_exact else size <= len(rows) < size + 3 for rows in found[-2:])
    assert_no_step_is_missing(found, 3)


@pytest.mark.parametrize("kind", ["single", "list"])
def test_more_workers_than_envs(kind):
    policy = SyncedPolicy(Left())
    found = publishing(data_loader(make_stepper(kind, ENVS[:1], policy), 2).rollouts(5, count=3), policy)
    assert list(map(len, found)) == [5, 5, 5]
    assert_no_step_is_missing(found, 1)


def is_odd(rows):
    return rows[rows.step_n % 2 == 1]


BETWEEN = {
    "ours": lambda pipe: pipe.on_episode(id, in_workers=True).scale_rewards().nstep(1).firstlast(),
    "a user's": Passing,
    "one that drops rows": lambda pipe: dp.iter.Mapper(pipe, is_odd),
    "one that splits batches": lambda pipe: pipe.batch_steps(1),
    "a loader": data_loader,
}


@pytest.mark.parametrize("place", ["alone", "in the workers", "after the workers"])
@pytest.mark.parametrize("between", BETWEEN)
def test_pipes_on_the_way(between, place):
    policy = SyncedPolicy(Left())
    steps = VectorStepper(ENVS, policy, rollout_len=2)
    steps = BETWEEN[between](data_loader(steps, 2) if place == "after the workers" else steps)
    found = publishing(Rollouts(data_loader(steps, 2) if place == "in the workers" else steps, 10, count=4), policy)
    assert len(found) == 4 and all(10 <= len(rollout) < 13 for rollout in found)


@pytest.mark.parametrize("place", ["alone", "in the workers", "after the workers"])
def test_the_first_pull_through_a_users_generator_steps_only_what_was_asked(place):
    steps = VectorStepper(ENVS)  # which would step 96 rows at a time
    steps = Passing(data_loader(steps, 2) if place == "after the workers" else steps)
    rollouts = Rollouts(data_loader(steps, 2) if place == "in the workers" else steps, 9, count=2, exact=True)
    found = [*rollouts, *rollouts]
    assert list(map(len, found)) == [9] * 4
    assert_no_step_is_missing(found, 3)


def of_the_first_env(rows):
    return rows[rows.env_id == 0]


def test_whatever_the_workers_make_of_their_rows():
    collated = data_loader(make_stepper("single", ENVS[:2]), 2, batch_size=4)
    dicts = dp.iter.Mapper(data_loader(VectorStepper(ENVS[:2]).map(dict), 2), StepBatch)
    one_sided = data_loader(VectorStepper(ENVS[:2]).map(of_the_first_env), 2)
    for source in (collated, dicts, one_sided):
        assert list(map(len, Rollouts(source, 24, count=2))) == [24, 24]


def test_the_block_is_fresh_if_its_batches_fit():
    policy = SyncedPolicy(Left())
    found = publishing(GymTransformBlock(policy, firstlast=True, bs=6)(ENVS).rollouts(12, count=3), policy)
    assert list(map(len, found)) == [12] * 3


@pytest.mark.parametrize("workers", [0, 2])
def test_a_source_that_ends_gives_a_short_last_one(workers):
    rollouts = data_loader(VectorStepper(ENVS, n=27), workers).rollouts(12)
    passes = list(rollouts), list(rollouts)
    assert [list(map(len, found)) for found in passes] == [[12, 12, 3]] * 2
    assert_no_step_is_missing(passes[0] + passes[1], 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_source_is_as_before_once_it_is_read_alone(workers):
    policy = SyncedPolicy(Left())
    loader = data_loader(VectorStepper(ENVS[:2], policy, rollout_len=8), workers)
    found = list(loader.rollouts(2, count=1))
    found += itertools.islice(loader, 2)
    assert len(found[-1]) == (8 if workers else 16)
    policy.publish()
    time.sleep(0.2 * workers)  # for them to step ahead, though the test holds either way
    with warnings.catch_warnings(record=True, action="always") as caught:
        found += loader.rollouts(100, count=1)
    has_warned = any("rows from before" in str(warning.message) for warning in caught)
    assert has_warned or found[-1].model_version.min() == 1
    assert_no_step_is_missing(found, 2)


def test_a_store_is_cut_exactly(make_buffer):
    buffer = make_buffer(30)
    vector_stepper(ENVS, 8).sink(buffer).run()
    rollouts = StoreReader(buffer, 17).rollouts(5, count=2)
    passes = [list(rollouts) for _ in range(3)]
    assert [list(map(len, found)) for found in passes] == [[5, 5], [5, 5], [4]]
    assert_same_rows(collect(itertools.chain(*passes)), buffer[:])


class Dying(Count):
    def step(self, action):
        if self.k == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


@pytest.mark.parametrize("moment", ["while it steps", "between rollouts"])
def test_a_worker_that_dies_is_an_error(moment):
    last = (lambda: Dying(9)) if moment == "while it steps" else count(9)
    loader = data_loader(VectorStepper([count(9), last]), 2)
    rollouts = iter(loader.rollouts(8))
    first = next(rollouts)
    with pytest.raises(RuntimeError, match="worker"):
        if moment == "between rollouts":
            os.kill(int(first.proc_id[-1]), signal.SIGKILL)
        next(rollouts)


class Pressing(Count):
    def step(self, action):
        if (self.episode, self.k) == (0, 2):
            os.kill(self.reward, signal.SIGINT)
        return super().step(action)


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_loses_no_row(workers):
    parent = os.getpid()
    envs = [count(9, delay=0.2), lambda: Pressing(9, reward=parent)]
    rollouts = data_loader(VectorStepper(envs, rollout_len=1), workers).rollouts(16, count=1)
    with pytest.raises(KeyboardInterrupt):
        list(rollouts)
    with pytest.warns(UserWarning, match="rows from before"):
        (rollout,) = rollouts
    assert 16 <= len(rollout) < 18
    assert_no_step_is_missing([rollout], 2)


def test_pipes_that_hold_rows_back_are_refused():
    with pytest.raises(ValueError, match="NStepper holds rows back"):
        data_loader(vector_stepper(ENVS).nstep(2).firstlast(), 2).rollouts(6)
    with pytest.raises(ValueError, match="ReturnsToGo holds rows back"):
        vector_stepper(ENVS).returns_to_go().rollouts(6)
    with pytest.raises(ValueError, match="RowGrouper holds rows back"):
        vector_stepper(ENVS).group_rows("env_id", 4).rollouts(6)
    with pytest.raises(ValueError, match="CarefulDelay holds rows as a rollout ends"):
        list(CarefulDelay(vector_stepper(ENVS)).rollouts(6, count=1))


def test_sources_that_cannot_be_fresh_are_refused():
    for source in (
        torch.utils.data.DataLoader(vector_stepper(ENVS, 4), None, num_workers=1),
        vector_stepper(ENVS).mux(vector_stepper(ENVS)),
    ):
        with pytest.raises(ValueError, match=r"data_loader\(.*\)\.rollouts\(size\)"):
            Rollouts(source, 5)
    assert list(map(len, Rollouts(torch.utils.data.DataLoader(vector_stepper(ENVS, 4), None), 6))) == [6, 6]


@pytest.mark.parametrize("arguments", [(0,), (2.5,), (4, -1)])
def test_wrong_numbers(arguments):
    with pytest.raises((TypeError, ValueError), match=r"size|count"):
        Rollouts([StepBatch({})], *arguments)
