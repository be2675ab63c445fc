import functools

import numpy as np
import pytest
import torch
from stepping import KINDS, make_stepper, nested
from toy_envs import by_env, collect, count, single_stepper, table, vector_stepper
from toy_games import Visits

from fastrl_lite import GAE, Stage, StepBatch, StoreReader, VectorStepper, VTrace, data_loader
from fastrl_lite.pipes import critics

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastrl_lite")


def identity(state):
    return state


def gae(steps, size, value=identity, lam=0.5):
    (rollout,) = steps.rollouts(size, count=1).gae(value, 0.5, lam)
    return rollout


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("env", "advantages", "targets"),
    [
        (count(3), [2.15625, 2.625, 2.5], [2.15625, 3.625, 4.5]),
        (count(3, "terminated"), [2.0625, 2.25, 1], [2.0625, 3.25, 3]),
        (count(9), [2, 2], [2, 3]),
    ],
    ids=["truncated", "terminated", "batch ends"],
)
def test_worked_cases(kind, env, advantages, targets):
    rollout = gae(make_stepper(kind, [env]), len(advantages))
    assert (rollout.advantage.tolist(), rollout.value_target.tolist()) == (advantages, targets)
    assert rollout.value.tolist() == rollout.state.tolist()
    assert {rollout[name].dtype for name in ("advantage", "value_target", "value")} == {torch.float32}


def test_a_time_limit_that_is_flagged_as_terminal_still_bootstraps():
    rollout = gae(make_stepper("single", [count(3)], terminate_on_truncation=True), 3)
    assert rollout.terminated[-1] and rollout.advantage.tolist() == [2.15625, 2.625, 2.5]


@pytest.mark.parametrize(("kind", "workers"), [*((kind, 0) for kind in KINDS), ("single", 2), ("list", 2)])
def test_each_env_has_the_advantages_that_it_has_alone(kind, workers):
    envs = [count(2), count(3, "terminated")]
    together = by_env(gae(data_loader(make_stepper(kind, envs), workers), 15), "advantage")
    for env, advantages in together.items():
        assert advantages == table(gae(make_stepper("list", [envs[env]]), len(advantages)), "advantage")


def test_inside_workers_and_with_dict_observations():
    steps = VectorStepper([nested(count(3))] * 2, n=6).gae(lambda state: -state["rest"][0], 0.5, 0.5)
    expected = [(2.15625,), (2.625,), (2.5,)]
    assert by_env(data_loader(steps, 2), "advantage") == {0: expected, 1: expected}


def test_vtrace_on_policy_is_gae_with_lam_1():
    def steps():
        return VectorStepper([count(3), count(4, "terminated")], lambda state: (0, {"log_prob": -state}))

    (rollout,) = steps().rollouts(14, count=1).vtrace(identity, lambda state, action: -state, 0.5)
    expected = gae(steps(), 14, lam=1)
    assert table(rollout, "advantage", "value_target") == table(expected, "advantage", "value_target")


# Against a naive loop, and against TorchRL


