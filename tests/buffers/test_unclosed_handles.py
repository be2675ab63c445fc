"""Handles that nobody closes: they flush when dropped and at exit, in their own process only, and never hang."""

import fcntl
import gc
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from gymnasium import spaces
from processes import FORK, kill, run_together, running, start

from fastrl_lite import (
    FileStorage,
    ParquetStorage,
    PrioritizedSampler,
    PytorchTensorStorage,
    ReplayBuffer,
    StorageError,
    VectorStepper,
    _finalizer,
)

KEPT = []
SCRIPT = """
import sys, tempfile
from fastrl_lite import *

buffer = ReplayBuffer(4, "buffer", sampler=PrioritizedSampler())
buffer.extend({"i": [0, 1, 2]})
buffer.update_priorities([0, 1, 2], [0, 0, 1])
pipe = VectorStepper(["CartPole-v1"], n=7).sink(ParquetStorage("rows.parquet"))
pipe.run()

with tempfile.TemporaryDirectory() as gone:
    handles = ReplayBuffer(4, gone + "/b"), FileStorage(gone + "/a.jsonl"), ParquetStorage(gone + "/a.parquet")
    handles[0].add({"i": 0}), handles[1].write({"i": 0}), handles[2].write({"i": 0})
"""
COLLECTED_SCRIPT = """
import contextvars, gc, os
from fastrl_lite import ReplayBuffer

kept, variables = [], [contextvars.ContextVar(name) for name in "abcd"]
os.fsync = lambda descriptor: kept.extend(bytes([255] * size) for size in list(range(512)) * 4)  # reuses freed memory
for allocations in range(8):
    gc.disable()
    buffer = ReplayBuffer(4, f"buffer{allocations}")
    buffer.add({"i": 0})
    buffer.cycle = buffer
    del buffer
    for variable in variables:
        variable.set(None)
    gc.set_threshold(gc.get_count()[0] + allocations)
    gc.enable()
    for variable in variables:
        variable.set(allocations)
    assert [contextvars.copy_context()[variable] for variable in variables] == [allocations] * 4
assert kept
"""
FORKSERVER_SCRIPT = """
import multiprocessing
from fastrl_lite import FileStorage, ParquetStorage

def work(sent):
    global store
    store = ParquetStorage("rows.parquet")
    store.write({"i": 0})

if __name__ == "__main__":
    child = multiprocessing.get_context("forkserver").Process(target=work, args=[FileStorage("rows.jsonl")])
    child.start(), child.join()
"""


@pytest.fixture(params=["directory", "redis"])
def location(request, tmp_path):
    return request.getfixturevalue("redis_server").url() if request.param == "redis" else tmp_path / "buffer"


@pytest.fixture
def synced(monkeypatch):
    """The inodes that have been synced."""
    inodes, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (inodes.append(os.fstat(descriptor).st_ino), fsync(descriptor)))
    return inodes


def filled(location):
    buffer = ReplayBuffer(4, location, sampler=PrioritizedSampler())
    buffer.extend({"i": [0, 1, 2]})
    return buffer


def favouring(key, buffer):
    buffer.update_priorities([0, 1, 2], np.arange(3) == key)
    return buffer


def drawn(location):
    return set(ReplayBuffer.open(location, seed=0).sample(99).i.tolist())


