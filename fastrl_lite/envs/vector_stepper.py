"""Stepping many envs at once."""

import copy
import functools
import inspect
import multiprocessing.context
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from torch.utils.data import get_worker_info

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite.agents.driver import Driver
from fastrl_lite.data import StepBatch
from fastrl_lite.datapipes.iter import MapToIterConverter
from fastrl_lite.datapipes.map import MapDataPipe
from fastrl_lite.datapipes.sharding import Shard
from fastrl_lite.envs.factory import Task, resolve
from fastrl_lite.envs.fields import InfoKeys
from fastrl_lite.envs.fleets import ListFleet, VectorFleet
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.rollout import Rollout
from fastrl_lite.envs.seeding import env_seed, later_seed
from fastrl_lite.envs.stepper import Stepper

_HOW_TO_DIVIDE = "pass an id with num_envs, a list of ids or factories, or num_envs and a factory that takes num_envs"


class _Plan:
    """What the `envs` argument means: `sources` of an env or vector env each, or `sized(k)`, a vector env of k."""

    def __init__(self, envs: Any, num_envs: int | None) -> None:
        self.sized: Any = None
        if isinstance(envs, Iterable | MapDataPipe) and not isinstance(envs, str | Mapping | gym.Env):
            self.sources = list(map(resolve, envs if isinstance(envs, Iterable) else MapToIterConverter(envs)))
            if not self.sources:
                raise ValueError("envs is empty")
            live = [id(env) for env in self.sources if isinstance(env, gym.Env)]
            if len(set(live)) < len(live):
                raise ValueError("envs holds the same env twice; pass ids or factories, so that each is its own")
            found = len(self.sources)
        elif isinstance(source := resolve(envs), gym.vector.VectorEnv | gym.Env):
            self.sources, found = [source], getattr(source, "num_envs", 1)
        else:
            self.sources, found = [source] * (num_envs or 1), num_envs or 1
            if isinstance(source, Task):
                self.sized = source.vector_form if source.has_vector_form else None
            elif num_envs is not None and "num_envs" in inspect.signature(source).parameters:
                self.sized = source
        if num_envs not in (None, found):
            raise ValueError(f"num_envs is {num_envs}, but envs holds {found}")


class _Run:
    def __init__(self, info_keys: tuple[str, ...]) -> None:
        self.info_keys = InfoKeys(info_keys)
        self.shard = Shard()
        self.by_env: dict[int, EnvHandle] = {}  # a vector env stands under the id of its first env
        self.is_vector = False
        self.life = 0
        self.interrupted = self.renumber = False
        self.surplus: list[StepBatch] = []
        self.standing: list[Any] | None = None  # of a rollout that has yet to be rebuilt
        self.rollout: Any = None
        self.fleet: Any = None
        self.driver: Driver | None = None

    def handles(self) -> list[EnvHandle]:
        return list(self.by_env.values())

    def frozen(self) -> "_Run":
        other = copy.copy(self)
        other.by_env = {env_id: handle.frozen() for env_id, handle in self.by_env.items()}
        other.put_rollout_away()
        return other

    def put_rollout_away(self) -> None:
        if self.rollout is not None:
            self.standing = copy.deepcopy(self.rollout.standing())
        self.rollout = self.fleet = self.driver = None

    def adopt(self, shard: Shard, copied: bool) -> None:
        if self.by_env and (copied or shard != self.shard):
            self.put_rollout_away()
            self.surplus = shard.keep(self.surplus)
            if self.is_vector:
                self.by_env = self.frozen().by_env
            if self.is_vector and shard != self.shard:  # it cannot be split, so each worker starts one of its own
                self.by_env, self.standing, self.life = {}, None, self.life + 1
            elif shard != self.shard:
                keep = [at for at, env_id in enumerate(self.by_env) if shard.owns(env_id)]
                self.by_env = {env_id: handle for env_id, handle in self.by_env.items() if shard.owns(env_id)}
                self.standing = self.standing and [[entries[at] for at in keep] for entries in self.standing]
            self.renumber = copied
        self.shard = shard


