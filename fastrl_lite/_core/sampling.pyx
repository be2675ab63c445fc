"""Drawing keys: uniformly, or from a sum tree in proportion to their priorities."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport pow, powf
from libc.stdint cimport UINT32_MAX, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t

from fastrl_lite._core.arrays cimport array_data, new_vector
from fastrl_lite._core.native cimport prefetch, prefetch_span

import numpy as np


cdef extern from "numpy/random/bitgen.h":
    ctypedef struct bitgen_t:
        void *state
        uint32_t (*next_uint32)(void *state) noexcept
        double (*next_double)(void *state) noexcept

cnp.import_array()

cdef enum:
    FANOUT_BITS = 4
    FANOUT = 16  # a node's children fill two cache lines, and a million slots need five levels
    MOST_LEVELS = 12
    CACHE_LINE = 64
    PADDING = -1

cdef int64_t LARGEST_CAPACITY = 2**40, LARGEST_KEY = 2**62
cdef double LARGEST_WEIGHT = 1e280  # so that no sum overflows
cdef double SMALLEST_FLOAT_RATIO = 1e-30


cdef inline bitgen_t *source_of(object bit_generator) except NULL:
    """Drawing from it gives what `Generator.random` would. The GIL stands in for the generator's lock."""
    return <bitgen_t *>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")


cdef inline int check_range(int64_t first, int64_t end) except -1:
    if not 0 <= first <= end <= LARGEST_KEY:
        raise ValueError(f"{first} to {end} is no range of keys")
    return 0


def uniform_keys(rng, Py_ssize_t count, int64_t first, int64_t end):
    check_range(first, end)
    if not 0 < end - first <= LARGEST_CAPACITY:
        raise ValueError(f"cannot draw among {end - first} keys")
    cdef cnp.ndarray key_array = new_vector(count, cnp.NPY_INT64)
    cdef int64_t *keys = <int64_t *>key_array.data
    bit_generator = rng.bit_generator
    cdef bitgen_t *source = source_of(bit_generator)
    cdef Py_ssize_t draw
    for draw in range(count):  # uneven by under (end - first) / 2**53
        keys[draw] = first + <int64_t>(source.next_double(source.state) * (end - first))
    return key_array


def uniform_up_to(rng, cnp.ndarray highest not None):
    cdef Py_ssize_t draw, count = cnp.PyArray_SIZE(highest)
    cdef int64_t *limits = <int64_t *>array_data(highest, cnp.NPY_INT64, count, False)
    cdef cnp.ndarray result = new_vector(count, cnp.NPY_INT64)
    bit_generator = rng.bit_generator
    cdef bitgen_t *source = source_of(bit_generator)
    cdef uint64_t choices, product
    for draw in range(count):
        if not 0 <= limits[draw] <= UINT32_MAX:
            raise ValueError(f"cannot draw from 0 to {limits[draw]}")
        choices, product = limits[draw] + 1, 0
        while choices > 1:  # Lemire's method, which rejects the few products that would make it uneven
            product = source.next_uint32(source.state) * choices
            if <uint32_t>product >= choices or <uint32_t>product >= (1ULL << 32) % choices:
                break
        (<int64_t *>result.data)[draw] = product >> 32
    return result


cdef inline double sum_of_four(const double *nodes) noexcept:
    return (nodes[0] + nodes[1]) + (nodes[2] + nodes[3])


cdef inline int choose(double *mass, double a, double b, double c, double d) noexcept:
    """Which of four weights `mass` falls in. It leaves as how far in. Rounding never lands it on a weight of zero."""
    # A table in place of branches, which a random mass would mispredict half of the time.
    cdef double[4] before = [0, a, a + b, a + b + c]
    cdef int chosen = (
        ((mass[0] >= before[1]) & (b + c + d > 0))
        + ((mass[0] >= before[2]) & (c + d > 0))
        + ((mass[0] >= before[3]) & (d > 0))
    )
    mass[0] -= before[chosen]
    return chosen


