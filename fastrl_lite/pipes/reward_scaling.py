"""Keeping returns near one in size, whatever the env's rewards are."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from fastrl_lite._arguments import check_float
from fastrl_lite.data.arrays import number_column, require_fields
from fastrl_lite.data.kernels import kernel
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.episodes.links import EpisodeKey, Episodes, ends_episode
from fastrl_lite.pipes.items import as_batch, like
from fastrl_lite.pipes.single_steps import SummingStage
from fastrl_lite.runtime.node import ItemKind, Setting, State
from fastrl_lite.runtime.sharding import Shard

_COUNT, _MEAN, _VARIANCE = range(3)
_PRIOR = (1e-4, 0.0, 1.0)  # a sliver of a row, so that the first has a deviation to be divided by
_LEAST_VARIANCE = 1e-8


@method("scale_rewards")
class RewardScaler(SummingStage):
    """Divides `reward` by the running deviation of the discounted return, and keeps it within ±`clip`.

    The deviation moves with each row, so it does not matter where batches are cut. `total_reward` stays raw.
    """

    def __init__(self, pipe: Iterable[object], gamma: float = 0.99, clip: float | None = 10) -> None:
        super().__init__(pipe, gamma)
        self.clip = None if clip is None else check_float("clip", clip, _LEAST_VARIANCE)
        self._moments = np.array(_PRIOR)
        self._returns: dict[EpisodeKey, float] = {}  # so far, of the episodes that go on

    def needs_whole_episodes(self) -> bool:
        return True

    def push(self, item: object) -> Sequence[object]:
        batch = as_batch(item)
        if not len(batch):
            return [item]
        rows = batch.to_rows()
        arrays = rows.arrays()
        require_fields(arrays, ("reward", "episode_id"), "RewardScaler")
        self.check_single_steps(batch, arrays)
        rewards = number_column(arrays, "reward", np.float64).copy()
        if not np.isfinite(rewards).all():
            raise ValueError(f"a reward of {rewards[~np.isfinite(rewards)][0]} would spoil the scale of all later ones")

        episodes = Episodes(arrays)
        keys = episodes.list_keys()
        returns = np.array([self._returns.get(key, 0.0) for key in keys])
        _scale(episodes.of_row, returns, self._moments, self.gamma, rewards)
        self._returns.update(zip(keys, returns.tolist()))
        for episode in episodes.of_row[ends_episode(arrays)].tolist():
            self._returns.pop(keys[episode], None)
        if self.clip is not None:
            rewards = rewards.clip(-self.clip, self.clip)
        return like(item, rows.replace(reward=rewards.astype(np.float32)))

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def keep_share(self, shard: Shard) -> None:
        self._returns = {key: value for key, value in self._returns.items() if shard.owns(key[0])}

    def describe_settings(self) -> dict[str, Setting]:
        return {"gamma": self.gamma, "clip": self.clip}

    def state_dict(self) -> State:
        return {"moments": self._moments.tolist(), "returns": dict(self._returns)}

    def load_state_dict(self, state: State) -> None:
        self._moments, self._returns = np.array(state["moments"]), dict(state["returns"])


@kernel
def _scale(episodes: np.ndarray, returns: np.ndarray, moments: np.ndarray, gamma: float, rewards: np.ndarray) -> None:
    """Take each reward into its episode's return, and that into the moments. Then scale the reward in place."""
    for row in range(len(rewards)):
        episode = episodes[row]
        returns[episode] = gamma * returns[episode] + rewards[row]
        moments[_COUNT] += 1
        share, shift = 1 / moments[_COUNT], returns[episode] - moments[_MEAN]
        moments[_MEAN] += share * shift
        moments[_VARIANCE] = (1 - share) * (moments[_VARIANCE] + share * shift * shift)
        rewards[row] /= math.sqrt(moments[_VARIANCE] + _LEAST_VARIANCE)
