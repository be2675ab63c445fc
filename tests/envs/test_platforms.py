"""Policies on large models, in low precision, and where shared memory is small."""

import os
import sys

import pytest
import small_disk
import torch
from toy_envs import count, table, vector_stepper

from fastrl_lite import Normalizer, StorageError, SyncedPolicy


class Many(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        for number, tensor in enumerate(tensors):
            self.register_buffer(f"tensor{number}", tensor)

    def forward(self, state):
        return list(self.buffers())


def test_any_tensors_are_published():
    odd = [torch.ones(2, 3).T, torch.ones(4, 2)[:1, 0], torch.ones(0), torch.ones(()), torch.ones(2, dtype=torch.bool)]
    odd += [torch.ones(3).to(dtype) for dtype in (torch.bfloat16, torch.complex64, torch.float8_e4m3fn)]
    module = Many([*odd, *torch.ones(5000, 1)])
    policy = SyncedPolicy(module)
    for number, tensor in enumerate(module.buffers()):
        tensor.copy_((torch.arange(tensor.numel()) + number % 7).view(tensor.shape))
    policy.publish()
    for got, expected in zip(policy(None)[0], module.buffers(), strict=True):
        assert got.dtype == expected.dtype and got.tolist() == expected.tolist()


def test_too_little_shared_memory_is_named_and_the_last_weights_stay(tmp_path, monkeypatch):
    with small_disk.required(tmp_path, megabytes=1):
        monkeypatch.setattr("fastrl_lite.agents.synced.scratch_directory", lambda owner: (tmp_path, None))
        module = Many([torch.zeros(150_000)])
        policy = SyncedPolicy(module)
        module.tensor0 += 1
        with pytest.raises(StorageError, match="--shm-size"):
            policy.publish()
        assert policy.model_version == 0 and not policy(None)[0][0].any() and len(os.listdir(tmp_path)) == 1


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14 on")
def test_annotations_are_not_evaluated():
    def agent(state: Missing, step: Missing):  # noqa: F821
        return step.env_id

    assert table(vector_stepper([count(3)] * 2, 1, agent), "action") == [(0,), (1,)]


ROWS = 1e5 + 300 * torch.randn(500, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_changes_a_normalizers_output_and_not_its_statistics(dtype):
    norm = Normalizer(2)
    norm.update(ROWS[:200])
    torch.nn.Sequential(norm).to(dtype).share_memory()
    norm.update(ROWS[200:])
    torch.testing.assert_close((norm.mean, norm.variance), (ROWS.mean(0), ROWS.var(0, correction=0)))
    torch.testing.assert_close(norm(ROWS), ((ROWS - ROWS.mean(0)) / ROWS.std(0, correction=0)).to(dtype))
    assert norm.mean.is_shared()


def test_a_normalizers_statistics_stay_off_a_device_without_float64(monkeypatch):
    monkeypatch.setattr("fastrl_lite.agents.normalizer._WITHOUT_FLOAT64", ("meta",))  # in place of Apple's MPS
    norm = Normalizer(2).to("meta").half()
    norm.update(ROWS)
    assert (norm(ROWS).device.type, norm(ROWS).dtype) == ("meta", torch.float16)
    torch.testing.assert_close(norm.mean, ROWS.mean(0))
