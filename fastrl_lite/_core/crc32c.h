/* CRC-32C. The processor's instruction is chosen at run time, since a wheel cannot assume it.
   These functions update the raw register: callers invert it before and after. */
#pragma once
#include <stdint.h>
#include <string.h>

enum { LANES = 4, LANE_BYTES = 256 };

static uint32_t byte_table[256];
static uint32_t lane_table[4][256]; /* what each byte of the register becomes after LANE_BYTES of zeros */
static int has_crc_instruction;

static uint32_t crc_by_table(uint32_t crc, const char *data, size_t size) {
    while (size--)
        crc = crc >> 8 ^ byte_table[(uint8_t)(crc ^ *data++)];
    return crc;
}

#if defined(__x86_64__)
#define CRC_TARGET __attribute__((target("sse4.2")))
#define crc_word __builtin_ia32_crc32di
#define crc_half_word __builtin_ia32_crc32si
#define crc_byte __builtin_ia32_crc32qi
#define detect_crc_instruction() __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__) && (defined(__APPLE__) || defined(__linux__))
#define CRC_TARGET
#define ARM_CRC(instruction, crc, value) \
    ({ \
        uint32_t updated = (crc); \
        __asm__(".arch_extension crc\n" instruction : "+r"(updated) : "r"(value)); \
        updated; \
    })
#define crc_word(crc, word) ARM_CRC("crc32cx %w0, %w0, %x1", crc, word)
#define crc_half_word(crc, half) ARM_CRC("crc32cw %w0, %w0, %w1", crc, half)
#define crc_byte(crc, byte) ARM_CRC("crc32cb %w0, %w0, %w1", crc, byte)
#ifdef __APPLE__
#define detect_crc_instruction() 1
#else
#include <sys/auxv.h>
#define detect_crc_instruction() (getauxval(AT_HWCAP) >> 7 & 1) /* HWCAP_CRC32 */
#endif
#endif

#ifdef CRC_TARGET
CRC_TARGET static uint32_t crc_by_instruction(uint32_t start, const char *data, size_t size) {
    uint64_t crc = start, word;
    /* Each instruction waits for the one before it, so a long span is summed in lanes, which are then joined. */
    for (; size >= LANES * LANE_BYTES; data += LANES * LANE_BYTES, size -= LANES * LANE_BYTES) {
        uint64_t lanes[LANES] = {crc};
        for (size_t at = 0; at < LANE_BYTES; at += 8)
#pragma GCC unroll 4
            for (int lane = 0; lane < LANES; lane++) {
                memcpy(&word, data + lane * LANE_BYTES + at, 8);
                lanes[lane] = crc_word(lanes[lane], word);
            }
        crc = lanes[0];
        for (int lane = 1; lane < LANES; lane++)
            crc = lanes[lane] ^ lane_table[0][crc & 255] ^ lane_table[1][crc >> 8 & 255] ^
                  lane_table[2][crc >> 16 & 255] ^ lane_table[3][crc >> 24 & 255];
    }
#pragma GCC unroll 4
    for (; size >= 8; data += 8, size -= 8) {
        memcpy(&word, data, 8);
        crc = crc_word(crc, word);
    }
    if (size >= 4) {
        uint32_t half;
        memcpy(&half, data, 4);
        crc = crc_half_word((uint32_t)crc, half);
        data += 4, size -= 4;
    }
    while (size--)
        crc = crc_byte((uint32_t)crc, (uint8_t)*data++);
    return (uint32_t)crc;
}

/* Short spans, one in each lane. Returns how many bytes of each it has taken in. */
CRC_TARGET static size_t crc_words_in_lanes(uint32_t *crcs, const char *const *data, size_t size) {
    uint64_t lanes[LANES], word;
    size_t at = 0;
    for (int lane = 0; lane < LANES; lane++)
        lanes[lane] = crcs[lane];
    for (; at + 8 <= size; at += 8)
#pragma GCC unroll 4
        for (int lane = 0; lane < LANES; lane++) {
            memcpy(&word, data[lane] + at, 8);
            lanes[lane] = crc_word(lanes[lane], word);
        }
    for (int lane = 0; lane < LANES; lane++)
        crcs[lane] = (uint32_t)lanes[lane];
    return at;
}
#else
#define crc_words_in_lanes(crcs, data, size) 0
#define crc_by_instruction crc_by_table
#define detect_crc_instruction() 0
#endif

static void prepare_crc(void) {
    static const char zeros[LANE_BYTES];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
        byte_table[byte] = crc;
    }
    for (int position = 0; position < 4; position++)
        for (uint32_t byte = 0; byte < 256; byte++)
            lane_table[position][byte] = crc_by_table(byte << 8 * position, zeros, LANE_BYTES);
    has_crc_instruction = detect_crc_instruction();
}

static inline uint32_t crc_update(uint32_t crc, const char *data, size_t size) {
    return has_crc_instruction ? crc_by_instruction(crc, data, size) : crc_by_table(crc, data, size);
}

/* The same for LANES spans of one size at once, which is several times quicker than one after another. */
static inline void crc_update_lanes(uint32_t *crcs, const char *const *data, size_t size) {
    size_t done = has_crc_instruction ? crc_words_in_lanes(crcs, data, size) : 0;
    for (int lane = 0; lane < LANES && done < size; lane++)
        crcs[lane] = crc_update(crcs[lane], data[lane] + done, size - done);
}
