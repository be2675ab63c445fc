"""Sums of rewards along episodes: advantages, returns to go, and the running scale of returns.

All need single steps. The loops are in `_core/returns.pyx`.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastrl_lite._core.returns import hold_record, hold_records, scale_rewards, sum_returns, sum_td_errors
from fastrl_lite.data.arrays import Arrays, number_column
from fastrl_lite.data.merged import NEXT_STEP_N, check_single_steps
from fastrl_lite.data.rows import Record, Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.episodes.links import NO_ROW, EpisodeKey, EpisodeNumbers, Links, ends_episode, link
from fastrl_lite.episodes.windows import check_gamma

LEAST_VARIANCE = 1e-8
_WARM_UP_STEPS = 100
_PRIOR = (1e-4, 0.0, 1.0)  # count, mean, variance: a sliver of a row, so that the first has a deviation to divide by


def link_single_steps(arrays: Arrays, merged_gamma: float | None, gamma: float, needed_by: str) -> Links:
    """The links of rows whose rewards are about to be summed with `gamma`. Merged rows are refused."""
    links = link(arrays)
    if (NEXT_STEP_N,) not in arrays:
        check_single_steps(merged_gamma, number_column(arrays, "discount", np.float32), needed_by)
    elif links.merged_row != NO_ROW:
        step_n, next_step_n = (number_column(arrays, name, np.int64) for name in ("step_n", NEXT_STEP_N))
        raise ValueError(
            f"{needed_by} needs single steps, but these rows are merged: one has step_n {step_n[links.merged_row]} and "
            f"next_step_n {next_step_n[links.merged_row]}. Put it before nstep and nskip, or store single steps"
        )
    check_gamma(merged_gamma, gamma)
    return links


class ValuedSteps(NamedTuple):
    """A batch with its critic's values, as float32.

    A row with no follower bootstraps from its own `next_state`, so a terminal state, a time limit, a gap and the end of
    a batch need no rules of their own.
    """

    links: Links
    rewards: np.ndarray
    discounts: np.ndarray
    values: np.ndarray
    end_values: np.ndarray  # of `next_state`; set only for the rows that bootstrap

    def gae(self, gamma: float, lam: float) -> tuple[np.ndarray, np.ndarray]:
        """The advantages and the value targets."""
        advantages = self._sum_td_errors(gamma, rho=1, c=lam)
        return advantages, self.values + advantages

    def vtrace(self, gamma: float, rho: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same for rows of an older policy, given the clipped ratios of probabilities."""
        corrections = self._sum_td_errors(gamma, rho, c)
        # An advantage weighs the next row's correction by rho, where this row's correction weighs it by c.
        following = self.links.following
        next_corrections = np.where((following != NO_ROW) & (self.discounts != 0), corrections[following], 0)
        advantages = corrections + (rho - c) * gamma * self.discounts * next_corrections
        return advantages.astype(np.float32), self.values + corrections

    def _sum_td_errors(self, gamma: float, rho: np.ndarray | float, c: np.ndarray | float) -> np.ndarray:
        rho, c = (np.array(weight, np.float64, ndmin=1) for weight in (rho, c))
        columns = self.rewards, self.discounts, self.values, self.end_values
        return sum_td_errors(self.links.order, self.links.following, *columns, rho, c, gamma)


class OpenEpisodes:
    """Rows that wait for their episode's end. Each row costs the same, however many episodes are open."""

    def __init__(self) -> None:
        self.runs: dict[EpisodeKey, list[tuple[Schema, list[Record]]]] = {}  # each episode's records, by schema

    def add(self, key: EpisodeKey, schema: Schema, record: Record) -> list[EpisodeKey]:
        """Hold one step. Returns its episode if that begins with it."""
        return [key] if hold_record(self.runs, key, schema, record) else []

    def add_rows(self, rows: Rows) -> tuple[list[EpisodeKey], list[EpisodeKey]]:
        """Hold a batch. Returns the episodes that begin in it, and those that end in it."""
        env_id, episode_id = rows.numbers("env_id", np.int64), rows.numbers("episode_id", np.int64)
        ends = ends_episode(rows.arrays())
        begun = hold_records(self.runs, env_id, episode_id, rows.schema, rows.to_records())
        return begun, list(zip(env_id[ends].tolist(), episode_id[ends].tolist()))

    def take(self, keys: Iterable[EpisodeKey]) -> Rows | None:
        """Remove those of these episodes that are held, and give their rows in turn."""
        runs = [run for key in keys for run in self.runs.pop(key, ())]
        return _join_runs(runs) if runs else None

    def list_rows(self) -> dict[EpisodeKey, Rows]:
        return {key: _join_runs(runs) for key, runs in self.runs.items()}


