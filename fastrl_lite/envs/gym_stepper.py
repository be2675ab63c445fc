"""Stepping envs one at a time."""

import copy
import os
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from fastrl_lite._arguments import check_choice
from fastrl_lite.agents.driver import Driver
from fastrl_lite.data import SimpleStep
from fastrl_lite.data.schema import Leaf
from fastrl_lite.datapipes import iter as pipes
from fastrl_lite.datapipes.cursor import Cursor
from fastrl_lite.datapipes.graph import find_dps, walk
from fastrl_lite.datapipes.pipe import Local
from fastrl_lite.datapipes.sharding import Shard
from fastrl_lite.envs.factory import Deferred, TypeTransformer
from fastrl_lite.envs.fields import SCALARS, Info, InfoKeys, Spaces, from_bytes, nested, to_bytes
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.seeding import env_seed, first_episode_id
from fastrl_lite.envs.stepper import Stepper

_IDLE_VISITS = 100_000  # a worker that has found no env of its own by then has none
_ONLY_PASS_ON = (pipes.MapToIterConverter, pipes.InMemoryCacheHolder, pipes.Cycler, pipes.Header, pipes.ShardingFilter)


class _Slot:
    """One env and its current episode."""

    def __init__(self, env_id: int, handle: EnvHandle) -> None:
        self.env_id, self.handle = env_id, handle
        self.running = self.waiting = False  # in an episode; finished, and waiting for the others
        self.step_n = self.episode_n = self.episode_id = 0
        self.next_id = first_episode_id()
        self.reward = self.total_reward = 0.0
        self.state: list[bytes] = []  # a part for each leaf
        self.action: list[bytes] = []
        self.image: Any = None
        self.image_shape: tuple[int, ...] = ()
        self.info: Info = {}
        self.spaces: Any = None
        self.schema: Any = None
        self.write: Any = None  # packs a record of that schema
        self.driver: Driver | None = None


class _Run:
    def __init__(self, info_keys: tuple[str, ...]) -> None:
        self.slots: dict[int, _Slot] = {}
        self.cursor = Cursor()
        self.info_keys = InfoKeys(info_keys)

    def handles(self) -> list[EnvHandle]:
        return [slot.handle for slot in self.slots.values()]

    def frozen(self) -> "_Run":
        other = copy.copy(self)
        other.slots = {env_id: copy.copy(slot) for env_id, slot in self.slots.items()}
        for slot in other.slots.values():
            slot.handle, slot.driver, slot.write = slot.handle.frozen(), None, None
        return other

    def adopt(self, shard: Shard, copied: bool) -> None:
        self.slots = {env_id: slot for env_id, slot in self.slots.items() if shard.owns(env_id)}
        for slot in self.slots.values():
            slot.driver = None
            if copied:
                slot.next_id = first_episode_id()


