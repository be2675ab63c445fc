"""Text and ragged arrays in every back end, and under every sampler."""

import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from processes import running
from ragged_rows import episode, three_rows, varied

from fastrl_lite import (
    EpochSampler,
    HindsightSampler,
    Mixture,
    NStepSampler,
    PrioritizedSampler,
    Ragged,
    ReplayBuffer,
    SequenceSampler,
    StepBatch,
    StorageError,
)
from fastrl_lite.datapipes.iter import IterableWrapper


def test_a_ring_of_two(make_buffer):
    buffer = make_buffer(2)
    buffer.extend(three_rows())
    assert buffer["text"] == ["é\n", "a\0b"] and buffer["tokens"].tolist() == [[], [2, 3, 4]]
    assert buffer[:].pad().tokens.tolist() == [[0, 0, 0], [2, 3, 4]]
    buffer.add({"text": "\0", "tokens": [7, 8]})
    buffer.extend({"text": np.array(["x"]), "tokens": torch.tensor([[5]])})
    assert buffer["text"] == ["\0", "x"] and buffer["tokens"].tolist() == [[7, 8], [5]]


@pytest.mark.parametrize("seed", range(2))
def test_a_wrapping_ring_agrees_with_a_list(make_buffer, seed, tmp_path):
    rng, supply = np.random.default_rng(seed), list(varied(60))
    capacity = int(rng.integers(1, 30))
    buffer, model, total = make_buffer(capacity), [], 0
    for _ in range(60):
        rows = [supply[n] for n in rng.integers(0, 60, rng.choice([1, 3, 40], p=[0.4, 0.5, 0.1]))]
        at = int(rng.integers(max(1, len(model))))
        action = rng.choice(["extend", "add", "assign", "update", "clear"], p=[0.4, 0.2, 0.15, 0.2, 0.05])
        if action in ("extend", "add") or not model:
            rows = rows[:1] if action == "add" else rows
            buffer.add(rows[0]) if action == "add" else buffer.extend(rows)
            model, total = (model + rows)[-capacity:], total + len(rows)
        elif action == "assign":
            buffer[at] = model[at] = rows[0]
        elif action == "update":
            buffer.update([total - len(model) + at], points=Ragged([rows[0].points]), state={"mission": ["new"]})
            model[at] = model[at].replace(points=rows[0].points, state=model[at].state | {"mission": "new"})
        else:
            buffer.clear()
            model = []
        assert list(buffer[:]) == model
    buffer.save(tmp_path / "snapshot")
    assert list(ReplayBuffer.open(tmp_path / "snapshot")[:]) == model
    torch.save(buffer.state_dict(), tmp_path / "state.pt")
    assert list(ReplayBuffer.from_state_dict(torch.load(tmp_path / "state.pt"))[:]) == model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": ["a", "\ud800"]}, "row 1 of field 'text' cannot be stored as UTF-8"),
        ({"text": ["a", None]}, "row 1 of field 'text' is of type NoneType"),
        ({"text": ["a", b"b"]}, "row 1 of field 'text' is of type bytes"),
        ({"text": ["a", "b" * (64 << 20) + "c"]}, "row 1 of field 'text' has 67,108,865 bytes, past the limit"),
        ({"tokens": [[1], np.ones(1, np.float32)]}, r"row 1 of field 'tokens' is float32\[1\], where int64\[\*\]"),
        ({"tokens": [[1], [[1, 2]]]}, r"row 1 of field 'tokens' is int64\[1, 2\]"),
        ({"tokens": Ragged([[], [0.5]])}, r"row 1 of field 'tokens' is float32\[\*\]"),
        ({"tokens": [[1], "a"]}, "row 1: field 'tokens' holds text"),
    ],
    ids=range(8),
)
def test_a_bad_value_is_named_and_stores_nothing(make_buffer, changes, message):
    buffer = make_buffer(4)
    buffer.extend(three_rows())
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.extend({"text": ["a", "b"], "tokens": [[1], [2]]} | changes)
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.update([0, 1], **changes)
    assert list(buffer[:]) == list(three_rows())


