"""Cutting each episode into windows.

An episode holds its latest rows until they fill a window. It is closed, and gives its shorter windows, at its end, at a
gap, when its env starts the next one, and at the end of a pass. `due_window` says which window is due, and
`episodes.follows` what a gap is; steps that are `only_skipped` make none. Single steps are held in lists and batches as
links between rows, so each has its own loop around those rules.
"""

import functools
import warnings
from collections.abc import Callable

import numpy as np

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.arrays import check_alike
from fastrl_lite.data.episodes import follows, has_states
from fastrl_lite.data.kernels import kernel, shared_with_kernels
from fastrl_lite.data.rows import Record, Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.window_batch import WindowBatch, list_members, pick_rows
from fastrl_lite.pipes.foreign import foreign_episode_id, missing_fields_error, mixes_episodes
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.pipes.skips import ANY_STRIDE, Skips, is_kept, only_skipped

Window = tuple[SimpleStep, ...]
_Key = tuple[int, int]  # env_id and episode_id
_Step = tuple[Schema, Record]
_NO_DISCOUNTS = np.empty(0, np.float32)


@shared_with_kernels
def due_window(held: int, n: int, is_sliding: bool, is_closing: bool) -> tuple[int, int]:
    """For an episode that holds so many rows: the length of the window from its oldest, and the rows that it frees."""
    if not is_sliding:
        return (held, held) if is_closing else (0, 0)
    if held >= n:
        return n, 1
    return (held, 1) if is_closing else (0, 0)


class Marks:
    """Where the fields that place a row in its episode lie. One that the rows lack reads as zero."""

    def __init__(self, schema: Schema) -> None:
        self.read = schema.reader("env_id", "step_n", "episode_id", "terminated", "truncated")
        self.has_step_n = "step_n" in schema.fields
        self.has_env_id = "env_id" in schema.fields
        self.mixes_episodes = mixes_episodes(schema)
        self.foreign_id = foreign_episode_id(schema)
        self.state_spans = _state_spans(schema)
        self._schema = schema

    @functools.cached_property
    def read_discount(self) -> Callable[[Record], tuple[int, float]]:
        """With the `step_n` before it."""
        return self._schema.reader("step_n", "discount")

    @functools.cached_property
    def read_foreign_id(self) -> Callable[[Record], tuple[int, ...]]:
        return self._schema.reader("env_id", self.foreign_id or "")

    def check_can_skip(self) -> None:
        if not self.has_step_n:
            raise ValueError("skipping needs the field 'step_n', which these rows lack")


marks_of = functools.lru_cache(maxsize=64)(Marks)


def _state_spans(schema: Schema) -> np.ndarray:
    """For each leaf of `state`: its offset, that of its twin in `next_state`, and its size. Empty if one has none."""
    spans = []
    for position in schema.fields["state"] if has_states(schema) else ():
        leaf = schema.leaves[position]
        twin = schema.positions["next_state", *leaf.path[1:]]
        spans.append((schema.offsets[position], schema.offsets[twin], leaf.nbytes))
    return np.array(spans, np.int64).reshape(-1, 3)


def ends_of(rows: Rows) -> np.ndarray:
    return rows.numbers("terminated", np.bool_) | rows.numbers("truncated", np.bool_)


@kernel
def _starts_at_next_state(earlier: np.ndarray, before: int, records: np.ndarray, row: int, spans: np.ndarray) -> bool:
    """Whether the `state` of `records[row]` is, bit for bit, the `next_state` of `earlier[before]`."""
    for span in range(len(spans)):
        state, next_state, size = spans[span, 0], spans[span, 1], spans[span, 2]
        for byte in range(size):
            if records[row, state + byte] != earlier[before, next_state + byte]:
                return False
    return len(spans) > 0


def _as_array(record: Record) -> np.ndarray:
    return np.frombuffer(bytearray(record), np.uint8)[None]


