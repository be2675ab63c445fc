/* Copying wide arrays and summing them in one pass, so that the checksum is done in the wait for memory. */
#pragma once
#include "crc32c.h"

enum { LINE_BYTES = 64, FETCH_AHEAD = 2048 };

#ifdef CRC_TARGET
/* Returns how many bytes of each lane it has done. */
CRC_TARGET static size_t copy_lines_in_lanes(
    uint32_t *crcs, char *const *targets, const char *const *sources, const char *const *upcoming, size_t size) {
    uint64_t lanes[LANES], word;
    char *to[LANES]; /* local, or each store would make the compiler load the pointers again */
    const char *from[LANES];
    size_t at = 0, ahead = size < FETCH_AHEAD ? size : FETCH_AHEAD;
    for (int lane = 0; lane < LANES; lane++)
        lanes[lane] = crcs[lane], to[lane] = targets[lane], from[lane] = sources[lane];
    for (; at + LINE_BYTES <= size; at += LINE_BYTES) {
#pragma GCC unroll 4
        for (int lane = 0; lane < LANES; lane++) {
            __builtin_prefetch(at + ahead < size ? from[lane] + at + ahead : upcoming[lane] + (at + ahead - size));
            memcpy(to[lane] + at, from[lane] + at, LINE_BYTES);
        }
#pragma GCC unroll 8
        for (size_t offset = 0; offset < LINE_BYTES; offset += 8)
#pragma GCC unroll 4
            for (int lane = 0; lane < LANES; lane++) {
                memcpy(&word, from[lane] + at + offset, 8);
                lanes[lane] = crc_word(lanes[lane], word);
            }
    }
    for (int lane = 0; lane < LANES; lane++)
        crcs[lane] = (uint32_t)lanes[lane];
    return at;
}
#else
#define copy_lines_in_lanes(crcs, targets, sources, upcoming, size) 0
#endif

/* As crc_update_lanes, and copies each source to its target. `upcoming` are the sources of the next call. */
static inline void copy_and_sum_lanes(
    uint32_t *crcs, char *const *targets, const char *const *sources, const char *const *upcoming, size_t size) {
    size_t done = has_crc_instruction ? copy_lines_in_lanes(crcs, targets, sources, upcoming, size) : 0;
    for (int lane = 0; lane < LANES && done < size; lane++) {
        memcpy(targets[lane] + done, sources[lane] + done, size - done);
        crcs[lane] = crc_update(crcs[lane], sources[lane] + done, size - done);
    }
}
