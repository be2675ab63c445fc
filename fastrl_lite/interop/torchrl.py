"""Batches as TensorDicts, and back: under their own names, or under those of TorchRL's losses and collectors."""

import hashlib
import itertools
import math
import os
import secrets
import threading
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from fastrl_lite._arguments import check_choice
from fastrl_lite._optional import require
from fastrl_lite.data import StepBatch
from fastrl_lite.data.cells import TEXT
from fastrl_lite.data.merged import NEXT_STEP_N, check_single_steps
from fastrl_lite.data.tree import FieldPath, Tree, flatten, label, tree_map

if TYPE_CHECKING:
    from tensordict import TensorDictBase

_LAYOUTS = (None, "torchrl")
_ENDS = ("done", "terminated", "truncated")
_COUNTERS = ("step_count", "is_init", "episode_reward")  # from TorchRL's StepCounter, InitTracker and RewardSum
_THEIR_NAMES = {"log_prob": "action_log_prob", "value": "state_value", "sample_weight": "priority_weight"}
_WITH_UNIT_AXIS = ("reward", *_ENDS, "advantage", "value_target", "state_value")  # `[batch, 1]` in TorchRL


def to_tensordict(batch: StepBatch, layout: str | None = None) -> "TensorDictBase":
    """The same tensors. A tuple's parts get the keys `_0`, `_1`, ...; sampled sequences get two batch dimensions."""
    tensordict = require("tensordict", "tensordict")
    check_choice("layout", layout, _LAYOUTS)
    for leaf in batch.list_leaves():
        if leaf.varies:
            advice = "leave it out with batch.drop" if leaf.dtype == TEXT else "make it dense with batch.pad"
            raise TypeError(f"a TensorDict takes tensors of a fixed shape, and {leaf.name!r} is {leaf}: {advice}")
    leaves: dict[FieldPath, torch.Tensor] = dict(flatten(dict(batch)))
    devices = {tensor.device for tensor in leaves.values()}
    common_device = devices.pop() if len(devices) == 1 else None
    size = _batch_size(leaves, len(batch))
    if layout is not None:
        size = tuple(batch.sample_mask.shape) if "sample_mask" in batch else size
        leaves = dict(flatten(_for_losses(batch, size)))
    td = tensordict.TensorDict({}, batch_size=size, device=common_device)
    for path, tensor in leaves.items():
        td.set(tuple(map(_td_key, path)), tensor)
    return td


def from_tensordict(td: "TensorDictBase", layout: str | None = None) -> StepBatch:
    """The same tensors, with a row for each entry of the first batch dimension; or a collector's steps as rows."""
    tensordict = require("tensordict", "tensordict")
    check_choice("layout", layout, _LAYOUTS)
    if not isinstance(td, tensordict.TensorDictBase):
        raise TypeError(f"td must be a TensorDict, not a {type(td).__name__}")
    if not td.batch_dims:
        raise ValueError("td has no batch dimension: set its batch_size, or use td.unsqueeze(0) for a single row")
    tree = _to_tree(td, ())
    return StepBatch(tree if layout is None else _from_collector(tree, tuple(td.batch_size)))


def _td_key(key: str | int) -> str:
    return f"_{key}" if isinstance(key, int) else key


def _batch_size(leaves: dict[FieldPath, torch.Tensor], rows: int) -> tuple[int, ...]:
    """The shape of `sample_key`, if every leaf starts with it."""
    keys = leaves.get(("sample_key",))
    if keys is not None and all(tensor.shape[: keys.ndim] == keys.shape for tensor in leaves.values()):
        return tuple(keys.shape)
    return (rows,)


def _to_tree(entry: "TensorDictBase | torch.Tensor", path: FieldPath) -> Tree:
    """An entry as plain dicts and tuples of tensors."""
    tensordict = require("tensordict", "tensordict")
    if isinstance(entry, torch.Tensor) and not entry.is_nested:
        return entry
    is_collection = tensordict.is_tensor_collection(entry) and not tensordict.utils.is_non_tensor(entry)
    if isinstance(entry, torch.Tensor) or not is_collection:
        raise TypeError(f"entry {label(path)!r} is not a tensor of fixed shape; leave it out with td.exclude")

    parts = {}
    for key in entry.keys():  # noqa: SIM118 (iterating a TensorDict gives its rows)
        try:
            part = entry.get(key)
        except RuntimeError as error:  # a lazy stack of unlike shapes
            raise ValueError(f"entry {label((*path, key))!r} cannot be read as one tensor: {error}") from error
        parts[key] = _to_tree(part, (*path, key))

    tuple_keys = [_td_key(position) for position in range(len(parts))]
    if path and parts and set(parts) == set(tuple_keys):
        return tuple(parts[key] for key in tuple_keys)
    return parts


