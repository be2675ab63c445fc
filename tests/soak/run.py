"""Rounds of faults on each kind of place in turn, and their table."""

import collections
import contextlib
import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np
from postgres_server import PostgresServer
from processes import kill
from servers import RedisServer
from small_disk import mounted

from soak.envs import EnvRound, Envs
from soak.faults import Round
from soak.places import Buffer, Store

TEXT = ", text"  # the rows have text and ragged arrays too
PLACES = (
    "plain",
    "plain" + TEXT,
    "prioritized",
    "dedupe",
    "compress" + TEXT,
    "Redis",
    "Redis" + TEXT,
    "JSON Lines" + TEXT,
    "SQLite",
    "SQLite WAL" + TEXT,
    "PostgreSQL" + TEXT,
    "env processes",
)
WRONG = ("torn", "lost", "surplus", "stalls", "errors")
FAULTS_A_ROUND = 25
SLOW_FAULTS = {"PostgreSQL restart": 0.1, "power cut": 0.5}  # how often, beside the others


def soak(count, seed, places=PLACES, advance=lambda: None):
    """For each fault and place, a Counter of `faults`, of `rows` checked, and of each kind of `WRONG`."""
    rng, results = np.random.default_rng(seed), collections.defaultdict(collections.Counter)
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was cut short")
        servers = {
            name: stack.enter_context(kind())
            for name, kind in (("Redis", RedisServer), ("PostgreSQL", PostgresServer))
            if name in places or name + TEXT in places
        }
        for done, name in zip(range(0, count, FAULTS_A_ROUND), itertools.cycle(places)):
            with (
                tempfile.TemporaryDirectory() as scratch,
                tempfile.TemporaryDirectory() as home,
                mounted(Path(home), 48) as disk,
            ):
                kind = name.removesuffix(TEXT)
                place = _make(kind, Path(home), name.endswith(TEXT), servers.get(kind))
                with contextlib.closing(place):
                    round_ = (EnvRound if isinstance(place, Envs) else Round)(place, Path(scratch), disk, rng)
                    for fault, found in _play(round_, min(FAULTS_A_ROUND, count - done), rng):
                        results[fault, name].update(found)
                        advance()
    return results


def _play(round_, count, rng):
    faults = round_.faults()
    weights = np.array([SLOW_FAULTS.get(name, 1) for name in faults])
    chosen = [*faults, *rng.choice(list(faults), count, p=weights / weights.sum()).tolist()][:count]  # each once
    try:
        for left, name in zip(range(count, 0, -1), rng.permutation(chosen).tolist()):
            found = round_.suffer(faults[name])
            if left == 1:
                found.update(round_.finish())
            found["faults"] = 1
            yield name, found
    finally:
        for child in round_.children.values():
            kill(child)


def _make(name, directory, has_text, server):
    if name == "env processes":
        return Envs()
    if name == "Redis":
        return Buffer(server.url(), directory, has_text, server=server)
    if name == "PostgreSQL":
        return Store(server.url(), has_text, server=server)
    if name == "JSON Lines":
        return Store(directory / "rows.jsonl", has_text)
    if name in ("SQLite", "SQLite WAL"):
        return Store(directory / "rows.db", has_text, journal_mode="DELETE" if name == "SQLite" else "WAL")
    frames = name if name in ("dedupe", "compress") else None
    return Buffer(directory / "buffer", directory, has_text, frames=frames, is_prioritized=name == "prioritized")


def count_wrong(results):
    return sum(found[kind] for found in results.values() for kind in WRONG)


def table(results, by):
    """`by` is 0 for a line a fault, and 1 for a line a place."""
    totals = collections.defaultdict(collections.Counter)
    for names, found in results.items():
        totals[names[by]].update(found)
    columns = ("faults", "rows", *WRONG)
    lines = [f"{('fault', 'place')[by]:20}" + "".join(f"{column:>11}" for column in columns)]
    for name, found in sorted(totals.items(), key=lambda pair: pair[0].lower()):
        lines.append(f"{name:20}" + "".join(f"{found[column]:>11,}" for column in columns))
    return "\n".join(lines)
