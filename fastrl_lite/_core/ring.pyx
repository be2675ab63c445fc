"""The slots of a ring: appending records, and gathering them by key. Row `key` lies in slot `key % capacity`."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.errno cimport EDQUOT, EINTR, ENOSPC, errno
from libc.stdint cimport INT64_MAX, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset
from posix.mman cimport MADV_DONTNEED, madvise
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport _SC_PAGESIZE, pwrite, sysconf

from fastrl_lite._core.arrays cimport array_data, bytes_of, count_records, new_vector
from fastrl_lite._core.checksum cimport LANES, Extent, Sections, extend_crc
from fastrl_lite._core.cursor cimport (
    EDITS, END, FIRST, FLUSHED_END, GAMMA, LOG_END, OVERWRITE_LIMIT, Cursor, Words, gamma_word, is_plausible,
    load_words, store_word,
)
from fastrl_lite._core.mapping cimport Mapping, Task
from fastrl_lite._core.native cimport acquire_fence, copy_bytes, prefetch_span, release_fence
from fastrl_lite._core.rows cimport Packer
from fastrl_lite._core.steps cimport StepRecord, is_packed_step

import os

import numpy as np

from fastrl_lite.errors import StorageError


cdef extern from "<sys/file.h>" nogil:
    enum: LOCK_EX, LOCK_NB, LOCK_UN
    int flock(int descriptor, int operation)

cdef extern from "wide_copy.h" nogil:
    void prepare_crc()
    void copy_and_sum_lanes(uint32_t *crcs, char **targets, const char **sources, const char **upcoming, size_t size)

cnp.import_array()
prepare_crc()

cdef enum:
    ROWS_AHEAD = 16  # that are asked for before they are copied, so that their cache misses overlap
    BYTES_AHEAD = 512  # of each; the hardware fetches the rest of a wide row
    # From this size on an append is written by system calls. Each page that it touched in the mapping would fault, and
    # would stay resident.
    BULK_BYTES = 1 << 14
    STAGED_BYTES = 1 << 18
    STREAMED_BYTES = 1 << 20  # successive rows of this size are a scan, whose pages need not stay resident
    SMALL_ROW_BYTES = 4096


cdef struct Layout:
    char *data
    int64_t capacity
    Py_ssize_t row_bytes, slot_bytes
    void *sections  # a borrowed `Sections`, or NULL for slots with no checksums


cdef inline char *slot_of(const Layout *ring, uint64_t key) noexcept nogil:
    return ring.data + key % <uint64_t>ring.capacity * ring.slot_bytes


cdef void fill_slots(const Layout *ring, char *slots, int64_t key, const char *rows, int64_t count) noexcept nogil:
    cdef int64_t row
    if ring.sections is NULL:
        copy_bytes(slots, rows, count * ring.row_bytes)
        return
    for row in range(count):
        copy_bytes(slots + row * ring.slot_bytes, rows + row * ring.row_bytes, ring.row_bytes)
    (<Sections>ring.sections).seal_slots(slots, rows, key, count)


# Writing


cdef struct Write:
    const Layout *ring
    const char *records
    int64_t count  # of `records`
    int64_t key  # of the first, for `overwrite`
    int descriptor
    char *staged  # room for `staged_rows` slots, or NULL to write through the mapping
    int64_t staged_rows
    int error
    # For an append:
    Words *words
    int64_t skipped  # rows that come before `records`, and are evicted by them at once
    int64_t log_end, gamma
    bint is_done


cdef bint write_rows(Write *job, int64_t key, int64_t begin, int64_t stop) noexcept nogil:
    """Write `records[begin:stop]` under successive keys. False on an error."""
    cdef const Layout *ring = job.ring
    cdef int64_t count
    while begin < stop:
        count = min(stop - begin, ring.capacity - key % ring.capacity)
        if job.staged is NULL:
            fill_slots(ring, slot_of(ring, key), key, job.records + begin * ring.row_bytes, count)
        else:
            count = min(count, job.staged_rows)
            fill_slots(ring, job.staged, key, job.records + begin * ring.row_bytes, count)
            if not write_fully(job, count * ring.slot_bytes, slot_of(ring, key) - ring.data):
                return False
        begin, key = begin + count, key + count
    return True


cdef bint write_fully(Write *job, Py_ssize_t size, Py_ssize_t offset) noexcept nogil:
    cdef Py_ssize_t written, done = 0
    while done < size:
        written = pwrite(job.descriptor, job.staged + done, min(size - done, 1 << 30), offset + done)
        if written < 0 and errno != EINTR:
            job.error = errno
            return False
        done += max(0, written)
    return True


cdef void overwrite_rows(void *argument) noexcept nogil:
    cdef Write *job = <Write *>argument
    write_rows(job, job.key, 0, job.count)


cdef void append_rows(void *argument) noexcept nogil:
    """Retire, write, publish. Wherever a kill falls, the cursor spans only whole rows."""
    cdef Write *job = <Write *>argument
    cdef Words *words = job.words
    cdef int64_t start = words.own[END], end = start + job.skipped + job.count
    cdef int64_t first = min(words.own[FIRST], start)
    cdef bint was_empty = first == start
    # Free slots may be the first to find the disk full, so they are written before any row is retired.
    cdef int64_t free = min(job.count, first + job.ring.capacity - start)
    if not write_rows(job, start, 0, free):
        return
    store_word(words, FIRST, max(first, end - job.ring.capacity))
    release_fence()  # a release store alone would let the writes below overtake it
    if job.skipped:
        free = 0
    if not write_rows(job, start + job.skipped + free, free, job.count):
        return
    if job.gamma or was_empty:
        store_word(words, GAMMA, job.gamma)
    store_word(words, LOG_END, job.log_end)
    store_word(words, END, end)
    job.is_done = True


cdef void append_if_ordinary(void *argument) noexcept nogil:
    """Anything else needs work first, or an explanation: see `FileRing`."""
    cdef Write *job = <Write *>argument
    cdef Words *words = job.words
    cdef int64_t capacity = job.ring.capacity, last_end = words.own[END]
    load_words(words)
    if not (words.is_valid and is_plausible(words.own, capacity)) or words.is_retired or words.own[END] < last_end:
        return
    if words.own[EDITS] % 2 or (job.gamma and job.gamma != words.own[GAMMA]):
        return
    cdef int64_t end = words.own[END] + job.count
    if words.own[FIRST] < min(words.own[FLUSHED_END], end - capacity) and end > words.own[OVERWRITE_LIMIT]:
        return
    job.log_end = words.own[LOG_END]
    append_rows(job)


# Reading


cdef struct Gather:
    const Layout *ring
    const int64_t *keys
    Py_ssize_t count, out_bytes
    const int64_t *spans  # each is an offset in the slot, an offset in `out`, and a size
    Py_ssize_t span_count
    const int64_t *checked  # the sections to check
    Py_ssize_t checked_count
    const int64_t *early  # what to prefetch of each slot: offsets, each with a size
    Py_ssize_t early_count
    char *out
    int64_t *slots  # the offset of each row's slot, and in the end 1 for a damaged row and 0 for any other
    Py_ssize_t damaged


cdef inline void prefetch_slot(const Gather *job, const char *slot) noexcept nogil:
    cdef Py_ssize_t at
    for at in range(job.early_count):
        prefetch_span(slot + job.early[2 * at], job.early[2 * at + 1])


cdef void gather_rows(void *argument) noexcept nogil:
    """A few rows at a time, while later ones are on their way from memory."""
    cdef Gather job = (<Gather *>argument)[0]
    cdef Layout ring = job.ring[0]
    cdef const int64_t *span
    cdef Py_ssize_t row, at, lane, begin = 0
    cdef int64_t keys[<int>LANES]
    cdef char *slots[<int>LANES]
    cdef int damaged
    for row in range(min(job.count, <Py_ssize_t>ROWS_AHEAD)):
        prefetch_slot(&job, ring.data + job.slots[row])
    while begin < job.count:
        for lane in range(LANES):
            row = min(begin + lane, job.count - 1)
            keys[lane], slots[lane] = job.keys[row], ring.data + job.slots[row]
            if row + ROWS_AHEAD < job.count:
                prefetch_slot(&job, ring.data + job.slots[row + ROWS_AHEAD])
            if row < begin + lane:
                continue
            if keys[lane] < 0:
                memset(job.out + row * job.out_bytes, 0, job.out_bytes)
                continue
            for at in range(job.span_count):
                span = job.spans + 3 * at
                copy_bytes(job.out + row * job.out_bytes + span[1], slots[lane] + span[0], span[2])
        damaged = 0
        for at in range(job.checked_count):
            damaged |= (<Sections>ring.sections).find_damaged(job.checked[at], keys, slots)
        for lane in range(min(<Py_ssize_t>LANES, job.count - begin)):
            job.slots[begin + lane] = damaged >> lane & 1 if keys[lane] >= 0 else 0
            (<Gather *>argument).damaged += job.slots[begin + lane]
        begin += LANES
    acquire_fence()  # the caller reads the cursor next, to see whether these rows were still there


cdef void gather_wide_array(void *argument) noexcept nogil:
    """As `gather_rows`, for one span that is one section. It is checked as it is copied."""
    cdef Gather *job = <Gather *>argument
    cdef const char *arrays = job.ring.data + job.spans[0]
    cdef const char *checksums = job.ring.data + job.ring.row_bytes + job.checked[0] * sizeof(uint32_t)
    cdef const char *sources[<int>LANES]
    cdef const char *upcoming[<int>LANES]
    cdef char *targets[<int>LANES]
    cdef uint32_t crcs[<int>LANES]
    cdef uint32_t stored
    cdef Py_ssize_t row, lane, begin = 0
    while begin < job.count:
        for lane in range(LANES):
            row = min(begin + lane, job.count - 1)
            sources[lane], targets[lane] = arrays + job.slots[row], job.out + row * job.out_bytes
            upcoming[lane] = arrays + job.slots[min(row + LANES, job.count - 1)]
            crcs[lane] = ~extend_crc(0, job.keys + row, sizeof(int64_t))
        copy_and_sum_lanes(crcs, targets, sources, upcoming, job.spans[2])
        for row in range(begin, min(begin + LANES, job.count)):
            memcpy(&stored, checksums + job.slots[row], sizeof(stored))
            job.slots[row] = job.keys[row] >= 0 and stored != ~crcs[row - begin]
            job.damaged += job.slots[row]
            if job.keys[row] < 0:
                memset(job.out + row * job.out_bytes, 0, job.out_bytes)
        begin += LANES
    acquire_fence()


@cython.final
cdef class Projection:
    cdef cnp.ndarray spans, checked, early
    cdef Py_ssize_t row_bytes, out_bytes, section_count
    cdef bint is_padded, is_wide_array

    def __cinit__(self, Slots slots not None, Py_ssize_t out_bytes, list spans not None):
        cdef Py_ssize_t source, target, size, end = 0
        sections = set()
        self.spans = np.array(spans, np.int64).reshape(len(spans), 3)
        for source, target, size in self.spans.tolist():
            if size < 0 or not 0 <= source <= slots.layout.row_bytes - size or target != end:
                raise ValueError("spans must lie within a record, and follow each other in the result")
            end += size
            if slots.sections is not None:
                sections |= slots.sections.touched_by(source, size)
        if not max(1, end) <= out_bytes:
            raise ValueError("the spans do not fit the result")
        self.checked = np.array(sorted(sections), np.int64)
        self.row_bytes, self.out_bytes, self.is_padded = slots.layout.row_bytes, out_bytes, end < out_bytes
        self.section_count = 0 if slots.sections is None else slots.sections.count
        self.early = np.array(slots.list_early(spans, 0 in sections), np.int64).reshape(-1, 2)
        cdef Extent extent
        if len(spans) == len(sections) == 1 and 0 not in sections:
            extent = slots.sections.extents[slots.sections.narrow_count + <Py_ssize_t>sections.pop() - 1]
            self.is_wide_array = (extent.offset, 0, extent.size) == tuple(spans[0])


@cython.final
cdef class Slots:
    cdef Layout layout
    cdef Mapping memory
    cdef Sections sections
    cdef object file
    cdef Projection whole

    def __cinit__(self, int64_t capacity, Py_ssize_t row_bytes, Sections sections=None, file=None, bint writable=False):
        cdef Py_ssize_t slot_bytes = row_bytes if sections is None else sections.slot_bytes
        if capacity < 1 or row_bytes < 1 or capacity > INT64_MAX // slot_bytes:
            raise ValueError(f"a ring cannot have {capacity} rows of {row_bytes} bytes")
        if sections is not None and sections.row_bytes != row_bytes:
            raise ValueError("these sections are of another record")
        self.file, self.sections = file, sections
        self.memory = Mapping(capacity * slot_bytes, -1 if file is None else file.descriptor, writable)
        self.layout = Layout(self.memory.data, capacity, row_bytes, slot_bytes, NULL)
        if sections is not None:
            self.layout.sections = <void *>sections
        self.whole = Projection(self, row_bytes, [(0, 0, row_bytes)])

    @property
    def row_bytes(self):
        return self.layout.row_bytes

    @property
    def slot_bytes(self):
        return self.layout.slot_bytes

    def gather(self, cnp.ndarray keys not None, Projection part=None):
        if part is None:
            part = self.whole
        if part.row_bytes != self.layout.row_bytes or part.section_count != self.whole.section_count or keys.ndim > 2:
            raise ValueError("this projection is of other slots, or the keys have more than two axes")
        cdef Gather job
        job.count = cnp.PyArray_SIZE(keys)
        job.keys = <int64_t *>array_data(keys, cnp.NPY_INT64, job.count, False)
        cdef cnp.npy_intp[3] shape
        cdef int axis
        for axis in range(keys.ndim):
            shape[axis] = keys.shape[axis]
        shape[keys.ndim] = part.out_bytes
        cdef cnp.ndarray out = (
            cnp.PyArray_ZEROS(keys.ndim + 1, shape, cnp.NPY_UINT8, 0)
            if part.is_padded
            else cnp.PyArray_EMPTY(keys.ndim + 1, shape, cnp.NPY_UINT8, 0)
        )
        cdef cnp.ndarray slots = new_vector(job.count, cnp.NPY_INT64)
        job.ring, job.out, job.out_bytes, job.damaged = &self.layout, out.data, part.out_bytes, 0
        job.spans, job.span_count = <int64_t *>part.spans.data, part.spans.shape[0]
        job.checked, job.checked_count = <int64_t *>part.checked.data, part.checked.shape[0]
        job.early, job.early_count = <int64_t *>part.early.data, part.early.shape[0]
        job.slots = <int64_t *>slots.data
        cdef int64_t lowest = self.locate(job.keys, job.count, job.slots)
        cdef Task task = gather_wide_array if part.is_wide_array else gather_rows
        if not self.memory.run(task, &job, job.count * part.out_bytes):
            self.fail(0)
        if self.memory.is_file and job.count * self.layout.slot_bytes >= STREAMED_BYTES:
            self.release_scanned(job.keys, job.count)
        return out, lowest, slots.astype(bool) if job.damaged else None

    def overwrite(self, int64_t key, cnp.ndarray records):
        cdef Write job
        staged = self.prepare(&job, records.data, count_records(records, self.layout.row_bytes))  # no-cython-lint
        if not 0 <= key < 1LL << 62 or job.count > self.layout.capacity:
            raise ValueError("these rows do not fit the ring")
        job.key = key
        self.finish(&job, self.memory.run(overwrite_rows, &job, job.count * self.layout.slot_bytes), None)

    def append(self, Cursor cursor not None, cnp.ndarray records, int64_t count, int64_t log_end, gamma):
        cdef Py_ssize_t given = count_records(records, self.layout.row_bytes)
        cdef int64_t kept = min(count, self.layout.capacity)
        if not (0 < kept <= given <= count < 1LL << 60 and 0 <= log_end < 1LL << 62):
            raise ValueError("these rows do not fit the ring")
        self.check_cursor(cursor)
        cdef Write job
        staged = self.prepare(&job, records.data + (given - kept) * self.layout.row_bytes, kept)  # no-cython-lint
        job.words, job.skipped, job.log_end, job.gamma = &cursor.words, count - kept, log_end, gamma_word(gamma)
        cursor.read()
        self.finish(&job, self.memory.run(append_rows, &job, kept * self.layout.slot_bytes), cursor)
        cursor.check(True)

    cdef list list_early(self, list spans, bint checks_narrow):
        """All of a small slot. Of a wide one, the start of each piece that a gather reads."""
        cdef Py_ssize_t at
        if self.layout.slot_bytes <= BYTES_AHEAD:
            return [(0, self.layout.slot_bytes)]
        pieces = {(source, size) for source, _, size in spans if size >= BYTES_AHEAD or not checks_narrow}
        for at in range(self.sections.narrow_count if checks_narrow else 0):
            pieces.add((self.sections.extents[at].offset, self.sections.extents[at].size))
        if self.sections is not None:
            pieces.add((self.layout.row_bytes, self.layout.slot_bytes - self.layout.row_bytes))
        return [(offset, min(size, BYTES_AHEAD)) for offset, size in sorted(pieces)]

    cdef int check_cursor(self, Cursor cursor) except -1:
        if cursor.capacity != self.layout.capacity or cursor.memory.is_file != self.memory.is_file:
            raise ValueError("this cursor is of another ring")
        if not (self.memory.is_writable and cursor.memory.is_writable):
            raise ValueError("this ring is read-only")
        return 0

    cdef object prepare(self, Write *job, const char *records, int64_t count):
        """Returns the memory in which the job stages its slots, which must outlive it."""
        if not self.memory.is_writable:
            raise ValueError("this ring is read-only")
        job.ring, job.records, job.count, job.staged = &self.layout, records, count, NULL
        job.error = job.skipped = job.is_done = 0
        if not self.memory.is_file or count * self.layout.slot_bytes < BULK_BYTES:
            return None
        job.descriptor = self.file.descriptor
        job.staged_rows = min(count, max(1, STAGED_BYTES // self.layout.slot_bytes))
        staged = PyBytes_FromStringAndSize(NULL, job.staged_rows * self.layout.slot_bytes)
        job.staged = PyBytes_AS_STRING(staged)
        return staged

    cdef int finish(self, Write *job, bint has_finished, Cursor cursor) except -1:
        if not has_finished and cursor is not None:
            cursor.read()  # which raises if the bus error was its own
        return self.fail(job.error) if job.error or not has_finished else 0

    cdef int fail(self, int error) except -1:
        """For the error number of a write, or 0 for a bus error."""
        self.file.check_size(self.memory.size)
        cause = "the disk is full" if error in (ENOSPC, EDQUOT) else os.strerror(error)
        raise StorageError(f"cannot use {self.file.path}: {cause if error else 'the disk is full, or it has failed'}")

    cdef int64_t locate(self, const int64_t *keys, Py_ssize_t count, int64_t *slots) noexcept:
        """Fill in the offset of each key's slot, and return the lowest key that is not negative."""
        cdef uint64_t lowest = INT64_MAX, capacity = self.layout.capacity, lap_start, slot
        cdef Py_ssize_t row
        for row in range(count):
            lowest = min(lowest, <uint64_t>keys[row])
        lap_start = lowest - lowest % capacity
        for row in range(count):
            slot = (<uint64_t>keys[row] if keys[row] >= 0 else lowest) - lap_start  # padding must touch no other page
            slot -= capacity if slot >= capacity else 0
            if slot >= capacity:  # the keys of one span lie within two laps, and so are spared this division
                slot %= capacity
            slots[row] = slot * self.layout.slot_bytes
        return lowest

    cdef void release_scanned(self, const int64_t *keys, Py_ssize_t count) noexcept:
        """After a read of successive keys, unmap their pages, or a scan would make a whole ring resident."""
        cdef Py_ssize_t row, page = sysconf(_SC_PAGESIZE)
        for row in range(count):
            if keys[row] < 0 or keys[row] - row != keys[0]:
                return
        cdef Py_ssize_t start = (slot_of(&self.layout, keys[0]) - self.layout.data) // page * page
        cdef Py_ssize_t size = min(count * self.layout.slot_bytes, self.memory.size - start)
        if count > 1:
            madvise(self.layout.data + start, size, MADV_DONTNEED)


