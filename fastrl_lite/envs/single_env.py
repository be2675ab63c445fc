"""One env of a `GymStepper`, stepped into one packed record at a time."""

import dataclasses
from typing import cast

import gymnasium as gym
import numpy as np
import torch

from fastrl_lite._core.stepping import LEDGER, Packer, StepRecorder
from fastrl_lite.agents.driver import Agent, Driver
from fastrl_lite.agents.memory import Memory
from fastrl_lite.data import SimpleStep
from fastrl_lite.data.cells import blank, raw_bytes, stubs_as_bytes
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.fields import Raw, Spaces, action_for_agent, checked_leaf, encoder, from_bytes
from fastrl_lite.envs.handle import EnvHandle, EnvState
from fastrl_lite.envs.info_keys import Info, InfoKeys, RawInfo
from fastrl_lite.envs.kinds import explain_old_step, is_game
from fastrl_lite.envs.ledger import SCALARS, find_bad_reward, make_packer
from fastrl_lite.envs.spaces import StateFormat, spaces_of
from fastrl_lite.envs.vendors.simulators import as_vector_env
from fastrl_lite.runtime.pipe import State


@dataclasses.dataclass(slots=True)
class StepOptions:
    """The stepper's settings for this pass, which all its envs share."""

    agent: Agent | None
    seed: int | None
    info_keys: InfoKeys
    memory: Memory | None
    synchronized_reset: bool
    include_images: bool
    terminate_on_truncation: bool
    process: int
    state_format: StateFormat
    device: torch.device | None


