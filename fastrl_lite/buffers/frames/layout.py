"""Which leaves of a row are stacks of frames, and where those frames and their references lie."""

import numpy as np

from fastrl_lite.data.schema import Leaf, Schema

_SMALLEST_FRAME = 64  # bytes; a smaller one saves little beside its reference
REFERENCE_BYTES = 8


class FrameLayout:
    """The arrays have an entry for each frame of a row, stack after stack."""

    def __init__(self, schema: Schema) -> None:
        self.stored_schema = stored_schema(schema)
        self.stacks = {position: schema.leaves[position] for position in _stack_positions(schema)}
        self.fields = {leaf.path[0] for leaf in self.stacks.values()}
        sizes, row_offsets, reference_words = [], [], []
        for position, leaf in self.stacks.items():
            first_word = self.stored_schema.offsets[position] // REFERENCE_BYTES
            for frame in range(leaf.shape[0]):
                sizes.append(_frame_bytes(leaf))
                row_offsets.append(schema.offsets[position] + frame * _frame_bytes(leaf))
                reference_words.append(first_word + frame)
        self.sizes = np.array(sizes)
        self.row_offsets = np.array(row_offsets)  # in bytes, within a row as it is given
        self.reference_words = np.array(reference_words)  # within a stored record, seen as int64
        self.depths = np.array([leaf.shape[0] for leaf in self.stacks.values()])  # of each stack
        self.bytes_a_row = sum(sizes)


def stored_schema(schema: Schema) -> Schema:
    """`schema` with an int64 reference in place of each frame."""
    leaves = list(schema.leaves)
    for position in _stack_positions(schema):
        stack = leaves[position]
        leaves[position] = Leaf(stack.path, "int64", stack.shape[:1])
    return Schema.of(leaves)


def _stack_positions(schema: Schema) -> list[int]:
    sizes = {
        position: _frame_bytes(leaf)
        for position, leaf in enumerate(schema.leaves)
        if leaf.path[0] in ("state", "next_state") and leaf.shape and leaf.nbytes and not leaf.varies
    }
    if not sizes:
        raise ValueError("frames needs rows whose 'state' is a stack, with the frames on its first axis")
    smallest = min(_SMALLEST_FRAME, max(sizes.values()))  # so that the largest always count
    return [position for position, size in sizes.items() if size >= smallest]


def _frame_bytes(stack: Leaf) -> int:
    return stack.nbytes // stack.shape[0]
