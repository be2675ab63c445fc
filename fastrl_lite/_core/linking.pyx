"""Which row comes after which. One table of episodes and one rule serve both a batch and a growing ring."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from fastrl_lite._core.arrays cimport array_data, new_vector

cnp.import_array()

cdef enum:
    NO_ROW = -1
    SMALLEST_TABLE = 64

cdef int64_t ZERO = 0


cdef struct Column:
    const char *data
    Py_ssize_t stride


cdef Column column_of(cnp.ndarray array, int type_number, Py_ssize_t count) except *:
    if array is None:
        return Column(<const char *>&ZERO, 0)
    if (
        not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), type_number)
        or not cnp.PyArray_ISNOTSWAPPED(array)
        or array.ndim != 1
        or array.shape[0] != count
    ):
        raise ValueError(f"expected a column of {count} {cnp.PyArray_DescrFromType(type_number)}")
    return Column(array.data, array.strides[0])


cdef inline int64_t integer_at(Column column, Py_ssize_t row) noexcept:
    cdef int64_t value
    memcpy(&value, column.data + row * column.stride, sizeof(value))
    return value


cdef inline int64_t plus(int64_t value, int64_t more) noexcept:
    """Wraps around, where signed overflow would be undefined."""
    return <int64_t>(<uint64_t>value + <uint64_t>more)


@cython.final
cdef class Steps:
    cdef Py_ssize_t count
    cdef Column env_id, episode_id, step_n, next_step_n, terminated, truncated, stream
    cdef bint has_env_id, has_step_n, has_next_step_n, has_ends
    cdef tuple arrays  # which own the columns' memory

    def __cinit__(
        self,
        Py_ssize_t count,
        env_id=None,
        episode_id=None,
        step_n=None,
        next_step_n=None,
        terminated=None,
        truncated=None,
        stream=None,
    ):
        if not 0 <= count < INT32_MAX:
            raise ValueError(f"cannot link {count} rows at once")
        self.count = count
        self.arrays = env_id, episode_id, step_n, next_step_n, terminated, truncated, stream
        self.env_id = column_of(env_id, cnp.NPY_INT64, count)
        self.episode_id = column_of(episode_id, cnp.NPY_INT64, count)
        self.step_n = column_of(step_n, cnp.NPY_INT64, count)
        self.next_step_n = column_of(next_step_n, cnp.NPY_INT64, count)
        self.terminated = column_of(terminated, cnp.NPY_BOOL, count)
        self.truncated = column_of(truncated, cnp.NPY_BOOL, count)
        self.stream = column_of(stream, cnp.NPY_INT64, count)
        self.has_env_id, self.has_step_n = env_id is not None, step_n is not None
        self.has_next_step_n = self.has_step_n and next_step_n is not None
        self.has_ends = terminated is not None or truncated is not None

    cdef inline Step at(self, Py_ssize_t row) noexcept:
        cdef int64_t step_n = integer_at(self.step_n, row)
        return Step(
            integer_at(self.env_id, row),
            integer_at(self.episode_id, row),
            step_n,
            integer_at(self.next_step_n, row) if self.has_next_step_n else plus(step_n, 1),
            self.terminated.data[row * self.terminated.stride] | self.truncated.data[row * self.truncated.stride],
        )


@cython.final
cdef class Table:
    """An open-addressing hash table of each episode's newest row, never over half full."""

    def __cinit__(self):
        self.rebuild(0)

    def __dealloc__(self):
        PyMem_Free(self.entries)

    cdef Entry *find(self, int64_t env_id, int64_t episode_id) noexcept:
        """This episode's entry, or else the free one that it would take."""
        cdef uint64_t mixed = <uint64_t>episode_id + <uint64_t>env_id * 0xD6E8FEB86659FD93ULL
        cdef size_t place = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15ULL >> 32 & self.size - 1
        cdef Entry *entry = self.entries + place
        while entry.number and (entry.step.episode_id != episode_id or entry.step.env_id != env_id):
            place = place + 1 & self.size - 1
            entry = self.entries + place
        return entry

    cdef Entry *claim(self, int64_t env_id, int64_t episode_id, int64_t first) except NULL:
        """As `find`, but a free entry is taken, with the key NO_ROW. Rows before `first` may be forgotten."""
        cdef Entry *entry = self.find(env_id, episode_id)
        if not entry.number:
            if 2 * self.used >= self.size:
                self.rebuild(first)
                entry = self.find(env_id, episode_id)
            self.used += 1
            entry[0] = Entry(Step(env_id, episode_id, 0, 0, False), NO_ROW, self.used)
        return entry

    cdef int rebuild(self, int64_t first) except -1:
        cdef Entry *old = self.entries
        cdef size_t place, old_size = self.size, size = SMALLEST_TABLE, kept = 0
        for place in range(old_size):
            kept += old[place].number != 0 and old[place].key >= first
        while size < 4 * kept:
            size *= 2
        cdef Entry *entries = <Entry *>PyMem_Calloc(size, sizeof(Entry))
        if entries is NULL:
            raise MemoryError
        self.entries, self.size, self.used = entries, size, kept
        for place in range(old_size):
            if old[place].number and old[place].key >= first:
                self.find(old[place].step.env_id, old[place].step.episode_id)[0] = old[place]
        PyMem_Free(old)
        return 0


