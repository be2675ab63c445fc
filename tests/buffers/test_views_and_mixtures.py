import pickle

import numpy as np
import pytest
import torch
from replay_parts import counted, stacked, states
from toy_envs import assert_same_rows, count, table, vector_stepper

from fastrl_lite import (
    EpochSampler,
    Mixture,
    NothingToSample,
    NStepSampler,
    PrioritizedSampler,
    ReplayBuffer,
    SequenceSampler,
    StepBatch,
    StorageError,
    StoreReader,
)

ROWS = counted([count(3), count(4)], 12)


def of_first_env(rows):
    return rows[rows.env_id == 0]


def test_a_view_is_a_buffer_of_those_episodes(holding, tmp_path):
    buffer, expected = holding(ROWS, capacity=19), of_first_env(ROWS[-19:])
    view = buffer.view(of_first_env(ROWS).episode_id, seed=0)
    view.save(tmp_path / "copy")
    copies = pickle.loads(pickle.dumps(view)), ReplayBuffer.from_state_dict(view.state_dict())
    for handle in (view, ReplayBuffer.open(tmp_path / "copy"), *copies):
        assert_same_rows(handle[:], expected)
    assert_same_rows(StepBatch.cat(StoreReader(view, 2)), expected)
    assert view.episodes().env_id.tolist() == [0] * 3 and "a view of 4 episodes" in repr(view)
    batch = view.sample(200)
    assert_same_rows(buffer.get(batch.sample_key), batch.drop("sample_key"))
    assert set(states(batch)) == set(states(expected))
    with pytest.raises(KeyError, match="is not in it"):
        view.get(buffer.sample(99).sample_key)


@pytest.mark.parametrize("sampler", [PrioritizedSampler, EpochSampler, lambda: SequenceSampler(1)])
def test_a_view_follows_new_and_evicted_rows(make_buffer, sampler):
    buffer = make_buffer(5)
    view = buffer.view(set(of_first_env(ROWS).episode_id.tolist()), sampler=sampler())
    assert len(view) == 0 and len(view[:]) == 0
    for row in ROWS:
        buffer.add(row)
        expected = states(of_first_env(buffer[:]))
        assert states(view[:]) == view.sample(200).state.unique().tolist() == expected
    buffer.update(view.sample(200).sample_key.max(), episode_id=-1)
    assert view.sample(200).state.unique().tolist() == expected[:-1]


def test_a_views_priorities_outlast_an_assignment_and_a_copy():
    buffer = ReplayBuffer(24)
    buffer.extend(ROWS)
    view = buffer.view(of_first_env(ROWS).episode_id, sampler=PrioritizedSampler())
    view.update_priorities(np.arange(24), np.isin(np.arange(24), [6, 7]))
    buffer["reward"] = buffer["reward"] + 1
    for handle in (view, pickle.loads(pickle.dumps(view))):
        assert handle.sample(50).sample_key.unique().tolist() == [6]


@pytest.mark.parametrize("sampler", [PrioritizedSampler, lambda: SequenceSampler(1, base=PrioritizedSampler())])
def test_a_views_priorities_stay_with_their_rows_as_others_join_and_leave(make_buffer, sampler):
    buffer, rng = make_buffer(30), np.random.default_rng(0)
    buffer.extend(ROWS)
    ids = of_first_env(ROWS).episode_id
    view, expected = buffer.view(ids, sampler=sampler(), seed=0), dict.fromkeys(range(0, 24, 2), 1)
    for _ in range(20):
        for key in rng.integers(1, 24, 2).tolist():
            joins = key not in expected
            buffer.update([key], episode_id=ids[0] if joins else -1)
            expected.update({key: 1}) if joins else expected.pop(key)
            assert len(view) == len(expected)
            view.update_priorities([0], [1])
        expected[key := rng.choice(list(expected)[1:])] = 0
        view.update_priorities([key], [0])
        assert view.sample(500).sample_key.unique().tolist() == sorted(key for key in expected if expected[key])


