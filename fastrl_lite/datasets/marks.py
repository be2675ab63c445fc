"""Reading the columns that mark episodes, into runs.

A run is a stretch of rows that lie side by side in the source and follow each other in one episode. Only its last row
can have an end flag, and all its rows span as many steps. A file in episode order has about one run an episode, so what
is kept of it is small.
"""

from collections.abc import Hashable

import numpy as np

from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.datasets.kinds import numbers_in
from fastrl_lite.datasets.matching import EPISODE_ADVICE, SCALAR_FIELDS, Match
from fastrl_lite.datasets.tables.base import Chunk, Table, Unreadable
from fastrl_lite.episodes.foreign import foreign_episode_id, mixes_episodes

MARKED_RUN = np.dtype(
    [
        ("start", np.int64),  # counted over all tables
        ("length", np.int64),
        ("group", np.int64),  # one number for each env and id
        ("step", np.int64),  # of its first row, as the source counts
        ("span", np.int64),  # the steps that each of its rows stands for
        ("table", np.int32),
        ("terminated", np.bool_),
        ("truncated", np.bool_),
        ("opens", np.bool_),  # whether its first row is known to begin an episode
    ]
)
_AGENT = "agent_index"  # RLlib's agents share an episode's id
_LARGEST_STEP = 2**62


class Marks:
    """The columns that tell episodes apart. Any may be None, but not all."""

    def __init__(self, match: Match) -> None:
        self.episode_id = match.column("episode_id")
        self.episode = self.episode_id or match.column("episode_n")
        self.step = match.column("step_n")
        self.next_step = match.column("next_step_n")
        self.discount = None if self.next_step else match.column("discount")  # which may show that spans are unknown
        self.terminated = match.column("terminated")
        self.truncated = match.column("truncated")
        self.time_limit = match.layout.time_limit
        self.start = match.column("episode_start")
        others = [*match.extras, *(field for field in match.fields if field not in SCALAR_FIELDS)]
        self.unused_ends = list(filter(_looks_like_an_end, others))
        self._unused_ids = list(filter(_looks_like_an_id, others))
        self.keys = [name for name in (match.column("env_id"), self.episode, match.extras.get(_AGENT)) if name]
        if not self.episode:  # not enough to go by, but rows that differ in it are never joined
            self.keys += [name for field, name in match.extras.items() if _looks_like_an_id(field)]
        has_both_flags = self.terminated and (self.truncated or match.layout.flags_every_end)
        self.flags_every_end = bool(self.start or has_both_flags)
        # With nothing else to show a timeout, it is where a row does not start from the last one's next state.
        shows_timeouts = self.episode or self.step or self.start or self.truncated
        self.states = [] if shows_timeouts else _paired_states(match)
        self._check()

    def list_columns(self, table: Table) -> list[str]:
        time_limit = self.time_limit if self.time_limit in table.names else None
        flags = (self.step, self.next_step, self.discount, self.terminated, self.truncated, self.start, time_limit)
        return [*self.keys, *filter(None, flags), *(name for pair in self.states for name in pair)]

    def _check(self) -> None:
        if self.next_step and not self.step:
            raise ValueError(f"column {self.next_step!r} needs a 'step_n' beside it. Give one in names=, or drop= it")
        if self.episode or self.step or self.flags_every_end:
            return
        if unused := self._unused_ids + self.unused_ends:
            raise ValueError(f"column {unused[0]!r} seems to mark episodes. Drop it, or {EPISODE_ADVICE}")
        if not self.terminated and not self.truncated:
            raise ValueError(f"its episodes cannot be told apart: {EPISODE_ADVICE}")


def _looks_like_an_end(name: str) -> bool:
    return name.endswith("TimeLimit.truncated") or mixes_episodes(_schema_of(name))


def _looks_like_an_id(name: str) -> bool:
    return foreign_episode_id(_schema_of(name)) is not None


def _schema_of(name: str) -> Schema:
    return Schema.of([Leaf((name.strip().lower(),), "bool")])


def _paired_states(match: Match) -> list[tuple[str, str]]:
    states, next_states = match.fields["state"], match.fields.get("next_state", {})
    if "env_id" in match.fields:  # the row before is then another env's
        return []
    shared = [suffix for suffix in states if suffix in next_states]
    return [pair for suffix in shared for pair in zip(states[suffix].columns, next_states[suffix].columns)]


