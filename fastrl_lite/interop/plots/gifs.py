"""One episode as an animated GIF."""

import operator
import os
from collections.abc import Iterable
from typing import SupportsIndex

import numpy as np

from fastrl_lite._arguments import check_float
from fastrl_lite._optional import require
from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import FieldPath
from fastrl_lite.interop.reading import next_path, numpy_leaves, read_in_pieces


def save_gif(buffer: ReplayBuffer, path: str | os.PathLike, episode: int, fps: float = 30) -> None:
    """Animate the episode with this `episode_id`, or else the one at this position in `buffer.episodes()`."""
    images = require("PIL.Image", "plot")
    fps = check_float("fps", fps, 0.01, 1000)
    centiseconds = max(2, round(100 / fps))  # a GIF's unit of time; browsers slow down shorter frames
    keys = _episode_keys(buffer, episode)
    frames = _read_frames(buffer, keys, _picture_leaf(buffer).path)
    first, *rest = map(images.fromarray, _as_uint8(frames))
    first.save(os.path.expanduser(path), "GIF", save_all=True, append_images=rest, duration=10 * centiseconds, loop=0)


def _episode_keys(buffer: ReplayBuffer, episode: SupportsIndex) -> np.ndarray:
    try:
        episode_id = operator.index(episode)
    except TypeError:
        raise TypeError(f"episode must be an integer (a float loses digits of an id), not {episode!r}") from None
    if not len(buffer) or "episode_id" not in buffer.fields:
        raise ValueError("there is no episode to animate: that needs rows with the field 'episode_id'")
    first_key, columns = buffer.read_columns([name for name in ("episode_id", "step_n") if name in buffer.fields])
    ids = columns.episode_id.numpy()
    if not (ids == episode_id).any():
        episode_id = _id_at_position(buffer, episode_id)
    rows = np.flatnonzero(ids == episode_id)
    if "step_n" in columns:  # each step once and in order, also from flattened windows
        _, first_of_each_step = np.unique(columns.step_n.numpy()[rows], return_index=True)
        rows = rows[first_of_each_step]
    return first_key + rows


def _id_at_position(buffer: ReplayBuffer, position: int) -> int:
    rows = buffer["episode_id"].numpy()
    unique, from_the_end = np.unique(rows[::-1], return_index=True)
    ids = unique[np.argsort(-from_the_end)]  # in the order of their last rows, as in `episodes`
    if not -len(ids) <= position < len(ids):
        raise ValueError(f"episode {position} is neither an episode_id nor a position among {len(ids):,} episodes")
    return int(ids[position])


def _picture_leaf(buffer: ReplayBuffer) -> Leaf:
    """A rendered image before an observation, bytes before floats, and then the largest."""
    schema = buffer.row_schema()
    assert schema is not None
    pictures = [leaf for leaf in schema.leaves if leaf.path[0] in ("image", "state") and _is_pixels(leaf)]
    if not pictures:
        raise ValueError("these rows have neither 'image' nor pixel observations; collect with include_images=True")
    return max(pictures, key=lambda leaf: (leaf.path[0] == "image", leaf.dtype == "uint8", leaf.nbytes))


def _is_pixels(leaf: Leaf) -> bool:
    if leaf.varies or "complex" in leaf.dtype or not leaf.nbytes:
        return False
    # A small matrix of floats is more likely a stack of vectors than a picture.
    shortest_side = 2 if leaf.dtype == "uint8" or leaf.path[0] == "image" else 16
    sides = [size for size in leaf.shape[-3:] if size >= shortest_side]
    return len(sides) >= 2


def _read_frames(buffer: ReplayBuffer, keys: np.ndarray, path: FieldPath) -> list[np.ndarray]:
    """`path` of each row as HxW or HxWx3, and then the final observation."""
    frames: list[np.ndarray] = []
    is_stack = False
    for batch in read_in_pieces(buffer, keys):
        leaves = numpy_leaves(batch)
        before = leaves[path]
        after = leaves.get(next_path(path)) if path[0] == "state" else None
        if not frames and after is not None:
            is_stack = _is_stack_of_three(buffer, before, after)
        frames += [_newest_frame(value, is_stack) for value in before]
    if after is not None:
        frames.append(_newest_frame(after[-1], is_stack))
    return frames


def _is_stack_of_three(buffer: ReplayBuffer, states: np.ndarray, next_states: np.ndarray) -> bool:
    """Three stacked frames look like the colours of CxHxW, but they move along with each step."""
    if states.ndim != 4 or states.shape[1] != 3 or states.shape[-1] <= 3:
        return False
    return bool(buffer.frames) or np.array_equal(states[:, 1:], next_states[:, :-1])


def _newest_frame(value: np.ndarray, is_stack: bool) -> np.ndarray:
    """The last frame of a stack, with any colours on the last axis."""
    while value.ndim > 3:
        value = value[-1]
    if value.ndim < 3:
        return value.copy()
    channels_first = value.shape[-1] not in (1, 3) and value.shape[0] <= value.shape[-1]
    if channels_first:
        value = np.moveaxis(value, 0, -1)
    is_rgb = value.shape[-1] == 3
    is_opaque_rgba = value.shape[-1] == 4 and (value[..., 3] == 255).all()
    if (is_rgb or is_opaque_rgba) and not is_stack:
        return value[..., :3].copy()
    return value[..., -1].copy()


def _as_uint8(frames: list[np.ndarray]) -> Iterable[np.ndarray]:
    """Values from 0 to 1 or to 255 keep that scale. Any others are stretched over the episode's range."""
    if frames[0].dtype == np.uint8:
        return frames
    values = np.nan_to_num(np.array(frames, np.float32), posinf=0, neginf=0)
    low, high = min(0, values.min()), values.max()
    is_byte_scale = low == 0 and 1 < high <= 255
    span = 255 if is_byte_scale else max(1, high) - low
    return (np.rint((frame - low) * (255 / span)).astype(np.uint8) for frame in values)
