"""A `replay_buffer_class` for Stable-Baselines3's DQN, SAC and TD3. Importing this module needs the extra `sb3`."""

import os
import sys
import warnings
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from gymnasium import spaces

from fastrl_lite import buffers
from fastrl_lite._arguments import check_float, check_int
from fastrl_lite._core.linking import Kind
from fastrl_lite._optional import require
from fastrl_lite.buffers.rings.base import Wait
from fastrl_lite.buffers.span import Span
from fastrl_lite.data import StepBatch
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import FieldPath, Tree, tree_map
from fastrl_lite.data.values import dtype_name
from fastrl_lite.envs.ledger import SCALARS, find_bad_reward, make_packer, new_ledgers
from fastrl_lite.episodes.index import episode_index
from fastrl_lite.errors import NothingToSample
from fastrl_lite.locations import PathOrUrl
from fastrl_lite.samplers import NStepSampler, RingView, Sampler, UniformSampler

if not TYPE_CHECKING:
    require("stable_baselines3", "sb3")

from stable_baselines3.common import buffers as sb3_buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

__all__ = ["ReplayBuffer"]

_HER_ARGUMENTS = ("env", "n_sampled_goal", "goal_selection_strategy", "copy_info_dict")
_ARRAYS = {"observations": "state", "next_observations": "next_state", "actions": "action", "rewards": "reward"}
_ARRAYS |= {"dones": "terminated", "timeouts": "truncated"}
_SIZE_NOTE = "sb3_buffer_size"


