"""The processes that work on one place, and the faults that befall them."""

import collections
import contextlib
import functools
import multiprocessing
import os
import shutil
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
from processes import kill, start

from fastrl_lite import ReplayBuffer, StepBatch, StorageError
from soak.ledger import LARGEST_APPEND, WRITERS, count_torn, note_of
from soak.places import CAPACITY, Buffer
from soak.power_cut import image_of, watching_syncs, write_after_cut

PATIENCE_SECONDS = 20


class Round:
    """`disk` is a small file system that holds the place, if it has files and one could be mounted."""

    def __init__(self, place, scratch, disk, rng):
        self.place, self.scratch, self.disk, self.rng = place, scratch, disk, rng
        self.met = {name: multiprocessing.RawArray("q", len(place.roles)) for name in ("turns", "torn", "errors")}
        self.outages = multiprocessing.RawValue("q")  # odd during one, when a StorageError is the right answer
        self.children = {}
        for role in place.roles:
            self.launch(role)

    def faults(self):
        faults = {"kill": self.kill, "Ctrl-C": self.interrupt, "SIGSTOP": self.stop}
        is_buffer, server = isinstance(self.place, Buffer), self.place.server
        if self.disk and not server:
            faults["full disk"] = self.fill_disk
        if is_buffer and not server:
            faults["power cut"] = self.cut_power
        if server:
            faults["Redis restart" if is_buffer else "PostgreSQL restart"] = self.restart_server
        return faults

    def suffer(self, fault):
        """Returns what was found wrong, and the number of rows checked."""
        time.sleep(self.rng.uniform(0, 0.01))
        found = collections.Counter(fault(self.rng.choice(self.place.roles)))
        found.update(self.place.check())
        found.update(self.take_reports())
        return found

    def finish(self):
        for child in self.children.values():
            kill(child)
        found = self.place.check(is_final=True)
        found.update(self.take_reports())
        return found

    def take_reports(self):
        reports = {name: sum(self.met[name]) for name in ("torn", "errors")}
        for name in reports:
            self.met[name][:] = [0] * len(self.place.roles)
        return reports

    # The children

    def launch(self, role):
        self.children[role] = start(self.work, role, self.rng.integers(2**32))

    def work(self, role, seed):
        position = self.place.roles.index(role)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings.simplefilter("ignore")  # of lines that a kill cut short
        make_turn = functools.cache(lambda: self.place.start(role, np.random.default_rng(seed)))
        while True:
            with contextlib.suppress(KeyboardInterrupt):  # it goes on with the same handle
                while True:
                    outages = self.outages.value
                    try:
                        self.met["torn"][position] += make_turn()()
                        self.met["turns"][position] += 1
                    except Exception as error:
                        is_in_outage = outages % 2 or outages != self.outages.value
                        if not (is_in_outage and isinstance(error, StorageError)):
                            traceback.print_exc()
                            self.met["errors"][position] += 1
                        time.sleep(0.002)

    def stalls(self, *roles):
        """0 once each of these has done its work again, and 1 if that does not happen."""
        positions = [self.place.roles.index(role) for role in roles]
        turns, deadline = self.met["turns"], time.monotonic() + PATIENCE_SECONDS
        before = list(turns)
        while waiting := [role for role, position in zip(roles, positions) if turns[position] == before[position]]:
            if time.monotonic() > deadline:
                print(f"{' and '.join(waiting)} stalled", file=sys.stderr)
                return 1
            time.sleep(0.001)
        return 0

    @contextlib.contextmanager
    def outage(self):
        self.outages.value += 1
        try:
            yield
        finally:
            self.outages.value += 1

    # The faults

    def kill(self, role):
        kill(self.children[role])
        self.launch(role)
        return {"stalls": self.stalls("writer 0", "writer 1")}

    def interrupt(self, role):
        stalls = self.stalls(role)  # so that it has started
        time.sleep(self.rng.uniform(0, 0.003))
        os.kill(self.children[role].pid, signal.SIGINT)
        return {"stalls": stalls + self.stalls(role)}

    def stop(self, role):
        """A stopped reader delays nobody, and a stopped writer no buffer's reader.

        The manual's exceptions are SQLite's rollback journal, and a save that assignments have restarted three times.
        """
        os.kill(self.children[role].pid, signal.SIGSTOP)
        try:
            if role == "saver" and holds_shared_lock(self.children[role].pid):
                return {}
            if not role.startswith("writer") and not self.place.readers_delay_writers:
                return {"stalls": self.stalls("writer 0", "writer 1") + self.stalls("writer 0", "writer 1")}
            if isinstance(self.place, Buffer):
                return self.place.check() + collections.Counter(stalls=self.stalls("sampler"))
            time.sleep(0.01)
            return {}
        finally:
            os.kill(self.children[role].pid, signal.SIGCONT)

    def fill_disk(self, role):
        ballast = self.disk / "ballast"
        with self.outage():
            with ballast.open("wb", buffering=0) as file:
                until = time.monotonic() + 0.04
                while time.monotonic() < until:  # also whatever is freed meanwhile
                    with contextlib.suppress(OSError):
                        os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), shutil.disk_usage(self.disk).free)
                    time.sleep(0.002)
            ballast.unlink()
        return {"stalls": self.stalls("writer 0", "writer 1")}

    def cut_power(self, role):
        """The cut is played out on a copy, which must open with every flushed row that was not replaced.

        Each other row that it opens with must be sound, and under its own key.
        """
        place, writers = self.place, [f"writer {writer}" for writer in range(WRITERS)]
        for writer in writers:
            kill(self.children[writer])
        place.handle.write_notes({"settled": True})  # a write, which finishes a killed assignment
        with watching_syncs(place.location) as flushed:
            place.handle.flush()
            flushed_first, flushed_end = place.handle.total_added - len(place.handle), place.handle.total_added
            written = [place.handle[:].select("writer", "serial")]
            if self.rng.random() < 0.5:
                place.handle.update(place.handle.sample(64).sample_key, stamp=int(self.rng.integers(1, 2**62)))
            if place.ledger.has_text and self.rng.random() < 0.5:
                place.handle.update(place.handle.sample(64).sample_key, note=note_of(int(self.rng.integers(200))))
            for _ in range(self.rng.choice([1, 1, 5, 20, 70])):
                place.ledger.append(place.handle.extend, 0, count := int(self.rng.integers(1, LARGEST_APPEND)))
                written.append(place.handle[-count:].select("writer", "serial"))
        latest = image_of(place.location)
        due = range(max(flushed_first, place.handle.total_added - CAPACITY), flushed_end)
        for writer in writers:
            self.launch(writer)

        copy = self.scratch / "after the cut"
        write_after_cut(copy, flushed, latest, self.rng)
        try:
            with warnings.catch_warnings(action="ignore"), ReplayBuffer(CAPACITY, copy) as buffer:
                rows, keys = buffer[:], range(buffer.total_added - len(buffer), buffer.total_added)
        except StorageError:
            traceback.print_exc()
            return {"errors": 1}
        finally:
            shutil.rmtree(copy)
        expected = StepBatch.cat(written)[np.array(keys, np.int64) - flushed_first]
        misplaced = int(((rows.serial != expected.serial) | (rows.writer != expected.writer)).sum())
        return {"rows": len(rows), "torn": count_torn(rows) + misplaced, "lost": len(set(due).difference(keys))}

    def restart_server(self, role):
        place, ledger = self.place, self.place.ledger
        is_redis = isinstance(place, Buffer)
        with self.outage():
            unsaved_from = [max(0, begun - LARGEST_APPEND) for begun in ledger.begun]
            if is_redis:  # it goes back to this dump
                _save_dump(place.server)
                time.sleep(self.rng.uniform(0, 0.02))
            place.server.kill()
            place.server.start()
            if is_redis:
                _wait_until_loaded(place.server)
                ledger.excused += [(writer, unsaved_from[writer], ledger.begun[writer]) for writer in range(WRITERS)]
            return {"stalls": self.stalls(*place.roles)}


def _client(server):
    import redis

    return redis.Redis("127.0.0.1", server.port)


def _save_dump(server):
    with _client(server) as client:
        client.save()


def _wait_until_loaded(server):
    with _client(server) as client:
        while client.info("persistence")["loading"]:
            time.sleep(0.002)


def holds_shared_lock(pid):
    """Whether a process that is being stopped holds a shared `flock`, or waits for one."""
    if sys.platform != "linux":
        return False
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    return f" READ {pid} " in " ".join(Path("/proc/locks").read_text().split())