def test_a_views_epoch_goes_on_after_a_row_has_left():
    buffer = filled(ROWS)
    view = buffer.view(ROWS.episode_id, sampler=EpochSampler())
    drawn = view.sample(10).sample_key.tolist()
    buffer.update(drawn[:1], episode_id=-1)
    assert sorted(drawn + view.sample(14).sample_key.tolist()) == list(range(24))


def test_a_split_keeps_the_priorities(holding):
    buffer = holding(ROWS, PrioritizedSampler(), capacity=20)
    keys = buffer.sample(999).sample_key.unique()
    buffer.update_priorities(keys, keys % 4 < 2)
    drawn = torch.cat([part.sample(999).sample_key for part in buffer.split(0.5, seed=0)])
    assert drawn.unique().equal(keys[keys % 4 < 2])


def test_a_view_refuses_writes_and_leaves_its_buffer_open():
    buffer = ReplayBuffer(24)
    buffer.extend(ROWS)
    view = buffer.view(ROWS.episode_id)
    writes = [lambda: view.add(ROWS[0]), lambda: view.extend(ROWS), lambda: view.update([0], reward=[1])]
    for write in (*writes, view.clear, view.delete, lambda: view.__setitem__(0, ROWS[1])):
        with pytest.raises(StorageError, match="a view is read-only"):
            write()
    view.close()
    assert_same_rows(buffer[:], ROWS)
    view = buffer.view([])
    with pytest.raises(NothingToSample):
        view.sample(1)
    buffer.close()
    with pytest.raises(StorageError, match="closed"):
        len(view)


def test_split(holding):
    buffer = holding(ROWS)
    train, test = buffer.split(0.3, seed=1)
    ids = [set(view["episode_id"].tolist()) for view in (train, test)]
    assert list(map(len, ids)) == [5, 2] and ids[0].isdisjoint(ids[1]) and len(train) + len(test) == 24
    assert table(buffer.split(0.3, seed=1)[1].sample(9)) == table(test.sample(9))
    assert len({tuple(states(buffer.split(0.3, seed)[1][:])) for seed in range(9)}) > 3
    assert list(map(len, buffer.split(0))) == [24, 0]
    with pytest.raises(ValueError, match="fraction"):
        buffer.split(1.5)


def filled(columns, **options):
    buffer = ReplayBuffer(50, seed=0, **options)
    buffer.extend(columns)
    return buffer


def test_the_parts_of_a_split_sample_as_their_buffer_does():
    buffer = filled(ROWS, sampler=EpochSampler())
    parts = buffer.split(0.5)
    assert sorted(key for part in parts for key in part.sample(len(part)).sample_key.tolist()) == list(range(24))
    assert [handle.sampler.epoch for handle in (*parts, buffer)] == [1, 1, 0]


def test_views_need_episodes():
    for method in (ReplayBuffer.view, ReplayBuffer.split):
        with pytest.raises(ValueError, match="episode_id"):
            method(filled({"x": [1]}), 0.5 if method is ReplayBuffer.split else [1])


def test_mixture(holding):
    mixture = Mixture([holding(ROWS), filled(ROWS.replace(reward=torch.zeros(24)))], [1, 3])
    batch = mixture.sample(8)
    assert (batch.reward == 0).tolist() == (batch.sample_source == 1).tolist()
    assert batch.sample_source.view(2, 4).sum(1).tolist() == [3, 3]
    mixture.weights = torch.tensor([1, 0])
    assert not mixture.sample(8).sample_source.any()


@pytest.mark.parametrize("weights", [[1, 1, 1], [0.1, 0.7, 0.2], [1, 0, 200]])
def test_shares_are_exact_to_a_row_in_any_slice_and_on_average(weights):
    mixture = Mixture([filled({"x": [source]}) for source in range(3)], weights)
    shares = torch.tensor(weights) / sum(weights)
    batches = torch.stack([torch.nn.functional.one_hot(mixture.sample(10).x, 3) for _ in range(500)])
    assert ((batches.sum(1) - 10 * shares).abs() < 1).all()
    assert ((batches.cumsum(1) - torch.arange(1, 11)[:, None] * shares).abs() < 1.5).all()
    torch.testing.assert_close(batches.sum(1).float().mean(0), 10 * shares, atol=0.06, rtol=0)
    assert batches.sum((0, 1)).bool().tolist() == [weight > 0 for weight in weights]


