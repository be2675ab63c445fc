"""Finding a table's columns by name, whatever the letter case."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

_NUMBERED = re.compile(r"(?P<stem>.*?)(_?(?P<plain>\d{1,9})|\[(?P<bracketed>\d{1,9})\])")
_NAMES_SHOWN = 30


class Selection(NamedTuple):
    """The columns that make one array."""

    columns: tuple[str, ...]
    is_stacked: bool = False


Parts = dict[str, Selection]  # by what they add to a field's name: "" for the field itself, or such as ".pixels"


class ColumnNames:
    def __init__(self, names: Sequence[str], nests_by_slash: bool) -> None:
        self.names = list(names)
        self._nests_by_slash = nests_by_slash
        self._keys = {name: _key(name) for name in names}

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
        for name, key in self._keys.items():
            if (match := _NUMBERED.fullmatch(key)) and match["stem"] == _key(stem):
                numbered.append((int(match["plain"] or match["bracketed"]), name))
        return {"": Selection(tuple(name for _, name in sorted(numbered)), is_stacked=True)} if numbered else {}

    def expand(self, wanted: str) -> list[str]:
        """All columns that a name or a pattern stands for."""
        found = [name for selection in self.find(wanted).values() for name in selection.columns]
        return found or [name for name, key in self._keys.items() if _fits(name, key, wanted)]

    def listed(self) -> str:
        shown = ", ".join(repr(name[:60]) for name in self.names[:_NAMES_SHOWN]) or "none"
        return shown if len(self.names) <= _NAMES_SHOWN else f"{shown} and {len(self.names) - _NAMES_SHOWN:,} more"

    def _find_one(self, wanted: str) -> Parts:
        wanted_key = _key(wanted)
        found = [wanted] if wanted in self._keys else [name for name, key in self._keys.items() if key == wanted_key]
        if len(found) > 1:
            raise ValueError(f"{wanted!r} could be column {found[0]!r} or {found[1]!r}: say which with names=")
        return {"": Selection((found[0],))} if found else {}

    def _find_group(self, wanted: str) -> Parts:
        prefix = _key(wanted) + "."
        members = [name for name, key in self._keys.items() if key.startswith(prefix)]
        return {self.dotted(name.strip()[len(prefix) - 1 :]): Selection((name,)) for name in members}


def _key(name: str) -> str:
    return re.sub(r"[ -]", "_", name.strip().lower()).replace("/", ".")


def _fits(name: str, key: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(key, pattern.lower())
