"""Cutting each episode into windows, for single steps and for batches. The two forms must agree."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.kernels import address, copy_bytes, kernel
from fastrl_lite.data.packing import Packed, check_alike, join, repack
from fastrl_lite.data.schema import Schema
from fastrl_lite.datapipes.sharding import Shard
from fastrl_lite.pipes.stage import Logic


class WindowBatch:
    """The windows that a batch released. Iterating gives each as a tuple of steps."""

    def __init__(self, parts: list[Packed], following: np.ndarray, firsts: np.ndarray, lengths: np.ndarray) -> None:
        # Windows overlap, so they are links and not copies: `following[i]` comes after row i. The rows are those
        # held from earlier batches and then the new ones, in two parts, since joining them would copy them all.
        self._parts, self._following, self._firsts, self._lengths = parts, following, firsts, lengths

    def __len__(self) -> int:
        return len(self._firsts)

    def __iter__(self) -> Iterator[tuple[SimpleStep, ...]]:
        steps = iter(self.flatten())
        return (tuple(next(steps) for _ in range(length)) for length in self._lengths)

    def __repr__(self) -> str:
        return f"WindowBatch of {len(self):,} windows"

    def flatten(self) -> StepBatch:
        """The steps of each window in turn."""
        return StepBatch._wrap(_picked(self._parts, _members(self._following, self._firsts, self._lengths)))

    def _only(self, shard: Shard) -> "WindowBatch":
        own = shard.owns(_column(join(self._parts), "env_id", np.int64)[self._firsts])
        return WindowBatch(self._parts, self._following, self._firsts[own], self._lengths[own])


class Windower(Logic):
    """Holds each episode's recent steps.

    When `sliding`, a window of `n` starts at every step. Otherwise windows do not overlap, and each ends at a step
    that `is_kept`. An episode is let go at its end, when its env starts the next one, or when `step_n` falls back.
    """

    def __init__(self, n: int, sliding: bool) -> None:
        self.n, self.sliding = n, sliding
        self.steps: dict[tuple[int, int], list[SimpleStep]] = {}
        self.newest: dict[tuple[int, int], int] = {}  # the step_n of each
        self.rows: Packed | None = None

    def push(self, item: Any) -> list[Any]:
        if type(item) is SimpleStep and self.rows is None:
            return self._push_step(item)
        batch = as_batch(item)
        if not len(batch):
            return []
        if self.steps:
            self.rows, self.steps = StepBatch.stack(step for held in self.steps.values() for step in held)._pack(), {}
        return self._cut(batch._pack())

    def flush(self) -> list[Any]:
        windows = [window for key in list(self.steps) for window in self._release(key)]
        return windows if self.rows is None else self._cut(None)

    def after_gap(self) -> list[Any]:
        return self.flush()

    def keep(self, shard: Shard) -> None:
        self.steps = {key: held for key, held in self.steps.items() if shard.owns(key[0])}
        if self.rows is not None:
            self.rows = self.rows[0], self.rows[1][shard.owns(_column(self.rows, "env_id", np.int64))]

    def _push_step(self, step: SimpleStep) -> list[Any]:
        step = step._sealed()
        env, step_n, episode, terminated, truncated = _marks(step._schema)(step._record)
        held = self.steps.get(key := (env, episode))
        if held is None:
            windows = self._release((env, episode - 1))
            held = self.steps[key] = []
        elif step_n <= self.newest[key] and "step_n" in step:
            windows = self._release(key)
            held = self.steps[key] = []
        else:
            windows = []
        held.append(step)
        self.newest[key] = step_n
        if terminated or truncated or (not self.sliding and is_kept(step, self.n)):
            windows += self._release(key)
        elif self.sliding and len(held) == self.n:
            windows.append(_own(held))
            del held[0]
            if not held:
                del self.steps[key]
        return windows

    def _release(self, key: tuple[int, int]) -> list[Any]:
        held = self.steps.pop(key, [])
        self.newest.pop(key, None)
        return [_own(held[start:]) for start in range(len(held) if self.sliding else min(1, len(held)))]

    def _cut(self, new: Packed | None) -> list[Any]:
        schema = (self.rows or new)[0]  # type: ignore[index]
        if new is not None:
            check_alike(new[0].leaves, schema.leaves)
        parts = [(schema, schema.zeros(0) if part is None else repack(part, schema)) for part in (self.rows, new)]
        env, episode, step_n = (
            np.concatenate([_column(part, name, np.int64) for part in parts])
            for name in ("env_id", "episode_id", "step_n")
        )
        ends = np.concatenate([_ends(part) if self.sliding else are_kept(part, self.n) for part in parts])
        order = step_n if "step_n" in schema.fields else np.arange(len(ends))
        following, firsts, lengths, held = out = np.empty((4, len(ends)), np.int32)
        windows, kept = _cut(env, episode, order, ends, self.n * self.sliding, len(parts[0][1]), new is None, out)
        self.rows = None if new is None else _picked(parts, held[:kept].astype(np.int64))
        return [WindowBatch(parts, following, firsts[:windows], lengths[:windows])] if windows else []


def _picked(parts: list[Packed], picks: np.ndarray) -> Packed:
    (schema, held), (_, new) = parts
    rows = np.empty((len(picks), schema.row_bytes), np.uint8)
    _pick(held, new, picks, rows)
    return schema, rows


def as_batch(item: Any) -> StepBatch:
    if isinstance(item, StepBatch):
        return item
    if isinstance(item, SimpleStep):
        return StepBatch.stack([item])
    hint = ": merge or flatten windows first" if isinstance(item, tuple | WindowBatch) else ""
    raise TypeError(f"this pipe takes a SimpleStep or a StepBatch, not a {type(item).__name__}{hint}")


@functools.lru_cache(maxsize=64)
def _marks(schema: Schema) -> Callable[[Any], tuple[Any, ...]]:
    return schema.reader("env_id", "step_n", "episode_id", "terminated", "truncated")


def _own(steps: list[SimpleStep]) -> tuple[SimpleStep, ...]:
    """Windows overlap, so each gets steps that its reader may change."""
    return tuple([SimpleStep._wrap(step._schema, step._record) for step in steps])


def check_window(steps: list[SimpleStep]) -> None:
    marks = [_marks(step._schema)(step._record) for step in map(SimpleStep._sealed, steps)]
    if len({(env, episode) for env, _, episode, *_ in marks}) > 1:
        raise ValueError("these steps are of several episodes, so they cannot be merged: make windows with nstep")


def is_kept(step: SimpleStep, n: int) -> bool:
    """Whether skipping by `n` keeps this step."""
    step = step._sealed() if step._fields else step
    _, step_n, _, terminated, truncated = _marks(step._schema)(step._record)
    return bool(_is_due(step._schema, step_n, n) or terminated or truncated)


def are_kept(packed: Packed, n: int) -> np.ndarray:
    return _is_due(packed[0], _column(packed, "step_n", np.int64), n) | _ends(packed)


def _is_due(schema: Any, step_n: Any, n: int) -> Any:
    if "step_n" not in schema.fields:
        raise ValueError("skipping needs the field 'step_n', which these rows lack")
    return (step_n == 1) | (step_n % n == 0)


def _ends(packed: Packed) -> np.ndarray:
    return _column(packed, "terminated", np.bool_) | _column(packed, "truncated", np.bool_)


def _column(packed: Packed, name: str, dtype: type) -> np.ndarray:
    """A scalar field, or zeros if the rows have none."""
    schema, rows = packed
    if name not in schema.fields:
        return np.zeros(len(rows), dtype)
    if (column := schema.scalar(rows, name)) is None:
        raise ValueError(f"field {name!r} must be one number a row")
    return column.astype(dtype, copy=False)


@kernel
def row_addresses(held: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Where each row of a `WindowBatch` lies."""
    places = np.arange(len(held) + len(new)) * new.shape[1]
    places[: len(held)] += address(held)
    places[len(held) :] += address(new) - len(held) * new.shape[1]
    return places


