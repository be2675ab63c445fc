"""A list of envs or games, divided among processes, as one group.

Each process runs an ordinary group over a slice of the list, on a rollout of one call. A call's arrays pass through
shared memory, and its text and infos are pickled. The agent, and all that makes rows, stay in the caller.
"""

import itertools
import mmap
import os
import random
import sys
import tempfile
import zlib
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from fastrl_lite._seeding import copy_seed
from fastrl_lite.envs.capture import PortableEnvs
from fastrl_lite.envs.factory import EnvOrFactory
from fastrl_lite.envs.fields import Spaces
from fastrl_lite.envs.groups.base import EnvGroup
from fastrl_lite.envs.groups.child import Child, call_all
from fastrl_lite.envs.groups.making import GroupOptions, make_group
from fastrl_lite.envs.groups.rollout import Rollout, put
from fastrl_lite.envs.handle import EnvHandle, EnvState
from fastrl_lite.envs.info_keys import Info, InfoKeys, RawInfo
from fastrl_lite.envs.plan import NEEDS_SINGLE_ENVS
from fastrl_lite.envs.vendors.simulators import as_vector_env
from fastrl_lite.runtime.pipe import State

_LOST = "the process that stepped some envs is gone, or serves another copy of the stepper, so they start new episodes"
_ALIGNMENT = 64

FirstCall = tuple[list[np.ndarray], list[Info], State]  # some columns' arrays and infos, and the info keys' leaves


class _Slice(NamedTuple):
    """The attributes of one process's group, which it sends to the caller."""

    size: int
    spaces: Spaces
    action_spaces: list[gym.Space]
    can_step_some: bool
    rollout_type: type[Rollout]
    game_of_seat: Sequence[int]
    agent_of_seat: Sequence[int]


