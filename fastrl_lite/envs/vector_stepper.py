"""Stepping many envs at once."""

import dataclasses
import math
import multiprocessing.context
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch.utils.data import get_worker_info

from fastrl_lite import _interrupts
from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite._interrupts import deferred
from fastrl_lite._seeding import env_seed, find_rank, later_seed
from fastrl_lite.agents.driver import Agent, Driver
from fastrl_lite.data import StepBatch
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.factory import Task, describe_envs
from fastrl_lite.envs.groups.autoreset import check_autoreset, choose_mode
from fastrl_lite.envs.groups.base import EnvGroup, ask_agent, randomize, store_actions
from fastrl_lite.envs.groups.making import GroupOptions, make_group
from fastrl_lite.envs.groups.processes import ProcessGroup
from fastrl_lite.envs.groups.rollout import Rollout, select_carried
from fastrl_lite.envs.handle import EnvHandle, EnvState
from fastrl_lite.envs.info_keys import InfoKeys
from fastrl_lite.envs.ledger import draw_new_ids
from fastrl_lite.envs.plan import HOW_TO_DIVIDE, EnvPlan
from fastrl_lite.envs.random_actions import WarmUp
from fastrl_lite.envs.spaces import EnvSpaces
from fastrl_lite.envs.stepper import Stepper
from fastrl_lite.envs.vendors import ale, envpool
from fastrl_lite.envs.vendors.simulators import as_vector_env
from fastrl_lite.runtime.pipe import END, ItemKind, Length, Limit, Setting, State
from fastrl_lite.runtime.sharding import Shard, count_batches

_BATCH_BYTES = 64 << 20  # stepping, packing and merging each hold a copy of a batch


class _DefaultLength(int):
    """The default `rollout_len`, which wide rows shorten. A length that the user gave is kept, whatever it costs."""


_DEFAULT_ROLLOUT_LEN = _DefaultLength(32)


@dataclasses.dataclass
class _OpenEnvs:
    """What exists only while the envs are open in this process."""

    group: EnvGroup
    rollout: Rollout
    rollout_len: int  # as it was asked for
    driver: Driver | None = None


@dataclasses.dataclass
class _Run:
    info_keys: InfoKeys
    warm_up: WarmUp
    limit: Limit = dataclasses.field(default_factory=Limit)
    handles: dict[int, EnvHandle] = dataclasses.field(default_factory=dict)  # a vector env is under its first env's id
    is_vector: bool = False
    restart_count: int = 0  # of a vector env, which starts anew when it is divided
    needs_reset: bool = False  # an exception left the envs in the middle of a call
    needs_new_ids: bool = False
    asked_rows: int | None = None  # see `OnDemand`
    is_exact: bool = False  # of the asked rows
    ready: deque[StepBatch] = dataclasses.field(default_factory=deque)  # rows that were stepped and not yet given
    carried: State | None = None  # for the next `Rollout`, while there is none
    stepping: _OpenEnvs | None = None
    processes: ProcessGroup | None = None  # which has the open envs, while `handles` stay closed

    def finish_rollout(self, rollout: Rollout, calls: int, terminate_on_truncation: bool) -> None:
        rows = rollout.finish(calls, terminate_on_truncation)
        if count := len(rows.records):
            self.warm_up.stepped += count
            self.ready.append(StepBatch.from_rows(rows))

    def release_rollout(self) -> None:
        if self.stepping is not None:
            self.carried, self.stepping = self.stepping.rollout.save_carried(), None


