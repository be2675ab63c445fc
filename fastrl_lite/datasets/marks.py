"""Reading the columns that mark episodes, into runs.

A run is a stretch of rows that lie side by side in the source and follow each other in one episode. Only its last row
can have an end flag, and all its rows span as many steps. A file in episode order has about one run an episode, so what
is kept of it is small.
"""

import functools
import re
from collections.abc import Hashable, Sequence

import numpy as np

from fastrl_lite import _interrupts
from fastrl_lite.datasets.columns import TIMEOUT_INFO, looks_like_an_end, looks_like_an_id
from fastrl_lite.datasets.episode_tables import EPISODE, FINAL
from fastrl_lite.datasets.matching import EPISODE_ADVICE, SCALAR_FIELDS, Match
from fastrl_lite.tables.base import Chunk, DatasetError, Table, Unreadable, Values
from fastrl_lite.tables.inference import numbers_in

MARKED_RUN = np.dtype(
    [
        ("start", np.int64),  # counted over all tables
        ("length", np.int64),
        ("group", np.int64),  # one number for each env and id
        ("env", np.int64),  # one number for each env, worker and agent
        ("step", np.int64),  # of its first row, as the source counts
        ("span", np.int64),  # the steps that each of its rows stands for
        ("table", np.int32),
        ("terminated", np.bool_),
        ("truncated", np.bool_),
        ("opens", np.bool_),  # whether its first row is known to begin an episode
        ("masked", np.bool_),  # whether its last row has discount 0, be it an episode's last or not
        ("is_final", np.bool_),  # whether it is one row that holds only a final observation
        ("final", np.int64),  # the row of the final observation that follows it, or -1
        ("pays_early", np.bool_),  # whether a row before its last has a reward. Only read where there are no flags
        ("pays_last", np.bool_),
    ]
)
_ENV = re.compile(r"(env|environment|worker|agent|actor|proc)([ _-]?(ids?|idx|index|n|num|no))?", re.IGNORECASE)
_SAYS_TERMINAL = re.compile(r"(next\.)?(terminateds?|terminations?|is_terminal)", re.IGNORECASE)
_LARGEST_STEP = 2**62


class EpisodeFields:
    """The names of the columns that mark episodes and their ends, each None if it is absent."""

    def __init__(self, match: Match, can_split: bool) -> None:
        """`can_split` says that a time limit is given, at which unmarked rows can be split into episodes."""
        self.layout = match.layout
        others = {**match.extras, **{field: field for field in match.fields if field not in SCALAR_FIELDS}}
        ids = [name for field, name in match.extras.items() if looks_like_an_id(field)]
        self.episode_id = match.column("episode_id")
        self.episode = self.episode_id or match.column("episode_n") or next(iter(ids), None)
        self.ids = [self.episode] if self.episode and self.episode not in ids else ids
        self.envs = [name for field, name in match.extras.items() if _ENV.fullmatch(field)]
        self.guessed_envs = list(self.envs)  # which may only label rows: see `labels.py`
        self.envs += match.columns("env_id") + ([] if self.episode else match.columns("proc_id"))
        if self.episode == EPISODE:
            self.envs = []
        self.step = match.column("step_n")
        self.next_step = match.column("next_step_n")
        self.discount = None if self.next_step else match.column("discount")  # which may show that spans are unknown
        self.terminated, self.truncated, self.done = map(match.column, ("terminated", "truncated", "done"))
        self.start = match.column("episode_start")
        self.mask, self.is_step = match.marks.get("mask"), match.marks.get("is_step")
        self.final = None if self.is_step else match.marks.get("final_state")
        self.has_reward = "reward" in match.fields
        self.may_be_merged = bool(self.next_step or self.discount)

        flag_count = sum(map(bool, (self.terminated, self.truncated, self.done)))
        self.flags_terminals = bool(self.terminated or self.done)
        self.flags_every_end = bool(self.start or self.done or flag_count > 1)
        self.records_ends = flag_count > 1 or self.layout.records_ends or bool(self.mask or "discount" in match.fields)
        # Libraries with one flag also set it at a time limit, unless its name or the user says what it is.
        self.says_terminal = bool(self.terminated) and (
            "terminated" in match.named
            or "terminated" in self.layout.columns
            or bool(_SAYS_TERMINAL.fullmatch(str(self.terminated).strip()))
        )
        self.reward = None if flag_count or self.records_ends else match.column("reward")
        # With nothing else to show a timeout, it is where a row does not start from the last one's next state.
        shows_timeouts = self.episode or self.step or self.start or self.truncated or flag_count > 1
        self.paired_states = _paired_states(match)
        self.states = [] if shows_timeouts else self.paired_states
        self.has_only_flags = not (self.episode or self.step or self.start or self.final or self.is_step)
        self._check([field for field in others if looks_like_an_end(field)], flag_count, can_split)

    def list_columns(self, table: Table) -> list[str]:
        flags = (self.terminated, self.truncated, self.done, self.start, self.mask, self.is_step, self.final)
        numbers = (
            self.step,
            self.next_step,
            self.discount,
            self.reward,
            *(name for pair in self.states for name in pair),
        )
        optional = [name for name in table.names if name == FINAL or name.endswith(TIMEOUT_INFO)]
        return [*self.envs, *self.ids, *filter(None, (*flags, *numbers)), *optional]

    def _check(self, unused_ends: list[str], flag_count: int, can_split: bool) -> None:
        if self.next_step and not self.step:
            raise ValueError(f"column {self.next_step!r} needs a 'step_n' beside it. Give one in names=, or drop= it")
        lacks_terminals = self.has_reward and not self.flags_terminals and not self.records_ends
        if unused_ends and (lacks_terminals or (self.has_only_flags and not self.flags_every_end)):
            raise ValueError(f"column {unused_ends[0]!r} seems to mark episodes. Drop it, or {EPISODE_ADVICE}")
        if self.has_only_flags and not (flag_count or self.states or can_split or self.layout.is_one_episode):
            raise ValueError(
                f"its episodes cannot be told apart: {EPISODE_ADVICE}. If all have one length, give it as time_limit="
            )