def random_runs(rng):
    """Stretches of episodes, some of one episode with a gap between them. Only their own rows join."""
    runs = []
    for episode in range(rng.integers(1, 7)):
        length, end = int(rng.integers(1, 12)), rng.choice(["terminated", "truncated", "goes on"])
        states = rng.normal(size=length + 1).astype(np.float32)
        is_last = np.arange(length) == length - 1
        rows = StepBatch(
            {
                "state": states[:-1],
                "next_state": states[1:],
                "action": rng.normal(size=length).astype(np.float32),
                "log_prob": rng.normal(size=length).astype(np.float32),
                "reward": rng.normal(size=length).astype(np.float32),
                "terminated": is_last & (end == "terminated"),
                "truncated": is_last & (end == "truncated"),
                "discount": np.where(is_last & (end == "terminated"), 0, 1).astype(np.float32),
                "env_id": np.full(length, episode % 2),
                "episode_id": np.full(length, episode // 2),
                "step_n": np.arange(length) + rng.integers(1, 4),
            }
        )
        gap = int(rng.integers(2 * length))
        runs += [run for run in (rows[:gap], rows[gap + 1 :]) if len(run)]
    return runs or random_runs(rng)


def mixed(runs, rng):
    """All rows, interleaved or wholly shuffled, and the order that puts them back."""
    rows = StepBatch.cat(runs)
    order = rng.permutation(len(rows)) if rng.random() < 0.5 else np.argsort(rows.step_n.numpy(), kind="stable")
    return rows[order], np.argsort(order)


def critic(state):
    return 2 * state.sin()


def learners_log_prob(state, action):
    return (state * action)[:, None]


def naive_gae(run, gamma, lam):
    advantages, later = [], 0
    for row in reversed(list(run)):
        error = row.reward + gamma * row.discount * critic(row.next_state) - critic(row.state)
        later = error + gamma * lam * later
        advantages.insert(0, later)
    return torch.stack(advantages), torch.stack(advantages) + critic(run.state)


def naive_vtrace(run, gamma, rho_max, c_max):
    advantages, targets, next_target = [], [], critic(run.next_state[-1])
    for row in reversed(list(run)):
        ratio = (row.state * row.action - row.log_prob).exp()
        value, next_value, discount = critic(row.state), critic(row.next_state), gamma * row.discount
        advantages.insert(0, ratio.clamp(max=rho_max) * (row.reward + discount * next_target - value))
        error = ratio.clamp(max=rho_max) * (row.reward + discount * next_value - value)
        next_target = value + error + discount * ratio.clamp(max=c_max) * (next_target - next_value)
        targets.insert(0, next_target)
    return torch.stack(advantages), torch.stack(targets)


def for_torchrl(runs):
    rows = StepBatch.cat(runs)
    done = torch.cat([torch.arange(len(run)) == len(run) - 1 for run in runs])
    columns = critic(rows.state), critic(rows.next_state), rows.reward, done, rows.terminated
    return [column[:, None] for column in (rows.state * rows.action, rows.log_prob, *columns)]


def assert_columns(rollout, *expected_forms):
    for advantages, targets in expected_forms:
        torch.testing.assert_close(rollout.advantage, advantages.reshape(-1), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(rollout.value_target, targets.reshape(-1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_gae_and_vtrace_match_a_naive_loop_and_torchrl(seed):
    functional = pytest.importorskip("torchrl.objectives.value.functional")
    rng = np.random.default_rng(seed)
    runs = random_runs(rng)
    rows, back = mixed(runs, rng)
    gamma, lam, rho_max, c_max = rng.uniform(0.3, 1), rng.uniform(), rng.uniform(0.5, 2), rng.uniform(0.5, 2)
    log_pi, log_mu, *rest = for_torchrl(runs)

    (rollout,) = GAE([rows], critic, gamma, lam)
    naive = [torch.cat(parts) for parts in zip(*(naive_gae(run, gamma, lam) for run in runs))]
    assert_columns(rollout[back], naive, functional.generalized_advantage_estimate(gamma, lam, *rest))

    (rollout,) = VTrace([rows], critic, learners_log_prob, gamma, rho_max, c_max)
    naive = [torch.cat(parts) for parts in zip(*(naive_vtrace(run, gamma, rho_max, c_max) for run in runs))]
    theirs = functional.vtrace_advantage_estimate(gamma, log_pi, log_mu, *rest, rho_max, c_max)
    assert_columns(rollout[back], naive, theirs)


def test_a_trace_stops_at_a_gap_whatever_the_states_are():
    rows = collect(vector_stepper([count(3)], 3))
    (renumbered,) = GAE([rows.replace(step_n=[1, 5, 9], next_step_n=[2, 6, 10])], identity, 0.5, 0.5)
    assert renumbered.advantage.tolist() == [1.5, 2, 2.5]
    (with_gap,) = GAE([rows[[0, 2]]], identity, 0.5, 0.5)
    assert with_gap.advantage.tolist() == [1.5, 2.5]


# The critic


def test_the_critic_sees_each_state_once_and_then_only_the_ends_that_bootstrap():
    seen = []

    def value(state):
        assert not torch.is_grad_enabled()
        seen.extend(state.tolist())
        return state.clone()[:, None]

    gae(make_stepper("list", [count(2), count(3, "terminated")]), 6, value)
    assert seen == [0, 0, 1, 1, 100, 2, 2, 101]


def test_wide_rows_reach_the_critic_in_parts(monkeypatch):
    monkeypatch.setattr(critics, "_BYTES_A_CALL", 8)
    sizes = []
    rollout = gae(make_stepper("list", [count(3)]), 3, lambda state: sizes.append(len(state)) or state.squeeze())
    assert sizes == [2, 1, 1] and rollout.advantage.tolist() == [2.15625, 2.625, 2.5]


def test_a_critic_that_changes_its_input_leaves_the_rows_alone_and_their_own_value_stays():
    steps = VectorStepper([count(3)], lambda state: (0, {"value": 7.0})).rollouts(3, count=1)
    (rollout,) = GAE([StepBatch(dict(rows)) for rows in steps], lambda state: state.mul_(2) / 2, 0.5, 0.5)
    assert table(rollout, "state", "value", "advantage") == [(0, 7, 2.15625), (1, 7, 2.625), (2, 7, 2.5)]


def test_a_nan_in_one_episode_stays_there():
    rollout = gae(make_stepper("list", [count(2)]), 4, lambda state: state.where(state != 100, torch.nan))
    assert rollout.advantage.isnan().tolist() == [False, False, True, False]


class Elsewhere(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones((), device=device))

    def forward(self, state, action=None, memory=None):
        given = [part for part in (state, action, memory) if part is not None]
        assert {part.device for part in given} == {self.weight.device}
        return torch.zeros(len(state), device="cpu" if self.weight.is_meta else self.weight.device)


@pytest.mark.parametrize(
    "device", ["meta", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_a_critic_on_another_device_gets_its_inputs_there(device):
    module = Elsewhere(device)
    rows = collect(vector_stepper([count(3)], 3)).replace(log_prob=[0.0] * 3, memory=[0] * 3, next_memory=[0] * 3)
    for value in (module, module.forward, functools.partial(module, action=None)):
        (rollout,) = VTrace([rows], value, module, gamma=1)
        assert rollout.value_target.tolist() == [6, 5, 3] and rollout.advantage.is_cpu


class Regularized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout, self.frozen = (
            torch.nn.BatchNorm1d(1, eps=1e-12),
            torch.nn.Dropout(),
            torch.nn.Dropout(),
        )
        self.frozen.eval()

    def forward(self, state, action=None):
        return self.dropout(self.norm(state[:, None]))


@pytest.mark.parametrize("as_given", [lambda m: m, lambda m: m.forward, lambda m: lambda *inputs: m(*inputs)])
def test_a_critic_runs_in_eval_mode_and_gets_its_modes_back(as_given):
    critic = Regularized()
    rows = collect(vector_stepper([count(3)] * 2, 5, lambda state: (0, {"log_prob": 1.0})))
    for estimate in (GAE, lambda pipe, value: VTrace(pipe, value, value)):
        got, expected = (collect(estimate([rows], value)) for value in (as_given(critic), lambda state, *_: state))
        torch.testing.assert_close(got.advantage, expected.advantage)
    assert critic.dropout.training and not critic.frozen.training and critic.norm.num_batches_tracked == 0


# Bad input


@pytest.mark.parametrize("options", [{"gamma": 1.1}, {"gamma": -0.1}, {"lam": 2}, {"lam": float("nan")}])
def test_numbers_out_of_range(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GAE([], identity, **options)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (lambda state: state[:, None].expand(-1, 2), ValueError, r"value returned the shape \[3, 2\] for 3 rows"),
        (lambda state: state.mean(), ValueError, r"shape \[\] for 3 rows"),
        (lambda state: (state, state), TypeError, "value must return a tensor, not a tuple"),
        (lambda state, memory: state, ValueError, "no 'memory': give the stepper memory="),
        (3, TypeError, "value must be a function"),
    ],
)
def test_a_wrong_critic(value, error, message):
    with pytest.raises(error, match=message):
        gae(make_stepper("list", [count(3)]), 3, value)


@pytest.mark.parametrize("field", ["state", "next_state", "reward", "discount", "episode_id", "step_n", "log_prob"])
def test_a_missing_field(field):
    rows = collect(vector_stepper([count(3)], 3)).replace(log_prob=[0.0] * 3).drop(field)
    with pytest.raises(ValueError, match=f"VTrace needs '{field}'"):
        list(VTrace([rows], identity, learners_log_prob))


def test_single_steps_and_sequences_are_no_batch():
    with pytest.raises(TypeError, match=r"put \.rollouts\(size\) before it"):
        list(single_stepper([count(3)], 3).gae(identity))
    with pytest.raises(ValueError, match="must be one number a row"):
        list(GAE(list(collect(vector_stepper([count(3)], 3)).minibatches(1, length=3)), identity))


SUMMING = {
    "gae": lambda pipe: pipe.gae(identity),
    "vtrace": lambda pipe: pipe.vtrace(identity, learners_log_prob),
    "returns_to_go": lambda pipe: pipe.returns_to_go(),
    "scale_rewards": lambda pipe: pipe.scale_rewards(),
}
MERGING = {
    "n-step": lambda pipe: pipe.nstep(3).firstlast(0.5),
    "gamma 1": lambda pipe: pipe.nstep(3).firstlast(1),
    "skip": lambda pipe: pipe.nskip(3, accumulate=True, gamma=0.5),
}


@pytest.mark.parametrize("env", [count(3, "terminated"), count(7), count(99)])
@pytest.mark.parametrize("merging", MERGING)
@pytest.mark.parametrize("summing", SUMMING)
def test_merged_rows_are_refused(summing, merging, env):
    merged = MERGING[merging](vector_stepper([env], 7, lambda state: (0, {"log_prob": 0.0})))
    with pytest.raises(ValueError, match="merged rows"):
        SUMMING[summing](merged)
    rows = collect(merged)
    for source in ([rows], list(rows) if summing in ("returns_to_go", "scale_rewards") else [rows[1:]]):
        with pytest.raises(ValueError, match=r"merged"):
            list(SUMMING[summing](Stage(source)))
    with pytest.raises(ValueError, match="next_step_n"):
        list(SUMMING[summing](Stage([rows.drop("next_step_n")])))


@pytest.mark.parametrize("summing", SUMMING)
def test_discounted_rows_are_summed_only_if_they_record_their_span(summing):
    rows = collect(vector_stepper([count(3)], 3)).replace(log_prob=[0.0] * 3, discount=[0.5] * 3)
    assert len(collect(SUMMING[summing](Stage([rows])))) == 3
    with pytest.raises(ValueError, match="next_step_n"):
        list(SUMMING[summing](Stage([rows.drop("next_step_n")])))
    assert len(collect(SUMMING[summing](Stage([rows.replace(discount=[1.0] * 3).drop("next_step_n")])))) == 3


def test_stored_single_steps_pass(make_buffer):
    buffer = make_buffer(9)
    vector_stepper([count(3)], 3).nstep(1).firstlast().sink(buffer).run()
    assert gae(StoreReader(buffer, 2), 3).advantage.tolist() == [2.15625, 2.625, 2.5]


def wrapped(function):
    """As DDP and `torch.compile` wrap a module: with a `forward` that hides the parameters."""
    return torch.nn.DataParallel(type("Critic", (torch.nn.Module,), {"forward": staticmethod(function)})())


@pytest.mark.parametrize(
    ("value", "weights"),
    [
        (lambda global_state: global_state, (0, 1, 0)),
        (lambda *, global_state: global_state, (0, 1, 0)),
        (lambda obs, global_state, /: obs + 2 * global_state[:, 0], (1, 2, 0)),
        (lambda step_n, state: 2 * state + step_n, (2, 0, 1)),
        (lambda obs, scale=3, step_n=None, goal=None: scale * obs + step_n, (3, 0, 1)),
        (lambda *inputs, step_n: inputs[0] + step_n, (1, 0, 1)),
        (lambda reward: reward, (1, 0, 0)),  # it has no twin
        (wrapped(lambda global_state, state: global_state[:, 0] - state), (-1, 1, 0)),
    ],
)
def test_a_critic_gets_the_fields_that_its_parameters_name(value, weights):
    (rows,) = VectorStepper([Visits] * 2, seed=0, global_state=True).rollouts(22, count=1)

    def values(prefix):
        columns = rows[f"{prefix}state"], rows[f"{prefix}global_state"][:, 0], rows[f"{prefix}step_n"]
        return sum(weight * column for weight, column in zip(weights, columns))

    (found,) = GAE([rows], value, gamma=0.5, lam=0)
    torch.testing.assert_close(found.value, values(""))
    torch.testing.assert_close(found.value_target, rows.reward + 0.5 * rows.discount * values("next_"))


@pytest.mark.parametrize(
    "log_prob",
    [
        lambda obs, chosen, step_n: -chosen * obs / step_n,
        lambda step_n, chosen, state: -chosen * state / step_n,
        lambda obs, step_n, *, action: -action * obs / step_n,
    ],
)
def test_a_log_prob_gets_the_action_beside_the_fields_that_it_names(log_prob):
    rows = collect(vector_stepper([count(9)], 4, lambda state: (torch.ones(1).long(), {"log_prob": torch.zeros(1)})))
    (found,) = VTrace([rows], torch.zeros_like, log_prob, gamma=0)
    torch.testing.assert_close(found.value_target, rows.reward * (-rows.state / rows.step_n).exp())


def test_a_parameter_that_no_field_fills_is_named():
    rows = collect(VectorStepper(Visits, n=8))
    for value, name in (
        (lambda state, global_state: state, "global_state="),
        (lambda global_state: global_state, "global_state="),
        (lambda state, agent_id: state, "agent_id"),
    ):
        with pytest.raises(ValueError, match=name):
            list(GAE([rows], value))
