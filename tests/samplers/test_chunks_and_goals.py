"""ChunkSampler and GoalSampler, against a loop over the rows."""

import pickle

import numpy as np
import pytest
import torch
from replay_parts import At, counted, mixed_rows, robot_rows, states
from toy_envs import collect, count, vector_stepper

from fastrl_lite import (
    ChunkSampler,
    EpochSampler,
    GoalSampler,
    Mixture,
    PrioritizedSampler,
    ReplayBuffer,
    SampleReader,
    StepBatch,
    data_loader,
)

SAMPLERS = {
    "chunk": lambda **base: ChunkSampler({"state": [-1, 0], "action": range(3)}, **base),
    "goal": lambda **base: GoalSampler(0.7, current=0.25, future=0.5, random=0.25, **base),
}
each_sampler = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)


def stretch_around(rows, anchor):
    """The positions of the rows that reach the anchor with no gap, by their steps from it."""
    ids, steps = rows.episode_id.tolist(), rows.step_n.tolist()
    episode = {steps[at] - steps[anchor]: at for at in range(len(rows)) if ids[at] == ids[anchor]}
    first = next(step for step in range(0, -99, -1) if step - 1 not in episode)
    last = next(step for step in range(99) if step + 1 not in episode)
    return {step: episode[step] for step in range(first, last + 1)}


def nearest(rows, anchors, steps):
    stretches = [stretch_around(rows, anchor) for anchor in anchors]
    positions = [[stretch[np.clip(step, min(stretch), max(stretch))] for step in steps] for stretch in stretches]
    return torch.tensor(positions), [[step not in stretch for step in steps] for stretch in stretches]


def listed(batch):
    return {path: array.tolist() for path, (array, _) in batch.to_arrays().items()}


def test_a_chunk_is_padded_with_the_nearest_row(holding):
    batch = holding(counted([count(3)], 6), ChunkSampler({"state": [-1, 0, 1, 2]}, base=At(1))).sample(1)
    assert states(batch) == [[0, 1, 2, 2]] and batch.state_is_pad.tolist() == [[False, False, False, True]]
    assert batch.step_n.tolist() == [2] and batch.next_state.tolist() == [[2]] and batch.sample_weight.tolist() == [1]


def test_chunks_keep_to_their_episode_among_other_envs_gaps_and_evictions(holding):
    rows, offsets = mixed_rows(np.random.default_rng(0)), {"state": [2, -3, 0, 0, 2**62], "reward": range(-1, 4)}
    buffer = holding(rows, ChunkSampler(offsets, base=At(*range(70))), capacity=70)
    rows, batch = rows[-70:], buffer.sample(70)
    for name, steps in offsets.items():
        positions, is_pad = nearest(rows, range(70), steps)
        assert torch.equal(batch[name], rows[name][positions]) and batch[f"{name}_is_pad"].tolist() == is_pad
    assert torch.equal(batch.next_state, rows.next_state) and torch.equal(
        buffer.get(batch.sample_key).state, rows.state
    )


def test_parts_of_fields_text_and_ragged_values_each_have_their_own_steps(holding):
    rows = robot_rows()
    offsets = {"state.pixels": [-1, 0], "state.arms.1": [1], "action": range(3), "task": [-1, 1], "tokens": [0, 5]}
    batch = holding(rows, ChunkSampler(offsets, base=At(*range(len(rows))))).sample(len(rows))
    at = {name: nearest(rows, range(len(rows)), steps) for name, steps in offsets.items()}
    assert torch.equal(batch.state["pixels"], rows.state["pixels"][at["state.pixels"][0]])
    assert torch.equal(batch.state["arms"][1].int(), rows.state["arms"][1].int()[at["state.arms.1"][0]])
    assert torch.equal(batch.action, rows.action[at["action"][0]])
    assert batch.task == [[rows.task[position] for position in chunk] for chunk in at["task"][0]]
    assert [chunk.tolist() for chunk in batch.tokens] == [rows.tokens[chunk].tolist() for chunk in at["tokens"][0]]
    assert all(batch[f"{name}_is_pad"].tolist() == is_pad for name, (_, is_pad) in at.items())
    assert torch.equal(batch.state["arms"][0], rows.state["arms"][0])
    assert listed(batch.select("next_state")) == listed(rows.select("next_state"))
    assert batch.state["pixels"].is_contiguous() and listed(pickle.loads(pickle.dumps(batch))) == listed(batch)


