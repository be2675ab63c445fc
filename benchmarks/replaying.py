"""The samplers that build around an anchor, on rows of 8 envs with 17 observation and 6 action floats."""

import statistics
import time
from collections.abc import Iterator
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from harness import OURS, Result, memmap, race, repeating, result
from sampling import EPISODE, LEARNER, fill, make_rows, read

from fastrl_lite import (
    HindsightSampler,
    NStepSampler,
    PrioritizedSampler,
    ReplayBuffer,
    SequenceSampler,
    StepBatch,
    VectorStepper,
)

ROWS, ENVS, SB3 = 500_000, 8, "Stable-Baselines3"
STATES, ACTIONS = gym.spaces.Box(0, 1, (17,)), gym.spaces.Box(0, 1, (6,))


def interleaved(count: int, episode: int = EPISODE) -> StepBatch:
    call, env = np.divmod(np.arange(count), ENVS)
    ids = {"env_id": env, "episode_id": env * 10**9 + call // episode, "step_n": call % episode + 1}
    ids["next_step_n"] = ids["step_n"] + 1
    rows = make_rows(count).replace(truncated=call % episode == episode - 1, discount=np.ones(count, np.float32), **ids)
    return StepBatch.from_rows(rows.to_rows())


def n_step() -> Iterator[Result]:
    from stable_baselines3.common.buffers import NStepReplayBuffer

    rows = interleaved(ROWS)
    sb3 = NStepReplayBuffer(ROWS, STATES, ACTIONS, "cpu", ENVS, n_steps=3, gamma=0.99)
    arrays = sb3.observations, sb3.actions, sb3.rewards, sb3.next_observations, sb3.dones, sb3.timeouts
    for array, name in zip(arrays, (*LEARNER[:4], "truncated", "truncated")):
        array[:] = rows[name].reshape(array.shape)
    sb3.full = True
    with memmap(ROWS, sampler=NStepSampler(3)) as buffer:
        fill(buffer, rows)
        rivals = {OURS: repeating(lambda: read(buffer.sample(256)), 200), SB3: repeating(lambda: sb3.sample(256), 200)}
        yield from race("3-step at the draw, 256 of 500,000", "samples/s", rivals, {SB3: 3}, rounds=21)


def goal_reward(achieved: np.ndarray, desired: np.ndarray, info: object) -> np.ndarray:
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def with_goals(rows: StepBatch) -> StepBatch:
    parts = {"observation": slice(17), "achieved_goal": slice(3), "desired_goal": slice(3, 6)}
    states = {name: {key: rows[name][:, at] for key, at in parts.items()} for name in ("state", "next_state")}
    return rows.replace(**states)


def hindsight() -> Iterator[Result]:
    from stable_baselines3.her import HerReplayBuffer

    count, goal = 100_000, gym.spaces.Box(0, 1, (3,))
    rows = with_goals(interleaved(count, episode=50))
    env = SimpleNamespace(env_method=lambda name, *arguments, indices: [goal_reward(*arguments)])
    space = gym.spaces.Dict({"observation": STATES, "achieved_goal": goal, "desired_goal": goal})
    sb3 = HerReplayBuffer(count + ENVS, space, ACTIONS, env, "cpu", ENVS)
    columns = rows.state, rows.next_state, rows.action.numpy(), rows.reward.numpy(), rows.truncated.numpy()
    for start in range(0, count, ENVS):
        call = slice(start, start + ENVS)
        states = ({key: part[call].numpy() for key, part in column.items()} for column in columns[:2])
        sb3.add(*states, *(column[call] for column in columns[2:]), [{}] * ENVS)
    with memmap(count, sampler=HindsightSampler(goal_reward)) as buffer:
        fill(buffer, rows)
        rivals = {OURS: repeating(lambda: read(buffer.sample(256)), 100), SB3: repeating(lambda: sb3.sample(256), 50)}
        yield from race("hindsight, 256 of 100,000", "samples/s", rivals, {SB3: 4}, rounds=15)


def long_episode() -> Iterator[Result]:
    count = 1_000_000
    sampler = HindsightSampler(goal_reward)
    with memmap(count, sampler=sampler) as long, memmap(count, sampler=sampler) as short:
        fill(long, with_goals(make_rows(count).replace(**_one_episode(count))))
        fill(short, with_goals(interleaved(count, episode=50)))
        rivals = {
            OURS: repeating(lambda: read(long.sample(256)), 100),
            "episodes of 50": repeating(lambda: read(short.sample(256)), 100),
        }
        yield from race("hindsight in one episode of 1M steps", "samples/s", rivals, {"episodes of 50": 0.8}, rounds=15)


def _one_episode(count: int) -> dict[str, np.ndarray]:
    at = np.arange(count)
    return {"episode_id": 0 * at, "step_n": at + 1, "next_step_n": at + 2, "truncated": at < 0}


def runs() -> Iterator[Result]:
    rows, priorities = interleaved(ROWS + 80_000), np.random.default_rng(0).random((64, 120))

    def prioritized() -> None:
        batch = buffer.sample(64)
        buffer.update_priorities(batch.sample_key, priorities)
        read(batch)

    with memmap(ROWS, sampler=SequenceSampler(80, before=40, base=PrioritizedSampler())) as buffer:
        fill(buffer, rows[:ROWS])
        uniform = ReplayBuffer.open(buffer.location, sampler=SequenceSampler(120))
        rivals = {OURS: repeating(prioritized, 30), "uniform runs": repeating(lambda: read(uniform.sample(64)), 30)}
        work = "64 prioritized runs of 40 + 80, and the update"
        yield from race(work, "samples/s", rivals, {"uniform runs": 0.8}, rounds=21)

        learner = ReplayBuffer.open(buffer.location, read_only=False, sampler=SequenceSampler(64))
        calls = (rows[start : start + ENVS] for start in range(ROWS, len(rows), ENVS))
        ratios = [_in_turn_over_apart(learner, [next(calls) for _ in range(400)]) for _ in range(21)]
        yield result(
            "append 8 rows and draw 32 runs, in turn", "their time apart", statistics.median(ratios), at_most=1.2
        )


def _in_turn_over_apart(buffer: ReplayBuffer, calls: list[StepBatch]) -> float:
    half = len(calls) // 2
    appending = _seconds(lambda: [buffer.extend(rows) for rows in calls[:half]])
    buffer.sample(32)
    drawing = _seconds(lambda: [len(read(buffer.sample(32))) for _ in range(half)])
    in_turn = _seconds(lambda: [buffer.extend(rows) or len(read(buffer.sample(32))) for rows in calls[half:]])
    return in_turn / (appending + drawing)


def _seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def indexing() -> Iterator[Result]:
    """Each round opens the buffer afresh, so that the index is built again."""
    count = 10_000_000
    with memmap(count) as buffer, VectorStepper("CartPole-v1", num_envs=256, seed=0, n=count) as steps:
        steps.sink(buffer).run()
        buffer.flush()

        def first_draw() -> None:
            ReplayBuffer.open(buffer.location, sampler=SequenceSampler(16)).sample(32)

        def scan() -> None:
            for _ in ReplayBuffer.open(buffer.location).scan(fields=["episode_id", "step_n"]):
                pass

        works = {
            "the first draw of runs": first_draw,
            "episodes()": lambda: ReplayBuffer.open(buffer.location).episodes(),
        }
        for name, work in works.items():
            rivals = {OURS: repeating(work, 1), "one scan of the rows": repeating(scan, 1)}
            for found in race(f"{name}, 10M rows", "", rivals, {}, rounds=3):
                yield {key: value for key, value in found.items() if key not in ("ours", "theirs", "unit")}
