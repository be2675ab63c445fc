import collections
import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from toy_envs import collect, count, single_stepper, vector_stepper

from fastrl_lite import (
    NothingToSample,
    PrioritizedSampler,
    Replay,
    ReplayBuffer,
    Sampler,
    SequenceSampler,
    VectorStepper,
    data_loader,
)


def shares(buffer, draws=20_000):
    return (torch.bincount(buffer.sample(draws).i, minlength=buffer.total_added) / draws).tolist()


def about(*expected):
    return pytest.approx(list(expected), abs=0.015)


def prioritized(make_buffer, capacity, priorities, **settings):
    buffer = make_buffer(capacity, sampler=PrioritizedSampler(**settings), seed=0)
    buffer.extend({"i": np.arange(len(priorities))})
    buffer.update_priorities(np.arange(len(priorities)), priorities)
    return buffer


def runs(buffer, draws=2000):
    return collections.Counter(map(tuple, buffer.sample(draws).state.int().tolist()))


def test_proportions_and_weights(make_buffer):
    buffer = prioritized(make_buffer, 40, torch.tensor([1.0, 0, 9, 36], requires_grad=True), alpha=0.5, beta=0.4)
    assert shares(buffer) == about(0.1, 0, 0.3, 0.6) and 1 not in buffer.sample(20_000).i
    for beta in (0.4, 1.0):
        buffer.sampler.beta = beta
        sample = buffer.sample(500)
        weights = (4 * torch.tensor([0.1, 1, 0.3, 0.6])[sample.i]) ** -beta
        torch.testing.assert_close(sample.sample_weight, weights / weights.max())


def test_a_stale_priority_is_ignored(make_buffer):
    buffer = prioritized(make_buffer, 2, [1, 1])
    sample = buffer.sample(1)
    buffer.extend({"i": [2, 3]})
    buffer.update_priorities(torch.cat([sample.sample_key, torch.tensor([-1, 99])]), [1000.0] * 3)
    assert shares(buffer) == about(0, 0, 0.5, 0.5)


def test_alpha_is_applied_once(make_buffer):
    buffer = prioritized(make_buffer, 4, [16], alpha=0.5)
    buffer.add({"i": 1})
    assert shares(buffer) == about(0.5, 0.5)


def test_of_a_repeated_key_the_larger_priority_wins():
    buffer = prioritized(ReplayBuffer, 2, [50, 50], alpha=1)
    buffer.update_priorities([0, 0, 1, 1], [3, 1, 0.5, 1])
    assert shares(buffer) == about(0.75, 0.25)


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf"), 1e300])
def test_a_bad_priority_changes_nothing(bad):
    buffer = prioritized(ReplayBuffer, 2, [1, 3], alpha=1)
    with pytest.raises(ValueError, match="priorities"):
        buffer.update_priorities([0, 1], [100, bad])
    assert shares(buffer) == about(0.25, 0.75)


def test_zero_is_never_drawn_and_sums_do_not_drift():
    buffer, rng = prioritized(ReplayBuffer, 5000, np.ones(5000), alpha=1), np.random.default_rng(0)
    for _ in range(200):
        buffer.update_priorities(rng.integers(5000, size=10_000), 10.0 ** rng.uniform(-12, 12, 10_000))
    buffer.update_priorities(np.arange(5000), 0.0)
    with pytest.raises(NothingToSample, match="zero"):
        buffer.sample(1)
    buffer.update_priorities([17, 4999], [1e-15, 3e-15])
    found = shares(buffer)
    assert [found[17], found[4999]] == about(0.25, 0.75) and sum(map(bool, found)) == 2
    assert shares(prioritized(ReplayBuffer, 3, [0, 1, 9], alpha=0)) == about(0, 0.5, 0.5)


def test_priorities_survive_every_way_of_saving(make_buffer, tmp_path):
    buffer = prioritized(make_buffer, 3, [1, 99], alpha=1, beta=0.7)
    buffer.save(tmp_path / "snapshot")
    buffer.flush()
    copies = [ReplayBuffer.open(tmp_path / "snapshot"), ReplayBuffer.from_state_dict(buffer.state_dict())]
    copies += [pickle.loads(pickle.dumps(buffer))]
    copies += [ReplayBuffer.open(buffer.location, seed=0), make_buffer(3, seed=0)] if buffer.location else []
    for other in copies:
        assert shares(other) == about(0.01, 0.99) and (other.sampler.alpha, other.sampler.beta) == (1, 0.7)
    copies[1].extend({"i": [2, 3]})
    assert shares(copies[1]) == about(0, 1 / 3, 1 / 3, 1 / 3)
    other_alpha = ReplayBuffer.open(tmp_path / "snapshot", sampler=PrioritizedSampler(alpha=0.5))
    assert shares(other_alpha) == about(0.091, 0.909)


