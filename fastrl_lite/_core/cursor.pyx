"""The cursor of a ring: eight aligned words that say which slots hold rows.

A writer changes one word at a time, so a kill leaves a state that was meant to exist. In a file the last word is a seal
with two hashes of the others. They are equal at rest. During a change they are those of the states before and after it.
So readers need no lock, and still any damage shows.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from fastrl_lite._core.checksum cimport extend_crc
from fastrl_lite._core.mapping cimport Mapping
from fastrl_lite._core.native cimport load_acquire, store_release

from fastrl_lite.errors import StorageError

cdef enum:
    HASH_BITS = 28
    HASH_MASK = (1 << HASH_BITS) - 1
    AT_REST = 0x35  # the seal's highest byte
    CHANGING = 0x4A
    FILE_BYTES = 8 * WORDS

CURSOR_BYTES = FILE_BYTES

cdef int64_t MAX_WORD = 1LL << 62


cdef inline uint64_t hash_of(const int64_t *words) noexcept nogil:
    return extend_crc(0, words, 8 * SEAL) & HASH_MASK


cdef inline int64_t seal_of(uint64_t before, uint64_t after) noexcept nogil:
    return <uint64_t>(AT_REST if before == after else CHANGING) << 2 * HASH_BITS | before << HASH_BITS | after


cdef void load_words(void *argument) noexcept nogil:
    """A copy that fails its seal met a writer, unless the next copy is the same."""
    cdef Words *words = <Words *>argument
    cdef int64_t[<int>WORDS] failed
    cdef uint64_t found, before, after
    cdef bint has_failed = False
    cdef int index
    while True:
        for index in reversed(range(WORDS)):  # `first` after `end`, so that the span has no retired row
            words.own[index] = load_acquire(&words.shared[index])
        if not words.has_seal:
            words.is_valid = True
            return
        found = hash_of(words.own)
        before, after = words.own[SEAL] >> HASH_BITS & HASH_MASK, words.own[SEAL] & HASH_MASK
        words.is_valid = words.own[SEAL] == seal_of(before, after) and (found == before or found == after)
        words.is_retired = load_acquire(&words.shared[WORDS]) != 0
        if words.is_valid or (has_failed and memcmp(failed, words.own, FILE_BYTES) == 0):
            return
        memcpy(failed, words.own, FILE_BYTES)
        has_failed = True


cdef void store_word(Words *words, int index, int64_t value) noexcept nogil:
    """For the one writer, after `load_words`."""
    cdef uint64_t before, after
    if words.own[index] == value:
        return
    if not words.has_seal:
        words.own[index] = words.shared[index] = value
        return
    before = hash_of(words.own)
    words.own[index] = value
    after = hash_of(words.own)
    store_release(&words.shared[SEAL], seal_of(before, after))
    store_release(&words.shared[index], value)
    store_release(&words.shared[SEAL], seal_of(after, after))


cdef int64_t gamma_word(object gamma) except -1:
    """0 for None, and otherwise one more than the bits of the float64."""
    cdef double number
    cdef int64_t bits
    if gamma is None:
        return 0
    number = abs(<double>gamma)
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be from 0 to 1, not {gamma}")
    memcpy(&bits, &number, 8)
    return bits + 1


cdef struct Change:
    Words *words
    int64_t[<int>SEAL] values


cdef void store_words(void *argument) noexcept nogil:
    """`end` comes last, since it is what shows new rows."""
    cdef Change *change = <Change *>argument
    cdef int index
    for index in range(SEAL):
        if index != END:
            store_word(change.words, index, change.values[index])
    store_word(change.words, END, change.values[<int>END])


def empty_cursor():
    cdef int64_t[<int>WORDS] words = [0, 0, 0, 0, 0, 0, 0, 0]
    words[<int>SEAL] = seal_of(hash_of(words), hash_of(words))
    return (<char *>words)[:FILE_BYTES]


@cython.final
cdef class Cursor:
    def __cinit__(self, type span_type not None, int64_t capacity, Mapping file=None, str name not None="the cursor"):
        if not 0 < capacity < MAX_WORD or (file is not None and (not file.is_file or file.size < FILE_BYTES + 8)):
            raise ValueError("a cursor needs a capacity, and the mapping of a file or none")
        self.span_type, self.capacity, self.name = span_type, capacity, name
        self.memory = Mapping(FILE_BYTES) if file is None else file
        self.words.shared, self.words.has_seal = <int64_t *>self.memory.data, file is not None

    def read(self):
        cdef int64_t *own = self.words.own
        self.check(self.memory.run(load_words, &self.words, 0))
        if self.span is None or memcmp(own, self.span_words, 8 * SEAL) != 0:
            memcpy(self.span_words, own, 8 * SEAL)
            # An append of more rows than the ring holds moves `first` past `end`, until it publishes them.
            self.span = tuple.__new__(self.span_type, (min(own[FIRST], own[END]), own[END], own[EDITS], own[LOG_END]))
        return self.span

    def narrow(self, span):
        self.span = span

    def write(
        self, first=None, end=None, edits=None, log_end=None, *, flushed_end=None, overwrite_limit=None, gamma=...
    ):
        cdef Change change
        cdef int index
        change.words = &self.words
        self.check(self.memory.run(load_words, &self.words, 0))
        memcpy(change.values, self.words.own, 8 * SEAL)
        for index, value in enumerate((first, end, edits, log_end, flushed_end, overwrite_limit)):
            if value is not None:
                change.values[index] = value
        if gamma is not ...:
            change.values[<int>GAMMA] = gamma_word(gamma)
        if not self.memory.is_writable or not is_plausible(change.values, self.capacity):
            raise ValueError(f"{self.name} is read-only, or cannot hold these values")
        self.seen_end = min(self.seen_end, change.values[<int>END])
        self.check(self.memory.run(store_words, &change, 0))

    @property
    def flushed_end(self):
        return self.words.own[FLUSHED_END]

    @property
    def overwrite_limit(self):
        return self.words.own[OVERWRITE_LIMIT]

    @property
    def gamma(self):
        cdef int64_t bits = self.words.own[GAMMA] - 1
        cdef double number
        memcpy(&number, &bits, 8)
        return number if bits >= 0 else None

    @property
    def is_retired(self):
        return self.words.is_retired

    cdef int check(self, bint was_read) except -1:
        """After the words have been loaded or stored."""
        if not (was_read and self.words.is_valid and is_plausible(self.words.own, self.capacity)):
            raise StorageError(f"{self.name} is damaged or cut short")
        self.rewinds += self.words.own[END] < self.seen_end
        self.seen_end = self.words.own[END]
        return 0


cdef bint is_plausible(const int64_t *words, int64_t capacity) noexcept nogil:
    cdef int index
    for index in range(SEAL):
        if not 0 <= words[index] < MAX_WORD:
            return False
    return words[END] - words[FIRST] <= capacity and words[GAMMA] <= 0x3FF0000000000001LL  # of gamma 1
