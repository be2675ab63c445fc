"""TorchRL's losses on our rows, against the same losses written by hand; and its collectors' batches as rows."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import start
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.distributions import Categorical
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data.postprocs import MultiStep
from torchrl.envs import (
    Compose,
    GymEnv,
    InitTracker,
    RenameTransform,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from torchrl.modules import ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, DQNLoss, SACLoss
from torchrl.objectives.value import GAE

import fastrl_lite
from fastrl_lite import NStepSampler, PrioritizedSampler, ReplayBuffer, SequenceSampler, StepBatch, VectorStepper
from fastrl_lite.interop import torchrl as conversion

GAMMA = 0.9
pytestmark = pytest.mark.filterwarnings("ignore:::torchrl")


def stepper(env="CartPole-v1", envs=4, agent=None, n=400):
    """At a time limit, `terminated` is set too."""
    torch.manual_seed(0)
    specs = [{"id": env, "kwargs": {"max_episode_steps": 15}}] * envs
    return VectorStepper(specs, agent, seed=0, n=n, terminate_on_truncation=True)


def sample(pipe, sampler=None, size=256):
    buffer = ReplayBuffer(400, sampler=sampler, seed=0)
    pipe.sink(buffer).run()
    if buffer.has_priorities():
        buffer.update_priorities(torch.arange(len(buffer)), torch.rand(len(buffer)) + 0.1)
    return buffer.sample(size)


BATCHES = {
    "single steps": lambda env: sample(stepper(env)),
    "merged": lambda env: sample(stepper(env).nstep(3).firstlast(GAMMA)),
    "merged at the draw": lambda env: sample(stepper(env), NStepSampler(4, GAMMA)),
    "skipped": lambda env: sample(stepper(env).nskip(2, gamma=GAMMA).nstep(2).firstlast(GAMMA)),
    "no counters": lambda env: sample(stepper(env)).select("state", "action", "reward", "discount", "next_state"),
    "prioritized": lambda env: sample(stepper(env), PrioritizedSampler()),
    "padded sequences": lambda env: sample(stepper(env), SequenceSampler(6, pad=True), 32),
    "prioritized sequences": lambda env: sample(stepper(env), SequenceSampler(6, base=PrioritizedSampler()), 128),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_dqn_loss(kind):
    batch, q = BATCHES[kind]("CartPole-v1"), nn.Linear(4, 2)
    actor = QValueActor(q, in_keys=["observation"], action_space="categorical")
    loss = DQNLoss(actor, action_space="categorical", delay_value=False)
    loss.make_value_estimator(gamma=GAMMA)
    td = batch.to_tensordict(layout="torchrl")
    assert td.batch_size == batch.reward.shape and td["next", "done"].shape == (*td.batch_size, 1)
    assert (batch.discount == 0).any() and (kind == "no counters" or (batch.truncated & (batch.discount > 0)).any())

    target = batch.reward + GAMMA * batch.discount * q(batch.next_state).max(-1).values
    errors = (q(batch.state).gather(-1, batch.action[..., None])[..., 0] - target) ** 2
    weights = torch.ones_like(errors)
    if "sample_weight" in batch:
        weights = weights * batch.sample_weight.reshape(len(batch), *[-1] * (errors.ndim - 1))
    if "sample_mask" in batch:
        weights = weights * batch.sample_mask
    torch.testing.assert_close(loss(td)["loss"], (weights * errors).sum() / weights.sum())


class Critic(nn.Linear):
    def forward(self, state, action):
        return super().forward(torch.cat([state, action], -1))


@pytest.mark.parametrize("kind", ["single steps", "merged"])
def test_sac_loss(kind):
    batch, policy, q = (
        BATCHES[kind]("Pendulum-v1"),
        nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()),
        Critic(4, 1),
    )
    head = TensorDictModule(policy, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(head, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)
    critics = [ValueOperator(q, ["observation", "action"])]
    loss = SACLoss(actor, critics, num_qvalue_nets=1, loss_function="l2", alpha_init=0.5, target_entropy=-1.0)
    loss.make_value_estimator(gamma=GAMMA)
    torch.manual_seed(1)
    found = loss(batch.to_tensordict(layout="torchrl"))

    def soft_value(state):
        action, log_prob = TanhNormal(*policy(state)).rsample_and_log_prob()
        return q(state, action)[:, 0] - 0.5 * log_prob

    torch.manual_seed(1)
    target = batch.reward + GAMMA * batch.discount * soft_value(batch.next_state)
    torch.testing.assert_close(found["loss_qvalue"], ((q(batch.state, batch.action)[:, 0] - target) ** 2).mean())
    torch.testing.assert_close(found["loss_actor"], -soft_value(batch.state).mean())


@pytest.mark.parametrize("length", [None, 6])
def test_ppo_loss(length):
    rows = StepBatch.cat(stepper())
    old, new, value = nn.Linear(4, 2), nn.Linear(4, 2), nn.Linear(4, 1)
    rows = rows.replace(log_prob=Categorical(logits=old(rows.state)).log_prob(rows.action).detach())
    (rollout,) = fastrl_lite.GAE([rows], value, GAMMA, 0.8)
    batch = next(rollout.minibatches(64, length=length, seed=0))
    head = TensorDictModule(new, ["observation"], ["logits"])
    actor = ProbabilisticActor(head, ["logits"], distribution_class=Categorical, return_log_prob=True)
    loss = ClipPPOLoss(actor, ValueOperator(value), entropy_bonus=False, loss_critic_type="l2", critic_coeff=1.0)
    found = loss(batch.to_tensordict(layout="torchrl"))

    real = batch.sample_mask if length else slice(None)
    ratio = (Categorical(logits=new(batch.state)).log_prob(batch.action) - batch.log_prob).exp()
    objective = torch.min(ratio * batch.advantage, ratio.clamp(0.8, 1.2) * batch.advantage)
    torch.testing.assert_close(found["loss_objective"], -objective[real].mean())
    torch.testing.assert_close(
        found["loss_critic"], ((value(batch.state)[..., 0] - batch.value_target) ** 2)[real].mean()
    )


def test_its_gae_on_one_env_equals_ours():
    rows, value = StepBatch.cat(stepper(envs=1)), nn.Linear(4, 1)
    td = GAE(gamma=GAMMA, lmbda=0.8, value_network=ValueOperator(value))(rows.to_tensordict(layout="torchrl"))
    (expected,) = fastrl_lite.GAE([rows], value, GAMMA, 0.8)
    torch.testing.assert_close(td["advantage"][:, 0], expected.advantage, rtol=1e-4, atol=1e-4)


def test_rows_come_back():
    rows = StepBatch.cat(VectorStepper("Blackjack-v1", num_envs=2, seed=0, n=40).nstep(2).firstlast(GAMMA))
    rows = rows.replace(log_prob=-rows.reward, lives=rows.step_n, next_lives=rows.next_step_n)
    back = StepBatch.from_tensordict(rows.to_tensordict(layout="torchrl"), layout="torchrl")
    torch.testing.assert_close(dict(back), dict(rows))


def test_rows_that_its_losses_would_misread_are_refused():
    rows = BATCHES["merged"]("CartPole-v1")
    single = BATCHES["single steps"]("CartPole-v1")
    for name, batch in [
        ("next_step_n", rows.drop("next_step_n")),
        ("discount", rows.replace(discount=rows.discount / 2)),
        ("discount", single.replace(discount=single.discount / 2)),
        ("discount", rows.drop("discount")),
        ("next_state", rows.drop("next_state")),
        ("observation", rows.replace(observation=rows.state)),
    ]:
        with pytest.raises(ValueError, match=name):
            batch.to_tensordict(layout="torchrl")
    with pytest.raises(ValueError, match="layout"):
        rows.to_tensordict(layout="rllib")


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    conversion._unfinished.clear()


def collect(envs=2, transforms=(), frames=14, seed=0, **options):
    """The batches of a collector, whose episodes run from one into the next."""

    def make_env():
        return GymEnv("CartPole-v1", max_episode_steps=15, categorical_action_encoding=True)

    env = TransformedEnv(
        SerialEnv(envs, make_env) if envs > 1 else make_env(), Compose(*(kind() for kind in transforms))
    )
    torch.manual_seed(seed)
    env.set_seed(seed)
    return list(Collector(env, None, frames_per_batch=frames, total_frames=10 * frames, **options))


def convert(td):
    return StepBatch.from_tensordict(td, layout="torchrl")


@pytest.mark.parametrize(
    "envs, transforms, options",
    [
        (1, (), {}),
        (2, (), {}),
        (2, (StepCounter,), {"track_traj_ids": False}),
        (2, (InitTracker,), {}),
        (2, (StepCounter, RewardSum), {}),
    ],
)
def test_a_collectors_batches_sink_as_standard_rows(envs, transforms, options):
    batches, buffer = collect(envs, transforms, **options), ReplayBuffer(400, sampler=NStepSampler(3, GAMMA))
    stepper(n=20).sink(buffer).run()  # which fixes the standard fields
    buffer.clear()
    for td in batches:
        buffer.extend(convert(td))
    assert set(convert(batches[0]).list_leaves()) == set(buffer[:].list_leaves())

    rows, grid, ids = buffer[:], torch.cat(batches, -1).reshape(envs, -1), []
    for env, steps in enumerate(grid):
        step_n, own = 0, rows[rows.env_id == env]
        assert len(own) == len(steps)
        for row, step in zip(own, steps):
            step_n, following = step_n + 1, step["next"]
            ids += [row.episode_id.item()] * (step_n == 1)
            assert torch.equal(row.state, step["observation"]) and torch.equal(row.next_state, following["observation"])
            assert (row.action, row.reward, row.proc_id) == (step["action"], 1, os.getpid())
            assert (row.step_n, row.next_step_n, row.total_reward, row.episode_id) == (
                step_n,
                step_n + 1,
                step_n,
                ids[-1],
            )
            assert (row.terminated, row.truncated) == (following["terminated"], following["truncated"])
            assert row.discount == (not following["terminated"])
            step_n *= not following["done"]
    assert len(set(ids)) == len(ids) == len(buffer.episodes()) and rows.terminated.any() and rows.truncated.any()
    assert buffer.sample(100).reward.max().item() == pytest.approx(1 + GAMMA + GAMMA**2)


def test_two_collectors_share_no_episode():
    pairs = zip(collect(seed=1), collect(seed=2))
    first, second = map(StepBatch.cat, zip(*((convert(one), convert(other)) for one, other in pairs)))
    assert not set(first.episode_id.tolist()) & set(second.episode_id.tolist())
    for rows in (first, second):
        assert set(rows.step_n[rows.truncated].tolist()) == {15}


def walk(cells, traj=0, steps_before=None):
    """One env's unfinished steps through `cells`, each rewarded with its cell. `steps_before` adds both counters."""
    cells, count = torch.tensor(cells), len(cells) - 1
    following = {"observation": cells[1:], "reward": cells[1:].float(), "done": torch.zeros(count, dtype=torch.bool)}
    root = {"observation": cells[:-1], "action": cells.diff(), "collector": {"traj_ids": torch.full((count,), traj)}}
    if steps_before is not None:
        root["step_count"] = len(steps_before) + torch.arange(count)
        following["episode_reward"] = sum(steps_before) + following["reward"].cumsum(0)
    return TensorDict(root | {"next": following}, [count])


