"""`StepBatch.to_store`."""

from contextlib import suppress
from typing import Any

from fastrl_lite.buffers.blocks import rows_in_chunk
from fastrl_lite.buffers.replay_buffer import ReplayBuffer
from fastrl_lite.data import StepBatch
from fastrl_lite.data.columns import device_of
from fastrl_lite.data.step import Device
from fastrl_lite.errors import StorageError


def upload_batch(batch: StepBatch, device: Device | None = None, **options: Any) -> ReplayBuffer:
    """An upload that cannot be finished is removed, if the server still answers."""
    if not len(batch):
        raise ValueError("this batch is empty: there is nothing to upload")
    batch_device = device_of(batch.unpacked_fields)
    if device is None and batch_device != "cpu":
        device = batch_device
    buffer = ReplayBuffer(len(batch)).to_store(device=device, **options)
    size = rows_in_chunk(sum(leaf.likely_bytes for leaf in batch.list_leaves()))
    try:
        for start in range(0, len(batch), size):
            buffer.extend(batch[start : start + size])
        if len(buffer) != len(batch):
            raise StorageError(f"{buffer.location} lost rows during the upload, as in a restart: upload them again")
    except BaseException:
        with suppress(StorageError):
            buffer.delete()
        buffer.close()
        raise
    return buffer
