"""What the steppers do for each env step: counting it in its episode, and packing it into a record."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.math cimport isfinite, isinf
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memmove, memset

from fastrl_lite._core.arrays cimport array_data, new_records
from fastrl_lite._core.native cimport copy_bytes

import os

import numpy as np

cnp.import_array()

cdef enum:  # the first axis of a rollout's flags
    TERMINATED
    TRUNCATED
    IS_FILLER

cdef enum:  # the columns of `Packer.leaves`
    OFFSET
    SIZE

cdef struct Ledger:  # unsigned, so that a counter from a damaged state wraps around
    uint64_t env_id
    uint64_t step_n  # 0 means that the next step opens a new episode
    uint64_t episode_n
    uint64_t episode_id
    uint64_t next_id
    double total_reward

cdef struct ScalarOffsets:
    Py_ssize_t reward, total_reward, terminated, truncated, discount
    Py_ssize_t env_id, proc_id, step_n, next_step_n, episode_n, episode_id

LEDGER = np.dtype(
    [*((name, "i8") for name in ("env_id", "step_n", "episode_n", "episode_id", "next_id")), ("total_reward", "f8")]
)
SCALAR_DTYPES = {"reward": "float32", "total_reward": "float32", "terminated": "bool", "truncated": "bool"}
SCALAR_DTYPES |= {"discount": "float32", "env_id": "int64", "proc_id": "int64", "step_n": "int64"}
SCALAR_DTYPES |= {"next_step_n": "int64", "episode_n": "int64", "episode_id": "int64"}


cdef inline void put_float(char *target, float value) noexcept:
    memcpy(target, &value, sizeof(value))


cdef inline void put_integer(char *target, uint64_t value) noexcept:
    memcpy(target, &value, sizeof(value))


cdef inline bint is_array_of(object value, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape) noexcept:
    """Whether a value's bytes can be stored as they are."""
    cdef int axis
    if not cnp.PyArray_CheckExact(value) or (<cnp.ndarray>value).descr is not dtype:
        return False
    if cnp.PyArray_NDIM(value) != ndim or not cnp.PyArray_IS_C_CONTIGUOUS(value):
        return False
    for axis in range(ndim):
        if cnp.PyArray_DIM(value, axis) != shape[axis]:
            return False
    return cnp.PyTypeNum_ISNUMBER(dtype.type_num)


cpdef double as_reward(object value) except? -1:
    if isinstance(value, float) or type(value) is int:
        return value
    return np.asarray(value, np.float64).item()


@cython.final
cdef class Encoder:
    cdef cnp.ndarray example
    cdef object scalar_type, fallback

    def __cinit__(self, example: object, fallback: object) -> None:
        self.fallback = fallback
        if example is not None:
            self.example = np.array(example)
            if not cnp.PyArray_ISNUMBER(self.example):
                raise TypeError("example must be an array of numbers")
            if not self.example.ndim and self.example.dtype.isnative:
                self.scalar_type = self.example.dtype.type

    def encode(self, value: object) -> list:
        cdef cnp.ndarray example = self.example
        if type(value) is self.scalar_type:
            cnp.PyArray_ScalarAsCtype(value, cnp.PyArray_DATA(example))
            value = example
        elif example is None or not is_array_of(value, example.descr, example.ndim, example.shape):
            return self.fallback(value)
        return [PyBytes_FromStringAndSize(cnp.PyArray_BYTES(value), cnp.PyArray_NBYTES(value))]


