"""Which leaves of a row are stacks of frames, and where those frames, their references and their checksums lie."""

import functools
import itertools

import numpy as np

from fastrl_lite.buffers.segments import checksum_weights
from fastrl_lite.data.schema import Leaf, Schema

_SMALLEST_FRAME = 64  # bytes; a smaller one saves little beside its reference


class FrameLayout:
    """`sizes`, `row_offsets` and `reference_words` have an entry for each frame of a row, stack after stack."""

    def __init__(self, schema: Schema) -> None:
        self.stacks = {position: schema.leaves[position] for position in _stack_positions(schema)}
        self.fields = {leaf.path[0] for leaf in self.stacks.values()}
        references = {
            position: Leaf(leaf.path, "int64", (leaf.shape[0] + 1,)) for position, leaf in self.stacks.items()
        }
        self.stored_schema = Schema.of(references.get(position, leaf) for position, leaf in enumerate(schema.leaves))

        sizes, checksum_words = [], []
        row_offsets: list[int] = []
        reference_words: list[int] = []
        for position, leaf in self.stacks.items():
            depth, first_word = leaf.shape[0], self.stored_schema.offsets[position] // 8
            sizes += [_frame_bytes(leaf)] * depth
            row_offsets += range(schema.offsets[position], schema.offsets[position] + leaf.nbytes, _frame_bytes(leaf))
            reference_words += range(first_word, first_word + depth)
            checksum_words.append(first_word + depth)
        self.sizes = np.array(sizes)
        self.row_offsets = np.array(row_offsets)  # in bytes, within a row as it is given
        self.reference_words = np.array(reference_words)  # within a stored record, seen as int64
        self.checksum_words = np.array(checksum_words)  # the same, for each stack
        self.bytes_a_row = sum(sizes)

        bounds = itertools.accumulate((leaf.shape[0] for leaf in self.stacks.values()), initial=0)
        self.frames_of_stacks = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
        self._weights = np.zeros((len(sizes), len(self.stacks)), np.int64)
        for stack, frames in enumerate(self.frames_of_stacks):
            self._weights[frames, stack] = checksum_weights(frames.stop - frames.start)
        self.places_in_columns = functools.lru_cache(maxsize=4)(self._places_in_columns)

    def _places_in_columns(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The start and the size of each frame, as `[rows, frames]`, if each stack's column follows the one before."""
        sizes = np.tile(self.sizes, (rows, 1))
        starts, column_start = np.empty_like(sizes), 0
        for leaf, frames in zip(self.stacks.values(), self.frames_of_stacks):
            column = np.arange(0, rows * leaf.nbytes, _frame_bytes(leaf)).reshape(rows, leaf.shape[0])
            starts[:, frames] = column_start + column
            column_start += rows * leaf.nbytes
        return starts, sizes

    def checksums(self, crcs: np.ndarray) -> np.ndarray:
        """`[rows, stacks]`, from the CRC of each frame."""
        return crcs @ self._weights

    def segment_bytes(self, capacity: int, is_compressed: bool) -> int:
        """A full ring of ordinary rows comes to about 64 segments. References depend on this, so it is format."""
        largest_frame = int(self.sizes.max())
        new_bytes_a_row = max(largest_frame, self.bytes_a_row // 8)
        share = capacity * new_bytes_a_row // (512 if is_compressed else 64)
        return max(min(share, 1 << 30), 4096, self.largest_payload)

    @property
    def largest_payload(self) -> int:
        """Compression can make a frame larger. This leaves room for its length too."""
        largest_frame = int(self.sizes.max())
        return largest_frame + largest_frame // 128 + 64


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
