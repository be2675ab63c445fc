"""Memory-mapped files that are safe to touch: a file that was cut short gives an error, and never a crash."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy
from posix.mman cimport MAP_ANON, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap

from fastrl_lite._core.arrays cimport array_data, new_vector
from fastrl_lite._core.checksum cimport LANES, extend_crc
from fastrl_lite._core.native cimport prefetch_span, use_huge_pages


cdef extern from "guard.h" nogil:
    void install_guard()
    bint run_guarded(Task task, void *arguments)

cdef extern from "wide_copy.h" nogil:
    void prepare_crc()
    void copy_and_sum_lanes(uint32_t *crcs, char **targets, const char **sources, const char **upcoming, size_t size)

cnp.import_array()
prepare_crc()

cdef enum:
    NOGIL_BYTES = 1 << 18  # from here on, a copy takes long enough to let other threads run
    PIECE_BYTES = 1024


cdef bint run_task(Task task, void *arguments, Py_ssize_t nbytes) noexcept:
    cdef bint has_finished
    install_guard()
    if nbytes < NOGIL_BYTES:
        return run_guarded(task, arguments)
    with nogil:
        has_finished = run_guarded(task, arguments)
    return has_finished


cdef struct Copy:
    char *target
    const char *source
    size_t size


cdef void copy(void *arguments) noexcept nogil:
    memcpy((<Copy *>arguments).target, (<Copy *>arguments).source, (<Copy *>arguments).size)


@cython.final
cdef class Mapping:
    def __cinit__(self, Py_ssize_t size, int descriptor=-1, bint writable=False):
        if size < 1:
            raise ValueError(f"cannot map {size} bytes")
        self.is_file = descriptor >= 0
        self.is_writable = writable or not self.is_file
        cdef int protection = PROT_READ | PROT_WRITE if self.is_writable else PROT_READ
        cdef int flags = MAP_SHARED if self.is_file else MAP_PRIVATE | MAP_ANON
        cdef void *start = mmap(NULL, size, protection, flags, descriptor if self.is_file else -1, 0)
        if start == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.data, self.size = <char *>start, size
        if not self.is_file:
            use_huge_pages(start, size)

    def __dealloc__(self):
        if self.data is not NULL:
            munmap(self.data, self.size)

    def read(self, Py_ssize_t offset, Py_ssize_t size):
        if offset < 0 or size < 0 or size > self.size - offset:
            return None
        cdef bytes data = PyBytes_FromStringAndSize(NULL, size)
        cdef Copy request = Copy(PyBytes_AS_STRING(data), self.data + offset, size)
        return data if self.run(copy, &request, size) else None

    def write(self, Py_ssize_t offset, const unsigned char[::1] data not None):
        if self.is_file or offset < 0 or data.shape[0] > self.size - offset:
            raise ValueError("these bytes do not lie within private memory")
        if data.shape[0]:
            memcpy(self.data + offset, &data[0], data.shape[0])

    cdef bint run(self, Task task, void *arguments, Py_ssize_t nbytes) noexcept:
        """Run a task that touches about `nbytes` of this mapping. False if a bus error cut it short."""
        if self.is_file or nbytes >= NOGIL_BYTES:
            return run_task(task, arguments, nbytes)
        task(arguments)
        return True


cdef struct Extent:
    const char *source  # NULL if it lies in no mapping
    char *target  # NULL if only its CRC is wanted
    Py_ssize_t size


cdef struct Extents:
    Extent *extents
    int64_t *crcs
    Py_ssize_t count, position
    bint uses_lanes  # until a bus error, whose extent can be found only by copying one at a time


cdef bint copy_in_lanes(Extents *job) noexcept nogil:
    """The next `LANES` extents at once, if they are of one size, as frames are. Their waits for memory then overlap."""
    cdef const char *sources[<int>LANES]
    cdef const char *upcoming[<int>LANES]
    cdef char *targets[<int>LANES]
    cdef uint32_t crcs[<int>LANES]
    cdef const Extent *extents = job.extents + job.position
    cdef Py_ssize_t lane, left = job.count - job.position
    if left < LANES:
        return False
    for lane in range(LANES):
        if extents[lane].source is NULL or extents[lane].target is NULL or extents[lane].size != extents[0].size:
            return False
        sources[lane], targets[lane], crcs[lane] = extents[lane].source, extents[lane].target, 0xFFFFFFFFU
        upcoming[lane] = extents[min(lane + LANES, left - 1)].source
    copy_and_sum_lanes(crcs, targets, sources, upcoming, extents[0].size)
    for lane in range(LANES):
        job.crcs[job.position + lane] = <uint32_t>~crcs[lane]
    return True


cdef void copy_from_position(void *arguments) noexcept nogil:
    """Piece by piece, so that the next extent is on its way from memory while this one is copied and summed."""
    cdef Extents *job = <Extents *>arguments
    cdef Py_ssize_t at = job.position, done, size
    cdef Extent extent, upcoming
    cdef const char *piece
    cdef uint32_t crc
    while at < job.count:
        job.position = at
        if job.uses_lanes and copy_in_lanes(job):
            at += LANES
            continue
        extent, upcoming = job.extents[at], job.extents[min(at + 1, job.count - 1)]
        at += 1
        if extent.source is NULL:
            continue
        crc = done = 0
        while done < extent.size:
            piece, size = extent.source + done, min(<Py_ssize_t>PIECE_BYTES, extent.size - done)
            if upcoming.source is not NULL and done < upcoming.size:
                prefetch_span(upcoming.source + done, size)
            if extent.target is not NULL:
                piece = <const char *>memcpy(extent.target + done, piece, size)
            crc = extend_crc(crc, piece, size)
            done += size
        job.crcs[at - 1] = crc


def read_extents(
    dict segments not None,
    cnp.ndarray numbers not None,
    cnp.ndarray offsets,
    cnp.ndarray sizes,
    out=None,
    cnp.ndarray starts=None,
):
    cdef Py_ssize_t at, nbytes = 0, out_bytes = 0, count = cnp.PyArray_SIZE(numbers)
    cdef const int64_t *number = <int64_t *>array_data(numbers, cnp.NPY_INT64, count, False)
    cdef const int64_t *offset = <int64_t *>array_data(offsets, cnp.NPY_INT64, count, False)
    cdef const int64_t *size = <int64_t *>array_data(sizes, cnp.NPY_INT64, count, False)
    cdef const int64_t *start = NULL
    cdef char *out_data = NULL
    cdef list values = [] if type(out) is list else None
    if out is not None and values is None:
        out_bytes = cnp.PyArray_SIZE(<cnp.ndarray?>out)
        out_data = <char *>array_data(out, cnp.NPY_UINT8, out_bytes, True)
        start = <int64_t *>array_data(starts, cnp.NPY_INT64, count, False)

    cdef cnp.ndarray memory = new_vector(count * sizeof(Extent), cnp.NPY_UINT8), crcs = new_vector(count, cnp.NPY_INT64)
    cdef Extents job = Extents(<Extent *>memory.data, <int64_t *>crcs.data, count, 0, True)
    cdef Mapping segment = None
    segments = segments.copy()  # keeps each mapped while the GIL is released
    for at in range(count):
        if size[at] < 0 or (start is not NULL and not 0 <= start[at] <= out_bytes - size[at]):
            raise ValueError("an extent does not fit its place in out")
        if at == 0 or number[at] != number[at - 1]:
            segment = segments.get(number[at])
        job.extents[at] = Extent(NULL, NULL, 0)
        if start is not NULL:
            job.extents[at].target = out_data + start[at]
        job.crcs[at] = -1 if size[at] else 0
        if segment is not None and 0 <= offset[at] <= segment.size - size[at]:
            job.extents[at].source, job.extents[at].size = segment.data + offset[at], size[at]
            nbytes += size[at]
        if values is not None:
            value = PyBytes_FromStringAndSize(NULL, job.extents[at].size)
            job.extents[at].target = PyBytes_AS_STRING(value)
            values.append(value)

    while not run_task(copy_from_position, &job, nbytes):
        if job.uses_lanes:
            job.uses_lanes = False
            continue
        if values is not None:
            values[job.position] = b""
        job.position += 1
    if values is not None:
        out[:] = values
    return crcs
