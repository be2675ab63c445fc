"""Which rows go into each minibatch, and the padding of runs."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite._seeding import find_rank
from fastrl_lite.data import StepBatch
from fastrl_lite.data.arrays import Arrays, number_column, require_fields
from fastrl_lite.data.columns import Column, concatenate, device_of, select, shape_of
from fastrl_lite.data.ragged import Ragged, unchecked_ragged
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.tree import tree_map
from fastrl_lite.episodes.links import LINK_FIELDS, NO_ROW, Links, cut_runs, ends_episode, link


def minibatches(
    batch: StepBatch,
    size: int | None,
    epochs: int,
    count: int | None,
    length: int | None,
    cross_episodes: bool,
    seed: int | None,
) -> Iterator[StepBatch]:
    """See `StepBatch.minibatches`."""
    size, count = check_optional_int("size", size), check_optional_int("count", count)
    epochs = check_int("epochs", epochs)
    length, seed = check_optional_int("length", length), check_optional_int("seed", seed, 0)
    if size is None and count is None:
        raise TypeError("minibatches needs a size, or a count of minibatches for each epoch")
    if size is not None and count is not None:
        raise ValueError("minibatches takes a size or a count, not both")
    if cross_episodes and length is None:
        raise ValueError("cross_episodes is for runs, so it needs a length")
    if length is not None and count is None and find_rank().world_size > 1:
        raise ValueError(
            "ranks have different numbers of runs, so with a size they would take different numbers of gradient steps "
            "and hang. Pass count= in place of size"
        )
    if length is None or not len(batch):
        groups = _count_groups(len(batch), "rows", size, count)
        return (batch[rows] for rows in _shuffled_groups(len(batch), groups, epochs, seed))
    arrays = batch.to_arrays()
    require_fields(arrays, LINK_FIELDS, "cutting runs")
    links = link(arrays)
    runs = cut_runs(_join_episodes(arrays, links) if cross_episodes else links, length)
    masks = {"sample_mask": runs != NO_ROW}
    if cross_episodes:
        masks["sample_first"] = masks["sample_mask"] & (np.diff(links.episode[runs], prepend=-1) != 0)
    groups = _count_groups(len(runs), "runs", size, count)
    return (_take_runs(batch, runs, masks, chosen) for chosen in _shuffled_groups(len(runs), groups, epochs, seed))


def _join_episodes(arrays: Arrays, links: Links) -> Links:
    """The links, and one from each episode's last step to the first step of the next episode of its env and agent.

    Where either of those steps is missing there is none, so a run never hides a gap.
    """
    by_episode = links.order[np.argsort(links.episode[links.order], kind="stable")]
    sizes = np.bincount(links.episode)
    firsts, lasts = by_episode[sizes.cumsum() - sizes], by_episode[sizes.cumsum() - 1]
    streams = np.stack([number_column(arrays, name, np.int64)[firsts] for name in ("env_id", "agent_id", "proc_id")])
    in_turn = np.lexsort((number_column(arrays, "episode_n", np.int64)[firsts], *streams))  # or else as they appear
    ends, starts = lasts[in_turn[:-1]], firsts[in_turn[1:]]
    step_n = number_column(arrays, "step_n", np.int64)
    is_joined = ends_episode(arrays)[ends] & (step_n[starts] == min(1, step_n.min()))
    is_joined &= ~np.diff(streams[:, in_turn]).any(axis=0)
    following = links.following.copy()
    following[ends[is_joined]] = starts[is_joined]
    order = by_episode[np.argsort(np.argsort(in_turn).repeat(sizes), kind="stable")]
    return links._replace(following=following, order=order)


def _count_groups(total: int, unit: str, size: int | None, count: int | None) -> int:
    if size is not None:
        return math.ceil(total / size)
    assert count is not None
    if count > total:
        raise ValueError(f"count is {count}, but this batch has only {total} {unit}, so a minibatch would be empty")
    return count


def _take_runs(batch: StepBatch, runs: np.ndarray, masks: dict[str, np.ndarray], chosen: np.ndarray) -> StepBatch:
    runs = runs[chosen]
    columns = tree_map(functools.partial(_padded_column, runs=runs), batch.unpacked_fields)
    device = device_of(columns)
    columns |= {name: torch.from_numpy(mask[chosen]).to(device) for name, mask in masks.items()}
    if batch.packed_rows is None:
        return StepBatch.from_tensors(columns, len(runs), batch.merged_gamma)
    return StepBatch.from_rows(_padded_rows(batch.packed_rows, runs), columns)


def _shuffled_groups(total: int, groups: int, epochs: int, seed: int | None) -> Iterator[np.ndarray]:
    """For each epoch, the numbers below `total` in so many even groups."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    rank = find_rank().number
    for _ in range(epochs if total else 0):
        order = torch.randperm(total, generator=generator, device="cpu").numpy()
        if rank:  # which also sets apart ranks whose global generators were seeded alike
            order = np.random.default_rng(rank).permutation(total)[order]
        yield from np.array_split(order, groups)


def _padded_rows(rows: Rows, runs: np.ndarray) -> Rows:
    padded = rows[runs]
    padded.records[runs == NO_ROW] = 0
    if padded.cells is not None:
        padded.cells[runs == NO_ROW] = b""
    return padded


def _padded_column(column: Column, runs: np.ndarray) -> Column:
    if not isinstance(column, torch.Tensor):
        return select(concatenate([column, _blank_row(column)]), np.where(runs == NO_ROW, len(column), runs))
    positions = torch.from_numpy(runs).to(column.device)
    if runs.min(initial=0) != NO_ROW:
        return column.index_select(0, positions.flatten()).unflatten(0, runs.shape)
    is_real = (positions != NO_ROW).reshape(*runs.shape, *[1] * (column.ndim - 1))
    return torch.where(is_real, column[positions], column.new_zeros(()))


def _blank_row(column: Column) -> Column:
    shape = (1, *shape_of(column)[1:])
    if isinstance(column, Ragged):
        return unchecked_ragged(column.values[:0], column.lengths.new_zeros(shape))
    return list(np.full(shape, "", object).tolist())
