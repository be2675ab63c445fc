"""A loader's state from any release resumes to the rows of an uninterrupted run."""

import itertools
import pickle

import pytest
import torch
from checkpoint_fixtures import CASES, ENVS, LATER_CASES, fixture_path
from toy_envs import assert_same_rows, collect, table, vector_stepper

from fastrl_lite import data_loader


@pytest.mark.parametrize(("name", "version"), [*itertools.product(CASES, [1, 2]), *itertools.product(LATER_CASES, [2])])
def test_a_stored_state_resumes_exactly(name, version):
    build, workers, taken = (CASES | LATER_CASES)[name]
    uninterrupted, resumed = data_loader(build(), workers), data_loader(build(), workers)
    resumed.load_state_dict(torch.load(fixture_path(name, version), weights_only=True))
    passes = [list(uninterrupted)[taken:], list(uninterrupted)]  # the rest of the pass, and the next
    for expected in filter(None, passes):
        got = list(resumed)
        assert list(map(len, got)) == list(map(len, expected))
        assert_same_rows(collect(got), collect(expected), ignore=("proc_id", "episode_id"))
        # Episode ids are random, so only which rows share one can be compared.
        ours, theirs = table(got, "episode_id"), table(expected, "episode_id")
        assert len(set(zip(ours, theirs))) == len(set(ours)) == len(set(theirs))


@pytest.mark.parametrize("name", CASES)
def test_a_state_names_nothing_of_ours_even_after_a_migration(name):
    build, workers, _ = CASES[name]
    loader = data_loader(build(), workers)
    loader.load_state_dict(torch.load(fixture_path(name, 1), weights_only=True))
    list(itertools.islice(loader, 2))
    state = loader.state_dict()
    assert state["version"] == 2 and b"fastrl_lite" not in pickle.dumps(state)


def test_version_1_with_other_settings_or_damage_is_refused():
    state = torch.load(fixture_path("nstep_batches", 1), weights_only=True)

    def load(state, n=3, gamma=0.5):
        data_loader(vector_stepper(ENVS, 12, seed=0).nstep(n).firstlast(gamma).batch_steps(5)).load_state_dict(state)

    with pytest.raises(ValueError, match="n=3 in NStepper"):
        load(state, n=5)
    with pytest.raises(ValueError, match=r"gamma=0\.5"):
        load(state, gamma=0.9)
    with pytest.raises(ValueError, match="damaged"):
        load(state | {"workers": [state["workers"][0][:-99]]})
    with pytest.raises(ValueError, match="StepBatcher"):
        data_loader(vector_stepper(ENVS)).load_state_dict(state)