def test_raggedness_is_never_guessed(make_buffer):
    buffer = make_buffer(4)
    buffer.add({"tokens": [1, 2]})
    with pytest.raises(ValueError, match=r"'tokens' has shape \(3,\).*Ragged"):
        buffer.add({"tokens": [1, 2, 3]})
    with pytest.raises(ValueError, match=r"field 'tokens' is int64\[\*\], where int64\[2\]"):
        buffer.extend({"tokens": Ragged([[1, 2]])})


def with_pictures(rows):
    """So that `frames=` has a stack to share."""
    pixels = rows.step_n[:, None, None].expand(-1, 2, 64).to(torch.uint8)
    return rows.replace(state=rows.state | {"pixels": pixels}, next_state=rows.next_state | {"pixels": pixels + 1})


def episodes():
    return with_pictures(StepBatch.cat([episode(5, 1), episode(4, 2)]))


@pytest.mark.parametrize("sampler", [lambda: None, PrioritizedSampler, EpochSampler])
def test_draws_and_keys(holding, sampler):
    buffer = holding(episodes(), sampler())
    batch = buffer.sample(9)
    expected = episodes()[(batch.episode_id - 1) * 5 + batch.step_n - 1]
    assert list(batch.select(*expected.fields)) == list(expected) == list(buffer.get(batch.sample_key))
    assert buffer.get([-1, int(batch.sample_key[0])], ["action"]).action == ["", batch.action[0]]


def test_sequences(holding):
    batch = holding(episodes(), SequenceSampler(3, pad=True)).sample(30)
    steps = torch.where(batch.sample_mask, batch.step_n, 0)
    assert not batch.sample_mask.all() and torch.equal(batch.state["tokens"].lengths, steps)
    assert batch.action == [[f"act {n}" if n else "" for n in run] for run in steps.tolist()]


def test_steps_that_are_merged_as_they_are_drawn(holding):
    merged = StepBatch.cat(IterableWrapper([episodes()]).nstep(3).firstlast(0.5))
    batch = holding(episodes(), NStepSampler(3, 0.5)).sample(30)
    expected = merged[(batch.episode_id - 1) * 5 + batch.step_n - 1]
    assert list(batch.select(*expected.fields)) == list(expected)


def test_hindsight(holding):
    rows = episodes()
    goals = {"achieved_goal": rows.step_n[:, None], "desired_goal": torch.zeros(9, 1, dtype=torch.int64)}
    rows = rows.replace(state=rows.state | goals, next_state=rows.next_state | goals, next_said=rows.action)

    def compute_reward(achieved, desired, info):
        return np.array([int(said.split()[1]) for said in np.ravel(info["said"])]).reshape(achieved.shape[:-1])

    batch = holding(rows, HindsightSampler(compute_reward, None, ratio=1)).sample(20)
    assert batch.state["text"] == [f"step {n}" for n in batch.step_n.tolist()]
    assert batch.reward.tolist() == batch.step_n.tolist()


def test_a_mixture(make_buffer):
    one, other = make_buffer(9), ReplayBuffer(9)
    one.extend(varied(9))
    other.extend(varied(9, 9))
    batch = Mixture([one, other], [1, 1]).sample(20)
    assert list(batch.select(*varied(1).fields)) == list(varied(18)[batch.n])
    unlike = ReplayBuffer(9)
    unlike.extend(varied(9).replace(mask=varied(9).half))
    with pytest.raises(ValueError, match="'mask' must be alike"):
        Mixture([one, unlike], [1, 1]).sample(4)


def test_an_upload(redis_server):
    buffer = ReplayBuffer(20_000)
    buffer.extend({"text": [str(n) * (n % 300) for n in range(20_000)]})  # too many for one command
    assert buffer.to_store(host="127.0.0.1", port=redis_server.port)["text"] == buffer["text"]


def token_rows(rng, count, longest=400):
    lengths = rng.integers(0, longest, count)
    return {"tokens": Ragged.from_values(np.ones(lengths.sum(), np.int64), lengths)}


def overhead(buffer, directory):
    stored = sum(path.stat().st_size for path in directory.glob("*.cells-[0-9]*"))
    return stored / buffer["tokens"].values.nbytes


