"""One env of a `GymStepper`, stepped into one packed record at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

import gymnasium as gym
import numpy as np

from fastrl_lite.agents.driver import Agent, Driver
from fastrl_lite.agents.memory import Memory
from fastrl_lite.data.cells import blank, raw_bytes
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.step import PackedStep
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.env_spaces import StateKeys, spaces_of
from fastrl_lite.envs.fields import Raw, Spaces, action_for_agent, encoder, fitted_leaf, from_bytes, warn_of_huge_reward
from fastrl_lite.envs.handle import EnvHandle, EnvState
from fastrl_lite.envs.info_keys import Info, InfoKeys
from fastrl_lite.envs.kinds import is_game
from fastrl_lite.envs.ledger import SCALARS, Ledger, record_step
from fastrl_lite.envs.old_api import explain_old_step
from fastrl_lite.envs.simulators import as_vector_env
from fastrl_lite.envs.warm_up import refuse_log_prob
from fastrl_lite.runtime.node import State


@dataclasses.dataclass(slots=True)
class StepOptions:
    """What the stepper wants of every slot in this pass."""

    agent: Agent | None
    seed: int | None
    info_keys: InfoKeys
    memory: Memory | None
    synchronized_reset: bool
    include_images: bool
    terminate_on_truncation: bool
    process: int
    state_keys: StateKeys


class Slot:
    """Observations and actions are kept as the bytes of each leaf, ready to be packed."""

    env: gym.Env
    _spaces: Spaces

    def __init__(self, handle: EnvHandle, ledger: Ledger) -> None:
        self.handle, self.ledger = handle, ledger
        self.is_open = False
        self.is_running = False  # in an episode
        self.is_waiting = False  # finished, and waiting for the others
        self.schema: Schema | None = None
        self._state: list[Raw] = []
        self._action: list[Raw] = []
        self._reward = 0.0
        self._image: np.ndarray | None = None
        self._info: Info = {}
        self._memory: list[np.ndarray] = []  # empty until the agent has answered in this episode
        self._driver: Driver | None = None
        self._image_shape: tuple[int, ...] = ()
        self._pack: Callable[[Sequence[object]], bytes] | None = None  # None when the schema has to be made again

    def open(self, source: object, options: StepOptions) -> None:
        was_restored = self.handle.open(source)
        self.is_running &= was_restored
        self.env = check_single(self.handle.env)
        self._spaces = Spaces(*spaces_of(self.env, options.state_keys))
        self._encode_state, self._encode_action = encoder(self._spaces.state), encoder(self._spaces.action)
        self.is_open = True

    def start_episode(self, options: StepOptions) -> None:
        observation, info = self.handle.reset()
        self._state = self._encode_state(observation)
        self._action = [raw_bytes(blank(leaf.shape, leaf.dtype)) for leaf in self._spaces.action]
        self._reward = 0.0
        self._info = options.info_keys.copy(info)
        self._memory = []
        self._image = _render(self.env) if options.include_images else None
        self.ledger.step_n = 0
        self.is_running = True

    def step(self, options: StepOptions, is_random: bool) -> PackedStep:
        state = self._state
        extras: list[Raw] = []
        if options.agent is None:
            action = self.handle.actions.sample()
        else:
            action, extras = self._ask_agent(options.agent, options)
            if is_random:
                action = self._draw_in_place_of_agent()
        self._action = self._encode_action(action)
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            explain_old_step(self.env, error)
            raise
        self._state = self._encode_state(observation)
        self._reward = reward if type(reward) is float else np.asarray(reward, np.float64).item()
        self.is_running = not (terminated or truncated)
        if options.info_keys.keys:
            before, self._info = self._info, options.info_keys.copy(info)
            extras += map(raw_bytes, options.info_keys.extras(before, self._info).values())
        if options.include_images:
            extras.append(self._take_image())
        scalars = record_step(
            self.ledger, self._reward, terminated, truncated, options.terminate_on_truncation, options.process
        )
        pack = self._pack or self._make_schema(options)
        try:
            record = pack([*state, *self._action, *self._state, *scalars, *extras])
        except OverflowError:
            record = pack([*state, *self._action, *self._state, *_with_infinite_rewards(scalars), *extras])
        assert self.schema is not None
        return self.schema, record

    def _draw_in_place_of_agent(self) -> Tree:
        assert self._driver is not None
        refuse_log_prob(self._driver.extras)
        return self.handle.actions.sample()

    def forget_agent(self) -> None:
        self._driver = self._pack = None

    def _take_image(self) -> bytes:
        image = self._image
        assert image is not None
        self._image = _render(self.env) if self.is_running else None
        if self._image_shape != image.shape:
            self._image_shape, self._pack = image.shape, None
        return image.tobytes()

    def _make_schema(self, options: StepOptions) -> Callable[[Sequence[object]], bytes]:
        extras = list(self._driver.extras or ()) if self._driver else []
        extras += options.info_keys.extra_leaves()
        if options.include_images:
            extras.append(Leaf(("image",), "uint8", self._image_shape))
        schema = self.schema = self._spaces.schema(extras)
        self._pack = schema.writer([schema.positions[leaf.path] for leaf in SCALARS])
        return self._pack

    def _ask_agent(self, agent: Agent, options: StepOptions) -> tuple[Tree, list[Raw]]:
        spaces, info_keys, memory = self._spaces, options.info_keys, options.memory
        if self._driver is None:
            self._driver = Driver(agent, [self.handle.actions.space], info_keys.taken, options.seed, memory)
            self._pack = None

        def context() -> dict[str, Tree]:
            return {
                "env_id": [self.ledger.env_id],
                "first": [self.ledger.step_n == 0],
                "action": action_for_agent(from_bytes(self._action, spaces.action), spaces.action),
                "reward": [self._reward],
                **info_keys.for_agent([self._info]),
            }

        recalled = [] if memory is None else self._memory or memory.start(1)
        actions, extras = self._driver.act(spaces.state, from_bytes(self._state, spaces.state), context, recalled)
        if memory is not None:
            self._memory = [extras[leaf.path][0] for leaf in memory.next_leaves]
        return spaces.action_for_env(part[0] for part in actions), [raw_bytes(array) for array, _ in extras.values()]

    def save(self) -> State:
        return {
            "env": dataclasses.asdict(self.handle.save()),
            "ledger": dataclasses.asdict(self.ledger),
            "is_running": self.is_running,
            "is_waiting": self.is_waiting,
            "state": self._state,
            "action": self._action,
            "reward": self._reward,
            "image": self._image,
            "info": self._info,
            "memory": self._memory,
        }

    @classmethod
    def load(cls, state: State) -> "Slot":
        slot = cls(EnvHandle(EnvState(**state["env"])), Ledger(**state["ledger"]))
        slot.is_running, slot.is_waiting = state["is_running"], state["is_waiting"]
        slot._state, slot._action, slot._reward = state["state"], state["action"], state["reward"]
        slot._image, slot._info = state["image"], state["info"]
        slot._memory = state.get("memory", [])
        return slot


def check_single(env: object) -> gym.Env:
    if is_game(env) or as_vector_env(env) is not None:
        raise TypeError(f"GymStepper steps single envs: give a vector env or a game, such as {env}, to VectorStepper")
    return cast(gym.Env, env)


def _with_infinite_rewards(scalars: tuple[float, ...]) -> list[float]:
    """The values of `SCALARS`, with the rewards as float32 holds them. `struct` refuses those that overflow."""
    warn_of_huge_reward()
    reward, total_reward, *others = scalars
    with np.errstate(over="ignore"):
        return [float(np.float32(reward)), float(np.float32(total_reward)), *others]


def _render(env: gym.Env) -> np.ndarray:
    if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"
    image = env.render() if env.render_mode not in (None, "human") else None
    if not isinstance(image, np.ndarray):
        raise ValueError(f"include_images needs an env that renders with render_mode='rgb_array', and {env} does not")
    return fitted_leaf(image, Leaf(("image",), "uint8", image.shape)).copy()
