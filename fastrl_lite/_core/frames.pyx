"""Finding the distinct frames among rows. A checksum only finds candidates; their bytes decide."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcmp

from fastrl_lite._core.arrays cimport count_records
from fastrl_lite._core.checksum cimport extend_crc

import numpy as np

cnp.import_array()

cdef enum:
    START, SIZE, CRC


def find_distinct(
    cnp.ndarray records, Py_ssize_t row_bytes, const int64_t[::1] offsets not None, const int64_t[::1] sizes not None
):
    cdef Py_ssize_t rows = count_records(records, row_bytes), frames = len(offsets)
    cdef Py_ssize_t row, frame, start, seen, count = 0
    if len(sizes) != frames:
        raise ValueError("each frame needs an offset and a size")
    for frame in range(frames):
        if sizes[frame] < 0 or not 0 <= offsets[frame] <= row_bytes - sizes[frame]:
            raise ValueError("a frame must lie within its record")

    cdef int64_t[:, ::1] indices = np.empty((rows, frames), np.int64), found = np.empty((rows * frames, 3), np.int64)
    cdef int64_t[::1] table = np.full(2 << int(rows * frames).bit_length(), -1)  # of indices, probed linearly
    cdef size_t crc, bucket, mask = len(table) - 1
    cdef const char *data = records.data
    with nogil:
        for row in range(rows):
            for frame in range(frames):
                start = row * row_bytes + offsets[frame]
                crc = extend_crc(0, data + start, sizes[frame])
                bucket = crc & mask
                while table[bucket] >= 0:
                    seen = table[bucket]
                    if <size_t>found[seen, <int>CRC] == crc and found[seen, <int>SIZE] == sizes[frame]:
                        if memcmp(data + found[seen, <int>START], data + start, sizes[frame]) == 0:
                            break
                    bucket = (bucket + 1) & mask
                if table[bucket] < 0:
                    table[bucket] = count
                    found[count, <int>START], found[count, <int>SIZE], found[count, <int>CRC] = start, sizes[frame], crc
                    count += 1
                indices[row, frame] = table[bucket]
    return indices.base, found.base[:count]
