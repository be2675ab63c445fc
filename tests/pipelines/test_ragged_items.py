"""Ragged arrays where a pipe must tell what an item is, or join items of different schemas."""

import pytest
import torch

from fastrl_lite import Ragged, ReplayBuffer, Stage, StorageSink


def test_a_sink_takes_a_dict_of_columns_with_a_ragged_one():
    buffer = ReplayBuffer(4)
    assert StorageSink([{"tokens": Ragged([[1, 2], [3]]), "reward": torch.ones(2)}], buffer).run() == 2
    assert buffer["tokens"].tolist() == [[1, 2], [3]]


def test_a_stage_that_returns_a_ragged_column_is_told_to_return_a_list():
    class Careless(Stage):
        def push(self, item):
            return item

    with pytest.raises(TypeError, match="Careless must return a list"):
        list(Careless([Ragged([[1, 2], [3]])]))
