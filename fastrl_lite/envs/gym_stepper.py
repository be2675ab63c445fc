"""Stepping envs one at a time.

An env's id is its position among the distinct envs that the source has yielded. A copy or a resumed run has other env
objects, so it reads the source from the start until it has seen as many, and only then goes to its place in it.
"""

import contextlib
import copy
import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence

import gymnasium as gym
import torch

from fastrl_lite._arguments import check_choice
from fastrl_lite._holders import Local
from fastrl_lite._seeding import env_seed
from fastrl_lite.agents.driver import Agent, Driver
from fastrl_lite.data import SimpleStep
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import Tree
from fastrl_lite.datapipes import iter as pipes
from fastrl_lite.datapipes import map as maps
from fastrl_lite.envs.capture import copy_loses_changes
from fastrl_lite.envs.factory import Deferred, TypeTransformer, describe_envs, make_env
from fastrl_lite.envs.handle import EnvHandle, EnvState
from fastrl_lite.envs.info_keys import InfoKeys
from fastrl_lite.envs.ledger import draw_new_ids, new_ledgers
from fastrl_lite.envs.random_actions import WarmUp
from fastrl_lite.envs.single_env import SingleEnv, StepOptions, check_single
from fastrl_lite.envs.spaces import EnvSpaces, spaces_of
from fastrl_lite.envs.stepper import Stepper
from fastrl_lite.runtime.foreign import as_nodes
from fastrl_lite.runtime.graph import find_dps, pipe_name, walk
from fastrl_lite.runtime.pipe import (
    END,
    ItemKind,
    Length,
    Node,
    Setting,
    State,
    chain_to,
    load_nodes,
    prepare,
    rewind,
    save_nodes,
)
from fastrl_lite.runtime.sharding import Shard

_IDLE_VISITS = 100_000  # a worker that has found no env of its own by then has none
_EMPTY = "the source of GymStepper is empty: it yielded no envs"
_ONLY_PASS_ON = (pipes.MapToIterConverter, pipes.InMemoryCacheHolder, pipes.Cycler, pipes.Header, pipes.ShardingFilter)


@dataclasses.dataclass
class _Run:
    info_keys: InfoKeys
    warm_up: WarmUp
    slots: dict[int, SingleEnv] = dataclasses.field(default_factory=dict)
    visits: int = 0  # to envs, in this pass of the source
    visits_to_see_all: int = 0
    source_has_ended: bool = True
    owed_steps: int = 0  # which a dead worker had taken, but not delivered
    options: StepOptions | None = None
    steps: int = 0  # since it was built or loaded


@dataclasses.dataclass
class _Seen:
    """The env objects of this process. Each is kept, so that its `id` stays its own."""

    positions: dict[int, int] = dataclasses.field(default_factory=dict)
    envs: list[object] = dataclasses.field(default_factory=list)
    is_complete: bool = False  # whether it has all that the run had seen


