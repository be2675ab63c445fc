"""PPO, for discrete or continuous actions, with a plain or a recurrent policy.

python examples/ppo.py --seed 0
python examples/ppo.py --env Pendulum-v1 --gamma 0.9 --steps 200000
python examples/ppo.py --hide-velocities --recurrent --steps 200000    # and without --recurrent, to compare
python examples/ppo.py --env mpe2.simple_spread_v4    # a game, whose agents share the policy
torchrun --nproc-per-node 2 examples/ppo.py    # each rank steps its own envs, and their gradients are averaged
"""

import functools
import hashlib
import importlib
import os
import statistics
import time

import gymnasium as gym
import torch
import torch.distributed as dist
from fastcore.script import call_parse
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from tqdm.auto import tqdm

from fastrl_lite import Normalizer, StepBatch, SyncedPolicy, VectorStepper, data_loader, evaluate

NUM_ENVS, ROLLOUT, MINIBATCH, EPOCHS = 16, 2048, 256, 10
RUN_LENGTH = 16  # the steps through which a recurrent policy's gradient flows
HIDDEN, LEARNING_RATE, LAM, CLIP = 64, 1e-3, 0.95, 0.2
VALUE_WEIGHT, MAX_GRADIENT = 0.5, 0.5
EPISODES = 100  # in the evaluation


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, outputs)
    )


class Agent(nn.Module):
    """An actor and a critic, which read the normalized state, or else a GRU that does."""

    def __init__(self, states: gym.Space, actions: gym.Space, recurrent: bool) -> None:
        super().__init__()
        is_discrete = isinstance(actions, gym.spaces.Discrete)
        inputs, outputs = gym.spaces.flatdim(states), gym.spaces.flatdim(actions)
        self.norm = Normalizer(inputs)
        self.gru = nn.GRU(inputs, HIDDEN, batch_first=True) if recurrent else None
        self.initial_memory = torch.zeros(HIDDEN) if recurrent else None
        self.actor = mlp(HIDDEN if recurrent else inputs, outputs)
        self.critic = mlp(HIDDEN if recurrent else inputs, 1)
        self.log_std = None if is_discrete else nn.Parameter(torch.zeros(outputs))

    def read(self, state: Tensor, memory: Tensor | None) -> Tensor:
        """Features of single states, or of runs from the memory at their start. A GRU's are its next memory too."""
        state = self.norm(state)
        if self.gru is None:
            return state
        features, _ = self.gru(state.view(len(state), -1, state.shape[-1]), memory[None])
        return features.view(*state.shape[:-1], HIDDEN)

    def choices(self, features: Tensor) -> Distribution:
        if self.log_std is None:
            return Categorical(logits=self.actor(features))
        return Independent(Normal(self.actor(features), self.log_std.exp()), 1)

    def value(self, state: Tensor, memory: Tensor | None = None) -> Tensor:
        return self.critic(self.read(state, memory))

    def forward(self, state: Tensor, memory: Tensor | None = None, greedy: bool = False) -> tuple[Tensor, dict]:
        features = self.read(state, memory)
        choices = self.choices(features)
        action = choices.mode if greedy else choices.sample()
        extras = {} if memory is None else {"next_memory": features}
        return action, extras | {"log_prob": choices.log_prob(action)}


def average_gradients(agent: Agent) -> None:
    """Over ranks. `DistributedDataParallel` would do it for a learner that calls only `forward`."""
    gradients = [parameter.grad for parameter in agent.parameters()]
    total = nn.utils.parameters_to_vector(gradients)
    dist.all_reduce(total)
    nn.utils.vector_to_parameters(total / dist.get_world_size(), gradients)


def learn(batch: StepBatch, agent: Agent, optimizer: torch.optim.Optimizer) -> None:
    """Take one gradient step on the clipped objective."""
    is_recurrent = agent.gru is not None
    features = agent.read(batch.state, batch.memory[:, 0].contiguous() if is_recurrent else None)
    real = batch.sample_mask if is_recurrent else slice(None)  # runs are padded
    features, advantage = features[real], batch.advantage[real]
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    ratio = (agent.choices(features).log_prob(batch.action[real]) - batch.log_prob[real]).exp()
    policy_loss = -torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
    value_loss = nn.functional.mse_loss(agent.critic(features).squeeze(1), batch.value_target[real])
    optimizer.zero_grad()
    (policy_loss + VALUE_WEIGHT * value_loss).backward()
    if dist.is_initialized():
        average_gradients(agent)
    nn.utils.clip_grad_norm_(agent.parameters(), MAX_GRADIENT)
    optimizer.step()


def names_a_game(env_id: str) -> bool:
    """A PettingZoo game goes by its module, and a Gymnasium env by an id such as `CartPole-v1`."""
    return "." in env_id and "-" not in env_id


