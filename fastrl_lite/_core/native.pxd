from libc.stdint cimport int64_t


cdef extern from "native.h" nogil:
    int64_t load_acquire(int64_t *word)
    void store_release(int64_t *word, int64_t value)
    void acquire_fence()
    void release_fence()
    void copy_bytes(void *target, const void *source, size_t size)
    void prefetch "__builtin_prefetch"(const void *address)
    void prefetch_span(const void *start, size_t size)
    void use_huge_pages(void *start, size_t size)
