"""Action masks, which say what choices of a Discrete or MultiDiscrete action space are legal.

A mask has an entry for each choice, and nonzero means legal. A mask of all zeros is ignored: envs give one
where the action will be ignored, as with an episode's last observation.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from gymnasium import spaces

from fastrl_lite.data import StepBatch
from fastrl_lite.data.tree import Tree, flatten

MASK = "action_mask"


def join_mask(parts: Iterable[np.ndarray], rows: int = 1) -> np.ndarray:
    """A mask, or a tuple of masks for a MultiDiscrete space, as booleans of shape `[rows, choices]`."""
    arrays = [part.reshape(rows, -1) for part in parts]
    mask = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1)
    if mask.dtype.kind not in "biuf" or (mask.dtype.kind in "if" and not mask.min(initial=0) >= 0):
        raise ValueError(f"{MASK} must be 1 for a legal action and 0 for an illegal one, not {mask[0]}")
    return mask.astype(bool)


def find_mask(step: StepBatch | None, prefix: str) -> np.ndarray | None:
    """The mask in an agent's input, if it has one. `prefix` is "next_", or empty if the agent acts on `state`."""
    if step is None:
        return None
    state = step[f"{prefix}state"] if f"{prefix}state" in step else None  # noqa: SIM401
    if isinstance(state, Mapping) and MASK in state:
        found = state[MASK]
    elif prefix + MASK in step:
        found = step[prefix + MASK]
    else:
        return None
    mask = join_mask((part.numpy(force=True) for _, part in flatten(found)), len(step))
    return mask if mask.any() else None


def list_legal(mask: np.ndarray, choices: int) -> np.ndarray:
    """The legal ones of so many choices, counted from 0."""
    _check_size(len(mask), choices)
    (legal,) = mask.nonzero()
    return legal if len(legal) else np.arange(choices)


def draw_legal(space: spaces.Space, mask: np.ndarray, generator: np.random.Generator) -> Tree:
    """A legal action, each as likely as any other."""
    if isinstance(space, spaces.Discrete):
        legal = list_legal(mask, int(space.n))
        return space.start + legal.item(int(generator.random() * len(legal)))
    if not isinstance(space, spaces.MultiDiscrete):
        raise TypeError(
            f"{MASK} can bind random actions of a Discrete or MultiDiscrete space, and not of {space}. "
            "Give an agent that draws legal actions, or leave the mask out of state_keys and info_keys."
        )
    ends = space.nvec.cumsum()
    _check_size(len(mask), ends[-1])
    drawn = [generator.choice(list_legal(part, len(part))) for part in np.split(mask, ends[:-1])]
    return space.start + np.array(drawn, space.dtype).reshape(space.shape)


def argmax_legal(values: torch.Tensor, mask: np.ndarray, axis: int) -> torch.Tensor:
    """The legal choice with the highest value."""
    values = values.movedim(axis, -1)
    _check_size(mask.shape[1], math.prod(values.shape) // len(mask))
    legal = mask.reshape(values.shape)
    illegal = torch.from_numpy(legal < legal.any(-1, keepdims=True)).to(values.device)
    values = values if values.is_floating_point() else values.double()
    # Clamped, so that a legal choice of value -inf still beats the illegal ones.
    return values.clamp(min=torch.finfo(values.dtype).min).masked_fill(illegal, -math.inf).argmax(-1)


def _check_size(entries: int, choices: int) -> None:
    if entries != choices:
        raise ValueError(f"{MASK} has {entries} entries, but there are {choices} actions to choose from")
