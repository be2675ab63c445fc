"""Cutting each episode into windows.

An episode holds its latest rows until they fill a window. It is closed, and gives its shorter windows, at its end, at a
gap, when its env starts the next one, and at the end of a pass. `due_window` says which window is due, and
`episodes.follows` what a gap is; steps that are `only_skipped` make none. Single steps are held in lists and batches as
links between rows, so each has its own loop around those rules; that of batches is in `cutting.py`.
"""

import warnings

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.step import PackedStep
from fastrl_lite.episodes.foreign import missing_fields_error
from fastrl_lite.episodes.links import EpisodeKey
from fastrl_lite.episodes.rules import follows
from fastrl_lite.episodes.window_batch import WindowBatch, pick_rows
from fastrl_lite.pipes.cutting import cut_windows, due_window
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.pipes.marks import marks_of
from fastrl_lite.pipes.skips import Skips, is_kept, only_skipped

Window = tuple[SimpleStep, ...]
PackedWindow = list[PackedStep]


def follows_over_jump(earlier: PackedStep, later: PackedStep, skips: Skips) -> bool:
    """`follows` for two steps of an episode, with the slow look at skips and states that a jump in `step_n` needs."""
    (earlier_schema, earlier_record), (schema, record) = earlier, later
    earlier_marks, marks = marks_of(earlier_schema), marks_of(schema)
    step_before, step_n = earlier_marks.read(earlier_record)[1], marks.read(record)[1]
    discount = earlier_marks.read_discount(earlier_record)[1] if skips.accumulates else 1.0
    joins = only_skipped(step_before, discount, step_n, *skips)
    if not joins and earlier_schema is schema:
        joins = marks.starts_at_next_state(earlier_record, record)
    return bool(follows(step_before, step_n, joins))


def unpack_window(steps: PackedWindow) -> Window:
    """Windows overlap, so each gets steps of its own, which its reader may change."""
    window = []
    for schema, record in steps:  # quicker than a comprehension, for so few
        window.append(SimpleStep.from_record(schema, record))
    return tuple(window)


class _Episode:
    __slots__ = ("newest_step", "steps")

    def __init__(self) -> None:
        self.steps: list[PackedStep] = []
        self.newest_step = 0


