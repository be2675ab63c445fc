import contextlib
import io
import itertools

import pytest
import torch
from stepping import KINDS, make_stepper, nested
from toy_envs import assert_same_rows, by_env, collect, count, table, vector_stepper

from fastrl_lite import (
    AgentBase,
    AgentHead,
    GymTransformBlock,
    SimpleModelRunner,
    StepFieldSelector,
    SyncedPolicy,
    VectorStepper,
    data_loader,
)

ENVS = [count(3), count(2, "terminated")]
ZERO = torch.tensor(0.0)


class AddsOne(torch.nn.Module):
    def forward(self, state, memory):
        return 0, {"next_memory": memory.add_(1)}  # in place, which must reach neither the rows nor the initial value


AGENTS = {
    "module": AddsOne,
    "function": lambda: lambda step, memory: (0, {"next_memory": memory + 1}),
    "synced": lambda: SyncedPolicy(AddsOne()),
    "pipes": lambda: AgentHead(SimpleModelRunner(StepFieldSelector(AgentBase(SyncedPolicy(AddsOne()))))),
}


def assert_memory_counts_steps(rows):
    rows = collect(rows)
    assert rows.memory.tolist() == (rows.step_n - 1).tolist() and rows.next_memory.tolist() == rows.step_n.tolist()


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_episode_starts_from_the_initial_memory(kind, agent):
    found = list(make_stepper(kind, ENVS, AGENTS[agent](), memory=ZERO).rollouts(5, count=4))
    assert by_env(found, "memory")[0][:6] == [(0,), (1,), (2,)] * 2
    assert_memory_counts_steps(found)


def test_an_env_that_a_pass_left_unstepped_keeps_its_memory():
    steps = VectorStepper([count(9)] * 3, AddsOne(), n=4, memory=ZERO)
    assert_memory_counts_steps([*steps, *steps, *steps])


def test_the_block_and_merged_rows():
    block = GymTransformBlock(AddsOne(), nsteps=2, firstlast=True, n=3, memory=ZERO)
    assert table(block([count(3)]), "memory", "next_memory") == [(0, 2), (1, 3), (2, 3)]


@pytest.mark.parametrize("kind", ["single", "list"])
def test_workers_take_over_a_stepper_that_has_run(kind):
    steps = make_stepper(kind, [count(9)] * 2, AddsOne(), memory=ZERO)
    list(steps.rollouts(4, count=1))
    (rollout,) = data_loader(steps, 2).rollouts(2, count=1)
    assert table(rollout, "step_n", "memory") == [(3, 2)] * 2


def value(state, memory):
    return state["at"] + 10 * memory


@pytest.mark.parametrize(("kind", "workers"), [*((kind, 0) for kind in KINDS), ("single", 2), ("list", 2)])
def test_a_whole_chain_resumes_exactly_and_stays_fresh(kind, workers):
    def build(policy, log):
        steps = make_stepper(kind, list(map(nested, ENVS)), policy, memory=ZERO)
        rollouts = data_loader(steps, workers).on_episode(log.append).scale_rewards().rollouts(5, count=4)
        return data_loader(rollouts.gae(value).returns_to_go())

    policy, log, later_log = SyncedPolicy(AddsOne()), [], []
    loader = build(policy, log)
    items = iter(loader)
    first = next(items)
    policy.publish()
    torch.save(loader.state_dict(), file := io.BytesIO())
    log.clear()
    expected = [*items, *loader]

    resumed = build(policy, later_log)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), trust=True)  # for a lambda
    got = [*resumed, *resumed]
    assert list(map(len, got)) == list(map(len, expected))
    assert_same_rows(collect(got), collect(expected))
    assert later_log == log and len(log) > 8
    assert_memory_counts_steps([first, *got])
    assert first.model_version.max() == 0 and got[-1].model_version.min() == 1


def test_a_state_of_another_memory_is_refused():
    state = data_loader(vector_stepper(ENVS, 3, AddsOne(), memory=ZERO)).state_dict()
    with pytest.raises(ValueError, match="memory="):
        data_loader(vector_stepper(ENVS, 3, AddsOne(), memory=torch.zeros(2))).load_state_dict(state)


def test_the_critic_and_the_log_probability_get_the_matching_memory():
    def agent(state, memory):
        return 0, {"next_memory": memory + 1, "log_prob": -memory}

    rollouts = VectorStepper([count(3)], agent, memory=ZERO).rollouts(3, count=1)
    # On this env the memory is the state, so these are the worked values with lam 1.
    (rollout,) = rollouts.vtrace(lambda state, memory: memory, lambda state, action, memory: -memory, 0.5)
    assert rollout.value_target.tolist() == [3.125, 4.25, 4.5]