class RunFinder:
    """Is shown the chunks of all tables in turn."""

    def __init__(self, marks: Marks) -> None:
        self.row_count = 0
        self.has_unknown_spans = False  # rows are discounted as merged ones are, and have no `next_step_n`
        self._marks = marks
        self._parts: list[np.ndarray] = []
        self._groups: dict[tuple[Hashable, ...], int] = {}
        self._last_next_states: dict[str, np.ndarray] = {}

    def list_runs(self) -> np.ndarray:
        return np.concatenate([np.empty(0, MARKED_RUN), *self._parts])

    def observe(self, table: Table, table_number: int, chunk: Chunk) -> None:
        marks = self._marks
        groups = self._number_groups(table, chunk)
        steps = np.arange(chunk.size) if marks.step is None else _read_steps(table, chunk, marks.step)
        spans = self._read_spans(table, chunk, steps)
        terminated = _read_flags(table, chunk, marks.terminated)
        truncated = _read_flags(table, chunk, marks.truncated)
        if marks.time_limit in chunk.columns:
            timed_out = terminated & _read_sparse_flags(table, chunk, marks.time_limit)
            terminated, truncated = terminated & ~timed_out, truncated | timed_out
        opens = _read_flags(table, chunk, marks.start) | self._find_jumps(table, chunk)

        is_first = opens.copy()
        is_first[0] = True
        is_first[1:] |= (terminated | truncated)[:-1] | (groups[1:] != groups[:-1]) | (steps[1:] != steps[:-1] + 1)
        is_first[1:] |= spans[1:] != spans[:-1]
        firsts = np.flatnonzero(is_first)
        lengths = np.diff(firsts, append=chunk.size)
        lasts = firsts + lengths - 1

        runs = np.empty(len(firsts), MARKED_RUN)
        runs["start"], runs["length"], runs["table"] = self.row_count + firsts, lengths, table_number
        runs["group"], runs["step"], runs["opens"] = groups[firsts], steps[firsts], opens[firsts]
        runs["terminated"], runs["truncated"] = terminated[lasts], truncated[lasts]
        runs["span"] = spans[firsts]
        self._parts.append(runs)
        self.row_count += chunk.size

    def _read_spans(self, table: Table, chunk: Chunk, steps: np.ndarray) -> np.ndarray:
        name, discount_name = self._marks.next_step, self._marks.discount
        if name is not None:
            next_steps = _read_steps(table, chunk, name)
            _refuse_any(table, chunk, name, next_steps, next_steps <= steps, "it must be above the row's 'step_n'")
            return next_steps - steps
        if discount_name is not None:
            discount = _read_numbers(table, chunk, discount_name).real
            self.has_unknown_spans |= bool(((discount > 0) & (discount < 1)).any())
        return np.ones(chunk.size, np.int64)

    def _number_groups(self, table: Table, chunk: Chunk) -> np.ndarray:
        """Groups are numbered in the order of their first rows."""
        columns = [_read_ids(table, chunk, name) for name in self._marks.keys]
        if not columns:
            return np.zeros(chunk.size, np.int64)
        is_new = np.ones(chunk.size, bool)
        is_new[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
        keys = zip(*(map(_id_text, column[is_new].tolist()) for column in columns))
        numbers = np.array([self._groups.setdefault(key, len(self._groups)) for key in keys])
        return numbers[is_new.cumsum() - 1]

    def _find_jumps(self, table: Table, chunk: Chunk) -> np.ndarray:
        jumps = np.zeros(chunk.size, bool)
        for names in self._marks.states:
            state, next_state = (_read_numbers(table, chunk, name).reshape(chunk.size, -1) for name in names)
            before = self._last_next_states.get(names[1], state[:1])
            if state.shape[1] == next_state.shape[1] == before.shape[1]:  # or else the fields are refused
                expected = np.concatenate([before, next_state[:-1]])
                jumps |= ~np.isclose(state, expected, rtol=1e-6, atol=0, equal_nan=True).all(axis=1)
            self._last_next_states[names[1]] = next_state[-1:].copy()
        return jumps


def _id_text(value: object) -> str:
    """The same for 3, 3.0 and "3", since files of different kinds may share an episode."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return " ".join(value.split())  # a stray blank would cut an episode in two
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _read_ids(table: Table, chunk: Chunk, name: str) -> np.ndarray:
    values = chunk.columns[name]
    if isinstance(values, Unreadable):
        raise table.error(chunk, name, values)
    ids = _one_a_row(table, chunk, name, values)
    is_missing = ids != ids
    if ids.dtype == object:
        is_missing |= [value is None or (isinstance(value, str) and not value.strip()) for value in ids]
    if is_missing.any():
        raise table.error(chunk, name, Unreadable("has no value", int(is_missing.argmax())))
    return ids


def _read_flags(table: Table, chunk: Chunk, name: str | None) -> np.ndarray:
    if name is None:
        return np.zeros(chunk.size, bool)
    values = _one_a_row(table, chunk, name, _read_numbers(table, chunk, name))
    if values.dtype != bool:
        _refuse_any(table, chunk, name, values, (values != 0) & (values != 1), "a flag is 0 or 1")
    return values.astype(bool, copy=False)


def _read_sparse_flags(table: Table, chunk: Chunk, name: str) -> np.ndarray:
    """One that is missing is not set."""
    values = numbers_in(chunk.columns[name], is_needed=False)
    if isinstance(values, Unreadable):
        raise table.error(chunk, name, values)
    return np.equal(_one_a_row(table, chunk, name, values), 1)


def _read_steps(table: Table, chunk: Chunk, name: str) -> np.ndarray:
    values = _one_a_row(table, chunk, name, _read_numbers(table, chunk, name))
    wide = values.real.astype(np.float64)
    is_whole = (wide == np.floor(wide)) & (np.abs(wide) < _LARGEST_STEP)
    _refuse_any(table, chunk, name, values, ~is_whole, "a step is a whole number")
    return values.real.astype(np.int64)


def _read_numbers(table: Table, chunk: Chunk, name: str) -> np.ndarray:
    values = numbers_in(chunk.columns[name], is_needed=True)
    if isinstance(values, Unreadable):
        raise table.error(chunk, name, values)
    return values


def _one_a_row(table: Table, chunk: Chunk, name: str, values: np.ndarray) -> np.ndarray:
    if values.size != chunk.size:
        raise table.error(chunk, name, Unreadable(f"has shape {values.shape[1:]}, but must be one value a row"))
    return values.reshape(chunk.size)


def _refuse_any(table: Table, chunk: Chunk, name: str, values: np.ndarray, is_bad: np.ndarray, rule: str) -> None:
    if is_bad.any():
        row = int(is_bad.argmax())
        shown = "NaN" if values[row] != values[row] else values[row]
        raise table.error(chunk, name, Unreadable(f"holds {shown}, but {rule}", row))
