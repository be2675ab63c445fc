"""The base class of both steppers: their common arguments, spaces, checkpoints and closing."""

import contextlib
import copy
import functools
import multiprocessing
import os
import pickle
import warnings
from collections.abc import Generator, Iterable, Mapping
from typing import Self

import gymnasium as gym
import torch
from torch.utils.data import get_worker_info

from fastrl_lite._arguments import check_optional_int
from fastrl_lite._seeding import find_rank, later_seed, load_global_generators, rank_seed, save_global_generators
from fastrl_lite.agents import AgentHead
from fastrl_lite.agents.driver import Agent, Driver, check_agent, check_device, check_memory
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs import capture
from fastrl_lite.envs.factory import Task, make_env
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.info_keys import InfoKeys
from fastrl_lite.envs.spaces import EnvSpaces, check_state_format, spaces_of
from fastrl_lite.runtime.checkpoint import reporting_damage
from fastrl_lite.runtime.demand import OnDemand
from fastrl_lite.runtime.pipe import Node, Setting, ShardedSource, State
from fastrl_lite.runtime.torch_internals import torch_is_traversing
from fastrl_lite.runtime.trust import Admitted


class Stepper(ShardedSource, OnDemand):
    """A subclass keeps all its progress in `_run`, so that a copy or a resume can replace that in one step."""

    _run: object

    def __init__(
        self,
        agent: Agent | None,
        seed: int | None,
        terminate_on_truncation: bool,
        info_keys: Iterable[str],
        memory: Tree,
        state_keys: Iterable[str] | None,
        random_steps: int | None,
        dtype: torch.dtype | None,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        self.agent = check_agent(agent)
        self.seed = check_optional_int("seed", seed, 0)
        self.terminate_on_truncation = bool(terminate_on_truncation)
        self.info_keys = dict(info_keys) if isinstance(info_keys, Mapping) else InfoKeys(info_keys).keys
        self._agent_memory = check_memory(memory, agent, self.info_keys)
        self._state_format = check_state_format(state_keys, dtype)
        self._device = check_device(device, agent)
        self._random_steps = check_optional_int("random_steps", random_steps, 0) or 0
        self._is_closed = False
        self._process: int | None = os.getpid()  # where its envs were last stepped
        self._lost: list[str] = []  # why the last state that it saved lacks some envs
        self._life = 0  # counts restarts: it changes the seeds, so that a new worker repeats no earlier one's rows
        self._copies = self._copies_since_pass = 0  # how often workers have been given a copy of it
        self._set_run(None)

    @property
    def agent_seconds(self) -> float:
        """The seconds spent in calls of the present agent, as `profile` reports them."""
        return sum(driver.seconds for driver in self._drivers() if driver is not None)

    @property
    def _life_seed(self) -> int | None:
        seed = rank_seed(self.seed)
        return later_seed(seed, self._life) if self._life else seed

    @functools.cached_property
    def observation_space(self) -> gym.Space:
        """The observation space of one env or one agent of a game, as `state_keys` and `dtype` leave it."""
        return self._find_spaces().observation

    @functools.cached_property
    def action_space(self) -> gym.Space:
        """The action space of one env or one agent of a game. It is a copy, so sampling it changes no row."""
        return copy.deepcopy(self._find_spaces().action)

    def _find_spaces(self) -> EnvSpaces:
        for handle in self._handles():
            if handle.is_open:
                return spaces_of(handle.env, self._state_format)
        self._check_open()
        return self._preview_spaces()

    def _preview_spaces(self) -> EnvSpaces:
        """Find the spaces while no env is open. This must not change the rows that come later."""
        raise NotImplementedError

    def _check_open(self) -> None:
        if self._is_closed:
            raise ValueError(f"this {type(self).__name__} has been closed")

    def _set_run(self, state: State | None) -> None:
        """Start from a state that `_save_run` gave, or else from the beginning."""
        raise NotImplementedError

    def _save_run(self) -> tuple[State, list[str | None]]:
        """The state, and for each env the reason, if any, that it could not be captured."""
        raise NotImplementedError

    def _env_states(self, state: State) -> Iterable[State]:
        """Each env's part of a state that `_save_run` gave."""
        raise NotImplementedError

    def _env_sources(self, state: State) -> Iterable[object]:
        """Envs, or factories of envs, like those in this state. This must not change the rows that come later."""
        raise NotImplementedError

    def _handles(self) -> list[EnvHandle]:
        raise NotImplementedError

    @property
    def in_callback(self) -> bool:
        """Whether its agent is being called. No env is in mid-step then, so a loader allows `state_dict`."""
        return any(driver.is_acting for driver in self._drivers() if driver is not None)

    def _drivers(self) -> list[Driver | None]:
        raise NotImplementedError

    def _adopt_copy(self) -> None:
        """This is a copy of a stepper from elsewhere, so its episodes must not get the ids that the original's will."""
        raise NotImplementedError

    def list_inputs(self) -> list[Node]:
        return [self.agent] if isinstance(self.agent, AgentHead) else []

    def check_chain(self) -> None:
        self._check_open()

    def prepare_pass(self) -> None:
        is_copy, self._process = self._process != os.getpid(), os.getpid()
        if is_copy:
            self._adopt_copy()
            lost = [handle.why_lost for handle in self._handles() if handle.why_lost]
            if lost:
                warnings.warn(lost[0], stacklevel=2)

    def begin_pass(self, restart: bool) -> None:
        self._copies_since_pass = 0

    def set_seed(self, seed: int) -> None:
        """Called by a plain DataLoader as it starts a pass, whose workers may be new copies. The seed is not used."""
        if not multiprocessing.current_process().daemon:  # as the workers are, which call it too
            self.note_copy()

    def note_copy(self) -> None:
        self._copies += 1
        self._copies_since_pass += 1

    def find_due_life(self) -> int:
        return self._copies if self._copies_since_pass > 1 and get_worker_info() and self._process != os.getpid() else 0

    def repeats_rows(self) -> bool:
        return False

    def describe_settings(self) -> dict[str, Setting]:
        return {
            "seed": self.seed,
            "rank": find_rank().number,  # another rank's episodes would be stepped twice
            "terminate_on_truncation": self.terminate_on_truncation,
            "info_keys": list(self.info_keys),
            "info_defaults": InfoKeys(self.info_keys).describe_defaults(),
            "memory": None if self._agent_memory is None else str(self._agent_memory),
            "state_keys": None if self._state_format.keys is None else [*sorted(self._state_format.keys)],
            "dtype": self._state_format.dtype,
            "random_steps": self._random_steps,
        }

    def state_dict(self) -> State:
        """Return a checkpoint of the envs, their episodes and the random actions. It holds no weights of the agent."""
        state, reasons = self._save_run()
        self._lost = [reason for reason in reasons if reason]
        return state | {"life": self._life}

    def admit_state(self, state: State, trust: bool) -> State:
        if isinstance(state, Admitted) or "life" not in state:  # a subclass has wrapped it, and will hand it over
            return state
        admitted, generators = Admitted(copy.deepcopy(state)), save_global_generators()
        try:
            with contextlib.closing(self._example_envs(state)) as examples, reporting_damage():
                own = None if trust else capture.classes_in(examples)
                for env in self._env_states(admitted):
                    env["captured"] = env["captured"] and capture.admit(env["captured"], own)
        finally:
            load_global_generators(generators)
        return admitted

    def _example_envs(self, state: State) -> Generator[object, None, None]:
        for source in self._env_sources(state):
            env = make_env(source)
            try:
                yield env
            finally:
                if isinstance(source, Task):  # a factory may have handed out an env that the user keeps
                    env.close()

    def load_state_dict(self, state: State, trust: bool = False) -> None:
        """Resume from a checkpoint.

        Args:
            state: What `state_dict` returned.
            trust: Let the pickled envs in it run any code. By default they may hold only plain data, and the classes
                of this stepper's own envs.
        """
        state = self.admit_state(state, trust)
        self._close_envs()
        self._life = state["life"]
        self._set_run(state)

    def check_checkpoint(self) -> list[str]:
        return self._lost[:1]

    def take_over(self, life: int, progress: State | None) -> None:
        self._life = life
        self._set_run(None)

    def close_own(self) -> None:
        self._is_closed = True
        self._close_envs()

    def _close_envs(self) -> None:
        for handle in self._handles():
            handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        if torch_is_traversing():
            return {}  # a stepper divides its own source, and torch could not pickle the factories in it
        attributes = super().__getstate__() | {"_run": self._save_run()[0], "_process": None}
        # By value, so that envs and agents defined in a notebook reach a spawned worker.
        return {"pickled": capture.dumps_with_envs(attributes)}

    def __setstate__(self, state: dict[str, bytes]) -> None:
        attributes = pickle.loads(state["pickled"])
        vars(self).update(attributes)
        self._set_run(attributes["_run"])
