"""What the steppers do for each env step: counting it in its episode, and packing it into a record."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.math cimport isfinite
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memmove, memset

from fastrl_lite._core.arrays cimport array_data, new_records
from fastrl_lite._core.native cimport copy_bytes
from fastrl_lite._core.steps cimport new_step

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

cdef struct RowFormat:
    Py_ssize_t row_bytes
    ScalarOffsets at
    int64_t process
    bint terminate_on_truncation
    bint clips_rewards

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


cdef inline bint count_step(
    char *row, const RowFormat *form, Ledger *stored, double reward, bint terminated, bint truncated
) noexcept:
    """Advance a ledger by one step, and write the row's scalars and padding. Returns whether a reward is not finite."""
    cdef Ledger ledger = stored[0]  # a copy can stay in registers, since no write to the row can change it
    if ledger.step_n == 0:
        ledger.episode_n += 1
        ledger.episode_id = ledger.next_id
        ledger.next_id += 1
        ledger.total_reward = 0
    cdef uint64_t step_n = ledger.step_n + 1
    ledger.step_n = 0 if terminated | truncated else step_n
    ledger.total_reward += reward
    stored[0] = ledger

    put_integer(row + form.row_bytes - 8, 0)
    put_float(row + form.at.reward, min(max(reward, -1.0), 1.0) if form.clips_rewards else reward)
    put_float(row + form.at.total_reward, ledger.total_reward)
    put_float(row + form.at.discount, not terminated)
    row[form.at.terminated] = terminated | (truncated & form.terminate_on_truncation)
    row[form.at.truncated] = truncated
    put_integer(row + form.at.env_id, ledger.env_id)
    put_integer(row + form.at.proc_id, form.process)
    put_integer(row + form.at.step_n, step_n)
    put_integer(row + form.at.next_step_n, step_n + 1)
    put_integer(row + form.at.episode_n, ledger.episode_n)
    put_integer(row + form.at.episode_id, ledger.episode_id)
    return not (isfinite(<float>reward) and isfinite(<float>ledger.total_reward))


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

    cpdef list encode(self, object value):
        cdef cnp.ndarray example = self.example
        if type(value) is self.scalar_type:
            cnp.PyArray_ScalarAsCtype(value, cnp.PyArray_DATA(example))
            value = example
        elif example is None or not is_array_of(value, example.descr, example.ndim, example.shape):
            return self.fallback(value)
        return [PyBytes_FromStringAndSize(cnp.PyArray_BYTES(value), cnp.PyArray_NBYTES(value))]


