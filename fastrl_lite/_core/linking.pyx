"""Which row comes after which. One table of episodes and one rule serve both a batch and a growing ring."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from fastrl_lite._core.arrays cimport array_data, new_records, new_vector

cnp.import_array()

cdef enum:
    SMALLEST_TABLE = 64
    RECENT_ENVS = 1024
    KIND_BITS = 3
    KIND_MASK = 7
    LONGEST_LINK = (1 << 32 - KIND_BITS) - 1

cdef int64_t ZERO = 0, LARGEST_KEY = 2**62


cdef struct Column:
    const char *data
    Py_ssize_t stride


cdef Column column_of(cnp.ndarray array, int type_number, Py_ssize_t count) except *:
    if array is None:
        return Column(<const char *>&ZERO, 0)
    if (
        not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), type_number)
        or not cnp.PyArray_ISNOTSWAPPED(array)
        or array.ndim != 1
        or array.shape[0] != count
    ):
        raise ValueError(f"expected a column of {count} {cnp.PyArray_DescrFromType(type_number)}")
    return Column(array.data, array.strides[0])


cdef inline int64_t integer_at(Column column, Py_ssize_t row) noexcept:
    cdef int64_t value
    memcpy(&value, column.data + row * column.stride, sizeof(value))
    return value


@cython.final
cdef class Steps:
    cdef Py_ssize_t count
    cdef Column env_id, episode_id, step_n, next_step_n, terminated, truncated, stream
    cdef bint has_env_id, has_step_n, has_next_step_n, has_ends
    cdef tuple arrays  # which own the columns' memory

    def __cinit__(
        self,
        Py_ssize_t count,
        env_id=None,
        episode_id=None,
        step_n=None,
        next_step_n=None,
        terminated=None,
        truncated=None,
        stream=None,
    ):
        if not 0 <= count < INT32_MAX:
            raise ValueError(f"cannot link {count} rows at once")
        self.count = count
        self.arrays = env_id, episode_id, step_n, next_step_n, terminated, truncated, stream
        self.env_id = column_of(env_id, cnp.NPY_INT64, count)
        self.episode_id = column_of(episode_id, cnp.NPY_INT64, count)
        self.step_n = column_of(step_n, cnp.NPY_INT64, count)
        self.next_step_n = column_of(next_step_n, cnp.NPY_INT64, count)
        self.terminated = column_of(terminated, cnp.NPY_BOOL, count)
        self.truncated = column_of(truncated, cnp.NPY_BOOL, count)
        self.stream = column_of(stream, cnp.NPY_INT64, count)
        self.has_env_id, self.has_step_n = env_id is not None, step_n is not None
        self.has_next_step_n = self.has_step_n and next_step_n is not None
        self.has_ends = terminated is not None or truncated is not None

    cdef inline Step at(self, Py_ssize_t row) noexcept:
        cdef int64_t step_n = integer_at(self.step_n, row)
        return Step(
            integer_at(self.env_id, row),
            integer_at(self.episode_id, row),
            step_n,
            integer_at(self.next_step_n, row) if self.has_next_step_n else plus(step_n, 1),
            self.terminated.data[row * self.terminated.stride] | self.truncated.data[row * self.truncated.stride],
        )


@cython.final
cdef class Table:
    """An open-addressing hash table of each episode's newest row, never over half full."""

    def __cinit__(self):
        self.rebuild(0)

    def __dealloc__(self):
        PyMem_Free(self.entries)

    cdef Entry *find(self, int64_t env_id, int64_t episode_id) noexcept:
        """This episode's entry, or else the free one that it would take."""
        cdef uint64_t mixed = <uint64_t>episode_id + <uint64_t>env_id * 0xD6E8FEB86659FD93ULL
        cdef size_t place = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15ULL >> 32 & self.size - 1
        cdef Entry *entry = self.entries + place
        while entry.number and (entry.step.episode_id != episode_id or entry.step.env_id != env_id):
            place = place + 1 & self.size - 1
            entry = self.entries + place
        return entry

    cdef Entry *claim(self, int64_t env_id, int64_t episode_id, int64_t first) except NULL:
        """As `find`, but a free entry is taken, with the key NO_ROW. Rows before `first` may be forgotten."""
        cdef Entry *entry = self.find(env_id, episode_id)
        if not entry.number:
            if 2 * self.used >= self.size:
                self.rebuild(first)
                entry = self.find(env_id, episode_id)
            self.used += 1
            entry[0] = Entry(Step(env_id, episode_id, 0, 0, False), NO_ROW, self.used)
        return entry

    cdef int rebuild(self, int64_t first) except -1:
        cdef Entry *old = self.entries
        cdef size_t place, old_size = self.size, size = SMALLEST_TABLE, kept = 0
        for place in range(old_size):
            kept += old[place].number != 0 and old[place].key >= first
        while size < 4 * kept:
            size *= 2
        cdef Entry *entries = <Entry *>PyMem_Calloc(size, sizeof(Entry))
        if entries is NULL:
            raise MemoryError
        self.entries, self.size, self.used = entries, size, kept
        for place in range(old_size):
            if old[place].number and old[place].key >= first:
                self.find(old[place].step.env_id, old[place].step.episode_id)[0] = old[place]
        PyMem_Free(old)
        return 0