class VectorStepper(Stepper):
    """Steps many envs with one call of the agent, and yields the rows of `rollout_len` calls as a `StepBatch`.

    `envs` is an id with `num_envs`; a list of ids, tasks, factories or envs; a Gymnasium `VectorEnv` in any
    autoreset mode; or a factory of one. With `n`, each pass yields exactly `n` rows over all workers.
    """

    def __init__(
        self,
        envs: Any,
        agent: Any = None,
        *,
        num_envs: int | None = None,
        seed: int | None = None,
        n: int | None = None,
        rollout_len: int = 32,
        terminate_on_truncation: bool = False,
        info_keys: Iterable[str] = (),
    ) -> None:
        self.num_envs = check_optional_int("num_envs", num_envs)
        self.n = check_optional_int("n", n, 0)
        self.rollout_len = check_int("rollout_len", rollout_len)
        self._plan = _Plan(envs, self.num_envs)
        self.envs = self._plan.sources if isinstance(envs, Iterator) else envs
        super().__init__(agent, seed, terminate_on_truncation, info_keys)

    def _new_run(self) -> _Run:
        return _Run(self.info_keys)

    def _check_divisible(self) -> None:
        if isinstance(self._plan.sources[0], gym.vector.VectorEnv):
            raise ValueError(f"a live VectorEnv cannot be divided among workers: {_HOW_TO_DIVIDE}")

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is not None:
            self._check_divisible()
        return super().__getstate__()

    def _items(self, fresh: bool) -> Iterator[StepBatch]:
        if self._shard.workers > 1 or get_worker_info() is not None:
            self._check_divisible()
        self._settle()
        run, envs = self._run, len(self._plan.sources)
        limit = None if self.n is None else self._shard.share(self.n, envs)
        while self._shard.envs(envs) and (limit is None or self._pass.used < limit):
            left = None if limit is None else limit - self._pass.used
            batch = run.surplus.pop(0) if run.surplus else self._roll(left)
            if left is not None and len(batch) > left:
                run.surplus.insert(0, batch[left:])
                batch = batch[:left]
            if len(batch):
                self._pass.total += len(batch)
                yield batch

    def _roll(self, wanted: int | None) -> StepBatch:
        run = self._run
        if run.rollout is None:
            self._open()
        if (run.driver and run.driver.agent) is not self.agent:
            arguments = run.fleet.action_space, run.info_keys.taken, self.seed
            run.driver = None if self.agent is None else Driver(self.agent, *arguments)
            run.rollout.extras.clear()
        rollout, fleet, driver, size = run.rollout, run.fleet, run.driver, run.fleet.size
        if run.interrupted:
            fleet.reset(rollout, list(range(size)))
        run.interrupted = True  # until this rollout is whole
        near_end = wanted is not None and wanted < self.rollout_len * size
        calls, left = 0, wanted or 0
        try:
            while calls < self.rollout_len and (left > 0 or not near_end):
                count = min(size, left) if near_end and fleet.steps_singly else size
                fleet.step(rollout, calls, driver and self._ask_agent(driver, rollout, calls), count)
                if driver and driver.wants_step:
                    rollout.remember(calls, count)
                if near_end:
                    left -= size - np.count_nonzero(rollout.no_row[calls])
                calls += 1
        except BaseException:
            if calls:  # the calls that went well open the next pass
                run.surplus.append(StepBatch._wrap(rollout.finish(calls, self.terminate_on_truncation)))
            raise
        packed = rollout.finish(calls, self.terminate_on_truncation)
        run.interrupted = False
        return StepBatch._wrap(packed)

    def _ask_agent(self, driver: Driver, rollout: Rollout, call: int) -> list[np.ndarray]:
        actions, extras = driver.act(rollout.spaces.state, [array[call] for array in rollout.states], rollout.context)
        for leaf in driver.extras or ():
            rollout.put_extra(leaf, call, extras[leaf.path][0])
        return actions

    def _open(self) -> None:
        """Make this worker's envs, or bring them back, and reset those that are not in an episode."""
        run, plan = self._run, self._plan
        env_ids: Any = self._shard.envs(len(plan.sources))
        seed = later_seed(self.seed, run.life) if run.life else self.seed
        to_reset = []
        for at, env_id in enumerate(env_ids):
            handle = run.by_env.setdefault(env_id, EnvHandle(None if seed is None else env_seed(seed, env_id)))
            source = functools.partial(plan.sized, num_envs=len(env_ids)) if plan.sized else plan.sources[env_id]
            to_reset += [at] if not handle.open(source) or run.standing is None else []
            run.is_vector = isinstance(handle.env, gym.vector.VectorEnv)
            if run.is_vector:
                env_ids = self._vector_ids(handle.env, env_ids, at)
                break
        fleet = VectorFleet(handle) if run.is_vector else ListFleet(run.handles())
        rollout = Rollout(fleet.spaces, env_ids, self.rollout_len, fleet.chained, run.info_keys)
        for target, saved in zip(rollout.standing(), run.standing or ()):
            target[:] = saved
        if run.renumber:
            rollout.renumber()
        fleet.reset(rollout, to_reset)
        run.fleet, run.rollout, run.standing, run.renumber = fleet, rollout, None, False

    def _vector_ids(self, env: gym.vector.VectorEnv, env_ids: range, position: int) -> range:
        if len(self._plan.sources) == 1 and (self.num_envs in (None, env.num_envs)):
            if self._shard.workers > 1 and env.num_envs > 1:
                warnings.warn(f"one worker steps all of this vector env; to divide it, {_HOW_TO_DIVIDE}", stacklevel=2)
            return range(env.num_envs)
        if position or env.num_envs != len(env_ids):
            raise ValueError(f"{env} is a vector env where {len(env_ids)} single env(s) were due: {_HOW_TO_DIVIDE}")
        return env_ids
