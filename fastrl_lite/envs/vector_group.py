"""A Gymnasium vector env, in any autoreset mode, as a group of envs."""

import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from fastrl_lite.data.tree import Tree
from fastrl_lite.envs import atari
from fastrl_lite.envs.autoreset import AtariGames, declared_mode
from fastrl_lite.envs.fields import Spaces, fitted, nested, parts, plain_dtype
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.info_keys import InfoKeys, RawInfo
from fastrl_lite.envs.old_api import explain_old_step
from fastrl_lite.envs.rollout import Rollout, put
from fastrl_lite.envs.sub_envs import SubEnvs, can_be_watched


class VectorGroup:
    """It goes by the mode that the env declares, and checks that against what it does at the ends of episodes."""

    can_step_some = False

    def __init__(self, handle: EnvHandle, env: gym.vector.VectorEnv, info_keys: InfoKeys) -> None:
        self.handle, self.env, self.size = handle, env, env.num_envs
        inner = env.unwrapped  # ALE tells its batch_size, and EnvPool only that it is smaller
        if getattr(inner, "batch_size", self.size) != self.size or getattr(inner, "is_async", False):
            raise ValueError(
                "a vector env whose batch_size is below its num_envs steps only some envs; make them equal"
            )
        self.action_space = env.single_action_space
        self.spaces = Spaces(env.single_observation_space, self.action_space)
        self.mode = declared_mode(env)
        self.resets_by_stepping = self.mode is AutoresetMode.NEXT_STEP
        self._info_keys = info_keys
        self._dtype, self._shape = plain_dtype(self.spaces.state), (self.size, *self.spaces.state[0].shape)
        self._has_plain_actions = plain_dtype(self.spaces.action) is not None
        self._sub_envs = SubEnvs(env, info_keys.keys) if can_be_watched(env) else None
        self._games = AtariGames() if atari.is_atari_vector(inner) else None
        is_number = isinstance(env.single_observation_space, gym.spaces.Discrete)  # which no reset can overwrite
        self._trusts_finals = is_number or self._sub_envs is not None or self._games is not None

    def reset(self, rollout: Rollout, positions: list[int]) -> None:
        if not positions:
            return
        with self._watched():
            observation, info = self.handle.reset()
        put(rollout.states, 0, fitted(observation, self.spaces.state, (self.size,)))
        if self._games is not None:
            self._games.have_gone_on(info)
        self._note_resets(rollout, range(self.size), info)
        rollout.restart(list(range(self.size)))

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        action = self.handle.actions.sample() if actions is None else nested(actions, self.spaces.action)
        if self._has_plain_actions:
            rollout.actions[0][call] = action
        else:
            put(rollout.actions, call, parts(action, self.spaces.action))
        try:
            if self._sub_envs is None:
                observation, reward, terminated, truncated, info = self.env.step(action)
            else:
                with self._sub_envs.watched():
                    observation, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            explain_old_step(self.env, error)
            raise
        if type(observation) is np.ndarray and observation.dtype is self._dtype and observation.shape == self._shape:
            rollout.states[0][call + 1] = observation
        else:
            put(rollout.states, call + 1, fitted(observation, self.spaces.state, (self.size,)))
        rollout.reward[call], rollout.terminated[call], rollout.truncated[call] = reward, terminated, truncated
        if not self.resets_by_stepping:
            self._end_episodes(rollout, call, info)
            return
        np.logical_or(terminated, truncated, rollout.is_filler[call + 1])
        if info:
            self._check_next_step_mode(rollout, call, info)
        if self._info_keys.keys:
            self._note_steps(rollout, call, np.flatnonzero(~rollout.is_filler[call]), info)
            self._note_resets(rollout, np.flatnonzero(rollout.is_filler[call]), info)

    def _check_next_step_mode(self, rollout: Rollout, call: int, info: RawInfo) -> None:
        if self._games is not None and (rollout.is_filler[call] & self._games.have_gone_on(info)).any():
            raise ValueError(
                f"{self.env} ended an episode and did not reset, as it does with life_loss_info=True, so the step "
                "after each lost life would be dropped. Give it autoreset_mode='SameStep' too, or episodic_life=True."
            )
        if "final_obs" in info and self._shows_a_reset(
            rollout, call, np.flatnonzero(rollout.is_filler[call + 1]), info
        ):
            raise ValueError(
                f"{self.env} resets in the step that ends an episode, but its mode is next-step. Declare its own: "
                "self.metadata = self.metadata | {'autoreset_mode': AutoresetMode.SAME_STEP}"
            )

    def _end_episodes(self, rollout: Rollout, call: int, info: RawInfo) -> None:
        """In same-step or disabled mode, an episode's last observation and the next one's first come in one call."""
        for next_states, states in zip(rollout.next_states, rollout.states):
            next_states[call] = states[call + 1]
        done = rollout.terminated[call] | rollout.truncated[call]
        ended = np.flatnonzero(done)
        # A game that has only lost a life is where its observation shows, and ALE leaves its `final_obs` unwritten.
        was_reset = ended if self._games is None else np.flatnonzero(done > self._games.have_gone_on(info))
        self._note_steps(rollout, call, np.flatnonzero(~done), info)
        if not len(ended):
            return
        if self.mode is AutoresetMode.SAME_STEP or self._shows_a_reset(rollout, call, ended, info):
            self._take_finals(rollout, call, was_reset, info)
            self._note_steps(rollout, call, ended, info.get("final_info", {}))
        else:
            self._note_steps(rollout, call, ended, info)
            with self._watched():
                observation, info = self.env.reset(options={"reset_mask": done})
            for env in ended.tolist():
                put(rollout.states, (call + 1, env), self._part_of(observation, env))
        self._note_resets(rollout, ended, info)

    def _take_finals(self, rollout: Rollout, call: int, envs: np.ndarray, info: RawInfo) -> None:
        if "final_obs" not in info:
            raise ValueError(f"{self.env} declares same-step autoreset, but its info has no 'final_obs'")
        if self._info_keys.keys and "final_info" not in info:
            raise ValueError(f"{self.env} gives no 'final_info', so info_keys need it in next-step autoreset mode")
        for env in envs:
            put(rollout.next_states, (call, env), self._final_of(info, env))
        if not self._trusts_finals and not self._shows_a_reset(rollout, call, envs, info):
            warnings.warn(
                f"the final observation that {self.env} gave equals the next episode's first. If the env rewrites "
                "one array, its reset has overwritten that next_state: return a copy from step.",
                stacklevel=2,
            )
        self._trusts_finals = True  # an env that rewrites one array does so from its first episode on

    def _shows_a_reset(self, rollout: Rollout, call: int, ended: np.ndarray, info: RawInfo) -> bool:
        """Whether the info has a final observation that differs from what the call returned for that env."""
        if "final_obs" not in info:
            return False
        for env in ended:
            finals = self._final_of(info, env)
            if any(final.tobytes() != states[call + 1, env].tobytes() for final, states in zip(finals, rollout.states)):
                return True
        return False

    def _final_of(self, info: RawInfo, env: int) -> list[np.ndarray]:
        finals = info["final_obs"]
        has_one_for_each_env = isinstance(finals, np.ndarray | list)  # or else it is nested arrays with an env axis
        return fitted(finals[env], self.spaces.state) if has_one_for_each_env else self._part_of(finals, env)

    def _part_of(self, observations: Tree, env: int) -> list[np.ndarray]:
        """One env's observation. The others' are not looked at, since they may hold anything."""
        leaves = self.spaces.state
        return fitted(nested((part[env] for part in parts(observations, leaves)), leaves), leaves)

    def _watched(self) -> AbstractContextManager[None]:
        return nullcontext() if self._sub_envs is None else self._sub_envs.watched()

    def _note_steps(self, rollout: Rollout, call: int, envs: Iterable[int], info: RawInfo) -> None:
        if not self._info_keys.keys:
            return
        for env in envs:
            rollout.put_info(call, env, self._info_of(env, info, is_reset=False))

    def _note_resets(self, rollout: Rollout, envs: Iterable[int], info: RawInfo) -> None:
        if not self._info_keys.keys:
            return
        for env in envs:
            rollout.infos[env] = self._info_keys.copy(self._info_of(env, info, is_reset=True))

    def _info_of(self, env: int, info: RawInfo, is_reset: bool) -> RawInfo:
        own = self._info_keys.of_one(info, env)
        return own if self._sub_envs is None else self._sub_envs.exact_info(env, own, is_reset)
