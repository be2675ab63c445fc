cimport cython
from libc.stdint cimport int64_t, uint32_t


cdef enum:
    LANES = 4  # as in crc32c.h


cdef struct Extent:
    Py_ssize_t offset, size


cdef uint32_t extend_crc(uint32_t crc, const void *data, size_t size) noexcept nogil


@cython.final
cdef class Sections:
    cdef readonly Py_ssize_t row_bytes, slot_bytes, count
    cdef Py_ssize_t narrow_count
    cdef Extent *extents  # the narrow ones, and then each wide array

    cdef uint32_t checksum(self, Py_ssize_t section, int64_t key, const char *record) noexcept nogil
    cdef void checksums(self, Py_ssize_t section, const int64_t *keys, char **slots, uint32_t *crcs) noexcept nogil
    cdef void seal_slots(self, char *slots, const char *records, int64_t key, Py_ssize_t count) noexcept nogil
    cdef int find_damaged(self, Py_ssize_t section, const int64_t *keys, char **slots) noexcept nogil
