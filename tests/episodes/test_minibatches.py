"""`minibatches`, `select` and `drop`, and the `Normalizer`."""

import collections
import copy

import numpy as np
import pytest
import torch
from stepping import nested
from toy_envs import collect, count, table, vector_stepper
from toy_games import Visits

from fastrl_lite import Normalizer, StepBatch, SyncedPolicy, VectorStepper, data_loader

FORMS = {
    "packed": lambda rows: rows,
    "partly read": lambda rows: rows.replace(reward=rows.reward),
    "tensors": lambda rows: StepBatch(dict(rows)),
}


@pytest.fixture(params=FORMS)
def rows(request):
    """23 rows of three envs, each with its `serial`. The last env's episode has a gap."""
    rows = collect(vector_stepper([nested(count(length)) for length in (3, 5, 9)], 8))
    rows = rows[np.flatnonzero(np.arange(24) != 8)].replace(serial=np.arange(1, 24))
    return FORMS[request.param](StepBatch.from_rows(rows.to_rows()))


def serials(batches):
    return [batch.serial.tolist() for batch in batches]


@pytest.mark.parametrize(("size", "sizes"), [(5, [5, 5, 5, 4, 4]), (22, [12, 11]), (23, [23]), (99, [23])])
def test_each_epoch_gives_each_row_once_in_even_batches(rows, size, sizes):
    batches = list(rows.minibatches(size, epochs=2))
    assert list(map(len, batches)) == sizes * 2
    first, second = (collect(epoch) for epoch in (batches[: len(sizes)], batches[len(sizes) :]))
    assert first.serial.tolist() != second.serial.tolist()
    for epoch in (first, second):
        assert list(epoch[epoch.serial.argsort()]) == list(rows)


def test_a_seed_or_torchs_own_repeats_the_order(rows):
    assert serials(rows.minibatches(5, seed=1)) == serials(rows.minibatches(5, seed=1))
    assert serials(rows.minibatches(5, seed=1)) != serials(rows.minibatches(5, seed=2))
    orders = [serials(torch.manual_seed(0) and rows.minibatches(5)) for _ in range(2)]
    assert orders[0] == orders[1]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_runs_stay_within_an_episode_and_stop_at_a_gap(rows, is_shuffled):
    source = rows[np.random.default_rng(0).permutation(23)] if is_shuffled else rows
    batches = list(source.minibatches(3, length=4))
    assert list(map(len, batches)) == [3, 3, 3]
    runs = collect(batches)
    mask = runs.sample_mask
    assert (mask.shape, mask.dtype, runs.state["rest"][0].shape) == ((9, 4), torch.bool, (9, 4))
    assert sorted((env[0], steps) for env, steps in table(runs, "env_id", "step_n")) == [
        (0, [1, 2, 0, 0]),
        (0, [1, 2, 3, 0]),
        (0, [1, 2, 3, 0]),
        (1, [1, 2, 3, 0]),
        (1, [1, 2, 3, 4]),
        (1, [5, 0, 0, 0]),
        (2, [1, 2, 0, 0]),
        (2, [4, 5, 6, 7]),
        (2, [8, 0, 0, 0]),
    ]
    assert sorted(runs.serial[mask].tolist()) == list(range(1, 24))
    assert runs.reward[mask].tolist() == rows.reward[runs.serial[mask] - 1].tolist()
    assert not (runs.reward[~mask].any() or runs.state["at"][~mask].any() or runs.terminated[~mask].any())


def test_runs_go_along_merged_rows_by_their_step_numbers():
    def steps(rows):
        return sorted(collect(rows.minibatches(9, length=4)).step_n.tolist())

    skipped = collect(vector_stepper([count(9)], 9).nskip(4, accumulate=True))
    assert steps(skipped) == [[1, 2, 5, 9]]
    assert steps(skipped.drop("next_step_n")) == [[1, 2, 0, 0], [5, 0, 0, 0], [9, 0, 0, 0]]
    assert steps(collect(vector_stepper([count(4)], 4).nstep(3).firstlast())) == [[1, 2, 3, 4]]


