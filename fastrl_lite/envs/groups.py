"""Groups of envs, which `VectorStepper` steps into a rollout: a list, or a vector env in any autoreset mode."""

import warnings
from collections.abc import Iterable
from typing import Protocol, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from fastrl_lite.envs.fields import RawInfo, Spaces, copied, nested, parts
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.rollout import Rollout


class EnvGroup(Protocol):
    """Envs that an agent acts in with one call. Each has a position, which is its column in the rollout."""

    size: int
    spaces: Spaces
    action_space: gym.Space  # of one env
    resets_by_stepping: bool  # whether the call after an episode's end only resets that env, and is no row
    can_step_some: bool  # whether `step` heeds `count`

    def reset(self, rollout: Rollout, positions: list[int]) -> None:
        """Start new episodes in at least these envs, and put their states in the rollout's first call."""

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        """Step the first `count` envs, at random if there are no actions, and reset those that end.

        It fills in the results of `call`, and the states of the next.
        """


class ListGroup:
    """Plain envs, stepped by our own loop, which is quicker than `SyncVectorEnv` and can stop after any env."""

    resets_by_stepping = False
    can_step_some = True

    def __init__(self, handles: list[EnvHandle]) -> None:
        self.handles, self.size = handles, len(handles)
        self.envs = [cast(gym.Env, handle.env) for handle in handles]
        first, *others = self.envs
        self.action_space = first.action_space
        self.spaces = Spaces(first.observation_space, first.action_space)
        for env in others:
            if not self.spaces.fit(Spaces(env.observation_space, env.action_space)):
                raise ValueError(f"envs must all have the same shapes and dtypes, but {env} differs from {first}")

    def reset(self, rollout: Rollout, positions: list[int]) -> None:
        for env in positions:
            observation, info = self.handles[env].reset()
            rollout.put_state((0, env), copied(observation, self.spaces.state))
            rollout.infos[env] = rollout.info_keys.copy(info)
        rollout.restart(positions)

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        put_action, put_next_state, keys = rollout.put_action, rollout.put_next_state, rollout.info_keys.keys
        leaves, rewards, ended = self.spaces.action, rollout.reward[call], []
        shape = self.spaces.state[0].shape
        rollout.terminated[call] = rollout.truncated[call] = False
        handles, envs = self.handles, self.envs
        for env in range(count):
            action = handles[env].actions.sample() if actions is None else nested((a[env] for a in actions), leaves)
            put_action((call, env), action)
            observation, reward, terminated, truncated, info = envs[env].step(action)
            if getattr(observation, "shape", None) != shape:  # or NumPy might broadcast it without a word
                observation = copied(observation, self.spaces.state)
            put_next_state((call, env), observation)
            rewards[env] = reward if isinstance(reward, float) else np.asarray(reward).item()
            if keys:
                rollout.put_info(call, env, info)
            if terminated or truncated:
                rollout.terminated[call, env], rollout.truncated[call, env] = bool(terminated), bool(truncated)
                ended.append(env)
        self._start_next_call(rollout, call, count, ended)

    def _start_next_call(self, rollout: Rollout, call: int, count: int, ended: list[int]) -> None:
        for states, next_states in zip(rollout.states, rollout.next_states):
            states[call + 1] = next_states[call]
            if count < self.size:
                states[call + 1, count:] = states[call, count:]
                rollout.is_filler[call, count:] = True
        for env in ended:
            observation, info = self.handles[env].reset()
            rollout.put_state((call + 1, env), copied(observation, self.spaces.state))
            if rollout.info_keys.keys:
                rollout.infos[env] = rollout.info_keys.copy(info)


class VectorGroup:
    """A Gymnasium `VectorEnv`."""

    can_step_some = False

    def __init__(self, handle: EnvHandle, env: gym.vector.VectorEnv) -> None:
        self.handle, self.env, self.size = handle, env, env.num_envs
        inner = self.env.unwrapped  # ALE tells its batch_size, and EnvPool only that it is smaller
        if getattr(inner, "batch_size", self.size) != self.size or getattr(inner, "is_async", False):
            raise ValueError(
                "a vector env whose batch_size is below its num_envs steps only some envs; make them equal"
            )
        self.action_space = self.env.single_action_space
        self.spaces = Spaces(self.env.single_observation_space, self.action_space)
        self.mode = _autoreset_mode(self.env)
        self.resets_by_stepping = self.mode is AutoresetMode.NEXT_STEP

    def reset(self, rollout: Rollout, positions: list[int]) -> None:
        if positions:
            observation, info = self.handle.reset()
            rollout.put_state(0, copied(observation, self.spaces.state, (self.size,)))
            self._note_resets(rollout, range(self.size), info)
            rollout.restart(list(range(self.size)))

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        action = self.handle.actions.sample() if actions is None else nested(actions, self.spaces.action)
        rollout.put_action(call, action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        rollout.put_state(call + 1, observation)
        rollout.reward[call], rollout.terminated[call], rollout.truncated[call] = reward, terminated, truncated
        if self.resets_by_stepping:
            np.logical_or(terminated, truncated, out=rollout.is_filler[call + 1])
            if rollout.info_keys.keys:
                self._note_steps(rollout, call, np.flatnonzero(~rollout.is_filler[call]), info)
                self._note_resets(rollout, np.flatnonzero(rollout.is_filler[call]), info)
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

    def _take_final(self, rollout: Rollout, call: int, ended: np.ndarray, info: RawInfo) -> None:
        if "final_obs" not in info:
            raise ValueError(f"{self.env} declares same-step autoreset, but its info has no 'final_obs'")
        if rollout.info_keys.keys and "final_info" not in info:
            raise ValueError(f"{self.env} gives no 'final_info', so info_keys need it in next-step autoreset mode")
        final = info["final_obs"]
        has_one_for_each_env = isinstance(final, np.ndarray | list)  # or else it is nested arrays with an env axis
        leaves = self.spaces.state
        for env in ended:
            own = final[env] if has_one_for_each_env else nested((part[env] for part in parts(final, leaves)), leaves)
            rollout.put_next_state((call, env), own)
        self._note_steps(rollout, call, ended, info.get("final_info", {}))

    def _note_steps(self, rollout: Rollout, call: int, envs: Iterable[int], info: RawInfo) -> None:
        if not rollout.info_keys.keys:
            return
        for env in envs:
            rollout.put_info(call, env, rollout.info_keys.of_one(info, env))

    def _note_resets(self, rollout: Rollout, envs: Iterable[int], info: RawInfo) -> None:
        if not rollout.info_keys.keys:
            return
        for env in envs:
            rollout.infos[env] = rollout.info_keys.copy(rollout.info_keys.of_one(info, env))


def _autoreset_mode(env: gym.vector.VectorEnv) -> AutoresetMode:
    # The attribute comes first: ALE and SyncVectorEnv write their mode into metadata that a class shares.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        warnings.warn(f"{env} declares no metadata['autoreset_mode']; assuming next-step", stacklevel=2)
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)
