"""Recognising a table's layout, and saying which columns make which field."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastrl_lite.data.convert import SAMPLER_FIELDS
from fastrl_lite.datasets.columns import ColumnNames, Parts, Selection
from fastrl_lite.datasets.layouts import LAYOUTS, OURS, Layout
from fastrl_lite.datasets.tables.base import Table
from fastrl_lite.envs.ledger import SCALARS

Names = Mapping[str, str | Sequence[str]]

ARRAY_FIELDS = ("state", "action", "next_state")
SCALAR_FIELDS = (*(leaf.name for leaf in SCALARS), "episode_start")
_ONLY_OURS = ("discount", "total_reward")  # elsewhere these names mean other things, such as gamma
_OF_REWARDS = ("next_state", "discount", "total_reward")
EPISODE_ADVICE = (
    "give names= the column that tells them apart, as 'episode_id', 'step_n', 'terminated', 'truncated' or "
    "'episode_start'"
)


class Match(NamedTuple):
    layout: Layout
    fields: dict[str, Parts]  # the standard ones that the table has, and others that were given a name
    extras: dict[str, str]  # the other columns, by field
    left_out: dict[str, str]  # why, by column

    def column(self, field: str) -> str | None:
        """That of one of the `SCALAR_FIELDS`."""
        return self.fields[field][""].columns[0] if field in self.fields else None

    def columns(self, *fields: str) -> list[str]:
        return [name for field in fields for part in self.fields.get(field, {}).values() for name in part.columns]


def check_names(names: object) -> Names:
    if names is None:
        return {}
    if not isinstance(names, Mapping):
        raise TypeError(f"names must map our fields to the source's columns, not be a {type(names).__name__}")
    for field, wanted in names.items():
        parts = wanted if isinstance(wanted, list | tuple) else [wanted]
        if not parts or not all(isinstance(part, str) and part for part in (field, *parts)):
            raise TypeError(f"names must map a field to a name, a pattern or a list, not {field!r} to {wanted!r}")
    return dict(names)


def match_table(table: Table, names: Names, drop: Sequence[str]) -> tuple[Table, Match]:
    """The table with one row a step, and its fields."""
    dropped = {name for wanted in drop for name in _column_names(table).expand(wanted)}
    layout, is_whole = _recognise(_column_names(table, dropped), names)
    if layout.reshape is not None and is_whole:
        table = layout.reshape(table)
    columns = _column_names(table, dropped)
    fields = _named_fields(columns, names)
    for field, wanted in _usual_names(layout, is_whole):
        if field not in fields and (parts := _find_unused(columns, field, wanted, fields)):
            fields[field] = parts
    _check_fields(fields, columns)
    match = _with_extras(Match(layout, fields, {}, {}), columns)
    table.lead = match.columns("action")[0]
    return table, match


def check_dropped(tables: Sequence[Table], drop: Sequence[str]) -> None:
    """Each name has to be in one of the tables."""
    columns = ColumnNames(list(dict.fromkeys(name for table in tables for name in table.names)), nests_by_slash=False)
    for wanted in drop:
        _expand(columns, wanted, "drop")


def find_layout(column_names: Sequence[str]) -> Layout | None:
    """The one whose whole signature is among these names."""
    columns = ColumnNames(column_names, nests_by_slash=False)
    return next((layout for layout in LAYOUTS if not _missing(columns, layout)), None)


def _column_names(table: Table, dropped: set[str] | None = None) -> ColumnNames:
    return ColumnNames([name for name in table.names if name not in (dropped or ())], table.nests_by_slash)


def _recognise(columns: ColumnNames, names: Names) -> tuple[Layout, bool]:
    """The layout, and whether its whole signature is there. With `names`, a part of one will do."""
    missing = {layout.name: _missing(columns, layout) for layout in LAYOUTS}
    whole = [layout for layout in LAYOUTS if not missing[layout.name]]
    if whole:
        return max(whole, key=lambda layout: len(layout.signature) if layout is not OURS else 0), True
    by_state = [layout for layout in LAYOUTS if layout.signature[0] not in missing[layout.name]]
    nearest = min(by_state, key=lambda layout: len(missing[layout.name]), default=OURS)
    if names:
        return (OURS if "state" in names else nearest), False
    lacks = " and ".join(map(repr, missing[nearest.name])).replace("|", "' or '")
    likeness = f"For the layout {nearest.name!r}, {lacks} would be needed too. " if by_state else ""
    raise ValueError(
        f"its columns are of no known layout: {columns.listed()}. {likeness}"
        "Say which is which, as in names={'state': 'feature_*', 'action': 'a', 'reward': 'r', 'episode_id': 'run'}. "
        "In a CSV file, the first line must be the header"
    )


def _missing(columns: ColumnNames, layout: Layout) -> list[str]:
    return [name for name in layout.signature if not columns.find(name) and not columns.find_numbered(name)]


def _usual_names(layout: Layout, is_whole: bool) -> list[tuple[str, str]]:
    """Fields, each with a name to look for. In a part of a layout, a column such as `t` may mean anything."""
    theirs = [(field, name) for field, name in layout.columns.items() if is_whole or field in (*ARRAY_FIELDS, "reward")]
    is_ours = layout is OURS and is_whole
    ours = [field for field in (*ARRAY_FIELDS, *SCALAR_FIELDS) if is_ours or field not in _ONLY_OURS]
    return theirs + [(field, field) for field in ours]


def _named_fields(columns: ColumnNames, names: Names) -> dict[str, Parts]:
    fields: dict[str, Parts] = {}
    for name, wanted in names.items():
        field, dot, member = name.partition(".")
        parts = columns.find(wanted) if isinstance(wanted, str) else {}
        if not parts:
            listed = [wanted] if isinstance(wanted, str) else wanted
            chosen = {column for part in listed for column in _expand(columns, part, f"names[{name!r}]")}
            parts = {"": Selection(tuple(filter(chosen.__contains__, columns.names)), is_stacked=True)}
        fields.setdefault(field, {}).update({dot + member + suffix: part for suffix, part in parts.items()})
    _check_lists_agree(names, fields)
    return fields


def _check_lists_agree(names: Names, fields: dict[str, Parts]) -> None:
    """Two lists that pair their columns up must still do so in the file's order."""
    orders = []
    for field in ("state", "next_state"):
        listed = names.get(field, "")
        if not isinstance(listed, str) and set(listed) == set(fields[field][""].columns):
            orders.append([listed.index(name) for name in fields[field][""].columns])
    if len(orders) == 2 and len(orders[0]) == len(orders[1]) and orders[0] != orders[1]:
        raise ValueError(
            "columns are stacked in the file's order, in which those listed for 'state' and for 'next_state' do not "
            "pair up. Reorder the file's columns, or leave 'next_state' to be derived"
        )


