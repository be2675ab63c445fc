"""Measuring an agent on whole episodes."""

import contextlib
import copy
import functools
import gc
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch

from fastrl_lite._arguments import check_int
from fastrl_lite.agents import AgentHead
from fastrl_lite.agents.calling import Agent, eval_mode, find_modules
from fastrl_lite.data import StepBatch
from fastrl_lite.datapipes.iter import IterDataPipe
from fastrl_lite.envs import VectorStepper
from fastrl_lite.envs.capture import list_layers
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.vendors import ale, envpool
from fastrl_lite.episodes.statistics import EPISODE_DTYPES
from fastrl_lite.pipes.episode_hook import Episode, EpisodeHook
from fastrl_lite.runtime.graph import walk

if TYPE_CHECKING:
    import pandas as pd


def evaluate(
    envs: Any, agent: Agent | None, episodes: int, *, seed: int | None = None, **stepper_options: Any
) -> "pd.DataFrame":
    """Play exactly `episodes` whole episodes, and return a DataFrame with a row for each, in the order they ended.

    Its columns are those of `buffer.episodes()`. Each env plays an equal share, since the first episodes to end would
    be the short ones. The agent's modules run in eval mode. Afterwards they have their old modes, and agent pipes their
    old state, such as the place in an epsilon schedule. A wrapper with an `update_running_mean` flag, such as
    `NormalizeObservation`, has it turned off meanwhile. In a wrapper with no such flag, running statistics that have a
    `mean`, a `count` and an `update`, such as a `Normalizer` or a `RunningMeanStd`, ignore their updates.

    Args:
        envs: As for `VectorStepper`. An env that another stepper is using is refused, and so are an Atari env whose
            returns would not be the scores of whole games, and a `NormalizeObservation` that has no statistics yet.
        agent: The policy, or None for random actions.
        episodes: How many to play. In a multi-agent game, an episode is one agent's life.
        seed: The seed of the envs.
        **stepper_options: Other arguments of `VectorStepper`, such as `num_envs` and `memory`.
    """
    import pandas as pd

    episodes = check_int("episodes", episodes)
    if stepper_options.get("n") is not None:
        raise TypeError("evaluate takes no n: it steps until the episodes have ended")
    ended: list[Episode] = []
    kept: list[Episode] = []
    shares: _Shares | None = None
    with _borrowed(agent), _Evaluator(envs, agent, seed=seed, **stepper_options) as stepper:
        for rows in EpisodeHook(stepper, ended.append):
            shares = shares or _Shares(rows, episodes, stepper.count_envs() or 1)
            shares.choose_from(rows)
            kept += (episode for episode in ended if episode["episode_id"] in shares.chosen)
            ended.clear()
            if len(kept) == episodes:
                break
    return pd.DataFrame(kept).drop(columns="rows_seen").astype(EPISODE_DTYPES)


class _Evaluator(VectorStepper):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._thaws: list[Callable[[], object]] = []
        super().__init__(*arguments, **options)

    def _prepare_env(self) -> Callable[[EnvHandle], None]:
        return functools.partial(_prepare_env, self._thaws)

    def close_own(self) -> None:
        while self._thaws:
            self._thaws.pop()()
        super().close_own()


def _prepare_env(thaws: list[Callable[[], object]], handle: EnvHandle) -> None:
    """Refuse an env that would give wrong returns, and freeze its statistics. `thaws` gets what undoes that."""
    env = handle.env
    if handle.is_held_elsewhere():
        gc.collect()  # the other stepper may be garbage
        if handle.is_held_elsewhere():
            raise ValueError(
                f"envs holds {env}, which a stepper is using, and evaluate would reset it in mid-episode. "
                "Pass an id or a factory of a new env, or close that stepper first."
            )
    if option := ale.why_not_game_scores(env) or envpool.why_not_game_scores(env):
        raise ValueError(
            f"the returns of {env} are not the scores of whole games, since it has {option}. "
            "Turn that off in the envs for evaluate, or pass the game's id."
        )
    layers: list[Any] = list(list_layers(env))
    # By `dir`, since some wrappers forward every attribute of the env inside.
    has_flag = ["update_running_mean" in dir(layer) for layer in layers]
    moving = [layer for layer, flagged in zip(layers, has_flag) if flagged and layer.update_running_mean]
    is_blank = any(getattr(vars(layer).get("obs_rms"), "count", 1) < 1 for layer in moving)
    if is_blank or any(map(_has_moving_statistics_in_processes, layers)):
        raise ValueError(
            f"{env} would normalize by running statistics that it learns during evaluate, and not by those of "
            "training. Give its wrapper the training env's obs_rms, and set update_running_mean = False."
        )
    for layer in moving:
        layer.update_running_mean = False
        thaws.append(functools.partial(setattr, layer, "update_running_mean", True))
    for layer, flagged in zip(layers, has_flag):
        for part in () if flagged else vars(layer).values():
            if _is_running_statistics(part) and "update" not in vars(part):
                part.update = functools.partial(_skip_update, type(layer).__name__, part)
                thaws.append(functools.partial(delattr, part, "update"))