def test_collectors_that_meet_at_one_observation_are_not_mixed_up():
    for cells in ([0, 1, 5], [0, 2, 3, 5]):
        convert(walk(cells))
    with pytest.raises(ValueError, match="StepCounter"):
        convert(walk([5, 6]))

    short, long, like_long = (convert(walk(cells, 1, [])) for cells in ([0, 1, 5], [0, 2, 3, 5], [0, 3, 2, 5]))
    assert convert(walk([5, 6], 1, [1, 5])).episode_id == short.episode_id[0]
    rows = convert(walk([5, 6], 1, [2, 3, 5]))
    assert (rows.step_n, rows.total_reward) == (4, 16)
    assert rows.episode_id not in torch.cat([long.episode_id, like_long.episode_id])


def test_a_new_collector_does_not_continue_an_episode_that_came_back_to_its_start():
    convert(walk([0, 1, 0]))
    with pytest.raises(ValueError, match="StepCounter"):
        convert(walk([0, 2]))
    assert convert(walk([0, 2], steps_before=[])).step_n == 1


def test_an_episode_goes_on_in_only_one_way():
    convert(walk([0, 1]))
    convert(walk([1, 2]))
    with pytest.raises(ValueError, match="StepCounter"):
        convert(walk([1, 3]))


def test_a_loop_that_may_be_the_same_batch_again_is_refused():
    convert(walk([0, 1]))
    convert(walk([1, 2, 1]))
    with pytest.raises(ValueError, match="StepCounter"):
        convert(walk([1, 2, 1]))