class ProcessGroup(EnvGroup):
    """Envs in child processes. Call `open` before anything else. `prepare` is called on each env, in its process."""

    resets_by_stepping = False

    def __init__(
        self,
        sources: list[EnvOrFactory],
        processes: int,
        info_keys: InfoKeys,
        options: GroupOptions,
        prepare: Callable[[EnvHandle], None] | None,
    ) -> None:
        count = min(processes, len(sources))
        bounds = [len(sources) * number // count for number in range(count + 1)]
        self._envs = [range(*pair) for pair in itertools.pairwise(bounds)]  # of each process
        self._sources, self._info_keys, self._options, self._prepare = sources, info_keys, options, prepare
        self._by_envs: dict[range, Child] = {}
        self._memory = _open_memory()

    @property
    def has_stopped(self) -> bool:
        return not all(child.is_running for child in self._by_envs.values())

    def open(self, handles: dict[int, EnvHandle]) -> list[int]:
        """Start the processes that are not running, from these closed handles. Returns the envs that need a reset.

        Each handle that is used is replaced by the one to use if its process is lost.
        """
        missing = [envs for envs in self._envs if envs not in self._by_envs or not self._by_envs[envs].is_running]
        states = {env: handles[env].save() for envs in missing for env in envs}
        try:
            for envs in missing:
                self._by_envs[envs] = self._start(envs)
            self._children = [self._by_envs[envs] for envs in self._envs]
            requests = [("open", [states[env] for env in envs if env in states]) for envs in self._envs]
            self._join(call_all(self._children, requests))
        except BaseException:
            for envs in set(missing).intersection(self._by_envs):
                self._by_envs.pop(envs).stop()
            raise
        handles.update((env, EnvHandle(state.after_loss(_LOST))) for env, state in states.items())
        return [env for env, state in states.items() if state.captured is None]

    def _start(self, envs: range) -> Child:
        label = f"the process of env {envs[0]}" if len(envs) == 1 else f"the process of envs {envs[0]} to {envs[-1]}"
        sources = PortableEnvs(self._sources[envs.start : envs.stop])
        return Child(label, _Host, sources, self._info_keys, self._options, self._prepare, self._memory)

    def _join(self, slices: list[_Slice]) -> None:
        first = slices[0]
        for envs, other in zip(self._envs, slices):
            if (other.can_step_some, other.rollout_type) != (first.can_step_some, first.rollout_type):
                raise TypeError(f"envs holds two kinds, in env 0 and env {envs[0]}: give each a stepper of its own")
            if not first.spaces.fit(other.spaces) or (
                first.game_of_seat and other.action_spaces != first.action_spaces
            ):
                raise ValueError(f"envs must all have like spaces, but env {envs[0]} differs from env 0")
        self.spaces, self.can_step_some, self.rollout_type = first.spaces, first.can_step_some, first.rollout_type
        each = [space for part in slices for space in part.action_spaces * (part.size // len(part.action_spaces))]
        self.action_spaces = each[:1] if all(space == each[0] for space in each) else each
        self.game_of_seat = [envs[game] for envs, part in zip(self._envs, slices) for game in part.game_of_seat]
        self.agent_of_seat = [agent for part in slices for agent in part.agent_of_seat]
        bounds = list(itertools.accumulate((part.size for part in slices), initial=0))
        self._spans, self.size = [slice(*pair) for pair in itertools.pairwise(bounds)], bounds[-1]

    def reset(self, rollout: Rollout, positions: list[int]) -> None:
        self._mailbox = _Mailbox(self._memory, rollout, self.size, slice(None))
        rollout.restart(
            [column for column, env in enumerate(self.game_of_seat or range(self.size)) if env in positions]
        )
        requests = [
            ("reset", [env - envs[0] for env in positions if env in envs], self.size, span, _read_first(rollout, span))
            for envs, span in zip(self._envs, self._spans)
        ]
        self._leaves_sent = len(self._info_keys.leaves)
        for span, first_call in zip(self._spans, call_all(self._children, requests)):
            _write_first(rollout, span, first_call)

    def draw_actions(self, rollout: Rollout, call: int, columns: Sequence[int]) -> list[np.ndarray]:
        own = [[at - span.start for at in columns if span.start <= at < span.stop] for span in self._spans]
        drawn = call_all(self._children, [("draw_actions", some) for some in own])
        return [np.concatenate(parts) for parts in zip(*filter(None, drawn))]

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        mailbox, leaves = self._mailbox, None
        if actions is not None:
            columns = rollout.asked_columns(call, count)
            put(mailbox.actions, slice(None) if columns is None else columns, actions)
        if self._leaves_sent < len(self._info_keys.leaves):  # which decide how an info's values are copied
            self._leaves_sent, leaves = len(self._info_keys.leaves), self._info_keys.save_leaves()
        requests = [
            ("step", actions is None, count - span.start, [cells[span] for cells in mailbox.action_cells], leaves)
            for span in self._spans
        ]
        for span, reply in zip(self._spans, call_all(self._children, requests)):
            if reply is not None:
                cells, steps, infos = reply
                put(mailbox.cells, span, cells)
                for column, before, after in steps:
                    rollout.infos[span.start + column] = before
                    rollout.put_copied_info(call, span.start + column, after)
                rollout.infos[span] = infos
        for array, ahead, shared in mailbox.links:
            array[call + ahead] = shared

    def save(self) -> dict[int, EnvState]:
        """The states of the envs whose processes are running."""
        running = {envs: child for envs, child in self._by_envs.items() if child.is_running}
        states = call_all(list(running.values()), [("save",)] * len(running))
        return dict(zip(itertools.chain(*running), itertools.chain(*states)))

    def close(self) -> None:
        while self._by_envs:
            self._by_envs.popitem()[1].stop()
        self._memory.close()


class _Host:
    """The other side of a `ProcessGroup`, in one process."""

    def __init__(
        self,
        envs: PortableEnvs,
        info_keys: InfoKeys,
        options: GroupOptions,
        prepare: Callable[[EnvHandle], None] | None,
        memory: Connection,
    ) -> None:
        self._sources, self._info_keys, self._options, self._prepare = envs.sources, info_keys, options, prepare
        self._memory = memory
        self._handles: list[EnvHandle] = []
        self._steps: list[tuple[int, Info, Info]] = []  # of this call: a column, and its infos before and after

    def open(self, states: list[EnvState]) -> _Slice:
        """Make or restore the envs from `states`, which is empty if they are open already."""
        if states:
            torch.set_num_threads(1)
            _seed_global_generators(states[0])
            self._handles = list(map(EnvHandle, states))
            for handle, source in zip(self._handles, self._sources):
                handle.open(source)
                if as_vector_env(handle.env) is not None:
                    raise ValueError(f"{handle.env} is a vector env, and {NEEDS_SINGLE_ENVS}")
                if self._prepare is not None:
                    self._prepare(handle)
            group = self._group = make_group(self._handles, self._info_keys, self._options)
            arguments = range(group.size), 1, None, False, self._info_keys, None, group.agent_of_seat
            self._rollout = group.rollout_type(group.spaces, *arguments)
            self._rollout.put_info = self._note_info  # type: ignore[method-assign]
        return _Slice(*(getattr(self._group, name) for name in _Slice._fields))

    def _note_info(self, call: int, env: int, info: RawInfo) -> None:
        """Keep an info to send back. The caller makes the fields, since the first step of any env fixes dtypes."""
        infos = self._rollout.infos
        before, infos[env] = infos[env], self._info_keys.copy(info)
        self._steps.append((env, before, infos[env]))

    def reset(self, positions: list[int], size: int, span: slice, first_call: FirstCall) -> FirstCall:
        rollout = self._rollout
        self._mailbox = _Mailbox(self._memory, rollout, size, span)
        rollout.flags[:, 1] = False
        _write_first(rollout, slice(None), first_call)
        self._group.reset(rollout, positions)
        for handle in self._handles:
            if handle.is_taken:
                raise handle.taken_error()
        return _read_first(rollout, slice(None))

    def draw_actions(self, columns: list[int]) -> list[np.ndarray] | None:
        return self._group.draw_actions(self._rollout, 0, columns) if columns else None

    def step(self, is_random: bool, count: int, action_cells: list[np.ndarray], leaves: State | None) -> object:
        rollout, mailbox, actions = self._rollout, self._mailbox, None
        count, self._steps = min(max(count, 0), rollout.size), []
        if leaves is not None:
            self._info_keys.load_leaves(leaves)
        if not (is_random and count):
            put(mailbox.action_cells, slice(None), action_cells)
            columns = rollout.asked_columns(0, count)
            actions = [array.copy() if columns is None else array[columns] for array in mailbox.actions]
        self._group.step(rollout, 0, actions, count)
        for array, ahead, shared in mailbox.links:
            shared[...] = array[ahead]
        for states in rollout.states:
            states[0] = states[1]
        rollout.flags[:, 0], rollout.flags[:, 1] = rollout.flags[:, 1], False
        return (mailbox.cells, self._steps, rollout.infos) if mailbox.cells or self._info_keys.keys else None

    def save(self) -> list[EnvState]:
        return [handle.save() for handle in self._handles]

    def close(self) -> None:
        for handle in self._handles:
            handle.close()


class _Mailbox:
    """A shared copy of what one call writes in a rollout: the `span` of `size` columns. Cells are not shared."""

    def __init__(self, memory: Connection, rollout: Rollout, size: int, span: slice) -> None:
        flags = np.moveaxis(rollout.flags, 0, -1)
        arrays = [(array, 0) for array in (*rollout.actions, *rollout.next_states, rollout.reward, flags)]
        arrays += [(array, 1) for array in (*rollout.states, flags)]
        lengths = (size * array[0, :1].nbytes // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT for array, _ in arrays)
        *starts, end = itertools.accumulate(lengths, initial=0)
        os.ftruncate(memory.fileno(), end)
        mapped = mmap.mmap(memory.fileno(), end)
        self.links: list[tuple[np.ndarray, int, np.ndarray]] = []  # an array, how many calls ahead, and its copy
        for (array, ahead), start in zip(arrays, starts):
            shape, dtype = (size, *array.shape[2:]), array.dtype
            shared: Any = np.full(shape, b"", object) if dtype.hasobject else np.ndarray(shape, dtype, mapped, start)
            self.links.append((array, ahead, shared[span]))
        self.actions = [shared for _, _, shared in self.links[: len(rollout.actions)]]
        self.action_cells = [shared for shared in self.actions if shared.dtype.hasobject]
        self.cells = [shared for _, _, shared in self.links if shared.dtype.hasobject]


def _open_memory() -> Connection:
    """A file with no name, which ends with its last user and needs no room in /dev/shm.

    It is wrapped as a connection, which is how multiprocessing hands a descriptor to a spawned process.
    """
    if sys.platform == "linux":
        return Connection(os.memfd_create("fastrl_lite envs"))
    with tempfile.TemporaryFile() as file:
        return Connection(os.dup(file.fileno()))


def _read_first(rollout: Rollout, span: slice) -> FirstCall:
    return _first_arrays(rollout, span), rollout.infos[span], rollout.info_keys.save_leaves()


def _write_first(rollout: Rollout, span: slice, first_call: FirstCall) -> None:
    arrays, rollout.infos[span], leaves = first_call
    put(_first_arrays(rollout, span), slice(None), arrays)
    rollout.info_keys.load_leaves(leaves)


def _first_arrays(rollout: Rollout, span: slice) -> list[np.ndarray]:
    return [*(states[0, span] for states in rollout.states), rollout.flags[:, 0, span]]


def _seed_global_generators(state: EnvState) -> None:
    """Seed `random`, NumPy and torch, or forks would repeat the caller's draws, and a resume earlier ones."""
    seed = int.from_bytes(os.urandom(4))
    if state.seed is not None:
        seed = copy_seed(state.seed, (zlib.crc32(state.captured or b""),))
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