class VectorStepper(Stepper):
    """Step many envs with one batched call of the agent, and yield their rows as `StepBatch`es.

    Iterating again continues the same episodes. `close()` closes the envs that the stepper made.

    Args:
        envs: An env id or a task `{"id": ..., "kwargs": {...}}`, with `num_envs`; a list of ids, tasks, factories or
            envs; or a Gymnasium `VectorEnv` or a factory of one. An env may be a PettingZoo game, parallel or
            turn-based (AEC), whose rows have `agent_id`.
        agent: A function or module from a batch of observations to actions or `(actions, extras)`, or an `AgentHead`.
            None takes random actions.
        num_envs: How many envs to make from one id, task or factory, over all workers.
        seed: Env `i` is seeded once, with `env_seed(seed, i)`. A vector env that has one generator for all its envs, as
            CartPole's native form does, gets the seed of its first. Random actions and exploration follow from it too.
        n: The exact number of rows in each pass, over all workers. None is endless.
        rollout_len: The calls of the agent in one batch. The default is 32, or fewer where a batch would pass 64 MiB.
        terminate_on_truncation: Also set `terminated` at a time limit. It never changes `discount`.
        info_keys: Keys of `info` to store, as `k` and `next_k`. A dict maps each key to its default.
        memory: A recurrent agent's hidden state at the start of an episode.
        state_keys: The parts of a Dict observation to keep. By default, all.
        random_steps: The number of warm-up rows, over all workers, that take random actions.
        dtype: The type of floating observations, for the agent and the rows alike, such as `torch.float32`.
        device: Where the agent gets its inputs. By default that is a module's own device, and otherwise the CPU.
        autoreset: A vector env's mode: "next_step", "same_step" or "disabled". Give it if the env declares none, or
            to confirm that your own wrapper around a same-step env also transforms the final observations.
        final_obs: "repeat" lets an episode's last `state` stand in for a final observation that the env does not give.
        global_state: Also store a game's `state()`, as `global_state` and `next_global_state`.
        processes: Step the envs or games in this many processes, while the agent stays in this one. The rows are those
            of the same list without it. An id with `num_envs` is then a list. A live env is copied at the first step,
            so later changes to it have no effect.
    """

    _run: _Run

    def __init__(
        self,
        envs: Any,
        agent: Agent | None = None,
        *,
        num_envs: int | None = None,
        seed: int | None = None,
        n: int | None = None,
        rollout_len: int = _DEFAULT_ROLLOUT_LEN,
        terminate_on_truncation: bool = False,
        info_keys: Iterable[str] = (),
        memory: Tree = None,
        state_keys: Iterable[str] | None = None,
        random_steps: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        autoreset: str | None = None,
        final_obs: str | None = None,
        global_state: bool = False,
        processes: int | None = None,
    ) -> None:
        self._autoreset, self._final_obs = check_autoreset(autoreset, final_obs), final_obs
        self._has_global_state = bool(global_state)
        self.num_envs = check_optional_int("num_envs", num_envs)
        self.n = check_optional_int("n", n, 0)
        self.rollout_len = (
            rollout_len if isinstance(rollout_len, _DefaultLength) else check_int("rollout_len", rollout_len)
        )
        self._plan = EnvPlan(envs, self.num_envs)
        self._processes = check_optional_int("processes", processes, 0)
        if self._processes:
            self._plan.use_single_envs()
        self.envs = self._plan.sources if isinstance(envs, Iterator) else envs
        self._own_rows: int | None = None  # this worker's share of `n`
        super().__init__(
            agent, seed, terminate_on_truncation, info_keys, memory, state_keys, random_steps, dtype, device
        )
        if (vector := as_vector_env(self._plan.sources[0])) is not None:
            choose_mode(vector, self._autoreset)  # for its errors
            if seed is not None and envpool.find_pool(vector) is not None:
                raise ValueError(
                    "an EnvPool takes its seeds when it is made, so seed cannot apply to this one. "
                    "Pass a factory of the pool, or leave out seed."
                )

    def prepare_pass(self) -> None:
        if self._shard.workers > 1 or get_worker_info() is not None:
            self.check_workers(self._shard.workers)
        super().prepare_pass()
        self._run.warm_up.divide(self._shard)
        envs = len(self._plan.sources)
        if not self._shard.envs(envs):
            self._own_rows = 0
        else:
            self._own_rows = None if self.n is None else self._shard.share(self.n, envs)

    def begin_pass(self, restart: bool) -> None:
        super().begin_pass(restart)
        run, waiting = self._run, self.outlet.ready
        while waiting:  # Ctrl-C, or a pipe that failed, left them. They count against the new pass.
            run.limit.total -= len(waiting[-1])
            run.ready.appendleft(waiting.pop())
        run.limit.start = run.limit.total

    def next_item(self) -> object:
        run = self._run
        left = None if self._own_rows is None else self._own_rows - run.limit.used
        if left is not None and left <= 0:
            return END
        while not run.ready:
            _interrupts.check_overdue()
            self._roll_out(left)
        batch = run.ready.popleft()
        count = len(batch)
        if left is not None and count > left:
            run.ready.appendleft(batch[left:])
            batch, count = batch[:left], left
        run.limit.total += count
        return batch

    def _roll_out(self, left: int | None) -> None:
        """Make up to `rollout_len` calls, and no more than are needed for the rows `left` in the pass, or asked for."""
        run, stepping = self._run, self._open()
        group, rollout, driver = stepping.group, stepping.rollout, stepping.driver
        for handle in run.handles.values():
            if handle.is_taken:
                raise handle.taken_error()
        if run.needs_reset:
            rollout.clear_flags()
            group.reset(rollout, list(range(len(run.handles))))
        run.needs_reset = True  # until this rollout is whole
        wanted = rows_if_whole = rollout.calls * group.size
        if left is not None and left < wanted:
            wanted = left
        if run.asked_rows is not None and run.asked_rows < wanted:
            wanted = max(1, run.asked_rows)
        most = wanted if run.is_exact else left
        may_stop_early = wanted < rows_if_whole  # or else the rows need no counting, which is slow
        warm_up = run.warm_up
        random_rows = 0
        if warm_up.stepped < warm_up.rows:
            random_rows = max(0, warm_up.rows_left(len(self._plan.sources)) - rollout.count_open_rows())
        calls = rows = 0
        try:
            while calls < rollout.calls and rows < wanted:
                count = min(group.size, most - rows) if most is not None and group.can_step_some else group.size
                actions = None if driver is None else ask_agent(driver, rollout, calls, count)
                if random_rows and driver is not None and actions is not None:
                    driver.check_random_steps()
                    random_rows -= randomize(actions, group, rollout, calls, min(random_rows, count))
                group.step(rollout, calls, actions, count)
                if driver is not None:
                    if driver.unclipped is not None:
                        store_actions(driver.unclipped, rollout, calls, count)
                    if driver.looks_back:
                        rollout.remember(calls, count)
                if may_stop_early:
                    rows += group.size - int(np.count_nonzero(rollout.is_filler[calls]))
                calls += 1
                if deferred.pressed_at is not None and _interrupts.is_overdue():
                    break
        finally:
            if calls:  # after an exception, the calls that went well open the next pass
                _interrupts.call_unforced(run.finish_rollout, rollout, calls, self.terminate_on_truncation)
        if rollout.reward_error is not None:
            raise rollout.reward_error
        run.needs_reset = False

    def _open(self) -> _OpenEnvs:
        run = self._run
        has_lost_envs = run.processes is not None and run.processes.has_stopped
        if run.stepping is not None and (has_lost_envs or run.stepping.rollout_len is not self.rollout_len):
            run.release_rollout()
        stepping = run.stepping = run.stepping or self._open_envs()
        if (stepping.driver and stepping.driver.agent) is not self.agent:
            arguments = stepping.group.action_spaces, run.info_keys.taken, self._life_seed, self._agent_memory
            stepping.driver = None if self.agent is None else Driver(self.agent, *arguments, self._device)
            stepping.rollout.forget_extras()
        return stepping

    def _open_envs(self) -> _OpenEnvs:
        """Make this worker's envs, or bring them back, and reset those that are not in an episode."""
        run = self._run
        env_ids = self._shard.envs(len(self._plan.sources))
        seed = later_seed(self._life_seed, run.restart_count) if run.restart_count else self._life_seed
        options = GroupOptions(self._state_format, self._autoreset, self._final_obs is not None, self._has_global_state)
        prepare = self._prepare_env()
        vector: gym.vector.VectorEnv | None = None
        to_reset = []
        for position, env_id in enumerate(env_ids):
            if env_id not in run.handles:
                run.handles[env_id] = EnvHandle(EnvState(None if seed is None else env_seed(seed, env_id)))
            if self._processes:
                continue
            handle = run.handles[env_id]
            if not handle.open(self._plan.source_of(env_id, len(env_ids))):
                to_reset.append(position)
            if prepare is not None:
                prepare(handle)
            vector = as_vector_env(handle.env)
            if vector is not None:
                run.is_vector, rank = True, find_rank().number
                env_ids = self._vector_ids(vector, env_ids, position)
                handle.seed_sub_envs(seed, env_ids, (env_id, run.restart_count, self._life, *([rank] if rank else [])))
                vector = as_vector_env(handle.env)
                break
        if self._processes and run.processes is None:
            run.processes = ProcessGroup(self._plan.sources, self._processes, run.info_keys, options, prepare)
        if run.processes is not None:
            to_reset = run.processes.open(run.handles)
        # Should the rest fail, a second try would find these envs open, and take them to be in their episodes.
        needed_reset, run.needs_reset = run.needs_reset, run.needs_reset or run.carried is not None
        group = run.processes or make_group(self._handles(), run.info_keys, options)
        if group.agent_of_seat:
            run.info_keys.reserve("agent_id")
        rollout = group.rollout_type(
            group.spaces,
            [env_ids[game] for game in group.game_of_seat] or env_ids,
            self.rollout_len,
            _BATCH_BYTES if isinstance(self.rollout_len, _DefaultLength) else None,
            group.resets_by_stepping,
            run.info_keys,
            self._agent_memory,
            group.agent_of_seat,
            clips_rewards=vector is not None and ale.needs_clipping(vector),
        )
        if run.carried is not None:
            rollout.load_carried(run.carried)
        if run.needs_new_ids:
            draw_new_ids(rollout.ledgers)
        group.reset(rollout, list(range(len(run.handles))) if run.carried is None else to_reset)
        run.carried, run.needs_new_ids, run.needs_reset = None, False, needed_reset
        return _OpenEnvs(group, rollout, self.rollout_len)

    def _prepare_env(self) -> Callable[[EnvHandle], None] | None:
        """A subclass may give a function that refuses or adjusts each env, in its own process, before it is reset."""
        return None

    def _preview_spaces(self) -> EnvSpaces:
        return self._plan.find_spaces(self._state_format)

    def _vector_ids(self, env: gym.vector.VectorEnv, env_ids: range, position: int) -> range:
        if len(self._plan.sources) == 1 and (self.num_envs in (None, env.num_envs)):
            if self._shard.workers > 1 and env.num_envs > 1:
                warnings.warn(f"one worker steps all of this vector env; to divide it, {HOW_TO_DIVIDE}", stacklevel=2)
            return range(env.num_envs)
        if position or env.num_envs != len(env_ids):
            raise ValueError(f"{env} is a vector env where {len(env_ids)} single env(s) were due: {HOW_TO_DIVIDE}")
        return env_ids

    # Hooks of the runtime

    def ask_for_rows(self, rows: int | None, exact: bool = False) -> None:
        self._run.asked_rows, self._run.is_exact = rows, exact

    def forget_demand(self) -> None:
        self.ask_for_rows(None)

    def has_items_waiting(self) -> bool:
        return bool(self._run.ready)

    def count_given_rows(self) -> int:
        return self._run.limit.total

    def count_envs(self) -> int | None:
        return len(self._plan.sources)

    def pass_limit(self) -> Limit | None:
        return None if self.n is None else self._run.limit

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def row_leaves(self) -> Sequence[Leaf]:
        stepping = self._run.stepping
        return () if stepping is None else stepping.group.spaces.schema(()).leaves

    def measure_pass(self, shard: Shard) -> Length:
        sources = self._plan.sources
        envs = len(shard.envs(len(sources)))
        if not envs or self.n is None:
            return Length(math.inf, math.inf) if envs else Length(0, 0)
        rows = shard.share(self.n, len(sources))
        # Vector envs and games have calls that give fewer rows, and wide rows shorten the default `rollout_len`.
        are_single = not self._plan.has_vector_form and all(isinstance(env, Task | gym.Env) for env in sources)
        if not are_single or isinstance(self.rollout_len, _DefaultLength):
            return Length(None, rows)
        return Length(count_batches(rows, envs * self.rollout_len, drop_last=False), rows)

    def describe_settings(self) -> dict[str, Setting]:
        envs = describe_envs(self._plan.sources) + (", as one vector env" if self._plan.has_vector_form else "")
        own: dict[str, Setting] = {"num_envs": len(self._plan.sources), "envs": envs}
        own |= {"autoreset": self._autoreset, "final_obs": self._final_obs, "global_state": self._has_global_state}
        return own | {"n": self.n, "rollout_len": int(self.rollout_len)} | super().describe_settings()

    def check_workers(self, workers: int) -> None:
        if self._processes:
            raise ValueError("a stepper with processes cannot run in workers or actors: use one or the other")
        self._plan.check_divisible()

    def keep_share(self, shard: Shard) -> None:
        run = self._run
        run.release_rollout()
        run.ready = deque(shard.keep(run.ready))
        if run.is_vector:  # it cannot be split, so each worker starts one of its own
            run.handles, run.carried = {}, None
            run.restart_count += 1
            return
        run.handles = {env_id: handle for env_id, handle in run.handles.items() if shard.owns(env_id)}
        run.carried = run.carried and select_carried(run.carried, shard)

    def save_progress(self, owed_rows: int) -> State:
        run = self._run
        undelivered = owed_rows + sum(map(len, run.ready))
        return {"limit": run.limit.save(owed_rows), "warm_up": run.warm_up.save(undelivered)}

    def take_over(self, life: int, progress: State | None) -> None:
        super().take_over(life, progress)
        if progress is not None:
            self._run.limit.load(progress["limit"])
            self._run.warm_up.load(progress["warm_up"])

    def close_own(self) -> None:
        super().close_own()
        self._plan.close()

    def __getstate__(self) -> dict[str, object]:
        if multiprocessing.context.get_spawning_popen() is not None:
            self._plan.check_divisible()
        return super().__getstate__()

    def _handles(self) -> list[EnvHandle]:
        return list(self._run.handles.values())

    def _close_envs(self) -> None:
        super()._close_envs()
        if self._run.processes is not None:
            self._run.processes.close()

    def _drivers(self) -> list[Driver | None]:
        return [] if self._run.stepping is None else [self._run.stepping.driver]

    def _adopt_copy(self) -> None:
        run = self._run
        run.release_rollout()
        run.needs_new_ids, run.processes = bool(run.handles), None
        if run.is_vector:  # its threads, if it has any, did not come along
            run.handles = {env_id: EnvHandle(handle.save()) for env_id, handle in run.handles.items()}

    def _env_states(self, state: State) -> Iterable[State]:
        return list(state["envs"].values())

    def _env_sources(self, state: State) -> Iterable[object]:
        return self._plan.list_examples()

    def _save_run(self) -> tuple[State, list[str | None]]:
        run = self._run
        envs = {env_id: handle.save() for env_id, handle in run.handles.items()}
        envs |= {} if run.processes is None else run.processes.save()
        state = {
            "limit": run.limit.save(),
            "warm_up": run.warm_up.save(),
            "info_leaves": run.info_keys.save_leaves(),
            "envs": {env_id: dataclasses.asdict(env) for env_id, env in envs.items()},
            "is_vector": run.is_vector,
            "restart_count": run.restart_count,
            "needs_reset": run.needs_reset,
            "needs_new_ids": run.needs_new_ids,
            "ready": list(run.ready),
            "carried": run.carried if run.stepping is None else run.stepping.rollout.save_carried(),
        }
        return state, [env.why_lost for env in envs.values()]

    def _set_run(self, state: State | None) -> None:
        run = self._run = _Run(InfoKeys(self.info_keys, self._has_global_state), WarmUp(self._random_steps))
        if state is None:
            return
        run.limit.load(state["limit"])
        run.warm_up.load(state["warm_up"])
        run.info_keys.load_leaves(state["info_leaves"])
        run.handles = {env_id: EnvHandle(EnvState(**env)) for env_id, env in state["envs"].items()}
        run.is_vector, run.restart_count = state["is_vector"], state["restart_count"]
        run.needs_reset, run.needs_new_ids = state["needs_reset"], state["needs_new_ids"]
        run.ready, run.carried = deque(state["ready"]), state["carried"]
