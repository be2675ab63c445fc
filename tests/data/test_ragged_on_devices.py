"""Ragged columns follow a buffer's device, and text stays where it is."""

import pytest
import torch
from ragged_rows import three_rows

from fastrl_lite import ReplayBuffer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_rows_are_read_padded_and_written_back_on_a_device(device):
    buffer = ReplayBuffer(6, device=device)
    buffer.extend(three_rows())
    batch = buffer[:]
    padded = batch[[2, 0]].pad(side="left")
    assert {tensor.device.type for tensor in (batch.tokens.lengths, padded.tokens, padded.tokens_mask)} == {device}
    assert padded.tokens.tolist() == [[2, 3, 4], [0, 0, 1]] and padded.text == ["a\0b", ""]
    buffer.extend(batch)
    assert list(buffer[3:].to("cpu")) == list(three_rows())
