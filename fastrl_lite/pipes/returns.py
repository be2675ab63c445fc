"""The return that follows each step."""

from collections.abc import Iterable, Sequence

import numpy as np

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.arrays import number_column, require_fields
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.episodes.links import LINK_FIELDS, EpisodeKey, Episodes, ends_episode, link_rows, sum_backward
from fastrl_lite.pipes.items import as_batch, like
from fastrl_lite.pipes.marks import marks_of
from fastrl_lite.pipes.single_steps import SummingStage
from fastrl_lite.runtime.node import ItemKind, Setting, State
from fastrl_lite.runtime.sharding import Shard

_NEEDED = ("reward", *LINK_FIELDS)


@method("returns_to_go")
class ReturnsToGo(SummingStage):
    """Adds `return_to_go`: the discounted rewards from each step to its episode's end, or to a gap.

    It holds rows until their episode ends, and gives them episode by episode. The source's end releases the rest, with
    the rewards that there are.
    """

    def __init__(self, pipe: Iterable[object], gamma: float = 1) -> None:
        super().__init__(pipe, gamma)
        self._episodes: dict[EpisodeKey, list[SimpleStep | StepBatch]] = {}

    def needs_whole_episodes(self) -> bool:
        return True

    def push(self, item: object) -> Sequence[object]:
        return self._release_episodes(self._hold(item))

    def flush(self) -> Sequence[object]:
        return self._release_episodes(list(self._episodes))

    def after_gap(self) -> Sequence[object]:
        return self.flush()

    def _hold(self, item: object) -> list[EpisodeKey]:
        """Keep a packed copy. Returns the episodes that end in it."""
        if type(item) is SimpleStep and not item.is_collated and all(name in item for name in _NEEDED):
            schema, record = item.to_record()
            env_id, _, episode_id, terminated, truncated = marks_of(schema).read(record)
            self._episodes.setdefault((env_id, episode_id), []).append(SimpleStep.from_record(schema, record))
            return [(env_id, episode_id)] if terminated or truncated else []
        batch = as_batch(item)
        if not len(batch):
            return []
        rows = batch.to_rows()
        arrays = rows.arrays()
        require_fields(arrays, _NEEDED, "ReturnsToGo")
        episodes = Episodes(arrays)
        keys = episodes.list_keys()
        for key, positions in zip(keys, episodes.list_rows()):
            self._episodes.setdefault(key, []).append(StepBatch.from_rows(rows[positions]))
        return [keys[episode] for episode in dict.fromkeys(episodes.of_row[ends_episode(arrays)].tolist())]

    def _release_episodes(self, keys: list[EpisodeKey]) -> Sequence[object]:
        parts = [part for key in keys for part in self._episodes.pop(key)]
        if not parts:
            return []
        batch = StepBatch.cat(StepBatch.from_rows(part.to_rows()) for part in parts)
        arrays = batch.to_arrays()
        links = link_rows(arrays)
        self.check_single_steps(batch, arrays, links)
        discounts = number_column(arrays, "discount", np.float64) if "discount" in batch else np.ones(len(batch))
        returns = sum_backward(links, number_column(arrays, "reward", np.float64), self.gamma * discounts)
        return like(parts[-1], batch.to_rows().replace(return_to_go=returns.astype(np.float32)))

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def held_items(self) -> list[object]:
        return [part for parts in self._episodes.values() for part in parts]

    def keep_share(self, shard: Shard) -> None:
        self._episodes = {key: parts for key, parts in self._episodes.items() if shard.owns(key[0])}

    def describe_settings(self) -> dict[str, Setting]:
        return {"gamma": self.gamma}

    def state_dict(self) -> State:
        return {"episodes": self._episodes}

    def load_state_dict(self, state: State) -> None:
        self._episodes = {key: list(parts) for key, parts in state["episodes"].items()}
