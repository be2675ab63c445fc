"""Ragged arrays where a pipe must tell what an item is, or join items of different schemas."""

import pytest
import torch

from fastrl_lite import NStepper, Ragged, ReplayBuffer, Stage, StepBatch, StorageSink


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


def one_row(step_n, log_probs):
    ids = {"episode_id": [0], "step_n": [step_n], "terminated": [False], "truncated": [False]}
    return StepBatch({**ids, "reward": [1.0], "discount": [1.0], "log_probs": Ragged([log_probs])})


@pytest.mark.parametrize("as_steps", [False, True])
@pytest.mark.parametrize("log_probs", [[[], [-0.5], [-1.5]], [[-0.5], [], [-1.5]], [[], [], [-0.5]]])
def test_windows_join_empty_arrays_of_any_dtype(log_probs, as_steps):
    batches = [one_row(step_n, values) for step_n, values in enumerate(log_probs, 1)]
    items = [batch[0] for batch in batches] if as_steps else batches
    (merged,) = NStepper(items, 2).firstlast(0.5).batch_steps(3)
    assert merged.log_probs.tolist() == log_probs and merged.reward.tolist() == [1.5, 1.5, 1]