def follows_over_jump(earlier: _Step, later: _Step, skips: Skips) -> bool:
    """`follows` for two steps of an episode, with the slow look at skips and states that a jump in `step_n` needs."""
    (earlier_schema, earlier_record), (schema, record) = earlier, later
    earlier_marks, marks = marks_of(earlier_schema), marks_of(schema)
    step_before, step_n = earlier_marks.read(earlier_record)[1], marks.read(record)[1]
    discount = earlier_marks.read_discount(earlier_record)[1] if skips.accumulates else 1.0
    joins = only_skipped(step_before, discount, step_n, *skips)
    if not joins and earlier_schema is schema:
        joins = _starts_at_next_state(_as_array(earlier_record), 0, _as_array(record), 0, marks.state_spans)
    return bool(follows(step_before, step_n, joins))


def _window_of(steps: list[_Step]) -> Window:
    """Windows overlap, so each gets steps of its own, which its reader may change."""
    window = []
    for schema, record in steps:  # quicker than a comprehension, for so few
        window.append(SimpleStep.from_record(schema, record))
    return tuple(window)


class _Episode:
    __slots__ = ("newest_step", "steps")

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.newest_step = 0


class Windower:
    """When sliding, a window of `n` starts at every step. Otherwise each ends at a step that `is_kept`."""

    def __init__(self, n: int, is_sliding: bool) -> None:
        self.n, self.is_sliding = n, is_sliding
        self.skips = Skips()  # of the same chain, whose gaps are made on purpose
        self.envs_keep_order = True  # whether an env's next episode shows that no more of its last one will come
        self._has_warned = False
        self._episodes: dict[_Key, _Episode] = {}
        self._rows: Rows | None = None  # held in place of `_episodes`, once a batch has come

    def push(self, item: object) -> list[Window] | list[WindowBatch]:
        if type(item) is not SimpleStep or item.is_collated or self._rows is not None:
            return self._push_batch(as_batch(item))
        schema, record = step = SimpleStep.to_record(item)  # sooner found than the step's own method
        marks = marks_of(schema)
        env, step_n, episode_id, terminated, truncated = marks.read(record)
        is_closing = terminated or truncated
        if not self.is_sliding:
            marks.check_can_skip()
            is_closing = is_kept(step_n, bool(is_closing), self.n)
        windows: list[Window] = []
        key = env, episode_id
        episode = self._episodes.get(key)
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
            windows.append(_window_of(steps[:length]))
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
        windows: list[Window] = []
        for key in list(self._episodes):
            self._close(key, windows)
        return windows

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

    def _close(self, key: _Key, windows: list[Window]) -> None:
        steps = self._episodes.pop(key).steps
        while steps:
            length, freed = due_window(len(steps), self.n, self.is_sliding, True)
            windows.append(_window_of(steps[:length]))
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
        check_alike(new.schema.leaves, held.schema.leaves)
        parts = [held, new.repack(held.schema)]
        marks = marks_of(held.schema)
        env, episode_id, step_n = (
            np.concatenate([part.numbers(name, np.int64) for part in parts])
            for name in ("env_id", "episode_id", "step_n")
        )
        closes = np.concatenate([ends_of(part) for part in parts])
        if not self.is_sliding:
            marks.check_can_skip()
            closes = np.asarray(is_kept(step_n, closes, self.n))
        self._check_episodes_show(held.schema)
        skips = self.skips
        if not marks.has_step_n:
            step_n, skips = np.arange(len(closes)), Skips(ANY_STRIDE)
        discounts = _NO_DISCOUNTS
        if skips.accumulates:
            discounts = np.concatenate([part.numbers("discount", np.float32) for part in parts])
        links = np.empty((4, len(closes)), np.int32)
        following, firsts, lengths, still_held = links
        rule = self.n, self.is_sliding, *skips, marks.has_env_id and self.envs_keep_order, is_last
        records = held.records, parts[1].records, marks.state_spans
        window_count, held_count, interleaves = _cut(env, episode_id, step_n, closes, discounts, *records, *rule, links)
        if interleaves:
            self._warn_of_interleaving()
        if marks.foreign_id:
            ids = np.concatenate([part.numbers(marks.foreign_id, np.int64) for part in parts])
            if ((following >= 0) & (ids != ids[following])).any():
                raise missing_fields_error(held.schema)
        self._rows = None if is_last else pick_rows(parts, still_held[:held_count])
        return [WindowBatch(parts, following, firsts[:window_count], lengths[:window_count])] if window_count else []