@pytest.mark.parametrize("make_buffer", ["memmap", "redis"], indirect=True)
def test_only_a_writable_handle_that_changed_the_sampler_saves_it(make_buffer):
    collector = make_buffer(9, sampler=PrioritizedSampler(alpha=1))
    learner = prioritized(make_buffer, 9, [1, 9], alpha=1)
    learner.close()
    collector.add({"i": 2})
    collector.close()
    with ReplayBuffer.open(learner.location) as reader:
        reader.update_priorities([0], [1000])
        assert shares(reader)[0] > 0.9
    with make_buffer(9) as sampling_only:
        sampling_only.sample(1)
    assert shares(ReplayBuffer.open(learner.location, seed=0)) == about(1 / 19, 9 / 19, 9 / 19)


def test_one_sampler_given_to_two_buffers_keeps_their_state_apart():
    sampler = PrioritizedSampler(alpha=1)
    one, other = (ReplayBuffer(2, sampler=sampler, seed=0) for _ in range(2))
    for buffer, priorities in ((one, [1, 0]), (other, [0, 1])):
        buffer.extend({"i": [0, 1]})
        buffer.update_priorities([0, 1], priorities)
    assert (shares(one), shares(other)) == ([1, 0], [0, 1]) and one.sampler is sampler
    assert copy.copy(one).sampler is not sampler and sampler.changed
    one.close()
    assert ReplayBuffer(2, sampler=sampler).sampler is sampler


@pytest.mark.parametrize("stepper", [single_stepper, vector_stepper])
def test_sequences_splice_no_episodes(make_buffer, stepper):
    buffer = make_buffer(5, sampler=SequenceSampler(2), seed=0)
    stepper([count(3)], 7).sink(buffer).run()
    found = runs(buffer)
    assert set(found) == {(100, 101), (101, 102)} and min(found.values()) > 900
    sample = buffer.sample(3)
    assert (
        len(sample) == 3 and sample.sample_key.shape == sample.reward.shape == (3, 2) and sample[0].state.shape == (2,)
    )


def test_no_sequence_crosses_a_restart(make_buffer):
    buffer = make_buffer(20, sampler=SequenceSampler(3), seed=0)
    vector_stepper([count(5)], 2, seed=0).sink(buffer).run()
    with pytest.raises(NothingToSample, match="3 successive"):
        buffer.sample(1)
    vector_stepper([count(5)], 5, seed=0).sink(buffer).run()
    assert set(runs(buffer)) == {(0, 1, 2), (1, 2, 3), (2, 3, 4)} and buffer.sample(200).sample_key.min() == 2


def test_padding(make_buffer):
    buffer = make_buffer(9, sampler=SequenceSampler(3, pad=True), seed=0)
    vector_stepper([count(2)], 4).sink(buffer).run()
    assert set(runs(buffer)) == {(0, 1, 0), (1, 0, 0), (100, 101, 0), (101, 0, 0)}
    sample = buffer.sample(50)
    assert (sample.sample_mask == (sample.sample_key >= 0)).all() and (sample.sample_mask == (sample.step_n > 0)).all()
    assert set(sample.sample_key[~sample.sample_mask].tolist()) == {-1}


@pytest.mark.parametrize("options", [{}, {"pad": True}, {"cross_episodes": True}, {"base": PrioritizedSampler()}])
def test_sequences_stop_at_a_gap(make_buffer, options):
    rows, buffer = collect(vector_stepper([count(9)], 9)), make_buffer(9, sampler=SequenceSampler(4, **options), seed=0)
    buffer.extend(rows[rows.step_n != 6])
    expected = {(1, 2, 3, 4), (2, 3, 4, 5)}
    if "pad" in options:
        expected |= {(3, 4, 5, 0), (4, 5, 0, 0), (5, 0, 0, 0), (7, 8, 9, 0), (8, 9, 0, 0), (9, 0, 0, 0)}
    sample = buffer.sample(500)
    assert set(map(tuple, sample.step_n.tolist())) == expected and ("sample_mask" in sample) == bool(options)


def test_sequences_go_along_n_step_rows_but_not_along_thinned_ones(make_buffer):
    rows = collect(vector_stepper([count(5)], 5).nstep(3).firstlast())
    buffer = make_buffer(9, sampler=SequenceSampler(3), seed=0)
    buffer.extend(rows[::2])
    with pytest.raises(NothingToSample):
        buffer.sample(1)
    buffer.clear()
    buffer.extend(rows)
    assert set(runs(buffer)) == {(0, 1, 2), (1, 2, 3), (2, 3, 4)}


def test_merged_rows_that_follow_each_other_are_no_gap(make_buffer):
    buffer = make_buffer(9, sampler=SequenceSampler(3), seed=0)
    vector_stepper([count(9)], 9).nskip(4, accumulate=True).sink(buffer).run()
    assert set(runs(buffer)) == {(0, 1, 4), (1, 4, 8)}


