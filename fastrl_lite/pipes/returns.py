"""Pipes that add up the rewards of an episode: returns to go, and reward scaling."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from fastrl_lite._arguments import check_choice, check_float
from fastrl_lite._core.steps import is_one_step
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.arrays import Arrays, require_fields
from fastrl_lite.data.display import counted
from fastrl_lite.data.merged import NEXT_STEP_N
from fastrl_lite.data.schema import Schema
from fastrl_lite.episodes.links import LINK_FIELDS, EpisodeKey, Links
from fastrl_lite.episodes.returns import LEAST_VARIANCE, OpenEpisodes, ReturnScale, link_single_steps, returns_to_go
from fastrl_lite.episodes.windows import step_fields
from fastrl_lite.pipes.items import as_batch, like
from fastrl_lite.pipes.nstep import joining_pipes
from fastrl_lite.pipes.upstream import is_fed_by_steppers, upstream
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.graph import DataPipe, pipe_name
from fastrl_lite.runtime.pipe import ItemKind, Length, Setting, ShardedSource, State
from fastrl_lite.runtime.sharding import Shard


class SummingStage(Stage):
    """A pipe that adds up the rewards of single steps, discounted by `gamma`."""

    def __init__(self, pipe: Iterable[object], gamma: float) -> None:
        super().__init__(pipe)
        self.gamma = check_float("gamma", gamma, 0, 1)
        self.check_chain()

    def check_chain(self) -> None:
        super().check_chain()
        if joining := joining_pipes(self):
            raise ValueError(
                f"{pipe_name(self)} needs single steps, not the merged rows or windows of {pipe_name(joining[0])}: "
                "put it first"
            )

    def link_steps(self, batch: StepBatch, needed: Sequence[str]) -> tuple[Arrays, Links]:
        """The batch's columns and links. It must have the `needed` fields, and only single steps."""
        arrays, name = batch.to_arrays(), pipe_name(self)
        require_fields(arrays, needed, name)
        return arrays, link_single_steps(arrays, batch.merged_gamma, self.gamma, name)