@cython.final
cdef class Packer:
    cdef public bint has_overflowed
    cdef Py_ssize_t row_bytes
    cdef ScalarOffsets at
    cdef int64_t[:, ::1] leaves
    cdef uint8_t[::1] ledgers
    cdef int64_t process

    def __cinit__(self, Py_ssize_t row_bytes, scalars: object, leaves: object, cnp.ndarray ledgers not None) -> None:
        offsets = {name: int(scalars[name]) for name in SCALAR_DTYPES}
        spans = [(int(offset), int(size)) for offset, size in leaves]
        for offset, size in spans + [(offsets[name], np.dtype(kind).itemsize) for name, kind in SCALAR_DTYPES.items()]:
            if not 0 <= offset <= offset + size <= row_bytes:
                raise ValueError("every field must lie within the record")
        if row_bytes % 8 or row_bytes < 8 or row_bytes >= 1 << 31:
            raise ValueError("row_bytes must be a multiple of 8, and less than 2 GiB")
        if ledgers.dtype != LEDGER or ledgers.ndim != 1 or not cnp.PyArray_ISCARRAY(ledgers):
            raise ValueError("ledgers must be a contiguous vector of LEDGER")
        self.row_bytes, self.at, self.process = row_bytes, offsets, os.getpid()
        self.leaves = np.array(spans, np.int64).reshape(-1, 2)
        self.ledgers = ledgers.view(np.uint8, np.ndarray)
        if not self.ledgers.shape[0] or self.ledgers.shape[0] % sizeof(Ledger) or <size_t>&self.ledgers[0] % 8:
            raise ValueError("ledgers must be aligned, and not empty")

    cdef inline void count_step(
        self, char *row, Py_ssize_t env, double reward, bint terminated, bint truncated, bint terminate_on_truncation
    ) noexcept:
        """Move an env's ledger on by one step, and write the scalar fields and the padding of that step's row."""
        cdef Ledger *ledger = <Ledger *>&self.ledgers[0] + env
        if ledger.step_n == 0:
            ledger.episode_n += 1
            ledger.episode_id = ledger.next_id
            ledger.next_id += 1
            ledger.total_reward = 0
        ledger.step_n += 1
        ledger.total_reward += reward
        if isinf(<float>reward) or isinf(<float>ledger.total_reward):
            self.has_overflowed |= isfinite(ledger.total_reward) != 0

        memset(row + self.row_bytes - 8, 0, 8)
        put_float(row + self.at.reward, reward)
        put_float(row + self.at.total_reward, ledger.total_reward)
        put_float(row + self.at.discount, not terminated)
        row[self.at.terminated] = terminated or (truncated and terminate_on_truncation)
        row[self.at.truncated] = truncated
        put_integer(row + self.at.env_id, ledger.env_id)
        put_integer(row + self.at.proc_id, self.process)
        put_integer(row + self.at.step_n, ledger.step_n)
        put_integer(row + self.at.next_step_n, ledger.step_n + 1)
        put_integer(row + self.at.episode_n, ledger.episode_n)
        put_integer(row + self.at.episode_id, ledger.episode_id)
        if terminated or truncated:
            ledger.step_n = 0

    def pack_step(
        self, list values not None, double reward, bint terminated, bint truncated, bint terminate_on_truncation
    ) -> bytes:
        cdef Py_ssize_t leaf
        record = PyBytes_FromStringAndSize(NULL, self.row_bytes)
        cdef char *row = PyBytes_AS_STRING(record)
        if len(values) != self.leaves.shape[0]:
            raise ValueError(f"expected {self.leaves.shape[0]} values, not {len(values)}")
        for leaf in range(len(values)):
            if type(values[leaf]) is not bytes or PyBytes_GET_SIZE(values[leaf]) != self.leaves[leaf, SIZE]:
                raise ValueError(f"expected {self.leaves[leaf, SIZE]} bytes as value {leaf}")
        self.has_overflowed = False
        self.count_step(row, 0, reward, terminated, truncated, terminate_on_truncation)
        for leaf in range(len(values)):
            copy_bytes(row + self.leaves[leaf, OFFSET], PyBytes_AS_STRING(values[leaf]), self.leaves[leaf, SIZE])
        return record

    def pack_rollout(
        self,
        tuple arrays not None,
        Py_ssize_t state_leaves,
        cnp.ndarray reward not None,
        cnp.ndarray flags not None,
        Py_ssize_t calls,
        bint terminate_on_truncation,
    ) -> object:
        cdef Py_ssize_t envs = self.ledgers.shape[0] // sizeof(Ledger)
        cdef Py_ssize_t most_calls = cnp.PyArray_SIZE(reward) // envs
        cdef Py_ssize_t plane = (most_calls + 1) * envs  # the size of each kind of flag
        cdef const double *rewards = <double *>array_data(reward, cnp.NPY_FLOAT64, most_calls * envs, False)
        cdef uint8_t *flag = <uint8_t *>array_data(flags, cnp.NPY_BOOL, 3 * plane, True)
        cdef uint8_t *terminated = flag + TERMINATED * plane
        cdef uint8_t *truncated = flag + TRUNCATED * plane
        cdef uint8_t *is_filler = flag + IS_FILLER * plane
        if not 0 < calls <= most_calls:
            raise ValueError(f"calls must be from 1 to {most_calls}")
        self.check_arrays(arrays, state_leaves, calls, envs)

        cdef Py_ssize_t call, step, leaf, size, count = 0
        for step in range(calls * envs):
            count += not is_filler[step]
        cdef cnp.ndarray records = new_records(count, self.row_bytes)
        cdef char *row = cnp.PyArray_BYTES(records)
        cdef char *first_row
        self.has_overflowed = False
        for call in range(calls):  # one at a time, so that its records stay in the nearest cache
            first_row = row
            for step in range(call * envs, (call + 1) * envs):
                if not is_filler[step] and count:  # `count` holds even if the flags share memory with the ledgers
                    self.count_step(
                        row,
                        step - call * envs,
                        rewards[step],
                        terminated[step] != 0,
                        truncated[step] != 0,
                        terminate_on_truncation,
                    )
                    row += self.row_bytes
                    count -= 1
            for leaf in range(len(arrays)):
                size = self.leaves[leaf, SIZE]
                copy_leaf(
                    first_row + self.leaves[leaf, OFFSET],
                    row,
                    self.row_bytes,
                    cnp.PyArray_BYTES(arrays[leaf]) + call * envs * size,
                    size,
                    is_filler + call * envs,
                    envs,
                )

        for leaf in range(state_leaves):
            size = envs * self.leaves[leaf, SIZE]
            memmove(cnp.PyArray_BYTES(arrays[leaf]), cnp.PyArray_BYTES(arrays[leaf]) + calls * size, size)
        memcpy(is_filler, is_filler + calls * envs, envs)
        memset(is_filler + envs, 0, calls * envs)
        memset(terminated, 0, calls * envs)
        memset(truncated, 0, calls * envs)
        return records

    cdef void check_arrays(self, tuple arrays, Py_ssize_t state_leaves, Py_ssize_t calls, Py_ssize_t envs) except *:
        cdef Py_ssize_t leaf
        cdef bint is_state
        if not 0 <= state_leaves <= len(arrays) == self.leaves.shape[0]:
            raise ValueError(f"expected {self.leaves.shape[0]} arrays, with the states first")
        for leaf in range(len(arrays)):
            array, is_state = arrays[leaf], leaf < state_leaves
            if not (
                is_rollout_array(array, calls + is_state, envs, is_state)
                and cnp.PyArray_NBYTES(array) // cnp.PyArray_DIM(array, 0) // envs == self.leaves[leaf, SIZE]
            ):
                raise ValueError(f"array {leaf} must be contiguous [calls, {envs}] of {self.leaves[leaf, SIZE]} bytes")


