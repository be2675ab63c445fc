"""`EpochSampler`, `SampleReader`, and the saved state of every sampler."""

import copy
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import released_samplers
import torch
from released_samplers import near
from replay_parts import At, counted, mixed_rows, states
from toy_envs import assert_same_rows, collect, count

from fastrl_lite import (
    EpochSampler,
    HindsightSampler,
    Mixture,
    NothingToSample,
    NStepSampler,
    PrioritizedSampler,
    ReplayBuffer,
    SampleReader,
    SequenceSampler,
    data_loader,
)

ROWS = counted([count(99)], 23)


@pytest.mark.parametrize("size", [1, 5, 23, 50])
def test_every_row_once_before_any_twice(holding, size):
    buffer = holding(ROWS, EpochSampler())
    drawn = states(collect(buffer.sample(size) for _ in range(-(-70 // size))))
    rounds = [drawn[start : start + 23] for start in (0, 23, 46)]
    assert all(sorted(found) == list(range(23)) for found in rounds) and rounds[0] != rounds[1]
    assert buffer.sampler.epoch == len(drawn) // 23


def test_new_rows_join_the_round_and_evicted_ones_leave_it():
    buffer = ReplayBuffer(10, sampler=EpochSampler(), seed=0)
    buffer.extend(ROWS[:8])
    drawn = set(states(buffer.sample(5)))
    buffer.extend(ROWS[8:14])
    left = set(range(4, 14)) - drawn
    assert set(states(buffer.sample(len(left) - 1))) < left and buffer.sampler.epoch == 0
    buffer.sample(1)
    assert buffer.sampler.epoch == 1


def test_each_row_is_as_likely_to_come_first():
    buffer = ReplayBuffer(23, sampler=EpochSampler(), seed=0)
    buffer.extend(ROWS[:8])
    rounds = torch.stack([torch.cat([buffer.sample(size).sample_key for size in (3, 5)]) for _ in range(400)])
    torch.testing.assert_close(rounds.float().mean(0), torch.full((8,), 3.5), atol=0.4, rtol=0)


SAMPLERS = {
    "epoch": EpochSampler,
    "n-step": lambda: NStepSampler(3, 0.5, base=PrioritizedSampler(0.7)),
    "runs": lambda: SequenceSampler(3, before=1, edge="repeat", base=PrioritizedSampler()),
    "streams": lambda: SequenceSampler(3, cross_episodes=True, base=EpochSampler()),
    "hindsight": lambda: HindsightSampler(near, None, achieved="at", desired="goal", base=EpochSampler()),
}


def goal_rows():
    rows = mixed_rows(np.random.default_rng(0))
    rows = rows.replace(episode_id=rows.state[:, 0].long() // 100, proc_id=rows.state[:, 0].long() // 10_000)
    return rows.replace(**{name: {"at": rows[name], "goal": -rows[name]} for name in ("state", "next_state")})


def train(buffer, rows):
    """Add, sample and update in turn. Returns the samples."""
    found = []
    for start in range(0, len(rows), 15):
        buffer.extend(rows[start : start + 15])
        found.append(buffer.sample(7))
        if buffer.has_priorities():
            buffer.update_priorities(found[-1].sample_key, found[-1].reward.abs())
    return collect(found)


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_saved_sampler_resumes_exactly(make_buffer, name, tmp_path):
    rows, buffer = goal_rows(), make_buffer(40, sampler=SAMPLERS[name](), seed=0)
    train(buffer, rows[:60])
    buffer.save(tmp_path / "snapshot")
    given = {"sampler": SAMPLERS[name]()} if name == "hindsight" else {}
    copies = [ReplayBuffer.open(tmp_path / "snapshot", read_only=False, **given)]
    copies.append(ReplayBuffer.from_state_dict(buffer.state_dict(), **given))
    copies.append(pickle.loads(pickle.dumps(copies[-1])))
    expected = train(buffer, rows[60:])
    for twin in copies:
        assert repr(twin.sampler) == repr(buffer.sampler)
        assert_same_rows(train(twin, rows[60:]), expected)


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_stored_fixture_goes_on_as_an_unbroken_run(name):
    path = Path(__file__).parents[1] / "fixtures" / "samplers_v1.pt"
    rows, buffer = goal_rows(), ReplayBuffer(40, sampler=SAMPLERS[name](), seed=0)
    train(buffer, rows[:60])
    state = buffer.state_dict() | {"sampler": torch.load(path, weights_only=True)[name]}
    stored = ReplayBuffer.from_state_dict(state, sampler=SAMPLERS[name]() if name == "hindsight" else None)
    assert_same_rows(train(stored, rows[60:]), train(buffer, rows[60:]))


@pytest.mark.parametrize(("kind", "base"), released_samplers.CASES)
def test_a_released_state_draws_what_the_released_code_drew(kind, base):
    path = Path(__file__).parents[1] / "fixtures" / "samplers_v2.pt"
    stored, expected = torch.load(path, weights_only=True)[f"{kind} {base}"]
    buffer, sampler = ReplayBuffer(24), released_samplers.make_sampler(kind, base)
    buffer.extend(released_samplers.rows_between(0, 40))
    given = sampler if kind == "hindsight" else None
    buffer = ReplayBuffer.from_state_dict(buffer.state_dict() | {"sampler": stored}, sampler=given)
    assert repr(buffer.sampler) == repr(sampler)
    assert released_samplers.train(buffer, 40, 70).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
@pytest.mark.parametrize(("kind", "base"), released_samplers.CASES)
def test_a_copy_of_a_sampler_in_use_goes_on_alike(kind, base, duplicate):
    buffer = ReplayBuffer(24, sampler=released_samplers.make_sampler(kind, base), seed=0)
    released_samplers.train(buffer, 0, 40)
    twin = duplicate(buffer)
    assert repr(duplicate(buffer.sampler)) == repr(buffer.sampler)
    assert released_samplers.train(twin, 40, 70).equal(released_samplers.train(buffer, 40, 70))


def test_priorities_pass_between_samplers_and_a_reader_of_epochs_leaves_them_alone(tmp_path):
    with ReplayBuffer(23, tmp_path, sampler=PrioritizedSampler()) as buffer:
        buffer.extend(ROWS)
        buffer.update_priorities(range(23), np.arange(23) == 4)
    with ReplayBuffer(23, tmp_path, sampler=EpochSampler()) as buffer:
        buffer.sample(3)
    with ReplayBuffer(23, tmp_path, sampler=NStepSampler(2, base=PrioritizedSampler())) as buffer:
        assert states(buffer.sample(2)) == [4, 4]
        buffer.sampler.n = 5
    assert ReplayBuffer.open(tmp_path).sample(1).next_state.item() == 9
    assert states(ReplayBuffer.open(tmp_path, sampler=PrioritizedSampler()).sample(2)) == [4, 4]


def test_closing_keeps_the_round(tmp_path):
    drawn = []
    for size in (10, 8, 5):
        with ReplayBuffer(23, tmp_path, sampler=EpochSampler()) as buffer:
            buffer.extend(ROWS[len(buffer) :])
            drawn += states(buffer.sample(size))
    assert sorted(drawn) == list(range(23)) and ReplayBuffer.open(tmp_path).sampler.epoch == 1


@pytest.mark.parametrize("make", [lambda: NStepSampler(2, base=At(0)), SAMPLERS["hindsight"]])
def test_a_sampler_that_needs_code_must_be_given_again_and_loses_no_state(make, tmp_path):
    buffer = ReplayBuffer(20, sampler=make(), seed=0)
    buffer.extend(goal_rows()[:20])
    buffer.sample(5)
    without = ReplayBuffer.from_state_dict(buffer.state_dict())
    without.save(tmp_path)
    for handle in (without, without.split(0.5)[0], ReplayBuffer.open(tmp_path)):
        with pytest.raises(ValueError, match=f"sampler={type(buffer.sampler).__name__}"):
            handle.sample(1)
    again = ReplayBuffer.open(tmp_path, read_only=False, sampler=make())
    assert again.sample(9).sample_key.equal(buffer.sample(9).sample_key)


def test_a_read_only_open_draws_afresh_and_a_writable_one_resumes(tmp_path):
    buffer = ReplayBuffer(23, seed=0)
    buffer.extend(ROWS)
    buffer.save(tmp_path)
    fresh, other = (states(ReplayBuffer.open(tmp_path).sample(30)) for _ in range(2))
    assert (
        other != fresh != states(ReplayBuffer.open(tmp_path, read_only=False).sample(30)) == states(buffer.sample(30))
    )


def test_a_base_that_two_buffers_are_given_keeps_their_state_apart():
    base = EpochSampler()
    buffers = [ReplayBuffer(23, sampler=sampler) for sampler in (NStepSampler(1, base=base), base)]
    buffers.append(ReplayBuffer(23, sampler=buffers[0].sampler))
    for buffer in buffers:
        buffer.extend(ROWS)
        buffer.sample(20)
    assert buffers[0].sampler.base is base and base.epoch == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_is_an_epoch(holding, workers):
    loader = data_loader(SampleReader(holding(ROWS, EpochSampler()), 5), workers)
    passes = [states(collect(loader)) for _ in range(2)]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(23)) and passes[0] != passes[1]
    begun = list(itertools.islice(loader, 2))
    assert sorted(states(collect([*begun, *loader]))) == list(range(23))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rows", [3, 23])
def test_an_epoch_of_runs(workers, rows):
    buffer = ReplayBuffer(23, sampler=SequenceSampler(3, base=EpochSampler()))
    buffer.extend(ROWS[:rows])
    assert sorted(collect(data_loader(SampleReader(buffer, 4), workers)).sample_key[:, 0].tolist()) == [
        *range(rows - 2)
    ]


def sources():
    def filled(sampler=None):
        buffer = ReplayBuffer(23, sampler=sampler, seed=0)
        buffer.extend(ROWS)
        return buffer

    view = filled().view(ROWS.episode_id, sampler=NStepSampler(2, base=EpochSampler()))
    return {"uniform": filled(), "view": view, "mixture": Mixture([filled(EpochSampler()), filled()], [1, 2])}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("name", "count"), [("uniform", 5), ("view", None), ("view", 7), ("mixture", 5)])
def test_a_reader_resumes_exactly(name, count, workers):
    loader, resumed = (data_loader(SampleReader(sources()[name], 4, count), workers) for _ in range(2))
    items = iter(loader)
    begun = [next(items), next(items)]
    resumed.load_state_dict(loader.state_dict())
    rest = list(items)
    assert len(begun + rest) in ([count] if count else [6, 7]) and states(begun[0]) != states(begun[1])
    assert_same_rows(collect([*resumed, *resumed]), collect([*rest, *loader]))


def test_without_a_count_or_epochs_it_is_endless_and_bad_input_is_named():
    assert len(list(SampleReader(sources()["uniform"], 2).header(99))) == 99
    with pytest.raises(NothingToSample, match="empty"):
        list(SampleReader(ReplayBuffer(3, sampler=EpochSampler()), 2))
    with pytest.raises(TypeError, match="not a list"):
        SampleReader([], 2)


@pytest.mark.parametrize("size", [8, 30])
def test_a_draw_that_fails_takes_no_row_from_the_round(size):
    is_broken = False

    def reward(achieved, desired, info):
        return None if is_broken else near(achieved, desired, info)

    buffer = ReplayBuffer(
        20, sampler=HindsightSampler(reward, None, achieved="at", desired="goal", base=EpochSampler())
    )
    buffer.extend(goal_rows()[:20])
    drawn, is_broken = buffer.sample(5).sample_key.tolist(), True
    with pytest.raises(TypeError):
        buffer.sample(size)
    is_broken = False
    assert sorted(drawn + buffer.sample(15).sample_key.tolist()) == list(range(20)) and buffer.sampler.base.epoch == 1


def test_a_draw_that_a_writer_overtakes_takes_no_row_from_the_round(tmp_path, monkeypatch):
    buffer, writer = ReplayBuffer(20, tmp_path, sampler=EpochSampler()), ReplayBuffer(20, tmp_path)
    writer.extend(ROWS[:20])
    read, later = buffer._ring.read, [ROWS[20:]]
    monkeypatch.setattr(buffer._ring, "read", lambda keys: (later and writer.extend(later.pop())) or read(keys))
    drawn = states(buffer.sample(18))
    assert sorted(drawn + states(buffer.sample(2))) == list(range(3, 23))


def test_workers_with_few_anchors_or_none():
    buffer = ReplayBuffer(9, sampler=SequenceSampler(3, base=EpochSampler()))
    buffer.extend(ROWS[:2])
    with pytest.raises(NothingToSample, match="3 successive"):
        list(data_loader(SampleReader(buffer, 2), 2))
    buffer.add(ROWS[2])
    assert list(map(states, data_loader(SampleReader(buffer, 1, count=4), 2))) == [[[0, 1, 2]]] * 4


def test_a_view_resumes_after_evictions():
    def build():
        return data_loader(SampleReader(buffer.view(ROWS.episode_id, sampler=EpochSampler()), 4))

    buffer = ReplayBuffer(16)
    buffer.extend(ROWS[:16])
    loader, resumed = build(), build()
    list(loader)
    buffer.extend(ROWS[16:])
    items = iter(loader)
    next(items)
    resumed.load_state_dict(loader.state_dict())
    assert_same_rows(collect(resumed), collect(items))


def test_a_resume_brings_back_what_was_set_on_the_way():
    def build():
        buffer = ReplayBuffer(23, sampler=NStepSampler(9, base=PrioritizedSampler()))
        buffer.extend(ROWS)
        mixture = Mixture([buffer, buffer.view(ROWS.episode_id)], [1, 1])
        return buffer.sampler, mixture, data_loader(SampleReader(mixture, 2, count=1))

    sampler, mixture, loader = build()
    sampler.n, sampler.base.beta, mixture.weights = 3, 0.9, [0, 1]
    state = loader.state_dict()
    sampler, mixture, loader = build()
    loader.load_state_dict(state)
    list(loader)
    assert (sampler.n, sampler.base.beta, mixture.weights) == (3, 0.9, (0, 1))


def test_workers_take_equal_shares_and_finish_a_round_that_was_begun():
    buffer = ReplayBuffer(20, sampler=EpochSampler())
    buffer.extend(ROWS[:20])
    assert sorted(states(collect(data_loader(SampleReader(buffer, 2, count=10), 2)))) == list(range(20))
    begun, loader = states(buffer.sample(19)), data_loader(SampleReader(buffer, 4), 2)
    assert sorted(begun + states(collect(loader))) == sorted(states(collect(loader))) == list(range(20))
