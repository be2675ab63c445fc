"""Rows with a goal, as offline goal-conditioned RL takes them."""

import functools
import math

import numpy as np

from fastrl_lite._arguments import check_float
from fastrl_lite.data import StepBatch
from fastrl_lite.data.schema import Schema
from fastrl_lite.episodes.index import EpisodeIndex
from fastrl_lite.samplers.anchored import RowBuilder, refuse_merged_rows
from fastrl_lite.samplers.base import Sampler
from fastrl_lite.samplers.fields import Fields, Paths, check_names_are_free, read_leaves, select_paths, to_batch
from fastrl_lite.samplers.ring_view import PADDING, RingView

GOAL, GOAL_STEPS = "goal", "goal_steps"


class GoalSampler(RowBuilder):
    """Adds a `goal` to each row, which is an observation, and `goal_steps`, the steps from the row's `state` to it.

    A future goal is a geometric number of steps on, cut at the last observation that the buffer has of the episode,
    which is the last row's `next_state` if rows have one. No goal comes from beyond a gap. If `fields=` names parts of
    `state`, the goal has those parts. A buffer with a row that spans several steps is refused.

    Args:
        gamma: Future goals are `1 / (1 - gamma)` steps on in the mean, before the cut.
        current: The share of rows whose goal is their own `state`, at 0 steps.
        future: The share whose goal is a later observation of their episode.
        random: The share whose goal is any row's `state`, with -1 as `goal_steps`. The three shares add up to 1.
        base: The sampler that chooses the rows. The default is uniform.
    """

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        current: float = 0.2,
        future: float = 0.5,
        random: float = 0.3,
        base: Sampler | None = None,
    ) -> None:
        super().__init__(base)
        self._gamma = check_float("gamma", gamma, 0, 1)
        shares = {"current": current, "future": future, "random": random}
        self._shares = {name: check_float(name, share, 0, 1) for name, share in shares.items()}
        if not math.isclose(sum(self._shares.values()), 1, abs_tol=1e-6):
            raise ValueError(f"current, future and random must add up to 1, not {current} + {future} + {random}")

    def settings(self) -> dict[str, object]:
        return {"gamma": self._gamma, **self._shares} | super().settings()

    def list_added_fields(self) -> dict[str, tuple[int, ...]]:
        return {GOAL: (), GOAL_STEPS: ()}

    def _check_rows(self, rows: RingView, index: EpisodeIndex) -> None:
        refuse_merged_rows(rows, index, "GoalSampler")

    def _build_around(
        self, rows: RingView, index: EpisodeIndex, anchors: np.ndarray, rng: np.random.Generator, fields: Fields
    ) -> StepBatch:
        ring, count = rows.ring, len(anchors)
        paths, state_paths, next_paths = _goal_paths(ring.schema, fields)
        current, future, random = self._shares.values()
        kinds = rng.random(count) * (current + future + random)
        is_random = kinds >= current + future
        _, ahead = index.stretches.reach(anchors)
        steps = ahead + bool(next_paths)
        if self._gamma < 1:
            steps = np.minimum(steps, rng.geometric(1 - self._gamma, count))
        steps[kinds < current] = 0
        steps[is_random] = -1
        keys = np.where(is_random, rng.integers(rows.first, rows.end, count), index.stretches.move(anchors, steps))

        is_final = steps > ahead  # an episode's final observation is no row's `state`
        requests = [(anchors, paths), (np.where(is_final, PADDING, keys), state_paths), (keys[is_final], next_paths)]
        arrays, goals, finals = read_leaves(ring, requests)
        for (goal, _), (final, _) in zip(goals.values(), finals.values()):
            goal[is_final] = final
        arrays |= {(GOAL, *path[1:]): goal for path, goal in goals.items()} | {(GOAL_STEPS,): (steps, "int64")}
        return to_batch(arrays, count, ring.stored_schema.gamma)


@functools.lru_cache(maxsize=64)
def _goal_paths(schema: Schema, fields: Fields) -> tuple[Paths, Paths, Paths]:
    """The stored leaves of a sample, the leaves of `state` that a goal has, and their twins in any `next_state`."""
    if "state" not in schema.fields:
        raise ValueError(f"GoalSampler needs the field 'state', which the rows lack: {', '.join(schema.fields)}")
    paths = select_paths(schema, fields)
    check_names_are_free(paths, (GOAL, GOAL_STEPS), "GoalSampler")
    state_paths = tuple(path for path in paths if path[0] == "state") or select_paths(schema, ("state",))
    if "next_state" not in schema.fields:
        return paths, state_paths, ()
    twins = [schema.leaves[schema.positions[path]]._replace(path=("next_state", *path[1:])) for path in state_paths]
    for twin in twins:
        if twin not in schema.leaves:
            raise ValueError(f"GoalSampler needs a next_state like the state, so {twin.name!r} must be {twin}")
    return paths, state_paths, tuple(twin.path for twin in twins)