def _needed(fields: dict[str, Tree], name: str, holder: str) -> Tree:
    if name not in fields:
        raise ValueError(f"layout='torchrl' needs {name!r} in {holder}, where there is only {', '.join(fields)}")
    return fields[name]


# From rows to TorchRL's losses


def _for_losses(batch: StepBatch, size: tuple[int, ...]) -> dict[str, Tree]:
    root = dict(batch)
    for name in ("state", "action", "reward", "discount", "next_state"):
        _needed(root, name, "these rows")
    if len(size) == 2 and "sample_weight" in root:  # one for each sequence
        root["sample_weight"] = root["sample_weight"].reshape(size[0], -1).expand(size)
    following = {name.removeprefix("next_"): root.pop(name) for name in batch.fields if name.startswith("next_")}
    # The rows' own `terminated` may also be set at a time limit, where TorchRL must bootstrap.
    terminated = root["discount"] == 0
    truncated = root.pop("truncated", torch.zeros_like(terminated)).bool()
    done = terminated | truncated | root.pop("terminated", terminated).bool()
    following |= {"reward": root.pop("reward"), "done": done, "terminated": terminated, "truncated": truncated}
    for fields in (root, following):
        if "observation" in fields:
            raise ValueError("layout='torchrl' calls the state 'observation', so drop or rename the field of that name")
        fields["observation"] = fields.pop("state")
        fields |= {theirs: fields[ours] for ours, theirs in _THEIR_NAMES.items() if ours in fields}
        for name in _WITH_UNIT_AXIS:
            if isinstance(fields.get(name), torch.Tensor) and fields[name].shape == size:
                fields[name] = fields[name][..., None]
    if "sample_mask" in root:
        root["collector"] = {"mask": root["sample_mask"]}
    return root | {"next": following, "steps_to_next_obs": _count_steps(batch)}


def _count_steps(batch: StepBatch) -> torch.Tensor:
    """The power of gamma in each row's target. TorchRL has nothing else for `discount`, which must agree with it."""
    discount, gamma = batch.discount, batch.merged_gamma
    if NEXT_STEP_N not in batch or "step_n" not in batch:
        check_single_steps(gamma, discount.numpy(force=True), "layout='torchrl', besides 'step_n',")
        return torch.ones_like(discount, dtype=torch.int64)
    steps = (batch.next_step_n - batch.step_n).clamp(min=1)  # padding spans none
    expected = torch.where(steps == 1, 1, discount) if gamma is None else gamma ** (steps - 1).double()
    is_wrong = (discount != 0) & ~torch.isclose(discount, expected.to(discount.dtype), rtol=1e-4)
    if is_wrong.any():
        raise ValueError(
            f"TorchRL discounts only by a power of gamma, and cannot express the discount {discount[is_wrong][0]:g} "
            f"of a row whose next_step_n is its step_n + {steps[is_wrong][0]}"
        )
    return steps


# From TorchRL's collectors to rows


@dataclass
class _Episode:
    """An episode up to the end of one batch. Its fields of bytes are hashes."""

    number: int
    start: bytes = b""  # its first observation
    steps: int = 0
    total_reward: float = 0.0
    history: bytes = b""  # all its steps
    latest: bytes = b""  # its steps in that batch
    sequel: bytes | None = None  # the steps with which a later batch went on
    id: int = field(default_factory=lambda: secrets.randbits(62))
    process: int = field(default_factory=os.getpid)


