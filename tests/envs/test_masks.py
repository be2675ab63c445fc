"""An action mask binds every action that the library chooses."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from stepping import KINDS, make_stepper
from toy_envs import collect
from toy_games import Visits

from fastrl_lite import (
    AgentBase,
    AgentHead,
    ArgMaxer,
    EpsilonSelector,
    SimpleModelRunner,
    StepBatch,
    StepFieldSelector,
    VectorStepper,
)

CHOICES = gym.spaces.Discrete(5, start=2)


class Masked(gym.Env):
    """Step t allows the choices t and t + 2 of each five, and an episode's last observation allows none."""

    def __init__(self, in_info=False, action_space=CHOICES, entries=5):
        self.in_info, self.action_space, self.entries = in_info, action_space, entries
        self.observation_space = gym.spaces.Discrete(9)
        if not in_info:
            self.observation_space = gym.spaces.Dict(
                t=self.observation_space, action_mask=gym.spaces.MultiBinary(entries)
            )

    def observe(self):
        mask = (np.isin((np.arange(self.entries) - self.t) % 5, (0, 2)) & (self.t < 4)).astype(np.int8)
        return (self.t, {"action_mask": mask}) if self.in_info else ({"t": self.t, "action_mask": mask}, {})

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe()

    def step(self, action):
        self.t += 1
        observation, info = self.observe()
        return observation, 0.0, self.t == 4, False, info


def take(stepper, rows=160):
    return collect(stepper.batch_steps(rows).header(1))


def moves(rows):
    times = rows.state["t"] if isinstance(rows.state, dict) else rows.state
    return set(zip(times.tolist(), (rows.action - 2).tolist()))


def head(*pipes, values=(0.0, 1, 2, 3, 4), field="next_state"):
    base = AgentBase(lambda state, step: torch.tensor(values).expand(len(step), *np.shape(values)))
    return AgentHead(
        functools.reduce(lambda pipe, add: add(pipe), pipes, SimpleModelRunner(StepFieldSelector(base, field)))
    )


explore = functools.partial(EpsilonSelector, epsilon=1)
LEGAL = {(t, (t + offset) % 5) for t in range(4) for offset in (0, 2)}
CHOOSERS = {
    "no agent": (lambda: {}, LEGAL),
    "random_steps": (lambda: {"agent": lambda state: 6, "random_steps": 1000}, LEGAL),
    "ArgMaxer": (lambda: {"agent": head(ArgMaxer)}, {(0, 2), (1, 3), (2, 4), (3, 3)}),
    "epsilon, then argmax": (lambda: {"agent": head(explore, ArgMaxer)}, LEGAL),
    "argmax, then epsilon": (lambda: {"agent": head(ArgMaxer, explore)}, LEGAL),
}


@pytest.mark.parametrize("chooser", CHOOSERS)
@pytest.mark.parametrize("in_info", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_all_legal_actions_are_taken_and_no_other(kind, in_info, chooser):
    options, expected = CHOOSERS[chooser]
    envs, info_keys = [functools.partial(Masked, in_info)] * 2, ["action_mask"] * in_info
    assert moves(take(make_stepper(kind, envs, seed=0, info_keys=info_keys, **options()))) == expected


def test_legal_actions_are_equally_likely_and_follow_the_env_seed():
    rows = take(VectorStepper([Masked] * 2, seed=0), 2000)
    assert (rows.action - 2 == rows.state["t"]).float().mean() == pytest.approx(0.5, abs=0.04)
    assert take(make_stepper("single", [Masked] * 2, seed=0)).action.equal(rows.action[:160])


def test_a_parallel_games_mask_is_each_agents_own():
    class Restricted(Visits):
        def observe(self, agents):
            masks = {agent: {"action_mask": np.arange(5) == self.possible_agents.index(agent)} for agent in agents}
            return super().observe(agents)[0], masks

    for agent in (None, head(ArgMaxer, explore)):
        rows = take(VectorStepper(Restricted, agent, info_keys=["action_mask"]), 24)
        assert rows.action.equal(rows.agent_id)


@pytest.mark.parametrize("kind", ["single", "list", "next step"])
@pytest.mark.parametrize("is_greedy", [False, True])
def test_a_multi_discrete_mask_has_the_choices_of_each_entry_in_turn(kind, is_greedy):
    make = functools.partial(Masked, action_space=gym.spaces.MultiDiscrete([5, 5], start=[2, 2]), entries=10)
    rows = take(make_stepper(kind, [make] * 2, head(ArgMaxer, values=[range(5)] * 2) if is_greedy else None, seed=0))
    for entry in (0, 1):
        assert moves(rows.replace(action=rows.action[:, entry])) == CHOOSERS["ArgMaxer" if is_greedy else "no agent"][1]


def test_a_mask_may_be_a_tuple_as_gymnasium_has_it():
    def make():
        space = gym.spaces.Dict(action_mask=gym.spaces.Tuple([gym.spaces.MultiBinary(2), gym.spaces.MultiBinary(3)]))
        mask = np.array([0, 1], np.int8), np.array([0, 0, 1], np.int8)
        env = Masked(action_space=gym.spaces.MultiDiscrete([2, 3]))
        return gym.wrappers.TransformObservation(env, lambda state: {"action_mask": mask}, space)

    assert take(VectorStepper(make), 8).action.tolist() == [[1, 2]] * 8


def test_a_legal_action_wins_whatever_its_value():
    assert moves(take(VectorStepper(Masked, head(ArgMaxer, values=[-np.inf] * 5)), 8)) <= LEGAL


def test_an_agent_called_on_stored_rows_takes_the_mask_of_the_state_that_it_reads():
    rows = StepBatch({"state": {"action_mask": [[1, 0, 0, 0, 0]]}, "next_state": {"action_mask": [[0, 1, 0, 0, 0]]}})
    assert [head(ArgMaxer, field=field)(rows).item() for field in ("state", "next_state")] == [0, 1]


def test_a_mask_that_is_left_out_or_has_no_choices_to_bind_is_ignored():
    assert len(moves(take(VectorStepper(Masked, seed=0, state_keys=["t"])))) == 20
    assert len(take(VectorStepper(Masked(action_space=gym.spaces.Box(0, 1, (5,)))), 8)) == 8


def additive(illegal=-np.inf, dtype=np.float32):
    space = gym.spaces.Dict(action_mask=gym.spaces.Box(illegal, 0, (5,), dtype))
    mask = np.array([0, illegal, 0, 0, 0], dtype)
    return gym.wrappers.TransformObservation(Masked(), lambda state: {"action_mask": mask}, space)


@pytest.mark.parametrize(
    ("env", "pipes", "error"),
    [
        *((functools.partial(Masked, entries=4), pipes, ValueError) for pipes in [(), [ArgMaxer], [explore]]),
        (additive, (), ValueError),
        (functools.partial(additive, -100, np.int8), (), ValueError),
        (functools.partial(Masked, action_space=gym.spaces.MultiBinary(5)), (), TypeError),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(env, pipes, error):
    with pytest.raises(error, match="action_mask"):
        take(VectorStepper(env, head(*pipes) if pipes else None), 1)
