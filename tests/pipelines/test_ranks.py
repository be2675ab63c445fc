"""Two real ranks of `torch.distributed`. One pair of processes runs the functions of all these tests."""

import os
import pickle
import sys
import traceback
from itertools import chain

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from processes import FORK, kill, start

from fastrl_lite import Normalizer, ReplayBuffer, StepBatch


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


def test_ranks_that_load_one_snapshot_differ_and_each_goes_on_from_its_own(on_ranks, tmp_path):
    filled(100, seed=0).save(tmp_path / "common")

    def draw():
        buffer, own = ReplayBuffer.open(tmp_path / "common"), tmp_path / str(os.getpid())
        first = buffer.sample(20)
        buffer.save(own)
        assert states([ReplayBuffer.open(own).sample(20)]) == states([buffer.sample(20)])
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
