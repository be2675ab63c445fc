import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toy_envs import Count, by_env, collect, count, single_stepper, table, vector_stepper

import fastrl_lite.datapipes as dp
from fastrl_lite import (
    AgentBase,
    AgentHead,
    ArgMaxer,
    EpsilonSelector,
    SimpleModelRunner,
    StepFieldSelector,
    SyncedPolicy,
    VectorStepper,
    data_loader,
)


@pytest.fixture(params=[single_stepper, vector_stepper])
def stepper(request):
    return request.param


def test_a_callable_gets_copies_and_gives_extras(stepper):
    scratch = torch.zeros(2)

    def agent(obs):
        assert not torch.is_grad_enabled() and obs.ndim == 1
        reused = scratch[: len(obs)].copy_(obs)
        obs += 1000
        return reused, {
            "seen": reused,
            "half": reused.bfloat16(),
            "version": 3,
            "deep": {"pair": reused.repeat(2, 1).T},
        }

    rows = collect(list(stepper([count(3), count(4)], 7, agent).nstep(2).firstlast()))
    assert rows.action.dtype == torch.int64 and rows.half.dtype == torch.bfloat16
    assert rows.state.tolist() == rows.action.tolist() == rows.seen.tolist() == rows.half.tolist()
    assert rows.deep["pair"].shape == (14, 2) and set(rows.version.tolist()) == {3}


def test_actions_are_cast_and_never_clipped(stepper):
    rows = collect(stepper(["Pendulum-v1"] * 2, 2, lambda obs: np.full((len(obs), 1), 9.1)))
    assert rows.action.dtype == torch.float32 and rows.action.tolist() == [[np.float32(9.1)]] * 4


def telling(obs, step):
    told = {f"told_{name}": step[name] for name in step.fields}
    return obs + 1, told


@pytest.mark.parametrize("source", ["single", "list", *AutoresetMode])
def test_what_an_agent_is_told(source):
    envs, options = [count(2), count(3)], {"agent": telling, "info_keys": ["mask"]}
    if isinstance(source, AutoresetMode):
        rows = collect(VectorStepper(SyncVectorEnv(envs, autoreset_mode=source), n=20, rollout_len=3, **options))
    else:
        rows = collect((single_stepper if source == "single" else vector_stepper)(envs, 10, **options))
    first = rows.step_n == 1
    assert rows.told_first.tolist() == first.tolist() and rows.told_env_id.tolist() == rows.env_id.tolist()
    assert rows.told_next_state.tolist() == rows.told_next_mask.tolist() == rows.state.tolist()
    assert rows.told_action.tolist() == torch.where(first, 0, rows.state).tolist()
    assert rows.told_reward.tolist() == (rows.step_n - 1).tolist()


def greedy_values(obs):
    return torch.nn.functional.one_hot(obs.long() % 1000, 1000).float()


@pytest.mark.parametrize("before_argmax", [False, True])
def test_agent_pipes(stepper, before_argmax):
    def rows(**options):
        values = SimpleModelRunner(StepFieldSelector(AgentBase(greedy_values)))
        chosen = (
            ArgMaxer(EpsilonSelector(values, **options))
            if before_argmax
            else EpsilonSelector(ArgMaxer(values), **options)
        )
        return collect(stepper([count(400)] * 2, 300, AgentHead(chosen), seed=0))

    def explored(rows):
        return (rows.action != rows.state).float().mean()

    assert explored(rows(epsilon=0)) == 0
    assert explored(some := rows(epsilon=0.3)) == pytest.approx(0.3, abs=0.06)
    assert table(some, "action") == table(rows(epsilon=0.3), "action")
    assert by_env(some, "action")[0] != by_env(some, "action")[1]
    decayed = rows(min_epsilon=0, max_epsilon=1, max_steps=100)
    assert explored(decayed[:40]) > 0.7 and explored(decayed[200:]) == 0


@pytest.mark.parametrize("epsilon_first", [False, True])
def test_argmaxer_counts_from_the_start_of_the_space(stepper, epsilon_first):
    def actions(space, values, epsilon=None):
        env = Count(99)
        env.action_space = space
        pipe = SimpleModelRunner(StepFieldSelector(AgentBase(lambda obs: torch.tensor([values]))))
        if epsilon is None:
            pipe = ArgMaxer(pipe)
        elif epsilon_first:
            pipe = ArgMaxer(EpsilonSelector(pipe, epsilon=epsilon))
        else:
            pipe = EpsilonSelector(ArgMaxer(pipe), epsilon=epsilon)
        return collect(stepper([env], 40, AgentHead(pipe), seed=0)).action.unique(dim=0).tolist()

    space = gym.spaces.Discrete(3, start=-1)
    assert actions(space, [0.0, 0, 1]) == actions(space, [0.0, 0, 1], epsilon=0) == [1]
    assert actions(space, [0.0, 0, 1], epsilon=1) == [-1, 0, 1]
    assert actions(gym.spaces.MultiDiscrete([2, 2], start=[-1, 5]), [[0.0, 1], [1, 0]]) == [[0, 5]]


class Custom(dp.iter.IterDataPipe):
    def __init__(self, source_datapipe, generate):
        self.source_datapipe, self.generate = source_datapipe, generate

    def __iter__(self):
        yield from self.generate(self.source_datapipe)


def custom(generate):
    return AgentHead(Custom(AgentBase(None), generate))


def test_a_users_pipe_keeps_the_state_of_its_generator(stepper):
    agent = custom(lambda steps: (calls for calls, _ in enumerate(steps)))
    assert collect(stepper([count(2)], 5, agent)).action.tolist() == [0, 1, 2, 3, 4]


