"""Rows as text and HTML."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import FieldPath, flatten, label, pick
from fastrl_lite.data.values import cast, to_array

_VALUES_SHOWN = 4


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(nbytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.0f} PB"


def step_text(values: Mapping[str, Any]) -> str:
    return f"SimpleStep({', '.join(f'{label(path)}={_brief(value, path)}' for path, value in flatten(values))})"


def table_text(title: str, leaves: Sequence[Leaf], first_rows: Any) -> str:
    """A line for each leaf: its name, dtype and shape, and its value in each of `first_rows`."""
    lines = _cells(leaves, first_rows)
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join([title, *("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)])


def table_html(title: str, leaves: Sequence[Leaf], first_rows: Any) -> str:
    headings = ["field", "type", *(f"row {at}" for at in range(len(first_rows)))]
    return html_table(title, headings, _cells(leaves, first_rows))


def html_table(title: str, headings: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    table = f"<table><thead>{row('th', headings)}</thead><tbody>{''.join(row('td', line) for line in lines)}</tbody>"
    return f"<div><p><strong>{escape(title)}</strong></p>{table + '</table>' if lines else ''}</div>"


def _cells(leaves: Sequence[Leaf], rows: Any) -> list[list[str]]:
    steps = list(rows)
    return [[leaf.name, str(leaf), *(_brief(pick(step, leaf.path), leaf.path) for step in steps)] for leaf in leaves]


def _brief(value: Any, path: FieldPath) -> str:
    if getattr(value, "is_meta", False):
        return "?"
    array, dtype = to_array(value, path)
    shown = np.asarray(array.flat[:_VALUES_SHOWN])
    shown = cast(shown, dtype, "float32", path) if dtype == "bfloat16" else shown
    text = " ".join(f"{number:.3g}" if isinstance(number, float) else str(number) for number in shown.tolist())
    return f"[{text}{' ...' if array.size > _VALUES_SHOWN else ''}]" if array.ndim else text