class ReplayBuffer(sb3_buffers.ReplayBuffer):
    """Stable-Baselines3's replay buffer, on a fastrl_lite `ReplayBuffer` of standard rows, which is its `.buffer`.

    Pass it as `replay_buffer_class`, and the last four arguments in `replay_buffer_kwargs`. It draws from NumPy's
    global generator as Stable-Baselines3's own does, so with one seed both give the same samples.

    Args:
        buffer_size: How many transitions it holds, rounded down to a multiple of `n_envs`.
        observation_space: One env's: a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict of those.
        action_space: One env's.
        device: Where samples are moved to.
        n_envs: How many transitions each `add` brings.
        optimize_memory_usage: Refused if true. `frames` takes its place.
        handle_timeout_termination: If false, `dones` is also 1 at a time limit.
        location: None for memory, a directory or a Redis URL. The rows that are there already are continued.
        frames: "dedupe" stores each frame of stacked observations once, and "compress" also compresses it.
        n_steps: Merge up to so many steps into each sample, as `NStepReplayBuffer` does.
        gamma: The model's discount factor, which is needed if `n_steps` is above 1. Any other is refused by `learn`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        location: PathOrUrl | None = None,
        frames: str | None = None,
        n_steps: int = 1,
        gamma: float | None = None,
        **refused: object,
    ) -> None:
        # The base class is not initialized, since it would allocate arrays of its own.
        for name in refused:
            hint = ". It is HerReplayBuffer's: use that class, or a HindsightSampler" if name in _HER_ARGUMENTS else ""
            raise TypeError(f"fastrl_lite's ReplayBuffer for Stable-Baselines3 has no argument {name!r}{hint}")
        if optimize_memory_usage:
            raise ValueError(
                "optimize_memory_usage is not supported: pass frames='dedupe' or frames='compress' instead"
            )
        buffer_size = check_int("buffer_size", buffer_size)
        self.n_envs, self.n_steps = check_int("n_envs", n_envs), check_int("n_steps", n_steps)
        self.gamma = None if gamma is None else check_float("gamma", gamma, 0, 1)
        if self.n_steps > 1 and gamma is None:
            raise ValueError("n_steps needs gamma: pass the learner's, which Stable-Baselines3 does not hand on")
        self.observation_space, self.action_space = observation_space, action_space
        self.device = get_device(device)
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        self._recorder = _Recorder(observation_space, action_space, self.n_envs)
        self.obs_shape: Any = get_obs_shape(observation_space)
        self.action_dim = get_action_dim(action_space)
        self.buffer = self._open(buffer_size, location, frames)
        self.buffer_size = max(self.buffer.capacity // self.n_envs, 1)

    def _open(self, size: int, location: PathOrUrl | None, frames: str | None) -> buffers.ReplayBuffer:
        capacity = max(size // self.n_envs, 1) * self.n_envs
        if location is None or not buffers.ReplayBuffer.exists(location):
            buffer = buffers.ReplayBuffer(capacity, location, frames=frames)
            buffer.write_notes({_SIZE_NOTE: size})
            return buffer
        with buffers.ReplayBuffer.open(location, sampler=UniformSampler()) as stored:
            # Another number of envs rounds the same size to another capacity.
            if stored.capacity not in (size, capacity) and stored.read_notes().get(_SIZE_NOTE) != size:
                raise ValueError(
                    f"buffer_size is {size:,}, but {stored.location} has room for {stored.capacity:,} rows"
                )
            self._recorder.check_fits(stored)
            self._check_gamma(stored.gamma)
            return buffers.ReplayBuffer(stored.capacity, location, frames=frames)

    def _check_gamma(self, merged_gamma: float | None) -> None:
        if merged_gamma not in (None, self.gamma):
            raise ValueError(
                f"gamma is {self.gamma}, but this buffer holds rows that were merged with gamma {merged_gamma}. "
                "Give that gamma to the learner and to its buffer"
            )

    @property
    def full(self) -> bool:  # type: ignore[override]
        """Whether each `add` evicts rows."""
        return len(self.buffer) >= self.buffer_size * self.n_envs

    @property
    def pos(self) -> int:  # type: ignore[override]
        """The index that Stable-Baselines3's own buffer would write next."""
        return (self.buffer.total_added if self.full else len(self.buffer)) // self.n_envs % self.buffer_size

    def __getattr__(self, name: str) -> Any:
        hint = f": read .buffer[{_ARRAYS[name]!r}]" if name in _ARRAYS else ""
        raise AttributeError(f"fastrl_lite's ReplayBuffer for Stable-Baselines3 has no attribute {name!r}{hint}")

    def reset(self) -> None:
        """Evict every row, also from a directory."""
        self.buffer.clear()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Append one transition of each env. An `obs` that is not its env's last `next_obs` starts a new episode."""
        if not isinstance(infos, dict):
            timeouts = [info.get("TimeLimit.truncated", False) for info in infos]
        elif self.handle_timeout_termination:
            raise TypeError(
                "infos is a Gymnasium vector env's dict, which does not tell of time limits. "
                "Pass handle_timeout_termination=False, and give the terminations as done"
            )
        else:
            timeouts = []
        if (model := _find_calling_model()) is not None:
            self._follow(model)
        self.buffer.open_ring().append(self._recorder.record(obs, next_obs, action, reward, done, timeouts))
        if isinstance(infos, dict) and "_final_obs" in infos:  # the envs that were reset in this step
            self._recorder.start_episodes(infos["_final_obs"])

    def _follow(self, model: Any) -> None:
        """Refuse an algorithm whose targets would not fit the samples, and notice when its `learn` resets the envs."""
        if self.gamma not in (None, model.gamma) or model.n_steps not in (1, self.n_steps):
            raise ValueError(
                f"the model has gamma={model.gamma} and n_steps={model.n_steps}, but its buffer has gamma={self.gamma} "
                f"and n_steps={self.n_steps}. Repeat the model's in replay_buffer_kwargs"
            )
        # A reset sets these flags. They are saved with the model, and off-policy algorithms never read or clear them.
        starts = model._last_episode_starts  # noqa: SLF001
        if starts is not None and starts[0]:
            self._recorder.start_episodes(np.ones(self.n_envs, bool))
            model._last_episode_starts = np.zeros_like(starts)  # noqa: SLF001

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """`ReplayBufferSamples`, or `DictReplayBufferSamples`, normalized with the present statistics of `env`."""
        ring = self.buffer.open_ring()
        if type(batch_size) is not int or batch_size < 1:
            batch_size = check_int("batch_size", batch_size)

        def draw(span: Span) -> tuple[StepBatch, np.ndarray]:
            if span.first == span.end:
                raise NothingToSample(f"cannot sample: {ring.name} is empty")
            rows = RingView(ring, span)
            if self.n_steps > 1:
                return self._draw_merged(rows, batch_size, env)
            batch = ring.read(_draw_keys(rows, batch_size, self.n_envs))
            return batch, self._normalize_reward(_column(batch, "reward"), env)

        return self._to_samples(*ring.at_one_moment(draw, False, Wait.IF_EMPTY), env)

    def _draw_merged(self, rows: RingView, count: int, env: VecNormalize | None) -> tuple[StepBatch, np.ndarray]:
        """N-step rows, and their normalized rewards."""
        assert self.gamma is not None
        sampler = NStepSampler(self.n_steps, self.gamma, base=_GridSampler(self.n_envs))
        batch = sampler.build(rows, count, cast(np.random.Generator, None))
        if env is None or not env.norm_reward:
            return batch, _column(batch, "reward")
        # VecNormalize clips each step's reward, and not their sum.
        keys = episode_index(rows).links.walk(batch.sample_key.numpy(), 0, self.n_steps, 1 << Kind.FOLLOWS)
        steps = rows.ring.read(keys, ["reward", "discount"])
        weights = np.ones(keys.shape, np.float32)
        weights[:, 1:] = np.cumprod(self.gamma * steps.discount.numpy()[:, :-1], axis=1)
        return batch, (weights * env.normalize_reward(steps.reward.numpy())).sum(axis=1)

    def _to_samples(self, batch: StepBatch, rewards: np.ndarray, env: VecNormalize | None) -> Any:
        discount, gamma, discounts = _column(batch, "discount"), batch.merged_gamma, None
        if gamma is None:
            dones = 1 - discount
        else:
            self._check_gamma(gamma)
            steps = _column(batch, "next_step_n") - _column(batch, "step_n")
            dones, discounts = (discount == 0).astype(np.float32), gamma ** steps[:, None].astype(np.float32)
        if not self.handle_timeout_termination:
            dones[_column(batch, "truncated")] = 1
        actions = _column(batch, "action").reshape(-1, self.action_dim)
        arrays = (
            self._observations(batch, "state", env),
            actions.astype(np.float32) if actions.dtype == np.float64 else actions,
            self._observations(batch, "next_state", env),
            dones[:, None],
            rewards[:, None],
            discounts,
        )
        tensors = [_to_tensors(part) for part in arrays]
        if self.device.type != "cpu":
            tensors = [part if part is None else tree_map(lambda one: one.to(self.device), part) for part in tensors]
        return (DictReplayBufferSamples if type(self.obs_shape) is dict else ReplayBufferSamples)(*tensors)

    def _observations(self, batch: StepBatch, name: str, env: VecNormalize | None) -> Tree:
        arrays: Tree
        if isinstance(self.obs_shape, dict):
            arrays = {key: batch[name][key].numpy().reshape(-1, *shape) for key, shape in self.obs_shape.items()}
        else:
            arrays = _column(batch, name).reshape(-1, *self.obs_shape)
        return arrays if env is None else env.normalize_obs(arrays)

    def __getstate__(self) -> dict[str, Any]:
        """For `save_replay_buffer`: the file holds the rows themselves, wherever they are stored."""
        state, location = self.buffer.state_dict(), self.buffer.location
        if location is not None and os.path.isdir(location):
            location = os.path.abspath(location)
        arrays = tree_map(lambda value: value.numpy() if isinstance(value, torch.Tensor) else value, state)
        return vars(self) | {"buffer": (arrays, location), "_recorder": self._recorder.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        arrays, location = state["buffer"]
        tensors = tree_map(lambda value: torch.from_numpy(value) if isinstance(value, np.ndarray) else value, arrays)
        self.buffer = _reattached(buffers.ReplayBuffer.from_state_dict(tensors), location)
        self._recorder = _Recorder(self.observation_space, self.action_space, self.n_envs)
        self._recorder.load_state_dict(state["_recorder"])


def _find_calling_model() -> Any:
    """The algorithm that is calling `add`, if any. It does not introduce itself, so we read it off the stack."""
    frame: Any = sys._getframe(2)  # noqa: SLF001
    while frame.f_code.co_name == "add" and frame.f_back:  # a subclass's
        frame = frame.f_back
    caller = frame.f_locals.get("self") if frame.f_code.co_name == "_store_transition" else None
    return caller if hasattr(caller, "_last_episode_starts") else None


def _column(batch: StepBatch, name: str) -> np.ndarray:
    """A copy of a field that is one array, which makes no tensor where it can be cut from the packed rows."""
    rows = batch.packed_rows
    if rows is None or name in batch.unpacked_fields:
        return batch[name].numpy()
    return rows.schema.array_fields[name].column(rows.records)


def _to_tensors(arrays: Tree) -> Tree:
    if type(arrays) is dict:
        return tree_map(torch.from_numpy, arrays)
    return None if arrays is None else torch.from_numpy(arrays)


def _reattached(saved: buffers.ReplayBuffer, location: str | None) -> buffers.ReplayBuffer:
    """The buffer in the directory `location` if it still holds just the saved rows, or else the copy in memory."""
    if location is None:
        return saved
    if os.path.isdir(location) and buffers.ReplayBuffer.exists(location):
        with buffers.ReplayBuffer.open(location, sampler=UniformSampler()) as stored:
            found, wanted = ((one.capacity, one.total_added, len(one), list(one[-1:])) for one in (stored, saved))
        if found == wanted:
            return buffers.ReplayBuffer.open(location, read_only=False)
    warnings.warn(
        f"the loaded replay buffer is a copy in memory, so its new rows will not reach {location}. "
        "To go on with the rows that are there, do not call load_replay_buffer",
        stacklevel=2,
    )
    return saved


def _draw_keys(rows: RingView, count: int, n_envs: int) -> np.ndarray:
    """Uniform keys, by the draws that Stable-Baselines3 makes on its `[steps, envs]` arrays."""
    first, length = rows.first, rows.end - rows.first
    envs = 1 if length % n_envs else n_envs  # other writers may have added any number of rows
    slots = np.random.randint(0, length // envs, count)
    if envs > 1:
        slots = slots * envs + np.random.randint(0, envs, count)
    return (slots - first) % length + first if first else slots


class _GridSampler(Sampler):
    def __init__(self, n_envs: int) -> None:
        self._n_envs = n_envs

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        return _draw_keys(rows, batch_size, self._n_envs)


class _Recorder:
    """Makes standard rows of the arrays of an `add`, and counts each env's steps and episodes."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, n_envs: int) -> None:
        parts = (
            dict(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else {None: observation_space}
        )
        states, next_states = (
            [_leaf(part, (name,) if key is None else (name, key), "observation_space") for key, part in parts.items()]
            for name in ("state", "next_state")
        )
        leaves = [*states, _leaf(action_space, ("action",), "action_space"), *next_states]
        self._schema = Schema.of([*leaves, *SCALARS])
        self._ledgers = new_ledgers(range(n_envs))
        self._packer = make_packer(self._schema, leaves, self._ledgers)
        # The packer takes a rollout of one call. The next states stay in it until the following call.
        self._arrays = tuple(np.zeros((1, n_envs, *leaf.shape), leaf.dtype) for leaf in leaves)
        self._rewards, self._flags = np.zeros((1, n_envs)), np.zeros((3, 2, n_envs), bool)
        columns = [array[0] for array in self._arrays]
        self._actions = columns[len(parts)]
        self._observations = list(zip(parts, columns, columns[len(parts) + 1 :]))

    def state_dict(self) -> dict[str, Any]:
        """What the episodes that are under way need to go on."""
        counters = {name: self._ledgers[name] for name in ("step_n", "episode_n", "episode_id", "total_reward")}
        return {"counters": counters, "next_states": {key: array for key, _, array in self._observations}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, values in state["counters"].items():
            self._ledgers[name] = values
        for key, _, array in self._observations:
            array[...] = state["next_states"][key]

    def check_fits(self, stored: buffers.ReplayBuffer) -> None:
        schema = stored.row_schema()
        if schema is None:
            return
        unlike = set(schema.leaves) ^ set(self._schema.leaves)
        if unlike := {leaf for leaf in unlike if leaf.name != "next_step_n"}:
            found, given = (
                ", ".join(f"{leaf.name}: {leaf}" for leaf in one.leaves if leaf in unlike) or "no such field"
                for one in (schema, self._schema)
            )
            raise ValueError(f"location {stored.location} holds rows with {found}, but this env gives {given}")

    def start_episodes(self, envs: np.ndarray) -> None:
        self._ledgers["step_n"][envs] = 0

    def record(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, timeouts: list[bool]) -> Rows:
        for key, states, next_states in self._observations:
            _put(states, obs if key is None else obs[key])
            # Nothing else shows a reset in a loop of the user's own.
            if states.tobytes() != next_states.tobytes():
                now, before = (array.reshape(len(array), -1).view(np.uint8) for array in (states, next_states))
                self.start_episodes((now != before).any(axis=1))
            _put(next_states, next_obs if key is None else next_obs[key])
        self._actions[...] = np.asarray(action).reshape(self._actions.shape)
        self._rewards[0] = reward
        flags = self._flags
        flags[0, 0] = done
        if any(timeouts):
            flags[1, 0] = np.logical_and(flags[0, 0], timeouts)
            flags[0, 0] ^= flags[1, 0]
        rows = Rows(self._schema, self._packer.pack_rollout(self._arrays, 0, self._rewards, flags, 1, False))
        if self._packer.has_bad_reward:
            self._ledgers["step_n"] = 0
            raise find_bad_reward(rows)[1]
        return rows


def _put(target: np.ndarray, value: Any) -> None:
    """Discrete observations may come as `[envs, 1]`."""
    target[...] = value if target.ndim > 1 else np.reshape(value, -1)


def _leaf(space: spaces.Space, path: FieldPath, argument: str) -> Leaf:
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise TypeError(f"{argument} has a {type(space).__name__} space that Stable-Baselines3 cannot learn from")
    dtype = np.dtype(space.dtype)  # CleanRL's scripts set it to a scalar type
    return Leaf(path, dtype_name(dtype, path), tuple(map(int, space.shape or ())))
