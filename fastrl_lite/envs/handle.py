"""Opening, seeding, checkpointing and closing one env or vector env."""

import copy
import dataclasses
import multiprocessing
import types
import weakref
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from fastrl_lite._holders import held_by_function
from fastrl_lite._process import after_fork
from fastrl_lite._seeding import env_seed, later_seed, load_global_generators, save_global_generators
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.capture import capture, restore
from fastrl_lite.envs.factory import Task, make_env
from fastrl_lite.envs.kinds import (
    AnyEnv,
    Game,
    GymEnv,
    explain_old_reset,
    is_env,
    is_turn_based,
    list_agents,
    old_reset_error,
)
from fastrl_lite.envs.random_actions import RandomActions
from fastrl_lite.envs.vendors import ale, envpool
from fastrl_lite.envs.vendors.simulators import as_vector_env

_ACTION_SEED_OFFSET = 2**31  # with the env's own seed, random actions would repeat the env's hidden draws

_holders: weakref.WeakValueDictionary[int, "EnvHandle"] = weakref.WeakValueDictionary()  # by the id of a bare env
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

    def after_loss(self, why: str) -> "EnvState":
        """The state of a new env in this one's place, with a seed that repeats none of its episodes."""
        seed = self.seed if self.reseeds else later_seed(self.seed, self.losses + 1)
        return EnvState(seed, self.reseeds, losses=self.losses + 1, why_lost=why)


class EnvHandle:
    """Owns one env: makes or restores it on first use, seeds it, and captures it for a checkpoint."""

    env: AnyEnv
    actions: RandomActions

    def __init__(self, state: EnvState) -> None:
        self.is_open = False
        self.is_taken = False  # another stepper has reset or restored the same env object since
        self._has_claimed = False
        self._sub_seeds: list[int] | None = None
        self._state = state
        self._owns_env = False

    @property
    def why_lost(self) -> str | None:
        return self._state.why_lost

    def open(self, source: object) -> bool:
        """Have `env` ready, and say whether it is where it was left; if not, it needs a reset."""
        if self.is_open:
            return True
        state = self._state
        was_restored = state.captured is not None
        if state.captured is not None:
            self.env, self.actions = restore(state.captured, into=_env_to_restore_into(source))
            self._claim()
        else:
            env = make_env(source)
            self.env = env if env is source else ale.with_raw_rewards(env)
            self.actions = RandomActions(self._action_space(source))
        if isinstance(self.env, gym.vector.VectorEnv):
            after_fork(self, _keep_for_ever)
        state.captured = state.why_lost = None
        self.is_open, self._owns_env = True, self.env is not source
        return was_restored

    def seed_sub_envs(self, seed: int | None, env_ids: Sequence[int], copy: tuple[int, ...]) -> None:
        """Give each sub-env of a vector env the seed `env_seed(seed, env_id)`. This may replace `env`.

        `copy` tells this env from others of the same factory, in another worker or before a restart.
        """
        state = self._state
        seed = state.seed if state.losses else seed
        self._sub_seeds = None if seed is None else [env_seed(seed, env_id) for env_id in env_ids]
        if self._owns_env and not self._has_claimed and envpool.find_pool(self.env) is not None:
            self.env = envpool.reseeded(self.env, self._sub_seeds, (*copy, state.losses))

    def _claim(self) -> None:
        for key in _identities(self.env):
            if (holder := _holders.get(key, self)) is not self:
                holder.is_taken = True
            _holders[key] = self
        self._has_claimed = True

    def is_held_elsewhere(self) -> bool:
        """Whether another stepper has begun episodes in the same env object, and has not been closed."""
        return any(_holders.get(key, self) is not self for key in _identities(self.env))

    def taken_error(self) -> ValueError:
        return ValueError(
            f"{self.env} was reset elsewhere in mid-episode, since the same env object is in use twice. "
            "Pass envs as ids, or as factories that make a new env at each call."
        )

    def _action_space(self, source: object) -> gym.Space:
        env = self.env
        if not isinstance(env, GymEnv):
            return _own_action_space(env)
        space, vector = env.action_space, as_vector_env(env)
        if vector is not None and space == vector.single_action_space:
            space = gym.vector.utils.batch_space(space, vector.num_envs)  # EnvPool does not batch it
        if self._state.seed is not None:
            return copy.deepcopy(space)  # envs may share one space object, and with it one generator
        if multiprocessing.parent_process() is not None and _is_shared(space, env, source):
            space = copy.deepcopy(space)
            space.seed()  # each forked worker has inherited the same generator
        return space

    def reset(self) -> tuple[Tree, Tree]:
        """The observation and the info. Those of a parallel game are by agent, and a turn-based one gives none."""
        state = self._state
        if not self._has_claimed:
            self._claim()
        if state.seed is None or (state.is_seeded and not state.reseeds):
            return self._reset_env()
        action_seed = state.seed if state.reseeds else state.seed + _ACTION_SEED_OFFSET
        self.actions.seed(action_seed)
        if isinstance(self.env, GymEnv):
            self.env.action_space.seed(action_seed)
        result = self._reset_env(seed=self._reset_seed())
        state.is_seeded = True
        return result

    def _reset_seed(self) -> object:
        """Given one integer, Gymnasium's and ALE's vector envs would add each sub-env's position to it."""
        if self._sub_seeds is not None:
            inner = self.env.unwrapped
            if isinstance(inner, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
                return self._sub_seeds
            if ale.is_atari_vector(inner):
                return ale.seed_array(self._sub_seeds)
            if envpool.find_pool(inner) is not None:
                return None  # it was made with them
        return self._state.seed

    def _reset_env(self, **arguments: Any) -> tuple[Tree, Tree]:
        try:
            result = self.env.reset(**arguments)
        except (TypeError, ValueError) as error:
            explain_old_reset(self.env, error)
            raise
        if not isinstance(result, tuple | list) or len(result) != 2:
            if is_turn_based(self.env):
                return None, None
            raise old_reset_error(self.env)
        return result

    def close(self) -> None:
        if self.is_open:
            is_shared = self.is_held_elsewhere()
            self.is_open = self.is_taken = self._has_claimed = False
            for key in _identities(self.env):
                if _holders.get(key) is self:
                    del _holders[key]
            if self._owns_env and not is_shared:
                self.env.close()
            del self.env

    def save(self) -> EnvState:
        state = self._state
        if not self.is_open:
            return dataclasses.replace(state)
        if self.is_taken:
            raise self.taken_error()
        try:
            return dataclasses.replace(state, captured=capture(self.env, self.actions))
        except Exception as error:
            why_lost = f"the state of {self.env} could not be captured ({error}), so such envs start new episodes"
            return state.after_loss(why_lost)


def _identities(env: AnyEnv) -> list[int]:
    inner = getattr(env, "unwrapped", env)
    sub_envs = inner.envs if isinstance(inner, gym.vector.SyncVectorEnv) else []
    return [id(inner), *(id(sub_env.unwrapped) for sub_env in sub_envs)]


def _is_shared(space: gym.Space, env: GymEnv, source: object) -> bool:
    """Whether the env's class holds this space, or its constructor or factory takes it from a global or a closure."""
    kind = type(env.unwrapped)
    functions = [source, *(vars(base).get("__init__") for base in kind.__mro__)]
    held = [value for each in functions if isinstance(each, types.FunctionType) for value in held_by_function(each)]
    return any(space is value for value in (getattr(kind, "action_space", None), *held))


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
