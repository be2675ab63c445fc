"""PPO, for discrete or continuous actions, with a plain or a recurrent policy.

python examples/ppo.py --env Pendulum-v1 --gamma 0.9 --steps 200000
python examples/ppo.py --hide-velocities --recurrent --steps 200000    # and without --recurrent, to compare
python examples/ppo.py --env mpe2.simple_spread_v4    # a game: one policy for all agents, and a centralized critic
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

from fastrl_lite import Normalizer, StepBatch, VectorStepper, evaluate

NUM_ENVS, ROLLOUT, MINIBATCHES, EPOCHS, EVALUATIONS = 16, 2048, 8, 10, 100
SEQUENCE_LENGTH = 16  # the steps through which a recurrent policy's gradient flows
HIDDEN, LEARNING_RATE, LAM, CLIP, VALUE_WEIGHT, MAX_GRADIENT = 64, 1e-3, 0.95, 0.2, 0.5, 0.5


def mlp(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, outputs)
    return nn.Sequential(*layers)


class Agent(nn.Module):
    """An actor and a critic, on the normalized state or on a GRU's memory. A game's critic also sees its `state()`."""

    def __init__(self, states: gym.Space, actions: gym.Space, recurrent: bool, global_states: gym.Space | None) -> None:
        super().__init__()
        inputs, outputs = gym.spaces.flatdim(states), gym.spaces.flatdim(actions)
        features, shared = HIDDEN if recurrent else inputs, gym.spaces.flatdim(global_states) if global_states else 0
        self.norm, self.global_norm = Normalizer(inputs), Normalizer(shared) if shared else None
        self.gru, self.initial_memory = (nn.GRUCell(inputs, HIDDEN), torch.zeros(HIDDEN)) if recurrent else (None, None)
        self.actor, self.critic = mlp(features, outputs), mlp(features + shared, 1)
        self.log_std = None if isinstance(actions, gym.spaces.Discrete) else nn.Parameter(torch.zeros(outputs))

    def encode(self, state: Tensor, memory: Tensor | None) -> Tensor:
        """The features of single states. A GRU's are its next memory too."""
        return self.norm(state) if self.gru is None else self.gru(self.norm(state), memory)

    def unroll(self, batch: StepBatch) -> Tensor:
        """The features of `[batch, time]` sequences. Each sequence and episode starts from the stored memory."""
        features, is_first = [batch.memory[:, 0]], batch.sample_first[..., None]
        for step, state in enumerate(self.norm(batch.state).unbind(1)):
            features.append(self.gru(state, torch.where(is_first[:, step], batch.memory[:, step], features[-1])))
        return torch.stack(features[1:], 1)

    def distribution(self, features: Tensor) -> Distribution:
        if self.log_std is None:
            return Categorical(logits=self.actor(features))
        return Independent(Normal(self.actor(features), self.log_std.exp()), 1)

    def value_head(self, features: Tensor, global_state: Tensor | None) -> Tensor:
        seen = features if global_state is None else torch.cat([features, self.global_norm(global_state)], -1)
        return self.critic(seen)

    def value(self, state: Tensor, memory: Tensor | None = None, global_state: Tensor | None = None) -> Tensor:
        """`gae` passes the fields that these parameters name, where the rows have them."""
        return self.value_head(self.encode(state, memory), global_state)

    def forward(self, state: Tensor, memory: Tensor | None = None, greedy: bool = False) -> tuple[Tensor, dict]:
        policy = self.distribution(features := self.encode(state, memory))
        action = policy.mode if greedy else policy.sample()
        return action, {"log_prob": policy.log_prob(action)} | ({} if memory is None else {"next_memory": features})

    def loss(self, batch: StepBatch) -> Tensor:
        """The clipped objective. It compiles to one graph, with `torch.compile(agent.loss, fullgraph=True)`."""
        features = self.norm(batch.state) if self.gru is None else self.unroll(batch)
        mean = torch.mean if self.gru is None else lambda x: (x * batch.sample_mask).sum() / batch.sample_mask.sum()
        advantage = batch.advantage - mean(batch.advantage)
        advantage = advantage / (mean(advantage**2).sqrt() + 1e-8)
        ratio = (self.distribution(features).log_prob(batch.action) - batch.log_prob).exp()
        error = self.value_head(features, getattr(batch, "global_state", None)).squeeze(-1) - batch.value_target
        return mean(VALUE_WEIGHT * error**2 - torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage))


