"""Finding the rows among what a pipe holds."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.tree import MAX_DEPTH
from fastrl_lite.episodes.windows import WindowBatch

CONTAINERS = (list, tuple, deque, set, frozenset, dict)


def find_rows(value: object, depth: int = MAX_DEPTH) -> Iterator[SimpleStep | StepBatch | WindowBatch]:
    """The steps, batches and windows in plain containers."""
    if isinstance(value, SimpleStep | StepBatch | WindowBatch):
        yield value
    elif isinstance(value, CONTAINERS) and depth:
        for part in value.values() if isinstance(value, dict) else value:
            yield from find_rows(part, depth - 1)


def count_steps(items: Iterable[object]) -> int:
    """How many env steps these items stand for. Windows overlap, so each counts as the step that it starts from."""
    count = 0
    for item in items:
        if isinstance(item, StepBatch | WindowBatch):
            count += len(item)
        else:
            count += count_steps(item) if isinstance(item, list) else 1
    return count


def not_from_arguments(owner: object, attributes: Mapping[str, object]) -> dict[str, object]:
    """An attribute that is named like a parameter of the constructor was given to the pipe, not gathered by it."""
    parameters = inspect.signature(type(owner).__init__).parameters
    return {name: value for name, value in attributes.items() if name not in parameters}


def duplication_error(name: str, remedy: str) -> ValueError:
    return ValueError(
        f"{name} holds items from before the workers started, and each worker would give them again. "
        f"Start the workers on a pipeline that has not run, or {remedy}."
    )
