"""A short form of `make soak`, and proof that it finds faults."""

import itertools

import pytest
from soak.run import PLACES, count_wrong, soak, table

from fastrl_lite._files import File
from fastrl_lite.buffers.rings.directory.ring import DirectoryRing
from fastrl_lite.data.rows import Rows


@pytest.mark.parametrize("place", PLACES)
def test_nothing_is_torn_or_lost(place):
    results = soak(20, seed=0, places=[place])
    assert not count_wrong(results), table(results, by=0)
    assert {"kill", "Ctrl-C", "SIGSTOP"} < {fault for fault, _ in results}
    assert all(found["rows"] for (fault, _), found in results.items() if fault == "kill")


def total(kind, results):
    return sum(found[kind] for found in results.values())


def test_it_finds_appends_that_were_dropped(monkeypatch):
    append, calls = DirectoryRing.append, itertools.count(1)
    monkeypatch.setattr(DirectoryRing, "append", lambda ring, rows: next(calls) % 5 and append(ring, rows))
    assert total("lost", soak(5, seed=0, places=["plain"]))


def test_it_finds_records_that_were_half_written(monkeypatch):
    append = DirectoryRing.append

    def append_halves(ring, rows):
        records = rows.records.copy()
        records[len(records) % 7 :: 50, records.shape[1] // 2 :] = 0
        append(ring, Rows(rows.schema, records))

    monkeypatch.setattr(DirectoryRing, "append", append_halves)
    assert total("torn", soak(5, seed=0, places=["plain"]))


def test_it_finds_a_flush_that_syncs_nothing(monkeypatch):
    monkeypatch.setattr(File, "sync", lambda file: None)
    assert count_wrong(soak(5, seed=0, places=["plain"]))
