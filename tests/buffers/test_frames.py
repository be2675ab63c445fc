import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Count, assert_same_rows, collect, single_stepper, vector_stepper

from fastrl_lite import ReplayBuffer, SequenceSampler, StepBatch, StorageError, VectorStepper, data_loader

pytestmark = pytest.mark.parametrize("frames", ["dedupe", "compress"])
local = pytest.mark.parametrize("make_buffer", ["memory", "shared", "memmap"], indirect=True)


def stacked(lengths):
    return gym.wrappers.FrameStackObservation(Count(lengths), 4)


def noisy():
    space = gym.spaces.Box(0, 255, (32, 32), np.uint8)
    env = gym.wrappers.TransformObservation(
        Count(50), lambda obs: env.np_random.integers(256, size=(32, 32), dtype=np.uint8), space
    )
    return gym.wrappers.FrameStackObservation(env, 4)


def size_of(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


@local
@pytest.mark.parametrize("stepper", [single_stepper, vector_stepper])
def test_short_episodes_and_restarts_across_the_wrap(make_buffer, frames, stepper):
    buffer, plain = make_buffer(9, frames=frames), ReplayBuffer(9)
    for envs, steps in (([[5]], 2), ([[5, 1, 5]], 22), ([[5, 1, 5], [2]], 9)):
        for _ in (
            stepper([functools.partial(stacked, env) for env in envs], steps)
            .nstep(3)
            .firstlast()
            .sink(buffer)
            .sink(plain)
        ):
            assert_same_rows(buffer[:], plain[:])
    assert buffer["state"].equal(plain["state"]) and buffer[-1] == plain[-1]
    with pytest.raises(StorageError, match="assignment"):
        buffer[0] = buffer[1]


@pytest.mark.parametrize("seed", range(6))
def test_any_rows_come_back_exactly_from_two_writers(tmp_path, frames, seed):
    rng = np.random.default_rng(seed)
    capacity, shape = int(rng.integers(1, 60)), (3, int(rng.integers(20, 400)))
    pool = rng.integers(2**32, size=(int(rng.choice([2, 30, 3000])), shape[1]), dtype=np.uint32).view(np.float32)
    writers, plain = (
        [ReplayBuffer(capacity, tmp_path, frames=frames), ReplayBuffer(capacity, tmp_path)],
        ReplayBuffer(capacity),
    )
    reader = ReplayBuffer.open(tmp_path)
    for size in rng.integers(1, 40, 40):
        observed = [
            {"pixels": pool[rng.integers(len(pool), size=(size, 3))], "x": rng.random((size, 2))} for _ in range(2)
        ]
        rows = StepBatch({"state": observed[0], "next_state": observed[1], "i": np.arange(size)})
        writers[rng.integers(2)].extend(rows)
        plain.extend(rows)
        assert_same_rows(reader[:], plain[:])
    reader.save(tmp_path / "snapshot")
    copy = ReplayBuffer.from_state_dict(reader.state_dict())
    for other in (ReplayBuffer.open(tmp_path / "snapshot", read_only=False), pickle.loads(pickle.dumps(copy)), copy):
        assert_same_rows(other[:], plain[:])
        other.extend(rows[:1])
        assert_same_rows(other[:], StepBatch.cat([plain[:], rows[:1]])[-capacity:])


def test_workers_share_frames_and_evicted_ones_give_their_space_back(tmp_path, frames):
    buffer = ReplayBuffer(2000, tmp_path, frames=frames)
    pipe = VectorStepper([noisy] * 4, seed=0, n=8000).nstep(3).firstlast().sink(buffer)
    rows = collect(data_loader(pipe, 2))
    assert size_of(tmp_path) < 2000 * 1024 * 1.3  # eight frames a row, if nothing were shared
    by_step = {key: at for at, key in enumerate(zip(rows.episode_id.tolist(), rows.step_n.tolist()))}
    kept = buffer[:]
    assert_same_rows(kept, rows[[by_step[key] for key in zip(kept.episode_id.tolist(), kept.step_n.tolist())]])
    for _ in range(21):
        buffer.extend(rows[[0] * 100])
    assert size_of(tmp_path) < 2000 * 1024 * 0.2


def test_padded_sequences(frames):
    buffer, plain = (
        ReplayBuffer(20, frames=mode, sampler=SequenceSampler(3, pad=True), seed=0) for mode in (frames, None)
    )
    VectorStepper([noisy] * 2, n=30).sink(buffer).sink(plain).run()
    assert_same_rows(buffer.sample(40), plain.sample(40))


@pytest.mark.parametrize("damage", ["remove", "cut"])
def test_a_lost_segment_is_named(tmp_path, frames, damage):
    with ReplayBuffer(100, tmp_path, frames=frames) as buffer:
        VectorStepper([noisy], n=50).sink(buffer).run()
    path = sorted(tmp_path.glob("*.frames-*"))[2]
    path.unlink() if damage == "remove" else path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(StorageError, match=path.name):
        ReplayBuffer.open(tmp_path)


def test_where_frames_do_not_apply(tmp_path, frames):
    with pytest.raises(ValueError, match="'state'"):
        ReplayBuffer(4, frames=frames).add({"pixels": np.zeros((4, 4))})
    with pytest.raises(ValueError, match="local"):
        ReplayBuffer(4, "redis://127.0.0.1:1", frames=frames)
    ReplayBuffer(4, tmp_path)
    with pytest.raises(ValueError, match="frames"):
        ReplayBuffer(4, tmp_path, frames=frames)


def test_a_reader_finds_the_frames_of_a_segment_that_a_killed_append_began(tmp_path, frames):
    stacks = np.random.default_rng(0).integers(256, size=(40, 1, 3000), dtype=np.uint8)
    writer = ReplayBuffer(4, tmp_path, frames=frames)
    writer.extend({"state": stacks[:4]})
    (begun := tmp_path / f"{next(tmp_path.glob('*.cursor')).stem}.frames-9").touch()
    reader = ReplayBuffer.open(tmp_path)
    for stack in stacks[4:10]:
        writer.add({"state": stack})
    assert begun.stat().st_size and np.array_equal(reader["state"], stacks[6:10])
