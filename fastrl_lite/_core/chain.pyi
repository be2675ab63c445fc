from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Final, Self

END: Final[object]
"""What `next_item` gives at the end of a pass."""

class Gate:
    """Holds Ctrl-C back within `with`, and while a `Chain` works. `_interrupts.py` has the one instance.

    A subclass writes `note_press(usual_handler, frame)`, which gets each Ctrl-C that comes meanwhile, and
    `check_overdue()`, which a chain calls before it reads its source if one is waiting.
    """

    depth: int
    """How many such blocks and chains the main thread is in."""
    may_force: bool
    """Whether the main thread is at work that a Ctrl-C may cut short once it has waited too long."""
    pressed_at: float | None
    """The time of the Ctrl-C that is waiting."""
    main_thread: int

    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...
    def in_main_thread(self) -> bool: ...
    def deliver(self) -> None:
        """Call the handler that was there before ours."""

    def restore(self) -> None:
        """Put that handler back, unless a block or a chain is at work."""

class ItemQueue:
    """The items that one pipe has released and the next has not taken, and the loop's counters for that pipe."""

    @property
    def ready(self) -> deque[Any]: ...
    total: int
    """The items that have ever left the queue."""
    start: int
    """`total` as it was when this pass began."""
    limit: int
    """The most items in a pass, or -1."""
    taken: int
    """The items that have ever been pushed into the pipe."""
    is_drained: bool
    """Of a stage: nothing has been pushed since its last flush. Of a source: it last gave `END`."""
    has_gap: bool
    """An exception may have cost an item that was on its way to the pipe."""
    is_running: bool
    """Of a source: a chain that starts at it is in the middle of an item."""

class Claim:
    """One loop's hold on the lists that it reads, each of which has only one place."""

    is_outdated: bool
    """Whether another loop has begun to read one of them."""

class Link:
    """One stage's queue and hooks. `as_list` gets whatever a hook returns that is no list or tuple."""

    def __init__(
        self,
        queue: ItemQueue,
        push: Callable[[Any], object],
        flush: Callable[[], object],
        poll: Callable[[], object] | None,
        after_gap: Callable[[], object],
        as_list: Callable[[Any], list[object]],
        retries: bool,
    ) -> None: ...

class Chain:
    """A source and the stages after it. It holds no item, so any number of chains may share pipes.

    With `may_interrupt`, a Ctrl-C that has waited too long is raised inside the source. It never is inside a stage.
    """

    claim: Claim | None
    pauses: list[Callable[[], None]] | None  # called as a `Pass` over it ends, raises or is dropped

    def __init__(
        self, gate: Gate, first: ItemQueue, next_item: Callable[[], object], may_interrupt: bool, links: Iterable[Link]
    ) -> None: ...
    def next_item(self) -> object:
        """The last pipe's next item, or `END`. It pulls no more from the source than that needs.

        It is a `RuntimeError` if its claim is outdated, or if its source is running already.
        """

class Pass:
    """An iterator over the chain that `begin()` returns at the first item. It can go on after an exception.

    Our Ctrl-C handler stays installed until the pass ends, raises or is dropped, so an item costs no system call.
    """

    def __init__(self, begin: Callable[[], Chain]) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...
    def close(self) -> None: ...
