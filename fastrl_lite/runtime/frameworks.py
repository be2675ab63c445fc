"""What torch's DataLoader, Lightning and torchdata.nodes are doing when they call us.

They tell a dataset nothing, and yet a checkpoint or a copy can be wrong by what they do. So we read it off the stack.
"""

import math
import sys
from collections.abc import Iterator
from types import FrameType

from torch.utils.data import DataLoader

_LIGHTNING = ("lightning.", "pytorch_lightning.")


def _callers(modules: tuple[str, ...], between: int = 0) -> Iterator[FrameType]:
    """The run of frames in these modules that called our method directly. So a pipe inside a pipeline finds none."""
    frame: FrameType | None = sys._getframe(3 + between)  # noqa: SLF001  (past this, the question, and the method)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(modules):
        yield frame
        frame = frame.f_back


def find_starting_dataloader() -> tuple[DataLoader, object] | None:
    """The plain DataLoader that is starting a pass, and its iterator, which owns the workers."""
    for frame in _callers(("torch.", "torchdata.", "dill."), between=1):
        if frame.f_code.co_name == "_reset" and isinstance(loader := frame.f_locals.get("loader"), DataLoader):
            return loader, frame.f_locals["self"]
    return None


def is_framework_resuming() -> bool:
    """Whether the caller of `iter` has just loaded a checkpoint, which it takes for that of the whole pipeline."""
    for frame in _callers((*_LIGHTNING, "torchdata.nodes.adapters")):
        name, variables = frame.f_code.co_name, frame.f_locals
        if name == "setup_data":
            return hasattr(variables["self"], "epoch_loop") and variables["self"].restarting
        if name == "reset" and "initial_state" in variables:
            return variables["initial_state"] is not None
    return False


def is_called_by_lightning() -> bool:
    return any(_callers(_LIGHTNING))


def find_lightning_epoch() -> float | None:
    """The batches that Lightning takes in an epoch. If it does not know, it is infinite, and it fetches one ahead."""
    for frame in _callers(_LIGHTNING):
        if hasattr(fetcher := frame.f_locals.get("self"), "prefetch_batches"):
            return math.inf if fetcher.length is None else fetcher.length  # type: ignore[union-attr]
    return None
