"""Rows as text and HTML."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np
import torch

from fastrl_lite.data.ragged import Ragged
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import FieldPath, flatten, label, pick
from fastrl_lite.data.values import to_array, widen_bfloat16

_VALUES_SHOWN = 4
_CHARACTERS_SHOWN = 24


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(nbytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.0f} PB"


def printable(text: str) -> str:
    """`text` with newlines, escape codes and the like spelled out, so that stored names cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def step_text(values: Mapping[str, object]) -> str:
    fields = [f"{printable(label(path))}={_brief(value, path)}" for path, value in flatten(values)]
    return f"SimpleStep({', '.join(fields)})"


def fields_text(title: str, leaves: Sequence[Leaf], first_rows: Iterable[Mapping[str, object]]) -> str:
    """A line for each leaf: its name, dtype and shape, and its value in each of `first_rows`."""
    table = _table_lines(leaves, list(first_rows))
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = [printable(title)]
    for cells in table:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths)]
        lines.append("  " + "  ".join(padded).rstrip())
    return "\n".join(lines)


def fields_html(title: str, leaves: Sequence[Leaf], first_rows: Iterable[Mapping[str, object]]) -> str:
    """What `fields_text` shows, for a notebook."""
    rows = list(first_rows)
    headings = ["field", "type", *(f"row {number}" for number in range(len(rows)))]
    return html_table(title, headings, _table_lines(leaves, rows))


def html_table(title: str, headings: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    caption = f"<p><strong>{escape(printable(title))}</strong></p>"
    if not lines:
        return f"<div>{caption}</div>"
    head = _html_row("th", headings)
    body = "".join(_html_row("td", line) for line in lines)
    return f"<div>{caption}<table><thead>{head}</thead><tbody>{body}</tbody></table></div>"


def _html_row(tag: str, cells: Sequence[str]) -> str:
    tagged = [f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells]
    return f"<tr>{''.join(tagged)}</tr>"


def _table_lines(leaves: Sequence[Leaf], rows: Sequence[Mapping[str, object]]) -> list[list[str]]:
    table = []
    for leaf in leaves:
        values = [_brief(pick(row, leaf.path), leaf.path) for row in rows]
        table.append([printable(leaf.name), str(leaf), *values])
    return table


def _brief(value: object, path: FieldPath) -> str:
    """A number, the first few of an array, or the start of a text."""
    if isinstance(value, str):
        return printable(repr(value[:_CHARACTERS_SHOWN])) + ("..." if len(value) > _CHARACTERS_SHOWN else "")
    if isinstance(value, list | Ragged):  # in a step of a sequence
        return f"[{_brief(value[0], path)}{' ...' if len(value) > 1 else ''}]" if len(value) else "[]"
    if isinstance(value, torch.Tensor) and value.is_meta:
        return "?"
    array, dtype = to_array(value, path)
    shown = np.asarray(array.flat[:_VALUES_SHOWN])
    if dtype == "bfloat16":
        shown = widen_bfloat16(shown)
    text = " ".join(f"{number:.3g}" if isinstance(number, float) else str(number) for number in shown.tolist())
    if not array.ndim:
        return text
    return f"[{text} ...]" if array.size > _VALUES_SHOWN else f"[{text}]"
