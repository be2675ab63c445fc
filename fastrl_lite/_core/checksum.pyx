"""CRC-32C, and the checksums that follow a stored record."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from fastrl_lite._core.arrays cimport count_records, new_records
from fastrl_lite._core.native cimport copy_bytes


cdef extern from "crc32c.h" nogil:
    void prepare_crc()
    uint32_t crc_update(uint32_t crc, const char *data, size_t size)
    uint32_t crc_by_table(uint32_t crc, const char *data, size_t size)

cnp.import_array()
prepare_crc()

cdef enum:
    CRC_BYTES = 4


cdef uint32_t extend_crc(uint32_t crc, const void *data, size_t size) noexcept nogil:
    return ~crc_update(~crc, <const char *>data, size)


def crc32c(const unsigned char[::1] data not None, uint32_t crc=0, *, bint portable=False):
    if not data.shape[0]:
        return crc
    if portable:
        return <uint32_t>~crc_by_table(~crc, <const char *>&data[0], data.shape[0])
    return extend_crc(crc, &data[0], data.shape[0])


@cython.final
cdef class Sections:
    def __cinit__(self, Py_ssize_t row_bytes, wide=()):
        cdef Py_ssize_t offset, size, end = 0
        arrays = sorted(wide)
        narrow = []
        if not 0 < row_bytes < 1 << 40:
            raise ValueError(f"a record cannot have {row_bytes} bytes")
        for offset, size in arrays:
            if offset < end or size < 1 or size > row_bytes - offset:
                raise ValueError("the wide arrays must lie apart, within the record")
            if offset > end:
                narrow.append((end, offset - end))
            end = offset + size
        if end < row_bytes:
            narrow.append((end, row_bytes - end))

        self.row_bytes, self.narrow_count, self.count = row_bytes, len(narrow), 1 + len(arrays)
        self.slot_bytes = row_bytes + CRC_BYTES * self.count
        self.extents = <Extent *>PyMem_Malloc((len(narrow) + len(arrays)) * sizeof(Extent))
        if self.extents is NULL:
            raise MemoryError
        for position, (offset, size) in enumerate(narrow + arrays):
            self.extents[<Py_ssize_t>position] = Extent(offset, size)

    def __dealloc__(self):
        PyMem_Free(self.extents)

    def seal(self, cnp.ndarray records):
        cdef Py_ssize_t row, rows = count_records(records, self.row_bytes)
        cdef cnp.ndarray slots = new_records(rows, self.slot_bytes)
        for row in range(rows):
            self.fill_slot(slots.data + row * self.slot_bytes, 0, records.data + row * self.row_bytes)
        return slots

    def first_damaged(self, cnp.ndarray slots):
        cdef Py_ssize_t row, section
        for row in range(count_records(slots, self.slot_bytes)):
            for section in range(self.count):
                if not self.is_sound(section, 0, slots.data + row * self.slot_bytes):
                    return row
        return None

    def touched_by(self, Py_ssize_t offset, Py_ssize_t size):
        cdef Py_ssize_t at
        sections = set()
        for at in range(self.narrow_count + self.count - 1):
            if offset - self.extents[at].size < self.extents[at].offset < offset + size and size:
                sections.add(max(0, at - self.narrow_count + 1))
        return sections

    cdef uint32_t checksum(self, Py_ssize_t section, int64_t key, const char *record) noexcept nogil:
        """It starts from the key, so that a whole row from another lap of a ring fails too."""
        cdef Py_ssize_t first = self.narrow_count + section - 1 if section else 0, extent
        cdef uint32_t crc = crc_update(0xFFFFFFFFU, <const char *>&key, sizeof(key))
        for extent in range(first, self.narrow_count + section):
            crc = crc_update(crc, record + self.extents[extent].offset, self.extents[extent].size)
        return ~crc

    cdef void fill_slot(self, char *slot, int64_t key, const char *record) noexcept nogil:
        cdef Py_ssize_t section
        cdef uint32_t crc
        copy_bytes(slot, record, self.row_bytes)
        for section in range(self.count):
            crc = self.checksum(section, key, record)
            memcpy(slot + self.row_bytes + section * CRC_BYTES, &crc, CRC_BYTES)

    cdef bint is_sound(self, Py_ssize_t section, int64_t key, const char *slot) noexcept nogil:
        cdef uint32_t stored
        memcpy(&stored, slot + self.row_bytes + section * CRC_BYTES, CRC_BYTES)
        return stored == self.checksum(section, key, slot)
