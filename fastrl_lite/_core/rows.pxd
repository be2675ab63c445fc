cimport cython
cimport numpy as cnp


@cython.final
cdef class Field:
    cdef readonly Py_ssize_t offset, size, row_bytes
    cdef cnp.ndarray blank  # one value, which gives the dtype and the shape
    cdef cnp.dtype dtype
    cdef Py_UCS4 kind  # NumPy's code for it
    cdef long long lowest, highest  # of the integers that it holds exactly

    cdef int write(self, object value, char *record) except -1
    cdef bint write_array(self, cnp.ndarray array, char *place) except -1
    cdef bint write_float(self, double number, char *place) noexcept
    cdef bint write_integer(self, long long number, char *place) noexcept
    cdef cnp.ndarray gather(self, const char *records, int axes, const cnp.npy_intp *shape)


@cython.final
cdef class Packer:
    cdef readonly Py_ssize_t row_bytes
    cdef object tree

    cdef int pack_into(self, object row, char *record) except -1