def _join_runs(runs: list[tuple[Schema, list[Record]]]) -> Rows:
    parts = []
    for schema, alike in itertools.groupby(runs, lambda run: run[0]):
        parts.append(Rows.from_records(schema, [record for _, records in alike for record in records]))
    return Rows.join(parts)


def returns_to_go(rows: Rows, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Each row's discounted return, as float32, and whether it is whole: it reaches the episode's end with no gap."""
    links = link(rows)
    ends = ends_episode(rows.arrays())
    discounts = rows.numbers("discount", np.float64) if "discount" in rows.schema.fields else np.ones(len(rows))
    rewards = rows.numbers("reward", np.float64)
    returns, is_whole = sum_returns(links.order, links.following, rewards, discounts, ends.view(np.uint8), gamma)
    return returns.astype(np.float32), is_whole


class ReturnScale:
    """The running deviation of the discounted return."""

    def __init__(self) -> None:
        self.moments = np.array(_PRIOR, np.float64)
        self.returns: dict[EpisodeKey, float] = {}  # so far, of the episodes that go on
        # Until the deviation is trusted: the first reward, and the two conditions of `_is_trusted`.
        self.warm_up: tuple[float | None, bool, bool] | None = None, False, False

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"moments": self.moments.tolist(), "returns": dict(self.returns)}
        return state if self.warm_up is None else state | {"warm_up": self.warm_up}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.moments, self.returns = np.array(state["moments"], np.float64), dict(state["returns"])
        self.warm_up = state.get("warm_up")

    def _is_trusted(self, arrays: Arrays, rewards: np.ndarray, gamma: float) -> np.ndarray:
        """For each row, whether returns have varied, and some env is past its first episode or its 100th step."""
        assert self.warm_up is not None
        first, has_varied, is_mature = self.warm_up
        first = float(rewards[0]) if first is None else first
        step_n, episode_n = (
            number_column(arrays, name, np.int64) if (name,) in arrays else np.full(len(rewards), 2)
            for name in ("step_n", "episode_n")
        )
        varied = np.logical_or.accumulate((rewards != first) | ((gamma * rewards != 0) & (step_n > 1))) | has_varied
        mature = np.logical_or.accumulate((episode_n > 1) | (step_n > _WARM_UP_STEPS)) | is_mature
        self.warm_up = None if varied[-1] and mature[-1] else (first, bool(varied[-1]), bool(mature[-1]))
        return varied & mature

    def divide(self, arrays: Arrays, gamma: float) -> np.ndarray:
        """Take in each reward, and give it divided by the deviation at that row."""
        rewards = number_column(arrays, "reward", np.float64)
        if not np.isfinite(rewards).all():
            raise ValueError(f"a reward of {rewards[~np.isfinite(rewards)][0]} would spoil the scale of all later ones")
        episodes = EpisodeNumbers(arrays)
        keys = episodes.list_keys()
        returns = np.array([self.returns.get(key, 0.0) for key in keys])
        scaled = scale_rewards(episodes.of_row, rewards, returns, self.moments, gamma, LEAST_VARIANCE)
        self.returns.update(zip(keys, returns.tolist()))
        for episode in episodes.of_row[ends_episode(arrays)].tolist():
            self.returns.pop(keys[episode], None)
        if self.warm_up is not None:
            scaled = np.where(
                self._is_trusted(arrays, rewards, gamma), scaled, scaled.clip(-abs(rewards), abs(rewards))
            )
        return scaled
