"""Stepping a list of envs, or a vector env in any autoreset mode, into a rollout."""

import warnings
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from fastrl_lite.envs.fields import Spaces, copied, nested, parts
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.rollout import Rollout


class ListFleet:
    """Plain envs, stepped by our own loop, which is quicker than `SyncVectorEnv` and can stop after any env."""

    chained = False
    steps_singly = True

    def __init__(self, handles: list[EnvHandle]) -> None:
        self.handles, self.size = handles, len(handles)
        first, *others = (handle.env for handle in handles)
        self.action_space = first.action_space
        self.spaces = Spaces(first.observation_space, first.action_space)
        for env in others:
            if vars(Spaces(env.observation_space, env.action_space)) != vars(self.spaces):
                raise ValueError(f"envs must all have the same shapes and dtypes, but {env} differs from {first}")

    def reset(self, rollout: Rollout, which: list[int]) -> None:
        for env in which:
            observation, info = self.handles[env].reset()
            rollout.put_state((0, env), copied(observation, self.spaces.state))
            rollout.infos[env] = rollout.info_keys.copy(info)
        rollout.restart(which)

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        """Step the first `count` envs."""
        put_action, put_next_state, keys = rollout.put_action, rollout.put_next_state, rollout.info_keys.keys
        leaves, rewards, ended = self.spaces.action, rollout.reward[call], []
        shape = self.spaces.state[0].shape
        rollout.terminated[call] = rollout.truncated[call] = False
        for env, handle in enumerate(self.handles[:count]):
            action = handle.actions.sample() if actions is None else nested((a[env] for a in actions), leaves)
            put_action((call, env), action)
            observation, reward, terminated, truncated, info = handle.env.step(action)
            if getattr(observation, "shape", None) != shape:  # or NumPy might broadcast it without a word
                observation = copied(observation, self.spaces.state)
            put_next_state((call, env), observation)
            rewards[env] = reward if isinstance(reward, float) else np.asarray(reward).item()
            if keys:
                rollout.put_info(call, env, info)
            if terminated or truncated:
                rollout.terminated[call, env], rollout.truncated[call, env] = bool(terminated), bool(truncated)
                ended.append(env)
        for states, next_states in zip(rollout.states, rollout.next_states):
            states[call + 1] = next_states[call]
            if count < self.size:
                states[call + 1, count:] = states[call, count:]
                rollout.no_row[call, count:] = True
        for env in ended:
            observation, info = self.handles[env].reset()
            rollout.put_state((call + 1, env), copied(observation, self.spaces.state))
            if keys:
                rollout.infos[env] = rollout.info_keys.copy(info)


class VectorFleet:
    """A Gymnasium `VectorEnv`."""

    steps_singly = False

    def __init__(self, handle: EnvHandle) -> None:
        self.handle, self.env, self.size = handle, handle.env, handle.env.num_envs
        inner = self.env.unwrapped  # ALE tells its batch_size, and EnvPool only that it is smaller
        if getattr(inner, "batch_size", self.size) != self.size or getattr(inner, "is_async", False):
            raise ValueError(
                "a vector env whose batch_size is below its num_envs steps only some envs; make them equal"
            )
        self.action_space = self.env.single_action_space
        self.spaces = Spaces(self.env.single_observation_space, self.action_space)
        self.mode = _autoreset_mode(self.env)
        self.chained = self.mode is AutoresetMode.NEXT_STEP

    def reset(self, rollout: Rollout, which: list[int]) -> None:
        if which:
            observation, info = self.handle.reset()
            rollout.put_state(0, copied(observation, self.spaces.state, (self.size,)))
            self._note_resets(rollout, range(self.size), info)
            rollout.restart(slice(None))

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        action = self.handle.actions.sample() if actions is None else nested(actions, self.spaces.action)
        rollout.put_action(call, action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        rollout.put_state(call + 1, observation)
        rollout.reward[call], rollout.terminated[call], rollout.truncated[call] = reward, terminated, truncated
        if self.chained:
            np.logical_or(terminated, truncated, out=rollout.no_row[call + 1])
            if rollout.info_keys.keys:
                self._note_steps(rollout, call, np.flatnonzero(~rollout.no_row[call]), info)
                self._note_resets(rollout, np.flatnonzero(rollout.no_row[call]), info)
            return
        rollout.put_next_state(call, observation)
        done = rollout.terminated[call] | rollout.truncated[call]
        ended = np.flatnonzero(done)
        self._note_steps(rollout, call, np.flatnonzero(~done), info)
        if len(ended) and self.mode is AutoresetMode.SAME_STEP:
            self._take_final(rollout, call, ended, info)
        elif len(ended):
            self._note_steps(rollout, call, ended, info)
            observation, info = self.env.reset(options={"reset_mask": done})
            for states, part in zip(rollout.states, parts(observation, self.spaces.state)):
                states[call + 1, ended] = np.asarray(part)[ended]
        self._note_resets(rollout, ended, info)

    def _take_final(self, rollout: Rollout, call: int, ended: np.ndarray, info: dict[str, Any]) -> None:
        if "final_obs" not in info:
            raise ValueError(f"{self.env} declares same-step autoreset, but its info has no 'final_obs'")
        if rollout.info_keys.keys and "final_info" not in info:
            raise ValueError(f"{self.env} gives no 'final_info', so info_keys need it in next-step autoreset mode")
        final = info["final_obs"]
        for env in ended:
            dense = not isinstance(final, np.ndarray | list)  # nested arrays, not an observation an env
            own = (
                nested((part[env] for part in parts(final, self.spaces.state)), self.spaces.state)
                if dense
                else final[env]
            )
            rollout.put_next_state((call, env), own)
        self._note_steps(rollout, call, ended, info.get("final_info", {}))

    def _note_steps(self, rollout: Rollout, call: int, envs: Any, info: dict[str, Any]) -> None:
        for env in envs if rollout.info_keys.keys else ():
            rollout.put_info(call, env, rollout.info_keys.of_one(info, env))

    def _note_resets(self, rollout: Rollout, envs: Any, info: dict[str, Any]) -> None:
        for env in envs if rollout.info_keys.keys else ():
            rollout.infos[env] = rollout.info_keys.copy(rollout.info_keys.of_one(info, env))


def _autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute comes first: ALE and SyncVectorEnv write their mode into metadata that a class shares.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        warnings.warn(f"{env} declares no metadata['autoreset_mode']; assuming next-step", stacklevel=2)
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)