@kernel
def _pick(held: np.ndarray, new: np.ndarray, picks: np.ndarray, out: np.ndarray) -> None:
    places, target, width = row_addresses(held, new), address(out), out.shape[1]
    for at in range(len(picks)):
        copy_bytes(target + at * width, places[picks[at]], width)


@kernel
def _find(table: np.ndarray, env: np.ndarray, episode: np.ndarray, wanted_env: int, wanted_episode: int) -> int:
    """The place in an open hash table of the row that first had this episode, or else the free place for it."""
    place = ((wanted_episode + wanted_env * 0x632BE5AB) * 0x2545F4914F6CDD1D >> 32) & (len(table) - 1)
    while table[place] >= 0 and (episode[table[place]] != wanted_episode or env[table[place]] != wanted_env):
        place = (place + 1) & (len(table) - 1)
    return place


@kernel
def _cut(
    env: np.ndarray,
    episode: np.ndarray,
    step_n: np.ndarray,
    ends: np.ndarray,
    n: int,
    carried: int,
    flush: bool,
    out: np.ndarray,
) -> tuple[int, int]:
    """`Windower._push_step` over many rows, of which the first `carried` were held. An `n` of 0 does not slide.

    `out` gets the links, each window's first row and length, and the rows still held; the last two are counted.
    """
    count, size = len(env), 2
    while size < 2 * count:
        size *= 2
    table = np.full(size, -1, np.int32)
    following, firsts, lengths, still_held = out
    # An episode is known by its first row here. It holds `held` rows, from `oldest` to `newest`.
    oldest, newest, held = np.zeros((3, count), np.int32)

    def release(chain: int, windows: int) -> int:
        while held[chain]:
            firsts[windows], lengths[windows] = oldest[chain], held[chain]
            oldest[chain], held[chain] = following[oldest[chain]], held[chain] - 1 if n else 0
            windows += 1
        return windows

    windows = 0
    for row in range(count):
        place = _find(table, env, episode, env[row], episode[row])
        if table[place] < 0:
            table[place] = row
        chain = table[place]
        if not held[chain]:
            previous = table[_find(table, env, episode, env[row], episode[row] - 1)]
            if previous >= 0 and row >= carried:
                windows = release(previous, windows)
        elif step_n[row] <= step_n[newest[chain]]:
            windows = release(chain, windows)
        if held[chain]:
            following[newest[chain]] = row
        else:
            oldest[chain] = row
        following[row], newest[chain] = -1, row
        held[chain] += 1
        if ends[row]:
            windows = release(chain, windows)
        elif held[chain] == n:
            firsts[windows], lengths[windows] = oldest[chain], n
            oldest[chain], held[chain] = following[oldest[chain]], n - 1
            windows += 1
    chains = np.flatnonzero(held)
    for chain in chains if flush else chains[:0]:
        windows = release(chain, windows)
    members = _members(following, oldest[chains], held[chains])
    for at in range(len(members)):
        still_held[at] = members[at]
    return windows, len(members)


@kernel
def _members(following: np.ndarray, firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    members, at = np.empty(lengths.sum(), np.int64), 0
    for window in range(len(firsts)):
        row = firsts[window]
        for _ in range(lengths[window]):
            members[at], row = row, following[row]
            at += 1
    return members
