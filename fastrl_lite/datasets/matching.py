"""Recognising a table's layout, and saying which columns make which field."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastrl_lite.data.convert import SAMPLER_FIELDS
from fastrl_lite.data.schema import MAX_LEAVES
from fastrl_lite.datasets.columns import SPELLINGS, TIMEOUT_INFO, ColumnNames, Names, Parts, Selection, columns_of
from fastrl_lite.datasets.episode_tables import EPISODE, align_episodes
from fastrl_lite.datasets.final_rows import flag_final_rows
from fastrl_lite.datasets.layouts import LAYOUTS
from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.datasets.layouts.flat import OURS
from fastrl_lite.datasets.padding import check_no_unwritten_rows
from fastrl_lite.envs.ledger import SCALARS
from fastrl_lite.tables.arrays import ArrayTable
from fastrl_lite.tables.base import Chunk, Table, Unreadable, check_column_count

ARRAY_FIELDS = ("state", "action", "next_state")
SCALAR_FIELDS = (*(leaf.name for leaf in SCALARS), "episode_start", "done")
LAYOUT_MARKS = ("mask", "final_state", "is_step")  # only a layout says which columns these are
_ONLY_OURS = ("discount", "total_reward")  # elsewhere these names mean other things, such as gamma
_OF_REWARDS = ("next_state", "discount", "total_reward")
EPISODE_ADVICE = (
    "give names= the column that tells them apart, as 'episode_id', 'step_n', 'terminated', 'truncated', 'done' or "
    "'episode_start'"
)


class Match(NamedTuple):
    """A table's layout, and the columns of each field."""

    layout: Layout
    fields: dict[str, Parts]  # the standard ones that the table has, and others that were given a name
    extras: dict[str, str]  # the other columns, by field
    left_out: dict[str, str]  # why, by column
    marks: dict[str, str]  # the columns of the `LAYOUT_MARKS`
    named: frozenset[str]  # the fields that the user gave
    next_states: Parts  # also where rows get none, since they show where episodes end

    def column(self, field: str) -> str | None:
        """The column of one of the `SCALAR_FIELDS`, or None."""
        return self.fields[field][""].columns[0] if field in self.fields else None

    def columns(self, *fields: str) -> list[str]:
        return columns_of(self.fields, *fields)

    @property
    def has_transitions(self) -> bool:
        """Whether rows get a `next_state` and a `discount`."""
        return "reward" in self.fields or self.layout.needs_next_state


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


def match_table(opened: Table, names: Names, drop: Sequence[str], shared: dict[object, Any]) -> tuple[Table, Match]:
    """The table with one row a step, and its fields."""
    columns = _kept_columns(opened, drop)
    candidate = Candidate(opened, columns, names, shared)
    layout, table = next((layout, table) for layout in LAYOUTS if (table := layout.open(candidate)) is not None)
    check_column_count(table.label, len(table.names))
    if table is not opened:
        columns = _kept_columns(table, drop)
    named = _named_fields(columns, names)
    fields = _find_fields(columns, layout, dict(named))
    _check_fields(table, fields, columns)
    marks = {
        field: columns_of({field: fields.pop(field)}, field)[0]
        for field in LAYOUT_MARKS
        if field in fields.keys() - named.keys()
    }
    match = _with_extras(Match(layout, fields, {}, {}, marks, frozenset(named), fields.get("next_state", {})), columns)
    table.lead = match.columns("action")[0]
    if layout.align is not None:
        table = layout.align(table, fields | {field: {"": Selection((name,))} for field, name in marks.items()})
    else:
        check_no_unwritten_rows(table, fields)
        table = align_episodes(flag_final_rows(table, fields), fields)
    if EPISODE in table.names:
        fields["episode_id"] = {"": Selection((EPISODE,))}
    return table, match


def check_dropped(tables: Sequence[Table], drop: Sequence[str]) -> None:
    """Refuse a name in `drop` that matches no column of any table."""
    columns = ColumnNames(list(dict.fromkeys(name for table in tables for name in table.names)), nests_by_slash=False)
    for wanted in drop:
        _expand(columns, wanted, "drop")


def _kept_columns(table: Table, drop: Sequence[str]) -> ColumnNames:
    columns = ColumnNames(table.names, table.nests_by_slash)
    dropped = {name for wanted in drop for name in columns.expand(wanted)}
    return (
        ColumnNames([name for name in table.names if name not in dropped], table.nests_by_slash) if dropped else columns
    )