def test_a_chunk_sees_an_assignment_by_another_handle_in_all_of_its_fields(tmp_path):
    rows = robot_rows()

    class Assigning(At):
        def draw(self, *arguments):
            writer[:] = rows.replace(action=-rows.action, state=rows.next_state)
            return super().draw(*arguments)

    writer = ReplayBuffer(len(rows), tmp_path)
    writer.extend(rows)
    sampler = ChunkSampler({"state": [0, 1], "action": [0]}, base=Assigning(0))
    batch = ReplayBuffer.open(tmp_path, sampler=sampler).sample(1)
    assert torch.equal(batch.state["pixels"][0], rows.next_state["pixels"][:2])
    assert torch.equal(batch.action[0], -rows.action[:1]) and batch.task == rows.task[:1]


def test_a_future_goal_may_be_the_final_observation(holding):
    sampler = GoalSampler(0.5, current=0, future=1, random=0, base=At(1))
    batch = holding(counted([count(3)], 6), sampler).sample(100)
    assert set(zip(batch.goal[:, 0].tolist(), batch.goal_steps.tolist())) == {(2, 1), (3, 2)}
    assert set(states(batch)) == {1}


@pytest.mark.parametrize("has_next_state", [True, False])
def test_goals_keep_to_their_episode_among_other_envs_gaps_and_evictions(holding, has_next_state):
    rows = mixed_rows(np.random.default_rng(1))
    sampler = SAMPLERS["goal"](base=At(*range(70)))
    batch = holding(rows if has_next_state else rows.drop("next_state"), sampler, capacity=70).sample(700)
    rows = rows[-70:]
    stretches = [stretch_around(rows, anchor) for anchor in range(70)] * 10
    for stretch, goal, steps in zip(stretches, batch.goal, batch.goal_steps.tolist()):
        if steps == -1:
            assert goal in rows.state
        else:
            assert goal == (
                rows.next_state[stretch[steps - 1]] if steps and has_next_state else rows.state[stretch[steps]]
            )
    assert len(batch.goal[batch.goal_steps == -1].unique()) > 50 and batch.goal_steps.max() > 3


def test_goals_come_in_their_shares_and_at_geometric_distances():
    buffer = ReplayBuffer(1000, sampler=GoalSampler(0.9, base=At(0)), seed=0)
    buffer.extend({"state": np.arange(1000), "episode_id": np.zeros(1000, int), "step_n": np.arange(1, 1001)})
    steps = buffer.sample(50_000).goal_steps.numpy()
    assert [np.mean(steps == 0), np.mean(steps > 0), np.mean(steps < 0)] == pytest.approx([0.2, 0.5, 0.3], abs=0.01)
    assert steps[steps > 0].mean() == pytest.approx(10, 0.03) and np.mean(steps == 1) == pytest.approx(0.05, 0.1)
    for gamma, expected in ((0, 1), (1, 999)):
        view = buffer.view([0], sampler=GoalSampler(gamma, current=0, future=1, random=0, base=At(0)))
        assert view.sample(9).goal.tolist() == [expected] * 9


def test_a_goal_has_the_parts_of_the_state_that_were_asked_for(holding):
    rows = robot_rows()
    rows = rows.replace(
        **{name: rows[name] | {"note": [f"{name} {at}" for at in range(12)]} for name in ("state", "next_state")}
    )
    buffer = holding(rows, GoalSampler(1, current=0, future=1, random=0, base=At(0, 5)))
    assert listed(StepBatch(buffer.sample(2, "action").goal)) == listed(StepBatch(rows[3:8:4].next_state))
    batch = buffer.sample(2, ["state.pixels"])
    assert list(batch.goal) == ["pixels"] and torch.equal(batch.goal["pixels"], rows.next_state["pixels"][[3, 7]])
    assert batch.fields == ("state", "goal", "goal_steps", "sample_key", "sample_weight")
    current = buffer.view(rows.episode_id, sampler=GoalSampler(current=1, future=0, random=0)).sample(5)
    assert listed(StepBatch(current.goal)) == listed(StepBatch(current.state))