def _expand(columns: ColumnNames, wanted: str, argument: str) -> list[str]:
    found = columns.expand(wanted)
    if not found:
        raise ValueError(f"{wanted!r} in {argument} matches no column. There are {columns.listed()}")
    return found


def _find_unused(columns: ColumnNames, field: str, wanted: str, fields: dict[str, Parts]) -> Parts:
    parts = columns.find(wanted)
    if not parts and field in ARRAY_FIELDS:
        parts = columns.find_numbered(wanted)
    used = _used_columns(fields)
    return {suffix: part for suffix, part in parts.items() if used.isdisjoint(part.columns)}


def _used_columns(fields: dict[str, Parts]) -> set[str]:
    return {name for parts in fields.values() for part in parts.values() for name in part.columns}


def _check_fields(fields: dict[str, Parts], columns: ColumnNames) -> None:
    for field in ("state", "action"):
        if field not in fields:
            raise ValueError(f"no column is known to be {field!r}: give it in names=. There are {columns.listed()}")
    for field in filter(fields.__contains__, SCALAR_FIELDS):
        found = sorted(_used_columns({field: fields[field]}))
        if len(found) > 1:
            raise ValueError(f"{field!r} must be one column, not {found[0]!r} and {found[1]!r}: say which with names=")
        fields[field] = {"": Selection((found[0],))}


def _with_extras(match: Match, columns: ColumnNames) -> Match:
    layout = match.layout
    used = _used_columns(match.fields)
    used.update(name for wanted in layout.markers for name in columns.expand(wanted))
    used.update(filter(None, [layout.time_limit]))
    not_steps = {name for wanted in layout.not_steps for name in columns.expand(wanted)}
    taken = {*match.fields, *ARRAY_FIELDS, *SCALAR_FIELDS, *SAMPLER_FIELDS}
    for name in columns.names:
        field = columns.dotted(name)
        if name in used:
            continue
        if name in not_steps:
            match.left_out[name] = "is not one value a step"
        elif field.partition(".")[0] in taken or field in match.extras:
            match.left_out[name] = "has the name of another field"
        else:
            match.extras[field] = name
    if "reward" not in match.fields:
        for field in _OF_REWARDS:
            match.fields.pop(field, None)
    return match
