"""Scans hold a bounded number of bytes, however long the texts and ragged arrays of their rows are."""

import tracemalloc

import numpy as np
import pytest
import torch

from fastrl_lite import FileStorage, ParquetStorage, Ragged, StepBatch, open_store
from fastrl_lite.interop.sources import scan
from fastrl_lite.stores.parquet import writer as parquet_writer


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
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_a_scan_fills_each_batch_up_to_max_bytes(tmp_path, monkeypatch, name, max_bytes):
    monkeypatch.setattr(parquet_writer, "_ROW_GROUP_BYTES", 400)
    points = Ragged([torch.zeros(n % 7, 3) for n in range(20)])
    rows = StepBatch({"texts": [["\u00e9" * n, "a"] for n in range(20)], "points": points, "n": np.arange(20)})
    with open_store(tmp_path / name) as store:
        store.write(rows)
    sizes = rows.to_rows().row_sizes()
    start = 0
    for batch in open_store(tmp_path / name, read_only=True).scan(99, max_bytes=max_bytes):
        assert batch.n[0] == start
        assert len(batch) == max(1, (sizes[start:].cumsum() <= max_bytes).sum())
        start += len(batch)
    assert start == 20


def test_commands_read_a_parquet_file_of_large_rows_a_few_at_a_time(tmp_path):
    with ParquetStorage(tmp_path / "rows.parquet") as store:
        store.write({"image": np.zeros((12, 1_000_000), np.uint8)})
    assert [len(batch) for batch in scan(ParquetStorage(store.location, read_only=True))] == [4, 4, 4]