class GymStepper(Stepper):
    """Steps each env that its source yields, once, and yields that step as a `SimpleStep`.

    With `synchronized_reset`, an episode's first visit to an env only resets it, and a finished env waits for the
    others. `seed_mode="repeat"` gives `seed` to every env at every reset; `"distinct"` seeds env `i` once, with
    `env_seed(seed, i)`. `include_images` adds a render of `state`.
    """

    def __init__(
        self,
        source_datapipe: Iterable[Any],
        agent: Any = None,
        seed: int | None = None,
        synchronized_reset: bool = False,
        include_images: bool = False,
        terminate_on_truncation: bool = True,
        *,
        seed_mode: str = "repeat",
        info_keys: Iterable[str] = (),
    ) -> None:
        if not isinstance(source_datapipe, Iterable) or isinstance(source_datapipe, str):
            raise TypeError(f"source_datapipe must be an iterable of envs, not a {type(source_datapipe).__name__}")
        self.source_datapipe = source_datapipe
        self.synchronized_reset = bool(synchronized_reset)
        self.include_images = bool(include_images)
        self.seed_mode = check_choice("seed_mode", seed_mode, ("repeat", "distinct"))
        self._seen = Local(envs={})  # id(env) -> (its position, the env, kept so that the id stays its own)
        super().__init__(agent, seed, terminate_on_truncation, info_keys)

    def _new_run(self) -> _Run:
        return _Run(self.info_keys)

    def _items(self, fresh: bool) -> Iterator[SimpleStep]:
        self._settle()
        self._prepare_source()
        run, seen, process, idle = self._run, self._seen.envs, os.getpid(), 0
        for item in run.cursor.open(self.source_datapipe, fresh, skipped=self._position):
            env_id = seen[id(item)][0] if id(item) in seen else self._position(item)
            slot = run.slots.get(env_id) or self._new_slot(env_id)
            if slot is None:
                idle += not run.slots
                if idle > _IDLE_VISITS:
                    return
                continue
            try:
                step = self._visit(slot, item, process)
            except BaseException:
                for slot in run.slots.values():
                    slot.running = slot.waiting = False
                raise
            if step is not None:
                yield step
        if not seen and not run.cursor.taken:
            raise ValueError("the source of GymStepper is empty: it yielded no envs")

    def _prepare_source(self) -> None:
        chain = list(walk(self.source_datapipe, lambda pipe: isinstance(pipe, TypeTransformer)))
        if not any(isinstance(pipe, pipes.InMemoryCacheHolder) for pipe in chain):
            for pipe in chain:
                if isinstance(pipe, pipes.IterableWrapper):
                    pipe.deepcopy = False  # or each cycle would bring new envs, and no episode would pass step 1
        # A worker makes only its own envs, unless a pipe of the user's needs to see them all.
        makers = [pipe for pipe in chain if not isinstance(pipe, _ONLY_PASS_ON)]
        if self._shard.workers > 1 and len(makers) == 1 and isinstance(makers[0], TypeTransformer):
            makers[0]._made.deferring = True

    def _position(self, env: Any) -> int:
        if not isinstance(env, gym.Env | Deferred) or isinstance(env, gym.vector.VectorEnv):
            raise TypeError(
                f"the source of GymStepper yielded {env!r}, not an env. Make envs with "
                "TypeTransformer(pipe, [GymTypeTransform]); give a vector env to VectorStepper."
            )
        return self._seen.envs.setdefault(id(env), (len(self._seen.envs), env))[0]

    def _new_slot(self, env_id: int) -> _Slot | None:
        if not self._shard.owns(env_id):
            return None
        repeat = self.seed_mode == "repeat"
        seed = self.seed if repeat or self.seed is None else env_seed(self.seed, env_id)
        return self._run.slots.setdefault(env_id, _Slot(env_id, EnvHandle(seed, reseed=repeat)))

    def _visit(self, slot: _Slot, source: Any, process: int) -> SimpleStep | None:
        if not slot.handle.open(source):
            slot.running = False
            slot.spaces = Spaces(slot.handle.env.observation_space, slot.handle.env.action_space)
        if slot.waiting:
            return None
        if not slot.running:
            self._start_episode(slot)
            if self.synchronized_reset:
                return None
        step = self._step(slot, process)
        if self.synchronized_reset and not slot.running:
            slot.waiting = True
            if all(other.waiting for other in self._run.slots.values()):
                for other in self._run.slots.values():
                    other.waiting = False
        return step

    def _start_episode(self, slot: _Slot) -> None:
        observation, info = slot.handle.reset()
        slot.state, slot.info = to_bytes(observation, slot.spaces.state), self._run.info_keys.copy(info)
        slot.image = _render(slot.handle.env) if self.include_images else None
        slot.episode_id, slot.next_id = slot.next_id, slot.next_id + 1
        slot.episode_n += 1
        slot.step_n, slot.total_reward, slot.reward, slot.running = 0, 0.0, 0.0, True
        slot.action = [bytes(leaf.nbytes) for leaf in slot.spaces.action]

    def _step(self, slot: _Slot, process: int) -> SimpleStep:
        handle, spaces, state = slot.handle, slot.spaces, slot.state
        action, extras = (handle.actions.sample(), []) if self.agent is None else self._ask_agent(slot)
        slot.action = to_bytes(action, spaces.action)
        observation, reward, terminated, truncated, info = handle.env.step(action)
        slot.state = to_bytes(observation, spaces.state)
        slot.reward = reward = reward if type(reward) is float else np.asarray(reward, np.float64).item()
        slot.step_n += 1
        slot.total_reward += reward
        slot.running = not (terminated or truncated)
        if self.info_keys:
            before, slot.info = slot.info, self._run.info_keys.copy(info)
            extras += [array.tobytes() for array in self._run.info_keys.extras(before, slot.info).values()]
        if self.include_images:
            extras.append(self._take_image(slot))
        if slot.write is None:
            self._fix_schema(slot)
        ends = terminated or (truncated and self.terminate_on_truncation), truncated, not terminated
        counters = slot.env_id, process, slot.step_n, slot.episode_n, slot.episode_id
        record = slot.write((*state, *slot.action, *slot.state, reward, slot.total_reward, *ends, *counters, *extras))
        return SimpleStep._wrap(slot.schema, record)

    def _take_image(self, slot: _Slot) -> bytes:
        image, slot.image = slot.image, _render(slot.handle.env) if slot.running else None
        if slot.image_shape != image.shape:
            slot.image_shape, slot.write = image.shape, None
        return image.tobytes()

    def _fix_schema(self, slot: _Slot) -> None:
        extras = [*((slot.driver and slot.driver.extras) or ()), *self._run.info_keys.extra_leaves()]
        slot.schema = slot.spaces.schema(extras + [Leaf(("image",), "uint8", slot.image_shape)] * self.include_images)
        slot.write = slot.schema.writer([slot.schema.positions[leaf.path] for leaf in SCALARS])

    def _ask_agent(self, slot: _Slot) -> tuple[Any, list[bytes]]:
        spaces, info_keys = slot.spaces, self._run.info_keys
        if slot.driver is None:
            slot.driver, slot.write = Driver(self.agent, slot.handle.actions.space, info_keys.taken, self.seed), None

        def context() -> dict[str, Any]:
            action = nested((array.copy() for array in from_bytes(slot.action, spaces.action)), spaces.action)
            known = {"env_id": [slot.env_id], "first": [slot.step_n == 0], "action": action, "reward": [slot.reward]}
            return known | info_keys.for_agent([slot.info])

        actions, extras = slot.driver.act(spaces.state, from_bytes(slot.state, spaces.state), context)
        return nested((part[0] for part in actions), spaces.action), [array.tobytes() for array, _ in extras.values()]

    def _close(self) -> None:
        super()._close()
        for maker in find_dps(self, TypeTransformer):
            for env in maker._made_envs():
                env.close()
            maker._made.items.clear()


def _render(env: gym.Env) -> np.ndarray:
    if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"
    image = env.render() if env.render_mode not in (None, "human") else None
    if not isinstance(image, np.ndarray):
        raise ValueError(f"include_images needs an env that renders with render_mode='rgb_array', and {env} does not")
    return np.array(image, np.uint8, order="C")