def test_a_script_that_closes_nothing_loses_nothing_and_prints_nothing(tmp_path):
    done = subprocess.run([sys.executable, "-W", "error", "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert drawn(tmp_path / "buffer") == {2} and ParquetStorage(tmp_path / "rows.parquet").count_rows() == 7
    assert sorted(os.listdir(tmp_path)) == ["buffer", "rows.parquet"]


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_dropped_handle_keeps_its_priorities(location, in_a_cycle):
    buffer = favouring(2, filled(location))
    buffer.sampler.owner = buffer if in_a_cycle else None
    reference = weakref.ref(buffer)
    del buffer
    if in_a_cycle:
        gc.collect()
    assert reference() is None and drawn(location) == {2}


def test_a_child_process_flushes_the_handles_that_it_opened(location):
    run_together(lambda: KEPT.append(favouring(1, filled(location))))
    assert drawn(location) == {1}


def test_a_forked_child_flushes_only_its_own_changes(location):
    handles = [favouring(2, filled(location))]
    run_together(handles.clear, lambda: handles[0].flush())
    assert drawn(location) == {0, 1, 2}
    run_together(lambda: favouring(1, handles[0]).flush())
    assert drawn(location) == {1}
    run_together(lambda: favouring(0, handles[0]))
    assert drawn(location) == {0}


def test_a_pickled_copy_stores_only_the_priorities_that_it_set(location):
    buffer = favouring(2, filled(location))
    pickle.loads(pickle.dumps(buffer)).sample(1)
    assert drawn(location) == {0, 1, 2}
    favouring(1, pickle.loads(pickle.dumps(buffer)))
    assert drawn(location) == {1}


def test_the_kind_of_sampler_outlasts_a_kill(location):
    child = start(lambda: (filled(location), os.kill(os.getpid(), signal.SIGKILL)))
    child.join()
    kill(child)
    assert isinstance(ReplayBuffer.open(location).sampler, PrioritizedSampler)


def test_flush_refuses_priorities_that_a_read_only_handle_cannot_store(location):
    filled(location).close()
    with ReplayBuffer.open(location) as reader:
        reader.flush()
        with pytest.raises(StorageError, match="read_only=False"):
            favouring(2, reader).flush()
    assert drawn(location) == {0, 1, 2}


def test_a_stopped_writer_hangs_neither_a_drop_nor_the_exit(tmp_path, monkeypatch):
    monkeypatch.setattr(_finalizer, "WAIT_SECONDS", 0.05)
    buffer, is_locked = filled(tmp_path / "buffer"), FORK.Event()

    def drop_and_exit():
        logging.getLogger("fastrl_lite").addHandler(logging.FileHandler(tmp_path / "log"))
        ReplayBuffer(4, tmp_path / "buffer")
        _finalizer._run_all()  # as `atexit` does in a main process, besides the hook that this child runs

    with running(lambda: buffer.open_ring().hold(lambda span: (is_locked.set(), signal.pause()), True)):
        assert is_locked.wait(30)
        run_together(drop_and_exit)
    assert (tmp_path / "log").read_text().count("could not be flushed") == 1


def test_a_handle_that_is_collected_during_another_handles_write_keeps_its_priorities(location, monkeypatch):
    monkeypatch.setattr(_finalizer, "WAIT_SECONDS", 0.05)
    buffer, other = favouring(2, filled(location)), ReplayBuffer(4, location)
    buffer.sampler.owner, handles = buffer, [buffer]
    del buffer
    threads = set(threading.enumerate())
    other.open_ring().hold(lambda span: (handles.clear(), gc.collect()), True)
    for thread in set(threading.enumerate()) - threads:
        thread.join(30 if "ReplayBuffer" in thread.name else 0)
    assert drawn(location) == {2}


@pytest.mark.parametrize("ending", ["drop", "cycle", "exit"])
def test_parquet_rows_outlast_a_slow_publisher_in_their_directory(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(_finalizer, "WAIT_SECONDS", 0.01)

    def write_and_end():
        (store := ParquetStorage(tmp_path / "rows.parquet")).write({"i": [0, 1]})
        directory = os.open(tmp_path, os.O_RDONLY)
        fcntl.flock(directory, fcntl.LOCK_EX)
        KEPT.append(store if ending == "exit" else None)
        store.owner = store if ending == "cycle" else None
        del store
        gc.collect()
        threading.Timer(0.2, os.close, [directory]).start()

    run_together(write_and_end)
    assert ParquetStorage(tmp_path / "rows.parquet").read(9).i.tolist() == [0, 1]
    assert os.listdir(tmp_path) == ["rows.parquet"]


def test_a_handle_may_be_collected_while_a_context_variable_is_being_set(tmp_path):
    subprocess.run([sys.executable, "-c", COLLECTED_SCRIPT], cwd=tmp_path, check=True)


def test_a_child_that_was_sent_a_handle_still_flushes_at_exit(tmp_path):
    (tmp_path / "script.py").write_text(FORKSERVER_SCRIPT)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    assert ParquetStorage(tmp_path / "rows.parquet").count_rows() == 1


def test_a_handle_whose_directory_was_made_anew_is_dropped_quietly(tmp_path, caplog):
    handles = [favouring(2, filled(tmp_path / "buffer"))]
    shutil.rmtree(tmp_path / "buffer")
    handles[0] = filled(tmp_path / "buffer")
    assert not caplog.text and drawn(tmp_path / "buffer") == {0, 1, 2}


@pytest.mark.parametrize("ending", ["close", "drop"])
@pytest.mark.parametrize("name", ["buffer", "rows.jsonl", "values.memmap"])
def test_rows_are_synced(tmp_path, synced, name, ending):
    path = tmp_path / name
    if name == "buffer":
        handle = filled(path)
        (path,) = path.glob("*.rows.memmap")
    elif name == "rows.jsonl":
        (handle := FileStorage(path)).write({"i": 0})
    else:
        (handle := PytorchTensorStorage.create(spaces.Discrete(3), capacity=2, cache_path=path)).set(0, 1)
    synced.clear()
    if ending == "close":
        handle.close()
    else:
        del handle
    assert path.stat().st_ino in synced


def test_closing_a_file_syncs_what_workers_wrote(tmp_path, synced):
    with FileStorage(tmp_path / "rows.jsonl") as store:
        run_together(lambda: store.write({"i": 0}))
    assert (tmp_path / "rows.jsonl").stat().st_ino in synced


def test_parquet_is_published_on_a_drop_and_on_ctrl_c_and_not_on_an_error(tmp_path):
    path = tmp_path / "rows.parquet"
    VectorStepper(["CartPole-v1"], n=3).sink(ParquetStorage(path)).run()
    gc.collect()
    rows = ParquetStorage(path).read(9)
    for error, count in ((KeyboardInterrupt, 6), (ZeroDivisionError, 6)):
        with pytest.raises(error), ParquetStorage(path) as store:
            store.write(rows)
            raise error
        assert ParquetStorage(path).count_rows() == count
    assert os.listdir(tmp_path) == ["rows.parquet"]


def test_a_handle_whose_directory_is_gone_is_dropped_in_silence(tmp_path, caplog):
    buffer = favouring(2, filled(tmp_path / "buffer"))
    shutil.rmtree(tmp_path / "buffer")
    del buffer
    assert str(tmp_path) not in caplog.text and not os.listdir(tmp_path)