# A collector's batch does not name its collector, and every collector counts `traj_ids` from 0. So the episodes that
# batches left unfinished are kept here, by their `traj_ids` and a hash of their last observation. A key with no hash
# holds an episode of no steps, which starts with the next batch.
_unfinished: dict[tuple[int, bytes | None], list[_Episode]] = {}
_MIN_UNFINISHED = 4096  # how many keys are kept, at least
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _from_collector(tree: dict[str, Tree], size: tuple[int, ...]) -> dict[str, Tree]:
    """The last of the batch dimensions `size` is time, and the others count envs."""
    root = tree_map(lambda tensor: tensor.flatten(0, len(size) - 1), tree)
    env_ids, times = np.divmod(np.arange(math.prod(size)), max(size[-1], 1))
    if is_padded := "mask" in root.get("collector", {}):  # padded trajectories, which do not tell their env
        is_real = root["collector"]["mask"].reshape(-1)
        root, times = tree_map(lambda tensor: tensor[is_real], root), times[is_real.numpy(force=True)]
        env_ids = np.zeros_like(times)
    following, traj_ids = _needed(root, "next", "td"), root.pop("collector", {}).get("traj_ids")
    del root["next"]
    for fields in (root, following):
        for name in (*_WITH_UNIT_AXIS, *_COUNTERS):
            if isinstance(fields.get(name), torch.Tensor) and fields[name].shape[1:] == (1,):
                fields[name] = fields[name][:, 0]
        fields |= {ours: fields.pop(theirs) for ours, theirs in _THEIR_NAMES.items() if theirs in fields}
    if (root.pop("steps_to_next_obs", torch.ones(1)) != 1).any() and "discount" not in root:
        raise ValueError(
            "td has steps_to_next_obs above 1, as from MultiStep, and does not record the gamma or the end of its "
            "merged steps. Collect single steps, and merge them with NStepSampler or with .nstep(n).firstlast(gamma)"
        )

    outcome = _read_outcome(following)
    counters = root.get("step_count"), root.get("is_init"), following.get("episode_reward")
    for name in ("reward", *_ENDS, *_COUNTERS):
        root.pop(name, None)
        following.pop(name, None)
    state, next_state = _pop_observations(root, following)
    rows = {"state": state, "action": _needed(root, "action", "td"), "next_state": next_state} | outcome
    if "episode_id" not in root:  # the rows of `to_tensordict` have their own
        recorded = (None if column is None else column.numpy(force=True) for column in (traj_ids, *counters))
        with _lock:
            counted = _count_episodes(rows, env_ids, times == 0, is_padded, *recorded)
        rows |= {name: torch.from_numpy(column).to(rows["reward"].device) for name, column in counted.items()}
    return rows | root | {f"next_{name}": column for name, column in following.items()}


def _read_outcome(following: dict[str, Tree]) -> dict[str, Tree]:
    reward, done = (_needed(following, name, "td['next']") for name in ("reward", "done"))
    if reward.ndim != 1 or done.ndim != 1:
        raise ValueError("layout='torchrl' needs one 'reward' and one 'done' for each step, and so a single agent")
    truncated = following.get("truncated", torch.zeros_like(done))
    terminated = following.get("terminated", done & ~truncated)
    ends = {"terminated": terminated, "truncated": truncated | (done & ~terminated)}
    return {"reward": reward.float(), **ends, "discount": (~terminated).float()}


def _pop_observations(root: dict[str, Tree], following: dict[str, Tree]) -> tuple[Tree, Tree]:
    """Without an `observation`, as with `pixels`, the state is a dict of the keys that are also under `next`."""
    names = [name for name in root if name in following and name != "value"]
    if "observation" in root or not names:
        _needed(root, "observation", "td")
        _needed(following, "observation", "td['next']")
        return root.pop("observation"), following.pop("observation")
    return {name: root.pop(name) for name in names}, {name: following.pop(name) for name in names}


