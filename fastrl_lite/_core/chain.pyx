"""The loop that drives a chain of pipes, and the Ctrl-C handler that waits for it."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

import _signal  # the `signal` module converts each handler to an enum, which is slow
from collections import deque

# Held in C, since a pass that is dropped at exit outlives the names of this module.
cdef object SIGINT = _signal.SIGINT, getsignal = _signal.getsignal, signal = _signal.signal
cdef object _END = object()
END = _END


cdef class Gate:
    cdef public Py_ssize_t depth
    cdef public bint may_force
    cdef public object pressed_at
    cdef public unsigned long main_thread
    cdef _Handler handler
    cdef bint restores_at_exit

    def __enter__(self) -> None:
        if self.in_main_thread():
            if not self.depth:
                self.restores_at_exit = self.install()
            self.depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.in_main_thread() and self.depth:
            self.depth -= 1
            if self.restores_at_exit:
                self.restore()
            self.settle(kind is KeyboardInterrupt)

    cpdef bint in_main_thread(self):
        return PyThread_get_thread_ident() == self.main_thread

    cdef bint install(self) except -1:
        self.pressed_at = None
        found = getsignal(SIGINT)
        if type(found) is _Handler:
            self.handler = found
        elif callable(found):  # or else Ctrl-C is ignored, or ends the process
            self.handler = _Handler(self, found)
            signal(SIGINT, self.handler)
            return True
        return False

    cpdef restore(self):
        if self.in_main_thread() and not self.depth:
            found = getsignal(SIGINT)
            if type(found) is _Handler:  # or else somebody has set their own since
                signal(SIGINT, (<_Handler>found).usual)

    cdef int settle(self, bint was_raised) except -1:
        if self.pressed_at is not None and not self.depth:
            if was_raised:
                self.pressed_at = None
            else:
                self.deliver()
        return 0

    cpdef deliver(self):
        if self.in_main_thread() and self.handler is not None:
            self.pressed_at = None
            self.handler.usual(SIGINT, None)


@cython.final
cdef class _Handler:
    cdef Gate gate
    cdef object usual

    def __cinit__(self, Gate gate not None, usual: object):
        self.gate, self.usual = gate, usual

    def __call__(self, number: int, frame: object) -> None:
        if self.gate.depth and self.gate.handler is self:
            self.gate.note_press(self.usual, frame)
        else:
            self.usual(number, frame)


cdef class ItemQueue:
    cdef readonly object ready
    cdef object append, popleft  # those of `ready`, which are slow to look up
    cdef public long long total, start, limit, taken
    cdef public bint is_drained, has_gap, is_running

    def __cinit__(self):
        self.ready, self.limit, self.is_drained = deque(), -1, True
        self.append, self.popleft = self.ready.append, self.ready.popleft


@cython.final
cdef class Claim:
    cdef public bint is_outdated


@cython.final
cdef class Link:
    cdef ItemQueue queue
    cdef object push, flush, poll, after_gap, as_list
    cdef bint retries

    def __cinit__(self, ItemQueue queue not None, push, flush, poll, after_gap, as_list, bint retries):
        self.queue, self.push, self.flush, self.poll = queue, push, flush, poll
        self.after_gap, self.as_list, self.retries = after_gap, as_list, retries

    cdef bint release(self, object items) except -1:
        if type(items) is not list and type(items) is not tuple:
            items = self.as_list(items)
        if not len(items):
            return False
        if len(items) == 1:
            self.queue.append(items[0])
        else:
            self.queue.ready.extend(items)
        return True


@cython.final
cdef class Chain:
    cdef Gate gate
    cdef ItemQueue first, last
    cdef object next_source_item
    cdef bint may_interrupt_source
    cdef tuple links
    cdef public Claim claim
    cdef public list pauses

    def __cinit__(self, Gate gate not None, ItemQueue first not None, next_item, bint may_interrupt, links):
        self.gate, self.first, self.last = gate, first, first
        self.next_source_item, self.may_interrupt_source = next_item, may_interrupt
        self.links = tuple(links)
        for link in self.links:
            if type(link) is not Link:
                raise TypeError(f"links must hold only Links, not a {type(link).__name__}")
            self.last = (<Link>link).queue

    cpdef next_item(self):
        if self.claim is not None and self.claim.is_outdated:
            raise RuntimeError(
                "another loop has begun to read this pipeline's list, so this one has lost its place. "
                "Build a pipeline for each loop, or share the items with fork"
            )
        if self.first.is_running:
            raise RuntimeError(
                "this pipeline is already making an item, for another thread or for a caller further up. "
                "Read it under a lock, or build a pipeline for each thread"
            )
        self.first.is_running = True
        try:
            return self.take_item()
        finally:
            self.first.is_running = False

    cdef leave(self):
        self.gate.restore()
        for pause in self.pauses or ():
            pause()

    cdef take_item(self):
        cdef Gate gate = self.gate
        cdef bint may_force = gate.may_force, has_item, was_interrupted = False
        if not gate.in_main_thread():
            has_item = self.fill(False, False)
        else:
            if not gate.depth:
                gate.install()
            gate.depth += 1
            gate.may_force = False
            try:
                has_item = self.fill(True, may_force and self.may_interrupt_source)
            except KeyboardInterrupt:
                was_interrupted = True
                raise
            finally:
                gate.may_force = may_force
                if gate.depth:  # a forked child starts from 0
                    gate.depth -= 1
                gate.settle(was_interrupted)  # the item is still in its queue
        if not has_item:
            return _END
        self.last.total += 1
        return self.last.popleft()

    cdef bint fill(self, bint in_main_thread, bint may_force) except -1:
        """Work until the last queue has an item. False at the end of the pass."""
        cdef Py_ssize_t end = len(self.links), at = end  # 0 is the source, and `links[at - 1]` a stage
        cdef Link link
        cdef ItemQueue queue
        cdef bint has_item, is_pushing = False
        try:
            while True:
                if at:
                    link = <Link>self.links[at - 1]
                    queue = link.queue
                else:
                    queue = self.first

                # Ask this pipe for an item. A stage that has none asks the pipe before it.
                has_item = queue.limit < 0 or queue.total - queue.start < queue.limit
                if has_item and at:
                    if queue.has_gap:
                        link.release(link.after_gap())
                        queue.has_gap = False
                    if not len(queue.ready) and (link.poll is None or not link.release(link.poll())):
                        at -= 1
                        continue
                elif has_item and not len(queue.ready):
                    has_item = self.read_source(in_main_thread and may_force)

                if not has_item:  # the end of the pass goes to the next stage that has something to flush
                    while at < end and (<Link>self.links[at]).queue.is_drained:
                        at += 1
                    if at == end:
                        return False
                    link = <Link>self.links[at]
                    at += 1
                    link.release(link.flush())
                    link.queue.is_drained = True
                elif at == end:
                    return True
                else:  # the item leaves its queue only once the next stage has taken it
                    link = <Link>self.links[at]
                    at += 1
                    link.queue.is_drained, is_pushing = False, True
                    link.release(link.push(queue.ready[0]))
                    is_pushing = False
                    queue.popleft()
                    queue.total += 1
                    link.queue.taken += 1
        except Exception as error:
            if is_pushing and not link.retries:  # pushing it again would most likely fail again
                queue.popleft()
                queue.total += 1
                link.queue.has_gap = True
            for later in self.links[at:]:
                (<Link>later).queue.has_gap = True
            if isinstance(error, StopIteration):  # the caller's loop would take it for the end
                raise RuntimeError("a pipe of this pipeline raised StopIteration") from error
            raise

    cdef bint read_source(self, bint may_force) except -1:
        cdef Gate gate = self.gate
        if may_force:
            gate.may_force = True
            if gate.pressed_at is not None:
                gate.check_overdue()
        item = self.next_source_item()
        if may_force:
            gate.may_force = False
        self.first.is_drained = item is _END
        if item is _END:
            return False
        self.first.append(item)
        return True


@cython.final
cdef class Pass:
    cdef object begin
    cdef Chain chain

    def __cinit__(self, begin: object):
        self.begin = begin

    def __iter__(self):
        return self

    def __next__(self):
        if self.chain is None:
            if self.begin is None:
                raise StopIteration
            self.chain = <Chain?>self.begin()
            if self.chain is None:
                raise TypeError("begin must return a Chain")
        cdef Chain chain = self.chain
        try:
            item = chain.next_item()
        except BaseException:
            chain.leave()
            raise
        if item is _END:
            self.close()
            raise StopIteration
        return item

    def close(self) -> None:
        cdef Chain chain = self.chain
        self.begin = self.chain = None
        if chain is not None:
            chain.leave()

    def __del__(self):
        self.close()