def test_an_empty_buffers_share_goes_to_the_others_and_fields_are_the_shared_ones():
    offline = filled({"x": np.float32([1]), "nest": {"a": [1], "b": [2]}, "own": [0]})
    online = ReplayBuffer(5, sampler=PrioritizedSampler())
    mixture = Mixture([offline, online], [1, 1])
    assert table(mixture.sample(2), "x", "sample_weight") == [(1, 1)] * 2
    online.extend({"nest": {"a": np.uint8([3])}, "x": np.float64([0.1])})
    batch = mixture.sample(2)
    assert set(batch.fields) == {"x", "nest", "sample_key", "sample_source", "sample_weight"}
    assert (batch.x.dtype, list(batch.nest), batch.nest["a"].tolist()) == (torch.float32, ["a"], [1, 3])
    with pytest.raises(NothingToSample):
        Mixture([offline, ReplayBuffer(5)], [0, 1]).sample(1)


def test_integers_beside_floats_and_runs_beside_rows():
    whole = filled(ROWS.replace(reward=ROWS.reward.long()), sampler=NStepSampler(2, 0.25))
    assert (Mixture([whole], [1]).sample(50).reward % 1).any()
    assert Mixture([filled({"x": [1]}), filled({"x": [0.5]})], [1, 1]).sample(2).x.tolist() == [1, 0.5]
    with pytest.raises(ValueError, match="runs of one length"):
        Mixture([whole, filled(ROWS, sampler=SequenceSampler(2))], [1, 1])


def test_priorities_go_to_their_own_buffers():
    buffers = [filled({"x": [0, 1]}, sampler=sampler) for sampler in (PrioritizedSampler(), None, PrioritizedSampler())]
    mixture = Mixture(buffers, [1, 1, 1])
    batch = mixture.sample(90)
    assert (batch.sample_key % 2**56).equal(batch.x)
    with pytest.raises(ValueError, match="priorities"):
        mixture.update_priorities(batch.sample_key, -(batch.sample_source == 2).float())
    mixture.update_priorities(batch.sample_key, (2 * batch.x == batch.sample_source).float())
    assert set(table(mixture.sample(90), "sample_source", "x")) == {(0, 0), (1, 0), (1, 1), (2, 1)}
    with pytest.raises(TypeError, match="no buffer of this mixture has priorities"):
        Mixture(buffers[1:2], [1]).update_priorities([0], [1])


def test_a_mixture_of_sequences_in_replay():
    offline = filled(counted([count(9)], 9), sampler=SequenceSampler(4, pad=True))
    online = ReplayBuffer(50, sampler=SequenceSampler(4, base=PrioritizedSampler()))
    mixture, shares = Mixture([offline, online], [1, 1]), []
    steps = vector_stepper([count(9)], 8).map(stacked).sink(online)
    for runs in steps.replay(mixture, 4, samples_per_insert=2):
        assert runs.state.shape == (4, 4, 1) and runs.sample_mask.equal(runs.sample_key >= 0)
        mixture.update_priorities(runs.sample_key, runs.reward)
        shares.append(int(runs.sample_source.sum()))
    assert shares == [0, 2, 2, 2]


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        ({"x": [1]}, [1, -1], "each of weights"),
        ({"x": [1]}, [0, 0], "all zero"),
        ({"x": [1]}, [1], "1 values for 2 buffers"),
        ({"y": [1]}, [1, 1], "no field in common: x; y"),
        ({"x": [[1, 2]]}, [1, 1], r"'x' is int64 in one buffer and int64\[2\] in another"),
    ],
)
def test_bad_mixtures(other, weights, message):
    with pytest.raises(ValueError, match=message):
        Mixture([filled({"x": [1]}), filled(other)], weights).sample(2)


def test_a_mixture_takes_priorities_for_no_rows():
    buffer = ReplayBuffer(2, sampler=PrioritizedSampler())
    buffer.extend({"x": [1, 2]})
    mixture = Mixture([buffer], [1])
    mixture.update_priorities(mixture.sample(2).sample_key[:0], [])
    assert mixture.sample(8).sample_weight.tolist() == [1] * 8
