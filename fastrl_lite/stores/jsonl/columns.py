"""Telling a table of columns from a file with one row. Both are one JSON object."""

from fastrl_lite.data.tree import flatten
from fastrl_lite.tables.json.entries import JsonObject

# One number a step, in our rows and in other libraries' tables.
_SCALAR_NAMES = {"reward", "terminated", "truncated", "done", "terminal", "discount", "episode_id", "step_n"}

ADVICE = (
    "this one object may be a table of columns, or a single row of arrays. If it is columns, write a row a line, as "
    "pandas does with to_json(orient='records', lines=True). If it is one row, put it in a list: [{...}]"
)


def may_be_columns(only_object: JsonObject, path: str) -> bool:
    """Whether the only object of a file has, as likely as not, many rows in it."""
    if _is_numbered(only_object) and all(isinstance(value, dict) for value in only_object.values()):
        return True  # pandas' orient="index"
    if only_object and all(map(_is_numbered, only_object.values())):
        return True  # pandas' default
    lengths = _list_lengths(only_object)
    if any(name.removesuffix("s") in _SCALAR_NAMES for name in only_object):
        return min(lengths) > 1 or _share_keys(only_object)
    # A .jsonl file has a row a line by definition, and a .json file promises nothing.
    return path.lower().endswith(".json") and len(lengths) == 1 and min(lengths) > 1


def _is_numbered(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(key.isdecimal() for key in value)


def _share_keys(columns: JsonObject) -> bool:
    """As the columns of a DataFrame do, whatever its index."""
    indexes = {tuple(column) if isinstance(column, dict) else () for column in columns.values()}
    return len(columns) > 1 and len(indexes) == 1 and () not in indexes


def _list_lengths(tree: JsonObject) -> set[int]:
    """Of all leaves; 0 for one that is no list."""
    try:
        return {len(leaf) if isinstance(leaf, list) else 0 for _, leaf in flatten(tree)}
    except ValueError:  # reported when it is read as a row
        return {0}
