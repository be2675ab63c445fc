"""Two real ranks of `torch.distributed`. One pair of processes runs the functions of all these tests."""

import math
import os
import pickle
import sys
import traceback
from itertools import chain

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.distributed as dist
from processes import FORK, kill, start
from torch.utils.data import DataLoader
from toy_envs import assert_same_rows, by_env, collect, count, single_stepper
from toy_games import Visits

from fastrl_lite import (
    AgentBase,
    AgentHead,
    ArgMaxer,
    DatasetReader,
    EpochSampler,
    EpsilonSelector,
    Mixture,
    NormalExploration,
    Normalizer,
    ReplayBuffer,
    SampleReader,
    SequenceSampler,
    SimpleModelRunner,
    StepBatch,
    StepFieldSelector,
    VectorStepper,
    data_loader,
)
from fastrl_lite.datapipes.iter import IterableWrapper


def serve(rank, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    while True:
        function = pickle.loads(connection.recv_bytes())
        try:
            answer = None, function()
        except BaseException:
            answer = traceback.format_exc(), None
        connection.send_bytes(cloudpickle.dumps(answer))


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Runs a function on both ranks at once, and gives their results."""
    store, pipes = tmp_path_factory.mktemp("ranks") / "store", [FORK.Pipe() for _ in range(2)]
    ranks = [start(serve, rank, store, theirs) for rank, (_, theirs) in enumerate(pipes)]

    def run(function):
        for ours, _ in pipes:
            ours.send_bytes(cloudpickle.dumps(function))
        assert all(ours.poll(120) for ours, _ in pipes), "a rank hangs"
        errors, results = zip(*(pickle.loads(ours.recv_bytes()) for ours, _ in pipes))
        assert not any(errors), "\n".join(filter(None, errors))
        return list(results)

    yield run
    for rank in ranks:
        kill(rank)


def numbered(rows, length=5):
    """Row `i` has the state `i`, and episodes have so many rows."""
    state = torch.arange(rows)
    return StepBatch({"state": state, "episode_id": state // length, "step_n": state % length + 1})


def filled(rows, **options):
    buffer = ReplayBuffer(rows, **options)
    buffer.extend(numbered(rows))
    return buffer


def states(batches):
    return [batch.state.tolist() for batch in batches]


def assert_only_rank_0_is_as_alone(on_ranks, function):
    first, second = on_ranks(function)
    assert first == function() and first != second
    return second


def test_a_buffer_draws_other_rows_on_each_rank(on_ranks):
    second = assert_only_rank_0_is_as_alone(on_ranks, lambda: states([filled(100, seed=0).sample(20)]))
    assert on_ranks(lambda: states([filled(100, seed=0).sample(20)]))[1] == second


def test_ranks_that_load_one_snapshot_differ_and_each_goes_on_from_its_own(on_ranks):
    common = filled(100, seed=0).state_dict()

    def draw():
        buffer = ReplayBuffer.from_state_dict(common)
        first = buffer.sample(20)
        twin = ReplayBuffer.from_state_dict(buffer.state_dict())
        assert states([twin.sample(20)]) == states([buffer.sample(20)])
        return states([first])

    assert_only_rank_0_is_as_alone(on_ranks, draw)


def test_a_split_ignores_the_rank(on_ranks):
    def split():
        return [sorted(states(view.scan())[0]) for view in filled(100, seed=0).split(0.25, seed=1)]

    assert on_ranks(split) == [split()] * 2


@pytest.mark.parametrize("seed", [None, 3])
def test_minibatches_have_another_order_on_each_rank(on_ranks, seed):
    def shuffle():
        torch.manual_seed(0)
        return states(numbered(20).minibatches(8, seed=seed))

    second = assert_only_rank_0_is_as_alone(on_ranks, shuffle)
    assert sorted(chain(*second)) == list(range(20))


def test_ranks_with_different_runs_take_an_equal_count_of_minibatches(on_ranks):
    def cut():
        rollout = numbered(24, length=[12, 3][dist.get_rank()])
        with pytest.raises(ValueError, match="count="):
            rollout.minibatches(2, length=4)
        runs = list(rollout.minibatches(count=3, epochs=2, length=4))
        assert sorted(torch.cat([run.state[run.sample_mask] for run in runs[:3]]).tolist()) == list(range(24))
        return list(map(len, runs))

    assert on_ranks(cut) == [[2, 2, 2] * 2, [3, 3, 2] * 2]


def test_a_count_of_minibatches_is_exact_or_refused():
    assert list(map(len, numbered(10).minibatches(count=4))) == [3, 3, 2, 2]
    for rows, options in [(3, {}), (0, {}), (10, {"length": 5}), (10, {"size": 2})]:
        with pytest.raises(ValueError, match="count"):
            numbered(rows).minibatches(count=4, **options)
    with pytest.raises(TypeError, match="size"):
        numbered(10).minibatches()


def test_ranks_share_a_normalizers_statistics(on_ranks):
    rows = torch.randn(500, 2, dtype=torch.float64) * 3 + torch.arange(500)[:, None]

    def update():
        shared, own, part = Normalizer(2), Normalizer(2, sync=False), rows.split(400)[dist.get_rank()]
        for norm in (shared, own):
            norm.update(part)
        shared.update(rows[:0])
        with pytest.raises(ValueError, match="NaN"):  # on both, or one would wait for ever
            shared.update(part / dist.get_rank())
        torch.testing.assert_close((shared.mean, shared.variance), (rows.mean(0), rows.var(0, correction=0)))
        torch.testing.assert_close(own.mean, part.mean(0))
        return shared.mean.tolist(), shared.variance.tolist()

    first, second = on_ranks(update)
    assert first == second


# Steppers and loaders


def cartpoles(kind):
    """32 rows of 4 envs."""
    if kind == "single":
        return single_stepper(["CartPole-v1"] * 4, 8, seed=0)
    return VectorStepper(["CartPole-v1"] * 4, seed=0, n=32, rollout_len=2)


def by_env_of(items):
    return by_env(collect(items), "state", "action")


@pytest.mark.parametrize("kind", ["single", "vector"])
def test_each_rank_steps_all_envs_with_its_own_seeds_bare_or_in_any_loader(on_ranks, kind):
    def step():
        bare = by_env_of(cartpoles(kind))
        assert [len(rows) for rows in bare.values()] == [8] * 4
        for workers in (0, 2):
            assert by_env_of(data_loader(cartpoles(kind), workers)) == bare
            assert by_env_of(DataLoader(cartpoles(kind), None, num_workers=workers, collate_fn=unchanged)) == bare
        return bare

    first, second = on_ranks(step)
    assert first == by_env_of(cartpoles(kind))
    assert not {tuple(rows[0][0]) for rows in first.values()} & {tuple(rows[0][0]) for rows in second.values()}


def unchanged(item):
    return item


def test_a_spawned_worker_has_its_parents_rank(on_ranks):
    def step():
        if dist.get_rank():
            spawned = data_loader(cartpoles("vector"), 1, multiprocessing_context="spawn")
            assert by_env_of(spawned) == by_env_of(cartpoles("vector"))
            spawned.close()

    on_ranks(step)


def test_what_only_one_rank_runs_is_whole(on_ranks):
    def validate():
        if dist.get_rank() == 0:
            return sorted(chain(*states(data_loader(SampleReader(filled(10, sampler=EpochSampler()), 4)))))

    assert on_ranks(validate) == [list(range(10)), None]


def test_a_sharding_filter_and_a_dataset_give_each_rank_all_rows(on_ranks, tmp_path):
    np.savez(
        tmp_path / "a.npz",
        observations=np.arange(9.0),
        **dict.fromkeys(["actions", "rewards"], np.zeros(9)),
        terminals=np.arange(9) % 3 == 2,
    )

    def read():
        for workers in (0, 2):
            items = DataLoader(IterableWrapper(range(7)).sharding_filter(), None, num_workers=workers)
            assert sorted(items) == list(range(7))
        return sorted(chain(*states(data_loader(DatasetReader(tmp_path / "a.npz", 2, time_limit=math.inf)))))

    assert on_ranks(read) == [list(range(9))] * 2


@pytest.mark.parametrize("own_seed", [None, 5])
@pytest.mark.parametrize("kind", ["epsilon", "noise"])
def test_exploration_takes_in_the_rank(on_ranks, kind, own_seed):
    def explore():
        base = AgentBase(lambda state: torch.zeros(len(state), 1 if kind == "noise" else 1000))
        pipe = SimpleModelRunner(StepFieldSelector(base, "state"))
        if kind == "noise":
            envs, agent = ["Pendulum-v1"], AgentHead(NormalExploration(pipe, 0.5, seed=own_seed))
        else:
            envs, agent = [count(50)], AgentHead(ArgMaxer(EpsilonSelector(pipe, 1, 1, seed=own_seed)))
        return collect(VectorStepper(envs, agent, seed=0, n=8)).action.tolist()

    assert_only_rank_0_is_as_alone(on_ranks, explore)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", ["stepper", "samples", "divided"])
def test_each_rank_resumes_its_own_checkpoint_and_refuses_anothers(on_ranks, source, workers):
    def build():
        if source == "stepper":
            return data_loader(cartpoles("vector"), workers)
        buffer = filled(23, sampler=EpochSampler(), seed=0)
        return data_loader(SampleReader(buffer, 2, across_ranks=source == "divided"), workers)

    def resume():
        loader, twin, saved = build(), build(), [None, None]
        torch.manual_seed(0)  # from which workers take their seeds
        list(loader)
        next(iter(loader))
        dist.all_gather_object(saved, loader.state_dict())
        with pytest.raises(ValueError, match="rank="):
            twin.load_state_dict(saved[1 - dist.get_rank()])
        twin.load_state_dict(saved[dist.get_rank()])
        loader.load_state_dict(saved[dist.get_rank()])
        unbroken = build()
        torch.manual_seed(0)
        list(unbroken)
        _, *rest = states(unbroken)
        expected = [rest, states(unbroken)]
        assert [states(twin), states(twin)] == expected == [states(loader), states(loader)]
        return expected

    first, second = on_ranks(resume)
    assert first != second


# SampleReader(across_ranks=True)


def divided(rows, size, count=None, **options):
    return SampleReader(filled(rows, sampler=EpochSampler(), **options), size, count, across_ranks=True)


def test_ranks_divide_each_epoch_in_equal_numbers_of_batches(on_ranks):
    shapes = [(rows, size) for rows in range(1, 14) for size in (1, 2, 5)]

    def read():
        readers = [divided(*shape) for shape in shapes]
        return [(len(reader), states(reader), states(reader)) for reader in readers]

    for (rows, size), *by_rank in zip(shapes, *on_ranks(read)):
        batches = math.ceil(rows / (2 * size))
        lengths, *epochs = zip(*by_rank)
        assert lengths == (batches, batches)
        for first, second in epochs:
            given = list(chain(*first, *second))
            assert len(first) == len(second) == batches and all(0 < len(batch) <= size for batch in first + second)
            assert set(given) == set(range(rows)) and len(given) == max(rows, 2 * batches)
        assert epochs[0] != epochs[1] or rows < 8


def test_the_order_ignores_the_rank_the_workers_and_other_draws(on_ranks):
    def read():
        reader = divided(22, 2, seed=1)
        reader.buffer.sample(1 + 30 * dist.get_rank())
        epochs = states(reader) + states(reader)
        loader = data_loader(divided(22, 2, seed=1), 2)
        assert states(loader) + states(loader) == epochs == states(data_loader(divided(22, 2, 12, seed=1), 2))
        plain = DataLoader(divided(22, 2), None, num_workers=2, collate_fn=unchanged)
        return [list(chain(*batches)) for batches in (epochs[:6], states(plain), states(plain))]

    epochs = [list(chain(*zip(*halves))) for halves in zip(*on_ranks(read))]
    assert epochs[0] == list(chain(*states(divided(22, 2, seed=1)))) != list(chain(*states(divided(22, 2, seed=2))))
    assert sorted(epochs[1]) == sorted(epochs[2]) == list(range(22)) and epochs[1] != epochs[2]


def test_ranks_divide_the_sequences_of_a_stored_view(on_ranks, tmp_path):
    with ReplayBuffer(20, tmp_path / "rows") as stored:
        stored.extend(numbered(20))

    def read():
        view = ReplayBuffer.open(tmp_path / "rows").view([1, 3], sampler=SequenceSampler(3, base=EpochSampler()))
        batches = list(SampleReader(view, 2, fields="state", across_ranks=True))
        assert "step_n" not in batches[0]
        return list(chain(*states(batches)))

    assert sorted(chain(*on_ranks(read))) == [list(range(start, start + 3)) for start in (5, 6, 7, 15, 16, 17)]


def test_across_ranks_refuses_what_it_cannot_divide():
    for buffer in (filled(5), Mixture([filled(5, sampler=EpochSampler())], [1])):
        with pytest.raises(ValueError, match="across_ranks"):
            SampleReader(buffer, 2, across_ranks=True)
    loader, longer = data_loader(reader := divided(10, 2)), data_loader(divided(11, 2))
    next(iter(loader))
    longer.load_state_dict(loader.state_dict())
    reader.buffer.extend(numbered(10))
    for broken in (loader, longer):
        with pytest.raises(ValueError, match="across_ranks"):
            list(broken)


# Rollouts(exact=True)


def vector_env(num_envs):
    return gym.vector.SyncVectorEnv([count([3, 2])] * num_envs)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [2, 7, 100])
def test_exact_rollouts_step_a_list_no_further_than_needed(size, workers):
    loader = data_loader(VectorStepper([count(1000)] * 3), workers)
    rollouts = list(loader.rollouts(size, 4, exact=True))
    assert list(map(len, rollouts)) == [size] * 4
    for rows in by_env(rollouts, "step_n").values():
        assert rows == [(step,) for step in range(1, len(rows) + 1)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("envs", [vector_env, Visits])
def test_exact_rollouts_leave_out_the_surplus_of_the_last_call(envs, workers):
    def build():
        return data_loader(VectorStepper(envs, num_envs=4, seed=0), workers)

    passed = []
    exact = list(build().map(lambda rows: passed.append(rows) or rows).rollouts(9, 5, exact=True))
    whole = list(build().rollouts(9, 5))
    assert list(map(len, exact)) == [9] * 5 and len(collect(passed)) == len(collect(whole)) > 45
    for got, expected in zip(exact, whole):
        assert_same_rows(got, expected[:9], ignore=("proc_id", "episode_id"))


def test_rollouts_are_exact_by_default_only_with_several_ranks(on_ranks):
    def sizes(**options):
        return list(map(len, VectorStepper([count(5)] * 4).rollouts(10, 2, **options)))

    assert on_ranks(lambda: (sizes(), sizes(exact=False))) == [([10, 10], [12, 12])] * 2
    assert sizes() == [12, 12]
