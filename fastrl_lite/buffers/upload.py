"""`StepBatch.to_store`."""

from typing import Any

from fastrl_lite.buffers.redis_ring import RedisRing
from fastrl_lite.buffers.replay_buffer import ReplayBuffer
from fastrl_lite.buffers.tensor_storage import CHUNK_BYTES
from fastrl_lite.data import StepBatch
from fastrl_lite.data.step import device_of


def upload_batch(batch: StepBatch, device: Any = None, **options: Any) -> ReplayBuffer:
    if not len(batch):
        raise ValueError("this batch is empty: there is nothing to upload")
    if device is None and device_of(batch._columns) != "cpu":
        device = device_of(batch._columns)
    buffer = ReplayBuffer(len(batch)).to_store(device=device, **options)
    step = max(1, CHUNK_BYTES // max(1, sum(leaf.nbytes for leaf in batch._leaves())))
    try:
        for start in range(0, len(batch), step):
            buffer.extend(batch[start : start + step])
    except BaseException:
        assert isinstance(buffer._ring, RedisRing)
        buffer._ring.abandon()
        raise
    return buffer
