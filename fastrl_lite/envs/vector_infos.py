"""Giving each row of a vector env its own part of an info that is for all envs."""

from collections.abc import Iterable, Mapping

import numpy as np
from gymnasium.vector import VectorEnv

from fastrl_lite.envs.info_keys import InfoKeys, RawInfo
from fastrl_lite.envs.rollout import Rollout
from fastrl_lite.envs.simulators import Simulator
from fastrl_lite.envs.sub_envs import SubEnvs


class VectorInfos:
    """Without `info_keys` it does nothing."""

    def __init__(self, env: VectorEnv, keys: InfoKeys, sub_envs: SubEnvs | None, repeats_final: bool) -> None:
        self._env, self._keys, self._sub_envs = env, keys, sub_envs
        # An env that hides its resets, as Isaac Lab does, has one info for the whole call.
        self._has_one_info = repeats_final or isinstance(env, Simulator)

    def note_steps(
        self, rollout: Rollout, call: int, envs: Iterable[int], info: RawInfo, fallback: RawInfo | None = None
    ) -> None:
        if not self._keys.keys:
            return
        infos = self._split(info, envs, is_reset=False)
        if fallback:
            infos = {env: {**more, **infos[env]} for env, more in self._split(fallback, infos, is_reset=False).items()}
        for env, own in infos.items():
            rollout.put_info(call, env, own)

    def note_last_steps(self, rollout: Rollout, call: int, ended: np.ndarray, info: RawInfo) -> None:
        """Those of envs that were reset in the same call."""
        if not self._keys.keys:
            return
        final_info = info.get("final_info", info if self._has_one_info else None)
        if final_info is None:
            raise ValueError(f"{self._env} gives no 'final_info', so info_keys need it in next-step autoreset mode")
        if isinstance(final_info, np.ndarray | list):  # an info for each env, as before Gymnasium 1.0
            for env in ended.tolist():
                rollout.put_info(call, env, final_info[env])
        else:
            self.note_steps(rollout, call, ended, final_info)

    def note_resets(self, rollout: Rollout, envs: Iterable[int], info: RawInfo) -> None:
        if not self._keys.keys:
            return
        for env, own in self._split(info, envs, is_reset=True).items():
            rollout.infos[env] = self._keys.copy(own)

    def _split(self, info: RawInfo, envs: Iterable[int], is_reset: bool) -> dict[int, RawInfo]:
        if not isinstance(info, Mapping):
            raise TypeError(f"info_keys need one dict as the info of {self._env}: take away any DictInfoToList")
        envs = list(map(int, envs))
        infos: dict[int, RawInfo] = dict(zip(envs, self._keys.split(info, envs)))
        if self._sub_envs is None:
            return infos
        return {env: self._sub_envs.exact_info(env, own, is_reset) for env, own in infos.items()}
