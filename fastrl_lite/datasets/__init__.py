"""Data that others made, as standard rows. `dataset.py` is the place to start reading."""

from fastrl_lite.datasets.reader import DatasetReader

__all__ = ["DatasetReader"]
