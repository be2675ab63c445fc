"""The fast path for single steps gives the rows of the long way, steps no sooner, and leaves the same state."""

import functools
import itertools
import random
import signal

import pytest
import torch
from toy_envs import Count, assert_same_rows, collect, count, env_source, single_stepper, table

import fastrl_lite as fl
import fastrl_lite.datapipes as dp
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


class Limited(fl.Stage):
    def __init__(self, source, most):
        super().__init__(source)
        self.most = most

    def items_per_pass(self):
        return self.most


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
        sink = Limited(stepper.nstep(self.n).firstlast(0.5), self.rng.choice([None, 25])).sink(buffer)
        for _ in range(8):
            try:
                self.script.events.append((sink.run(), books(sink)))
            except (OSError, KeyboardInterrupt) as error:
                self.script.events.append((type(error), len(buffer), books(sink)))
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
    return [
        (flow.taken, flow.given.save(), len(flow.ready), len(flow.unpushed), flow.is_flushed, flow.has_gap)
        for flow in flows
    ]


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
    monkeypatch.setattr(Lane, "into", lambda taker, kind: None)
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


def doubled(item):
    return tuple(map(doubled, item)) if isinstance(item, tuple) else item.replace(reward=item.reward * 2)


def subclass(kind):
    class Doubling(kind):
        def push(self, item):
            return super().push(doubled(item))

    return Doubling


def patched(kind):
    def build(*arguments):
        pipe = kind(*arguments)
        pipe.push = lambda item: kind.push(pipe, doubled(item))
        return pipe

    return build


class Polling(fl.Stage):
    """It gives one step of its own, after the tenth."""

    def poll(self):
        self.polls = getattr(self, "polls", 0) + 1
        return [next(iter(single_stepper([count(1)])))] if self.polls == 11 else []


class Pulling(fl.Stage):
    def next_item(self):
        item = super().next_item()
        return doubled(item) if isinstance(item, fl.SimpleStep) else item


class DoublingStepper(fl.GymStepper):
    def next_item(self):
        item = super().next_item()
        return doubled(item) if isinstance(item, fl.SimpleStep) else item


PLAIN = {
    "stepper": fl.GymStepper,
    "before": fl.Stage,
    "nstep": fl.NStepper,
    "merger": fl.FirstLastMerger,
    "after": fl.Stage,
    "batcher": fl.StepBatcher,
    "sink": fl.StorageSink,
}
UNUSUAL = [
    *((part, change(PLAIN[part])) for part in list(PLAIN)[1:] for change in (subclass, patched)),
    *((part, kind) for part in ("before", "after") for kind in (Polling, Pulling)),
    ("stepper", DoublingStepper),
    ("before", patched(fl.NSkipper)),
    ("before", lambda steps: steps.nskip(2)),
    ("before", lambda steps: Limited(steps, 30)),
    ("after", lambda rows: rows.map(doubled)),
]


@pytest.mark.parametrize(("part", "kind"), UNUSUAL)
def test_a_lane_passes_by_no_pipe_that_would_change_its_rows(part, kind, monkeypatch):
    def rows(make):
        def merged():
            steps = make["before"](make["stepper"](env_source([count(9)], 60)))
            return make["after"](make["merger"](make["nstep"](steps, 3)))

        buffer = fl.ReplayBuffer(99)
        make["sink"](merged(), buffer).run()
        return table(buffer[:]), table(make["batcher"](merged(), 16))

    found = rows(PLAIN | {part: kind})
    monkeypatch.setattr(Lane, "into", lambda taker, kind: None)
    assert found == rows(PLAIN | {part: kind}) != rows(PLAIN)


def test_a_store_gets_its_rows_the_long_way():
    queue = fl.QueueStorage(99)
    assert single_stepper([count(9)], 60).nstep(3).firstlast().sink(queue).run() == 60
    assert table(queue.scan(99)) == table(single_stepper([count(9)], 60).nstep(3).firstlast())


def test_a_step_that_was_put_back_comes_first():
    stepper = single_stepper([count(9)], 20)
    stepper.put_back(next(iter(stepper)))
    expected = single_stepper([count(9)], 20).nstep(3).firstlast()
    assert table(itertools.islice(stepper.nstep(3).firstlast().batch_steps(16), 1)) == table(expected)[:16]


def test_windows_of_a_batch_are_finished_by_the_steps_that_follow_it():
    stepper = single_stepper([count(30)])
    batches = stepper.batch_steps(4)
    windows = batches.nstep(3)
    pipe = windows.firstlast().batch_steps(8)
    first = next(iter(pipe))
    windows.source_datapipe = stepper
    assert table([first, next(iter(pipe))]) == table(single_stepper([count(30)], 30).nstep(3).firstlast())[:16]


def test_an_agent_may_take_a_checkpoint():
    states, calls = [], itertools.count()

    def agent(state):
        if next(calls) == 20:
            states.append(first.state_dict())
        return 0

    block = fl.GymTransformBlock(agent, 0, nsteps=3, firstlast=True, bs=32, n=64)
    first, second = (fl.data_loader(block([count(9)])) for _ in range(2))
    whole = table(first)
    second.load_state_dict(states[0])
    assert table(second) == whole


def test_the_gamma_is_noted_before_a_lane_writes():
    sink = single_stepper([count(9)], 20).nstep(3).firstlast(0.5).sink(fl.ReplayBuffer(99))
    sink.put_back(next(iter(sink)))
    sink.target = buffer = ScriptedBuffer(99)
    buffer.script = Script({10: "error"})
    with pytest.raises(OSError):
        sink.run()
    assert buffer.read_notes() == {"gamma": 0.5}


@pytest.mark.parametrize("taken", range(8))
def test_a_cycle_over_a_cache_goes_on_and_resumes_anywhere(taken):
    def loader():
        return fl.data_loader(dp.iter.IterableWrapper([1, 2, 3]).in_memory_cache().cycle(3))

    first, second = loader(), loader()
    items = iter(first)
    head = list(itertools.islice(items, taken))
    second.load_state_dict(first.state_dict())
    assert head + list(second) == head + list(items) == [1, 2, 3] * 3


def test_steps_of_two_schemas_in_one_window_are_merged_the_long_way():
    stepper = single_stepper([count(50)], agent=lambda state: (0, {"value": torch.ones(1)}))
    batches = stepper.nstep(3).firstlast(0.5).batch_steps(8)
    next(iter(batches))
    stepper.agent = lambda state: (0, {"value": torch.ones(1, dtype=torch.float64)})
    batch = next(iter(batches))
    assert batch.reward.tolist() == [k + (k + 1) / 2 + (k + 2) / 4 for k in range(9, 17)]