@cython.final
cdef class SumTree:
    # The leaves hold the weights, and every other node the sum of its children. The levels lie in one array, from the
    # leaves to the root. A sum is always recomputed from its children, never adjusted, so it cannot drift.

    cdef readonly int64_t capacity
    cdef cnp.ndarray memory
    cdef double *levels[MOST_LEVELS]
    cdef int root  # its level

    def __cinit__(self, int64_t capacity, cnp.ndarray weights=None):
        if not 0 < capacity <= LARGEST_CAPACITY:
            raise ValueError(f"a sum tree cannot have {capacity} slots")
        sizes = [(capacity + FANOUT - 1) // FANOUT * FANOUT]  # padded, so that every parent has all of its children
        while sizes[len(sizes) - 1] > FANOUT:
            sizes.append((sizes[len(sizes) - 1] // FANOUT + FANOUT - 1) // FANOUT * FANOUT)
        self.capacity, self.root = capacity, len(sizes)
        self.memory = np.zeros(sum(sizes) + 1 + CACHE_LINE // sizeof(double))
        self.levels[0] = <double *>(self.memory.data + -<uintptr_t>self.memory.data % CACHE_LINE)
        for level in range(self.root):
            self.levels[level + 1] = self.levels[level] + <int64_t>sizes[level]
        if weights is not None:
            self.set(np.arange(capacity), weights)

    def __reduce__(self):
        start = self.levels[0] - <double *>self.memory.data
        return SumTree, (self.capacity, self.memory[start : start + self.capacity])

    @property
    def total(self):
        return self.levels[self.root][0]

    def set(self, cnp.ndarray keys not None, cnp.ndarray weights):
        cdef Py_ssize_t at, count = cnp.PyArray_SIZE(keys)
        cdef int64_t *given = <int64_t *>array_data(keys, cnp.NPY_INT64, count, False)
        cdef double *values = <double *>array_data(weights, cnp.NPY_DOUBLE, count, False)
        cdef cnp.ndarray slot_array = new_vector(count, cnp.NPY_INT64)
        cdef int64_t *slots = <int64_t *>slot_array.data
        for at in range(count):
            if given[at] < 0 or not 0 <= values[at] <= LARGEST_WEIGHT:
                raise ValueError(f"key {given[at]} cannot have the weight {values[at]}")
            slots[at] = given[at] % self.capacity
        for at in range(count):
            self.levels[0][slots[at]] = values[at]
        self.sum_above(slots, count)

    def fill(self, int64_t first, int64_t end, double weight):
        check_range(first, end)
        if end - first > self.capacity or not 0 <= weight <= LARGEST_WEIGHT:
            raise ValueError(f"{end - first} keys cannot have the weight {weight}")
        cdef int64_t start = first % self.capacity, stop = start + end - first
        self.fill_slots(start, min(stop, self.capacity), weight)
        self.fill_slots(0, stop - self.capacity, weight)

    def draw(self, rng, Py_ssize_t count, int64_t first):
        check_range(first, first)
        cdef cnp.ndarray key_array = new_vector(count, cnp.NPY_INT64), mass_array = new_vector(count, cnp.NPY_DOUBLE)
        cdef int64_t *chosen = <int64_t *>key_array.data
        cdef double *masses = <double *>mass_array.data
        bit_generator = rng.bit_generator
        cdef bitgen_t *source = source_of(bit_generator)
        cdef double mass, total = self.levels[self.root][0]
        cdef double *nodes
        cdef Py_ssize_t draw
        cdef int64_t node, first_slot = first % self.capacity
        cdef int level, quarter
        if not total:
            raise ValueError("every weight is zero")
        for draw in range(count):
            chosen[draw], masses[draw] = 0, source.next_double(source.state) * total
        # Level by level, so that the cache misses of all draws overlap.
        for level in range(self.root - 1, -1, -1):
            for draw in range(count):
                nodes, mass = self.levels[level] + chosen[draw] * FANOUT, masses[draw]
                quarter = choose(
                    &mass, sum_of_four(nodes), sum_of_four(nodes + 4), sum_of_four(nodes + 8), sum_of_four(nodes + 12)
                )
                nodes += 4 * quarter
                node = chosen[draw] * FANOUT + 4 * quarter + choose(&mass, nodes[0], nodes[1], nodes[2], nodes[3])
                chosen[draw], masses[draw] = node, mass
                if level:
                    prefetch_span(self.levels[level - 1] + node * FANOUT, FANOUT * sizeof(double))
        for draw in range(count):
            masses[draw] = self.levels[0][chosen[draw]]
            chosen[draw] += first - first_slot + self.capacity * (chosen[draw] < first_slot)
        return key_array, mass_array

    cdef inline void sum_children(self, int level, int64_t node) noexcept:
        cdef double *children = self.levels[level - 1] + node * FANOUT
        self.levels[level][node] = (sum_of_four(children) + sum_of_four(children + 4)) + (
            sum_of_four(children + 8) + sum_of_four(children + 12)
        )

    cdef void sum_above(self, const int64_t *slots, Py_ssize_t count) noexcept:
        """Recompute the ancestors of these slots."""
        cdef Py_ssize_t at
        cdef int64_t node
        cdef int level
        for level in range(1, self.root + 1):
            if count > self.capacity >> FANOUT_BITS * level:  # the whole level is less work
                for node in range((self.capacity - 1 >> FANOUT_BITS * level) + 1):
                    self.sum_children(level, node)
                continue
            for at in range(count):
                node = slots[at] >> FANOUT_BITS * level
                if not at or node != slots[at - 1] >> FANOUT_BITS * level:  # successive slots share a parent
                    self.sum_children(level, node)

    cdef void fill_slots(self, int64_t start, int64_t stop, double weight) noexcept:
        cdef int64_t node
        cdef int level
        if start < stop:
            for node in range(start, stop):
                self.levels[0][node] = weight
            for level in range(1, self.root + 1):
                for node in range(start >> FANOUT_BITS * level, (stop - 1 >> FANOUT_BITS * level) + 1):
                    self.sum_children(level, node)


def store_priorities(
    SumTree tree not None,
    cnp.ndarray stored,
    cnp.ndarray is_admitted,
    cnp.ndarray keys not None,
    cnp.ndarray priorities,
    int64_t first,
    int64_t end,
    double alpha,
):
    cdef Py_ssize_t at, kept = 0, count = cnp.PyArray_SIZE(keys)
    cdef int64_t *given = <int64_t *>array_data(keys, cnp.NPY_INT64, count, False)
    cdef double *values = <double *>array_data(priorities, cnp.NPY_DOUBLE, count, False)
    cdef double *by_slot = <double *>array_data(stored, cnp.NPY_DOUBLE, tree.capacity, True)
    cdef uint8_t *admitted = NULL
    if is_admitted is not None:
        admitted = <uint8_t *>array_data(is_admitted, cnp.NPY_BOOL, tree.capacity, False)
    cdef cnp.ndarray slot_array = new_vector(count, cnp.NPY_INT64), pair_array = new_vector(2 * count, cnp.NPY_DOUBLE)
    cdef int64_t *slots = <int64_t *>slot_array.data
    cdef double *new = <double *>pair_array.data
    cdef double *weights = new + count
    cdef double *leaves = tree.levels[0]
    cdef double weight, highest = 0
    cdef int64_t slot
    check_range(first, end)
    for at in range(count):
        weight = pow(values[at], alpha) if values[at] else 0  # zero is never drawn, even when alpha is 0
        if not (0 <= values[at] <= LARGEST_WEIGHT and weight <= LARGEST_WEIGHT):
            raise ValueError(
                f"priorities must be from 0 to {LARGEST_WEIGHT}, also when raised to alpha, not {values[at]}"
            )
        if first <= given[at] < end:
            slot = given[at] % tree.capacity
            prefetch(by_slot + slot)
            prefetch_span(leaves + slot // FANOUT * FANOUT, FANOUT * sizeof(double))
            slots[kept], new[kept], weights[kept] = slot, values[at], weight
            kept += 1
    for at in range(kept):
        by_slot[slots[at]] = 0
    for at in range(kept):
        slot = slots[at]
        if new[at] >= by_slot[slot]:
            by_slot[slot], leaves[slot] = new[at], weights[at] if admitted is NULL or admitted[slot] else 0
        highest = max(highest, new[at])
    tree.sum_above(slots, kept)
    return highest


def importance_weights(cnp.ndarray weights not None, double beta):
    cdef Py_ssize_t at, count = cnp.PyArray_SIZE(weights)
    cdef double *values = <double *>array_data(weights, cnp.NPY_DOUBLE, count, False)
    cdef cnp.ndarray result = new_vector(count, cnp.NPY_FLOAT)
    cdef float *importance = <float *>result.data
    cdef double ratio, least = LARGEST_WEIGHT
    for at in range(count):
        least = min(least, values[at])
    for at in range(count):
        ratio = least / values[at]
        if ratio > SMALLEST_FLOAT_RATIO:  # twice as quick as in double precision
            importance[at] = powf(<float>ratio, <float>beta)
        else:
            importance[at] = <float>pow(ratio, beta)
    return result


def reduce_runs(
    const int64_t[:, ::1] keys not None, const double[:, ::1] priorities not None, Py_ssize_t before, double share
):
    if keys.shape[0] != priorities.shape[0] or keys.shape[1] != priorities.shape[1] or before < 0:
        raise ValueError("expected a priority for each key")
    cdef cnp.ndarray result = new_vector(keys.shape[0], cnp.NPY_DOUBLE)
    cdef double *reduced = <double *>result.data
    cdef double priority, largest, total
    cdef Py_ssize_t run, step, count
    for run in range(keys.shape[0]):
        largest, total, count = 0, 0, 0
        for step in range(before, keys.shape[1]):
            priority = priorities[run, step]
            if keys[run, step] != PADDING:
                if not priority >= 0:
                    raise ValueError(f"priorities must not be negative or NaN, not {priority}")
                largest, total, count = max(largest, priority), total + priority, count + 1
        reduced[run] = share * largest + (1 - share) * total / count if count else 0
    return result
