cimport cython

ctypedef void (*Task)(void *arguments) noexcept nogil


@cython.final
cdef class Mapping:
    cdef char *data
    cdef readonly Py_ssize_t size
    cdef bint is_file, is_writable

    cdef bint run(self, Task task, void *arguments, Py_ssize_t nbytes) noexcept
