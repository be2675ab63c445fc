import numpy as np

def find_distinct(
    records: np.ndarray, row_bytes: int, offsets: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For the frames at these offsets in each record: which distinct frame each is, as `int64[rows, frames]`.

    The second array has a line for each distinct frame: its start among the bytes of all records, its size, and its
    CRC-32C.
    """