def link_batch(Steps steps not None):
    cdef Py_ssize_t row, count = steps.count, merged_row = NO_ROW
    cdef cnp.ndarray following_array = new_vector(count, cnp.NPY_INT32), next_array = new_vector(count, cnp.NPY_INT32)
    cdef cnp.ndarray episode_array = new_vector(count, cnp.NPY_INT32), kind_array = new_vector(count, cnp.NPY_UINT8)
    cdef int32_t *following = <int32_t *>following_array.data
    cdef int32_t *next_rows = <int32_t *>next_array.data
    cdef int32_t *episodes = <int32_t *>episode_array.data
    cdef uint8_t *kinds = <uint8_t *>kind_array.data
    cdef Py_ssize_t later, episode_count = number_episodes(steps, episodes)
    cdef cnp.ndarray seen_array = new_vector(episode_count, cnp.NPY_INT32)
    cdef int32_t *last_seen = <int32_t *>seen_array.data  # of each episode, going backward
    cdef Step step, later_step
    cdef Kind kind
    cdef int kinds_found = 0
    seen_array.fill(NO_ROW)
    for row in range(count - 1, -1, -1):
        step, later, kind = steps.at(row), last_seen[episodes[row]], NO_LINK
        last_seen[episodes[row]] = row
        if later != NO_ROW:
            later_step.step_n = integer_at(steps.step_n, later) if steps.has_step_n else step.next_step_n
            kind = kind_between(&step, &later_step)
            kinds_found |= 1 << kind
        if step.next_step_n != plus(step.step_n, 1):
            merged_row = row
        following[row], next_rows[row], kinds[row] = later if kind == FOLLOWS else NO_ROW, later, kind
    return following_array, next_array, kind_array, episode_array, episode_count, kinds_found, merged_row


cdef struct Recent:
    int64_t env_id, episode_id
    int32_t number  # from 1, as in the table


cdef Py_ssize_t number_episodes(Steps steps, int32_t *episodes) except -1:
    cdef Table table = Table()
    cdef Recent[RECENT_ENVS] recents  # most rows are of their env's latest episode, which spares the table's probes
    cdef Recent *recent
    cdef int64_t env_id, episode_id
    cdef Py_ssize_t row
    memset(recents, 0, sizeof(recents))
    for row in range(steps.count):
        env_id, episode_id = integer_at(steps.env_id, row), integer_at(steps.episode_id, row)
        recent = &recents[env_id & RECENT_ENVS - 1]
        if recent.episode_id != episode_id or recent.env_id != env_id or not recent.number:
            recent[0] = Recent(env_id, episode_id, table.claim(env_id, episode_id, NO_ROW).number)
        episodes[row] = recent.number - 1
    return table.used


def place_in_runs(cnp.ndarray order not None, cnp.ndarray following, Py_ssize_t length):
    cdef Py_ssize_t position, row, later, count = cnp.PyArray_SIZE(order), runs = 0
    cdef int32_t *rows = <int32_t *>array_data(order, cnp.NPY_INT32, count, False)
    cdef int32_t *followers = <int32_t *>array_data(following, cnp.NPY_INT32, count, False)
    cdef cnp.ndarray place_array = new_vector(count, cnp.NPY_INT64)
    cdef int64_t *places = <int64_t *>place_array.data
    if not 0 < length <= INT32_MAX:
        raise ValueError(f"length must be from 1 to {INT32_MAX}, not {length}")
    place_array.fill(NO_ROW)
    for position in range(count):
        row = rows[position]
        if not 0 <= row < count or not NO_ROW <= followers[row] < count:
            raise ValueError("the links point outside the batch")
        if places[row] == NO_ROW:
            places[row] = runs * length
            runs += 1
        later = followers[row]
        if later != NO_ROW and (places[row] + 1) % length:
            places[later] = places[row] + 1
    return place_array, runs


