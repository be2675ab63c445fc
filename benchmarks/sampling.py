"""Sampling from a million rows with 17 observation and 6 action floats, and reading five fields as tensors."""

import contextlib
import functools
import gc
import statistics
from collections.abc import Iterator
from pathlib import Path

import cpprb
import gymnasium as gym
import numpy as np
import torch
from harness import OURS, Result, memmap, race, repeating, result, timed

from fastrl_lite import PrioritizedSampler, ReplayBuffer, SequenceSampler, StepBatch

ROWS, EPISODE = 1_000_000, 1000
LEARNER = ("state", "action", "reward", "next_state", "discount")


def make_rows(count: int) -> StepBatch:
    """Every standard field, as one env would write them."""
    rng, at = np.random.default_rng(0), np.arange(count)
    floats = {"state": (17,), "action": (6,), "next_state": (17,), "reward": (), "total_reward": (), "discount": ()}
    columns = {name: rng.random((count, *shape), np.float32) for name, shape in floats.items()}
    columns |= {"terminated": np.zeros(count, bool), "truncated": at % EPISODE == EPISODE - 1}
    columns |= {"env_id": at * 0, "proc_id": at * 0, "step_n": at % EPISODE + 1}
    columns["next_step_n"] = columns["step_n"] + 1
    return StepBatch(columns | {"episode_n": at // EPISODE + 1, "episode_id": at // EPISODE})


def fill(buffer: ReplayBuffer, rows: StepBatch) -> None:
    for start in range(0, len(rows), 8192):
        buffer.extend(rows[start : start + 8192])
    buffer.flush()  # or the kernel would write it back during the race


def read(batch):
    return [batch[name] for name in LEARNER]


def in_cpprb(kind, rows: StepBatch):
    buffer = kind(ROWS, {name: {"shape": tuple(rows[name].shape[1:]) or 1} for name in LEARNER})
    buffer.add(**{name: rows[name].numpy() for name in LEARNER})
    return buffer


def as_tensors(sample):
    return [torch.from_numpy(sample[name]) for name in LEARNER]


def in_torchrl(rows: StepBatch, fields, **options):
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage
    from torchrl.data import ReplayBuffer as TheirBuffer

    buffer = TheirBuffer(storage=LazyTensorStorage(ROWS), **options)
    buffer.extend(TensorDict({name: rows[name] for name in fields}, [ROWS]))
    return buffer


def uniform() -> Iterator[Result]:
    from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer

    rows = make_rows(ROWS)
    theirs, torchrl = in_cpprb(cpprb.ReplayBuffer, rows), in_torchrl(rows, LEARNER)
    sb3 = SB3Buffer(ROWS, gym.spaces.Box(0, 1, (17,)), gym.spaces.Box(0, 1, (6,)), "cpu")
    for array, name in zip((sb3.observations, sb3.actions, sb3.rewards, sb3.next_observations, sb3.dones), LEARNER):
        array[:, 0] = rows[name].numpy()
    sb3.full = True
    tensors = [rows[name] for name in LEARNER]

    def index_select():
        indices = torch.randint(ROWS, (256,))
        return [tensor.index_select(0, indices) for tensor in tensors]

    with memmap(ROWS) as buffer:
        fill(buffer, rows)
        rivals = {
            OURS: repeating(lambda: read(buffer.sample(256)), 400),
            "cpprb": repeating(lambda: as_tensors(theirs.sample(256)), 400),
            "index_select on plain tensors": repeating(index_select, 400),
            "Stable-Baselines3": repeating(lambda: sb3.sample(256), 400),
            "TorchRL": repeating(lambda: read(torchrl.sample(256)), 200),
        }
        yield from race("sample 256 of 1M", "samples/s", rivals, {"cpprb": 3}, rounds=21)


def prioritized() -> Iterator[Result]:
    rows, priorities = make_rows(ROWS), np.random.default_rng(0).random(256) + 0.1
    theirs = in_cpprb(cpprb.PrioritizedReplayBuffer, rows)

    def with_ours():
        batch = buffer.sample(256)
        buffer.update_priorities(batch.sample_key, priorities)
        return read(batch), batch.sample_weight

    def with_cpprb():
        sample = theirs.sample(256, beta=0.4)
        theirs.update_priorities(sample["indexes"], priorities)
        return as_tensors(sample), torch.from_numpy(sample["weights"])

    with memmap(ROWS, sampler=PrioritizedSampler(0.6, 0.4)) as buffer:
        fill(buffer, rows)
        rivals = {OURS: repeating(with_ours, 400), "cpprb": repeating(with_cpprb, 400)}
        yield from race("prioritized 256 of 1M, and the update", "samples/s", rivals, {"cpprb": 4.5}, rounds=21)


def sequences() -> Iterator[Result]:
    from torchrl.data import SliceSampler

    rows = make_rows(ROWS)
    sampler = SliceSampler(slice_len=64, traj_key="episode_id", cache_values=True, truncated_key=None, init_key=None)
    theirs = in_torchrl(rows, [*LEARNER, "episode_id"], sampler=sampler)
    with memmap(ROWS, sampler=SequenceSampler(64)) as buffer:
        fill(buffer, rows)
        rivals = {
            OURS: repeating(lambda: read(buffer.sample(32)), 200),
            "TorchRL": repeating(lambda: read(theirs.sample(32 * 64)), 100),
        }
        yield from race("32 sequences of 64 from 1M", "samples/s", rivals, {"TorchRL": 3}, rounds=21)


def scaling() -> Iterator[Result]:
    """The cost of a row in a ring of ten million, over that in a ring of one million. Rows are CartPole's size."""
    chunk = make_rows(10_000)
    chunk = chunk.replace(state=chunk.state[:, :4], next_state=chunk.next_state[:, :4], action=chunk.step_n)
    chunk = StepBatch.from_rows(chunk.to_rows())

    def private_bytes() -> int:
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

    def measure(count: int, rings: int) -> tuple[float, float, float]:
        """Both sizes fill the same amount of memory, since pages that were just freed come sooner than new ones."""
        before = private_bytes()
        with contextlib.ExitStack() as stack:
            buffers = [stack.enter_context(memmap(count)) for _ in range(rings)]
            appends = [functools.partial(buffer.extend, chunk) for buffer in buffers] * (count // len(chunk))
            appending = 1 / timed(lambda: [append() for append in appends], count * rings)
            buffer = buffers[0]
            stored = sum(path.stat().st_size for path in Path(buffer.location).iterdir()) * rings
            for each in buffers:
                each.flush()
            for _ in range(count // 2000):  # maps the pages
                buffer.sample(256)
            sampling = 1 / statistics.median(repeating(lambda: read(buffer.sample(256)), 400)() for _ in range(9))
            return appending, sampling, (stored + max(0, private_bytes() - before)) / count / rings

    def gather_seconds(count: int) -> float:
        table, rng = np.ones((count, chunk.to_rows().schema.row_bytes), np.uint8), np.random.default_rng(0)
        return 1 / statistics.median(
            repeating(lambda: table.take(rng.integers(0, count, 256), 0), 400)() for _ in range(9)
        )

    gc.freeze()
    rounds = [np.divide(measure(10 * ROWS, 1), measure(ROWS, 10)) for _ in range(3)]
    for work, ratio in zip(("time to append", "time to sample", "disk and memory"), np.median(rounds, axis=0)):
        yield result(f"{work}, a row of 10M", "a row of 1M", float(ratio), at_most=1.2)
    yield result(
        "time for NumPy's `take`, a row of 10M", "a row of 1M", gather_seconds(10 * ROWS) / gather_seconds(ROWS)
    )