cdef inline void copy_leaf(
    char *target,
    const char *end,
    Py_ssize_t row_bytes,
    const char *source,
    Py_ssize_t size,
    const uint8_t *is_filler,
    Py_ssize_t envs,
) noexcept:
    """Copy one call's values of one leaf, but for the fillers, into the records that stop at `end`."""
    cdef Py_ssize_t env
    for env in range(envs):
        if not is_filler[env] and target < end:
            copy_bytes(target, source + env * size, size)
            target += row_bytes


cdef inline bint is_rollout_array(object array, Py_ssize_t calls, Py_ssize_t envs, bint writable) noexcept:
    """Whether it is contiguous numbers of shape `[at least calls, envs, ...]`."""
    return (
        cnp.PyArray_Check(array)
        and cnp.PyArray_ISNUMBER(array)
        and (cnp.PyArray_ISCARRAY(array) if writable else cnp.PyArray_ISCARRAY_RO(array))
        and cnp.PyArray_NDIM(array) >= 2
        and cnp.PyArray_DIM(array, 0) >= calls
        and cnp.PyArray_DIM(array, 1) == envs
    )


cdef inline bint put_array(cnp.ndarray array, Py_ssize_t call, Py_ssize_t env, Py_ssize_t envs, object value) noexcept:
    """Set `array[call, env]`, if that takes only a copy."""
    if not is_rollout_array(array, call + 1, envs, True):
        return False
    if not is_array_of(value, array.descr, array.ndim - 2, array.shape + 2):
        return False
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(value)
    memmove(cnp.PyArray_BYTES(array) + (call * envs + env) * size, cnp.PyArray_DATA(value), size)
    return True


def put_step(
    cnp.ndarray states,
    cnp.ndarray next_states,
    cnp.ndarray rewards not None,
    Py_ssize_t call,
    Py_ssize_t env,
    observation: object,
    reward: object,
) -> bool:
    cdef double number = as_reward(reward)
    if rewards.ndim != 2 or not (0 <= call < rewards.shape[0] and 0 <= env < rewards.shape[1]):
        raise IndexError(f"rewards has no call {call} of env {env}")
    cdef Py_ssize_t envs = rewards.shape[1]
    (<double *>array_data(rewards, cnp.NPY_FLOAT64, rewards.shape[0] * envs, True))[call * envs + env] = number
    return put_array(next_states, call, env, envs, observation) and put_array(states, call + 1, env, envs, observation)


def sum_in_episodes(double[::1] rewards not None, const int64_t[::1] episodes not None) -> None:
    cdef Py_ssize_t row
    if episodes.shape[0] != rewards.shape[0]:
        raise ValueError("rewards and episodes must have the same length")
    for row in range(1, rewards.shape[0]):
        if episodes[row] == episodes[row - 1]:
            rewards[row] += rewards[row - 1]