@cython.final
cdef class RingLinks:
    # A link is the distance to the other row's key, above KIND_BITS bits of its kind. Rows are linked by slot.

    cdef readonly int64_t capacity, first, end, newest_merged, newest_overlap, newest_step_0
    cdef int64_t lap_start  # the key of slot 0, in the oldest row's lap
    cdef cnp.ndarray memory
    cdef uint32_t *forward
    cdef uint32_t *backward
    cdef Table episodes
    cdef Table streams  # by env_id and stream, the last row that ended an episode

    def __cinit__(self, int64_t capacity):
        if not 0 < capacity <= LARGEST_KEY >> 8:
            raise ValueError(f"a ring cannot have {capacity} rows")
        self.capacity, self.episodes, self.streams = capacity, Table(), Table()
        self.newest_merged = self.newest_overlap = self.newest_step_0 = NO_ROW
        self.memory = new_vector(2 * capacity, cnp.NPY_UINT32)
        self.forward = <uint32_t *>self.memory.data
        self.backward = self.forward + capacity

    def evict(self, int64_t first):
        if not self.first <= first <= LARGEST_KEY:
            raise ValueError(f"the oldest key cannot go from {self.first} to {first}")
        self.first, self.end, self.lap_start = first, max(first, self.end), first - first % self.capacity

    def extend(self, Steps steps not None):
        cdef Py_ssize_t row
        cdef Entry *entry
        cdef Step step
        cdef Kind kind
        cdef int64_t key, earlier
        if self.end + steps.count - self.first > self.capacity:
            raise ValueError(f"{steps.count} more rows do not fit the ring")
        for row in range(steps.count):
            key, step = self.end, steps.at(row)
            entry = self.episodes.claim(step.env_id, step.episode_id, self.first)
            if entry.key >= self.first:
                earlier, kind = entry.key, kind_between(&entry.step, &step)
            else:
                earlier, kind = self.end_of_episode_before(steps, row, &step), NEXT_EPISODE
            entry.step, entry.key = step, key
            self.forward[self.slot_of(key)] = self.backward[self.slot_of(key)] = NO_LINK
            if earlier != NO_ROW and kind != REPEAT:
                self.join(earlier, key, kind)
            if step.next_step_n != plus(step.step_n, 1):
                self.newest_merged = key
            if step.step_n <= 0:
                self.newest_step_0 = key
            self.end += 1
            if step.ends or not steps.has_ends:
                self.streams.claim(step.env_id, integer_at(steps.stream, row), self.first).key = key

    def walk(self, cnp.ndarray anchors not None, Py_ssize_t before, Py_ssize_t length, int kinds):
        cdef Py_ssize_t run, step, count = cnp.PyArray_SIZE(anchors)
        cdef int64_t *starts = self.checked(anchors, count)
        if not (0 <= before <= INT32_MAX and 0 < length <= INT32_MAX):
            raise ValueError(f"a run cannot have {before} rows before its anchor and a length of {length}")
        cdef cnp.npy_intp width = before + length
        cdef cnp.npy_intp[2] shape = [count, width]
        cdef cnp.ndarray result = cnp.PyArray_EMPTY(2, shape, cnp.NPY_INT64, 0)
        cdef int64_t *keys = <int64_t *>result.data
        if not count:
            return result
        for run in range(count):
            keys[run * width + before] = starts[run]
        # All runs a step at a time, so that their cache misses overlap.
        for step in range(before + 1, width):
            for run in range(count):
                keys[run * width + step] = self.key_after(keys[run * width + step - 1], kinds)
        for step in range(before - 1, -1, -1):
            for run in range(count):
                keys[run * width + step] = self.key_before(keys[run * width + step + 1], kinds)
        return result

    def starts_episode(self, cnp.ndarray keys not None):
        cdef Py_ssize_t at, count = cnp.PyArray_SIZE(keys)
        cdef int64_t *given = <int64_t *>array_data(keys, cnp.NPY_INT64, count, False)
        cdef cnp.ndarray result = cnp.PyArray_ZEROS(keys.ndim, keys.shape, cnp.NPY_BOOL, 0)
        for at in range(count):
            if self.first <= given[at] < self.end:
                result.data[at] = self.backward[self.slot_of(given[at])] & KIND_MASK == NEXT_EPISODE
        return result

    def list_stops(self):
        cdef int64_t key, count = 0
        for key in range(self.first, self.end):
            count += self.forward[self.slot_of(key)] & KIND_MASK != FOLLOWS
        cdef cnp.ndarray result = new_vector(count, cnp.NPY_INT64)
        cdef int64_t *stops = <int64_t *>result.data
        for key in range(self.first, self.end):
            if self.forward[self.slot_of(key)] & KIND_MASK != FOLLOWS:
                stops[0] = key
                stops += 1
        return result

    def find_whole_runs(self, cnp.ndarray run_lengths, int64_t start, int64_t stop, int32_t length, int kinds):
        cdef int32_t *lengths = <int32_t *>array_data(run_lengths, cnp.NPY_INT32, self.capacity, True)
        if not self.first <= start <= stop <= self.end:
            raise ValueError(f"keys {start} to {stop} are not all in the ring")
        cdef cnp.ndarray result = new_vector(stop - start, cnp.NPY_INT64)
        cdef int64_t *starts = <int64_t *>result.data
        cdef int64_t new_key, key, later, count = 0
        cdef int32_t rows
        for new_key in range(stop - 1, start - 1, -1):
            key, later = new_key, self.key_after(new_key, kinds)
            rows = 0 if later == NO_ROW or later >= stop else lengths[self.slot_of(later)]
            while True:  # the first new row of a chain also lengthens the runs of the older rows before it
                rows += rows < length
                lengths[self.slot_of(key)] = rows
                if rows == length and count < stop - start:
                    starts[count] = key
                    count += 1
                key = self.key_before(key, kinds)
                if key == NO_ROW or key >= start or lengths[self.slot_of(key)] == length:
                    break
        return result[:count]

    cdef inline int64_t slot_of(self, int64_t key) noexcept:
        """`key % capacity` with no division, for a key of the ring."""
        cdef int64_t offset = key - self.lap_start
        return offset - self.capacity if offset >= self.capacity else offset

    cdef inline int64_t key_after(self, int64_t key, int kinds) noexcept:
        cdef uint32_t link = 0 if key == NO_ROW else self.forward[self.slot_of(key)]
        return key + (link >> KIND_BITS) if link and kinds >> (link & KIND_MASK) & 1 else NO_ROW

    cdef inline int64_t key_before(self, int64_t key, int kinds) noexcept:
        cdef uint32_t link = 0 if key == NO_ROW else self.backward[self.slot_of(key)]
        key -= link >> KIND_BITS
        return key if link and kinds >> (link & KIND_MASK) & 1 and key >= self.first else NO_ROW

    cdef int64_t *checked(self, cnp.ndarray keys, Py_ssize_t count) except NULL:
        cdef int64_t *given = <int64_t *>array_data(keys, cnp.NPY_INT64, count, False)
        cdef Py_ssize_t at
        for at in range(count):
            if not self.first <= given[at] < self.end:
                raise ValueError(f"key {given[at]} is not in the ring, which has {self.first} to {self.end - 1}")
        return given

    cdef int64_t end_of_episode_before(self, Steps steps, Py_ssize_t row, Step *step) noexcept:
        """The last row of the env's episode before this row's, if that has no successor yet."""
        # A stepper counts each env's ids up, which tells it from another writer's env of the same env_id.
        cdef Entry *entry = self.episodes.find(step.env_id, plus(step.episode_id, -1))
        if not (steps.has_env_id and entry.number and entry.key >= self.first):
            entry = self.streams.find(step.env_id, integer_at(steps.stream, row))
        if entry.number and entry.key >= self.first and not self.forward[self.slot_of(entry.key)]:
            return entry.key
        return NO_ROW

    cdef inline void join(self, int64_t earlier, int64_t later, Kind kind) noexcept:
        cdef uint32_t *link = self.forward + self.slot_of(earlier)
        if link[0]:  # another episode had been taken for its successor
            self.backward[self.slot_of(earlier + (link[0] >> KIND_BITS))] = NO_LINK
            link[0] = NO_LINK
        if later - earlier <= LONGEST_LINK:
            link[0] = self.backward[self.slot_of(later)] = (later - earlier) << KIND_BITS | kind
        if kind == SLIDES or kind == OVERLAP:
            self.newest_overlap = max(self.newest_overlap, earlier)


