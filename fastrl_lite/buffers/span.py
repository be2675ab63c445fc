"""The state of a ring at one moment."""

import functools
from typing import NamedTuple

MAX_CAPACITY = 2**48


class Span(NamedTuple):
    """The ring holds the rows whose keys run from `first` up to `end`. Key `k` lies in slot `k % capacity`."""

    first: int = 0
    end: int = 0
    edits: int = 0  # it rises with each assignment
    log_end: int = 0  # where the next frame goes


make_span = functools.partial(tuple.__new__, Span)  # from a tuple of all four, in half the time of `Span(...)`
