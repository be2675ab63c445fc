"""One env, or one vector env, through seeding, saving and closing."""

import copy
import dataclasses
import multiprocessing
from typing import Any

import gymnasium as gym

from fastrl_lite._process import after_fork
from fastrl_lite._seeding import later_seed, load_global_generators, save_global_generators
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.capture import capture, restore, upgrade
from fastrl_lite.envs.factory import Task, make_env
from fastrl_lite.envs.kinds import AnyEnv, Game, GymEnv, explain_old_reset, is_env, list_agents, old_reset_error
from fastrl_lite.envs.random_actions import RandomActions
from fastrl_lite.envs.vendors import ale
from fastrl_lite.envs.vendors.envpool import with_own_seeds
from fastrl_lite.envs.vendors.simulators import as_vector_env

_inherited: list[object] = []  # vector envs from before a fork: destroying one would join threads that are gone


@dataclasses.dataclass
class EnvState:
    """A handle as plain data: the env's whole state, or the reason that it could not be captured."""

    seed: int | None
    reseeds: bool = False  # at every reset
    is_seeded: bool = False
    losses: int = 0  # times that the env's state could not be captured
    captured: bytes | None = None
    why_lost: str | None = None


class EnvHandle:
    """Makes or restores its env on first use."""

    env: AnyEnv
    actions: RandomActions

    def __init__(self, state: EnvState) -> None:
        self.is_open = False
        self._state = state
        self._owns_env = False

    @property
    def why_lost(self) -> str | None:
        return self._state.why_lost

    def open(self, source: object, place: tuple[int, ...] = ()) -> bool:
        """Have `env` ready, and say whether it is where it was left; if not, it needs a reset.

        `place` tells this env from the others that are made from the same source, here or in another worker.
        """
        if self.is_open:
            return True
        state = self._state
        was_restored = state.captured is not None
        if state.captured is not None:
            self.env, self.actions = restore(state.captured, into=_env_to_restore_into(source))
        else:
            env = make_env(source)
            self.env = env if env is source else with_own_seeds(env, (*place, state.losses))
            self.actions = RandomActions(self._action_space())
        if isinstance(self.env, gym.vector.VectorEnv):
            after_fork(self, _keep_for_ever)
        state.captured = state.why_lost = None
        self.is_open, self._owns_env = True, self.env is not source
        return was_restored

    def _action_space(self) -> gym.Space:
        env = self.env
        if not isinstance(env, GymEnv):
            return _own_action_space(env)
        space, vector = env.action_space, as_vector_env(env)
        if vector is not None and space == vector.single_action_space:
            space = gym.vector.utils.batch_space(space, vector.num_envs)  # EnvPool does not batch it
        if self._state.seed is not None:
            return copy.deepcopy(space)  # envs may share one space object, and with it one generator
        if multiprocessing.parent_process() is not None and space is getattr(type(env.unwrapped), "action_space", None):
            space = copy.deepcopy(space)
            space.seed()  # each forked worker has inherited the same generator with the class
        return space

    def reset(self) -> tuple[Tree, Tree]:
        """The observation and the info. Those of a game are by agent."""
        state = self._state
        if state.seed is None or (state.is_seeded and not state.reseeds):
            return self._reset_env()
        self.actions.seed(state.seed)
        if isinstance(self.env, GymEnv):
            ale.check_seed(self.env, state.seed)
            self.env.action_space.seed(state.seed)
        result = self._reset_env(seed=state.seed)
        state.is_seeded = True
        return result

    def _reset_env(self, **arguments: Any) -> tuple[Tree, Tree]:
        try:
            result = self.env.reset(**arguments)
        except (TypeError, ValueError) as error:
            explain_old_reset(self.env, error)
            raise
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise old_reset_error(self.env)
        return result

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            if self._owns_env:
                self.env.close()
            del self.env

    def save(self) -> EnvState:
        state = self._state
        if not self.is_open:
            return dataclasses.replace(state, captured=state.captured and upgrade(state.captured))
        try:
            return dataclasses.replace(state, captured=capture(self.env, self.actions))
        except Exception as error:
            why_lost = f"the state of {self.env} could not be captured ({error}), so such envs start new episodes"
            seed = state.seed if state.reseeds else later_seed(state.seed, state.losses + 1)
            return EnvState(seed, state.reseeds, losses=state.losses + 1, why_lost=why_lost)


def _own_action_space(game: Game) -> gym.Space:
    """One for all its agents. Games often cache theirs, and then share its generator with every copy of themselves."""
    space = copy.deepcopy(game.action_space(list_agents(game)[0]))
    space.seed()
    return space


def _env_to_restore_into(source: object) -> AnyEnv | None:
    """A factory is asked too, since it may hand out an env that the user keeps, as `lambda: env` does."""
    if is_env(source):
        return source
    if isinstance(source, Task):
        return None
    generators = save_global_generators()  # the run that is resumed made this env long ago
    try:
        return make_env(source)
    finally:
        load_global_generators(generators)


def _keep_for_ever(handle: EnvHandle) -> None:
    if handle.is_open:
        _inherited.append(handle.env)