def test_a_run_crosses_into_the_next_episode():
    (runs,) = collect(vector_stepper([count(3)], 4)).minibatches(1, length=4, cross_episodes=True)
    assert runs.state.tolist() == [[0, 1, 2, 100]] and runs.sample_first.tolist() == [[True, False, False, True]]
    assert runs.sample_mask.all()


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_runs_across_episodes_stop_at_each_missing_step(rows, is_shuffled):
    rows = rows[~((rows.env_id == 0) & (rows.episode_n == 3) & (rows.step_n == 1))]  # an episode's first step
    rows = rows[~((rows.env_id == 1) & (rows.step_n == 5))]  # and an episode's last
    source = rows[np.random.default_rng(0).permutation(len(rows))] if is_shuffled else rows
    runs = collect(source.minibatches(count=2, length=4, cross_episodes=True))
    assert sorted((env[0], steps, first) for env, steps, first in table(runs, "env_id", "step_n", "sample_first")) == [
        (0, [1, 2, 3, 1], [1, 0, 0, 1]),
        (0, [2, 0, 0, 0], [1, 0, 0, 0]),
        (0, [2, 3, 0, 0], [1, 0, 0, 0]),
        (1, [1, 2, 3, 0], [1, 0, 0, 0]),
        (1, [1, 2, 3, 4], [1, 0, 0, 0]),
        (2, [1, 2, 0, 0], [1, 0, 0, 0]),
        (2, [4, 5, 6, 7], [1, 0, 0, 0]),
        (2, [8, 0, 0, 0], [1, 0, 0, 0]),
    ]
    assert sorted(runs.serial[runs.sample_mask].tolist()) == rows.serial.tolist()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("envs", "size"), [([count([1, 3, 2]), count(5), count(1, "terminated")] * 2, 48), ([Visits, Visits], 44)]
)
def test_runs_across_episodes_are_each_agents_rows_in_turn(envs, size, workers):
    loader = data_loader(VectorStepper(envs), workers)
    for rollout in loader.rollouts(size, count=2):  # the second starts in mid-episode
        rollout = rollout.replace(serial=np.arange(len(rollout)))
        streams = collections.defaultdict(list)
        for row in rollout:
            streams[row.env_id.item(), int(row.get("agent_id", 0))].append(row.serial.item())
        expected = [serials[start : start + 4] for serials in streams.values() for start in range(0, len(serials), 4)]
        runs = collect(rollout.minibatches(5, length=4, cross_episodes=True))
        assert sorted(serials[mask].tolist() for serials, mask in zip(runs.serial, runs.sample_mask)) == sorted(
            expected
        )
        assert runs.sample_mask.all() or "agent_id" in runs
        assert runs.sample_first[:, 0].all() and torch.equal(runs.sample_first[:, 1:], runs.step_n[:, 1:] == 1)
    loader.close()


def test_bad_arguments_fail_at_the_call(rows):
    for options in ({"size": 0}, {"epochs": 0}, {"length": 0}, {"seed": -1}, {"cross_episodes": True}):
        with pytest.raises(ValueError, match=next(iter(options))):
            rows.minibatches(**{"size": 2} | options)
    with pytest.raises(ValueError, match="needs 'episode_id'"):
        rows.drop("episode_id").minibatches(2, length=2)
    assert list(rows[:0].minibatches(2)) == list(rows[:0].minibatches(2, length=2)) == []


def test_select_and_drop_give_copies(rows):
    chosen, rest = rows.select("serial", "state", "reward"), rows.drop("state", "serial")
    assert chosen.fields == ("serial", "state", "reward") and len(chosen) == len(rest) == 23
    assert rest.fields == tuple(name for name in rows.fields if name not in ("state", "serial"))
    assert chosen.state["at"].tolist() == rows.state["at"].tolist()
    chosen.reward.zero_()
    assert rows.reward.all() and rest.reward.all()
    for method in (rows.select, rows.drop):
        with pytest.raises(KeyError, match="no field 'rewards'; it has state"):
            method("rewards")
        with pytest.raises(TypeError, match="an argument of its own"):
            method(["reward"])
    runs = next(rows.minibatches(9, length=2))
    assert runs.select("step_n").step_n.tolist() == runs.step_n.tolist()


def test_a_normalizer_has_the_moments_of_all_that_it_took_in():
    data = np.random.default_rng(0).normal(1e6, [0.01, 3], (60, 2))
    norm = Normalizer(2, clip=1.5)
    assert norm(np.array([1, 7], np.uint8)).tolist() == [1, 1.5]
    for part in (data[0], data[1:1], torch.tensor(data[1:20], requires_grad=True), data[20:].reshape(4, 10, 2)):
        norm.update(part)
    expected = ((data - data.mean(0)) / data.std(0)).clip(-1.5, 1.5)
    torch.testing.assert_close(norm(torch.tensor(data)), torch.tensor(expected).float(), atol=1e-3, rtol=0)


def test_bad_input_leaves_a_normalizer_alone():
    norm = Normalizer((2,))
    before = copy.deepcopy(norm.state_dict())
    for bad, message in [(torch.ones(4, 1), r"end in \(2,\)"), ([[1, np.inf]], "infinity"), ({"x": 1}, "not a dict")]:
        with pytest.raises((TypeError, ValueError), match=message):
            norm.update(bad)
    torch.testing.assert_close(norm.state_dict(), before)
    with pytest.raises(TypeError, match="each part of a Dict"):
        Normalizer(None)


def test_a_normalizer_is_published_with_its_policy_and_rows_stay_raw():
    class Policy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = Normalizer(())

        def forward(self, state):
            return 0, {"seen": self.norm(state)}

    module = Policy()
    policy = SyncedPolicy(module)
    rollouts = data_loader(vector_stepper([count(9)] * 2, None, policy), 2).rollouts(2, count=1)
    module.norm.update([3, 7])
    assert table(rollouts, "state", "seen") == [(0, 0)] * 2
    policy.publish()
    assert table(rollouts, "state", "seen") == [(1, -2)] * 2
