"""Text that stands for numbers, which must not pass for text in silence."""

import re

import numpy as np

from fastrl_lite.tables.base import DatasetError, Values

# Numbers as people and programs write them, where our parsers do not: 0,5 or [1. 2.] or {'x': np.float32(1)}.
_LABELS = re.compile(r"""\b(array|tensor|(np|torch)\.\w+|(dtype|device|shape)=[\w.:']*)|(["'])[^"']*\4:""")
_WORDS = re.compile(r"\b(true|false|nan|inf)\b|(?<=[\d.])e[+-]?\d", re.IGNORECASE)
_FIGURES = re.compile(r"[\s\d.,;+\-\N{MINUS SIGN}%$€£'\[\](){}]+")
_DATE = re.compile(r"\d-\d")
_START_LENGTH = 200  # of a cell, which is enough to tell


def looks_like_numbers(text: str) -> bool:
    start = text if len(text) <= _START_LENGTH else text[:_START_LENGTH].rsplit(" ", 1)[0]
    figures = _WORDS.sub("0", _LABELS.sub("", start))
    return bool(_FIGURES.fullmatch(figures) and any(map(str.isdigit, figures)) and not _DATE.search(figures))


class Lookalikes:
    """Counts over all of one column, so that it does not matter where chunks are cut."""

    def __init__(self) -> None:
        self.first_text: DatasetError | None = None  # what to raise if the column has to be numbers
        self._cells = self._like_numbers = 0

    def count(self, values: Values) -> None:
        if not isinstance(values, np.ndarray):
            return
        if values.dtype.kind not in "OUT" or not values.size or not isinstance(values.flat[0], str):
            self._cells += len(values)
            self._like_numbers += len(values)
        else:
            texts = [text for text in values.flat if text.strip()]
            self._cells += len(texts)
            self._like_numbers += sum(map(looks_like_numbers, texts))

    @property
    def are_half(self) -> bool:
        return 0 < self._cells <= 2 * self._like_numbers