def link_batch(Steps steps not None):
    cdef Py_ssize_t row, count = steps.count, merged_row = NO_ROW
    cdef cnp.ndarray following_array = new_vector(count, cnp.NPY_INT32), next_array = new_vector(count, cnp.NPY_INT32)
    cdef cnp.ndarray episode_array = new_vector(count, cnp.NPY_INT32), kind_array = new_vector(count, cnp.NPY_UINT8)
    cdef int32_t *following = <int32_t *>following_array.data
    cdef int32_t *next_rows = <int32_t *>next_array.data
    cdef int32_t *episodes = <int32_t *>episode_array.data
    cdef uint8_t *kinds = <uint8_t *>kind_array.data
    cdef Table table = Table()
    cdef Entry *entry
    cdef Step step
    cdef Kind kind
    cdef int kinds_found = 0
    for row in range(count):
        step = steps.at(row)
        entry = table.claim(step.env_id, step.episode_id, 0)
        if not steps.has_step_n:
            step.step_n, step.next_step_n = entry.step.next_step_n, entry.step.next_step_n + 1
        if entry.key != NO_ROW:
            kind = kind_between(&entry.step, &step)
            kinds_found |= 1 << kind
            kinds[entry.key], next_rows[entry.key] = kind, row
            if kind == FOLLOWS:
                following[entry.key] = row
        if step.next_step_n != plus(step.step_n, 1) and merged_row == NO_ROW:
            merged_row = row
        following[row], next_rows[row], kinds[row], episodes[row] = NO_ROW, NO_ROW, NO_LINK, entry.number - 1
        entry.step, entry.key = step, row
    return following_array, next_array, kind_array, episode_array, table.used, kinds_found, merged_row


def place_in_runs(cnp.ndarray order not None, cnp.ndarray following, Py_ssize_t length):
    cdef Py_ssize_t position, row, later, count = cnp.PyArray_SIZE(order), runs = 0
    cdef int32_t *rows = <int32_t *>array_data(order, cnp.NPY_INT32, count, False)
    cdef int32_t *followers = <int32_t *>array_data(following, cnp.NPY_INT32, count, False)
    cdef cnp.ndarray place_array = new_vector(count, cnp.NPY_INT64)
    cdef int64_t *places = <int64_t *>place_array.data
    if not 0 < length <= INT32_MAX:
        raise ValueError(f"length must be from 1 to {INT32_MAX}, not {length}")
    place_array.fill(NO_ROW)
    for position in range(count):
        row = rows[position]
        if not 0 <= row < count or not NO_ROW <= followers[row] < count:
            raise ValueError("the links point outside the batch")
        if places[row] == NO_ROW:
            places[row] = runs * length
            runs += 1
        later = followers[row]
        if later != NO_ROW and (places[row] + 1) % length:
            places[later] = places[row] + 1
    return place_array, runs
