"""The contract of a pipe, and what runs pipelines through it. `pipe.py` is the place to start reading."""

from fastrl_lite.runtime.loader import data_loader
from fastrl_lite.runtime.pipe import ItemKind
from fastrl_lite.runtime.stage import Stage

__all__ = ["ItemKind", "Stage", "data_loader"]
