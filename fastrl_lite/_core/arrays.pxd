# Checked access to NumPy arrays, for calls so short that taking a typed memoryview would be much of their cost.
# A module that cimports this must call `cnp.import_array()`.

cimport numpy as cnp
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE


cdef inline void *array_data(cnp.ndarray array, int type_number, Py_ssize_t size, bint writable) except NULL:
    """The start of an aligned, contiguous array of this NumPy type and exactly `size` elements."""
    if (
        array is None
        or not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), type_number)
        or not (cnp.PyArray_ISCARRAY(array) if writable else cnp.PyArray_ISCARRAY_RO(array))
        or cnp.PyArray_SIZE(array) != size
    ):
        raise ValueError(f"expected a contiguous array of {size} {cnp.PyArray_DescrFromType(type_number)}")
    return cnp.PyArray_DATA(array)


cdef inline Py_ssize_t count_records(cnp.ndarray records, Py_ssize_t row_bytes) except -1:
    """The number of rows in a contiguous `uint8[..., row_bytes]`."""
    if (
        records is None
        or cnp.PyArray_TYPE(records) != cnp.NPY_UINT8
        or not cnp.PyArray_IS_C_CONTIGUOUS(records)
        or cnp.PyArray_NDIM(records) < 1
        or cnp.PyArray_DIM(records, cnp.PyArray_NDIM(records) - 1) != row_bytes
        or row_bytes < 1
    ):
        raise ValueError(f"expected contiguous records of {row_bytes} bytes")
    return cnp.PyArray_SIZE(records) // row_bytes


cdef inline cnp.ndarray new_vector(Py_ssize_t size, int type_number):
    """Uninitialized."""
    cdef cnp.npy_intp length = size
    return cnp.PyArray_EMPTY(1, &length, type_number, 0)


cdef inline cnp.ndarray new_records(Py_ssize_t count, Py_ssize_t row_bytes):
    """Uninitialized `uint8[count, row_bytes]`."""
    cdef cnp.npy_intp[2] shape = [count, row_bytes]
    return cnp.PyArray_EMPTY(2, shape, cnp.NPY_UINT8, 0)


cdef inline const char *bytes_of(object record, Py_ssize_t row_bytes) except NULL:
    if type(record) is bytes and PyBytes_GET_SIZE(record) >= row_bytes:
        return PyBytes_AS_STRING(record)
    if type(record) is bytearray and PyByteArray_GET_SIZE(record) >= row_bytes:
        return PyByteArray_AS_STRING(record)
    raise ValueError(f"expected a record of {row_bytes} bytes")
