cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t


cdef enum:
    NO_ROW = -1


cpdef enum Kind:  # how a row relates to the one before it
    NO_LINK
    NEXT_EPISODE  # it starts the same env's next episode
    REPEAT  # its step_n is no higher: the episode was added twice, or its rows are out of order
    GAP
    OVERLAP
    SLIDES  # an overlap of rows that start one step apart, as n-step rows do
    PAST_END  # it would follow, but the earlier row has ended the episode
    FOLLOWS


cdef struct Step:
    int64_t env_id, episode_id, step_n, next_step_n
    bint ends


cdef struct Entry:
    Step step  # the episode's newest row, which also names the entry
    int64_t key  # of that row
    int32_t number  # counts the entries, from 1. A free one has 0.


cdef inline int64_t plus(int64_t value, int64_t more) noexcept:
    """Wraps around, where signed overflow would be undefined."""
    return <int64_t>(<uint64_t>value + <uint64_t>more)


cdef inline Py_ssize_t checked_row(int64_t row, Py_ssize_t count) except -1:
    if not 0 <= row < count:
        raise ValueError(f"a link leads to row {row}, outside a batch of {count}")
    return row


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