@each_sampler
def test_it_is_stored_with_its_base_and_its_priorities(tmp_path, make):
    with ReplayBuffer(12, tmp_path, sampler=make(base=PrioritizedSampler(alpha=1))) as buffer:
        buffer.extend(robot_rows())
        buffer.update_priorities(np.arange(12), 1e12 * (np.arange(12) == 5))
    reopened = ReplayBuffer.open(tmp_path)
    assert repr(reopened.sampler) == repr(buffer.sampler) and reopened.sample(9).sample_key.tolist() == [5] * 9


@each_sampler
@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_in_workers_has_each_anchor_once_and_resumes_exactly(tmp_path, make, workers):
    with ReplayBuffer(12, tmp_path) as buffer:
        buffer.extend(robot_rows())

    def build():
        buffer = ReplayBuffer.open(tmp_path, sampler=make(base=EpochSampler()), seed=0)
        return data_loader(SampleReader(buffer, 2, fields=["state.pixels", "task"]), num_workers=workers)

    loader, resumed = build(), build()
    batches = iter(loader)
    before = [next(batches) for _ in range(2)]
    resumed.load_state_dict(loader.state_dict())
    after = list(batches)
    assert list(map(listed, resumed)) == list(map(listed, after))
    assert sorted(StepBatch.cat(before + after).sample_key.tolist()) == list(range(12))
    assert "action" not in after[0] and list(after[0].state) == ["pixels"]


@each_sampler
def test_a_mixture_keeps_the_added_fields_with_their_rows(make):
    rows = counted([count(4)], 12)
    buffers = [ReplayBuffer(12, sampler=make(), seed=seed) for seed in range(2)]
    buffers[0].extend(rows)
    buffers[1].extend(rows.replace(state=rows.state.double() + 1000, next_state=rows.next_state.double() + 1000))
    batch = Mixture(buffers, [1, 1]).sample(200, ["state", "step_n"])
    assert batch.state.dtype is torch.float32 and "action" not in batch and "action_is_pad" not in batch
    if "goal" in batch:
        is_own = batch.goal_steps >= 0
        assert torch.equal((batch.goal - batch.state)[is_own, 0].long(), batch.goal_steps[is_own])
    else:
        assert torch.equal(batch.state_is_pad[:, 0], batch.step_n == 1)
        assert torch.equal(batch.state_is_pad[:, 0], batch.state[:, 0, 0] == batch.state[:, 1, 0])
    assert torch.equal(batch.state.flatten(1)[:, 0] >= 1000, batch.sample_source == 1)
    for other in (None, ChunkSampler({"state": [0], "action": range(3)})):
        with pytest.raises(ValueError, match="samplers of a mixture"):
            Mixture([buffers[0], ReplayBuffer(1, sampler=other)], [1, 1])


@pytest.mark.parametrize(
    "offsets", [["state"], {}, {0: [0]}, {"a": 3}, {"a": []}, {"a": [0.5]}, {"a": [True]}, {"a": "01"}, {"a": [2**63]}]
)
def test_bad_offsets_are_refused(offsets):
    with pytest.raises((TypeError, ValueError), match="offsets"):
        ChunkSampler(offsets)


def test_rows_and_arguments_that_cannot_give_a_right_sample_are_refused():
    def sample(rows, sampler, fields=None):
        buffer = ReplayBuffer(99, sampler=sampler)
        buffer.extend(rows)
        return buffer.sample(1, fields)

    rows, merged = robot_rows(), collect(vector_stepper([count(5)], 10).nstep(2).firstlast(0.5))
    with_goal = rows.replace(goal=rows.action, action_is_pad=rows.action)
    for refused, sampler, named in [
        (rows, ChunkSampler({"state.pixel": [0]}), "offsets names 'state.pixel'"),
        (rows, ChunkSampler({"state": [0], "state.pixels": [1]}), "twice"),
        (rows.drop("step_n"), SAMPLERS["chunk"](), "step_n"),
        (merged, SAMPLERS["chunk"](), "next_step_n"),
        (with_goal, SAMPLERS["chunk"](), "fields="),
        (merged, GoalSampler(), "next_step_n"),
        (rows.drop("state"), GoalSampler(), "'state'"),
        (rows.replace(next_state=rows.action), GoalSampler(), "next_state.pixels"),
        (with_goal, GoalSampler(), "fields="),
    ]:
        with pytest.raises(ValueError, match=named):
            sample(refused, sampler)
    assert "pixels" in sample(with_goal, GoalSampler(), ["action"]).goal
    with pytest.raises(ValueError, match="current, future and random"):
        GoalSampler(future=1)
