"""Real child processes for tests. They are forked, which spares each the seconds that importing torch takes."""

import multiprocessing
from contextlib import contextmanager

FORK = multiprocessing.get_context("fork")


def start(function, *args):
    process = FORK.Process(target=function, args=args)
    process.start()
    return process


def kill(process):
    process.kill()
    process.join()


@contextmanager
def running(function, *args):
    """A child that is killed when the block ends."""
    process = start(function, *args)
    try:
        yield process
    finally:
        kill(process)


def run_together(*functions):
    """Release the functions at the same moment, each in a child, and wait for all to succeed."""
    barrier = FORK.Barrier(len(functions))
    children = [start(lambda function=function: (barrier.wait(), function())) for function in functions]
    for child in children:
        child.join(120)
    codes = [child.exitcode for child in children]
    for child in children:
        kill(child)
    assert codes == [0] * len(children)
