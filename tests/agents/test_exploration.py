"""Noise and clipping: what they add, and that it depends on nothing but the seed and the env."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from stepping import KINDS, make_stepper
from toy_envs import Count, by_env, collect, single_stepper, table, vector_stepper

from fastrl_lite import (
    ActionClip,
    AgentBase,
    AgentHead,
    ArgMaxer,
    EpsilonSelector,
    NormalExploration,
    OrnsteinUhlenbeck,
    SimpleModelRunner,
    StepBatch,
    StepFieldSelector,
    data_loader,
)


class Steered(Count):
    """Its info tells the action that it got."""

    def __init__(self, length=5, space=None):
        super().__init__(length)
        self.action_space = space or Box(np.float32([-1, 0]), np.float32([1, 0.1]))

    def step(self, action):
        return *super().step(action)[:4], {"got": action}


def model(function=lambda state: torch.zeros(len(state), 2)):
    return SimpleModelRunner(StepFieldSelector(AgentBase(function)))


def take(stepper, rows):
    return collect(stepper.batch_steps(rows).header(1))


@pytest.fixture(params=[single_stepper, vector_stepper])
def stepper(request):
    return request.param


def test_normal_noise_has_its_deviation_and_is_independent():
    agent = AgentHead(NormalExploration(model(lambda state: torch.ones(len(state), 2)), [0.5, 2]))
    actions = collect(vector_stepper([Steered] * 16, 250, agent, seed=0)).action.numpy()
    np.testing.assert_allclose(actions.mean(0), [1, 1], atol=0.1)
    np.testing.assert_allclose(actions.std(0), [0.5, 2], rtol=0.05)
    for one, other in [actions.T, (actions[1:, 0], actions[:-1, 0]), (actions[16:, 0], actions[:-16, 0])]:
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.06


def test_two_noises_in_a_row_are_independent():
    agent = AgentHead(NormalExploration(NormalExploration(model(), 3), 4))
    assert collect(vector_stepper([Steered] * 16, 60, agent, seed=0)).action.std() == pytest.approx(5, rel=0.06)


@pytest.mark.parametrize("kind", ["single", "list", "same step", "disabled"])
def test_drifting_noise_follows_its_formula_and_restarts_with_each_episode(kind):
    envs = [lambda: Steered(3), lambda: Steered(5)]
    shocks = take(make_stepper(kind, envs, AgentHead(NormalExploration(model(), 1)), seed=0), 24)
    rows = take(make_stepper(kind, envs, AgentHead(OrnsteinUhlenbeck(model(), 0.3, 2, 0.25)), seed=0), 24)
    noise = {}
    for row, shock in zip(rows, shocks.action):
        before = noise.get(int(row.episode_id), 0)
        noise[int(row.episode_id)] = before - 2 * before * 0.25 + 0.3 * 0.5 * shock
        torch.testing.assert_close(row.action, noise[int(row.episode_id)])


def test_drifting_noise_restarts_after_a_filler():
    agent = AgentHead(OrnsteinUhlenbeck(model(), 1, theta=0, dt=1))
    rows = take(make_stepper("next step", [lambda: Steered(4)] * 8, agent, seed=0), 1600)
    variances = [float(rows.action[rows.step_n == step].var()) for step in (1, 2, 3, 4)]
    assert variances == pytest.approx([1, 2, 3, 4], rel=0.15)


@pytest.mark.parametrize("kind", KINDS)
def test_the_stored_action_is_the_clipped_one_that_the_env_got(kind):
    agent = AgentHead(ActionClip(NormalExploration(model(), 1)))
    rows = take(make_stepper(kind, [Steered] * 2, agent, seed=0, info_keys=["got"]), 60)
    assert torch.equal(rows.action, rows.next_got)
    assert torch.equal(rows.action.amin(0), torch.tensor([-1.0, 0]))
    assert torch.equal(rows.action.amax(0), torch.tensor([1, 0.1]))
    assert (rows.action[:, 0].abs() < 1).any()


@pytest.mark.parametrize("noise", [NormalExploration, OrnsteinUhlenbeck])
def test_noise_is_the_same_in_workers_and_across_a_resume(stepper, noise):
    def build(workers, seed=0, sigma=0.5):
        return data_loader(stepper([Steered] * 3, 8, AgentHead(noise(model(), sigma)), seed=seed), workers)

    expected = by_env(build(0), "action")
    assert len({str(actions) for actions in [*expected.values(), *by_env(build(0, seed=1), "action").values()]}) == 6
    for workers in (0, 2):
        loader, resumed = build(workers), build(workers)
        items = iter(loader)
        head = [next(items), next(items)]
        resumed.load_state_dict(loader.state_dict())
        assert by_env([*head, *resumed], "action") == expected
    with pytest.raises(ValueError, match=r"sigma=0\.5"):
        build(2, sigma=0.1).load_state_dict(loader.state_dict())


def test_unseeded_workers_differ_and_a_seed_of_its_own_comes_first():
    unseeded = vector_stepper([Steered] * 2, 2, AgentHead(NormalExploration(model(), 1)))
    actions = by_env(data_loader(unseeded, 2), "action")
    assert actions[0] != actions[1]
    runs = [vector_stepper([Steered], 4, AgentHead(NormalExploration(model(), 1, seed=7)), seed=s) for s in (0, 1)]
    assert table(runs[0], "action") == table(runs[1], "action")


def test_a_sigma_that_was_lowered_is_resumed():
    noises = [NormalExploration(model(), 1) for _ in range(2)]
    loader, resumed = (data_loader(vector_stepper([Steered], 4, AgentHead(noise))) for noise in noises)
    assert next(iter(loader)).action.all()
    noises[0].sigma = 0
    resumed.load_state_dict(loader.state_dict())
    assert table(resumed, "action") == [([0, 0],)] * 2


def giving(name, action):
    return model(lambda state: (torch.full((len(state), 2), action), {name: 3}))


def test_extras_pass_through_noise_and_clipping():
    agent = AgentHead(ActionClip(OrnsteinUhlenbeck(giving("value", -5.0), 1)))
    assert table(vector_stepper([Steered] * 2, 1, agent), "value", "action") == [(3, [-1, 0])] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_with_a_log_prob_only_the_env_gets_the_clipped_action(kind):
    agent = AgentHead(ActionClip(ActionClip(giving("log_prob", -5.0))))
    rows = take(make_stepper(kind, [Steered] * 2, agent, info_keys={"got": np.zeros(2, np.float32)}), 15)
    assert table(rows, "action", "next_got", "log_prob") == [([-5, -5], [-1, 0], 3)] * 15


@pytest.mark.parametrize("pipe", [NormalExploration, OrnsteinUhlenbeck, EpsilonSelector])
def test_exploration_after_a_log_prob_is_refused(stepper, pipe):
    with pytest.raises(ValueError, match="log_prob"):
        list(stepper([Steered], 1, AgentHead(pipe(giving("log_prob", 0.0), 0.5))))


@pytest.mark.parametrize("pipe", [lambda pipe: pipe, ActionClip, lambda pipe: NormalExploration(pipe, 1)])
def test_a_scalar_does_not_fill_an_action_of_several_entries(stepper, pipe):
    with pytest.raises(ValueError, match=r"shape \(\)"):
        list(stepper([Steered] * 2, 1, AgentHead(pipe(model(lambda state: 0.05)))))


def test_clipping_reaches_each_box_of_a_nested_space_and_rounds_no_bound(stepper):
    space = Tuple([Discrete(9), Dict(push=Box(-0.1, 0.1, (1,), np.float64))])
    answer = lambda state: (8, {"push": torch.ones(len(state), 1, dtype=torch.bfloat16)})  # noqa: E731
    rows = collect(stepper([lambda: Steered(space=space)], 1, AgentHead(ActionClip(model(answer)))))
    assert (rows.action[0].tolist(), rows.action[1]["push"].tolist()) == ([8], [[0.1]])


@pytest.mark.parametrize("nest", [lambda box: box, lambda box: Dict(push=Tuple([box]))])
def test_each_env_is_clipped_to_its_own_bounds(stepper, nest):
    bounds = [1, 0.25, 3]
    envs = [Steered(space=nest(Box(-bound, bound, (1,)))) for bound in bounds]
    is_nested = isinstance(envs[0].action_space, Dict)
    rows = collect(stepper(envs, 1, AgentHead(ActionClip(model(lambda state: {"push": (2.0,)} if is_nested else 2.0)))))
    assert (rows.action["push"][0] if is_nested else rows.action).tolist() == [[1], [0.25], [2]]


def test_each_env_chooses_among_its_own_actions(stepper):
    def actions(epsilon):
        envs = [Steered(space=Discrete(2)), Steered(space=Discrete(3, start=5))]
        agent = AgentHead(EpsilonSelector(ArgMaxer(model()), epsilon=epsilon))
        return set(table(stepper(envs, 20, agent, seed=0), "env_id", "action"))

    assert actions(0) == {(0, 0), (1, 5)}
    assert actions(1) == {(0, 0), (0, 1), (1, 5), (1, 6), (1, 7)}


def test_noise_needs_no_stepper():
    agent = AgentHead(OrnsteinUhlenbeck(model(), 1, seed=0))
    assert agent(StepBatch({"next_state": torch.zeros(3)})).unique().numel() == 6


@pytest.mark.parametrize(
    ("pipe", "space", "error", "message"),
    [
        (lambda: NormalExploration(model(), 1), Discrete(2), TypeError, "Box action space of floats"),
        (lambda: ActionClip(model()), Discrete(2), TypeError, "Box action space"),
        (lambda: NormalExploration(model(), [1, 2, 3]), None, ValueError, r"sigma has shape \(3,\)"),
        (lambda: NormalExploration(model(), -1), None, ValueError, "sigma must be finite and at least 0"),
        (lambda: NormalExploration(model(), "wide"), None, TypeError, "sigma must be a number"),
        (lambda: OrnsteinUhlenbeck(model(), 1, 3, 1), None, ValueError, "diverges"),
        (lambda: NormalExploration(model(lambda s: s[:, None]), 1), None, ValueError, r"shape \(2, 1\)"),
        (lambda: ActionClip(model(lambda s: s)), None, ValueError, r"shape \(2,\)"),
    ],
)
def test_what_is_refused(pipe, space, error, message):
    with pytest.raises(error, match=message):
        list(vector_stepper([lambda: Steered(space=space)] * 2, 1, AgentHead(pipe())))