def _count_episodes(
    rows: dict[str, Tree],
    env_ids: np.ndarray,
    starts_env: np.ndarray,
    is_padded: bool,
    traj_ids: np.ndarray | None,
    step_count: np.ndarray | None,
    is_init: np.ndarray | None,
    totals: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """The standard fields that place each step in its episode. A run is a stretch of successive steps of one."""
    rewards = rows["reward"].numpy(force=True).astype(np.float64)
    done = (rows["terminated"] | rows["truncated"]).numpy(force=True)
    trajectories = env_ids if traj_ids is None else traj_ids
    states, next_states = _row_bytes(rows["state"]), _row_bytes(rows["next_state"])
    starts_run = starts_env.copy()
    starts_run[1:] |= done[:-1] | (trajectories[1:] != trajectories[:-1])
    if ((states[1:] != next_states[:-1]).any(axis=1) & ~starts_run[1:]).any():
        raise _not_in_order()
    starts = np.flatnonzero(starts_run)
    if traj_ids is not None and len(set(traj_ids[starts].tolist())) < len(starts):
        raise _not_in_order()
    if step_count is not None:
        is_init = step_count == 0
    if is_init is None and (traj_ids is None or is_padded or (starts_run & ~starts_env & ~np.roll(done, 1)).any()):
        raise _needs_counters("td does not hold one env, with its traj_ids, in each row")
    is_first_batch = sorted(trajectories[starts_env].tolist()) == list(range(starts_env.sum()))
    actions = _row_bytes(rows["action"])

    def find_episode(row: int, trajectory: int, steps: bytes) -> _Episode:
        new = _Episode(trajectory + 1 if traj_ids is not None else numbers.get(trajectory, 0) + 1)
        if is_init[row] if is_init is not None else not starts_env[row]:
            return new
        observation = _hash(states[row])
        known = _unfinished.get((trajectory, observation), [])
        if step_count is not None:
            known = [one for one in known if one.steps == step_count[row]]
        may_be_reset = is_init is None and any(one.start == observation for one in known)
        may_be_repeat = step_count is None and any(one.latest == steps for one in known)
        fitting = _fitting(known, steps)
        if len({one.history for one in fitting}) == 1 and not may_be_reset and not may_be_repeat:
            return fitting[-1]
        if step_count is not None and totals is not None:
            return replace(new, steps=int(step_count[row]))
        if known:
            raise _needs_counters("td starts at an observation that fits more than one episode")
        if is_init is None and is_first_batch:
            return new
        if is_init is None and (expected := _fitting(_unfinished.get((trajectory, None), []), steps)):
            return expected[-1]
        raise _needs_counters("td does not go on from a batch that this process converted")

    numbers: dict[int, int] = {}  # the `episode_n` of each trajectory so far
    episode_id, episode_n, step_n = np.zeros((3, len(done)), np.int64)
    total_reward = np.zeros(len(done), np.float32)
    runs = []
    for start, stop in itertools.pairwise([*starts.tolist(), len(done)]):
        run, trajectory = slice(start, stop), int(trajectories[start])
        steps = _hash(actions[run], rewards[run], next_states[run])
        before = find_episode(start, trajectory, steps)
        sums = before.total_reward + rewards[run].cumsum() if totals is None else totals[run]
        first = before.start or _hash(states[start])
        history = _hash(before.history or first, steps)
        after = _Episode(before.number, first, before.steps + stop - start, float(sums[-1]), history, steps)
        if before.process == after.process:  # after a fork, both processes may go on from it
            after.id = before.id
        episode_id[run], episode_n[run], total_reward[run] = after.id, after.number, sums
        step_n[run] = np.arange(before.steps, after.steps) + 1
        numbers[trajectory] = after.number
        runs.append((before, steps, None if done[stop - 1] else (trajectory, _hash(next_states[stop - 1])), after))

    for before, steps, key, after in runs:  # only now, so that a refused batch changes nothing
        before.sequel = steps
        if key is not None:
            _remember(key, after)
    if is_init is None and (resets := int(done[np.roll(starts_env, -1)].sum())):
        # Ids are drawn in order, so the next ones are above all that were drawn before this batch.
        lowest = int(trajectories[starts_env].max())
        for trajectory in set(range(lowest, max(numbers) + resets + 1)) - set(numbers):
            _remember((trajectory, None), _Episode(trajectory + 1))
    if len(_unfinished) > 2 * (kept := max(_MIN_UNFINISHED, 2 * len(numbers))):
        for oldest in list(_unfinished)[:-kept]:
            del _unfinished[oldest]
    fields = {"total_reward": total_reward, "env_id": env_ids, "proc_id": np.full(len(done), os.getpid())}
    return fields | {"step_n": step_n, NEXT_STEP_N: step_n + 1, "episode_n": episode_n, "episode_id": episode_id}


def _fitting(known: list[_Episode], steps: bytes) -> list[_Episode]:
    """Those that `steps` may continue. One that has gone on already fits only a batch that is converted again."""
    return [one for one in known if one.sequel is None] or [one for one in known if one.sequel == steps]


def _remember(key: tuple[int, bytes | None], episode: _Episode) -> None:
    others = [one for one in _unfinished.pop(key, []) if one.sequel is None and one.id != episode.id]
    _unfinished[key] = [*others, episode]  # as the newest key


def _row_bytes(observations: Tree) -> np.ndarray:
    """`uint8[rows, bytes]`, in which NaN equals itself."""
    parts = [tensor for _, tensor in sorted(flatten({"state": observations}), key=lambda leaf: label(leaf[0]))]
    return np.hstack([part[:, None].flatten(1).contiguous().view(torch.uint8).numpy(force=True) for part in parts])


def _hash(*parts: np.ndarray | bytes) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
    return digest.digest()


def _needs_counters(cause: str) -> ValueError:
    return ValueError(
        f"{cause}, so layout='torchrl' cannot tell where its episodes stand. "
        "Give the env TorchRL's StepCounter and RewardSum transforms, which record that"
    )


def _not_in_order() -> ValueError:
    return ValueError(
        "layout='torchrl' needs each trajectory's steps in order along td's last batch dimension, as a collector gives "
        "them. Convert the collector's batches before they are shuffled, thinned or sampled"
    )
