"""One episode as an animated GIF."""

import operator
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastrl_lite._arguments import check_float
from fastrl_lite._optional import require
from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import FieldPath
from fastrl_lite.interop.reading import arrays, keyed_columns, pieces


def save_gif(buffer: ReplayBuffer, path: str | os.PathLike, episode: int, fps: float = 30) -> None:
    """Animate the episode with this `episode_id`, or else the one at this position in `buffer.episodes()`."""
    images = require("PIL.Image", "plot")
    milliseconds = 10 * max(2, round(100 / check_float("fps", fps, 0.01, 1000)))  # browsers slow down shorter frames
    keys = _episode_keys(buffer, episode)
    leaves = [leaf for leaf in buffer[:0]._leaves() if leaf.path[0] in ("image", "state") and _is_pixels(leaf)]
    if not leaves:
        raise ValueError("these rows have neither 'image' nor pixel observations; collect with include_images=True")
    best = max(leaves, key=lambda leaf: (leaf.path[0] == "image", leaf.dtype == "uint8", leaf.nbytes))
    first, *rest = map(images.fromarray, _pictures(buffer, keys, best.path))
    first.save(os.path.expanduser(path), "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)


def _episode_keys(buffer: ReplayBuffer, episode: Any) -> np.ndarray:
    try:
        episode = operator.index(episode)
    except TypeError:
        raise TypeError(f"episode must be an integer (a float loses digits of an id), not {episode!r}") from None
    if not len(buffer) or "episode_id" not in buffer.fields:
        raise ValueError("there is no episode to animate: that needs rows with the field 'episode_id'")
    first, index = keyed_columns(buffer, [name for name in ("episode_id", "step_n") if name in buffer.fields])
    ids = index.episode_id.numpy()
    if not (ids == episode).any():
        listed = buffer.episodes().episode_id
        if not -len(listed) <= episode < len(listed):
            raise ValueError(
                f"episode {episode} is neither an episode_id nor a position among {len(listed):,} episodes"
            )
        episode = listed.iloc[episode]
    rows = np.flatnonzero(ids == episode)
    if "step_n" in index:  # each step once and in order, also from flattened windows
        rows = rows[np.unique(index.step_n.numpy()[rows], return_index=True)[1]]
    return first + rows


def _is_pixels(leaf: Leaf) -> bool:
    # A small matrix of floats is more likely a stack of vectors than a picture.
    least = 2 if leaf.dtype == "uint8" or leaf.path[0] == "image" else 16
    return "complex" not in leaf.dtype and leaf.nbytes > 0 and sum(size >= least for size in leaf.shape[-3:]) >= 2


def _pictures(buffer: ReplayBuffer, keys: np.ndarray, path: FieldPath) -> Iterator[np.ndarray]:
    """`path` of each row as uint8, HxW or HxWx3, and then the final observation."""
    following: FieldPath = ("next_state", *path[1:]) if path[0] == "state" else ()
    frames: list[np.ndarray] = []
    stacked = False
    for batch in pieces(buffer, keys):
        found = arrays(batch)
        seen, after = found[path], found.get(following)
        if not frames and after is not None and seen.ndim == 4 and seen.shape[1] == 3 < seen.shape[-1]:
            # Three stacked frames look like CxHxW, but they move along.
            stacked = bool(buffer.frames) or np.array_equal(seen[:, 1:], after[:, :-1])
        frames += [_newest(value, stacked) for value in seen]
    frames += [] if after is None else [_newest(after[-1], stacked)]
    if frames[0].dtype == np.uint8:
        return iter(frames)
    values = np.nan_to_num(np.array(frames, np.float32), posinf=0, neginf=0)
    low, high = min(0, values.min()), values.max()
    span = 255 if low == 0 and 1 < high <= 255 else max(1, high) - low
    return (np.rint((frame - low) * (255 / span)).astype(np.uint8) for frame in values)


def _newest(value: np.ndarray, stacked: bool) -> np.ndarray:
    """The last frame of a stack, with any colours on the last axis."""
    while value.ndim > 3:
        value = value[-1]
    if value.ndim == 3:
        if value.shape[-1] not in (1, 3) and value.shape[0] <= value.shape[-1]:
            value = np.moveaxis(value, 0, -1)
        is_rgba = value.shape[-1] == 4 and (value[..., 3] == 255).all()
        value = value[..., :3] if (value.shape[-1] == 3 or is_rgba) and not stacked else value[..., -1]
    return value.copy()
