"""Scans hold a bounded number of bytes, however long the texts and ragged arrays of their rows are."""

import tracemalloc

import numpy as np
import pytest
import torch

from fastrl_lite import FileStorage, Ragged, StepBatch


def test_a_json_scan_reads_no_further_ahead_than_max_bytes(tmp_path):
    store = FileStorage(tmp_path / "rows.jsonl")
    store.write({"text": ["x" * 200_000] * 100})
    tracemalloc.start()
    try:
        sizes = [len(batch) for batch in store.scan(100, max_bytes=1_000_000)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sizes == [4] * 25 and peak < 10e6


@pytest.mark.parametrize("max_bytes", [1, 300, 1000])
def test_a_json_scan_fills_each_batch_up_to_max_bytes(tmp_path, max_bytes):
    points = Ragged([torch.zeros(n % 7, 3) for n in range(20)])
    rows = StepBatch({"texts": [["\u00e9" * n, "a"] for n in range(20)], "points": points, "n": np.arange(20)})
    store = FileStorage(tmp_path / "rows.jsonl")
    store.write(rows)
    sizes = rows.to_rows().row_sizes()
    start = 0
    for batch in store.scan(99, max_bytes=max_bytes):
        assert len(batch) == max(1, (sizes[start:].cumsum() <= max_bytes).sum())
        start += len(batch)
    assert start == 20