def _paired_states(match: Match) -> list[tuple[str, str]]:
    states, next_states = match.fields["state"], match.next_states
    shared = [suffix for suffix in states if suffix in next_states]
    return [pair for suffix in shared for pair in zip(states[suffix].columns, next_states[suffix].columns)]


class StateJumps:
    """Finds resets: rows whose state is not the next state of the row above. It reads states only when asked."""

    def __init__(self, tables: Sequence[Table], marks: EpisodeFields) -> None:
        self._tables = tables
        self._pairs = marks.paired_states

    @property
    def are_known(self) -> bool:
        return bool(self._pairs)

    def at(self, rows: np.ndarray) -> np.ndarray:
        """Whether each of these rows follows a reset. Always False in a source without next states."""
        return np.isin(rows, self._rows) if len(rows) and self._pairs else np.zeros(len(rows), bool)

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        names = list(dict.fromkeys(name for pair in self._pairs for name in pair))
        last_next_states: dict[tuple[int, str], np.ndarray] = {}
        found, row_count = [], 0
        for table in self._tables:
            for chunk in table.read(names):
                _interrupts.check()
                # Ragged states and frames of videos cannot be compared.
                pairs = [pair for pair in self._pairs if all(_is_comparable(chunk, name) for name in pair)]
                jumps = _find_jumps(table, chunk, pairs, np.zeros(chunk.size, np.int64), last_next_states)
                found.append(row_count + np.flatnonzero(jumps))
                row_count += chunk.size
        return np.concatenate(found)


