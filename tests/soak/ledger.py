"""Rows whose bytes follow from their serial numbers, and the record of what became of each."""

import mmap
import multiprocessing

import numpy as np

from fastrl_lite import Ragged

WRITERS, LARGEST_APPEND, MOST_ROWS = 2, 40, 50_000_000
UNKNOWN, ACKNOWLEDGED, REFUSED = range(3)


def rows_of(writers, serials, width):
    """`stamp` is for assignments and updates, which may fill it with any one number."""
    frames = ((serials[:, None] + np.arange(3)) * WRITERS + writers[:, None] + 1)[..., None].repeat(width, -1)
    stamp = np.zeros((len(serials), width), np.int64)
    return {"writer": writers, "state": frames[:, :2], "next_state": frames[:, 1:], "serial": serials, "stamp": stamp}


def varying_fields(serials):
    """`note` is for updates, which may make it any `note_of`."""
    lengths = serials * 7 % 50
    tokens = Ragged.from_values(serials.repeat(lengths), lengths)
    return {"tokens": tokens, "text": [f"{n}é" * (n % 9) for n in serials.tolist()], "note": [""] * len(serials)}


def note_of(number):
    return chr(number % 200 + 1) * (number % 200 + 1)


def count_torn(rows):
    if not len(rows):
        return 0
    stamp = rows.stamp.numpy()
    expected = rows_of(rows.writer.numpy(), rows.serial.numpy(), stamp.shape[1])
    is_torn = (stamp != stamp[:, :1]).any(axis=1)
    for name in ("state", "next_state"):
        is_torn |= (rows[name].numpy() != expected[name]).any(axis=(1, 2))
    if "tokens" in rows:
        expected = varying_fields(rows.serial.numpy())
        is_torn |= [got != wanted for got, wanted in zip(rows.tokens.tolist(), expected["tokens"].tolist())]
        is_torn |= [got != wanted for got, wanted in zip(rows.text, expected["text"])]
        is_torn |= [note not in ("", note_of(len(note) - 1)) for note in rows.note]
    return int(is_torn.sum())


class Ledger:
    """What the writers have begun, and what they were told, in memory that outlives them."""

    def __init__(self, width, has_text):
        self.width, self.has_text = width, has_text
        self.begun = multiprocessing.RawArray("q", WRITERS)
        self.appends = multiprocessing.RawArray("q", WRITERS)  # that returned
        self.fates = np.frombuffer(mmap.mmap(-1, WRITERS * MOST_ROWS), np.uint8).reshape(WRITERS, -1)
        self.excused = []  # ranges of each writer's serials that a server's restart was allowed to lose

    def append(self, write, writer, count, refusal=()):
        """An error of the kind `refusal` promises that nothing was stored."""
        serials = self.begun[writer] + np.arange(count)
        self.begun[writer] += count
        try:
            writers = np.full(count, writer)
            rows = rows_of(writers, serials, self.width) | {"episode_id": writers, "step_n": serials}
            write(rows | varying_fields(serials) if self.has_text else rows)
        except refusal:
            self.fates[writer, serials] = REFUSED
            raise
        self.fates[writer, serials] = ACKNOWLEDGED
        self.appends[writer] += 1

    def due(self):
        """For each writer, the serials that it must find, unless they have been evicted. Ask before reading."""
        is_due = [self.fates[writer, : self.begun[writer]] == ACKNOWLEDGED for writer in range(WRITERS)]
        for writer, start, stop in self.excused:
            is_due[writer][start:stop] = False
        return list(map(np.flatnonzero, is_due))

    def count_lost(self, due, writers, serials, evicts):
        lost = 0
        for writer in range(WRITERS):
            own, wanted = serials[writers == writer], due[writer]
            if evicts:  # oldest first, so whatever came after this writer's oldest row is still there
                wanted = wanted[wanted >= own.min(initial=MOST_ROWS)]
            lost += int((~np.isin(wanted, own)).sum())
        return lost

    def count_surplus(self, writers, serials):
        """Rows that are there twice, or although their write was refused."""
        is_known = (writers >= 0) & (writers < WRITERS) & (serials >= 0) & (serials < MOST_ROWS)  # or else torn
        writers, serials = writers[is_known], serials[is_known]
        repeated = len(serials) - len(np.unique(serials * WRITERS + writers))
        return repeated + int((self.fates[writers, serials] == REFUSED).sum())
