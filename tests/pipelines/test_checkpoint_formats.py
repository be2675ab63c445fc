"""A loader's state from any release resumes to the rows of an uninterrupted run."""

import pytest
import torch
from checkpoint_fixtures import CASES, fixture_path
from toy_envs import assert_same_rows, collect, table

from fastrl_lite import data_loader


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_resumes_exactly(name, version):
    build, workers, taken = CASES[name]
    uninterrupted, resumed = data_loader(build(), workers), data_loader(build(), workers)
    resumed.load_state_dict(torch.load(fixture_path(name, version), weights_only=True))
    for skipped in (taken, 0):  # the rest of the pass, and the next
        expected, got = list(uninterrupted)[skipped:], list(resumed)
        assert list(map(len, got)) == list(map(len, expected))
        assert_same_rows(collect(got), collect(expected), ignore=("proc_id", "episode_id"))
        episodes = set(table(got, "env_id", "episode_n"))
        assert (
            len(set(table(got, "episode_id")))
            == len(set(table(got, "env_id", "episode_n", "episode_id")))
            == len(episodes)
        )
