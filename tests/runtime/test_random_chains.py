"""Random chains of our pipes, torch's and a user's give the rows of a naive loop, whatever happens on the way."""

import collections
import functools
import itertools
import random
import signal

import pytest
from toy_envs import Count, by_env, collect, single_stepper, vector_stepper
from user_pipes import CarefulDelay, Counting, Delay, Lagging, Stateless

import fastrl_lite as fl
import fastrl_lite.datapipes as dp

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "error::UserWarning:fastrl_lite")

GAMMA = 0.5
Row = collections.namedtuple("Row", "state reward next_state discount")


class Keyboard:
    """Presses a real Ctrl-C at a chosen one of the points inside the chain that ask it."""

    def __init__(self):
        self.countdown = None

    def __call__(self, item=None):
        if self.countdown is not None:
            self.countdown -= 1
            if self.countdown < 0:
                self.countdown = None
                signal.raise_signal(signal.SIGINT)
        return item


keyboard = Keyboard()


def pressing(item):
    return keyboard(item)


class PressingCount(Count):
    def step(self, action):
        keyboard()
        *results, _ = super().step(action)
        return *results, self.say()

    def reset(self, **options):
        return super().reset(**options)[0], self.say()

    def say(self):
        return {"said": said(self.observe())}


def said(state):
    return f"{int(state)}é" * (int(state) % 3)


def trail(state):
    return [int(state)] * (int(state) % 4)


def trailing(states):
    return 0, {"trail": fl.Ragged(list(map(trail, states)))}


def check_text_and_ragged(items):
    rows = collect(items)
    assert rows.said == list(map(said, rows.state)) and rows.next_said == list(map(said, rows.next_state))
    assert rows.trail.tolist() == list(map(trail, rows.state))


def naive_episodes(lengths, end, steps):
    """The first `steps` steps of `Count`, as lists of (step_n, row)."""
    episodes = []
    for number, length in enumerate(itertools.cycle(lengths)):
        taken = min(length, steps - sum(map(len, episodes)))
        if not taken:
            return episodes
        ks = range(1, taken + 1)
        discounts = [float(k < length or end == "truncated") for k in ks]
        episodes.append([(k, Row(100 * number + k - 1, k, 100 * number + k, discounts[k - 1])) for k in ks])


def merged(rows):
    reward, discount = 0, 1
    for position, row in enumerate(rows):
        discount *= GAMMA if position else 1
        reward += discount * row.reward
        discount *= row.discount
    return Row(rows[0].state, reward, rows[-1].next_state, discount)


def naive_rows(episodes, skip, n):
    rows = []
    for episode in episodes:
        groups = [[]]
        for step_n, row in episode:
            groups[-1].append(row)
            if step_n == 1 or step_n % skip == 0:
                groups.append([])
        kept = [merged(group) for group in groups if group]
        rows += [merged(kept[start : start + n]) for start in range(len(kept))]
    return rows


def always(item):
    return True


def first(pair):
    return pair[0]


def forked(pipe):
    left, right = pipe.fork(2)
    return left.zip(Delay(right)).map(first)


# Each leaves the rows of each env as they are.
NEUTRAL = [
    lambda pipe: pipe.map(pressing),
    lambda pipe: pipe.filter(always),
    lambda pipe: pipe.batch(3).map(pressing).unbatch(),
    lambda pipe: pipe.zip(dp.iter.IterableWrapper(range(7)).cycle()).map(first),
    lambda pipe: pipe.header(10**6),
    lambda pipe: pipe.concat(dp.iter.IterableWrapper([])),
    lambda pipe: pipe.mux(),
    lambda pipe: pipe.batch_steps(5),
    lambda pipe: pipe.on_episode(pressing, in_workers=True),
    lambda pipe: dp.iter.IterableWrapper(pipe),
    forked,
    Delay,
    CarefulDelay,
    Stateless,
    Counting,
    Lagging,
]


class Case:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.envs = [
            ([rng.randint(1, 9), rng.randint(1, 9)], rng.choice(["terminated", "truncated"]))
            for _ in range(rng.randint(1, 4))
        ]
        self.stepper = rng.choice([single_stepper, vector_stepper])
        self.skip, self.n = rng.choice([1, 1, 3]), rng.randint(1, 4)
        self.before, self.after = (rng.choices(NEUTRAL, k=rng.randint(0, 3)) for _ in range(2))
        self.workers = [0, 0, 0, 0, 0, 1, 2, 3][seed % 8]
        self.is_threaded = not self.workers and seed % 5 in (1, 4)
        for pipes in rng.choices([self.before, self.after], k=2 * self.is_threaded):
            pipes.insert(rng.randint(0, len(pipes)), lambda pipe: pipe.prefetch(3))
        self.options = {"agent": trailing, "info_keys": ["said"]} if seed % 5 < 2 else {}

    def build(self, steps):
        pipe = self.stepper([functools.partial(PressingCount, *env) for env in self.envs], steps, **self.options)
        for add in self.before:
            pipe = add(pipe)
        pipe = pipe.nskip(self.skip, True, GAMMA).nstep(self.n).firstlast(GAMMA)
        for add in self.after:
            pipe = add(pipe)
        return pipe

    def expected(self, steps):
        return {env: naive_rows(naive_episodes(*spec, steps), self.skip, self.n) for env, spec in enumerate(self.envs)}

    def resumed(self, loader, steps):
        state = loader.state_dict()
        loader.close()
        loader = fl.data_loader(self.build(steps), self.workers)
        loader.load_state_dict(state)
        return loader

    def take(self, items, count, into):
        """Take up to `count` items, and perhaps get interrupted. Returns whether the pass has ended."""
        is_pressed = not (self.workers or self.is_threaded) and self.rng.random() < 0.5
        keyboard.countdown = self.rng.randrange(30) if is_pressed else None
        try:
            for _ in range(count):
                into.append(next(items))
        except StopIteration:
            return True
        except KeyboardInterrupt:
            assert keyboard.countdown is None
        finally:
            keyboard.countdown = None
        return False


@pytest.mark.parametrize("seed", range(96))
def test_a_whole_pass_under_resumes_and_interrupts(seed):
    case, steps, seen = Case(seed), 25, []
    loader = fl.data_loader(case.build(steps), case.workers)
    items = iter(loader)
    while not case.take(items, case.rng.randint(0, 40 if case.workers else 8), seen):
        if case.rng.random() < 0.6:
            loader = case.resumed(loader, steps)
            items = iter(loader)
    loader.close()
    assert by_env(seen) == case.expected(steps)
    if case.options:
        check_text_and_ragged(seen)


@pytest.mark.parametrize("seed", range(100, 196))
def test_an_endless_chain_under_breaks_resumes_and_interrupts(seed):
    case, seen = Case(seed), []
    has_loader = case.workers or seed % 3
    # With no loader, the last pipe must be one of ours to be covered.
    source = fl.data_loader(case.build(None), case.workers) if has_loader else fl.Stage(case.build(None))
    for _ in range(5 if case.workers else 12):
        assert not case.take(iter(source), case.rng.randint(0, 9), seen)
        if has_loader and case.rng.random() < 0.4:
            source = case.resumed(source, None)
    seen += itertools.islice(source, 12)
    source.close()
    expected = case.expected(1500)
    for env, rows in by_env(seen).items():
        assert rows == expected[env][: len(rows)]
    if case.options:
        check_text_and_ragged(seen)
