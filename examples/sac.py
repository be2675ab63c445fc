"""Soft actor-critic, on Pendulum or on a task with sparse goals.

python examples/sac.py --seed 0
python examples/sac.py --env reach --hindsight    # and without --hindsight, to compare
"""

import copy
import time

import gymnasium as gym
import numpy as np
import torch
from fastcore.script import call_parse
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastrl_lite import HindsightSampler, NStepSampler, ReplayBuffer, StepBatch, VectorStepper, evaluate

NUM_ENVS, CAPACITY, WARMUP, BATCH_SIZE, SAMPLES_PER_INSERT = 4, 100_000, 1_000, 128, 64
HIDDEN, LEARNING_RATE, GAMMA, N_STEP, TARGET_RATE = 64, 3e-3, 0.98, 3, 0.02
EVALUATE_EVERY, EPISODES = 500, 50  # updates, and episodes in each evaluation

State = Tensor | dict[str, Tensor]


class Reach(gym.Env):
    """Move a point to a goal in a 6-D cube, for -1 a step. Random actions almost never get there."""

    place = gym.spaces.Box(-1, 1, (6,))
    observation_space = gym.spaces.Dict({"achieved_goal": place, "desired_goal": place})
    action_space = gym.spaces.Box(-1, 1, (6,))

    @staticmethod
    def compute_terminated(achieved: np.ndarray, desired: np.ndarray, info: dict) -> np.ndarray:
        return np.linalg.norm(achieved - desired, axis=-1) < 0.25

    @staticmethod
    def compute_reward(achieved: np.ndarray, desired: np.ndarray, info: dict) -> np.ndarray:
        return Reach.compute_terminated(achieved, desired, info) - 1.0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.point, self.goal = self.np_random.uniform(-1, 1, (2, 6)).astype(np.float32)
        return {"achieved_goal": self.point, "desired_goal": self.goal}, {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.point = (self.point + 0.2 * action).clip(-1, 1)
        reward = float(self.compute_reward(self.point, self.goal, {}))
        return {"achieved_goal": self.point, "desired_goal": self.goal}, reward, reward == 0, False, {}


def make_env(name: str) -> gym.Env:
    return gym.wrappers.TimeLimit(Reach(), 30) if name == "reach" else gym.make(name)


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs)
    )


def flat(state: State) -> Tensor:
    return (torch.cat(list(state.values()), dim=1) if isinstance(state, dict) else state).float()


class Actor(nn.Module):
    """A normal distribution, squashed into an action space that is centred on zero."""

    def __init__(self, states: int, actions: gym.spaces.Box) -> None:
        super().__init__()
        self.network = mlp(states, 2 * actions.shape[0])
        self.scale = nn.Buffer(torch.tensor(actions.high))

    def sample(self, state: State) -> tuple[Tensor, Tensor]:
        """Actions, and their log-probabilities before scaling."""
        mean, log_std = self.network(flat(state)).chunk(2, dim=1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        drawn = normal.rsample()
        squashed = drawn.tanh()
        return squashed * self.scale, (normal.log_prob(drawn) - (1 - squashed**2 + 1e-6).log()).sum(1)

    def forward(self, state: State) -> Tensor:
        return self.sample(state)[0]

    def greedy(self, state: State) -> Tensor:
        return self.network(flat(state)).chunk(2, dim=1)[0].tanh() * self.scale


class Critics(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.twins = nn.ModuleList([mlp(inputs, 1), mlp(inputs, 1)])

    def forward(self, state: State, action: Tensor) -> Tensor:
        pair = torch.cat([flat(state), action], dim=1)
        return torch.cat([twin(pair) for twin in self.twins], dim=1)


class Learner:
    def __init__(self, env: gym.Env) -> None:
        states, self.actions = gym.spaces.flatdim(env.observation_space), env.action_space.shape[0]
        self.actor, self.critics = Actor(states, env.action_space), Critics(states + self.actions)
        self.targets = copy.deepcopy(self.critics)
        self.log_temperature = nn.Parameter(torch.tensor(-1.0))
        self.actor_optimizer, self.critic_optimizer = (
            torch.optim.Adam(parameters, LEARNING_RATE, fused=True)
            for parameters in ([*self.actor.parameters(), self.log_temperature], self.critics.parameters())
        )

    def learn(self, batch: StepBatch) -> None:
        """Take one gradient step. The target is the same for single, merged and relabelled rows."""
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            action, log_prob = self.actor.sample(batch.next_state)
            next_value = self.targets(batch.next_state, action).amin(1) - temperature * log_prob
            td_target = batch.reward + GAMMA * batch.discount * next_value
        self.critic_optimizer.zero_grad()
        ((self.critics(batch.state, batch.action) - td_target[:, None]) ** 2).mean().backward()
        self.critic_optimizer.step()

        action, log_prob = self.actor.sample(batch.state)
        actor_loss = (temperature * log_prob - self.critics(batch.state, action).amin(1)).mean()
        temperature_loss = -self.log_temperature * (log_prob.detach().mean() - self.actions)
        self.actor_optimizer.zero_grad()
        (actor_loss + temperature_loss).backward(inputs=self.actor_optimizer.param_groups[0]["params"])
        self.actor_optimizer.step()
        with torch.no_grad():
            for target, parameter in zip(self.targets.parameters(), self.critics.parameters()):
                target.lerp_(parameter, TARGET_RATE)


def train(name: str, steps: int, hindsight: bool = False, seed: int = 0) -> list[tuple[int, float, float]]:
    """At each evaluation: the env steps so far, the mean greedy return, and the share of episodes that terminated."""
    torch.manual_seed(seed)
    with make_env(name) as env:
        learner = Learner(env)
        if hindsight:
            sampler = HindsightSampler(env.unwrapped.compute_reward, env.unwrapped.compute_terminated)
        else:
            sampler = NStepSampler(N_STEP, GAMMA)
    buffer = ReplayBuffer(CAPACITY, sampler=sampler, seed=seed)
    stepper = VectorStepper(lambda: make_env(name), learner.actor, num_envs=NUM_ENVS, seed=seed, n=steps, rollout_len=1)
    batches = stepper.sink(buffer).replay(buffer, BATCH_SIZE, SAMPLES_PER_INSERT, WARMUP)

    curve = []
    with stepper, tqdm(total=steps, unit="step", unit_scale=True, disable=None) as bar:
        for update, batch in enumerate(batches, 1):
            learner.learn(batch)
            if update % EVALUATE_EVERY == 0:
                episodes = evaluate(stepper.envs, learner.actor.greedy, EPISODES, seed=seed + update, num_envs=EPISODES)
                curve.append((buffer.total_added, episodes["return"].mean(), (episodes.end == "terminated").mean()))
                bar.set_postfix(greedy_return=curve[-1][1], refresh=False)
                bar.update(buffer.total_added - bar.n)
    return curve


@call_parse
def main(
    env: str = "Pendulum-v1",  # A Gymnasium id with continuous actions, or "reach"
    steps: int = 11_000,  # Env steps to train for
    hindsight: bool = False,  # Relabel goals; without it, the sampler gives 3-step returns
    seed: int = 0,  # Seeds the networks, the envs and the sampler
) -> None:
    """Train SAC, and print its learning curve."""
    torch.set_num_threads(1)  # the networks are too small to gain from more
    start = time.perf_counter()
    for done, mean_return, terminated in train(env, steps, hindsight, seed):
        print(f"{done:>7,} steps: mean greedy return {mean_return:7.1f}, {terminated:4.0%} of episodes terminated")
    print(f"{time.perf_counter() - start:.1f} seconds")
