"""How much is held at a time while rows are streamed."""

CHUNK_BYTES = 8 << 20


def rows_in_chunk(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // max(1, row_bytes))
