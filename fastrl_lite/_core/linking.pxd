cimport cython
from libc.stdint cimport int32_t, int64_t


cpdef enum Kind:
    NO_LINK
    NEXT_EPISODE
    REPEAT
    GAP
    OVERLAP
    SLIDES
    PAST_END
    FOLLOWS


cdef struct Step:
    int64_t env_id, episode_id, step_n, next_step_n
    bint ends


cdef struct Entry:
    Step step  # the episode's newest row, which also names the entry
    int64_t key  # of that row
    int32_t number  # counts the entries, from 1. A free one has 0.


cdef inline Kind kind_between(Step *earlier, Step *later) noexcept:
    """The one rule, for two rows of an episode."""
    if later.step_n <= earlier.step_n:
        return REPEAT
    if later.step_n == earlier.next_step_n:
        return PAST_END if earlier.ends else FOLLOWS
    if later.step_n == earlier.step_n + 1:
        return SLIDES
    return OVERLAP if later.step_n < earlier.next_step_n else GAP


@cython.final
cdef class Table:
    cdef Entry *entries
    cdef size_t size, used

    cdef Entry *find(self, int64_t env_id, int64_t episode_id) noexcept
    cdef Entry *claim(self, int64_t env_id, int64_t episode_id, int64_t first) except NULL
    cdef int rebuild(self, int64_t first) except -1