@kernel
def _find(table: np.ndarray, env: np.ndarray, episode_id: np.ndarray, wanted_env: int, wanted_episode: int) -> int:
    """The place in an open hash table of the row that first had this episode, or else the free place for it."""
    mask = len(table) - 1
    place = ((wanted_episode + wanted_env * 0x632BE5AB) * 0x2545F4914F6CDD1D >> 32) & mask
    while table[place] >= 0 and (episode_id[table[place]] != wanted_episode or env[table[place]] != wanted_env):
        place = (place + 1) & mask
    return place


@kernel
def _cut(
    env: np.ndarray,
    episode_id: np.ndarray,
    step_n: np.ndarray,
    closes: np.ndarray,
    discounts: np.ndarray,
    held_records: np.ndarray,
    new_records: np.ndarray,
    state_spans: np.ndarray,
    n: int,
    is_sliding: bool,
    stride: int,
    accumulates: bool,
    gamma: float,
    envs_keep_order: bool,
    is_last: bool,
    links: np.ndarray,
) -> tuple[int, int, bool]:
    """What `Windower.push` does with a step, over the held rows and then the new ones.

    `links` gets the row after each, each window's first row and length, and the rows still held. Returns the number
    of windows and of rows still held, and whether an episode went on after its env had begun the next.
    """
    count, carried = len(env), len(held_records)
    following, firsts, lengths, still_held = links
    table_size = 2
    while table_size < 2 * count:
        table_size *= 2
    table = np.full(table_size, -1, np.int32)
    # An episode is known here by its first row. It holds `held` rows, from `oldest` to `newest`.
    oldest, newest, held = np.zeros((3, count), np.int32)

    def release(episode: int, is_closing: bool, windows: int) -> int:
        first, left = oldest[episode], int(held[episode])
        length, freed = due_window(left, n, is_sliding, is_closing)
        while length:
            firsts[windows], lengths[windows] = first, length
            windows += 1
            first, left = following[first], left - freed
            length, freed = due_window(left, n, is_sliding, is_closing)
        oldest[episode], held[episode] = first, left
        return windows

    windows, interleaves = 0, False
    for row in range(count):
        place = _find(table, env, episode_id, env[row], episode_id[row])
        if table[place] < 0:
            table[place] = row
        episode = table[place]
        if not held[episode]:
            if envs_keep_order and row >= carried:
                previous = table[_find(table, env, episode_id, env[row], episode_id[row] - 1)]
                if previous >= 0:
                    windows = release(previous, True, windows)
                later = table[_find(table, env, episode_id, env[row], episode_id[row] + 1)]
                if later >= 0 and held[later] and step_n[row] > 1:
                    interleaves = True
        elif row >= carried and not follows(step_n[newest[episode]], step_n[row], False):
            before = newest[episode]
            discount = discounts[before] if accumulates else 1.0
            if only_skipped(step_n[before], discount, step_n[row], stride, accumulates, gamma):
                joins = True
            elif before < carried:
                joins = _starts_at_next_state(held_records, before, new_records, row - carried, state_spans)
            else:
                joins = _starts_at_next_state(new_records, before - carried, new_records, row - carried, state_spans)
            if not follows(step_n[before], step_n[row], joins):
                windows = release(episode, True, windows)
        if held[episode]:
            following[newest[episode]] = row
        else:
            oldest[episode] = row
        following[row] = -1
        newest[episode] = row
        held[episode] += 1
        windows = release(episode, closes[row], windows)
    open_episodes = np.flatnonzero(held)
    if is_last:
        for position in range(len(open_episodes)):
            windows = release(open_episodes[position], True, windows)
    return windows, list_members(following, oldest[open_episodes], held[open_episodes], still_held), interleaves