cdef bint may_be_merged(dict row) except -1:
    """Whether a row needs `to_rows` to find its gamma."""
    try:
        return "next_step_n" in row and int(row["next_step_n"]) - int(row["step_n"]) != 1
    except (KeyError, TypeError, ValueError, OverflowError, RuntimeError):
        return True


@cython.final
cdef class Appender:
    cdef Slots slots
    cdef Cursor cursor
    cdef Packer packer
    cdef object layout  # the schema of its records, with no gamma
    cdef object step_schema, step_gamma  # of the latest step
    cdef int descriptor
    cdef double valid_until
    cdef bint is_enabled

    def __cinit__(self, Slots slots not None, Cursor cursor not None, Packer packer not None, layout=None):
        slots.check_cursor(cursor)
        if packer.row_bytes != slots.layout.row_bytes:
            raise ValueError("this packer is of another record")
        self.slots, self.cursor, self.packer, self.layout = slots, cursor, packer, layout

    def enable(self, int descriptor=-1, double valid_until=float("inf")):
        self.descriptor, self.valid_until, self.is_enabled = descriptor, valid_until, True

    def disable(self):
        self.is_enabled = False

    def add(self, row):
        if is_packed_step(row):
            return self.add_step(<StepRecord>row)
        cdef char[<int>SMALL_ROW_BYTES] small
        cdef char *record = small
        if self.packer.row_bytes > SMALL_ROW_BYTES:
            large = PyBytes_FromStringAndSize(NULL, self.packer.row_bytes)
            record = PyBytes_AS_STRING(large)
        return self.packer.pack_into(row, record) != 0 and not may_be_merged(row) and self.append(record, 1, None)

    cdef bint add_step(self, StepRecord step) except -1:
        schema, record = step._schema, step._record
        if schema is not self.step_schema:
            if schema.plain is not self.layout:
                return False
            self.step_gamma, self.step_schema = schema.gamma, schema
        cdef const char *data = bytes_of(record, self.packer.row_bytes)
        return len(record) == self.packer.row_bytes and self.append(data, 1, self.step_gamma)

    def add_records(self, cnp.ndarray records, gamma):
        cdef Py_ssize_t count = count_records(records, self.packer.row_bytes)
        return 0 < count <= self.cursor.capacity and self.append(records.data, count, gamma)

    cdef bint append(self, const char *records, Py_ssize_t count, object gamma) except -1:
        cdef Write job
        cdef timespec now
        cdef bint has_finished
        if not self.is_enabled:
            return False
        staged = self.slots.prepare(&job, records, count)  # no-cython-lint
        job.words, job.gamma = &self.cursor.words, gamma_word(gamma)
        if self.descriptor >= 0:
            clock_gettime(CLOCK_MONOTONIC, &now)
            if now.tv_sec + 1e-9 * now.tv_nsec > self.valid_until or flock(self.descriptor, LOCK_EX | LOCK_NB) != 0:
                return False
        has_finished = self.slots.memory.run(append_if_ordinary, &job, count * self.slots.layout.slot_bytes)
        if self.descriptor >= 0:
            flock(self.descriptor, LOCK_UN)
        if job.is_done:
            self.cursor.seen_end = job.words.own[END]
        self.slots.finish(&job, has_finished, self.cursor)
        return job.is_done
