"""The state of a ring at one moment."""

from typing import NamedTuple

MAX_CAPACITY = 2**48
# What a change that leaves every row in its episode adds to the count of edits. Any other adds 1 or 2, so the
# remainder tells any handle whether its index of episodes still holds. It is twice a prime, so that no loop over a
# buffer of a round size adds up to it.
UPDATE_EDITS = 2 * 999_983


class Span(NamedTuple):
    """The ring holds the rows whose keys run from `first` up to `end`. Key `k` lies in slot `k % capacity`."""

    first: int = 0
    end: int = 0
    edits: int = 0  # it rises with each assignment or update
    log_end: int = 0  # where the next frame goes
