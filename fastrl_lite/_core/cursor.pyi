from types import EllipsisType

from fastrl_lite._core.mapping import Mapping
from fastrl_lite.buffers.span import Span

CURSOR_BYTES: int

def empty_cursor() -> bytes:
    """The bytes of a new ring's cursor file."""

class Cursor:
    """A ring's cursor, in this process's memory or in a memory-mapped `file`.

    The mapping must reach one word past `CURSOR_BYTES`: that word is nonzero once the buffer is removed or replaced.

    The attributes are as of the last `read` or `write`. Both raise a `StorageError` if the file is damaged.
    """

    name: str
    capacity: int
    span: Span
    flushed_end: int
    """The rows below this key have been flushed to disk."""
    overwrite_limit: int
    """An append may overwrite flushed rows only if it ends by this key."""
    gamma: float | None
    is_retired: bool
    """Whether the file has grown by a byte, as it does when its buffer is removed or replaced."""
    rewinds: int
    """How often `end` was found to have gone back."""

    def __init__(self, span_type: type[Span], capacity: int, file: Mapping | None = None, name: str = ...) -> None: ...
    def read(self) -> Span:
        """`first`, `end`, `edits` and `log_end`. It is the same object for as long as no word changes."""

    def narrow(self, span: Span) -> None:
        """Make `read` return this smaller span, until the cursor next changes."""

    def write(
        self,
        first: int | None = None,
        end: int | None = None,
        edits: int | None = None,
        log_end: int | None = None,
        *,
        flushed_end: int | None = None,
        overwrite_limit: int | None = None,
        gamma: float | EllipsisType | None = ...,
    ) -> None:
        """Change the given words, `end` last. Only one writer may do so at a time."""
