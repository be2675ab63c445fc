"""The fast path for single steps gives the rows of the long way, at the same moments, and leaves the same state."""

import functools
import itertools
import random
import signal

import pytest
import torch
from toy_envs import Count, assert_same_rows, collect, count, single_stepper
from user_pipes import Passing

import fastrl_lite as fl
from fastrl_lite.pipes.lane import Lane
from fastrl_lite.runtime.node import walk_nodes
from fastrl_lite.runtime.relay import Relay, flow_of

IDS = ("proc_id", "episode_id")


class Script:
    """Logs each step and each write in order, and makes the chosen ones go wrong."""

    def __init__(self, faults):
        self.faults, self.events = faults, []

    def note(self, event):
        fault = self.faults.get(len(self.events))
        self.events.append(event)
        if fault == "ctrl-c":
            signal.raise_signal(signal.SIGINT)
        elif fault == "error":
            raise OSError(event)


class Scripted(Count):
    def __init__(self, script, *arguments):
        super().__init__(*arguments)
        self.script = script

    def step(self, action):
        self.script.note("step")
        return super().step(action)


class ScriptedBuffer(fl.ReplayBuffer):
    def add(self, row):
        self.script.note("write")
        super().add(row)


class Case:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.script = Script({rng.randrange(200): rng.choice(["ctrl-c", "error"]) for _ in range(rng.randint(0, 6))})
        lengths = [[rng.randint(1, 12), rng.randint(1, 12)] for _ in range(rng.randint(1, 4))]
        ends = ["terminated", "truncated"]
        self.envs = [functools.partial(Scripted, self.script, length, rng.choice(ends)) for length in lengths]
        self.n = rng.randint(1, 4)

    def into_a_sink(self):
        buffer = ScriptedBuffer(10_000)
        buffer.script = self.script
        stepper = single_stepper(self.envs, 40, seed=0, synchronized_reset=self.rng.random() < 0.2)
        sink = stepper.nstep(self.n).firstlast(0.5).sink(buffer)
        for _ in range(8):
            try:
                self.script.events.append(sink.run())
            except (OSError, KeyboardInterrupt) as error:
                self.script.events.append((type(error), len(buffer)))
        return buffer[:]

    def into_a_batcher(self):
        options = {"bs": self.rng.randint(5, 20), "n": self.rng.choice([None, 37, 64])}
        pipe = fl.GymTransformBlock(None, 0, self.n, firstlast=True, gamma=0.5, **options)(self.envs)
        batches = []
        for _ in range(8):
            try:
                for batch in itertools.islice(pipe, self.rng.randint(1, 6)):
                    batches.append(batch)
                    self.script.events.append((len(batch), books(pipe)))
            except (OSError, KeyboardInterrupt) as error:
                self.script.events.append((type(error), books(pipe)))
        return collect(batches)


def books(pipe):
    flows = [flow_of(node) for node in walk_nodes(pipe) if isinstance(node, Relay)]
    return [(flow.taken, flow.given.save(), len(flow.ready), flow.is_flushed, flow.has_gap) for flow in flows]


@pytest.fixture(autouse=True)
def real_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def rows_by_lane(monkeypatch):
    counts, run = [], Lane.run

    def counted(*arguments, **options):
        counts.append(run(*arguments, **options))
        return counts[-1]

    monkeypatch.setattr(Lane, "run", counted)
    return counts


@pytest.mark.parametrize("taker", [Case.into_a_sink, Case.into_a_batcher])
@pytest.mark.parametrize("seed", range(60))
def test_both_ways_agree_under_errors_breaks_and_interrupts(seed, taker, monkeypatch, rows_by_lane):
    quick, long = Case(seed), Case(seed)
    rows = taker(quick)
    assert sum(rows_by_lane) > 0
    monkeypatch.setattr(Lane, "into", lambda taker: None)
    assert_same_rows(rows, taker(long), ignore=IDS)
    assert quick.script.events == long.script.events


@pytest.mark.parametrize("workers", [0, 2])
def test_a_block_resumes_from_between_its_batches(workers):
    def loader():
        block = fl.GymTransformBlock(None, 0, nsteps=3, firstlast=True, bs=8, n=160)
        return fl.data_loader(block([count([5, 2]), count(7), count(3), count(11)]), workers)

    whole, first, second = loader(), loader(), loader()
    batches = list(itertools.islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert_same_rows(collect([*batches, *second]), collect(whole), ignore=IDS)
    for each in (whole, first, second):
        each.close()


def test_a_users_code_between_the_pipes_sees_every_row():
    seen = []

    class Watching(fl.FirstLastMerger):
        def push(self, window):
            seen.append(window)
            return super().push(window)

    class WatchingSink(fl.StorageSink):
        def push(self, step):
            seen.append(step)
            return super().push(step)

    def windows():
        return single_stepper([count(9)], 100).nstep(3)

    chains = [
        Watching(windows()).sink(fl.ReplayBuffer(100)),
        WatchingSink(windows().firstlast(), fl.ReplayBuffer(100)),
        Passing(windows().firstlast().map(lambda step: seen.append(step) or step)).sink(fl.ReplayBuffer(100)),
    ]
    for chain in chains:
        seen.clear()
        assert chain.run() == len(seen) == 100


def test_steps_of_two_schemas_in_one_window_are_merged_the_long_way():
    stepper = single_stepper([count(50)], agent=lambda state: (0, {"value": torch.ones(1)}))
    batches = stepper.nstep(3).firstlast(0.5).batch_steps(8)
    next(iter(batches))
    stepper.agent = lambda state: (0, {"value": torch.ones(1, dtype=torch.float64)})
    batch = next(iter(batches))
    assert batch.reward.tolist() == [k + (k + 1) / 2 + (k + 2) / 4 for k in range(9, 17)]
