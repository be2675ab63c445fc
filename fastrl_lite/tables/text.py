"""The lines of a text file, which may be gzipped."""

import gzip
import zlib
from collections.abc import Iterator

from fastrl_lite.tables.base import DatasetError


def is_gzipped(path: str) -> bool:
    return path.lower().endswith(".gz")


def read_lines(path: str, max_length: int) -> Iterator[str]:
    """Each with its own line end."""
    opener = gzip.open if is_gzipped(path) else open
    number = 0
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            while line := file.readline(max_length + 1):
                number += 1
                if len(line) > max_length:
                    raise DatasetError(f"{path}, line {number}: it is past the limit of {max_length:,} characters")
                yield line
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise DatasetError(f"{path} cannot be read past line {number}, and may be cut short: {error}") from error