def _is_running_statistics(part: Any) -> bool:
    has_names = hasattr(type(part), "update") and {"mean", "count", "__dict__"} <= set(dir(part))
    return has_names and isinstance(part.count, int | float | np.number | np.ndarray | torch.Tensor)


def _skip_update(wrapper: str, statistics: Any, /, *arguments: object, **options: object) -> None:
    if not torch.as_tensor(statistics.count >= 1).any():  # checked each time, since an episode's start may clear them
        raise ValueError(
            f"{wrapper} would learn its running statistics during evaluate, and not use those of training. Give it the "
            "training env's. If it is meant to learn them, give it the attribute update_running_mean = False."
        )


def _has_moving_statistics_in_processes(env: object) -> bool:
    if not isinstance(env, gym.vector.AsyncVectorEnv):
        return False
    has_them = env.call("has_wrapper_attr", "update_running_mean")
    return any(env.get_attr("update_running_mean") if all(has_them) else has_them)


@contextlib.contextmanager
def _borrowed(agent: Agent | None) -> Iterator[None]:
    """Put the agent's modules in eval mode. Afterwards restore each pipe's `state_dict`, or else its counters."""
    pipes: list[Any] = list(walk(agent)) if isinstance(agent, AgentHead) else []
    state = copy.deepcopy(pipes[0].state_dict()) if pipes else {}  # the head answers for the others
    numbers = [(pipe, _numbers_of(pipe)) for pipe in pipes if not _has_state(pipe)]
    try:
        with eval_mode([module for holder in pipes or [agent] for module in find_modules(holder)]):
            yield
    finally:
        if pipes:
            pipes[0].load_state_dict(state)
        for pipe, attributes in numbers:
            vars(pipe).update(attributes)


def _has_state(pipe: object) -> bool:
    return not isinstance(pipe, AgentHead) and hasattr(pipe, "state_dict") and hasattr(pipe, "load_state_dict")


def _numbers_of(pipe: object) -> dict[str, object]:
    """Its attributes that are numbers, less torch's own."""
    own = (item for item in vars(pipe).items() if not hasattr(IterDataPipe, item[0]))
    return {name: value for name, value in own if isinstance(value, int | float)}


class _Shares:
    """Chooses episodes as they begin, when nothing is known of their length."""

    def __init__(self, first_rows: StepBatch, episodes: int, listed_envs: int) -> None:
        envs = max(listed_envs, int(first_rows.env_id.max()) + 1)  # those of a vector env are not known sooner
        agents = len(first_rows["agent_id"].unique()) if "agent_id" in first_rows else 1
        self.chosen: set[int] = set()
        self._begun = [0] * envs
        self._wanted: list[range] = []  # of each env's episodes, counted as they begin
        start = 0
        for env in range(envs):
            # Each game takes up the agents where the last left off, or small shares would all be of the first agent.
            share = len(range(env, episodes, envs))
            self._wanted.append(range(start, start + share))
            start = (start + share) % agents

    def choose_from(self, rows: StepBatch) -> None:
        begins = rows.step_n == 1
        for env, episode_id in zip(rows.env_id[begins].tolist(), rows.episode_id[begins].tolist()):
            if self._begun[env] in self._wanted[env]:
                self.chosen.add(episode_id)
            self._begun[env] += 1
