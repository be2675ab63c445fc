"""`SequenceSampler`'s keyword arguments, and `NStepSampler`."""

import collections

import numpy as np
import pytest
import torch
from replay_parts import At, counted, mixed_rows, stacked, states
from toy_envs import assert_same_rows, collect, count, table, vector_stepper

from fastrl_lite import (
    EpochSampler,
    NothingToSample,
    NStepper,
    NStepSampler,
    PrioritizedSampler,
    ReplayBuffer,
    SequenceSampler,
    StepBatch,
    UniformSampler,
    VectorStepper,
    data_loader,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastrl_lite")


def test_burn_in(holding):
    runs = holding(counted([count(3)], 3), SequenceSampler(2, before=2, base=At(0, 1))).sample(2)
    assert runs.sample_mask.int().tolist() == [[0, 0, 1, 1], [0, 1, 1, 1]]
    assert runs.step_n.tolist() == [[0, 0, 1, 2], [0, 1, 2, 3]] and runs.sample_weight.tolist() == [0, 1]


def test_action_chunk(holding):
    runs = holding(counted([count(3)], 3), SequenceSampler(3, True, edge="repeat", base=At(1))).sample(1)
    assert (states(runs), runs.sample_mask.int().tolist()) == ([[1, 2, 2]], [[1, 1, 0]])
    assert runs.sample_key[0, -1] == -1


def test_stream(holding):
    runs = holding(counted([count(2)] * 2, 4), SequenceSampler(3, cross_episodes=True, base=At(2, 3))).sample(2)
    assert (states(runs), runs.env_id.tolist()) == ([[1, 100, 101]] * 2, [[0] * 3, [1] * 3])
    assert runs.sample_first.int().tolist() == [[1, 1, 0]] * 2


def test_a_stream_follows_its_env_whatever_the_ids_are():
    rows = counted([count(2)] * 2, 4)
    buffer = ReplayBuffer(8, sampler=SequenceSampler(4, cross_episodes=True), seed=0)
    buffer.extend(rows.replace(episode_id=2 * rows.episode_n + rows.env_id))
    assert set(map(tuple, buffer.sample(50).sample_key.tolist())) == {(0, 2, 4, 6), (1, 3, 5, 7)}


def test_n_step_at_the_draw(holding):
    rows = counted([count(3)], 3)
    buffer = holding(rows, NStepSampler(3, 0.5, base=At(0, 1, 2)))
    expected = [([0], 2.75, [3], 0.25), ([1], 3.5, [3], 0.5), ([2], 3, [3], 1)]
    assert table(buffer.sample(3)) == expected
    buffer.sampler.gamma = 1
    assert buffer.sample(3).reward.tolist() == [6, 5, 3]
    buffer.sampler.n = 1
    assert_same_rows(buffer.sample(3).drop("sample_key", "sample_weight"), rows)


def naive_run(rows, anchor, before, length, cross_episodes):
    """The positions of a run, with None for padding. Each env's states are in a range of their own."""
    own = np.flatnonzero(rows.state[:, 0] // 10_000 == rows.state[anchor, 0] // 10_000).tolist()
    steps, episodes = rows.step_n.tolist(), rows.episode_n.tolist()

    def are_linked(earlier, later):
        if episodes[earlier] == episodes[later]:
            return steps[later] == steps[earlier] + 1
        return cross_episodes

    def walk(direction, count):
        found, at = [], own.index(anchor)
        while (
            len(found) < count
            and 0 <= at + direction < len(own)
            and are_linked(*sorted([own[at], own[at + direction]]))
        ):
            at += direction
            found.append(own[at])
        return found + [None] * (count - len(found))

    return (*walk(-1, before)[::-1], anchor, *walk(1, length - 1))


@pytest.mark.parametrize("base", [UniformSampler, PrioritizedSampler, EpochSampler])
@pytest.mark.parametrize("seed", range(12))
def test_runs_are_those_that_a_naive_search_finds(seed, base):
    rng = np.random.default_rng(seed)
    before, length, pad, cross = int(rng.integers(3)), int(rng.integers(1, 5)), seed % 2 == 0, seed % 3 == 0
    sampler = SequenceSampler(length, pad, before=before, edge="repeat", cross_episodes=cross, base=base())
    buffer, rows = ReplayBuffer(int(rng.integers(20, 50)), sampler=sampler, seed=0), mixed_rows(rng)
    if cross:  # across a missing episode, a writer's env is known only by its process
        rows = rows.replace(proc_id=rows.state[:, 0] // 10_000)
        rows = rows[torch.isin(rows.episode_id, rows.episode_id[rows.terminated | rows.truncated])]
    for start in range(0, len(rows), 7):
        buffer.extend(rows[start : start + 7])
        held, first = buffer[:], buffer.total_added - len(buffer)
        expected = {naive_run(held, anchor, before, length, cross) for anchor in range(len(held))}
        expected = {run for run in expected if pad or run[-1] is not None}
        if not expected:
            with pytest.raises(NothingToSample):
                buffer.sample(1)
            continue
        runs = buffer.sample(800)
        assert {tuple(None if key < 0 else key - first for key in run) for run in runs.sample_key.tolist()} == expected
        for keys, found in zip(runs.sample_key[:9].tolist(), states(runs[:9])):
            real = [held.state[key - first].item() for key in keys if key >= 0]
            ahead = keys[:before].count(-1)
            assert found == [real[0]] * ahead + real + [real[-1]] * (len(keys) - ahead - len(real))
        if cross:
            follows = (runs.step_n.diff() == 1) & (runs.episode_id.diff() == 0)
            assert runs.sample_first[:, 1:].equal(~follows & runs.sample_mask[:, 1:])


@pytest.mark.parametrize("seed", range(4))
def test_n_step_rows_are_those_that_the_pipes_store(holding, seed):
    rng = np.random.default_rng(seed)
    rows, n = mixed_rows(rng), int(rng.integers(2, 6))
    rows = rows.replace(next_extra=rows.step_n, reward=rows.reward.double() if seed % 2 else rows.reward)
    rows = rows.drop("next_step_n") if seed < 2 else rows
    drawn = holding(rows, NStepSampler(n, 0.9, base=EpochSampler()), capacity=50).sample(50).drop("sample_key")
    stored = collect(NStepper([rows[-50:]], n).firstlast(0.9))
    assert_same_rows(*(found[found.state[:, 0].argsort()] for found in (drawn, stored)), ignore=())


def test_later_steps_lengthen_a_row_as_they_come():
    buffer, found = ReplayBuffer(9, sampler=NStepSampler(3, 0.5, base=At(0))), []
    for _ in VectorStepper([count(9)], n=4, rollout_len=1).sink(buffer):
        found += table(buffer.sample(1))
    assert found == [(0, 1, 1, 1), (0, 2, 2, 0.5), (0, 2.75, 3, 0.25), (0, 2.75, 3, 0.25)]


@pytest.mark.parametrize("make_buffer", ["memmap", "redis"], indirect=True)
def test_beside_workers_that_write(make_buffer):
    buffer = make_buffer(90, sampler=NStepSampler(3, 0.5), seed=0)
    for _ in data_loader(VectorStepper([count(6), count(9), count(7)], n=600, rollout_len=5).sink(buffer), 2):
        rows = buffer.sample(20)
        assert rows.discount.equal(0.5 ** (rows.next_state - rows.state - 1))


@pytest.mark.parametrize("env", [count(3, "terminated"), count(7)])
@pytest.mark.parametrize("gamma", [0.5, 1])
def test_overlapping_rows_are_refused(holding, env, gamma):
    base = EpochSampler()
    buffer = holding(
        stacked(collect(vector_stepper([env], 7).nstep(3).firstlast(gamma))), NStepSampler(3, gamma, base=base)
    )
    with pytest.raises(ValueError, match="next_step_n"):
        buffer.sample(1)
    assert not base.changed


def skipped(gamma):
    return stacked(collect(vector_stepper([count(9)], 9).nskip(3, accumulate=True, gamma=gamma)))


def test_rows_merged_with_the_same_gamma_merge_further_and_with_another_are_refused(holding):
    buffer = holding(skipped(0.5), NStepSampler(9, 0.5, base=At(0)))
    batch = buffer.sample(1)
    assert batch.reward.item() == sum(0.5**step * (step + 1) for step in range(9))
    assert (batch.discount.item(), batch.next_step_n.item(), batch.merged_gamma) == (0.5**8, 10, 0.5)
    buffer.sampler.gamma = 0.8
    with pytest.raises(ValueError, match="gamma"):
        buffer.sample(1)


def test_a_sample_carries_its_gamma(holding):
    buffer = holding(counted([count(3)], 3), NStepSampler(2, 0.5))
    assert buffer.sample(2).merged_gamma == 0.5 and buffer[:].merged_gamma is None
    buffer.sampler.n = 1
    assert buffer.sample(2).merged_gamma is None


def test_an_n_step_row_stops_at_a_gap(holding):
    rows = counted([count(9)], 4)
    assert table(holding(rows[[0, 1, 3]], NStepSampler(4, 1, base=At(0))).sample(1)) == [([0], 3, [2], 1)]


def test_rows_without_next_step_n_are_single_steps_unless_they_may_be_merged():
    rows = counted([count(9)], 3)
    discounted = rows.replace(discount=torch.tensor([1, 1, 0.5]))
    for given, reward in [
        (rows.drop("next_step_n"), 3),
        (discounted, 3),
        (discounted.drop("next_step_n"), None),
        (discounted.replace(discount=discounted.discount.bfloat16()).drop("next_step_n"), None),
        (skipped(1).drop("next_step_n"), None),
    ]:
        buffer = ReplayBuffer(9, sampler=NStepSampler(2, 1, base=At(0)))
        buffer.extend(given)
        if reward is None:
            with pytest.raises(ValueError, match="next_step_n"):
                buffer.sample(1)
        else:
            assert buffer.sample(1).reward.item() == reward


def test_an_update_of_next_step_n_and_an_eviction_are_seen():
    buffer, rows = ReplayBuffer(3, sampler=NStepSampler(3, 1, base=At(0))), counted([count(9)], 5)
    buffer.extend(rows[[0, 2, 3]])
    assert buffer.sample(1).reward.item() == 1
    buffer.update([0], next_step_n=[3])
    assert buffer.sample(1).reward.item() == 1 + 3 + 4
    buffer.update([0], next_step_n=[4])
    with pytest.raises(ValueError, match="next_step_n"):
        buffer.sample(1)
    buffer.add(rows[4])
    assert buffer.sample(1).reward.item() == 3 + 4 + 5


def test_missing_fields_and_wrong_arguments():
    for field in ("episode_id", "discount"):
        buffer = ReplayBuffer(3, sampler=NStepSampler(2))
        buffer.extend(counted([count(3)], 3).drop(field))
        with pytest.raises(ValueError, match=field):
            buffer.sample(1)
    for name, value in [("n", 0), ("gamma", 2)]:
        with pytest.raises(ValueError, match=name):
            setattr(buffer.sampler, name, value)
    for options in ({"before": -1}, {"edge": "wrap"}, {"base": NStepSampler(2)}, {"base": PrioritizedSampler}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            SequenceSampler(2, **options)


# Bases


def anchor_shares(buffer, draws=20_000):
    keys = buffer.sample(draws).step_n
    counts = collections.Counter((keys[:, buffer.sampler.before] if keys.ndim == 2 else keys).tolist())
    return [counts[step] / draws for step in range(1, 5)]


def test_priorities_of_runs(holding):
    sampler = SequenceSampler(2, before=1, base=PrioritizedSampler(alpha=1, beta=1))
    buffer = holding(counted([count(4)], 4), sampler)
    keys = buffer.sample(99).sample_key.unique(dim=0)
    assert len(keys) == 3 and keys[0, 0] == -1
    buffer.update_priorities(keys, [1, 3, 6])
    assert anchor_shares(buffer) == pytest.approx([0.1, 0.3, 0.6, 0], abs=0.015)
    buffer.update_priorities(keys, torch.tensor([[np.nan, 10, 0], [99, 0.5, 0.5], [99, 0, 0]]))
    assert anchor_shares(buffer) == pytest.approx([0.95, 0.05, 0, 0], abs=0.01)
    runs = buffer.sample(500)
    torch.testing.assert_close(runs.sample_weight, torch.where(runs.step_n[:, 1] == 1, 0.5 / 9.5, 1.0))
    for bad in (torch.ones(3, 2), [[1, 1, -0.1]] * 3, [[1, np.nan, 1]] * 3):
        with pytest.raises(ValueError, match="priorities must"):
            buffer.update_priorities(keys, bad)
    assert anchor_shares(buffer) == pytest.approx([0.95, 0.05, 0, 0], abs=0.01)


def test_padding_does_not_count_toward_a_priority():
    buffer = ReplayBuffer(2, sampler=SequenceSampler(3, True, edge="repeat", base=PrioritizedSampler(alpha=1)))
    buffer.extend(counted([count(2)], 2))
    buffer.update_priorities([[0, 1, -1], [1, -1, -1]], [[2, 4, 99], [1, 99, 99]])
    assert buffer.sampler.state_dict()["priorities"].tolist() == pytest.approx([3.9, 1])


def test_n_step_draws_follow_priorities(holding):
    buffer = holding(counted([count(4)], 4), NStepSampler(2, base=PrioritizedSampler(alpha=1)))
    buffer.update_priorities(buffer.sample(99).sample_key.unique(), [1, 0, 3, 6])
    assert anchor_shares(buffer) == pytest.approx([0.1, 0, 0.3, 0.6], abs=0.015)


def test_a_base_of_ones_own_is_asked_again_for_whole_runs_but_not_for_ever():
    rows = counted([count(3)], 3)
    buffer = ReplayBuffer(3, sampler=SequenceSampler(2, base=At(1, 2, 0)))
    buffer.extend(rows)
    runs = buffer.sample(7)
    assert runs.sample_weight.tolist() == runs.state[:, 0, 0].tolist() and set(runs.sample_weight.tolist()) == {0, 1}
    with pytest.raises(TypeError, match="give it base=PrioritizedSampler"):
        buffer.update_priorities(runs.sample_key, 1)
    for base, error, message in [(At(2), NothingToSample, "the base chose no row"), (At(3), ValueError, "outside")]:
        with pytest.raises(error, match=message):
            ReplayBuffer.from_state_dict(buffer.state_dict(), sampler=SequenceSampler(2, base=base)).sample(4)


def test_a_sample_can_be_stored_and_fields_with_those_names_stay():
    buffer, own = ReplayBuffer(3), StepBatch({"sample_source": [7], "sample_first": [True]})
    buffer.extend(own)
    assert buffer.fields == own.fields
    buffer = ReplayBuffer(3)
    buffer.extend(own.replace(x=[1], sample_key=[0]))
    assert buffer.fields == ("x",)


def test_a_stream_marks_where_it_enters_an_episode_whose_first_steps_are_missing():
    buffer = ReplayBuffer(9, sampler=SequenceSampler(4, pad=True, cross_episodes=True, base=At(0)))
    buffer.extend({"episode_id": [0, 0, 1, 1], "step_n": [1, 2, 3, 4], "terminated": [False, True] * 2})
    assert buffer.sample(1).sample_first.tolist() == [[True, False, True, False]]


def test_a_row_that_spans_no_step_is_refused():
    rows = collect(vector_stepper([count(5)], 5))
    shifted = rows.replace(step_n=rows.step_n + 100, next_step_n=rows.next_step_n)
    for items in ([shifted], list(shifted)):
        with pytest.raises(ValueError, match="next_step_n"):
            list(NStepper(items, 3))
