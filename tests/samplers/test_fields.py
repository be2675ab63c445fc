"""`fields=` gives a part of the very sample that would have come without it, and reads no other wide array."""

import numpy as np
import pytest
import torch
from replay_parts import At, robot_rows
from toy_envs import count, vector_stepper

from fastrl_lite import (
    ChunkSampler,
    GoalSampler,
    HindsightSampler,
    Mixture,
    NStepSampler,
    PrioritizedSampler,
    ReplayBuffer,
    SampleReader,
    SequenceSampler,
    StorageError,
    UniformSampler,
)


def same_joints(achieved, desired, info):
    return (achieved == desired).all(axis=-1).astype(np.float32)


SAMPLERS = {
    "uniform": UniformSampler,
    "prioritized": PrioritizedSampler,
    "own": lambda: At(3, 1),
    "sequence": lambda: SequenceSampler(3, pad=True, before=1),
    "n-step": lambda: NStepSampler(3, 0.5),
    "hindsight": lambda: HindsightSampler(same_joints, None, achieved="joints", desired="target"),
    "chunk": lambda: ChunkSampler({"state": [-1, 0], "action": range(3)}),
    "goal": GoalSampler,
}
each_sampler = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)


def by_name(batch):
    return {".".join(map(str, path)): (array.tolist(), dtype) for path, (array, dtype) in batch.to_arrays().items()}


@each_sampler
def test_it_gives_a_part_of_the_whole_sample(holding, make):
    rows = robot_rows()
    buffer, stored = holding(rows), tuple(by_name(rows))
    for fields in (["state.pixels", "reward"], ["task", "next_state", "state.arms"], ["tokens", "state.target"], []):
        whole, part = (
            buffer.view(rows.episode_id, sampler=make(), seed=0).sample(9, given) for given in (None, fields)
        )
        found, expected = by_name(part), by_name(whole)
        assert found == {name: expected[name] for name in found} and len(part) == 9
        assert [name for name in found if name in stored] == [name for name in stored if name.startswith(tuple(fields))]
        assert all(name in part for name in whole.fields if name.startswith(("sample_", "goal")))
        assert part.merged_gamma == whole.merged_gamma


@each_sampler
@pytest.mark.parametrize("frames", [None, "dedupe"])
def test_a_wide_array_that_is_not_asked_for_is_not_read(tmp_path, make, frames):
    rows = robot_rows()
    rows = rows.replace(next_state=rows.next_state | {"pixels": torch.full_like(rows.state["pixels"], 251)})
    with ReplayBuffer(12, tmp_path, frames=frames) as buffer:
        buffer.extend(rows)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes().replace(bytes([251]) * 64, bytes(64)))
    buffer = ReplayBuffer.open(tmp_path, sampler=make())
    fields = ["state.joints", "task"] if make is GoalSampler else ["state", "next_state.joints", "task", "action"]
    assert len(buffer.sample(30, fields)) == 30
    with pytest.raises(StorageError, match="damaged"):
        buffer.sample(30, [*fields, "next_state.pixels"])


def test_a_chunk_reads_pictures_only_at_their_own_steps(tmp_path):
    rows = robot_rows().drop("next_state")
    with ReplayBuffer(12, tmp_path) as buffer:
        buffer.extend(rows)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes().replace(rows.state["pixels"][3].numpy().tobytes(), bytes(1200)))
    buffer = ReplayBuffer.open(tmp_path, sampler=ChunkSampler({"state": [-1, 0], "action": range(3)}, base=At(1, 3)))
    assert torch.equal(buffer.sample(1).action[0], rows.action[1:4])
    with pytest.raises(StorageError, match="row 3"):
        buffer.sample(2)


def test_compressed_frames_are_read_by_part():
    buffer, rows = ReplayBuffer(12, frames="compress", sampler=At(*range(12))), robot_rows()
    buffer.extend(rows)
    assert torch.equal(buffer.sample(12, "next_state.pixels").next_state["pixels"], rows.next_state["pixels"])


@pytest.mark.parametrize("is_mixture", [False, True])
def test_bad_fields_are_refused(is_mixture):
    buffer, other = ReplayBuffer(12), ReplayBuffer(12)
    buffer.extend(robot_rows())
    other.extend(robot_rows().drop("task"))
    source = Mixture([buffer, other], [1, 0]) if is_mixture else buffer
    assert source.sample(2, iter(["action", "sample_key"])).fields[:2] == ("action", "sample_key")
    for fields, error in [(["state.pixel"], KeyError), (["goal"], KeyError), (["state.arms.0"], ValueError)]:
        with pytest.raises(error, match="fields names"):
            source.sample(2, fields)
    for fields in (3, [3], [["action"]]):
        with pytest.raises(TypeError, match="fields"):
            source.sample(2, fields)
        with pytest.raises(TypeError, match="fields"):
            SampleReader(source, 2, fields=fields)
    if is_mixture:
        with pytest.raises(KeyError, match="'task'"):
            source.sample(2, ["task"])


def test_replay_stores_whole_rows_and_samples_some_fields():
    buffer = ReplayBuffer(99)
    batches = list(vector_stepper([count(3)], 6).sink(buffer).replay(buffer, 2, 1, fields=["reward"]))
    assert {batch.fields for batch in batches} == {("reward", "sample_key")} and "state" in buffer.fields
