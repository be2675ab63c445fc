"""A policy whose weights follow the learner's into every worker."""

import copy
import errno
import multiprocessing.context
import os
import pickle
import threading
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol

import cloudpickle
import torch

from fastrl_lite._process import after_fork, scratch_directory
from fastrl_lite.agents.calling import WithExtras, call, split_extras, step_parameter, takes_memory
from fastrl_lite.agents.weights import Weights, copy_module, decode_weights, encode_weights
from fastrl_lite.data import StepBatch
from fastrl_lite.data.tree import Tree
from fastrl_lite.errors import StorageError
from fastrl_lite.runtime.pipe import State


class Channel(Protocol):
    """Where a copy of a policy gets published weights."""

    def newer_than(self, serial: int) -> tuple[int, bytes] | None:
        """The last publication and its serial number, unless that number is `serial`."""


# Set while a pipeline is pickled for other machines, which is the only way to find a policy inside a closure.
# It is given the channel that the policy listens to here, and returns the one for the copy.
channel_for_copies: ContextVar[Callable[[Channel], Channel]] = ContextVar("channel_for_copies")


class _FileChannel:
    """A file in shared memory, replaced whole, so that no reader sees half of a publication."""

    def __init__(self, path: Path) -> None:
        self.path = str(path)

    def send(self, serial: int, pieces: list[bytes | memoryview]) -> None:
        draft = Path(self.path + ".new")
        try:
            with open(draft, "wb") as file:
                file.writelines([serial.to_bytes(8, "little"), *pieces])
            os.replace(draft, self.path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            advice = ""
            if error.errno == errno.ENOSPC:
                megabytes = 2 * sum(map(len, pieces)) // 10**6 + 1
                advice = (
                    f". Shared memory must have room for two copies of the weights, {megabytes} MB. Raise its size "
                    "with `docker run --shm-size`, or `mount -o remount,size=... /dev/shm`"
                )
            raise StorageError(f"cannot publish weights in {self.path}: {error.strerror}{advice}") from error

    def newer_than(self, serial: int) -> tuple[int, bytes] | None:
        try:
            with open(self.path, "rb", buffering=0) as file:
                found = int.from_bytes(file.read(8), "little")
                return None if found == serial else (found, file.readall())
        except FileNotFoundError:
            raise StorageError("the SyncedPolicy that published to this copy is gone; keep it alive") from None


class SyncedPolicy:
    """An agent that acts on the weights that `module` had at the last `publish()`, here and in every worker.

    It acts with a copy of the module on the CPU, and its rows carry `model_version`. Weights pass through shared
    memory, which needs room for two copies of them.

    Args:
        module: The learner's policy, on any device.
        training: Act in training mode, as layers that explore by noise need. By default it acts in eval mode.
    """

    follows_the_learner = True  # so its copies in workers do not go stale

    def __init__(self, module: torch.nn.Module, *, training: bool = False) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not a {type(module).__name__}")
        self.module = module
        self._acting = copy_module(module).cpu().requires_grad_(False)
        self._acting.train(bool(training))
        self._module_step_parameter = step_parameter(module)
        self._outbox: _FileChannel = _FileChannel(scratch_directory(self)[0] / "weights")
        self._channel: Channel = self._outbox
        self._version, self._serial, self._acting_serial = 0, 0, -1
        self._publisher: int | None = os.getpid()
        self._make_lock()
        after_fork(self, SyncedPolicy._make_lock)
        self._send(module.state_dict(), 0)

    @property
    def model_version(self) -> int:
        """The version of the published weights: 0 at first, and one more at each `publish()`."""
        return self._version

    def publish(self) -> int:
        """Send the module's present weights to every copy of this policy, and return their version."""
        with self._lock:
            self._check_publisher()
            self._send(self.module.state_dict(), self._version + 1)
            return self._version

    def state_dict(self) -> State:
        """Return the published weights and their version, for a checkpoint."""
        with self._lock:
            self._load_newest()
            weights = copy.deepcopy(self._acting.state_dict())
            publication = self._channel.newer_than(-1) if self._acting.training else None
            if publication is not None:  # acting has moved buffers on since then, such as a batch norm's
                weights.update(decode_weights(publication[1])[0])
            return {"weights": weights, "model_version": self._version}

    def load_state_dict(self, state: State) -> None:
        """Publish the weights in `state`, from `state_dict`, under their saved version. The module is left alone."""
        with self._lock:
            self._check_publisher()
            self._acting.load_state_dict(state["weights"])
            self._send(state["weights"], state["model_version"])

    def __call__(
        self, observation: Tree, step: StepBatch | None = None, *, memory: Tree = None
    ) -> tuple[Tree, dict[str, Tree]]:
        with self._lock, torch.no_grad():
            self._load_newest()
            answer = call(self._acting, self._module_step_parameter, observation, step, memory)
            actions, extras = split_extras(answer)
            return WithExtras((actions, {**extras, "model_version": self._version}))

    def step_parameter(self) -> int | None:
        """The position of `step` in a call of this policy, or None if the module does not take it."""
        return None if self._module_step_parameter is None else 1

    def takes_memory(self) -> bool:
        """Whether the module has a parameter named `memory`."""
        return takes_memory(self._acting)

    def __repr__(self) -> str:
        return f"SyncedPolicy({type(self._acting).__name__}, model_version={self._version})"

    def __getstate__(self) -> dict[str, object]:
        # The learner's module stays behind: it may be on a GPU, or in the middle of an update.
        state = vars(self) | dict.fromkeys(["module", "_publisher", "_lock"]) | {"_acting_serial": -1}
        if multiprocessing.context.get_spawning_popen() is not None:
            state["_acting"] = cloudpickle.dumps(self._acting)  # or torch would share its tensors between processes
        channel_for = channel_for_copies.get(None)
        return state if channel_for is None else state | {"_outbox": None, "_channel": channel_for(self._channel)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if isinstance(acting := state["_acting"], bytes):
            self._acting = pickle.loads(acting)
        self._make_lock()
        after_fork(self, SyncedPolicy._make_lock)

    def _make_lock(self) -> None:
        self._lock = threading.RLock()

    def _check_publisher(self) -> None:
        if self._publisher != os.getpid():
            raise RuntimeError("only the SyncedPolicy that was built can publish, not a copy of it in a worker")

    def _send(self, weights: Weights, version: int) -> None:
        self._outbox.send(self._serial + 1, encode_weights(weights, version))
        self._version, self._serial = version, self._serial + 1

    def _load_newest(self) -> None:
        publication = self._channel.newer_than(self._acting_serial)
        if publication is None:
            return
        serial, encoded = publication
        weights, version = decode_weights(encoded)
        self._acting.load_state_dict(weights)
        self._version, self._acting_serial = version, serial
