"""Rows as a pandas DataFrame."""

from typing import Any

import numpy as np

from fastrl_lite.data import StepBatch
from fastrl_lite.data.tree import label
from fastrl_lite.interop.reading import arrays


def to_pandas(batch: StepBatch) -> Any:
    """A copy with a row for each row. Scalars keep their dtype (bfloat16 becomes float32); an array is one cell."""
    import pandas as pd

    found = arrays(batch)
    columns = (np.array(array, order="C") for array in found.values())
    cells = (column if column.ndim == 1 else np.fromiter(column, object, len(column)) for column in columns)
    # Named afterwards, since a field "a.b" and a nested field may share a label.
    return pd.DataFrame(dict(enumerate(cells)), copy=False).set_axis([label(path) for path in found], axis="columns")
