"""A Gymnasium vector env, in any autoreset mode, as a group of envs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from fastrl_lite.agents.masks import draw_legal
from fastrl_lite.data.cells import raw_bytes
from fastrl_lite.data.tree import Tree, label
from fastrl_lite.envs.fields import Spaces, checked_leaves, plain_dtype, to_numpy
from fastrl_lite.envs.groups.autoreset import (
    choose_mode,
    final_observations,
    info_before_reset,
    is_of_tensors,
    observations_of,
    with_final_statistics,
)
from fastrl_lite.envs.groups.base import EnvGroup
from fastrl_lite.envs.groups.rollout import Rollout, put
from fastrl_lite.envs.groups.vector_infos import SubEnvs, VectorInfos, can_be_watched
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.info_keys import InfoKeys, RawInfo
from fastrl_lite.envs.kinds import explain_old_step, list_wrappers
from fastrl_lite.envs.spaces import StateFormat, spaces_of
from fastrl_lite.envs.vendors import ale


class VectorGroup(EnvGroup):
    """Steps a vector env in the mode that `autoreset` or the env gives, and checks that mode as episodes end.

    With `repeats_final`, the last state stands in where a same-step env gives no final observation.
    """

    can_step_some = False

    def __init__(
        self,
        handle: EnvHandle,
        env: gym.vector.VectorEnv,
        info_keys: InfoKeys,
        state_format: StateFormat,
        autoreset: str | None,
        repeats_final: bool,
    ) -> None:
        self.handle, self.env, self.size = handle, env, env.num_envs
        inner = env.unwrapped  # ALE tells its batch_size, and EnvPool only that it is smaller
        if getattr(inner, "batch_size", self.size) != self.size or getattr(inner, "is_async", False):
            raise ValueError(
                "a vector env whose batch_size is below its num_envs steps only some envs; make them equal"
            )
        self.action_spaces = [env.single_action_space]
        self.spaces = Spaces(*spaces_of(env, state_format))
        if self.spaces.nested_sequences:
            raise TypeError(
                f"{env} does not batch the parts of {label(self.spaces.nested_sequences[0])!r}, a Sequence of a Dict "
                "or a Tuple. Pass a list of single envs."
            )
        self.mode, self._is_declared = choose_mode(env, autoreset)
        self._is_stated, self._repeats_final = autoreset is not None, repeats_final
        self.resets_by_stepping = self.mode is AutoresetMode.NEXT_STEP
        self._info_keys, self._is_masked = info_keys, self.spaces.is_masked(info_keys.keys)
        if self.mode is AutoresetMode.DISABLED:
            _check_episode_statistics(env, info_keys)
        self._dtype, self._shape = plain_dtype(self.spaces.state), (self.size, *self.spaces.state[0].shape)
        self._sub_envs = SubEnvs(env, info_keys, state_format) if can_be_watched(env) else None
        self._infos = VectorInfos(env, info_keys, self._sub_envs, repeats_final)
        self._lives = ale.LifeWatcher() if ale.is_atari_vector(inner) else None
        is_number = isinstance(env.single_observation_space, gym.spaces.Discrete)  # which no reset can overwrite
        self._trusts_finals = is_number or self._is_stated or self._sub_envs is not None or self._lives is not None
        self._checks_fillers = self.resets_by_stepping

    def reset(self, rollout: Rollout, positions: list[int]) -> None:
        if not positions:
            return
        with self._watched():
            observation, info = self.handle.reset()
        put(rollout.states, 0, checked_leaves(observation, self.spaces.state, (self.size,)))
        if self._lives is not None:
            self._lives.have_gone_on(info)
        self._infos.note_resets(rollout, range(self.size), info)
        rollout.restart(list(range(self.size)))

    def draw_actions(self, rollout: Rollout, call: int, columns: Sequence[int]) -> list[np.ndarray]:
        random = self.handle.actions
        drawn = [part[list(columns)] for part in checked_leaves(random.sample(), self.spaces.action, (self.size,))]
        for row, mask in enumerate(rollout.find_masks(call, columns)):
            if mask is not None:
                drawn[0][row] = draw_legal(self.action_spaces[0], mask, random.space.np_random)
        return drawn

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        if actions is None and self._is_masked:
            actions = self.draw_actions(rollout, call, range(self.size))
        action = self.handle.actions.sample() if actions is None else self.spaces.action_for_env(actions)
        if self.spaces.has_plain_actions:
            rollout.actions[0][call] = action
        else:
            put(rollout.actions, call, actions or checked_leaves(action, self.spaces.action, (self.size,)))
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
            put(rollout.states, call + 1, checked_leaves(observation, self.spaces.state, (self.size,)))
        if not type(reward) is type(terminated) is type(truncated) is np.ndarray:
            reward, terminated, truncated = to_numpy(reward), to_numpy(terminated), to_numpy(truncated)
        rollout.reward[call], rollout.terminated[call], rollout.truncated[call] = reward, terminated, truncated
        if not self.resets_by_stepping:
            self._end_episodes(rollout, call, observation, info)
            return
        np.logical_or(terminated, truncated, rollout.is_filler[call + 1])
        if self._checks_fillers and rollout.is_filler[call].any():
            self._check_fillers(rollout, call)
        if info:
            self._check_next_step_mode(rollout, call, info)
        if self._info_keys.keys:
            self._infos.note_steps(rollout, call, np.flatnonzero(~rollout.is_filler[call]), info)
            self._infos.note_resets(rollout, np.flatnonzero(rollout.is_filler[call]), info)

    def _check_next_step_mode(self, rollout: Rollout, call: int, info: RawInfo) -> None:
        if self._lives is not None and (rollout.is_filler[call] & self._lives.have_gone_on(info)).any():
            raise ValueError(
                f"{self.env} ended an episode and did not reset, as it does with life_loss_info=True, so the step "
                "after each lost life would be dropped. Give it autoreset_mode='SameStep' too, or episodic_life=True."
            )
        has_finals = "final_obs" in info or "final_observation" in info
        if has_finals and self._shows_a_reset(rollout, call, np.flatnonzero(rollout.is_filler[call + 1]), info):
            raise ValueError(
                f"{self.env} resets in the step that ends an episode, but its mode is next-step. Pass "
                "autoreset='same_step', or declare its own: "
                "self.metadata = self.metadata | {'autoreset_mode': AutoresetMode.SAME_STEP}"
            )

    def _check_fillers(self, rollout: Rollout, call: int) -> None:
        """A call that only resets an env ends nothing, and pays nothing unless a wrapper shifts the rewards."""
        fillers = rollout.is_filler[call]
        ends_again = rollout.is_filler[call + 1, fillers].any()
        if ends_again or (not self._is_declared and rollout.reward[call, fillers].any()):
            raise ValueError(
                f"{self.env} {'ended an episode' if ends_again else 'gave a reward'} in the step after an episode's "
                "end, which in next-step mode only resets. If that is its mode, declare it in "
                "metadata['autoreset_mode']; otherwise pass autoreset='same_step' or 'disabled'."
            )
        self._checks_fillers = not self._is_declared  # a declared mode is checked only once, for speed

    def _end_episodes(self, rollout: Rollout, call: int, observation: Tree, info: RawInfo) -> None:
        """In same-step or disabled mode, an episode's last observation and the next one's first come in one call."""
        for next_states, states in zip(rollout.next_states, rollout.states):
            next_states[call] = states[call + 1]
        done = rollout.terminated[call] | rollout.truncated[call]
        ended = np.flatnonzero(done)
        # A game that has only lost a life is where its observation shows, and ALE leaves its `final_obs` unwritten.
        was_reset = ended if self._lives is None else np.flatnonzero(done > self._lives.have_gone_on(info))
        if self._info_keys.keys:
            earlier = info_before_reset(info, observation, self.spaces.state)
            self._infos.note_steps(rollout, call, np.flatnonzero(~done), info, earlier)
        if not len(ended):
            return
        if self.mode is AutoresetMode.SAME_STEP or self._has_reset_itself(rollout, call, ended, info):
            self._take_finals(rollout, call, was_reset, info)
            info = with_final_statistics(info) if self._info_keys.keys else info
            self._infos.note_last_steps(rollout, call, ended, info)
        else:
            self._infos.note_steps(rollout, call, ended, info)
            info = self._reset_ended(rollout, call, done)
        self._infos.note_resets(rollout, ended, info)

    def _has_reset_itself(self, rollout: Rollout, call: int, ended: np.ndarray, info: RawInfo) -> bool:
        """In disabled mode. A wrapper may do so, and leave the declaration of the env inside as it is."""
        has_reset = self._shows_a_reset(rollout, call, ended, info)
        if has_reset and self._is_stated:
            raise ValueError(
                f"autoreset is 'disabled', but {self.env} resets in the step that ends an episode: pass 'same_step'"
            )
        return has_reset

    def _reset_ended(self, rollout: Rollout, call: int, done: np.ndarray) -> RawInfo:
        leaves = self.spaces.state
        with self._watched():
            observation, info = self.env.reset(options={"reset_mask": done.copy()})
        # Whoever declares this mode knows of `reset_mask`. Any other env may ignore it, as simulators do.
        if not self._is_declared or is_of_tensors(observation, leaves):
            for part, states in zip(checked_leaves(observation, leaves, (self.size,)), rollout.states):
                if raw_bytes(part[~done]) != raw_bytes(states[call + 1, ~done]):
                    raise ValueError(
                        f"with autoreset 'disabled', {self.env} must reset only the envs of options['reset_mask'], "
                        "but it changed the observations of others. Let it reset them itself, and pass that mode."
                    )
        for env, state in observations_of(observation, np.flatnonzero(done), leaves).items():
            put(rollout.states, (call + 1, env), state)
        return info

    def _take_finals(self, rollout: Rollout, call: int, envs: np.ndarray, info: RawInfo) -> None:
        finals = final_observations(info, envs, self.spaces.state)
        if len(finals) < len(envs) and not self._repeats_final:
            raise ValueError(
                f"{self.env} is in same-step autoreset mode, but its info has no 'final_obs' or 'final_observation', "
                "so an episode's last next_state is lost. Check its mode, have it give one, or pass final_obs='repeat' "
                "to let the last state stand in."
            )
        for env in envs.tolist():
            last_state = (states[call, env] for states in rollout.states)
            put(rollout.next_states, (call, env), finals.get(env, last_state))
        if finals and not self._trusts_finals:
            if not self._shows_a_reset(rollout, call, envs, info):
                raise ValueError(
                    f"the final observation that {self.env} gave equals the next episode's first. If the env rewrites "
                    "one array, its reset has overwritten that next_state: return a copy from step. If the two "
                    "really are equal, pass autoreset='same_step'."
                )
            self._trusts_finals = True  # an env that rewrites one array does so from its first episode on

    def _shows_a_reset(self, rollout: Rollout, call: int, ended: np.ndarray, info: RawInfo) -> bool:
        """Whether the info has a final observation that differs from what the call returned for that env."""
        for env, finals in final_observations(info, ended, self.spaces.state).items():
            returned = [raw_bytes(states[call + 1, env, ...]) for states in rollout.states]
            if returned != list(map(raw_bytes, finals)):
                return True
        return False

    def _watched(self) -> AbstractContextManager[None]:
        return nullcontext() if self._sub_envs is None else self._sub_envs.watched()


def _check_episode_statistics(env: gym.vector.VectorEnv, info_keys: InfoKeys) -> None:
    """Gymnasium's vector `RecordEpisodeStatistics` restarts every env's sums when only some envs are reset."""
    for wrapper in list_wrappers(env):
        if isinstance(wrapper, gym.wrappers.vector.RecordEpisodeStatistics):
            name = vars(wrapper).get("_stats_key", "episode")
            if any(key.partition(".")[0] == name for key in info_keys.keys):
                raise ValueError(
                    f"info_keys reads {name!r} from a vector RecordEpisodeStatistics, whose sums are wrong when "
                    "autoreset is disabled. Use the rows' total_reward and step_n, or wrap each env instead."
                )
