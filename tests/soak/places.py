"""The buffers and stores of the soak, and what each role does with them."""

import collections
import contextlib
import multiprocessing
import sqlite3
import time

import numpy as np

from fastrl_lite import PrioritizedSampler, ReplayBuffer, SequenceSampler, StepBatch, StorageError, open_store
from soak.ledger import LARGEST_APPEND, WRITERS, Ledger, count_torn, note_of

CAPACITY = 1000


class Buffer:
    """A directory, or a Redis URL if there is a `server`."""

    roles = ("writer 0", "writer 1", "sampler", "saver")
    readers_delay_writers = False

    def __init__(self, location, scratch, has_text, *, frames=None, is_prioritized=False, server=None):
        self.location, self.snapshot, self.server = location, scratch / "snapshot", server
        self.frames, self.is_prioritized = frames, is_prioritized
        self.ledger = Ledger(width=8 if server else 100, has_text=has_text)
        self.handle = self.open()
        for writer in range(WRITERS):
            self.ledger.append(self.handle.extend, writer, CAPACITY)
        self.handle.save(self.snapshot)
        self.handle.flush()

    def open(self):
        sampler = PrioritizedSampler() if self.is_prioritized else None
        return ReplayBuffer(CAPACITY, self.location, frames=self.frames, sampler=sampler)

    def start(self, role, rng):
        """A function that does this role's work once, and returns the number of torn rows that it met."""
        buffer = self.open() if role.startswith("writer") else ReplayBuffer.open(self.location)
        runs = ReplayBuffer.open(self.location, sampler=SequenceSampler(3)) if role == "sampler" else None

        def add(columns):
            buffer.add({name: column[0] for name, column in columns.items()})

        def write():
            refusal = () if self.server else StorageError  # a server may have stored what it could not confirm
            if rng.random() < 0.5:
                self.ledger.append(add, int(role[-1]), 1, refusal)
            else:
                self.ledger.append(buffer.extend, int(role[-1]), int(rng.integers(1, LARGEST_APPEND)), refusal)
            if rng.random() < 0.02 and not self.frames:
                with contextlib.suppress(ValueError):  # the buffer's length has changed
                    return assign()
            if rng.random() < 0.05:
                return update()
            if rng.random() < 0.02 and self.is_prioritized:
                sample()
                buffer.flush()
            return 0

        def assign():
            end = buffer.total_added
            buffer["stamp"] = np.full((len(buffer), self.ledger.width), rng.integers(1, 2**62))
            if self.server:  # which may have gone back since
                return 0
            first, rows = buffer.read_columns(["stamp"])
            return int((rows.stamp[: max(0, end - first), 0] == 0).sum())

        def update():
            """Returns the rows that kept no stamp. One that is half written shows to whoever reads it."""
            keys = buffer.sample(64).sample_key
            stamp = int(rng.integers(1, 2**62))
            buffer.update(keys, stamp=stamp, **({"note": note_of(stamp)} if self.ledger.has_text else {}))
            if self.server:
                return 0
            with contextlib.suppress(KeyError):  # the other writer has evicted one
                return int((buffer.get(keys, ["stamp"]).stamp[:, 0] == 0).sum())
            return 0

        def sample_runs():
            """A sampler that missed a restart would join rows of both writers."""
            batch = runs.sample(16)
            return int(((batch.writer.diff() != 0) | (batch.serial.diff() <= 0)).sum())

        def sample():
            batch = buffer.sample(64)
            if self.is_prioritized:
                buffer.update_priorities(batch.sample_key, rng.random(64) + 0.1)
            return count_torn(batch) + (sample_runs() if runs is not None else 0)

        def save():
            buffer.save(self.snapshot)
            return count_torn(ReplayBuffer.from_state_dict(buffer.state_dict())[:])

        return {"sampler": sample, "saver": save}.get(role, write)

    def check(self, is_final=False):
        due, total_before = self.ledger.due(), self.handle.total_added
        handle = ReplayBuffer.open(self.location) if is_final else self.handle
        rows, total = handle[:], handle.total_added
        found = collections.Counter(rows=len(rows), torn=count_torn(rows))
        writers, serials = rows.writer.numpy(), rows.serial.numpy()
        found["lost"] = self.ledger.count_lost(due, writers, serials, evicts=True)
        found["lost"] += max(0, sum(map(len, due)) - max(total, total_before))
        # A killed append may take the rows that it would have evicted, and no others.
        found["lost"] += max(0, CAPACITY - LARGEST_APPEND - len(rows))
        found["surplus"] = self.ledger.count_surplus(writers, serials)
        with ReplayBuffer.open(self.snapshot) as snapshot:
            found["torn"] += count_torn(snapshot[:])
            found["lost"] += max(0, CAPACITY - LARGEST_APPEND - len(snapshot))
        return found

    def close(self):
        self.handle.delete()


class Store:
    """A JSON Lines file or an SQLite file, or a PostgreSQL URL if there is a `server`."""

    roles = ("writer 0", "writer 1", "scanner")

    def __init__(self, location, has_text, *, server=None, journal_mode=None):
        self.location, self.server = location, server
        self.readers_delay_writers = journal_mode == "DELETE"
        if journal_mode:
            with contextlib.closing(sqlite3.connect(location)) as connection:
                connection.execute(f"PRAGMA journal_mode = {journal_mode}")
        self.ledger = Ledger(width=2, has_text=has_text)
        self.handle = open_store(location)
        self.ledger.append(self.handle.write, 0, 10)
        self.begun_at_last_check = multiprocessing.RawValue("q")
        self.writers = self.serials = np.empty(0, np.int64)  # of the rows that `handle` has read

    def start(self, role, rng):
        store = open_store(self.location, read_only=role == "scanner")

        def write():
            refusal = () if self.server else StorageError
            self.ledger.append(store.write, int(role[-1]), int(rng.integers(1, LARGEST_APPEND)), refusal)
            unchecked = sum(self.ledger.begun) - self.begun_at_last_check.value
            time.sleep(rng.uniform(0, 0.015) + unchecked / 20_000)  # or they outrun the checks, and fill the disk
            return 0

        batches = iter(())

        def scan():
            """One batch a turn. A whole scan takes ever longer as the store grows, and would pass for a stall."""
            nonlocal batches
            rows = next(batches, None)
            if rows is None:
                batches = store.scan(256)
                rows = next(batches)
            return count_torn(rows)

        return scan if role == "scanner" else write

    def check(self, is_final=False):
        due = self.ledger.due()
        self.begun_at_last_check.value = sum(self.ledger.begun)
        if is_final:
            self.writers = self.serials = self.serials[:0]
            rows = StepBatch.cat(self.handle.scan(4096))
        else:
            rows = self.handle.read(10**6)
        if len(rows):
            self.writers = np.append(self.writers, rows.writer.numpy())
            self.serials = np.append(self.serials, rows.serial.numpy())
        return collections.Counter(
            rows=len(rows),
            torn=count_torn(rows),
            lost=self.ledger.count_lost(due, self.writers, self.serials, evicts=False),
            surplus=self.ledger.count_surplus(self.writers, self.serials),
        )

    def close(self):
        self.handle.close()