class ReturnsToGo(SummingStage):
    """Add `return_to_go`: the discounted sum of the rewards from each step to its episode's end.

    Rows are held until their episode ends, and come episode by episode.

    Args:
        pipe: Single steps, one by one or in batches.
        gamma: The discount factor.
        unfinished: What becomes of rows whose return is unknown. With "drop", an episode that a stepper has not
            finished waits for the next pass, and rows before a gap or at a store's end are left out, with a warning
            that counts them. With "partial", a pass gives all its rows, with the sum of the rewards that there are.
    """

    _envs_go_on = False  # whether a later pass can finish an episode
    _may_be_endless = False

    def __init__(
        self, pipe: Iterable[object], gamma: float = 1, *, unfinished: Literal["drop", "partial"] = "drop"
    ) -> None:
        super().__init__(pipe, gamma)
        self.unfinished = check_choice("unfinished", unfinished, ("drop", "partial"))
        self._open = OpenEpisodes()
        self._gives_steps = False
        self._left_out = 0  # rows, since the last warning
        self._checked_schema: Schema | None = None  # that of the latest rows, if they have `next_step_n`

    def check_chain(self) -> None:
        super().check_chain()
        restarts = any(
            isinstance(part, DataLoader) and part.num_workers and not part.persistent_workers for part in upstream(self)
        )
        worker = get_worker_info()
        may_end_with_pass = worker is not None and isinstance(worker.dataset, DataPipe)  # in a plain DataLoader
        self._envs_go_on = is_fed_by_steppers(self) and not restarts and not may_end_with_pass
        firsts = (part for part in upstream(self) if isinstance(part, ShardedSource))
        self._may_be_endless = any(part.measure_pass(Shard()).rows == math.inf for part in firsts)

    def needs_whole_episodes(self) -> bool:
        return True

    def push(self, item: object) -> Sequence[object]:
        begun, ended = self._hold(item)
        if self._envs_go_on:  # an env that begins an episode will never finish the one before
            ended = [(env_id, episode_id - 1) for env_id, episode_id in begun] + ended
        return self._release_episodes(ended) if ended else ()

    def flush(self) -> Sequence[object]:
        waits = self._envs_go_on and self.unfinished == "drop"
        released = () if waits else self._release_episodes(list(self._open.runs))
        self._warn_of_rows_left_out()
        return released

    def _warn_of_rows_left_out(self) -> None:
        left_out, self._left_out = self._left_out, 0
        if left_out:
            warnings.warn(
                f"{pipe_name(self)} left out {counted(left_out, 'row')} whose return is unknown, since the episode has "
                'a gap or no end. unfinished="partial" keeps them, with the rewards that there are',
                stacklevel=2,
            )

    def discard_items(self) -> None:
        self._open, self._left_out = OpenEpisodes(), 0
        super().discard_items()

    def _hold(self, item: object) -> tuple[list[EpisodeKey], list[EpisodeKey]]:
        """Returns the episodes that begin in this item, and those that end in it."""
        self._gives_steps = False
        if is_one_step(item):
            self._gives_steps = True
            schema, record = item.to_record()
            if schema is self._checked_schema:
                key, span, ends = step_fields(schema).read(record)
                if span == 1:
                    return self._open.add(key, schema, record), [key] if ends else []
        batch = as_batch(item)
        if not len(batch):
            return [], []
        self.link_steps(batch, ("reward", *LINK_FIELDS))
        rows = batch.to_rows()
        self._checked_schema = rows.schema if NEXT_STEP_N in batch else None
        return self._open.add_rows(rows)

    def _release_episodes(self, keys: list[EpisodeKey]) -> Sequence[object]:
        rows = self._open.take(keys)
        if rows is None:
            return ()
        returns, is_whole = returns_to_go(rows, self.gamma)
        if self.unfinished == "drop" and not is_whole.all():
            self._left_out += int((~is_whole).sum())
            if self._may_be_endless:  # so no flush may come
                self._warn_of_rows_left_out()
            rows, returns = rows[is_whole], returns[is_whole]
        if self._gives_steps or not len(rows):
            return list(StepBatch.from_rows(rows.replace(return_to_go=returns)))
        return [StepBatch.from_rows(rows, {"return_to_go": torch.from_numpy(returns)})]

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def held_items(self) -> list[object]:
        return [item for items in self.state_dict()["episodes"].values() for item in items]

    def keep_share(self, shard: Shard) -> None:
        self._open.runs = {key: runs for key, runs in self._open.runs.items() if shard.owns(key[0])}

    def describe_settings(self) -> dict[str, Setting]:
        return {"gamma": self.gamma}

    def state_dict(self) -> State:
        held = {key: StepBatch.from_rows(rows) for key, rows in self._open.list_rows().items()}
        return {"episodes": {key: list(batch) if self._gives_steps else [batch] for key, batch in held.items()}}

    def load_state_dict(self, state: State) -> None:
        self._open = OpenEpisodes()
        for items in state["episodes"].values():
            for item in items:
                self._gives_steps = isinstance(item, SimpleStep)
                self._open.add_rows(item.to_rows())


class RewardScaler(SummingStage):
    """Divide `reward` by the running deviation of the discounted return. `total_reward` stays raw.

    The deviation moves with each row, so it does not matter where batches are cut. No reward is scaled up until
    returns have varied, and some env is past its first episode or its 100th step.

    Args:
        pipe: Single steps, one by one or in batches.
        gamma: The discount factor of the return.
        clip: The largest size of a scaled reward, or None for no limit.
    """

    def __init__(self, pipe: Iterable[object], gamma: float = 0.99, clip: float | None = 10) -> None:
        super().__init__(pipe, gamma)
        self.clip = None if clip is None else check_float("clip", clip, LEAST_VARIANCE)
        self._scale = ReturnScale()

    def needs_whole_episodes(self) -> bool:
        return True

    def push(self, item: object) -> Sequence[object]:
        batch = as_batch(item)
        if not len(batch):
            return [item]
        arrays, _ = self.link_steps(batch, ("reward", "episode_id"))
        rewards = self._scale.divide(arrays, self.gamma)
        if self.clip is not None:
            rewards = rewards.clip(-self.clip, self.clip)
        return like(item, batch.to_rows().replace(reward=rewards.astype(np.float32)))

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def measure_pass(self, shard: Shard) -> Length:
        return self.source_length(shard)

    def keep_share(self, shard: Shard) -> None:
        self._scale.returns = {key: value for key, value in self._scale.returns.items() if shard.owns(key[0])}

    def describe_settings(self) -> dict[str, Setting]:
        return {"gamma": self.gamma, "clip": self.clip}

    def state_dict(self) -> State:
        return self._scale.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._scale.load_state_dict(state)