def test_an_episode_starts_with_a_batch_only_once():
    convert(walk([0, 1]).set(("next", "done"), torch.tensor([True])))
    assert convert(walk([0, 1], traj=1)).step_n == 1
    with pytest.raises(ValueError, match="StepCounter"):
        convert(walk([2, 3], traj=1))


def test_collectors_with_one_seed_share_no_episode():
    pairs = [(convert(td), convert(td)) for td in collect()]  # which is also each batch twice
    first, second = map(StepBatch.cat, zip(*pairs))
    assert list(first.drop("episode_id")) == list(second.drop("episode_id"))
    assert set(first.step_n[first.truncated].tolist()) == {15}
    both = StepBatch.cat([first, second])
    assert len(set(zip(both.episode_id.tolist(), both.step_n.tolist()))) == len(both)


def test_an_old_batch_converts_again():
    batches = collect()
    rows = [convert(td).drop("episode_id") for td in batches]
    assert [list(convert(td).drop("episode_id")) for td in batches[::-1]] == [list(one) for one in rows[::-1]]


@pytest.mark.parametrize("envs, converted", [(1, 0), (1, 2), (2, 0), (2, 3)])
def test_a_skipped_batch_is_refused_and_can_be_made_up(envs, converted):
    batches = collect(envs, frames=17 * envs)
    rows = [convert(td) for td in batches[:converted]]
    with pytest.raises(ValueError, match="StepCounter"):
        convert(batches[converted + 1])
    rows = StepBatch.cat(rows + [convert(td) for td in batches[converted:]])
    assert set(rows.step_n[rows.truncated].tolist()) == {15}