class SingleEnv(StepRecorder):
    """One env and its current episode. Observations and actions are kept as bytes, ready to be packed."""

    _options: StepOptions
    _spaces: Spaces

    def __init__(self, handle: EnvHandle, ledger: np.ndarray) -> None:
        self.handle = handle
        self.ledger = ledger  # a vector of one entry
        self.is_open = False
        self.is_waiting = False  # finished, and waiting for the others
        self.state, self.action = [], []
        self._image: np.ndarray | None = None
        self._info: Info = {}
        self._memory: list[np.ndarray] = []  # empty until the agent has answered in this episode
        self.driver: Driver | None = None
        self._image_shape: tuple[int, ...] = ()

    def open(self, source: object, options: StepOptions) -> None:
        was_restored = self.handle.open(source)
        self.is_running &= was_restored
        self.env = check_single(self.handle.env)
        self._spaces = Spaces(*spaces_of(self.env, options.state_format))
        self.state_encoder, self.action_encoder = encoder(self._spaces.state), encoder(self._spaces.action)
        self._blank_action = [raw_bytes(blank(leaf.shape, leaf.dtype)) for leaf in self._spaces.action]
        self._is_masked = self._spaces.is_masked(options.info_keys.keys)
        self.set_options(options)
        self.is_open = True

    def set_options(self, options: StepOptions) -> None:
        """The agent and the rows' fields may have changed."""
        self._options, self.terminate_on_truncation = options, options.terminate_on_truncation
        self.observes_extras = bool(options.info_keys.keys or options.include_images)
        self.driver = self.packer = None

    def start_episode(self) -> None:
        options = self._options
        observation, info = self.handle.reset()
        self.state, self.action, self.reward = self.state_encoder.encode(observation), self._blank_action, 0.0
        self._info = options.info_keys.copy(info)
        self._memory = []
        self._image = _render(self.env) if options.include_images else None
        self.ledger["step_n"] = 0
        self.is_running = True

    def step(self, is_random: bool) -> SimpleStep:
        handle, agent = self.handle, self._options.agent
        if handle.is_taken:
            raise handle.taken_error()
        if agent is None:
            action = self._draw_legal_action() if self._is_masked else handle.actions.sample()
            return self.step_env(action, action)
        action, stored_action, extras = self._ask_agent(agent, self._options)
        if is_random:
            assert self.driver is not None
            self.driver.check_random_steps()
            action = stored_action = self._draw_legal_action() if self._is_masked else handle.actions.sample()
        return self.step_env(action, stored_action, extras)

    def _draw_legal_action(self) -> Tree:
        (mask,) = self._spaces.find_masks(from_bytes(self.state, self._spaces.state), [self._info], [0])
        return self.handle.actions.sample_legal(mask)

    # The hooks of `step_env`

    def explain(self, error: ValueError) -> None:
        explain_old_step(self.env, error)

    def reward_error(self, step: SimpleStep) -> ValueError:
        return find_bad_reward(step.to_rows())[1]

    def observe_extras(self, info: RawInfo) -> list[Raw]:
        keys, extras = self._options.info_keys, []
        if keys.keys:
            before, self._info = self._info, keys.copy(info)
            extras = list(map(raw_bytes, keys.extras(before, self._info).values()))
        return [*extras, self._take_image()] if self._options.include_images else extras

    def swap_cells_for_stubs(self, values: list[Raw]) -> bytes:
        """Returns the cells, which follow the record."""
        cells: list[bytes] = []
        for position, value in enumerate(values):
            if isinstance(value, list):
                cells += value
                values[position] = stubs_as_bytes(value)
        return b"".join(cells)

    def make_packer(self) -> Packer:
        extras = list(self.driver.extras or ()) if self.driver else []
        extras += self._options.info_keys.extra_leaves()
        if self._options.include_images:
            extras.append(Leaf(("image",), "uint8", self._image_shape))
        schema = self.schema = self._spaces.schema(extras)
        self.has_cells = bool(schema.cell_count)
        self.packer = make_packer(schema, (leaf for leaf in schema.leaves if leaf not in SCALARS), self.ledger)
        return self.packer

    def _take_image(self) -> bytes:
        image = self._image
        assert image is not None
        self._image = _render(self.env) if self.is_running else None
        if self._image_shape != image.shape:
            self._image_shape, self.packer = image.shape, None
        return image.tobytes()

    def _ask_agent(self, agent: Agent, options: StepOptions) -> tuple[Tree, Tree, list[Raw]]:
        """The action for the env, the action for the row, and the extras."""
        spaces, memory = self._spaces, options.memory
        if self.driver is None:
            taken = options.info_keys.taken
            self.driver = Driver(agent, [self.handle.actions.space], taken, options.seed, memory, options.device)
            self.packer = None

        recalled = [] if memory is None else self._memory or memory.start(1)
        observation = from_bytes(self.state, spaces.state)
        actions, extras = self.driver.act(spaces.state, observation, self._context, recalled)
        if memory is not None:
            self._memory = [extras[leaf.path][0] for leaf in memory.next_leaves]
        raw_extras = [raw_bytes(array) for array, _ in extras.values()] if extras else []
        action, unclipped = spaces.action_of_one_env(actions, 0), self.driver.unclipped
        return action, action if unclipped is None else spaces.action_of_one_env(unclipped, 0), raw_extras

    def _context(self) -> dict[str, Tree]:
        """What an agent is told of the last step."""
        leaves = self._spaces.action
        return {
            "env_id": self.ledger["env_id"].copy(),
            "first": self.ledger["step_n"] == 0,
            "action": action_for_agent(from_bytes(self.action, leaves), leaves),
            "reward": [self.reward],
            **self._options.info_keys.for_agent([self._info]),
        }

    def save(self) -> State:
        return {
            "env": dataclasses.asdict(self.handle.save()),
            "ledger": dict(zip(LEDGER.names or (), self.ledger.item())),
            "is_running": self.is_running,
            "is_waiting": self.is_waiting,
            "state": self.state,
            "action": self.action,
            "reward": self.reward,
            "image": self._image,
            "info": self._info,
            "memory": self._memory,
        }

    @classmethod
    def load(cls, state: State) -> "SingleEnv":
        ledger = np.array([tuple(state["ledger"][name] for name in LEDGER.names or ())], LEDGER)
        env = cls(EnvHandle(EnvState(**state["env"])), ledger)
        env.is_running, env.is_waiting = state["is_running"], state["is_waiting"]
        env.state, env.action, env.reward = state["state"], state["action"], state["reward"]
        env._image, env._info = state["image"], state["info"]
        env._memory = state["memory"]
        return env


def check_single(env: object) -> gym.Env:
    if is_game(env) or as_vector_env(env) is not None:
        raise TypeError(f"GymStepper steps single envs: give a vector env or a game, such as {env}, to VectorStepper")
    return cast(gym.Env, env)


def _render(env: gym.Env) -> np.ndarray:
    if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"
    image = env.render() if env.render_mode not in (None, "human") else None
    if not isinstance(image, np.ndarray):
        raise ValueError(f"include_images needs an env that renders with render_mode='rgb_array', and {env} does not")
    return checked_leaf(image, Leaf(("image",), "uint8", image.shape)).copy()
