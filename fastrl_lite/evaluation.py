"""Measuring an agent on whole episodes."""

import collections
from typing import TYPE_CHECKING, Any

from fastrl_lite._arguments import check_int
from fastrl_lite.agents.driver import Agent
from fastrl_lite.envs import VectorStepper
from fastrl_lite.interop.episodes import EPISODE_DTYPES
from fastrl_lite.pipes.episode_hook import Episode, EpisodeHook

if TYPE_CHECKING:
    import pandas as pd


def evaluate(
    envs: Any, agent: Agent | None, episodes: int, *, seed: int | None = None, **stepper_options: Any
) -> "pd.DataFrame":
    """The DataFrame of `buffer.episodes()` for exactly so many whole episodes, in the order that they ended.

    Each env plays an equal share, since the first episodes to end would be the short ones; a game's share is the lives
    that begin first. The other arguments are those of `VectorStepper`, such as `num_envs` and `memory`. It resets the
    envs, so give it none that are in use.
    """
    import pandas as pd

    episodes = check_int("episodes", episodes)
    if stepper_options.get("n") is not None:
        raise TypeError("evaluate takes no n: it steps until the episodes have ended")
    ended: list[Episode] = []
    kept: list[Episode] = []
    chosen: set[int] = set()
    owed: collections.Counter[int] = collections.Counter()
    with VectorStepper(envs, agent, seed=seed, **stepper_options) as stepper:
        for rows in EpisodeHook(stepper, ended.append):
            if not owed:  # every env is in the first batch; a factory's number of envs is not known sooner
                env_count = int(rows.env_id.max()) + 1
                owed.update(episode % env_count for episode in range(episodes))
            begins = rows.step_n == 1
            for env_id, episode_id in zip(rows.env_id[begins].tolist(), rows.episode_id[begins].tolist()):
                if owed[env_id]:
                    owed[env_id] -= 1
                    chosen.add(episode_id)
            kept += (episode for episode in ended if episode["episode_id"] in chosen)
            ended.clear()
            if len(kept) == episodes:
                break
    return pd.DataFrame(kept).astype(EPISODE_DTYPES)