def test_a_tuple_action_is_not_taken_for_extras(stepper):
    env = Count(3)
    env.action_space = gym.spaces.Tuple((gym.spaces.Discrete(5), gym.spaces.Dict(fire=gym.spaces.Discrete(2))))
    rows = collect(stepper([env], 1, lambda obs: (4, {"fire": 1})))
    assert rows.action[0].tolist() == [4] and rows.action[1]["fire"].tolist() == [1]


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda obs: torch.zeros(len(obs), 3), r"action has shape \(\d, 3\)"),
        (lambda obs: torch.full((len(obs), 2), 0.3), r"action has shape \(\d, 2\)"),
        (lambda obs: [0, 0, 0], r"action has shape \(3,\)"),
        (lambda obs: 0.5, "'action' is int64, which cannot hold 0.5"),
        (lambda obs: None, "returned nothing"),
        (lambda obs: (0, {"reward": 1}), "extra 'reward'"),
        (lambda obs: (0, {"next_step_n": 1}), "extra 'next_step_n'"),
        (lambda obs: (0, {"value": torch.zeros(7)}), "extra 'value' has shape"),
        (lambda obs: (0, {"late": 1} if obs[0] else {}), "'late'"),
        (custom(lambda steps: (step for step in steps if False)), "yielded nothing"),
        (custom(lambda steps: ()), "yielded nothing"),
        (custom(lambda steps: (0 for _ in steps for _ in range(2))), "once for each input"),
        (ArgMaxer(AgentBase(None)), "AgentHead"),
    ],
)
def test_bad_agents(stepper, agent, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(stepper([count(3)] * 2, 3, agent))


class Weight(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, obs):
        return self.weight.expand(len(obs))


@pytest.mark.parametrize("as_pipe", [False, True])
def test_a_synced_policy_acts_on_what_was_published(stepper, as_pipe):
    module = Weight()
    policy = SyncedPolicy(module)
    pipe = stepper(
        [count(9)], 1, AgentHead(SimpleModelRunner(StepFieldSelector(AgentBase(policy)))) if as_pipe else policy
    )
    module.weight.data.fill_(2)
    assert table(pipe, "action", "model_version") == [(1, 0)]
    assert policy.publish() == 1
    saved = policy.state_dict()
    module.weight.data.fill_(3)
    assert table(pipe, "action", "model_version") == [(2, 1)]
    policy.publish()
    policy.load_state_dict(saved)
    assert table(pipe, "action", "model_version") == [(2, 1)]


class Remembering(Weight):
    """It keeps its last output, and has extra state that is no tensor."""

    def __init__(self):
        super().__init__()
        self.options = {"offset": 0, "name": "first"}

    def forward(self, obs):
        self.last = {"output": super().forward(obs) + self.options["offset"]}
        return self.last["output"]

    def get_extra_state(self):
        return self.options

    def set_extra_state(self, state):
        self.options = state


@pytest.mark.parametrize(("workers", "start"), [(0, None), (1, "fork"), (1, "spawn")])
def test_a_synced_policy_of_a_module_with_an_output_and_extra_state(workers, start):
    module = Remembering()
    output = module(torch.zeros(1))
    policy = SyncedPolicy(module)
    assert module.last["output"] is output and output.requires_grad
    loader = data_loader(vector_stepper([count(9)], 1, policy), workers, multiprocessing_context=start)
    module.options["offset"] = 10
    assert table(loader, "action") == [(1,)]
    policy.publish()
    assert table(loader, "action") == [(11,)]
    resumed = SyncedPolicy(Remembering())
    resumed.load_state_dict(policy.state_dict())
    assert table(vector_stepper([count(9)], 1, resumed), "action", "model_version") == [(11, 1)]


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, obs):
        self.calls += self.training
        return torch.randint(1, 1000, (len(obs),)) * self.training


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("training", [False, True])
def test_a_synced_policy_can_act_in_training_mode(stepper, training, workers):
    module = Noisy().train(not training)
    policy = SyncedPolicy(module, training=True) if training else SyncedPolicy(module)
    policy.publish()
    rows = collect(data_loader(stepper([count(9)] * 2, 3, policy), workers))
    assert (rows.action > 0).tolist() == [training] * 6 and module.training != training
    assert policy.state_dict()["weights"]["calls"] == 0


@pytest.mark.parametrize("stepper", [single_stepper, vector_stepper])
def test_an_answer_after_plain_tensors_is_checked_as_the_first_was(stepper):
    def rows(*later):
        answers = iter([torch.tensor([1]), torch.tensor([2]), *later])
        return collect(stepper([count(9)], 2 + len(later), lambda state: next(answers)))

    other_forms = torch.tensor(3), torch.tensor([4.0]), torch.tensor([5], dtype=torch.int32)
    assert rows(*other_forms).action.tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match=r"has shape \(2,\)"):
        rows(torch.tensor([1, 2]))
    with pytest.raises(ValueError, match=r"cannot hold 0\.5"):
        rows(torch.tensor([0.5]))
    with pytest.raises(ValueError, match="'value' is not in the other rows"):
        rows((torch.tensor([1]), {"value": 0.0}))


def test_an_env_that_changes_its_action_leaves_the_agents_tensor_alone():
    class Clipping(gym.Wrapper):
        def step(self, action):
            action *= 0
            return super().step(action)

    action = torch.ones(1, 1)
    rows = collect(vector_stepper([lambda: Clipping(gym.make("Pendulum-v1"))], 4, lambda state: action))
    assert rows.action.tolist() == [[1.0]] * 4