def _find_fields(columns: ColumnNames, layout: Layout, fields: dict[str, Parts]) -> dict[str, Parts]:
    """Add to the fields that were named those that the layout gives, and then those with a usual spelling."""
    is_state_named = "state" in fields
    for field, wanted in layout.columns.items():
        if field not in fields and wanted and (parts := _find_unused(columns, field, wanted, fields)):
            fields[field] = parts
    if not is_state_named and "" not in fields.get("state", {"": None}) and "state" in columns.names:
        fields["state"].setdefault(".state", Selection(("state",)))  # beside LeRobot's `observation.images`
    for field in (*ARRAY_FIELDS, *SCALAR_FIELDS):
        if field == "next_state" and field not in fields and (twins := _next_twins(columns, fields.get("state", {}))):
            fields[field] = twins
        is_spare = field == "done" and {"terminated", "truncated"} <= fields.keys()
        is_wanted = field not in (*fields, *_ONLY_OURS) and layout.columns.get(field, "") is not None and not is_spare
        if is_wanted and (parts := _find_spelled(columns, field, fields)):
            fields[field] = parts
    is_ours = (layout is OURS or layout.is_one_episode) and all(
        name.lower().startswith(field) for field in (*ARRAY_FIELDS, "reward") for name in columns_of(fields, field)
    )
    for field in _ONLY_OURS if is_ours and "done" not in fields else ():
        if field not in fields and (parts := _find_unused(columns, field, field, fields)):
            fields[field] = parts
    if "state" not in fields and layout.not_observed is not None:
        others = (*layout.not_observed, *layout.markers, *layout.not_steps, *_ONLY_OURS)
        taken = _used_columns(fields).union(*map(columns.expand, others))
        if rest := {f".{columns.dotted(name)}": Selection((name,)) for name in columns.names if name not in taken}:
            fields["state"] = rest
    return fields


def _find_spelled(columns: ColumnNames, field: str, fields: dict[str, Parts]) -> Parts:
    spellings = SPELLINGS.get(field, [field])
    found = [parts for name in spellings if (parts := _find_unused(columns, field, name, fields))]
    if len(found) > 1:
        first, second = (columns_of({field: parts}, field)[0] for parts in found[:2])
        raise ValueError(f"{field!r} could be column {first!r} or {second!r}: say which with names=, or drop= one")
    return found[0] if found else {}


def _next_twins(columns: ColumnNames, state: Parts) -> Parts:
    """For a state that is a part of a group, as `obs/joints` is, the same part of `next_obs`."""
    twins = {
        suffix: part._replace(columns=tuple(f"next_{name}" for name in part.columns)) for suffix, part in state.items()
    }
    wanted = _used_columns({"": twins})
    return twins if all("/" in name for name in wanted) and wanted <= set(columns.names) else {}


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
    used = _used_columns(fields) if parts else set()
    return {suffix: part for suffix, part in parts.items() if used.isdisjoint(part.columns)}


def _used_columns(fields: dict[str, Parts]) -> set[str]:
    return {name for parts in fields.values() for part in parts.values() for name in part.columns}


def _check_fields(table: Table, fields: dict[str, Parts], columns: ColumnNames) -> None:
    for field in ("state", "action"):
        if field in fields:
            continue
        for name, header in table.headers.items() if isinstance(table, ArrayTable) else ():
            if isinstance(header, Unreadable) and "pickle" in header.reason and len(table.names) == 1:
                raise table.error(Chunk(0, 0, {}), name, header)
        raise ValueError(
            f"its columns are of no known layout, and none is known to be {field!r}: {columns.listed()}. Say which is "
            "which, as in names={'state': 'feature_*', 'action': 'a', 'reward': 'r', 'episode_id': 'run'}. "
            "In a CSV file, the first line must be the header"
        )
    for field in filter(fields.__contains__, SCALAR_FIELDS):
        found = sorted(_used_columns({field: fields[field]}))
        if len(found) > 1:
            raise ValueError(f"{field!r} must be one column, not {found[0]!r} and {found[1]!r}: say which with names=")
        fields[field] = {"": Selection((found[0],))}


def _with_extras(match: Match, columns: ColumnNames) -> Match:
    layout = match.layout
    used = _used_columns(match.fields)
    used.update(name for wanted in layout.markers for name in columns.expand(wanted))
    used.update(match.marks.values(), (name for name in columns.names if name.endswith(TIMEOUT_INFO)))
    if len(columns.names) - len(used) > MAX_LEAVES:
        raise ValueError(f"it is past the limit of {MAX_LEAVES:,} fields. Stack some with names=, or drop= some")
    not_steps = {name for wanted in layout.not_steps for name in columns.expand(wanted)}
    taken = {*match.fields, *ARRAY_FIELDS, *SCALAR_FIELDS, *SAMPLER_FIELDS} - {"done"}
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
    if not match.has_transitions:
        for field in _OF_REWARDS:
            match.fields.pop(field, None)
    return match
