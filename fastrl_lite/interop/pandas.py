"""Rows as a pandas DataFrame."""

from typing import TYPE_CHECKING

import numpy as np

from fastrl_lite.data import StepBatch
from fastrl_lite.data.merged import GAMMA_MARK
from fastrl_lite.data.tree import label
from fastrl_lite.interop.reading import numpy_leaves

if TYPE_CHECKING:
    import pandas as pd


def to_pandas(batch: StepBatch) -> "pd.DataFrame":
    """A copy with a row for each row. Scalars keep their dtype (bfloat16 becomes float32); an array is one cell."""
    import pandas as pd

    leaves = numpy_leaves(batch)
    # Numbered first and named afterwards, since a field "a.b" and a nested field may share a label.
    numbered = {number: _cells(array) for number, array in enumerate(leaves.values())}
    frame = pd.DataFrame(numbered, copy=False).set_axis([label(path) for path in leaves], axis="columns")
    if batch.merged_gamma is not None:
        frame.attrs[GAMMA_MARK] = batch.merged_gamma
    return frame


def _cells(array: np.ndarray) -> np.ndarray:
    column = np.array(array, order="C")
    if column.ndim == 1:
        return column
    return np.fromiter(column, object, len(column))
