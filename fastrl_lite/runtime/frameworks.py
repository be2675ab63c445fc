"""What torch's DataLoader, Lightning and torchdata are doing when they call us.

They tell a dataset nothing, and yet a checkpoint or a copy can be wrong by what they do. So we read it off the stack.
"""

import math
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from fastrl_lite.runtime.plain import Stateful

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
            loop = variables["self"]  # its `restarting` is false after an epoch's end, but older releases have no other
            return hasattr(loop, "epoch_loop") and getattr(loop, "is_resuming", loop.restarting)
        if name == "reset" and "initial_state" in variables:
            return variables["initial_state"] is not None
    # torchdata's StatefulDataLoader would rerun the pipe, sinks included, and drop as many items as it had taken.
    for frame in _callers(("torch.utils.data.", "torchdata.stateful_dataloader.")):
        name = frame.f_code.co_name
        if name == "load_state_dict" or (name == "_worker_loop" and frame.f_locals.get("worker_state") is not None):
            return True
    return False


class LightningResume(NamedTuple):
    """What a loader must know when Lightning resumes from the end of an epoch, as its default checkpoints do."""

    skipped_state: dict[str, Any]  # with `max_epochs`, Lightning saves the loader's state and does not load it
    is_closing_epoch: bool  # with `max_steps`, it first asks for the rest of the epoch that had ended
    had_last_batch: bool


def find_lightning_resume(loader: object) -> LightningResume | None:
    """If the caller of `iter` is Lightning, setting up its training data."""
    for frame in _callers(_LIGHTNING):
        if frame.f_code.co_name == "setup_data" and hasattr(loop := frame.f_locals["self"], "epoch_loop"):
            states, skipped = loop._combined_loader_states_to_load, {}  # noqa: SLF001
            stateful = [each for each in loop._combined_loader.flattened if isinstance(each, Stateful)]  # noqa: SLF001
            if len(states) == len(stateful) and loader in stateful:
                at = stateful.index(loader)
                skipped, states[at] = states[at], {}  # only once, since it may set up again at a later epoch
            epochs = loop.epoch_progress.total
            is_closing = loop.restarting and epochs.started == epochs.processed > epochs.completed
            return LightningResume(skipped, is_closing, loop.epoch_loop.batch_progress.is_last_batch)
    return None


def is_called_by_lightning() -> bool:
    return any(_callers(_LIGHTNING))


def find_lightning_epoch() -> float | None:
    """The batches that Lightning takes in an epoch. If it does not know, it is infinite, and it fetches one ahead."""
    for frame in _callers(_LIGHTNING):
        if hasattr(fetcher := frame.f_locals.get("self"), "prefetch_batches"):
            return math.inf if fetcher.length is None else fetcher.length  # type: ignore[union-attr]
    return None