@cython.final
cdef class Packer:
    cdef public bint has_bad_reward
    cdef RowFormat form
    cdef int64_t[:, ::1] leaves
    cdef uint8_t[::1] ledgers
    cdef Py_ssize_t[::1] stepped  # the envs that gave a row in one call

    def __cinit__(
        self,
        Py_ssize_t row_bytes,
        scalars: object,
        leaves: object,
        cnp.ndarray ledgers not None,
        bint clips_rewards=False,
    ) -> None:
        offsets = {name: int(scalars[name]) for name in SCALAR_DTYPES}
        spans = [(int(offset), int(size)) for offset, size in leaves]
        for offset, size in spans + [(offsets[name], np.dtype(kind).itemsize) for name, kind in SCALAR_DTYPES.items()]:
            if not 0 <= offset <= offset + size <= row_bytes:
                raise ValueError("every field must lie within the record")
        if row_bytes % 8 or row_bytes < 8 or row_bytes >= 1 << 31:
            raise ValueError("row_bytes must be a multiple of 8, and less than 2 GiB")
        if ledgers.dtype != LEDGER or ledgers.ndim != 1 or not cnp.PyArray_ISCARRAY(ledgers):
            raise ValueError("ledgers must be a contiguous vector of LEDGER")
        self.form.row_bytes, self.form.at, self.form.process = row_bytes, offsets, os.getpid()
        self.form.clips_rewards = clips_rewards
        self.leaves = np.array(spans, np.int64).reshape(-1, 2)
        self.ledgers = ledgers.view(np.uint8, np.ndarray)
        if not self.ledgers.shape[0] or self.ledgers.shape[0] % sizeof(Ledger) or <size_t>&self.ledgers[0] % 8:
            raise ValueError("ledgers must be aligned, and not empty")
        self.stepped = np.empty(self.ledgers.shape[0] // sizeof(Ledger), np.intp)

    cpdef bytes pack_step(
        self, list values, double reward, bint terminated, bint truncated, bint terminate_on_truncation
    ):
        if values is None:
            raise TypeError("values must be a list")
        cdef Py_ssize_t leaf
        record = PyBytes_FromStringAndSize(NULL, self.form.row_bytes)
        cdef char *row = PyBytes_AS_STRING(record)
        if len(values) != self.leaves.shape[0]:
            raise ValueError(f"expected {self.leaves.shape[0]} values, not {len(values)}")
        for leaf in range(len(values)):
            if type(values[leaf]) is not bytes or PyBytes_GET_SIZE(values[leaf]) != self.leaves[leaf, SIZE]:
                raise ValueError(f"expected {self.leaves[leaf, SIZE]} bytes as value {leaf}")
        self.form.terminate_on_truncation = terminate_on_truncation
        self.has_bad_reward = count_step(row, &self.form, <Ledger *>&self.ledgers[0], reward, terminated, truncated)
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

        cdef Py_ssize_t call, env, step, leaf, size, position, rows, count = 0
        cdef Py_ssize_t *stepped = &self.stepped[0]
        cdef RowFormat form = self.form
        cdef Ledger *ledgers = <Ledger *>&self.ledgers[0]
        cdef bint has_bad_reward = False
        cdef cnp.ndarray records = new_records(calls * envs, form.row_bytes)
        cdef char *first_row
        form.terminate_on_truncation = terminate_on_truncation
        for call in range(calls):  # one at a time, so that its records stay in the nearest cache
            first_row, rows = cnp.PyArray_BYTES(records) + count * form.row_bytes, 0
            for env in range(envs):  # with no branch, which would be mispredicted at each filler
                stepped[rows] = env
                rows += not is_filler[call * envs + env]
            for position in range(rows):
                env = stepped[position]
                step = call * envs + env
                has_bad_reward |= count_step(
                    first_row + position * form.row_bytes,
                    &form,
                    ledgers + env,
                    rewards[step],
                    terminated[step] != 0,
                    truncated[step] != 0,
                )
            for leaf in range(len(arrays)):
                size = self.leaves[leaf, SIZE]
                copy_leaf(
                    first_row + self.leaves[leaf, OFFSET],
                    form.row_bytes,
                    cnp.PyArray_BYTES(arrays[leaf]) + call * envs * size,
                    size,
                    stepped,
                    rows,
                )
            count += rows
        self.has_bad_reward = has_bad_reward

        for leaf in range(state_leaves):
            size = envs * self.leaves[leaf, SIZE]
            memmove(cnp.PyArray_BYTES(arrays[leaf]), cnp.PyArray_BYTES(arrays[leaf]) + calls * size, size)
        memcpy(is_filler, is_filler + calls * envs, envs)
        memset(is_filler + envs, 0, calls * envs)
        memset(terminated, 0, calls * envs)
        memset(truncated, 0, calls * envs)
        return records if count == calls * envs else records[:count]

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


cdef class StepRecorder:
    cdef public object env, schema
    cdef public Encoder state_encoder, action_encoder
    cdef public Packer packer
    cdef public list state, action
    cdef public double reward
    cdef public bint is_running, observes_extras, has_cells, terminate_on_truncation

    def step_env(self, action, stored_action, list extras=None):
        cdef Encoder state_encoder = self.state_encoder  # held, since the env's own code runs before it is used
        if state_encoder is None or self.action_encoder is None or self.state is None:
            raise ValueError("no episode has begun")
        cdef list values = self.state.copy()
        self.action = self.action_encoder.encode(stored_action)
        values += self.action
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            self.explain(error)
            raise
        self.state = state_encoder.encode(observation)
        values += self.state
        self.reward = as_reward(reward)
        self.is_running = not (terminated or truncated)
        if extras:
            values += extras
        if self.observes_extras:
            values += self.observe_extras(info)
        cdef Packer packer = self.packer if self.packer is not None else self.make_packer()
        if packer is None:
            raise TypeError("make_packer must return a Packer")
        cells = self.swap_cells_for_stubs(values) if self.has_cells else None
        record = packer.pack_step(values, self.reward, terminated, truncated, self.terminate_on_truncation)
        step = new_step(self.schema, record if cells is None else record + cells)
        if packer.has_bad_reward:
            raise self.reward_error(step)
        return step


cdef inline void copy_leaf(
    char *target, Py_ssize_t row_bytes, const char *source, Py_ssize_t size, const Py_ssize_t *envs, Py_ssize_t rows
) noexcept:
    """Copy one leaf's values of these envs into a record each."""
    cdef Py_ssize_t row
    if 8 <= size <= 16:  # as two words, which may overlap
        for row in range(rows):
            memcpy(target + row * row_bytes, source + envs[row] * size, 8)
            memcpy(target + row * row_bytes + size - 8, source + envs[row] * size + size - 8, 8)
    else:
        for row in range(rows):
            copy_bytes(target + row * row_bytes, source + envs[row] * size, size)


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
    cdef double total = 0
    if episodes.shape[0] != rewards.shape[0]:
        raise ValueError("rewards and episodes must have the same length")
    for row in range(rewards.shape[0]):
        total = total + rewards[row] if row and episodes[row] == episodes[row - 1] else rewards[row]
        rewards[row] = total
