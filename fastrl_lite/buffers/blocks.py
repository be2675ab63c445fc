"""The size of the chunks in which rows are streamed, which bounds memory."""

CHUNK_BYTES = 8 << 20


def rows_in_chunk(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // max(1, row_bytes))
