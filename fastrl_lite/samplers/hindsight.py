"""Hindsight experience replay: rows relabelled with goals that were in fact achieved."""

import math
from types import EllipsisType

import numpy as np
import torch

from fastrl_lite._arguments import check_choice, check_float
from fastrl_lite._core.sampling import uniform_up_to
from fastrl_lite.data import StepBatch
from fastrl_lite.data.cells import as_numpy
from fastrl_lite.data.merged import NEXT_STEP_N
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import label
from fastrl_lite.data.values import cast
from fastrl_lite.episodes.index import EpisodeIndex
from fastrl_lite.samplers.anchored import RowBuilder, refuse_merged_rows
from fastrl_lite.samplers.base import Sampler
from fastrl_lite.samplers.fields import Fields, keep_only, select_paths
from fastrl_lite.samplers.goal_functions import GoalFunction, OfGoals
from fastrl_lite.samplers.ring_view import ReadableRing, RingView

_STATES = ("state", "next_state")


class HindsightSampler(RowBuilder):
    """Hindsight experience replay: some sampled rows get a goal that was in fact achieved in their episode.

    Their `reward` is computed again, `sample_relabelled` marks them, and the stored rows never change. No goal comes
    from beyond a gap. A buffer with a row that spans several steps is refused.

    Args:
        compute_reward: A function of `(achieved, desired, info)` as NumPy arrays, for one row or for many.
        compute_terminated: The same, if reaching a goal ends an episode. It sets `terminated` and `discount`.
            None says that goals end nothing. If it is not given, a buffer with a terminal row is refused.
        ratio: The share of rows to relabel.
        strategy: The step whose achievement is the goal: this or a later one (`"future"`), the last that is stored
            (`"final"`), or any (`"episode"`).
        achieved: The key of the achieved goal in `next_state`.
        desired: The key of the goal in `state` and `next_state`.
        base: The sampler that chooses the rows. The default is uniform.
    """

    def __init__(
        self,
        compute_reward: OfGoals,
        compute_terminated: OfGoals | EllipsisType | None = ...,
        *,
        ratio: float = 0.8,
        strategy: str = "future",
        achieved: str = "achieved_goal",
        desired: str = "desired_goal",
        base: Sampler | None = None,
    ) -> None:
        super().__init__(base)
        self._compute_reward = GoalFunction("compute_reward", compute_reward)
        self._compute_terminated = None
        if compute_terminated is not None and compute_terminated is not ...:
            self._compute_terminated = GoalFunction("compute_terminated", compute_terminated)
        self._refuses_terminal_rows = compute_terminated is ...
        self._searched: tuple[EpisodeIndex | None, int] = None, 0  # no row of that index below this key is terminal
        self._ratio = check_float("ratio", ratio, 0, 1)
        self._strategy = check_choice("strategy", strategy, ("future", "final", "episode"))
        self._achieved, self._desired = achieved, desired
        self._goal_paths = [("next_state", achieved), ("state", desired), ("next_state", desired)]
        self._checked_schema: Schema | None = None

    def settings(self) -> dict[str, object]:
        own = {"ratio": self._ratio, "strategy": self._strategy, "achieved": self._achieved, "desired": self._desired}
        return own | super().settings()

    def _check_rows(self, rows: RingView, index: EpisodeIndex) -> None:
        refuse_merged_rows(rows, index, "HindsightSampler")
        schema = rows.ring.schema
        assert schema is not None
        if schema is not self._checked_schema:
            self._check_fields(schema)
            names = (name for name in schema.fields if name.startswith("next_") and name != NEXT_STEP_N)
            self._info_fields = [name for name in names if (name,) in schema.positions]
            self._checked_schema = schema
        if self._refuses_terminal_rows and self._searched != (index, rows.end):
            _refuse_terminal_rows(rows, max(rows.first, self._searched[1] if self._searched[0] is index else 0))
            self._searched = index, rows.end

    def _check_fields(self, schema: Schema) -> None:
        for path in [*self._goal_paths, ("reward",)]:
            if path not in schema.positions:
                raise ValueError(
                    f"HindsightSampler needs the field {'.'.join(path)!r}, which the rows lack. They have "
                    f"{', '.join(leaf.name for leaf in schema.leaves)}; achieved= and desired= name the goals"
                )
            leaf = schema.leaves[schema.positions[path]]
            if leaf.dtype == "bfloat16" or leaf.varies:
                raise ValueError(f"field {leaf.name!r} is {leaf.dtype}, but compute_reward takes dense NumPy arrays")
        achieved, *desired = (schema.leaves[schema.positions[path]] for path in self._goal_paths)
        for leaf in desired:
            if leaf.shape != achieved.shape:
                raise ValueError(f"{achieved.name} is {achieved}, so it cannot stand for {leaf.name}, which is {leaf}")

    def _build_around(
        self, rows: RingView, index: EpisodeIndex, anchors: np.ndarray, rng: np.random.Generator, fields: Fields
    ) -> StepBatch:
        ring = rows.ring
        needed = None if fields is None else (*fields, *map(label, self._goal_paths), *self._info_fields, "reward")
        steps = self._read(ring, anchors, needed)
        count = math.floor(self._ratio * len(anchors) + rng.random())  # that share on average, and to a row each time
        chosen = rng.permutation(len(anchors))[:count]
        if _leaf(steps, "reward").dtype.kind != "f":
            steps = steps.replace(reward=_leaf(steps, "reward").astype(np.float32))
        if count:
            later_steps = self._read(ring, self._choose_goals(index, anchors[chosen], rng), needed)
            self._relabel(steps, chosen, self._read_achieved(later_steps))
        batch = ring.unpack(steps, anchors) if self._stores_goals_plainly(ring) else StepBatch.from_rows(steps)
        if fields is not None:
            batch = keep_only(batch, select_paths(ring.schema, fields))
        is_relabelled = np.zeros(len(anchors), bool)
        is_relabelled[chosen] = True
        batch.unpacked_fields["sample_relabelled"] = torch.from_numpy(is_relabelled)
        return batch

    def _stores_goals_plainly(self, ring: ReadableRing) -> bool:
        """With `frames=`, a goal that is a picture lies among the frames, and not in the record."""
        schema, stored = ring.schema, ring.stored_schema
        assert schema is not None
        positions = (schema.positions[path] for path in self._goal_paths)
        return schema is stored or all(schema.leaves[position] == stored.leaves[position] for position in positions)

    def _read(self, ring: ReadableRing, keys: np.ndarray, fields: Fields) -> Rows:
        """Copies, with the goals in them."""
        if self._stores_goals_plainly(ring):
            return ring.stored_rows(keys) if fields is None else ring.read_fields(keys, fields)
        return ring.read(keys).to_rows(ring.schema)

    def _read_achieved(self, steps: Rows) -> np.ndarray:
        return steps.schema.compiled_fields[steps.schema.positions["next_state", self._achieved]].column(steps.records)

    def _choose_goals(self, index: EpisodeIndex, anchors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        back, steps = index.stretches.reach(anchors)
        if self._strategy == "future":
            steps = uniform_up_to(rng, steps)
        elif self._strategy == "episode":
            steps = back + uniform_up_to(rng, steps - back)
        return index.stretches.move(anchors, steps)

    def _relabel(self, steps: Rows, chosen: np.ndarray, goals: np.ndarray) -> None:
        """These records are its own copies, so it changes them in place."""
        for name in _STATES:
            _put(steps, (name, self._desired), chosen, goals)
        achieved = self._read_achieved(steps).take(chosen, 0)
        info = {name.removeprefix("next_"): _info_column(steps, name, chosen) for name in self._info_fields}

        changes = {"reward": self._compute_reward(achieved, goals, info)}
        if self._compute_terminated is not None:
            terminated = self._compute_terminated(achieved, goals, info) != 0
            changes |= {"terminated": terminated, "discount": ~terminated}
        for name, values in changes.items():
            if name in steps.schema.fields:
                if steps.schema.leaves[steps.schema.positions[name,]].dtype == "bfloat16":
                    values = cast(values, values.dtype.name, "bfloat16", (name,))
                column = _leaf(steps, name)
                column[chosen] = values.reshape(len(chosen), *column.shape[1:])


def _refuse_terminal_rows(rows: RingView, first: int) -> None:
    """If goals end episodes, a row that is relabelled as a success must not bootstrap, and only the user can say."""
    fields = rows.ring.stored_schema.fields
    name = "discount" if "discount" in fields else "terminated"  # the second may be set at a time limit too
    for keys in rows.chunks(first, rows.end) if name in fields else ():
        steps = rows.ring.read_fields(keys, [name])
        is_terminal = steps.numbers(name, np.bool_) != (name == "discount")
        if is_terminal.any():
            raise ValueError(
                f"row {keys[is_terminal][0]} is terminal, so HindsightSampler must know whether reaching a goal ends "
                "an episode. Pass compute_terminated=, a function like compute_reward, or None if goals end nothing"
            )


def _info_column(rows: Rows, name: str, chosen: np.ndarray) -> np.ndarray:
    position = rows.schema.positions[name,]
    leaf, column = rows.schema.leaves[position], rows.leaf(position)[chosen]
    return as_numpy(column, leaf.dtype)


def _put(rows: Rows, path: tuple[str, str], chosen: np.ndarray, values: np.ndarray) -> None:
    """Overwrite one array of the chosen rows, each as one opaque item, which NumPy copies sooner than a short axis."""
    schema = rows.schema
    leaf, field = schema.leaves[schema.positions[path]], schema.compiled_fields[schema.positions[path]]
    if values.dtype != leaf.packed_dtype:
        values = cast(values, values.dtype.name, leaf.dtype, path)
    items = np.ndarray(len(rows), f"V{field.size}", rows.records, field.offset, (schema.row_bytes,))
    items[chosen] = np.ndarray(len(chosen), items.dtype, values)


def _leaf(rows: Rows, *path: str) -> np.ndarray:
    """A writable view of one array of these rows."""
    return rows.schema.view(rows.records, rows.schema.positions[path])
