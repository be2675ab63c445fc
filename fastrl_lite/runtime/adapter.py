"""The base of every node that answers for a pipe that is not ours."""

import inspect
import warnings
from typing import Generic, Protocol, TypeVar, runtime_checkable

from torch.utils.data import DataLoader

from fastrl_lite.datapipes import iter as pipes
from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.datapipes.graph import sources
from fastrl_lite.datapipes.workarounds import DemuxHub, ForkHub, iterator_number
from fastrl_lite.runtime import plain
from fastrl_lite.runtime.held import CONTAINERS, duplication_error, find_rows, not_from_arguments
from fastrl_lite.runtime.node import Description, Node, State

Wrapped = TypeVar("Wrapped")

# Pipes whose attributes are known to be settings. A user's might be state, which changes as it runs.
_WITH_SETTINGS = (pipes.Batcher, pipes.UnBatcher, pipes.Shuffler, pipes.Header, pipes.Cycler, ForkHub, DemuxHub)


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> object: ...


class Adapter(Node, Generic[Wrapped]):
    def __init__(self, pipe: Wrapped) -> None:
        super().__init__()
        self.pipe = pipe

    def describe(self) -> list[Description]:
        return [describe_foreign(self.pipe)]


def describe_foreign(pipe: object) -> Description:
    settings: dict[str, object] = {}
    if type(pipe) in _WITH_SETTINGS:
        parameters = inspect.signature(type(pipe).__init__).parameters
        settings = {name: value for name, value in vars(pipe).items() if name in parameters}
        settings.pop("source_datapipe", None)
    elif isinstance(pipe, DataLoader):
        settings = {"batch_size": pipe.batch_size, "num_workers": pipe.num_workers}
    return {"pipe": pipe_name(pipe), "settings": plain.settings_among(settings)}


def refuse_held_rows(pipe: object) -> None:
    """A user's pipe cannot say which rows it holds, so rows that it has put in its attributes count as held."""
    has_run = iterator_number(pipe) is not None
    is_users = not type(pipe).__module__.startswith(("torch.", "fastrl_lite."))
    if not (has_run and is_users and sources(pipe)):
        return
    for name, value in not_from_arguments(pipe, vars(pipe)).items():
        if not any(True for _ in find_rows(value)):
            continue
        if isinstance(value, CONTAINERS):
            raise duplication_error(pipe_name(pipe), "make it a Stage with a keep_share(shard) method")
        # One row alone is more often the last that was given.
        warnings.warn(f"if {pipe_name(pipe)}.{name} is yet to be given, each worker will give it", stacklevel=2)
