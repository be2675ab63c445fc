"""Packing a rollout into rows with one call of a kernel, since a short rollout pays for each call at every step."""

import math
import os

import numpy as np

from fastrl_lite.data.cells import TEXT, blank
from fastrl_lite.data.kernels import kernel, shared_with_kernels
from fastrl_lite.data.raw_memory import array_in, copy_span, table_of
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.envs.ledger import SCALARS, record_step

TERMINATED, TRUNCATED, IS_FILLER = range(3)  # the first axis of a rollout's flags
_OFFSET, _WIDTH, _IS_STATE = range(3)  # what the kernel is told of each leaf
_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)


class PackingPlan:
    """Where the values of a rollout's `[call, env, ...]` arrays go in a record. It is good in one process only."""

    def __init__(
        self,
        schema: Schema,
        arrays: dict[Leaf, np.ndarray],
        reward: np.ndarray,
        flags: np.ndarray,
        ledgers: np.ndarray,
    ) -> None:
        self._schema, self._flags = schema, flags
        self._cells = {leaf: array for leaf, array in arrays.items() if leaf.varies}  # which no kernel can move
        arrays = {leaf: array for leaf, array in arrays.items() if not leaf.varies}
        self._arrays = [array.reshape(-1).view(np.uint8).data for array in arrays.values()]  # kept alive for the table
        offsets = dict(zip(schema.leaves, schema.offsets))
        leaves = np.array([(offsets[leaf], leaf.nbytes, leaf.path[0] == "state") for leaf in arrays], np.int64)
        leaves = leaves.reshape(len(arrays), 3)
        scalar_offsets = np.array([offsets[leaf] for leaf in SCALARS], np.int64)
        self._sources = table_of(self._arrays), leaves, scalar_offsets, reward, flags, ledgers, os.getpid()
        self._envs = len(ledgers)

    def pack(self, calls: int, terminate_on_truncation: bool) -> tuple[Rows, bool]:
        """The rows of the first `calls` calls, and whether float32 has turned a reward into infinity.

        It moves the ledgers on, clears the flags, and makes the states after those calls the first.
        """
        records = np.empty((calls * self._envs, self._schema.row_bytes), np.uint8)
        floats, integers = records.view(_FLOAT32), records.view(_INT64)
        is_row = ~self._flags[IS_FILLER, :calls] if self._cells else None
        count, has_overflowed = _pack(*self._sources, calls, terminate_on_truncation, records, floats, integers)
        rows = Rows(self._schema, records if count == len(records) else records[:count])
        if is_row is not None:
            self._move_cells(rows, is_row)
        return rows, has_overflowed

    def _move_cells(self, rows: Rows, is_row: np.ndarray) -> None:
        calls = len(is_row)
        rows.cells = blank((len(rows), self._schema.cell_count), TEXT)
        for leaf, array in self._cells.items():
            rows.fill_leaf(self._schema.positions[leaf.path], array[:calls][is_row])
        for leaf, array in self._cells.items():
            if leaf.path[0] == "state":
                array[0] = array[calls]


@kernel
def _pack(
    table: np.ndarray,
    leaves: np.ndarray,
    offsets: np.ndarray,
    reward: np.ndarray,
    flags: np.ndarray,
    ledgers: np.ndarray,
    process: int,
    calls: int,
    terminate_on_truncation: bool,
    records: np.ndarray,
    floats: np.ndarray,
    integers: np.ndarray,
) -> tuple[int, bool]:
    """`offsets` are those of `SCALARS`. `floats` and `integers` are the records again, seen as those types."""
    at_reward, at_total, at_discount = offsets[0] >> 2, offsets[1] >> 2, offsets[4] >> 2
    at_terminated, at_truncated = offsets[2], offsets[3]
    at_env, at_process, at_step = offsets[5] >> 3, offsets[6] >> 3, offsets[7] >> 3
    at_next, at_episode, at_id = offsets[8] >> 3, offsets[9] >> 3, offsets[10] >> 3
    envs = len(ledgers)
    row = 0
    has_overflowed = False
    for call in range(calls):
        first_row = row
        for env in range(envs):
            if flags[IS_FILLER, call, env]:
                continue
            integers[row, integers.shape[1] - 1] = 0  # the padding
            (
                floats[row, at_reward],
                floats[row, at_total],
                records[row, at_terminated],
                records[row, at_truncated],
                floats[row, at_discount],
                integers[row, at_env],
                integers[row, at_process],
                integers[row, at_step],
                integers[row, at_next],
                integers[row, at_episode],
                integers[row, at_id],
            ) = record_step(
                ledgers[env],
                reward[call, env],
                flags[TERMINATED, call, env],
                flags[TRUNCATED, call, env],
                terminate_on_truncation,
                process,
            )
            if math.isinf(floats[row, at_reward]) or math.isinf(floats[row, at_total]):
                has_overflowed |= math.isfinite(ledgers[env].total_reward)
            row += 1
        # Call by call, so that these records are still in the nearest cache.
        _copy_leaves(table, leaves, flags, call, records, first_row)
    _start_next_rollout(table, leaves, flags, calls)
    return row, has_overflowed


@shared_with_kernels
def _copy_leaves(
    table: np.ndarray, leaves: np.ndarray, flags: np.ndarray, call: int, records: np.ndarray, first_row: int
) -> None:
    """Put one call's values that are no filler into the records from `first_row` on."""
    envs, row_bytes = flags.shape[2], records.shape[1]
    for leaf in range(len(leaves)):
        source, width = array_in(table, leaf), leaves[leaf, _WIDTH]
        offset = first_row * row_bytes + leaves[leaf, _OFFSET]
        for env in range(envs):
            if flags[IS_FILLER, call, env]:
                continue
            start = (call * envs + env) * width
            if 8 <= width <= 16:  # two copies of a fixed size, which may overlap, need no call of memcpy
                copy_span(records, offset, source, start, 8)
                copy_span(records, offset + width - 8, source, start + width - 8, 8)
            else:
                copy_span(records, offset, source, start, width)
            offset += row_bytes


@shared_with_kernels
def _start_next_rollout(table: np.ndarray, leaves: np.ndarray, flags: np.ndarray, calls: int) -> None:
    envs = flags.shape[2]
    for leaf in range(len(leaves)):
        if leaves[leaf, _IS_STATE]:
            states, call_bytes = array_in(table, leaf), envs * leaves[leaf, _WIDTH]
            copy_span(states, 0, states, calls * call_bytes, call_bytes)
    for env in range(envs):
        flags[IS_FILLER, 0, env] = flags[IS_FILLER, calls, env]
    for call in range(calls):
        for env in range(envs):
            flags[TERMINATED, call, env] = flags[TRUNCATED, call, env] = flags[IS_FILLER, call + 1, env] = False
