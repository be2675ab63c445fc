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
    void crc_update_lanes(uint32_t *crcs, const char **data, size_t size)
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
            copy_bytes(slots.data + row * self.slot_bytes, records.data + row * self.row_bytes, self.row_bytes)
            self.seal_slots(slots.data + row * self.slot_bytes, records.data + row * self.row_bytes, 0, 1)
        return slots

    def first_damaged(self, cnp.ndarray slots):
        cdef Py_ssize_t row, section
        cdef uint32_t stored
        for row in range(count_records(slots, self.slot_bytes)):
            for section in range(self.count):
                memcpy(&stored, slots.data + row * self.slot_bytes + self.row_bytes + section * CRC_BYTES, CRC_BYTES)
                if stored != self.checksum(section, 0, slots.data + row * self.slot_bytes):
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

    cdef void checksums(self, Py_ssize_t section, const int64_t *keys, char **slots, uint32_t *crcs) noexcept nogil:
        """The same for `LANES` rows at once."""
        cdef Py_ssize_t first = self.narrow_count + section - 1 if section else 0, extent, lane
        cdef const char *data[<int>LANES]
        for lane in range(LANES):
            crcs[lane], data[lane] = 0xFFFFFFFFU, <const char *>&keys[lane]
        crc_update_lanes(crcs, data, sizeof(int64_t))
        for extent in range(first, self.narrow_count + section):
            for lane in range(LANES):
                data[lane] = slots[lane] + self.extents[extent].offset
            crc_update_lanes(crcs, data, self.extents[extent].size)
        for lane in range(LANES):
            crcs[lane] = ~crcs[lane]

    cdef void seal_slots(self, char *slots, const char *records, int64_t key, Py_ssize_t count) noexcept nogil:
        """Give successive slots the checksums of `records`. A slot in a file may be damaged as it is written."""
        cdef Py_ssize_t section, lane, lanes, row = 0
        cdef int64_t keys[<int>LANES]
        cdef char *group[<int>LANES]
        cdef char *slot
        cdef uint32_t crcs[<int>LANES]
        while row < count:
            lanes = LANES if count - row >= LANES else 1
            for lane in range(lanes):
                keys[lane], group[lane] = key + row + lane, <char *>records + (row + lane) * self.row_bytes
            for section in range(self.count):
                if lanes == LANES:
                    self.checksums(section, keys, group, crcs)
                else:
                    crcs[0] = self.checksum(section, keys[0], group[0])
                for lane in range(lanes):
                    slot = slots + (row + lane) * self.slot_bytes
                    memcpy(slot + self.row_bytes + section * CRC_BYTES, &crcs[lane], CRC_BYTES)
            row += lanes

    cdef int find_damaged(self, Py_ssize_t section, const int64_t *keys, char **slots) noexcept nogil:
        """A bit for each of `LANES` slots in which this section fails its checksum."""
        cdef uint32_t crcs[<int>LANES]
        cdef uint32_t stored
        cdef int lane, damaged = 0
        self.checksums(section, keys, slots, crcs)
        for lane in range(LANES):
            memcpy(&stored, slots[lane] + self.row_bytes + section * CRC_BYTES, CRC_BYTES)
            damaged |= (stored != crcs[lane]) << lane
        return damaged
