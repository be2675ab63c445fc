"""The sum tree against NumPy, and the compiled samplers under hostile arguments."""

import contextlib
import copy
import pickle

import numpy as np
import pytest

from fastrl_lite._core.sampling import (
    SumTree,
    importance_weights,
    reduce_runs,
    store_priorities,
    uniform_keys,
    uniform_up_to,
)

INTEGERS = [-(2**63), -1, 0, 0, 1, 1, 2, 15, 16, 17, 300, 2**62, 2**63 - 1]
FLOATS = [0, 0, 1, 1, 0.5, 3, 5e-324, 1e279, 1e308, -1, np.nan, np.inf]


def test_uniform_keys_are_the_generators_doubles_scaled():
    ours, plain = np.random.default_rng(3), np.random.default_rng(3)
    assert (uniform_keys(ours, 500, 7, 1007) == 7 + (1000 * plain.random(500)).astype(int)).all()
    assert ours.random() == plain.random()


def test_bounded_integers_are_the_generators_own():
    ours, plain = np.random.default_rng(3), np.random.default_rng(3)
    highest = np.resize([0, 1, 2, 49, 10**6, 3 * 2**30, 2**32 - 1], 700)
    assert (uniform_up_to(ours, highest) == plain.integers(highest + 1)).all()
    assert ours.random() == plain.random()


@pytest.mark.parametrize("capacity", [1, 15, 16, 17, 256, 257, 5000])
def test_draws_equal_a_search_of_the_cumulative_weights(capacity):
    rng, tree, weights = np.random.default_rng(capacity), SumTree(capacity), np.zeros(capacity)
    for seed in range(30):
        first, count = int(rng.integers(3 * capacity)), int(rng.integers(capacity + 1))
        tree.fill(first, first + count, seed % 3)
        weights[np.arange(first, first + count) % capacity] = seed % 3
        keys = first + rng.permutation(capacity)[: rng.choice([1, 3, capacity])]
        weights[keys % capacity] = rng.integers(1, 9, len(keys))
        tree.set(keys, weights[keys % capacity])
        tree = [tree, copy.deepcopy(tree), pickle.loads(pickle.dumps(tree))][seed % 3]
        slots = weights.cumsum().searchsorted(weights.sum() * np.random.default_rng(seed).random(50), "right")
        drawn, drawn_weights = tree.draw(np.random.default_rng(seed), 50, first)
        assert tree.total == weights.sum() and (drawn_weights == weights[slots]).all()
        assert (drawn == first + (slots - first) % capacity).all()


def test_hostile_arguments_are_refused_or_harmless():
    rng, drawn = np.random.default_rng(0), 0

    def integer():
        return int(rng.choice(INTEGERS))

    def array(values, shape, dtype):
        good = rng.choice(values, shape).astype(dtype)
        wrong = [None, good[1:], good.astype(np.complex128), np.repeat(good, 2, axis=0)[::2]]
        return good if rng.random() < 0.8 else wrong[rng.integers(len(wrong))]

    def source():
        return rng if rng.random() < 0.8 else [None, np.random.RandomState(0)][rng.integers(2)]

    def draw(tree):
        first = integer()
        keys, weights = tree.draw(source(), integer(), first)
        assert ((keys >= first) & (keys < first + tree.capacity) & (weights > 0)).all()
        return len(keys)

    def store(tree, count):
        by_slot = array([0], tree.capacity, float), array([0, 1], tree.capacity, bool)
        given = array(INTEGERS, count, np.int64), array(FLOATS, count, float)
        store_priorities(tree, *by_slot, *given, integer(), integer(), rng.choice(FLOATS))

    calls = [
        draw,
        lambda tree: store(tree, rng.integers(3)),
        lambda tree: tree.set(array(INTEGERS, 2, np.int64), array(FLOATS, 2, float)),
        lambda tree: tree.fill(integer(), integer(), rng.choice(FLOATS)),
        lambda tree: SumTree(integer(), array(FLOATS, 2, float)),
        lambda tree: uniform_keys(source(), integer(), integer(), integer()),
        lambda tree: uniform_up_to(source(), array(INTEGERS, 2, np.int64)),
        lambda tree: importance_weights(array(FLOATS, rng.integers(3), float), rng.choice(FLOATS)),
        lambda tree: reduce_runs(array(INTEGERS, (2, 3), np.int64), array(FLOATS, (2, 3), float), integer(), 0.9),
    ]
    for tree in map(SumTree, [1, 17, 300]):
        for call in rng.choice(calls, 3000):
            with contextlib.suppress(ValueError, TypeError, AttributeError, MemoryError):
                result = call(tree)
                drawn += result if call is draw else 0
    assert drawn > 1000