def test_a_forked_process_goes_on_under_another_episode_id():
    before = convert(walk([0, 1, 2]))

    def go_on():
        rows = convert(walk([2, 7]))
        assert (rows.step_n, rows.total_reward) == (3, 10) and rows.episode_id != before.episode_id[0]

    child = start(go_on)
    child.join()
    assert child.exitcode == 0 and convert(walk([2, 3])).episode_id == before.episode_id[0]


def test_threads_convert_a_collector_each():
    def run(first):
        return StepBatch.cat(convert(walk([cell, cell + 1])) for cell in range(first, first + 50))

    with ThreadPoolExecutor(4) as pool:
        for rows in pool.map(run, range(0, 400, 100)):
            assert rows.step_n.tolist() == list(range(1, 51)) and len(rows.episode_id.unique()) == 1


def counted_cartpole():
    env = GymEnv("CartPole-v1", max_episode_steps=15, categorical_action_encoding=True)
    return TransformedEnv(env, Compose(StepCounter(), RewardSum()))


@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
def test_collectors_of_several_processes(kind, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "get_start_method", lambda **_: "fork")  # which saves their imports
    collector = kind([counted_cartpole] * 2, None, frames_per_batch=14, total_frames=280)
    try:
        batches = [td.clone() for td in collector]
    finally:
        collector.shutdown()
    counted = StepBatch.cat(map(convert, batches))
    assert len(counted.episode_id.unique()) == (counted.step_n == 1).sum()
    assert torch.equal(counted.step_n, torch.cat([td["next", "step_count"].flatten() for td in batches]))
    plain = [td.exclude("step_count", ("next", "episode_reward")) for td in batches]
    conversion._unfinished.clear()
    if kind is MultiSyncCollector:
        assert list(StepBatch.cat(map(convert, plain)).drop("episode_id")) == list(counted.drop("episode_id"))
        with pytest.raises(ValueError, match="StepCounter"):
            convert(torch.cat(plain[0].unbind(0)))  # as with `cat_results=-1`


def test_padded_trajectories_lose_their_padding():
    with pytest.raises(ValueError, match="StepCounter"):
        convert(collect(split_trajs=True)[0])
    rows = StepBatch.cat(map(convert, collect(transforms=[StepCounter], split_trajs=True, seed=3)))
    assert len(rows) == 140 and (rows.reward == 1).all() and set(rows.step_n[rows.truncated].tolist()) == {15}


def test_other_keys_become_the_state_or_extras():
    (td, *_) = collect(transforms=[lambda: RenameTransform(["observation"], ["pixels"])])
    td["action_log_prob"], td["state_value"] = torch.rand(2, 7), torch.rand(2, 7, 1)
    rows = convert(td)
    assert torch.equal(rows.next_state["pixels"], td["next", "pixels"].flatten(0, 1))
    assert torch.equal(rows.log_prob, td["action_log_prob"].flatten()) and rows.value.shape == (14,)


def test_a_batch_from_the_middle_of_a_run_needs_its_counters():
    td = collect(transforms=(StepCounter, RewardSum), seed=4)[1]
    with pytest.raises(ValueError, match="RewardSum"):
        convert(td.exclude("episode_reward", ("next", "episode_reward")))
    rows = convert(td)
    assert rows.step_n[0] == rows.total_reward[0] == 8


def test_steps_that_are_merged_or_out_of_order_are_refused():
    td = collect(envs=1, frames=60, seed=5)[0]
    for name, wrong in [
        ("MultiStep", MultiStep(GAMMA, 3)(td)),
        ("order", td[torch.randperm(60)]),
        ("order", td[::2]),
        ("action", td.exclude("action")),
        ("next", td.exclude("next")),
        ("reward", td.clone().set(("next", "reward"), torch.zeros(60, 2, 1))),
    ]:
        with pytest.raises(ValueError, match=name):
            convert(wrong)