class RunFinder:
    """Splits rows into runs. `observe` takes the chunks of all tables, in order."""

    def __init__(self, marks: EpisodeFields) -> None:
        self.row_count = 0
        self.has_unknown_spans = False  # rows are discounted as merged ones are, and have no `next_step_n`
        self.without_ids: set[str] = set()  # those of `marks.envs` that hold something else
        self._marks = marks
        self._parts: list[np.ndarray] = []
        self.envs: dict[tuple[Hashable, ...], int] = {}  # by the values of `marks.envs`
        self.groups: dict[tuple[Hashable, ...], int] = {}  # by env and ids
        self._last_next_states: dict[tuple[int, str], np.ndarray] = {}  # by env and column
        self._batches: list[tuple[int, bool]] = []  # of JSON lists: their length, and whether they are one episode

    def list_runs(self, label: str) -> np.ndarray:
        marks, sizes = self._marks, {size for size, _ in self._batches}
        is_alike = len(self._batches) > 1 and len(sizes) == 1 and sizes != {1}
        if is_alike and not (marks.episode or marks.envs or all(is_episode for _, is_episode in self._batches)):
            raise DatasetError(
                f"{label}: each line has lists of {sizes.pop()}, which may be that many steps of one env, or one step "
                "of that many envs. Say which by adding a list 'env_id' to each line"
            )
        return self.join_runs()

    def join_runs(self) -> np.ndarray:
        return np.concatenate([np.empty(0, MARKED_RUN), *self._parts])

    def observe(self, table: Table, table_number: int, chunk: Chunk) -> None:
        marks = self._marks
        self.without_ids.update(name for name in marks.envs if not _holds_ids(chunk, name))
        env_ids = [
            np.zeros(chunk.size) if name in self.without_ids else _read_ids(table, chunk, name) for name in marks.envs
        ]
        envs = _number(env_ids, self.envs, chunk.size)
        groups = _number([envs, *(_read_ids(table, chunk, name) for name in marks.ids)], self.groups, chunk.size)
        steps = np.arange(chunk.size) if marks.step is None else _read_steps(table, chunk, marks.step)
        spans = self._read_spans(table, chunk, steps)
        terminated, truncated = self._read_ends(table, chunk)
        masked = _read_scalars(table, chunk, marks.mask) == 0 if marks.mask else np.zeros(chunk.size, bool)
        is_final = self._read_finals(table, chunk)
        opens = _read_flags(table, chunk, marks.start) | _find_jumps(
            table, chunk, marks.states, envs, self._last_next_states
        )
        if table.has_batches:
            ends = terminated | truncated
            self._batches.append((chunk.size, bool(ends[-1] and not ends[:-1].any())))

        is_first = opens | is_final
        is_first[0] = True
        is_first[1:] |= (terminated | truncated | masked | is_final)[:-1] | (groups[1:] != groups[:-1])
        if marks.step:
            is_first[1:] |= (steps[1:] != steps[:-1] + 1) | (spans[1:] != spans[:-1])
        firsts = np.flatnonzero(is_first)
        lengths = np.diff(firsts, append=chunk.size)
        lasts = firsts + lengths - 1

        runs = np.zeros(len(firsts), MARKED_RUN)
        runs["start"], runs["length"], runs["table"] = self.row_count + firsts, lengths, table_number
        runs["group"], runs["env"], runs["step"], runs["opens"] = (
            groups[firsts],
            envs[firsts],
            steps[firsts],
            opens[firsts],
        )
        runs["terminated"], runs["truncated"], runs["masked"] = terminated[lasts], truncated[lasts], masked[lasts]
        runs["span"], runs["is_final"], runs["final"] = spans[firsts], is_final[firsts], -1
        if marks.reward:
            pays = _read_scalars(table, chunk, marks.reward) != 0
            runs["pays_last"] = pays[lasts]
            runs["pays_early"] = np.add.reduceat(pays, firsts, dtype=np.int64) > pays[lasts]
        self._parts.append(runs)
        self.row_count += chunk.size

    def _read_ends(self, table: Table, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        marks = self._marks
        terminated, truncated, done = (
            _read_flags(table, chunk, name) for name in (marks.terminated, marks.truncated, marks.done)
        )
        if marks.terminated:
            truncated = truncated | (done & ~terminated)
        else:
            terminated = done & ~truncated
        for name in chunk.columns:
            if name.endswith(TIMEOUT_INFO) and name != marks.truncated:
                timed_out = _read_scalars(table, chunk, name, is_needed=False) == 1  # a missing one is not set
                terminated, truncated = terminated & ~timed_out, truncated | timed_out
        return terminated, truncated

    def _read_finals(self, table: Table, chunk: Chunk) -> np.ndarray:
        marks = self._marks
        flagged = ~_read_flags(table, chunk, marks.is_step) if marks.is_step else _read_flags(table, chunk, marks.final)
        return flagged | _read_flags(table, chunk, FINAL if FINAL in chunk.columns else None)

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


def _find_jumps(
    table: Table,
    chunk: Chunk,
    pairs: list[tuple[str, str]],
    envs: np.ndarray,
    last_next_states: dict[tuple[int, str], np.ndarray],
) -> np.ndarray:
    """The rows that do not start from the next state of their env's row before."""
    jumps = np.zeros(chunk.size, bool)
    found = np.unique(envs).tolist() if pairs else []
    for names in pairs:
        states, next_states = (_read_states(table, chunk, name).reshape(chunk.size, -1) for name in names)
        for env in found:
            rows = slice(None) if len(found) == 1 else envs == env
            state, next_state = states[rows], next_states[rows]
            before = last_next_states.get((env, names[1]), state[:1])
            if state.shape[1] == next_state.shape[1] == before.shape[1]:  # or else the fields are refused
                expected = np.concatenate([before, next_state[:-1]])
                jumps[rows] |= ~_are_equal(state, expected).all(axis=1)
            last_next_states[env, names[1]] = next_state[-1:].copy()
    return jumps


def _is_text(values: Values) -> bool:
    """Whether every cell is a string, or the bytes of an encoded picture."""
    return isinstance(values, np.ndarray) and all(isinstance(cell, str | bytes) for cell in values.flat)


def _is_comparable(chunk: Chunk, name: str) -> bool:
    values = chunk.columns[name]
    return _is_text(values) or isinstance(numbers_in(values, is_needed=True), np.ndarray)


def _read_states(table: Table, chunk: Chunk, name: str) -> np.ndarray:
    values = chunk.columns[name]
    return values if isinstance(values, np.ndarray) and _is_text(values) else _read_numbers(table, chunk, name)


def _are_equal(states: np.ndarray, others: np.ndarray) -> np.ndarray:
    if states.dtype.kind in "biufc" and others.dtype.kind in "biufc":
        return np.isclose(states, others, rtol=1e-6, atol=0, equal_nan=True)
    return np.equal(states.astype(object), others.astype(object))


def _number(columns: list[np.ndarray], numbers: dict[tuple[Hashable, ...], int], size: int) -> np.ndarray:
    """One number for each combination of these ids, in the order of their first rows."""
    if not columns:
        return np.zeros(size, np.int64)
    is_new = np.ones(size, bool)
    is_new[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    firsts = np.flatnonzero(is_new)
    keys = zip(*(map(_id_text, column[firsts].tolist()) for column in columns))
    return np.repeat([numbers.setdefault(key, len(numbers)) for key in keys], np.diff(firsts, append=size))


def _holds_ids(chunk: Chunk, name: str) -> bool:
    """False for vectors and fractions: a column named `agent` may hold its position."""
    values = chunk.columns[name]
    if isinstance(values, Unreadable):
        return values.gaps is not None
    if values.size != chunk.size:
        return False
    return values.dtype.kind != "f" or not (values % 1 > 0).any()


def _id_text(value: object) -> str:
    """The same for 3, 3.0 and "3", since files of different kinds may share an episode."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return " ".join(value.split())  # a stray blank would cut an episode in two
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _read_ids(table: Table, chunk: Chunk, name: str) -> np.ndarray:
    ids = _one_a_row(table, chunk, name, chunk.columns[name])
    is_missing = ids != ids
    if ids.dtype == object:
        is_missing |= [value is None or (isinstance(value, str) and not value.strip()) for value in ids]
    if is_missing.any():
        raise table.error(chunk, name, Unreadable("has no value", int(is_missing.argmax())))
    return ids


def _read_flags(table: Table, chunk: Chunk, name: str | None) -> np.ndarray:
    if name is None:
        return np.zeros(chunk.size, bool)
    values = _read_scalars(table, chunk, name)
    if values.dtype != bool:
        _refuse_any(table, chunk, name, values, (values != 0) & (values != 1), "a flag is 0 or 1")
    return values.astype(bool, copy=False)


def _read_steps(table: Table, chunk: Chunk, name: str) -> np.ndarray:
    cells = chunk.columns[name]
    if isinstance(cells, np.ndarray) and cells.dtype == object and all(str(cell).isdecimal() for cell in cells):
        chunk = chunk._replace(columns={name: cells.astype(np.float64)})  # with leading zeros, they were text
    values = _read_scalars(table, chunk, name)
    wide = values.real.astype(np.float64)
    is_whole = (wide == np.floor(wide)) & (np.abs(wide) < _LARGEST_STEP)
    _refuse_any(table, chunk, name, values, ~is_whole, "a step is a whole number")
    return values.real.astype(np.int64)


def _read_numbers(table: Table, chunk: Chunk, name: str) -> np.ndarray:
    return table.checked(chunk, name, numbers_in(chunk.columns[name], is_needed=True))


def _read_scalars(table: Table, chunk: Chunk, name: str, is_needed: bool = True) -> np.ndarray:
    return _one_a_row(table, chunk, name, numbers_in(chunk.columns[name], is_needed))


def _one_a_row(table: Table, chunk: Chunk, name: str, values: Values) -> np.ndarray:
    values = table.checked(chunk, name, values)
    if values.size != chunk.size:
        raise table.error(chunk, name, Unreadable(f"has shape {values.shape[1:]}, but must be one value a row"))
    return values.reshape(chunk.size)


def _refuse_any(table: Table, chunk: Chunk, name: str, values: np.ndarray, is_bad: np.ndarray, rule: str) -> None:
    if is_bad.any():
        row = int(is_bad.argmax())
        shown = "NaN" if values[row] != values[row] else values[row]
        raise table.error(chunk, name, Unreadable(f"holds {shown}, but {rule}", row))
