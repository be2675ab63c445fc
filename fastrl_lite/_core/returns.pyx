"""Sums of rewards along episodes: advantages, returns, and the running scale of returns."""

cimport cython
cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport int32_t, int64_t, uint8_t

from fastrl_lite._core.arrays cimport new_vector
from fastrl_lite._core.linking cimport NO_ROW, checked_row
from fastrl_lite._core.native cimport prefetch

cnp.import_array()

cdef enum:
    LOOK_AHEAD = 32  # rows


cdef Py_ssize_t one_length(columns) except -1:
    if len({len(column) for column in columns}) != 1:
        raise ValueError("the columns differ in length")
    return len(columns[0])


def sum_td_errors(
    const int32_t[::1] order not None,
    const int32_t[::1] following not None,
    const float[:] rewards not None,
    const float[:] discounts not None,
    const float[::1] values not None,
    const float[::1] end_values not None,
    const double[::1] rho not None,
    const double[::1] c not None,
    double gamma,
):
    cdef Py_ssize_t position, row, later, weight
    cdef Py_ssize_t count = one_length((order, following, rewards, discounts, values, end_values))
    cdef bint weights_vary = one_length((rho, c)) != 1
    if weights_vary:
        one_length((order, rho))
    cdef cnp.ndarray result = new_vector(count, cnp.NPY_FLOAT32)
    cdef float *sums = <float *>result.data
    cdef double next_value, next_sum, decay
    for position in reversed(range(count)):
        row = checked_row(order[position], count)
        prefetch(&rewards[max(row - LOOK_AHEAD, 0)])
        next_value = next_sum = 0
        decay = discounts[row]
        if decay != 0:  # past a terminal state nothing is read, since zero times infinity is NaN
            if following[row] == NO_ROW:
                next_value = end_values[row]
            else:
                later = checked_row(following[row], count)
                next_value, next_sum = values[later], sums[later]
        decay *= gamma
        weight = row if weights_vary else 0
        sums[row] = rho[weight] * (rewards[row] + decay * next_value - values[row]) + c[weight] * decay * next_sum
    return result


def sum_returns(
    const int32_t[::1] order not None,
    const int32_t[::1] following not None,
    const double[:] rewards not None,
    const double[:] discounts not None,
    const uint8_t[:] ends not None,
    double gamma,
):
    cdef Py_ssize_t position, row, later, count = one_length((order, following, rewards, discounts, ends))
    cdef cnp.ndarray result = new_vector(count, cnp.NPY_FLOAT64), is_whole = new_vector(count, cnp.NPY_BOOL)
    cdef double *sums = <double *>result.data
    for position in reversed(range(count)):
        row = checked_row(order[position], count)
        sums[row], is_whole.data[row] = rewards[row], ends[row] or discounts[row] == 0
        if following[row] != NO_ROW and discounts[row] != 0:
            later = checked_row(following[row], count)
            is_whole.data[row] = is_whole.data[later]
            if gamma != 0:  # zero times an infinite sum would be NaN
                sums[row] += gamma * discounts[row] * sums[later]
    return result, is_whole


@cython.boundscheck(True)
cpdef bint hold_record(dict episodes, key, schema, record) except -1:
    cdef list runs = episodes.get(key)
    if runs is None:
        episodes[key] = [(schema, [record])]
        return True
    cdef tuple run = runs[len(runs) - 1]
    if run[0] is schema:
        run[1].append(record)
    else:
        runs.append((schema, [record]))
    return False


def hold_records(
    dict episodes, const int64_t[:] env_id not None, const int64_t[:] episode_id not None, schema, records
):
    cdef tuple listed = tuple(records)
    cdef Py_ssize_t row
    begun = []
    for row in range(one_length((env_id, episode_id, listed))):
        key = env_id[row], episode_id[row]
        if hold_record(episodes, key, schema, listed[row]):
            begun.append(key)
    return begun


def scale_rewards(
    const int32_t[:] episodes not None,
    const double[:] rewards not None,
    double[::1] returns not None,
    double[::1] moments not None,
    double gamma,
    double least_variance,
):
    cdef Py_ssize_t row, episode, count = one_length((episodes, rewards))
    cdef cnp.ndarray result = new_vector(count, cnp.NPY_FLOAT64)
    cdef double seen, mean, variance, share, shift
    seen, mean, variance = moments
    for row in range(count):
        episode = checked_row(episodes[row], len(returns))
        returns[episode] = gamma * returns[episode] + rewards[row]
        seen += 1
        share, shift = 1 / seen, returns[episode] - mean
        mean += share * shift
        variance = (1 - share) * (variance + share * shift * shift)
        (<double *>result.data)[row] = rewards[row] / sqrt(variance + least_variance)
    moments[0], moments[1], moments[2] = seen, mean, variance
    return result
