"""Finding a table's columns by name, whatever the letter case, and the usual spellings of our fields."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.episodes.foreign import foreign_episode_id, mixes_episodes

Names = Mapping[str, str | Sequence[str]]

# Beside our fields, these mark episodes:
# `episode_start`  is set on an episode's first row;
# `done`           is set at an end of either kind;
# `mask`           is 0 where no value is bootstrapped, and ends no episode;
# `final_state`    is set on a row that holds only its episode's final observation, and `is_step` on all others.
SPELLINGS = {
    field: spellings.split()
    for field, spellings in {
        "state": "state states obs observation observations",
        "action": "action actions act acts",
        "next_state": "next_state next_states next_obs next_observation next_observations new_obs new_state obs_next "
        "next.observation",
        "reward": "reward rewards rew rews next.reward",
        "terminated": "terminated terminateds terminal terminals termination terminations next.terminated",
        "truncated": "truncated truncateds truncation truncations timeout timeouts time_out time_outs is_truncated "
        "next.truncated",
        "done": "done dones is_done next.done",
        "episode_id": "episode_id episode_ids eps_id",
        "episode_start": "episode_start episode_starts",
    }.items()
}
TIMEOUT_INFO = "TimeLimit.truncated"  # the end of a column's name, as Gym has it in a step's info
_NUMBERED = re.compile(r"(?P<stem>.*?)(_?(?P<plain>\d{1,9})|\[(?P<bracketed>\d{1,9})\])")
_NAMES_SHOWN = 30


class Selection(NamedTuple):
    """The columns that make one array."""

    columns: tuple[str, ...]
    is_stacked: bool = False


Parts = dict[str, Selection]  # by what they add to a field's name: "" for the field itself, or such as ".pixels"


def columns_of(fields: dict[str, Parts], *wanted: str) -> list[str]:
    return [name for field in wanted for part in fields.get(field, {}).values() for name in part.columns]


def looks_like_an_end(name: str) -> bool:
    return mixes_episodes(_schema_of(name))


def looks_like_an_id(name: str) -> bool:
    return foreign_episode_id(_schema_of(name)) is not None


def _schema_of(name: str) -> Schema:
    return Schema.of([Leaf((_key(name),), "bool")])


class ColumnNames:
    def __init__(self, names: Sequence[str], nests_by_slash: bool) -> None:
        self.names = list(names)
        self._nests_by_slash = nests_by_slash
        self._keys = {name: _key(name) for name in names}
        self._by_root: dict[str, list[str]] = {}  # by a key's first part, less a number at its end
        for name, key in self._keys.items():
            self._by_root.setdefault(_root(key), []).append(name)

    def dotted(self, name: str) -> str:
        return name.replace("/", ".") if self._nests_by_slash else name

    def find(self, wanted: str) -> Parts:
        """The column of that name, or the group of columns under it. `a|b` is the first of the two that is there."""
        for name in [wanted] if wanted in self._keys else wanted.split("|"):
            if parts := self._find_one(name) or self._find_group(name):
                return parts
        return {}

    def find_numbered(self, stem: str) -> Parts:
        """A vector that a flat table spreads over `obs_0`, `obs_1`, or `obs[0]`, `obs[1]`."""
        numbered = []
        for name in self._like(stem):
            if (match := _NUMBERED.fullmatch(self._keys[name])) and match["stem"] == _key(stem):
                numbered.append((int(match["plain"] or match["bracketed"]), name))
        return {"": Selection(tuple(name for _, name in sorted(numbered)), is_stacked=True)} if numbered else {}

    def expand(self, wanted: str) -> list[str]:
        """All columns that a name or a pattern stands for."""
        found = [name for selection in self.find(wanted).values() for name in selection.columns]
        return found or [name for name, key in self._keys.items() if _fits(name, key, wanted)]

    def of_field(self, field: str, names: Names) -> list[str]:
        """The columns that `names` gives for a field, or else those with its usual spellings."""
        wanted = names.get(field, SPELLINGS.get(field, field))
        found = []
        for name in [wanted] if isinstance(wanted, str) else wanted:
            found += self.expand(name) or columns_of({name: self.find_numbered(name)}, name)
        return found

    def listed(self) -> str:
        shown = ", ".join(repr(name[:60]) for name in self.names[:_NAMES_SHOWN]) or "none"
        return shown if len(self.names) <= _NAMES_SHOWN else f"{shown} and {len(self.names) - _NAMES_SHOWN:,} more"

    def _like(self, wanted: str) -> list[str]:
        return self._by_root.get(_root(_key(wanted)), [])

    def _find_one(self, wanted: str) -> Parts:
        wanted_key = _key(wanted)
        found = (
            [wanted]
            if wanted in self._keys
            else [name for name in self._like(wanted) if self._keys[name] == wanted_key]
        )
        if len(found) > 1:
            raise ValueError(f"{wanted!r} could be column {found[0]!r} or {found[1]!r}: say which with names=")
        return {"": Selection((found[0],))} if found else {}

    def _find_group(self, wanted: str) -> Parts:
        prefix = _key(wanted) + "."
        members = [name for name in self._like(wanted) if self._keys[name].startswith(prefix)]
        return {self.dotted(name.strip()[len(prefix) - 1 :]): Selection((name,)) for name in members}


def _key(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_").replace("/", ".")


def _root(key: str) -> str:
    return key.partition(".")[0].rstrip("0123456789_[]")


def _fits(name: str, key: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(key, pattern.lower())
