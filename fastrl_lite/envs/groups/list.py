"""A list of single envs as a group."""

from collections.abc import Sequence
from typing import cast

import gymnasium as gym
import numpy as np

from fastrl_lite._core.stepping import put_step
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.fields import Spaces, checked_leaves, plain_dtype, stacked
from fastrl_lite.envs.groups.base import EnvGroup
from fastrl_lite.envs.groups.rollout import Rollout, put
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.kinds import explain_old_step
from fastrl_lite.envs.spaces import StateFormat, spaces_of


class ListGroup(EnvGroup):
    """Single envs, stepped in a loop that is quicker than `SyncVectorEnv` and can stop after any env."""

    resets_by_stepping = False
    can_step_some = True

    def __init__(self, handles: list[EnvHandle], state_format: StateFormat) -> None:
        self.handles, self.size = handles, len(handles)
        self.envs = [cast(gym.Env, handle.env) for handle in handles]
        first, *others = self.envs
        are_equal = all(env.action_space == first.action_space for env in others)
        self.action_spaces = [env.action_space for env in ([first] if are_equal else self.envs)]
        self.spaces = Spaces(*spaces_of(first, state_format))
        for env in others:
            if not self.spaces.fit(Spaces(*spaces_of(env, state_format))):
                raise ValueError(f"envs must all have the same shapes and dtypes, but {env} differs from {first}")
        self._has_plain_states = plain_dtype(self.spaces.state) is not None

    def reset(self, rollout: Rollout, positions: list[int]) -> None:
        for env in positions:
            self._reset_one(rollout, 0, env)
        rollout.restart(positions)

    def draw_actions(self, rollout: Rollout, call: int, columns: Sequence[int]) -> list[np.ndarray]:
        masks = rollout.find_masks(call, columns)
        drawn = [self.handles[env].actions.sample_legal(mask) for env, mask in zip(columns, masks)]
        return stacked(drawn, self.spaces.action)

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        envs, keys, rewards = self.envs, rollout.info_keys.keys, rollout.reward
        states, next_states = (rollout.states[0], rollout.next_states[0]) if self._has_plain_states else (None, None)
        ended = []
        for env, action in enumerate(self._take_actions(rollout, call, actions, count)):
            try:
                observation, reward, terminated, truncated, info = envs[env].step(action)
            except ValueError as error:
                explain_old_step(envs[env], error)
                raise
            if not put_step(states, next_states, rewards, call, env, observation, reward):
                parts = checked_leaves(observation, self.spaces.state)
                put(rollout.next_states, (call, env), parts)
                put(rollout.states, (call + 1, env), parts)
            if keys:
                rollout.put_info(call, env, info)
            if terminated or truncated:
                rollout.terminated[call, env], rollout.truncated[call, env] = bool(terminated), bool(truncated)
                ended.append(env)
        if count < self.size:
            rollout.is_filler[call, count:] = True
            for array in rollout.states:
                array[call + 1, count:] = array[call, count:]
        for env in ended:
            self._reset_one(rollout, call + 1, env)

    def _take_actions(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> list[Tree]:
        """An action for each env that steps. They are recorded first, since an env may change its action in place."""
        if actions is None and rollout.is_masked():
            actions = self.draw_actions(rollout, call, range(count))
        if actions is not None:
            if self.spaces.has_plain_actions:
                (array,) = actions
                rollout.actions[0][call, :count] = array
                return list(map(array.__getitem__, range(count)))  # iterating an array ends in a slow IndexError
            put(rollout.actions, (call, slice(count)), actions)
            return [self.spaces.action_of_one_env(actions, env) for env in range(count)]
        drawn = [handle.actions.sample() for handle in self.handles[:count]]
        if self.spaces.has_plain_actions:
            rollout.actions[0][call, :count] = drawn
        else:
            put(rollout.actions, (call, slice(count)), stacked(drawn, self.spaces.action))
        return drawn

    def _reset_one(self, rollout: Rollout, call: int, env: int) -> None:
        observation, info = self.handles[env].reset()
        put(rollout.states, (call, env), checked_leaves(observation, self.spaces.state))
        if rollout.info_keys.keys:
            rollout.infos[env] = rollout.info_keys.copy(info)
