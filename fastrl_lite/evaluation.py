"""Measuring an agent on whole episodes."""

from typing import TYPE_CHECKING, Any

from fastrl_lite._arguments import check_int
from fastrl_lite.agents.driver import Agent
from fastrl_lite.data import StepBatch
from fastrl_lite.envs import VectorStepper
from fastrl_lite.episodes.statistics import EPISODE_DTYPES
from fastrl_lite.pipes.episode_hook import Episode, EpisodeHook

if TYPE_CHECKING:
    import pandas as pd


def evaluate(
    envs: Any, agent: Agent | None, episodes: int, *, seed: int | None = None, **stepper_options: Any
) -> "pd.DataFrame":
    """The DataFrame of `buffer.episodes()` for exactly so many whole episodes, in the order that they ended.

    Each env plays an equal share, since the first episodes to end would be the short ones. In a game, an episode is an
    agent's life. The other arguments are those of `VectorStepper`, such as `num_envs` and `memory`. It resets the
    envs, so give it none that are in use.
    """
    import pandas as pd

    episodes = check_int("episodes", episodes)
    if stepper_options.get("n") is not None:
        raise TypeError("evaluate takes no n: it steps until the episodes have ended")
    ended: list[Episode] = []
    kept: list[Episode] = []
    shares: _Shares | None = None
    with VectorStepper(envs, agent, seed=seed, **stepper_options) as stepper:
        for rows in EpisodeHook(stepper, ended.append):
            shares = shares or _Shares(rows, episodes)
            shares.choose_from(rows)
            kept += (episode for episode in ended if episode["episode_id"] in shares.chosen)
            ended.clear()
            if len(kept) == episodes:
                break
    return pd.DataFrame(kept).astype(EPISODE_DTYPES)


class _Shares:
    """Chooses episodes as they begin, when nothing is known of their length."""

    def __init__(self, first_rows: StepBatch, episodes: int) -> None:
        envs = int(first_rows.env_id.max()) + 1  # every env is in the first batch; a factory's are not known sooner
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
