"""Stands in for `torchdata.datapipes`: torch's usual pipes as pipes of ours, and those that torchdata dropped."""

from torch.utils.data import DataChunk, functional_datapipe

from fastrl_lite.datapipes import iter, map
from fastrl_lite.runtime.graph import find_dp, find_dps, insert_dp, remove_dp, replace_dp, traverse

__all__ = [
    "DataChunk",
    "find_dp",
    "find_dps",
    "functional_datapipe",
    "insert_dp",
    "iter",
    "map",
    "remove_dp",
    "replace_dp",
    "traverse",
]
