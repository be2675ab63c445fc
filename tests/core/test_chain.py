"""The compiled loop, against nested generators, and with hostile hooks."""

import contextlib
import itertools
import random
import signal

import pytest

from fastrl_lite._core.chain import END, Chain, ItemQueue, Link, Pass
from fastrl_lite._interrupts import deferred


def chain_of(items, pushes, flush=tuple):
    source = iter(items)
    links = [Link(ItemQueue(), push, flush, None, tuple, list, False) for push in pushes]
    return Chain(deferred, ItemQueue(), lambda: next(source, END), True, links)


@pytest.mark.parametrize("seed", range(20))
def test_it_gives_what_nested_loops_give(seed):
    rng = random.Random(seed)
    shifts = [rng.randrange(4) for _ in range(rng.randrange(5))]
    pushes = [lambda x, shift=shift: [x + k for k in range((x + shift) % 3)] for shift in shifts]
    expected = list(range(rng.randrange(30)))
    chain = chain_of(expected, pushes, lambda: [7])
    for push in pushes:
        expected = [*itertools.chain.from_iterable(map(push, expected)), *([7] if expected else [])]
    assert list(Pass(lambda: chain)) == expected


@pytest.mark.parametrize("seed", range(20))
def test_hostile_arguments_and_hooks_only_raise(seed):
    rng = random.Random(seed)
    queues = [ItemQueue() for _ in range(3)]

    def meddle(*_):
        queue = rng.choice(queues)
        queue.ready.clear()
        queue.limit, queue.start = rng.choice([-1, -1, 0, 2**62]), rng.choice([0, -(2**62)])
        return rng.choice([None, 3, [1], (1, 2), (), END])

    def pick():
        return rng.choice([meddle] * 9 + [None, 3, [], queues[0]])

    for _ in range(50):
        with contextlib.suppress(TypeError, IndexError):
            links = [Link(rng.choice([*queues, None]), *(pick() for _ in range(5)), rng.random() < 0.5), pick()]
            chain = Chain(rng.choice([deferred] * 9 + [None]), queues[0], pick(), True, links[: rng.randrange(3)])
            next(Pass(lambda chain=chain: rng.choice([chain, chain, None, 3])), None)
    assert deferred.depth == 0 and deferred.may_force


def test_one_handler_serves_a_pass_and_a_users_own_is_kept():
    heard, items = [], Pass(lambda: chain_of(range(9), [lambda x: [x != 3 or signal.raise_signal(signal.SIGINT)]]))
    assert len({signal.getsignal(signal.SIGINT) for _ in itertools.islice(items, 2)}) == 1
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)  # between items it is not held back
    signal.signal(signal.SIGINT, own := lambda *_: heard.append(deferred.depth))
    try:
        assert len(list(items)) == 7 and heard == [0] and signal.getsignal(signal.SIGINT) is own
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
