"""Packing values into a record, and copying a field out of records."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.dict cimport PyDict_GetItemWithError
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from libc.limits cimport LLONG_MAX, LLONG_MIN
from libc.math cimport isinf
from libc.string cimport memcmp, memcpy, memset

from fastrl_lite._core.arrays cimport bytes_of, count_records
from fastrl_lite._core.native cimport copy_bytes

import numpy as np
import torch

cnp.import_array()

cdef object Tensor = torch.Tensor, float64 = np.float64, integer = np.integer

cdef enum:
    MAX_AXES = 32


@cython.final
cdef class Field:
    def __cinit__(self, cnp.dtype dtype not None, tuple shape not None, Py_ssize_t offset, Py_ssize_t row_bytes):
        if dtype.kind not in b"biufc" or not dtype.isnative or len(shape) > MAX_AXES // 2:
            raise ValueError(f"a field cannot be {dtype} of shape {shape}")
        self.blank = np.broadcast_to(np.zeros((), dtype), shape)
        self.dtype, self.kind = dtype, dtype.kind
        self.offset, self.size, self.row_bytes = offset, self.blank.nbytes, row_bytes
        if offset < 0 or row_bytes < 1 or self.size > row_bytes - offset:
            raise ValueError("a field must lie within its record")
        if self.kind == "i" or self.kind == "u":
            self.lowest, self.highest = np.iinfo(dtype).min, min(np.iinfo(dtype).max, LLONG_MAX)
        elif self.kind == "f":
            self.lowest, self.highest = -(1 << 24), 1 << 24
        elif self.kind == "b":
            self.lowest, self.highest = 0, 1
        else:
            self.lowest, self.highest = LLONG_MAX, LLONG_MIN

    def column(self, cnp.ndarray records):
        count_records(records, self.row_bytes)
        if records.ndim > MAX_AXES // 2:
            raise ValueError("these records have too many axes")
        return self.gather(records.data, records.ndim - 1, records.shape)

    def value(self, record):
        return self.gather(bytes_of(record, self.row_bytes), 0, NULL)

    cdef cnp.ndarray gather(self, const char *records, int axes, const cnp.npy_intp *shape):
        cdef cnp.npy_intp[MAX_AXES] column_shape
        cdef Py_ssize_t axis, row, rows = 1, size = self.size, stride = self.row_bytes
        for axis in range(axes):
            column_shape[axis] = shape[axis]
            rows *= shape[axis]
        for axis in range(self.blank.ndim):
            column_shape[axes + axis] = self.blank.shape[axis]
        cdef cnp.ndarray column = cnp.PyArray_EMPTY(axes + self.blank.ndim, column_shape, self.dtype.type_num, 0)
        cdef char *target = column.data
        records += self.offset
        if size == 4:  # a constant size makes each copy one instruction
            for row in range(rows):
                memcpy(target + row * 4, records + row * stride, 4)
        elif size == 8:
            for row in range(rows):
                memcpy(target + row * 8, records + row * stride, 8)
        else:
            for row in range(rows):
                copy_bytes(target + row * size, records + row * stride, size)
        return column

    cdef int write(self, object value, char *record) except -1:
        """1 if it was written, and 0 if it needs a conversion or a closer check."""
        cdef char *place = record + self.offset
        cdef int has_overflowed
        cdef long long number
        if cnp.PyArray_CheckExact(value):
            return self.write_array(<cnp.ndarray>value, place)
        if type(value) is Tensor:
            try:
                value = value.numpy()
            except (RuntimeError, TypeError):  # it has a gradient, another device or a dtype that NumPy lacks
                return False
            return self.write_array(<cnp.ndarray?>value, place)
        if self.blank.ndim:
            return False
        if type(value) is float or type(value) is float64:
            return self.write_float(value, place)
        if type(value) is <object>self.dtype.typeobj:
            cnp.PyArray_ScalarAsCtype(value, place)
            return True
        if type(value) is int or type(value) is bool or isinstance(value, integer):
            number = PyLong_AsLongLongAndOverflow(value, &has_overflowed)
            return not has_overflowed and self.write_integer(number, place)
        return False

    cdef bint write_array(self, cnp.ndarray array, char *place) except -1:
        if not (
            (array.descr is self.dtype or cnp.PyArray_EquivTypes(array.descr, self.dtype))
            and array.ndim == self.blank.ndim
            and (not array.ndim or memcmp(array.shape, self.blank.shape, array.ndim * sizeof(cnp.npy_intp)) == 0)
        ):
            return False
        if not cnp.PyArray_IS_C_CONTIGUOUS(array):
            array = cnp.PyArray_GETCONTIGUOUS(array)
        copy_bytes(place, array.data, self.size)
        return True

    cdef bint write_float(self, double number, char *place) noexcept:
        cdef float narrow = <float>number
        if self.kind == "f" and self.size == 8:
            memcpy(place, &number, 8)
        elif self.kind == "f" and self.size == 4 and (isinf(number) or not isinf(narrow)):
            memcpy(place, &narrow, 4)
        else:
            return False
        return True

    cdef bint write_integer(self, long long number, char *place) noexcept:
        if not self.lowest <= number <= self.highest:
            return False
        if self.kind == "f":
            return self.write_float(<double>number, place)
        memcpy(place, &number, min(self.size, 8))  # little-endian
        return True


@cython.final
cdef class Packer:
    def __cinit__(self, dict tree not None, Py_ssize_t row_bytes):
        if row_bytes < 1:
            raise ValueError(f"a record cannot have {row_bytes} bytes")
        self.tree, self.row_bytes = freeze(tree, row_bytes, MAX_AXES), row_bytes

    def pack(self, row):
        cdef bytes record = PyBytes_FromStringAndSize(NULL, self.row_bytes)
        return record if self.pack_into(row, PyBytes_AS_STRING(record)) else None

    cdef int pack_into(self, object row, char *record) except -1:
        cdef Py_ssize_t padding = min(8, self.row_bytes)
        memset(record + self.row_bytes - padding, 0, padding)
        return pack_tree(self.tree, row, record)


cdef freeze(object tree, Py_ssize_t row_bytes, int depth):
    """A private copy, in which each dict is a list of its items."""
    if depth and type(tree) is dict:
        return [(name, freeze(part, row_bytes, depth - 1)) for name, part in tree.items()]
    if depth and type(tree) is tuple:
        return tuple([freeze(part, row_bytes, depth - 1) for part in tree])
    if tree is None or (type(tree) is Field and tree.row_bytes == row_bytes):
        return tree
    raise ValueError("expected dicts and tuples of the fields of one record")


cdef int pack_tree(object tree, object values, char *record) except -1:
    cdef PyObject *value
    cdef tuple item
    if type(tree) is Field:
        return (<Field>tree).write(values, record)
    if type(tree) is list and type(values) is dict and len(<dict>values) == len(<list>tree):
        for item in <list>tree:
            value = PyDict_GetItemWithError(values, item[0])
            if value is NULL:
                return False
            held = <object>value
            if not pack_tree(item[1], held, record):
                return False
        return True
    if type(tree) is tuple and type(values) is tuple and len(<tuple>values) == len(<tuple>tree):
        for part, held in zip(<tuple>tree, <tuple>values):
            if not pack_tree(part, held, record):
                return False
        return True
    return False


@cython.binding(False)  # a builtin function, which torch.compile calls where it would trace any other
def unpack_batch(batch):
    return unpack_fields(batch, batch.packed_rows.schema)


@cython.binding(False)
def unpack_step(step):
    return unpack_fields(step, step._schema)


cdef dict unpack_fields(rows, schema):
    unpacked = rows.unpacked_fields
    names = {**schema.fields, **unpacked}
    return {name: unpacked[name] if name in unpacked else rows[name] for name in names}