cdef struct Stretch:
    int64_t *keys
    int64_t offset, room  # `keys` has room for so many positions, from `offset` on
    int64_t first, end  # the positions of the rows that are still in the ring


cdef struct Member:
    Stretch *stretch
    int64_t position


@cython.final
@cython.no_gc  # so that `memory` is still there when the stretches are freed
cdef class Stretches:
    cdef RingLinks links
    cdef cnp.ndarray memory
    cdef Member *members  # by slot
    cdef int64_t capacity, first, end

    def __cinit__(self, RingLinks links not None):
        self.links, self.capacity = links, links.capacity
        self.memory = new_records(self.capacity, sizeof(Member))
        self.members = <Member *>self.memory.data

    def __dealloc__(self):
        self.evict(self.end)

    def reach(self, cnp.ndarray keys not None):
        cdef Py_ssize_t at, count = cnp.PyArray_SIZE(keys)
        cdef cnp.ndarray back = new_vector(count, cnp.NPY_INT64), ahead = new_vector(count, cnp.NPY_INT64)
        cdef int64_t *given = self.prepare(keys, count)
        cdef Member member
        for at in range(count):
            member = self.members[self.links.slot_of(given[at])]
            (<int64_t *>back.data)[at] = member.stretch.first - member.position
            (<int64_t *>ahead.data)[at] = member.stretch.end - 1 - member.position
        return back, ahead

    def move(self, cnp.ndarray keys not None, cnp.ndarray steps):
        cdef Py_ssize_t at, count = cnp.PyArray_SIZE(keys)
        cdef cnp.ndarray result = new_vector(count, cnp.NPY_INT64)
        cdef int64_t *wanted = <int64_t *>array_data(steps, cnp.NPY_INT64, count, False)
        cdef int64_t *given = self.prepare(keys, count)
        cdef Member member
        cdef int64_t moved
        for at in range(count):
            member = self.members[self.links.slot_of(given[at])]
            moved = max(wanted[at], member.stretch.first - member.position)
            moved = min(moved, member.stretch.end - 1 - member.position)
            (<int64_t *>result.data)[at] = member.stretch.keys[member.position + moved - member.stretch.offset]
        return result

    cdef int64_t *prepare(self, cnp.ndarray keys, Py_ssize_t count) except NULL:
        """Catch up with the links, and check the keys."""
        self.evict(self.links.first)
        while self.end < self.links.end:
            self.append()
        return self.links.checked(keys, count)

    cdef void evict(self, int64_t first) noexcept:
        cdef Stretch *stretch
        cdef int64_t key
        for key in range(self.first, min(first, self.end)):
            stretch = self.members[key % self.capacity].stretch
            stretch.first += 1
            if stretch.first == stretch.end:
                PyMem_Free(stretch.keys)
                PyMem_Free(stretch)
        self.first, self.end = first, max(first, self.end)

    cdef int append(self) except -1:
        cdef int64_t earlier = self.links.key_before(self.end, 1 << FOLLOWS | 1 << PAST_END)
        cdef Stretch *stretch
        if earlier == NO_ROW:
            stretch = <Stretch *>PyMem_Calloc(1, sizeof(Stretch))
        else:
            stretch = self.members[self.links.slot_of(earlier)].stretch
        if stretch is NULL or (stretch.end == stretch.offset + stretch.room and not make_room(stretch)):
            if earlier == NO_ROW:
                PyMem_Free(stretch)
            raise MemoryError
        stretch.keys[stretch.end - stretch.offset] = self.end
        self.members[self.links.slot_of(self.end)] = Member(stretch, stretch.end)
        stretch.end += 1
        self.end += 1
        return 0


cdef bint make_room(Stretch *stretch) noexcept:
    """Move the keys that are still in the ring to a larger array. False if there is no memory for it."""
    cdef int64_t count = stretch.end - stretch.first, room = count + count // 2 + 4
    cdef int64_t *keys = <int64_t *>PyMem_Malloc(room * sizeof(int64_t))
    if keys is NULL:
        return False
    if count:
        memcpy(keys, stretch.keys + stretch.first - stretch.offset, count * sizeof(int64_t))
    PyMem_Free(stretch.keys)
    stretch.keys, stretch.offset, stretch.room = keys, stretch.first, room
    return True
