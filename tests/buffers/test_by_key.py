"""`get`, `update`, `clear` and `stats`, and the index of episodes under them."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from replay_parts import At, counted, mixed_rows, states
from toy_envs import assert_same_rows, collect, count, vector_stepper

from fastrl_lite import (
    EpochSampler,
    NothingToSample,
    NStepSampler,
    PrioritizedSampler,
    ReplayBuffer,
    SequenceSampler,
    StorageError,
)

writable = pytest.mark.parametrize("holding", ["memory", "memmap", "redis", "dedupe"], indirect=True)


def with_latent(rows):
    return rows.replace(latent={"a": torch.zeros(len(rows), 2), "b": torch.zeros(len(rows), dtype=torch.uint8)})


def test_get(holding):
    buffer = holding(counted([count(9)], 6), SequenceSampler(3, pad=True), capacity=4)
    runs = buffer.sample(20)
    assert_same_rows(buffer.get(runs.sample_key), runs.drop("sample_key", "sample_mask"))
    key = int(runs.sample_key.max())
    assert buffer.get([key, -1], ["reward"]).fields == ("reward",) and buffer.get(key).reward == 6
    assert buffer.get([key, -1], "reward").reward.tolist() == [6, 0] and len(buffer.get([])) == 0
    for keys in ([key, 1], [key + 1], [-2]):
        with pytest.raises(KeyError, match=f"key {keys[-1]} "):
            buffer.get(keys)
    with pytest.raises(KeyError, match="no field 'latent'"):
        buffer.get([key], ["latent"])


@writable
def test_late_write_back(holding):
    rows = with_latent(counted([count(9)], 4))
    buffer = holding(rows[:2])
    buffer.extend(rows[2:])
    assert buffer.update([0], reward=[9]) == 0
    assert_same_rows(buffer[:], rows[2:])


@writable
def test_update_writes_only_those_fields_of_those_rows(holding):
    rows = with_latent(counted([count(9)], 6))
    buffer = holding(rows, capacity=5)
    keys, values = torch.tensor([[0, 2], [5, -1]]), torch.tensor([[0.5, 1], [2, np.nan]], requires_grad=True)
    assert buffer.update(keys, latent={"a": values[..., None].expand(2, 2, 2), "b": values}) == 2
    assert buffer.update([3, 3], reward=[7, 8]) == buffer.update(4, latent={"b": 9}) == 1
    rows.latent["a"][[2, 5]], rows.latent["b"][[2, 4, 5]] = torch.tensor([[1.0], [2]]), torch.tensor([1, 9, 2]).byte()
    rows.reward[3] = 8
    assert_same_rows((ReplayBuffer.open(buffer.location) if buffer.location else buffer)[:], rows[1:])


@writable
@pytest.mark.parametrize(
    ("keys", "columns", "error", "message"),
    [
        ([0], {"rewards": [1]}, KeyError, "no field 'rewards'; it has state"),
        ([0, 1], {"action": [1, 0.5]}, ValueError, "'action' is int64, which cannot hold 0.5"),
        ([0], {"latent": {"b": torch.tensor([256])}}, ValueError, "cannot hold 256"),
        ([0, 1], {"latent": {"a": torch.ones(2)}}, ValueError, r"these keys need \(2, 2\)"),
        ([0, 3], {}, KeyError, "key 3 is no row's"),
        ([0.5], {}, ValueError, "keys"),
        (torch.tensor([True, False]), {}, TypeError, "not a mask"),
        ([2**56], {}, KeyError, "is a Mixture's"),
    ],
)
def test_a_bad_update_changes_nothing(holding, keys, columns, error, message):
    rows = with_latent(counted([count(9)], 3))
    buffer = holding(rows)
    with pytest.raises(error, match=message):
        buffer.update(keys, total_reward=99, **columns)
    assert_same_rows(buffer[:], rows)


def test_frames_cannot_be_updated_nor_can_a_read_only_handle_write(tmp_path):
    buffer = ReplayBuffer(3, tmp_path, frames="compress")
    buffer.extend(counted([count(3)], 3))
    with pytest.raises(StorageError, match="rows share it"):
        buffer.update([0], state=[[1.0]])
    for write in (lambda reader: reader.update([0], reward=[1]), ReplayBuffer.clear):
        with pytest.raises(StorageError, match="read-only"):
            write(ReplayBuffer.open(tmp_path))


@writable
def test_only_an_update_that_moves_rows_between_episodes_is_indexed_again(holding):
    writer = holding(counted([count(3)], 3), SequenceSampler(3, pad=True, base=At(0)))
    reader = ReplayBuffer.open(writer.location, sampler=writer.sampler) if writer.location else writer
    reader.sample(1)
    index = reader._ring.episode_index
    writer.update([1], reward=[7])
    assert reader.sample(1).reward.tolist() == [[1, 7, 3]] and len(reader.episodes()) == 1
    assert reader._ring.episode_index is index
    writer.update([2], episode_id=[5])
    assert reader.sample(1).reward.tolist() == [[1, 7, 0]] and len(reader.episodes()) == 2


@pytest.mark.parametrize("seed", range(3))
def test_the_index_is_the_same_for_other_dtypes_and_for_wide_rows(seed):
    rows, found = mixed_rows(np.random.default_rng(seed)), []
    for form in (rows, rows.replace(step_n=rows.step_n.short()), rows.replace(wide=torch.zeros(len(rows), 300))):
        buffer = ReplayBuffer(60, sampler=SequenceSampler(4, before=2, cross_episodes=True), seed=0)
        buffer.extend(form)
        found.append(buffer.sample(99).sample_key.tolist())
    assert found[0] == found[1] == found[2]


def test_the_index_reads_each_row_once(monkeypatch):
    buffer, read = ReplayBuffer(500, sampler=NStepSampler(1)), []
    ring = buffer.open_ring()
    read_fields = ring.read_fields
    monkeypatch.setattr(ring, "read_fields", lambda keys, fields: read.extend(keys) or read_fields(keys, fields))
    for _ in vector_stepper([count(2)] * 5, 200).sink(buffer):
        buffer.sample(1)
    assert read == list(range(1000))


@writable
@pytest.mark.parametrize("sampler", [PrioritizedSampler, EpochSampler, lambda: SequenceSampler(2)])
def test_clear(holding, sampler):
    rows = counted([count(9)], 6)
    buffer = holding(rows[:4], sampler(), capacity=3)
    other = ReplayBuffer.open(buffer.location) if buffer.location else buffer
    buffer.sample(1), other.sample(1)
    buffer.clear()
    for handle in (buffer, other, pickle.loads(pickle.dumps(buffer))):
        assert (len(handle), handle.total_added, handle.fields, len(handle.episodes())) == (0, 4, rows.fields, 0)
        with pytest.raises(NothingToSample):
            handle.sample(1)
    buffer.extend(rows[4:])
    assert buffer.sample(50).sample_key.unique().tolist() == [4, 5] and states(other[:]) == [4, 5]


def test_clearing_gives_frames_back(tmp_path):
    buffer = ReplayBuffer(200, tmp_path, frames="dedupe")
    buffer.extend({"state": np.random.default_rng(0).random((200, 2, 256))})
    assert len(list(tmp_path.glob("*.frames-*"))) > 50
    buffer.clear()
    buffer.close()
    assert len(list(tmp_path.glob("*.frames-*"))) <= 1 and len(ReplayBuffer.open(tmp_path)) == 0


def test_stats(holding, monkeypatch):
    monkeypatch.setattr("fastrl_lite.buffers.blocks.CHUNK_BYTES", 700)
    rows = counted([count(9)], 30)
    far = np.random.default_rng(0).normal(1e9, [1e-3, 5], (30, 2))
    buffer = holding(rows.replace(nest={"far": far, "flag": rows.truncated}))
    mean, deviation = buffer.stats("nest")
    torch.testing.assert_close(deviation["far"], torch.tensor(far.std(0)), rtol=1e-3, atol=0)
    torch.testing.assert_close((mean["flag"], deviation["flag"]), (torch.tensor(0.1), torch.tensor(0.3)))
    torch.testing.assert_close(buffer.stats("state"), (rows.state.mean(0), rows.state.std(0, correction=0)))
    with pytest.raises(KeyError, match="no field 'nests'"):
        buffer.stats("nests")


@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_episodes_from_the_index_are_those_of_a_scan(seed, merges, monkeypatch):
    rng = np.random.default_rng(seed)
    rows = mixed_rows(rng)
    rows = collect(vector_stepper([count([4, 1, 6], "both")] * 3, 30).nstep(3).firstlast()) if merges else rows
    buffer = ReplayBuffer(70)
    for part in (rows[:60], rows[45:60], rows[rng.permutation(len(rows))[:9]], rows[60:]):  # repeated, and out of order
        buffer.extend(part)
        assert buffer.read_stops(["step_n"]) is not None
        found = buffer.episodes()
        with monkeypatch.context() as patch:
            patch.setattr(ReplayBuffer, "read_stops", lambda buffer, fields: None)
            pd.testing.assert_frame_equal(found, buffer.episodes())


def test_a_sampler_reads_values_and_not_their_stored_bytes():
    seen = []

    class Looking(At):
        def draw(self, rows, batch_size, rng):
            seen.extend(column.tolist() for column in rows.columns(np.arange(2), "score", "name"))
            return super().draw(rows, batch_size, rng)

    buffer = ReplayBuffer(2, sampler=Looking(0))
    buffer.extend({"score": torch.tensor([0.5, -3]).bfloat16(), "name": ["a", "é"]})
    buffer.sample(1)
    assert seen == [[0.5, -3], ["a", "é"]]


def test_a_read_only_handle_writes_no_notes(tmp_path):
    with ReplayBuffer(2, tmp_path) as buffer, ReplayBuffer.open(tmp_path) as reader:
        with pytest.raises(StorageError, match="read-only"):
            reader.write_notes({"gamma": 0.5})
        assert buffer.read_notes() == {}
