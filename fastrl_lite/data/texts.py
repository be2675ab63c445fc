"""Text that is not packed: plain lists of `str` for users, and arrays of objects for indexing."""

from typing import Any

import numpy as np

from fastrl_lite.data.ragged import row_at
from fastrl_lite.data.tree import MAX_DEPTH, FieldPath
from fastrl_lite.data.values import first_element


def holds_text(value: object) -> bool:
    """Whether `value` is a string, or lists or an array of them. A column of pandas is an array too."""
    for _ in range(2 * MAX_DEPTH):  # a list may hold itself
        if type(value) is not list or not value:
            break
        if value[0] is None:  # perhaps a missing text, whose row an error should name
            return any(isinstance(part, str) for part in value)
        value = value[0]
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind == "O":
        parts = np.asarray(value)
        return not parts.size or any(isinstance(part, str) for part in parts.flat)
    return kind in ("U", "T") or isinstance(value, str | _NoTexts)


class _NoTexts(list[Any]):
    """No rows, of several texts each. A plain empty list could not say how many."""

    shape: tuple[int, ...]


def texts_as_lists(texts: np.ndarray) -> Any:
    """An array of strings as users see it."""
    if texts.size or texts.ndim == 1:
        return texts.tolist()
    empty = _NoTexts(texts.tolist())
    empty.shape = texts.shape
    return empty


def texts_as_array(texts: object) -> np.ndarray:
    """The inverse. It is an array of objects, in which no string is cut or padded."""
    return np.empty(texts.shape, object) if isinstance(texts, _NoTexts) else np.array(texts, dtype=object)


def text_array(value: object, path: FieldPath) -> np.ndarray:
    """The same, with every string checked."""
    first_element(value, path)
    texts = texts_as_array(value)
    for position, text in enumerate(texts.flat):
        if not isinstance(text, str):
            raise TypeError(
                f"{row_at(path, texts.shape, position)} is of type {type(text).__name__}, where text is needed"
            )
    return texts
