"""One env, or one vector env, through seeding, saving and closing."""

import copy
import pickle
from typing import Any

import gymnasium as gym

from fastrl_lite._process import after_fork
from fastrl_lite.envs.capture import capture
from fastrl_lite.envs.factory import LIVE, make_env
from fastrl_lite.envs.random_actions import RandomActions
from fastrl_lite.envs.seeding import later_seed

_inherited: list[Any] = []  # vector envs from before a fork: destroying one would join threads that are gone


class EnvHandle:
    """Makes its env on first use. A pickled handle carries the env's whole state, or the reason that it could not."""

    def __init__(self, seed: int | None, reseed: bool = False) -> None:
        self.env: Any = None
        self.actions: Any = None
        self.lost: str | None = None
        self._seed, self._reseed, self._seeded, self._life = seed, reseed, False, 0
        self._made = False
        self._frozen: bytes | None = None

    def open(self, source: Any) -> bool:
        """Have `env` ready, and say whether it is where it was left; if not, it needs a reset."""
        if self.env is not None:
            return True
        if self._frozen is not None:
            self.env, self.actions = pickle.loads(self._frozen)
            self._frozen, self._made = None, True
            return True
        env = make_env(source)
        space = env.action_space
        if isinstance(env, gym.vector.VectorEnv):
            after_fork(self, lambda handle: _inherited.append(handle.env))
            if space == env.single_action_space:
                space = gym.vector.utils.batch_space(space, env.num_envs)  # EnvPool does not batch it
        # Envs may share one space object, and with it one generator.
        self.actions = RandomActions(space if self._seed is None else copy.deepcopy(space))
        self.env, self._made, self.lost = env, not isinstance(source, LIVE), None
        return False

    def reset(self) -> tuple[Any, dict[str, Any]]:
        if self._seed is None or (self._seeded and not self._reseed):
            return self.env.reset()
        self.actions.seed(self._seed)
        self.env.action_space.seed(self._seed)
        result = self.env.reset(seed=self._seed)
        self._seeded = True
        return result

    def close(self) -> None:
        if self._made and self.env is not None:
            self.env.close()
        self.env = None

    def frozen(self) -> "EnvHandle":
        """A copy that holds the env as bytes."""
        if self.env is None:
            return self
        other = object.__new__(EnvHandle)
        vars(other).update(vars(self), env=None, actions=None)
        try:
            other._frozen = capture((self.env, self.actions))
        except Exception as error:
            other.lost = f"the state of {self.env} could not be captured ({error})"
            other._life += 1
            other._seed, other._seeded = self._seed if self._reseed else later_seed(self._seed, other._life), False
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.frozen())
