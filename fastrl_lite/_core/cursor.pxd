cimport cython
from libc.stdint cimport int64_t

from fastrl_lite._core.mapping cimport Mapping


cdef enum:
    FIRST, END, EDITS, LOG_END, FLUSHED_END, OVERWRITE_LIMIT, GAMMA, SEAL, WORDS


cdef struct Words:
    int64_t *shared
    int64_t[<int>WORDS] own  # as last read or written
    bint has_seal, is_valid, is_retired


cdef void load_words(void *words) noexcept nogil
cdef void store_word(Words *words, int index, int64_t value) noexcept nogil
cdef int64_t gamma_word(object gamma) except -1
cdef bint is_plausible(const int64_t *words, int64_t capacity) noexcept nogil


@cython.final
cdef class Cursor:
    cdef Words words
    cdef Mapping memory
    cdef readonly int64_t capacity, rewinds
    cdef readonly str name
    cdef int64_t seen_end
    cdef object span_type
    cdef readonly object span
    cdef int64_t[<int>WORDS] span_words  # which `span` was made from

    cdef int check(self, bint was_read) except -1
