"""Cutting episodes into windows, and folding each window into one row.

Single steps are held in lists, and batches as links between rows. Both cut by `count_ready` and `continues`, and fold
by `add_step` and `Fold.write`, so they agree to the bit.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.list cimport PyList_SetSlice
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memcpy

from fastrl_lite._core.arrays cimport array_data, bytes_of, count_records, new_records, new_vector
from fastrl_lite._core.linking cimport FOLLOWS, NO_ROW, Entry, Step, Table, checked_row, kind_between, plus
from fastrl_lite._core.native cimport copy_bytes
from fastrl_lite._core.steps cimport StepRecord, new_step, packed

cnp.import_array()


cdef Py_ssize_t checked_offset(Py_ssize_t offset, Py_ssize_t size, Py_ssize_t row_bytes) except -1:
    if not 0 <= size <= row_bytes or not 0 <= offset <= row_bytes - size:
        raise ValueError(f"{size} bytes at {offset} lie outside a record of {row_bytes}")
    return offset


cdef inline int64_t integer_at(const char *record, Py_ssize_t offset) noexcept:
    cdef int64_t value = 0
    if offset >= 0:
        memcpy(&value, record + offset, sizeof(value))
    return value


cdef struct RecordPair:  # the rows held from earlier batches and then the new ones, numbered as if they were joined
    const char *held
    const char *new
    Py_ssize_t carried, count, row_bytes


cdef RecordPair pair_of(cnp.ndarray held, cnp.ndarray new, Py_ssize_t row_bytes) except *:
    cdef Py_ssize_t carried = count_records(held, row_bytes), count = carried + count_records(new, row_bytes)
    if count >= INT32_MAX:
        raise ValueError(f"cannot make windows of {count} rows at once")
    return RecordPair(held.data, new.data, carried, count, row_bytes)


cdef inline const char *record_at(RecordPair *parts, Py_ssize_t row) noexcept:
    if row < parts.carried:
        return parts.held + row * parts.row_bytes
    return parts.new + (row - parts.carried) * parts.row_bytes


# The rules


cdef inline bint is_kept(Step *step, Py_ssize_t n) noexcept:
    """Whether a skip by `n` keeps this row. One that spans several steps goes by the last of them."""
    return step.ends or step.step_n == 1 or plus(step.next_step_n, -1) % n == 0


cdef inline bint continues(Step *earlier, Step *later) except -1:
    """Whether a window goes on from one row to the next of its episode. A gap stops it, and an overlap is an error."""
    if kind_between(earlier, later) == FOLLOWS:
        return True
    if earlier.next_step_n <= earlier.step_n:
        raise ValueError(
            f"a row has step_n {earlier.step_n} and next_step_n {earlier.next_step_n}, so it spans no step. Code that "
            "changes step_n must change next_step_n too"
        )
    if later.step_n < earlier.next_step_n and earlier.step_n < later.next_step_n:
        raise ValueError(
            f"these rows are merged already, or repeated: a row with step_n {earlier.step_n} and next_step_n "
            f"{earlier.next_step_n} overlaps the next, with step_n {later.step_n}, so a window would count rewards "
            "twice. Use them as they are, or store single steps and merge after reading"
        )
    return False


cdef inline Py_ssize_t count_ready(Py_ssize_t held, Py_ssize_t n, bint is_sliding, bint is_closing) noexcept:
    """Of so many rows of an episode, how many leave now. Each starts a sliding window, or together they are one."""
    if is_closing:
        return held
    return held - n + 1 if is_sliding and held >= n else 0


cdef struct Sum:
    double reward, discount


cdef inline void add_step(Sum *total, Sum later, double gamma) noexcept:
    """Add the next step, so that `reward + gamma * discount * value(next_state)` stays right with its `next_state`."""
    total.discount *= gamma
    total.reward += total.discount * later.reward
    total.discount *= later.discount


# Cutting


@cython.final
cdef class StepFields:
    cdef Py_ssize_t row_bytes, env_id, episode_id, step_n, next_step_n, terminated, truncated
    cdef object convert

    def __cinit__(self, Py_ssize_t row_bytes, offsets, convert=None):
        self.row_bytes, self.convert = row_bytes, convert
        self.env_id, self.episode_id, self.step_n, self.next_step_n, self.terminated, self.truncated = [
            -1 if offset is None else checked_offset(offset, size, row_bytes)
            for offset, size in zip(offsets, (8, 8, 8, 8, 1, 1), strict=True)
        ]

    cdef inline Step at(self, const char *record) noexcept:
        cdef int64_t step_n = integer_at(record, self.step_n)
        return Step(
            integer_at(record, self.env_id),
            integer_at(record, self.episode_id),
            step_n,
            integer_at(record, self.next_step_n) if self.step_n >= 0 and self.next_step_n >= 0 else plus(step_n, 1),
            (self.terminated >= 0 and record[self.terminated]) or (self.truncated >= 0 and record[self.truncated]),
        )

    cdef inline Step of(self, object record) except *:
        if self.convert is not None:
            record = self.convert(record)
        return self.at(bytes_of(record, self.row_bytes))

    cdef inline bint joins(self, Step *earlier, Step *later) except -1:
        """`continues`, for rows that may lack fields. With no `episode_id`, a lower `step_n` starts a new episode."""
        if self.step_n < 0:
            return True
        return (self.episode_id >= 0 or later.step_n > earlier.step_n) and continues(earlier, later)

    def read(self, record):
        cdef Step step = self.of(record)
        return (step.env_id, step.episode_id), plus(step.next_step_n, -<uint64_t>step.step_n), step.ends

    def keeps_step(self, record, Py_ssize_t n):
        cdef Step step = self.of(record)
        return is_kept(&step, checked_length(n))

    def keeps_rows(self, cnp.ndarray records, Py_ssize_t n):
        cdef Py_ssize_t row, count = count_records(records, self.row_bytes)
        cdef cnp.ndarray kept = new_vector(count, cnp.NPY_BOOL)
        cdef Step step
        checked_length(n)
        for row in range(count):
            step = self.at(records.data + row * self.row_bytes)
            kept.data[row] = is_kept(&step, n)
        return kept


cdef Py_ssize_t checked_length(Py_ssize_t n) except -1:
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    return n


@cython.final
cdef class FieldsCache:
    """The `StepFields` of the latest schema."""

    cdef object fields_of, schema
    cdef StepFields fields

    def __cinit__(self, fields_of):
        self.fields_of = fields_of

    cdef inline StepFields of(self, StepRecord step):
        schema, fields = step._schema, self.fields
        if schema is not self.schema or fields is None:
            found = self.fields_of(schema)
            if type(found) is not StepFields:
                raise TypeError("fields_of must give StepFields")
            self.schema, self.fields = schema, found
            return <StepFields>found
        return fields


cdef inline StepRecord copy_of(object step):
    return new_step((<StepRecord>step)._schema, (<StepRecord>step)._record)


cdef struct Queue:  # the rows that one episode of a batch holds
    int32_t oldest, newest, held


cdef struct BatchWindows:  # the windows of a batch, and the links between its rows
    int32_t *following
    int32_t *firsts
    int32_t *lengths
    Py_ssize_t count


@cython.final
cdef class Cutter:
    cdef readonly Py_ssize_t n
    cdef readonly bint is_sliding, envs_keep_order, interleaves
    cdef public object schema
    cdef dict episodes  # the steps that each holds. Only their records count, since others may write to their tensors.
    cdef FieldsCache fields

    def __cinit__(self, Py_ssize_t n, bint is_sliding, bint envs_keep_order, fields_of):
        self.n, self.is_sliding, self.envs_keep_order = checked_length(n), is_sliding, envs_keep_order
        self.fields, self.episodes = FieldsCache(fields_of), {}

    cdef inline bint closes(self, Step *step) noexcept:
        return step.ends if self.is_sliding else is_kept(step, self.n)

    def push_step(self, item):
        cdef StepRecord new = packed(item), before
        if new._schema is not self.schema:
            return None
        cdef StepFields fields = self.fields.of(new)
        cdef Step newest, step = fields.of(new._record)
        cdef list windows = []
        key = step.env_id, step.episode_id
        cdef list held = self.episodes.get(key)
        if not held:
            if self.episodes and self.envs_keep_order and fields.env_id >= 0:
                earlier = step.env_id, plus(step.episode_id, -1)
                self.release_steps(earlier, self.episodes.get(earlier), True, windows)
                if step.step_n > 1 or fields.step_n < 0:
                    self.interleaves |= (step.env_id, plus(step.episode_id, 1)) in self.episodes
        else:
            before = <StepRecord>held[len(held) - 1]
            newest = self.fields.of(before).of(before._record)
            if not fields.joins(&newest, &step):
                self.release_steps(key, held, True, windows)
        if not held:
            held = self.episodes[key] = []
        held.append(new)
        self.release_steps(key, held, self.closes(&step), windows)
        return windows

    def flush_steps(self):
        cdef list windows = []
        for key, held in list(self.episodes.items()):
            self.release_steps(key, held, True, windows)
        return windows

    def held_steps(self):
        return [copy_of(step) for held in self.episodes.values() for step in held]

    def hold_steps(self, steps):
        cdef StepRecord new
        cdef Step step
        self.episodes = {}
        for item in steps:
            new = packed(item)
            step = self.fields.of(new).of(new._record)
            self.episodes.setdefault((step.env_id, step.episode_id), []).append(new)

    def find_before(self, item):
        cdef StepRecord new = packed(item)
        cdef Step step = self.fields.of(new).of(new._record)
        cdef list held = self.episodes.get((step.env_id, step.episode_id))
        return copy_of(held[len(held) - 1]) if held else None

    @cython.boundscheck(True)  # making a step may run the garbage collector, and so any code
    cdef int release_steps(self, key, list held, bint is_closing, list windows) except -1:
        if held is None:
            return 0
        cdef Py_ssize_t first, at, count = len(held), leaving = count_ready(count, self.n, self.is_sliding, is_closing)
        cdef Py_ssize_t length
        for first in range(leaving if self.is_sliding else min(leaving, 1)):
            length = min(count - first, self.n) if self.is_sliding else count
            window = PyTuple_New(length)
            for at in range(length):
                step = copy_of(held[first + at])
                Py_INCREF(step)
                PyTuple_SET_ITEM(window, at, step)
            windows.append(window)
        PyList_SetSlice(held, 0, leaving, [])
        if not held:
            del self.episodes[key]
        return 0

    def cut_rows(self, StepFields fields not None, cnp.ndarray held, cnp.ndarray new, bint is_last):
        cdef RecordPair parts = pair_of(held, new, fields.row_bytes)
        cdef Py_ssize_t row, episode, other, waiting = 0
        arrays = [new_vector(parts.count, cnp.NPY_INT32) for _ in range(4)]
        cdef cnp.ndarray following = arrays[0], firsts = arrays[1], lengths = arrays[2], still_held = arrays[3]
        cdef BatchWindows found = BatchWindows(
            <int32_t *>following.data, <int32_t *>firsts.data, <int32_t *>lengths.data, 0
        )
        cdef cnp.ndarray memory = new_vector((parts.count + 1) * sizeof(Queue), cnp.NPY_UINT8)
        cdef Queue *queues = <Queue *>memory.data  # by the table's numbers; 0 is that of an absent episode
        cdef Queue *queue
        cdef Table table = Table()
        cdef Entry *entry
        cdef Step step
        queues[0].held = 0
        for row in range(parts.count):
            step = fields.at(record_at(&parts, row))
            entry = table.claim(step.env_id, step.episode_id, 0)
            queue = queues + entry.number
            if entry.key == NO_ROW:
                queue.held = 0
            if row >= parts.carried and queue.held:
                if not fields.joins(&entry.step, &step):
                    self.release_rows(queue, True, &found)
            elif row >= parts.carried and self.envs_keep_order and fields.env_id >= 0:
                self.release_rows(queues + table.find(step.env_id, plus(step.episode_id, -1)).number, True, &found)
                if step.step_n > 1 or fields.step_n < 0:
                    other = table.find(step.env_id, plus(step.episode_id, 1)).number
                    self.interleaves |= queues[other].held > 0
            entry.step, entry.key = step, row
            if queue.held:
                found.following[queue.newest] = row
            else:
                queue.oldest = row
            found.following[row], queue.newest = NO_ROW, row
            queue.held += 1
            self.release_rows(queue, self.closes(&step), &found)
        for episode in range(1, <Py_ssize_t>table.used + 1):
            queue = queues + episode
            self.release_rows(queue, is_last, &found)
            for _ in range(queue.held):
                (<int32_t *>still_held.data)[waiting] = queue.oldest
                queue.oldest = found.following[queue.oldest]
                waiting += 1
        return following, firsts[: found.count], lengths[: found.count], still_held[:waiting]

    cdef inline void release_rows(self, Queue *queue, bint is_closing, BatchWindows *found) noexcept:
        cdef Py_ssize_t leaving = count_ready(queue.held, self.n, self.is_sliding, is_closing), freed
        while leaving:
            freed = 1 if self.is_sliding else leaving
            found.firsts[found.count] = queue.oldest
            found.lengths[found.count] = min(queue.held, self.n) if self.is_sliding else leaving
            found.count += 1
            queue.oldest = found.following[queue.oldest]
            queue.held -= freed
            leaving -= freed


# Windows of a batch


cdef BatchWindows found_in(cnp.ndarray following, cnp.ndarray firsts, cnp.ndarray lengths, Py_ssize_t rows) except *:
    if firsts is None:
        raise ValueError("expected the first row of each window")
    cdef Py_ssize_t window, count = cnp.PyArray_SIZE(firsts)
    cdef BatchWindows found = BatchWindows(
        <int32_t *>array_data(following, cnp.NPY_INT32, rows, False),
        <int32_t *>array_data(firsts, cnp.NPY_INT32, count, False),
        <int32_t *>array_data(lengths, cnp.NPY_INT32, count, False),
        count,
    )
    for window in range(count):
        if not 1 <= found.lengths[window] <= rows:
            raise ValueError(f"a window cannot have {found.lengths[window]} of {rows} rows")
    return found


def list_members(cnp.ndarray following not None, cnp.ndarray firsts, cnp.ndarray lengths):
    cdef Py_ssize_t window, row, count = 0, rows = cnp.PyArray_SIZE(following)
    cdef BatchWindows found = found_in(following, firsts, lengths, rows)
    for window in range(found.count):
        count += found.lengths[window]
    cdef cnp.ndarray members = new_vector(count, cnp.NPY_INT32)
    cdef int32_t *member = <int32_t *>members.data
    for window in range(found.count):
        row = found.firsts[window]
        for _ in range(found.lengths[window]):
            member[0] = checked_row(row, rows)
            member += 1
            row = found.following[row]
    return members


def pick_records(cnp.ndarray held, cnp.ndarray new, Py_ssize_t row_bytes, cnp.ndarray picks not None):
    cdef RecordPair parts = pair_of(held, new, row_bytes)
    cdef Py_ssize_t at, count = cnp.PyArray_SIZE(picks)
    cdef int32_t *rows = <int32_t *>array_data(picks, cnp.NPY_INT32, count, False)
    cdef cnp.ndarray records = new_records(count, row_bytes)
    for at in range(count):
        copy_bytes(records.data + at * row_bytes, record_at(&parts, checked_row(rows[at], parts.count)), row_bytes)
    return records


# Folding


cdef struct Span:
    Py_ssize_t start, size
    bint is_from_last


@cython.final
cdef class Fold:
    cdef Py_ssize_t row_bytes, reward, discount, span_count
    cdef cnp.ndarray memory
    cdef Span *spans

    def __cinit__(self, Py_ssize_t row_bytes, Py_ssize_t reward, Py_ssize_t discount, spans):
        cdef Py_ssize_t at, size, end = 0
        cdef tuple listed = tuple(spans)
        self.row_bytes, self.span_count = row_bytes, len(listed)
        self.reward, self.discount = checked_offset(reward, 4, row_bytes), checked_offset(discount, 4, row_bytes)
        self.memory = new_vector(self.span_count * sizeof(Span), cnp.NPY_UINT8)
        self.spans = <Span *>self.memory.data
        for at, (size, is_from_last) in enumerate(listed):
            self.spans[at] = Span(checked_offset(end, size, row_bytes), size, bool(is_from_last))
            end += size
        if end != row_bytes:
            raise ValueError(f"the spans cover {end} of {row_bytes} bytes")

    cdef inline Sum sum_at(self, const char *record) noexcept:
        cdef float reward, discount
        memcpy(&reward, record + self.reward, 4)
        memcpy(&discount, record + self.discount, 4)
        return Sum(reward, discount)

    cdef inline void write(self, char *merged, const char *first, const char *last, Sum total) noexcept:
        cdef float reward = total.reward, discount = total.discount
        cdef Span span
        for span in self.spans[: self.span_count]:
            copy_bytes(merged + span.start, (last if span.is_from_last else first) + span.start, span.size)
        memcpy(merged + self.reward, &reward, 4)
        memcpy(merged + self.discount, &discount, 4)

    cdef bytes steps(self, list window, double gamma):
        cdef bytes merged = PyBytes_FromStringAndSize(NULL, self.row_bytes)
        cdef const char *first = bytes_of((<StepRecord>window[0])._record, self.row_bytes)
        cdef const char *last = first
        cdef Sum total = self.sum_at(first)
        cdef Py_ssize_t at
        for at in range(1, len(window)):
            last = bytes_of((<StepRecord>window[at])._record, self.row_bytes)
            add_step(&total, self.sum_at(last), gamma)
        self.write(PyBytes_AS_STRING(merged), first, last, total)
        return merged

    def linked(self, held, new, following, firsts, lengths, double gamma):
        cdef RecordPair parts = pair_of(held, new, self.row_bytes)
        cdef BatchWindows found = found_in(following, firsts, lengths, parts.count)
        cdef cnp.ndarray merged = new_records(found.count, self.row_bytes)
        cdef Py_ssize_t window, row
        cdef const char *first
        cdef const char *last
        cdef Sum total
        for window in range(found.count):
            row = checked_row(found.firsts[window], parts.count)
            first = last = record_at(&parts, row)
            total = self.sum_at(first)
            for _ in range(found.lengths[window] - 1):
                row = checked_row(found.following[row], parts.count)
                last = record_at(&parts, row)
                add_step(&total, self.sum_at(last), gamma)
            self.write(merged.data + window * self.row_bytes, first, last, total)
        return merged

    def padded(self, cnp.ndarray records, cnp.ndarray positions not None, double gamma):
        cdef Py_ssize_t window, at, rows = count_records(records, self.row_bytes)
        if positions.ndim != 2 or not positions.shape[1]:
            raise ValueError("expected positions of the shape [windows, n]")
        cdef Py_ssize_t count = positions.shape[0], n = positions.shape[1]
        cdef int64_t *members = <int64_t *>array_data(positions, cnp.NPY_INT64, count * n, False)
        cdef cnp.ndarray merged = new_records(count, self.row_bytes)
        cdef const char *first
        cdef const char *last
        cdef Sum total
        for window in range(count):
            first = last = records.data + checked_row(members[window * n], rows) * self.row_bytes
            total = self.sum_at(first)
            for at in range(window * n + 1, window * n + n):
                if members[at] == NO_ROW:
                    break
                last = records.data + checked_row(members[at], rows) * self.row_bytes
                add_step(&total, self.sum_at(last), gamma)
            self.write(merged.data + window * self.row_bytes, first, last, total)
        return merged


@cython.final
cdef class StepFolder:
    cdef FieldsCache fields
    cdef object plan_for, convert_and_fold
    cdef object schema  # of the latest window, which with `gamma` and `merges` decides `plan`
    cdef double gamma
    cdef bint merges
    cdef tuple plan

    def __cinit__(self, fields_of, plan_for, convert_and_fold):
        self.fields, self.plan_for, self.convert_and_fold = FieldsCache(fields_of), plan_for, convert_and_fold

    def fold(self, window, double gamma, bint merges):
        cdef list steps = [packed(step) for step in window]
        if not steps:
            raise ValueError("a window needs a step")
        cdef bint has_one_schema = self.check_window(steps)
        cdef tuple plan = self.plan
        schema, merges = (<StepRecord>steps[0])._schema, merges or len(steps) > 1
        if plan is None or schema is not self.schema or gamma != self.gamma or merges != self.merges:
            fold, merged_schema = self.plan_for(schema, gamma, merges)
            plan = <Fold?>fold if fold is not None else None, merged_schema
            self.schema, self.gamma, self.merges, self.plan = schema, gamma, merges, plan
        if plan[0] is None or not has_one_schema:
            return self.convert_and_fold(steps, gamma, merges)
        return new_step(plan[1], (<Fold>plan[0]).steps(steps, gamma))

    cdef bint check_window(self, list steps) except -1:
        """Raise unless each step follows the one before it. Returns whether all have one schema."""
        cdef Step earlier = Step(0, 0, 0, 0, False), later
        cdef StepRecord step
        cdef StepFields fields
        cdef Py_ssize_t at
        cdef bint has_one_schema = True
        for at in range(len(steps)):
            step = <StepRecord>steps[at]
            has_one_schema &= step._schema is (<StepRecord>steps[0])._schema
            fields = self.fields.of(step)
            later = fields.of(step._record)
            if at and (earlier.ends or earlier.env_id != later.env_id or earlier.episode_id != later.episode_id):
                raise ValueError(
                    "these steps are of several episodes, so they cannot be merged: make windows with nstep"
                )
            if at and not fields.joins(&earlier, &later):
                raise ValueError(
                    f"step {later.step_n} does not follow step {earlier.step_n}, so they cannot be merged: "
                    "make windows with nstep"
                )
            earlier = later
        return has_one_schema