def learn(loss: Tensor, agent: Agent, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss.backward()
    if dist.is_initialized():  # as DistributedDataParallel would, for a learner that calls only `forward`
        gradients = [parameter.grad for parameter in agent.parameters()]
        dist.all_reduce(total := nn.utils.parameters_to_vector(gradients))
        nn.utils.vector_to_parameters(total / dist.get_world_size(), gradients)
    nn.utils.clip_grad_norm_(agent.parameters(), MAX_GRADIENT)
    optimizer.step()


def names_a_game(env_id: str) -> bool:
    """A PettingZoo game goes by its module, and a Gymnasium env by an id such as `CartPole-v1`."""
    return "." in env_id and "-" not in env_id


def make_env(env_id: str, hide_velocities: bool) -> gym.Env:
    env = importlib.import_module(env_id).parallel_env() if names_a_game(env_id) else gym.make(env_id)
    if not hide_velocities:
        return env
    positions = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda state: state[::2], positions)


def train(
    envs: functools.partial, steps: int, gamma: float = 0.98, recurrent: bool = False, seed: int = 0, **options: object
) -> tuple[Agent, dict[int, float]]:
    """The agent, and the mean return of the last 20 episodes by this rank's env steps. `options` are the stepper's."""
    rank, device = dist.get_rank() if dist.is_initialized() else 0, options.get("device", "cpu")
    torch.manual_seed(seed)
    with VectorStepper([env := envs()]) as probe:
        global_states = getattr(env, "state_space", None)
        agent = Agent(probe.observation_space, probe.action_space, recurrent, global_states).to(device)
    torch.manual_seed(seed + rank)  # ranks start from the same weights, and sample their own actions
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, count := max(1, steps // ROLLOUT))
    options |= {"memory": agent.initial_memory, "global_state": bool(global_states), "dtype": torch.float32}
    sequences = {"length": SEQUENCE_LENGTH, "cross_episodes": True} if recurrent else {}
    episodes, curve = [], {}
    with VectorStepper(envs, agent, num_envs=NUM_ENVS, seed=seed, **options) as stepper:
        rollouts = stepper.on_episode(episodes.append).scale_rewards(gamma).rollouts(ROLLOUT, count)
        for rollout in (bar := tqdm(rollouts.gae(agent.value, gamma, LAM), total=count, disable=bool(rank) or None)):
            for batch in rollout.minibatches(count=MINIBATCHES, epochs=EPOCHS, **sequences):
                learn(agent.loss(batch if device == "cpu" else batch.to(device)), agent, optimizer)
            agent.norm.update(rollout.state)  # only now, since the rows' log_prob came from the old statistics
            if global_states:
                agent.global_norm.update(rollout.global_state)
            schedule.step()
            if episodes:
                curve[episodes[-1]["rows_seen"]] = latest = statistics.fmean(each["return"] for each in episodes[-20:])
                bar.set_postfix(mean_return=latest, refresh=False)
    return agent, curve


def score(agent: Agent, envs: functools.partial, seed: int) -> float:
    """The mean return of the greedy policy."""
    options = {"seed": seed, "num_envs": EVALUATIONS, "memory": agent.initial_memory, "dtype": torch.float32}
    return evaluate(envs, functools.partial(agent.forward, greedy=True), EVALUATIONS, **options)["return"].mean()


@call_parse
def main(
    env: str = "CartPole-v1",  # An id or a game's module. Observations: a flat Box; actions: Box or Discrete
    steps: int = 100_000,  # Env steps to train for, on each rank; in a game, each agent's step counts
    gamma: float | None = None,  # By default 0.98, or 0.9 in a game: mpe2's episodes are short
    recurrent: bool = False,  # Give the policy a GRU
    hide_velocities: bool = False,  # Keep every other number of an observation: CartPole's position and angle
    seed: int = 0,  # Seeds the networks, the envs and the minibatches
    workers: int = 0,  # Processes that step the envs; with 0, this one does
    device: str = "cpu",  # Where the agent acts and learns
) -> None:
    """Train PPO, print its learning curve, and evaluate it."""
    torch.set_num_threads(1)  # the networks are too small to gain from more
    start, envs = time.perf_counter(), functools.partial(make_env, env, hide_velocities)
    gamma = (0.9 if names_a_game(env) else 0.98) if gamma is None else gamma
    if "WORLD_SIZE" in os.environ:  # as torchrun sets it
        dist.init_process_group("gloo")
    agent, curve = train(envs, steps, gamma, recurrent, seed, processes=workers, device=device)
    if dist.is_initialized():
        weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in agent.state_dict().values())
        rank, hashes = dist.get_rank(), [None] * dist.get_world_size()
        dist.all_gather_object(hashes, hashlib.sha256(weights).hexdigest()[:16])
        dist.destroy_process_group()
        if rank:
            return
        print("weights by rank:", *hashes)
    for rows, mean_return in list(curve.items())[:: -max(1, len(curve) // 12)][::-1]:
        share = (mean_return - min(curve.values())) / (max(curve.values()) - min(curve.values()) or 1)
        print(f"{rows:>9,} steps {mean_return:>9.1f} {'#' * round(50 * share)}")
    mean_return, seconds = score(agent, envs, seed + 1), time.perf_counter() - start
    print(f"mean greedy return {mean_return:.1f} over {EVALUATIONS} fresh episodes, {seconds:.1f} seconds")