class GymStepper(Stepper):
    """Step each env that the source yields, once, and yield that step as a `SimpleStep`.

    Args:
        source_datapipe: An iterable of Gymnasium envs, which usually cycles through the same ones.
        agent: A function or module from a batch of one observation to an action or `(action, extras)`, or an
            `AgentHead`. None takes random actions.
        seed: The seed of the envs and of random actions, applied as `seed_mode` says.
        synchronized_reset: Make a finished env wait until all have finished. An episode's first visit to an env then
            only resets it.
        include_images: Add `image`, the render of `state`.
        terminate_on_truncation: Also set `terminated` at a time limit. It never changes `discount`.
        seed_mode: "distinct" seeds env `i` once, with `env_seed(seed, i)`. "repeat" gives `seed` to every env at every
            reset, so that all episodes are alike. None repeats too, but a `seed` is then refused before a `sink`,
            `replay` or `rollouts`.
        info_keys: Keys of `info` to store, as `k` and `next_k`. A dict maps each key to its default.
        memory: A recurrent agent's hidden state at the start of an episode.
        state_keys: The parts of a Dict observation to keep. By default, all.
        random_steps: The number of warm-up rows, over all workers, that take random actions.
        dtype: The type of floating observations, for the agent and the rows alike, such as `torch.float32`.
        device: Where the agent gets its inputs. By default that is a module's own device, and otherwise the CPU.
    """

    _run: _Run

    def __init__(
        self,
        source_datapipe: Iterable[object],
        agent: Agent | None = None,
        seed: int | None = None,
        synchronized_reset: bool = False,
        include_images: bool = False,
        terminate_on_truncation: bool = False,
        *,
        seed_mode: str | None = None,
        info_keys: Iterable[str] = (),
        memory: Tree = None,
        state_keys: Iterable[str] | None = None,
        random_steps: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(source_datapipe, Iterable) or isinstance(source_datapipe, str):
            raise TypeError(f"source_datapipe must be an iterable of envs, not a {type(source_datapipe).__name__}")
        self.source_datapipe = source_datapipe
        self.synchronized_reset = bool(synchronized_reset)
        self.include_images = bool(include_images)
        self.seed_mode = check_choice("seed_mode", seed_mode, ("repeat", "distinct", None))
        self._seen = Local(_Seen)
        super().__init__(
            agent, seed, terminate_on_truncation, info_keys, memory, state_keys, random_steps, dtype, device
        )

    def list_inputs(self) -> list[Node]:
        return [*as_nodes(self, [self.source_datapipe]), *super().list_inputs()]

    def check_chain(self) -> None:
        super().check_chain()
        # A cycle over copies would bring new envs each time, and no episode would pass step 1.
        uncached = walk(self.source_datapipe, stop_at=lambda pipe: isinstance(pipe, pipes.InMemoryCacheHolder))
        for pipe in [*uncached, *filter(_copies_lose_changes, walk(self.source_datapipe))]:
            if isinstance(pipe, pipes.IterableWrapper):
                pipe.gives_envs = True
            elif pipe_name(pipe) == "IterableWrapper":  # torch's own
                vars(pipe)["deepcopy"] = False

    def prepare_pass(self) -> None:
        super().prepare_pass()
        run = self._run
        before = run.options
        run.options = StepOptions(
            self.agent,
            self._life_seed,
            run.info_keys,
            self._agent_memory,
            self.synchronized_reset,
            self.include_images,
            self.terminate_on_truncation,
            os.getpid(),
            self._state_format,
            self._device,
        )
        run.warm_up.divide(self._shard)
        if run.options != before:
            for slot in run.slots.values():
                slot.set_options(run.options)
        self._defer_other_workers_envs()
        if run.visits_to_see_all and not self._seen.value.is_complete:
            self._see_envs_again()

    def begin_pass(self, restart: bool) -> None:
        super().begin_pass(restart)
        run = self._run
        restart = restart and run.source_has_ended and not self.outlet.ready
        if restart:
            run.visits, run.source_has_ended, self.outlet.is_drained = 0, False, False
        self.list_inputs()[0].begin_pass(restart)

    def next_item(self) -> object:
        run = self._run
        seen, source = self._seen.value, self.outlet.chains[0]
        options, warm_up = run.options, run.warm_up
        assert options is not None
        idle_visits = 0
        while idle_visits <= _IDLE_VISITS:
            env = self._owed_env() if run.owed_steps else source.next_item()
            if env is END:
                self._end_pass()
                break
            run.visits += 1
            env_id = seen.positions.get(id(env))
            if env_id is None:
                env_id = self._note_new_env(env)
                run.visits_to_see_all = max(run.visits_to_see_all, run.visits)
            slot = run.slots.get(env_id) or self._new_slot(env_id)
            if slot is None:
                idle_visits += not run.slots
                continue
            # The envs seen so far will do: a share that is used up in the first round does not grow again.
            is_random = warm_up.stepped < warm_up.rows and warm_up.rows_left(len(seen.envs)) > 0
            try:
                is_plain_step = slot.is_running and slot.is_open and not options.synchronized_reset
                step = slot.step(is_random) if is_plain_step else _visit(run, slot, env, options, is_random)
            except BaseException:
                for slot in run.slots.values():
                    slot.is_running = slot.is_waiting = False
                raise
            if step is not None:
                run.steps += 1
                warm_up.stepped += 1
                if run.owed_steps:
                    run.owed_steps -= 1
                return step
        return END

    def _end_pass(self) -> None:
        self._run.source_has_ended = True
        if not self._seen.value.envs and not self._run.visits:
            raise ValueError(_EMPTY)

    def _preview_spaces(self) -> EnvSpaces:
        env = _check_yielded(self._seen.value.envs[0] if self._seen.value.envs else self._peek(1)[0])
        if not isinstance(env, Deferred):
            return spaces_of(check_single(env), self._state_format)
        with contextlib.closing(make_env(env)) as made:
            return spaces_of(check_single(made), self._state_format)

    def _peek(self, count: int) -> list[object]:
        """The first items of the source, which will still come first."""
        source = self.source_datapipe
        if isinstance(source, Iterator):
            first = list(itertools.islice(source, count))
            self.source_datapipe = itertools.chain(first, source)
        elif self.list_inputs()[0].goes_on():
            raise ValueError("the source of this GymStepper gives each env only once: ask for spaces after a step")
        else:
            self.check_chain()
            prepare(self.list_inputs()[0])
            first = self._read_from_start(count)
        if not first:
            raise ValueError(_EMPTY)
        return first

    def _read_from_start(self, visits: int) -> list[object]:
        """The first items of a source that starts again at each pass. It is then put back in its place."""
        source = self.list_inputs()[0]
        place = copy.deepcopy(save_nodes(source))
        rewind(source)
        source.begin_pass(restart=True)
        envs = list(itertools.islice(iter(chain_to(source).next_item, END), visits))
        load_nodes(source, place)
        return envs

    def _note_new_env(self, env: object) -> int:
        _check_yielded(env)
        seen = self._seen.value
        seen.positions[id(env)] = len(seen.envs)
        seen.envs.append(env)
        seen.is_complete = True
        return len(seen.envs) - 1

    def _see_envs_again(self) -> None:
        """A source that cannot be read from its start gives the envs their ids in the order that they come."""
        seen = self._seen.value
        seen.is_complete = True
        if not self.list_inputs()[0].goes_on():
            self._note_envs(self._read_from_start(self._run.visits_to_see_all))

    def _note_envs(self, envs: Iterable[object]) -> None:
        for env in envs:
            if id(env) not in self._seen.value.positions:
                self._note_new_env(env)

    def _new_slot(self, env_id: int) -> SingleEnv | None:
        if not self._shard.owns(env_id):
            return None
        reseeds = self.seed_mode != "distinct"
        seed = self._life_seed
        seed = seed if reseeds or seed is None else env_seed(seed, env_id)
        slot = self._run.slots[env_id] = SingleEnv(EnvHandle(EnvState(seed, reseeds)), new_ledgers([env_id]))
        return slot

    def _owed_env(self) -> object:
        envs = self._seen.value.envs
        own = self._shard.envs(len(envs))
        return envs[own[self._run.owed_steps % len(own)]] if own else END

    def _defer_other_workers_envs(self) -> None:
        """A worker makes only its own envs, unless a pipe of the user's needs to see them all."""
        if self._shard.workers > 1:
            chain = walk(self.source_datapipe, stop_at=lambda pipe: isinstance(pipe, TypeTransformer))
            makers = [pipe for pipe in chain if not isinstance(pipe, _ONLY_PASS_ON)]
            if len(makers) == 1 and isinstance(makers[0], TypeTransformer):
                makers[0].defer()

    # Hooks of the runtime

    def check_for_training(self, consumer: str) -> None:
        """Refuse a repeated seed. `consumer` names the pipe that stores these rows or hands them to a learner."""
        if self.seed is not None and self.seed_mode is None:
            raise ValueError(
                f"GymStepper gives its seed to every env at every reset, so {consumer} would get copies of one "
                "episode. Pass seed_mode='distinct', or seed_mode='repeat' if the copies are meant."
            )

    def count_given_rows(self) -> int:
        return self._run.steps - len(self.outlet.ready)

    def item_kind(self) -> ItemKind:
        return ItemKind.ROW

    def row_leaves(self) -> Sequence[Leaf]:
        return next((slot.schema.leaves for slot in self._run.slots.values() if slot.schema is not None), ())

    def describe_settings(self) -> dict[str, Setting]:
        own: dict[str, Setting] = {"envs": [describe_envs(envs) for envs in _env_lists(self.source_datapipe)]}
        own |= {"synchronized_reset": self.synchronized_reset, "include_images": self.include_images}
        return own | {"seed_mode": self.seed_mode or "repeat"} | super().describe_settings()

    def measure_pass(self, shard: Shard) -> Length:
        visits = self.list_inputs()[0].measure_pass(Shard()).items
        if visits is None or (self.synchronized_reset and visits != math.inf):
            return Length()
        if shard.workers > 1:
            counts = [len(envs) for envs in _env_lists(self.source_datapipe)]
            if len(counts) != 1 or not _only_repeats_its_list(self.source_datapipe):
                return Length()
            has_end = visits != math.inf
            visits = shard.share(int(visits), counts[0]) if has_end else visits if shard.envs(counts[0]) else 0
        return Length(visits, visits)

    def load_state_dict(self, state: State, trust: bool = False) -> None:
        super().load_state_dict(state, trust)
        seen = self._seen.value
        seen.is_complete = False
        if isinstance(self.source_datapipe, Iterator) and not seen.envs:  # a new one, such as an `itertools.cycle`
            self._note_envs(itertools.islice(self.source_datapipe, self._run.visits))

    def keep_share(self, shard: Shard) -> None:
        run = self._run
        run.slots = {env_id: slot for env_id, slot in run.slots.items() if shard.owns(env_id)}

    def save_progress(self, owed_rows: int) -> State:
        run = self._run
        return {"owed_steps": run.owed_steps + owed_rows, "warm_up": run.warm_up.save(owed_rows)} | self._place()

    def take_over(self, life: int, progress: State | None) -> None:
        super().take_over(life, progress)
        if progress is not None:
            self._set_place(progress)
            self._run.owed_steps = progress["owed_steps"]
            self._run.warm_up.load(progress["warm_up"])

    def close_own(self) -> None:
        super().close_own()
        for maker in find_dps(self, TypeTransformer):
            maker.close_envs()

    def _handles(self) -> list[EnvHandle]:
        return [slot.handle for slot in self._run.slots.values()]

    def _drivers(self) -> list[Driver | None]:
        return [slot.driver for slot in self._run.slots.values()]

    def _adopt_copy(self) -> None:
        for slot in self._run.slots.values():
            draw_new_ids(slot.ledger)

    def _place(self) -> State:
        run = self._run
        return {
            "visits": run.visits,
            "visits_to_see_all": run.visits_to_see_all,
            "source_has_ended": run.source_has_ended,
        }

    def _set_place(self, place: State) -> None:
        run = self._run
        run.visits, run.visits_to_see_all = place["visits"], place["visits_to_see_all"]
        run.source_has_ended = place["source_has_ended"]

    def _env_states(self, state: State) -> Iterable[State]:
        return [slot["env"] for slot in state["slots"].values()]

    def _env_sources(self, state: State) -> Iterable[object]:
        yield from self._seen.value.envs
        if isinstance(self.source_datapipe, Iterator) or not self.list_inputs()[0].goes_on():
            yield from self._peek(1)  # which is enough if all envs are alike
            yield from self._peek(state["visits_to_see_all"])
        else:
            yield from itertools.chain.from_iterable(_env_lists(self.source_datapipe))

    def _save_run(self) -> tuple[State, list[str | None]]:
        run = self._run
        slots = {env_id: slot.save() for env_id, slot in run.slots.items()}
        state = self._place() | {"info_leaves": run.info_keys.save_leaves(), "slots": slots}
        state["warm_up"] = run.warm_up.save()
        return state, [slot["env"]["why_lost"] for slot in slots.values()]

    def _set_run(self, state: State | None) -> None:
        run = self._run = _Run(InfoKeys(self.info_keys), WarmUp(self._random_steps))
        if state is None:
            return
        self._set_place(state)
        run.warm_up.load(state["warm_up"])
        run.info_keys.load_leaves(state["info_leaves"])
        run.slots = {env_id: SingleEnv.load(slot) for env_id, slot in state["slots"].items()}


def _check_yielded(env: object) -> gym.Env | Deferred:
    if not isinstance(env, gym.Env | Deferred) or isinstance(env, gym.vector.VectorEnv):
        raise TypeError(
            f"the source of GymStepper yielded {env!r}, not an env. Make envs with "
            "TypeTransformer(pipe, [GymTypeTransform]); give a vector env or a game to VectorStepper."
        )
    return env


def _visit(run: _Run, slot: SingleEnv, env: object, options: StepOptions, is_random: bool) -> SimpleStep | None:
    if not slot.is_open:
        slot.open(env, options)
    if slot.is_waiting:
        return None
    if not slot.is_running:
        slot.start_episode()
        if options.synchronized_reset:
            return None
    step = slot.step(is_random)
    if options.synchronized_reset and not slot.is_running:
        slot.is_waiting = True
        if all(other.is_waiting for other in run.slots.values()):
            for other in run.slots.values():
                other.is_waiting = False
    return step


def _copies_lose_changes(pipe: object) -> bool:
    envs = getattr(pipe, "iterable", None)
    return isinstance(envs, list | tuple) and any(map(copy_loses_changes, envs))


def _only_repeats_its_list(source: object) -> bool:
    known = (*_ONLY_PASS_ON, pipes.IterableWrapper, TypeTransformer, maps.Mapper, maps.SequenceWrapper)
    return all(isinstance(pipe, known) and getattr(pipe, "indices", None) is None for pipe in walk(source))


def _env_lists(source: object) -> Iterator[Sequence[object]]:
    """The plain lists that a pipeline of envs starts from."""
    for pipe in walk(source):
        items = pipe
        if isinstance(pipe, TypeTransformer | maps.Mapper | pipes.MapToIterConverter):
            items = pipe.datapipe
        elif isinstance(pipe, maps.SequenceWrapper):
            items = pipe.sequence
        elif isinstance(pipe, pipes.IterableWrapper):
            items = pipe.iterable
        if isinstance(items, list | tuple):
            yield items