@pytest.mark.parametrize("seed", range(8))
def test_sequences_are_exactly_the_runs_that_a_naive_search_finds(seed):
    rng = np.random.default_rng(seed)
    length = int(rng.integers(1, 5))
    buffer, steps = ReplayBuffer(int(rng.integers(8, 40)), sampler=SequenceSampler(length), seed=0), {}
    for _ in range(30):
        for episode in (rng.integers(3, size=rng.integers(1, 15)) + buffer.total_added // 30).tolist():
            steps[episode] = steps.get(episode, 0) + int(rng.choice([1, 1, 1, 1, 2, -1]))  # skips, and resumed runs
            buffer.add({"episode_id": episode, "step_n": steps[episode]})
        if rng.random() < 0.2:
            buffer[0] = {"episode_id": -1, "step_n": 0}
        rows, expected = buffer[:], set()
        for episode in rows.episode_id.unique():
            at = (rows.episode_id == episode).nonzero()[:, 0]
            windows = at.unfold(0, length, 1) if len(at) >= length else []
            expected |= {
                tuple((run + buffer.total_added - len(buffer)).tolist())
                for run in windows
                if (rows.step_n[run].diff() == 1).all()
            }
        if expected:
            assert set(map(tuple, buffer.sample(1500).sample_key.tolist())) == expected
        else:
            with pytest.raises(NothingToSample):
                buffer.sample(1)


@pytest.mark.parametrize("make_buffer", ["shared", "memmap", "redis"], indirect=True)
def test_sequences_follow_the_rows_of_workers(make_buffer, tmp_path):
    buffer = make_buffer(150, sampler=SequenceSampler(4), seed=0)
    for _ in data_loader(VectorStepper([count(6), count(9), count(7)], n=600, rollout_len=5).sink(buffer), 2):
        sample = buffer.sample(20)
        assert (sample.state.diff() == 1).all() and (sample.env_id.diff() == 0).all()
    buffer.save(tmp_path / "snapshot")
    resumed = ReplayBuffer.open(tmp_path / "snapshot", read_only=False)
    assert resumed.sample(9).sample_key.equal(buffer.sample(9).sample_key)


class Newest(Sampler):
    def __init__(self, reach=0):
        self.reach = reach

    def draw(self, rows, batch_size, rng):
        keys = np.full(batch_size, rows.end - 1 + self.reach)
        return keys, {"sample_weight": rows.columns(np.full(batch_size, rows.first), "i")[0] + 0.5}


def test_a_sampler_of_ones_own(make_buffer, tmp_path):
    buffer = make_buffer(3, sampler=Newest())
    buffer.extend({"i": np.arange(5)})
    sample = buffer.sample(2)
    assert (sample.i.tolist(), sample.sample_weight.tolist()) == ([4, 4], [2.5, 2.5])
    buffer.save(tmp_path / "snapshot")
    opened = ReplayBuffer.open(tmp_path / "snapshot")
    assert opened["i"].tolist() == [2, 3, 4]
    for handle in (opened, *([ReplayBuffer.open(buffer.location)] if buffer.location else [])):
        with pytest.raises(ValueError, match="sampler=Newest"):
            handle.sample(1)
    with pytest.raises(ValueError, match="outside the ring"):
        ReplayBuffer.open(tmp_path / "snapshot", sampler=Newest(reach=1)).sample(1)
    with pytest.raises(TypeError, match="no priorities"):
        buffer.update_priorities([0], [1])


@pytest.mark.parametrize("workers", [0, 2])
def test_replay_keeps_its_ratio_across_passes(workers):
    buffer = ReplayBuffer(500, shared=True)
    pipe = VectorStepper([count(9)] * 2, n=100, rollout_len=3).sink(buffer)
    replay = Replay(
        data_loader(pipe.map(len) if workers else pipe, workers), buffer, 8, samples_per_insert=0.7, warmup=20
    )
    assert [len(batch) for batch in replay] == [8] * 7
    assert len(list(replay)) == 8 and len(buffer) == 200


def replaying(buffer, workers=0, **options):
    source = data_loader(VectorStepper([count(9)] * 2, n=40, rollout_len=1).sink(buffer), workers)
    return data_loader(Replay(source, buffer, 2, samples_per_insert=1, warmup=30, **options))


def holding(rows):
    buffer = ReplayBuffer(500, shared=True)
    VectorStepper([count(9)], n=rows).sink(buffer).run()
    return buffer


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("existing", "batches"), [(0, 5), (10, 10), (30, 20), (100, 20)])
def test_a_warm_up_counts_existing_rows_only_if_asked(workers, existing, batches):
    assert len(list(replaying(holding(existing), workers))) == 5
    assert len(list(replaying(holding(existing), workers, count_existing=True))) == batches


@pytest.mark.parametrize("taken", [0, 3])
def test_a_resumed_warm_up_counts_no_row_twice(taken):
    buffer = holding(10)
    first, second = replaying(buffer, count_existing=True), replaying(buffer, count_existing=True)
    assert len(list(itertools.islice(first, taken))) == taken
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 10 - taken


def test_replay_waits_for_a_sequence_and_refuses_a_source_that_fills_nothing():
    buffer = ReplayBuffer(50, sampler=SequenceSampler(4))
    assert len(list(single_stepper([count(9)], 6).sink(buffer).replay(buffer, 2, 1))) == 3
    with pytest.raises(ValueError, match="does not fill"):
        list(single_stepper([count(9)]).replay(ReplayBuffer(9), 2, 1))
