/* What Cython cannot express: memory order, prefetching, short copies and huge pages. */
#pragma once
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define load_acquire(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define store_release(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define acquire_fence() __atomic_thread_fence(__ATOMIC_ACQUIRE)
#define release_fence() __atomic_thread_fence(__ATOMIC_RELEASE)

/* memcpy, inlined for the sizes that most fields and rows have. */
static inline void copy_bytes(void *to, const void *from, size_t size) {
    char *target = to;
    const char *source = from;
    if (size >= 16 && size <= 256) {
        for (size_t at = 0; at + 16 < size; at += 16)
            memcpy(target + at, source + at, 16);
        memcpy(target + size - 16, source + size - 16, 16);
    } else if (size >= 8 && size < 16) {
        memcpy(target, source, 8);
        memcpy(target + size - 8, source + size - 8, 8);
    } else if (size == 4)
        memcpy(target, source, 4);
    else if (size == 1)
        *target = *source;
    else if (size)
        memcpy(target, source, size);
}

/* Ask for every cache line of a span, without waiting. It never faults. */
static inline void prefetch_span(const void *start, size_t size) {
    uintptr_t end = (uintptr_t)start + size;
    for (uintptr_t line = (uintptr_t)start & ~(uintptr_t)63; line < end; line += 64)
        __builtin_prefetch((const void *)line);
}

/* Random reads of a large ring in memory miss the TLB far less with huge pages. */
static inline void use_huge_pages(void *start, size_t size) {
#ifdef MADV_HUGEPAGE
    if (size >= 32 << 20)
        madvise(start, size, MADV_HUGEPAGE);
#endif
}
