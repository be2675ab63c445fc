cdef class StepRecord:
    cdef public object _schema, _record, _gamma
    cdef public bint is_collated
    cdef dict unpacked  # None until it is first needed


cpdef StepRecord new_step(object schema, object record)
cpdef bint is_one_step(object item) noexcept
cpdef bint is_packed_step(object item) noexcept
cpdef StepRecord packed(object step)