def test_a_directory_follows_its_live_rows(tmp_path):
    rng, buffer = np.random.default_rng(0), ReplayBuffer(300, tmp_path)
    reader = ReplayBuffer.open(tmp_path)
    for longest in [400] * 100 + [40] * 100:  # then the rows shrink
        buffer.extend(token_rows(rng, 20, longest))
        assert overhead(reader, tmp_path) < 1.5
    for _ in range(150):
        buffer.update(buffer.sample(10).sample_key, **token_rows(rng, 10))
        assert overhead(reader, tmp_path) < 1.5
    assert len(list(tmp_path.iterdir())) < 150
    buffer.clear()
    assert sum(path.stat().st_size for path in tmp_path.glob("*.cells-[0-9]*")) <= 8192
    buffer.delete()
    assert not list(tmp_path.iterdir())


def test_memory_follows_its_live_rows():
    rng, buffer = np.random.default_rng(0), ReplayBuffer(300)
    buffer.extend(token_rows(rng, 20))
    tracemalloc.start()
    try:
        for _ in range(150):
            buffer.extend(token_rows(rng, 20))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1.5 * buffer["tokens"].values.nbytes


def test_updating_a_number_writes_no_text_again(tmp_path):
    buffer = ReplayBuffer(9, tmp_path)
    buffer.extend(varied(9))
    before = {path: path.stat().st_size for path in tmp_path.iterdir()}
    buffer.update(range(9), n=0)
    assert {path: path.stat().st_size for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("make_buffer", ["memmap", "redis"], indirect=True)
def test_readers_see_whole_values_beside_a_writer(make_buffer):
    def rows(numbers):
        return {"n": numbers, "text": [f"{n}," * (n % 900) for n in numbers]}

    def write():
        rng = np.random.default_rng(0)
        while True:
            buffer.extend(rows(rng.integers(0, 10**6, 5).tolist()))
            buffer.update(buffer.sample(5).sample_key, **rows(rng.integers(0, 10**6, 5).tolist()))

    buffer = make_buffer(20)
    buffer.extend(rows([1]))
    with running(write):
        while buffer.total_added < 600:
            batch = buffer.sample(30)
            assert batch.text == rows(batch.n.tolist())["text"]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 10)], ids=["removed", "cut"])
def test_a_damaged_file_is_named(tmp_path, harm):
    with ReplayBuffer(99, tmp_path) as buffer:
        buffer.extend({"text": ["x" * 9000] * 3})
    opened = ReplayBuffer.open(tmp_path)
    harm(path := min(tmp_path.glob("*.cells-[0-9]*")))
    with pytest.raises(StorageError, match=path.name):
        ReplayBuffer.open(tmp_path)
    if path.exists():
        with pytest.raises(StorageError, match=f"row 0 .* cut short in .*{path.name}"):
            opened["text"]


def test_a_ring_that_is_filling_has_few_files(tmp_path):
    buffer = ReplayBuffer(10_000, tmp_path / "buffer")
    for _ in range(200):
        buffer.add({"text": "x" * 5000})
    assert len(list((tmp_path / "buffer").glob("*.cells-*"))) < 30


def test_episodes_are_listed_when_env_id_is_text(make_buffer):
    buffer = make_buffer(9)
    buffer.extend(episode(3, 7).replace(env_id=["maze"] * 3, total_reward=[1.0, 2.0, 3.0]))
    assert buffer.episodes()[["episode_id", "env_id", "length", "return"]].values.tolist() == [[7, 0, 3, 3]]


def test_a_new_handle_goes_on_in_the_newest_file(tmp_path):
    buffer = ReplayBuffer(999, tmp_path / "buffer")
    buffer.extend({"text": ["x" * 5000] * 640})
    files = set((tmp_path / "buffer").iterdir())
    for n in range(10):
        pickle.loads(pickle.dumps(buffer)).add({"text": str(n) * 5000})
    assert len(set((tmp_path / "buffer").iterdir()) - files) <= 1
    assert buffer[-10:].text == [str(n) * 5000 for n in range(10)]
