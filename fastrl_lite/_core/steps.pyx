"""What a `SimpleStep` holds, so that compiled loops can make steps and read them without calling Python."""

cdef extern from "Python.h":
    ctypedef struct PyTypeObject:
        object (*tp_new)(PyTypeObject *cls, object arguments, void *keywords)

cdef object step_class = StepRecord


cdef class StepRecord:
    @property
    def unpacked_fields(self):
        if self.unpacked is None:
            self.unpacked = {}
        return self.unpacked

    @unpacked_fields.setter
    def unpacked_fields(self, dict fields):
        self.unpacked = fields

    def to_record(self):
        cdef StepRecord step = packed(self)
        return step._schema, step._record


def set_step_class(cls):
    global step_class
    if StepRecord not in type.mro(cls):
        raise TypeError("the class of steps must derive from StepRecord")
    step_class = cls


cpdef StepRecord new_step(object schema, object record):
    cdef StepRecord step = <StepRecord>(<PyTypeObject *>StepRecord).tp_new(<PyTypeObject *>step_class, (), NULL)
    step._schema, step._record = schema, record
    return step


cpdef bint is_one_step(object item) noexcept:
    return type(item) is step_class and not (<StepRecord>item).is_collated


cpdef bint is_packed_step(object item) noexcept:
    return is_one_step(item) and (<StepRecord>item)._schema is not None and not (<StepRecord>item).unpacked


cpdef StepRecord packed(object step):
    if not isinstance(step, StepRecord):
        raise TypeError(f"expected a SimpleStep, not a {type(step).__name__}")
    if (<StepRecord>step)._schema is not None and not (<StepRecord>step).unpacked:
        return <StepRecord>step
    rows = step.to_rows()
    (record,) = rows.to_records()
    return new_step(rows.schema, record)