def make_env(env_id: str, hide_velocities: bool) -> gym.Env:
    if names_a_game(env_id):
        return importlib.import_module(env_id).parallel_env()
    env = gym.make(env_id)
    if not hide_velocities:
        return env
    positions = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda state: state[::2], positions)


def train(
    envs: functools.partial, steps: int, gamma: float = 0.98, recurrent: bool = False, seed: int = 0, workers: int = 0
) -> tuple[Agent, list[tuple[int, float]]]:
    """The agent, and for each rollout this rank's env steps so far and the mean return of its last 20 episodes."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(seed)
    with VectorStepper(envs) as probe:
        agent = Agent(probe.observation_space, probe.action_space, recurrent)
    if rank:
        torch.manual_seed(seed + rank)  # ranks start from the same weights, and sample their own actions
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    count = max(1, steps // ROLLOUT)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, count)
    policy = SyncedPolicy(agent)

    episodes, curve = [], []
    stepper = VectorStepper(envs, policy, num_envs=NUM_ENVS, seed=seed, memory=agent.initial_memory)
    loader = data_loader(stepper, workers)
    rollouts = loader.on_episode(episodes.append).scale_rewards(gamma).rollouts(ROLLOUT, count)
    size, length = (MINIBATCH // RUN_LENGTH, RUN_LENGTH) if recurrent else (MINIBATCH, None)
    # Every rank must take as many gradient steps, however many runs its rollout has.
    amount = {"count": ROLLOUT // MINIBATCH} if dist.is_initialized() else {"size": size}

    with tqdm(total=count * ROLLOUT, unit="step", unit_scale=True, disable=True if rank else None) as bar:
        for number, rollout in enumerate(rollouts.gae(agent.value, gamma, LAM), 1):
            for batch in rollout.minibatches(**amount, epochs=EPOCHS, length=length):
                learn(batch, agent, optimizer)
            agent.norm.update(rollout.state)  # only now, since the rows' log_prob came from the old statistics
            schedule.step()
            policy.publish()
            if episodes:
                curve.append((number * ROLLOUT, statistics.fmean(episode["return"] for episode in episodes[-20:])))
                bar.set_postfix(mean_return=curve[-1][1], refresh=False)
            bar.update(ROLLOUT)
    loader.close()
    return agent, curve


def score(agent: Agent, envs: functools.partial, seed: int) -> float:
    """The mean return of the likeliest actions."""
    greedy = functools.partial(agent.forward, greedy=True)
    episodes = evaluate(envs, greedy, EPISODES, seed=seed, num_envs=EPISODES, memory=agent.initial_memory)
    return episodes["return"].mean()


def print_curve(curve: list[tuple[int, float]]) -> None:
    returns = [mean_return for _, mean_return in curve]
    for steps, mean_return in curve[:: -max(1, len(curve) // 12)][::-1]:
        share = (mean_return - min(returns)) / (max(returns) - min(returns) or 1)
        print(f"{steps:>9,} steps {mean_return:>9.1f} {'#' * round(50 * share)}")


def fingerprint(agent: Agent) -> str:
    """A hash of the weights and the Normalizer's statistics, by which to see that ranks agree."""
    data = b"".join(tensor.numpy().tobytes() for tensor in agent.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


@call_parse
def main(
    env: str = "CartPole-v1",  # An id or a game's module. Observations: a flat Box; actions: that, or Discrete
    steps: int = 100_000,  # Env steps to train for, on each rank; in a game, each agent's step counts
    gamma: float | None = None,  # By default 0.98, or 0.9 in a game: the rounds of mpe2's are short
    recurrent: bool = False,  # Give the policy a GRU
    hide_velocities: bool = False,  # Keep every other number of an observation: CartPole's position and angle
    seed: int = 0,  # Seeds the networks, the envs and the minibatches
    workers: int = 0,  # Processes that step the envs; with 0, this one does
) -> None:
    """Train PPO, print its learning curve, and evaluate it."""
    torch.set_num_threads(1)  # the networks are too small to gain from more
    start = time.perf_counter()
    envs = functools.partial(make_env, env, hide_velocities)
    if gamma is None:
        gamma = 0.9 if names_a_game(env) else 0.98
    if "WORLD_SIZE" in os.environ:  # as torchrun sets it
        dist.init_process_group("gloo")
    agent, curve = train(envs, steps, gamma, recurrent, seed, workers)
    if dist.is_initialized():
        rank, fingerprints = dist.get_rank(), [None] * dist.get_world_size()
        dist.all_gather_object(fingerprints, fingerprint(agent))
        dist.destroy_process_group()
        if rank:
            return
        print("weights by rank:", *fingerprints)
    print_curve(curve)
    mean_return, seconds = score(agent, envs, seed + 1), time.perf_counter() - start
    print(f"mean greedy return {mean_return:.1f} over {EPISODES} fresh episodes, {seconds:.1f} seconds")