class Windower:
    """When sliding, a window of `n` starts at every step. Otherwise each ends at a step that `is_kept`."""

    def __init__(self, n: int, is_sliding: bool) -> None:
        self.n, self.is_sliding = n, is_sliding
        self.skips = Skips()  # of the same chain, whose gaps are made on purpose
        self.envs_keep_order = True  # whether an env's next episode shows that no more of its last one will come
        self._has_warned = False
        self._episodes: dict[EpisodeKey, _Episode] = {}
        self._rows: Rows | None = None  # held in place of `_episodes`, once a batch has come

    def push(self, item: object) -> list[Window] | list[WindowBatch]:
        if type(item) is not SimpleStep or item.is_collated or self._rows is not None:
            return self._push_batch(as_batch(item))
        return list(map(unpack_window, self.push_packed(SimpleStep.to_record(item))))

    @property
    def holds_batch(self) -> bool:
        return self._rows is not None

    def push_packed(self, step: PackedStep) -> list[PackedWindow]:
        """`push` for a single step, unless it `holds_batch`."""
        schema, record = step
        marks = marks_of(schema)
        env, step_n, episode_id, terminated, truncated = marks.read(record)
        is_closing = terminated or truncated
        key = env, episode_id
        episode = self._episodes.get(key)
        if not self.is_sliding:
            marks.check_can_skip()
            is_closing = is_kept(step_n, bool(is_closing), self.n)
        elif episode and step_n == episode.newest_step + 1 and not (is_closing or marks.foreign_id):
            steps = episode.steps
            if len(steps) == self.n - 1:  # the fast path: in the middle of an episode, a step slides one window on
                steps.append(step)
                episode.steps, episode.newest_step = steps[1:], step_n
                return [steps]
        windows: list[PackedWindow] = []
        if episode is None:
            self._check_episodes_show(schema)
            if self._episodes and marks.has_env_id and self.envs_keep_order:
                if (env, episode_id - 1) in self._episodes:
                    self._close((env, episode_id - 1), windows)
                if (env, episode_id + 1) in self._episodes and (step_n > 1 or not marks.has_step_n):
                    self._warn_of_interleaving()
            episode = self._episodes[key] = _Episode()
        elif marks.has_step_n and not (
            follows(episode.newest_step, step_n, False) or follows_over_jump(episode.steps[-1], step, self.skips)
        ):
            self._close(key, windows)
            episode = self._episodes[key] = _Episode()
        elif marks.foreign_id:
            read_id, (earlier_schema, earlier) = marks.read_foreign_id, episode.steps[-1]
            if earlier_schema is schema and read_id(earlier) != read_id(record):
                raise missing_fields_error(schema)
        steps = episode.steps
        steps.append(step)
        episode.newest_step = step_n
        length, freed = due_window(len(steps), self.n, self.is_sliding, False)
        if length:
            windows.append(steps[:length])
            del steps[:freed]
        if is_closing or not steps:
            self._close(key, windows)
        return windows

    def _push_batch(self, batch: StepBatch) -> list[WindowBatch]:
        if not len(batch):
            return []
        if self._episodes:
            self.hold([StepBatch.stack(self._held_steps())])
        return self._push_rows(batch.to_rows(), is_last=False)

    def flush(self) -> list[Window] | list[WindowBatch]:
        if self._rows is not None:
            return self._push_rows(Rows.empty(self._rows.schema), is_last=True)
        windows: list[PackedWindow] = []
        for key in list(self._episodes):
            self._close(key, windows)
        return list(map(unpack_window, windows))

    def held(self) -> list[SimpleStep] | list[StepBatch]:
        if self._rows is None:
            return self._held_steps()
        return [StepBatch.from_rows(self._rows)] if len(self._rows) else []

    def hold(self, items: list[SimpleStep] | list[StepBatch]) -> None:
        """The inverse of `held`."""
        self._episodes, self._rows = {}, None
        for item in items:
            if isinstance(item, StepBatch):
                self._rows = item.to_rows()
                continue
            schema, record = item.to_record()
            env, step_n, episode_id, _, _ = marks_of(schema).read(record)
            episode = self._episodes.setdefault((env, episode_id), _Episode())
            episode.steps.append((schema, record))
            episode.newest_step = step_n

    def _held_steps(self) -> list[SimpleStep]:
        return [SimpleStep.from_record(*step) for episode in self._episodes.values() for step in episode.steps]

    def _close(self, key: EpisodeKey, windows: list[PackedWindow]) -> None:
        steps = self._episodes.pop(key).steps
        while steps:
            length, freed = due_window(len(steps), self.n, self.is_sliding, True)
            windows.append(steps[:length])
            del steps[:freed]

    def _check_episodes_show(self, schema: Schema) -> None:
        if self.n > 1 and marks_of(schema).mixes_episodes:
            raise missing_fields_error(schema)

    def _warn_of_interleaving(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "an episode goes on after the next episode_id of its env_id has begun, which cuts its windows short. "
                "Keep rows in order, and give episodes that run side by side different env_ids or none.",
                stacklevel=2,
            )

    def _push_rows(self, new: Rows, is_last: bool) -> list[WindowBatch]:
        held = Rows.empty(new.schema) if self._rows is None else self._rows
        if new.schema is not held.schema:  # another order of fields, or empty arrays that had to guess their dtype
            joined = Rows.join([held, new])
            held, new = joined[: len(held)], joined[len(held) :]
        parts = [held, new]
        self._check_episodes_show(held.schema)
        cut = cut_windows(parts, self.n, self.is_sliding, self.skips, self.envs_keep_order, is_last)
        if cut.interleaves:
            self._warn_of_interleaving()
        self._rows = None if is_last else pick_rows(parts, cut.still_held)
        return [cut.windows] if len(cut.windows) else []