@pytest.mark.parametrize("kind", ["single", "list"])
def test_a_nest_keeps_its_form_and_dtypes(kind):
    def agent(state, memory):
        hidden, cell = memory["lstm"]
        return 0, {"next_memory": {"turns": memory["turns"] + 1, "lstm": [hidden.double() * 2, cell + 1]}}

    initial = {"lstm": [torch.ones(2, 3), torch.zeros(4, dtype=torch.bfloat16)], "turns": 5}
    (rows,) = make_stepper(kind, [count(3)], agent, memory=initial).rollouts(4, count=1)
    (hidden, cell), turns = rows.memory["lstm"], rows.next_memory["turns"]
    assert (hidden.shape, hidden.dtype, hidden[:, 0, 0].tolist()) == ((4, 2, 3), torch.float32, [1, 2, 4, 1])
    assert (cell.dtype, cell[:, 0].tolist(), turns.tolist()) == (torch.bfloat16, [0, 1, 2, 0], [6, 7, 8, 6])


def test_an_error_in_the_agent_starts_new_episodes_and_memories():
    calls = itertools.count()

    def agent(state, memory):
        return 1 // (next(calls) != 2), {"next_memory": memory + 1}

    steps = VectorStepper([count(9)], agent, n=5, memory=ZERO)
    with pytest.raises(ZeroDivisionError):
        list(steps)
    assert table(steps, "step_n", "memory") == [(1, 0), (2, 1), (1, 0), (2, 1), (3, 2)]


@pytest.mark.parametrize("kind", ["single", "list"])
@pytest.mark.parametrize(
    ("extras", "message"),
    [
        (lambda memory: {}, "must return .*next_memory"),
        (lambda memory: {"next_memory": memory.repeat(1, 2)}, r"shape \(1, 4\), but it was given \(1, 2\)"),
        (lambda memory: {"next_memory": memory + 1 if memory.sum() < 4 else memory[:, :1]}, "keeps its shape"),
        (lambda memory: {"next_memory": (memory, memory)}, "gave next_memory.0, next_memory.1, but its memory is"),
        (lambda memory: {"next_memory": memory + 0.5}, "cannot hold 0.5"),
        (lambda memory: {"next_memory": memory, "memory": memory}, "'memory' has the name of a field"),
    ],
)
def test_a_wrong_answer(kind, extras, message):
    initial = torch.zeros(2, dtype=torch.int64)
    steps = make_stepper(kind, [count(9)], lambda state, memory: (0, extras(memory)), memory=initial)
    with pytest.raises(ValueError, match=message):
        list(steps.rollouts(5, count=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, None),
        ({"score": torch.ones(2).half()}, None),
        ({"score": torch.ones(2, 3)}, "score"),
        ({"next_memory": torch.ones(2, 1)}, "next_memory"),
        ({"other": torch.ones(2)}, "other"),
        ({"action": torch.ones(2).long()}, "action"),
        ({"memory": torch.ones(2)}, "memory"),
    ],
)
def test_later_answers_are_copied_and_checked_as_the_first_is(change, message):
    score = torch.zeros(2)

    def agent(state, memory):
        extras = {"score": score.add_(1), "rough": state.bfloat16(), "next_memory": memory.add_(1)}
        return torch.zeros(2).long(), extras | (change if score[0] == 3 else {})

    def plain(state, memory):
        actions, extras = agent(state, memory)
        del extras["rough"]
        return actions, extras

    for each in (agent, plain):
        score.zero_()
        steps = VectorStepper([count(3)] * 2, each, memory=ZERO, n=8)
        with pytest.raises(ValueError, match=message) if message else contextlib.nullcontext():
            rows = collect(steps)[::2]
            assert rows.score.tolist() == [1, 2, 1 if change else 3, 4] and rows.memory.tolist() == [0, 1, 2, 0]


def test_memory_that_nobody_would_get():
    for agent in (None, lambda state: 0, SyncedPolicy(torch.nn.Identity())):
        with pytest.raises(TypeError, match="parameter named memory"):
            VectorStepper(ENVS, agent, memory=ZERO)
    with pytest.raises(ValueError, match="info_keys cannot hold 'memory'"):
        VectorStepper(ENVS, AddsOne(), memory=ZERO, info_keys=["memory"])


def test_without_memory_those_names_are_the_agents_own():
    steps = vector_stepper([count(3)], 2, lambda state, memory=7: (0, {"memory": memory}))
    assert table(steps, "memory") == [(7,), (7,)]


def test_a_forgotten_memory_argument_is_refused():
    with pytest.raises(ValueError, match="memory="):
        list(vector_stepper([count(3)], 2, lambda state, memory=0: (0, {"next_memory": memory + 1})))


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, lambda module: torch.compile(module, backend="eager")])
def test_a_wrapped_module_gets_its_memory(wrap):
    class Critic(torch.nn.Module):
        def forward(self, state, memory=None):
            return memory

    (rollout,) = VectorStepper([count(3)], wrap(AddsOne()), memory=ZERO).rollouts(3, count=1).gae(wrap(Critic()))
    assert rollout.value.tolist() == [0, 1, 2]
