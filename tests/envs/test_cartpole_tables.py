"""Seeded CartPole runs, against the figures that fastrl published for its own GymStepper."""

import collections

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from toy_envs import env_source

import fastrl_lite.datapipes as dp
from fastrl_lite import AgentBase, AgentHead, GymStepper, GymTransformBlock, find_dp, traverse

THREE = ["CartPole-v1"] * 3


def rounded(tensor):
    return [round(value, 4) for value in tensor.flatten().tolist()]


class Always(dp.iter.IterDataPipe):
    def __init__(self, source_datapipe, answer):
        self.source_datapipe, self.answer = source_datapipe, answer
        self.base = find_dp(traverse(source_datapipe), AgentBase)

    def __iter__(self):
        for _ in self.source_datapipe:
            yield self.answer


@pytest.mark.parametrize("answer", [1, [1]])
def test_a_constant_agent(answer):
    steps = list(GymStepper(env_source(THREE), AgentHead(Always(AgentBase(None, []), answer)), seed=0).header(10))
    frame = pd.DataFrame(steps)
    assert rounded(frame.state[2]) == [0.0137, -0.0230, -0.0459, -0.0483]
    assert rounded(frame.next_state[3]) == [0.0167, 0.3685, -0.0540, -0.6622]
    assert rounded(frame.next_state[9]) == [0.0353, 0.7603, -0.0866, -1.2844]
    assert {(step.action.item(), step.action.dtype) for step in steps} == {(1, torch.int64)}


def test_random_actions_and_then_workers_go_on_from_the_parent():
    pipe = GymStepper(env_source(THREE), seed=0)
    steps = list(pipe.header(10))
    assert [int(step.action) for step in steps] == [1] * 9 + [0]
    assert rounded(steps[9].next_state) == [0.0353, 0.3702, -0.0866, -0.7006]
    later = {(int(s.env_id), int(s.step_n)): s for s, _ in zip(DataLoader(pipe, num_workers=2), range(10))}
    assert len(later) == 10 and min(later) == (0, 5) and {(1, 4), (2, 4)} < set(later)
    assert later[0, 5].state.shape == (1, 4)
    assert rounded(later[0, 5].next_state) == [0.0427, 0.1763, -0.1007, -0.4364]


@pytest.mark.parametrize(("cycles", "synchronized"), [(54, False), (57, True)])
def test_nine_equal_episodes(cycles, synchronized):
    steps = list(GymStepper(env_source(THREE, cycles), seed=0, synchronized_reset=synchronized))
    assert len(steps) == 162 and sum(step.terminated for step in steps) == 9
    states = collections.defaultdict(list)
    for step in steps:
        states[int(step.step_n)].append(tuple(step.state.tolist()))
    assert [(len(group), len(set(group))) for group in states.values()] == [(9, 1)] * 18
    assert len({group[0] for group in states.values()}) == 18
    assert rounded(steps[110].state) == [0.0137, -0.0230, -0.0459, -0.0483]
    assert rounded(steps[160].state) == [0.0480, 0.9737, -0.1904, -2.0066]
    assert [int(steps[160][name]) for name in ("terminated", "env_id", "episode_n", "step_n")] == [1, 1, 3, 18]


@pytest.mark.parametrize("synchronized", [True, False])
def test_finished_envs_wait_only_when_synchronized(synchronized):
    pipe = GymStepper(env_source(THREE * 3, 180), seed=0, seed_mode="distinct", synchronized_reset=synchronized)
    episodes = [int(step.episode_n) for step in pipe]
    assert max(episodes) > 1 and (episodes == sorted(episodes)) == synchronized


@pytest.mark.parametrize(
    ("options", "rewards"),
    [
        ({"nsteps": 2, "nskips": 2, "accumulate": False}, {1.99, 1}),
        ({"nsteps": 2, "nskips": 2}, {3.9404, 2.9701, 1.99, 1}),
        ({}, {1}),
        ({"nsteps": 2}, {1.99, 1}),
    ],
)
def test_the_block(options, rewards):
    batches = list(GymTransformBlock(None, seed=0, firstlast=True, bs=1, n=100, **options)(THREE))
    frame = pd.DataFrame([batch[0] for batch in batches])
    assert len(frame) == 100 and {round(float(reward), 4) for reward in frame.reward} == rewards
