"""A loader's state from any release resumes to the rows of an uninterrupted run."""

import itertools
import pickle

import pytest
import torch
from checkpoint_fixtures import CASES, ENVS, HALF_DONE, LATER_CASES, REFUSED, block, fixture_path, saved_items
from toy_envs import assert_same_rows, collect, single_stepper, table, vector_stepper

from fastrl_lite import StepBatch, data_loader


@pytest.fixture(autouse=True)
def begun_as_released(monkeypatch):
    """The stored runs began with the releases' action seeds and reward scales, so those to compare with must too."""
    monkeypatch.setattr("fastrl_lite.envs.handle._ACTION_SEED_OFFSET", 0)
    monkeypatch.setattr("fastrl_lite.episodes.returns.ReturnScale._is_trusted", lambda *arguments: True)


def stored(name, version):
    return torch.load(fixture_path(name, version), weights_only=True)


def as_rows(item):
    return StepBatch.stack(list(item)) if isinstance(item, tuple) else collect([item])


@pytest.mark.parametrize(("name", "version"), [*itertools.product(CASES, [1, 2]), *itertools.product(LATER_CASES, [2])])
def test_a_stored_state_resumes_exactly(name, version):
    build, workers, taken = (CASES | LATER_CASES)[name]
    uninterrupted, resumed = data_loader(build(), workers), data_loader(build(), workers)
    resumed.load_state_dict(stored(name, version))
    passes = [list(uninterrupted)[taken:], list(uninterrupted)]  # the rest of the pass, and the next
    for expected in filter(None, passes):
        got, expected = list(map(as_rows, resumed)), list(map(as_rows, expected))
        assert "next_step_n" in got[-1]
        for ours, theirs in zip(got, expected, strict=True):
            assert ours.merged_gamma == theirs.merged_gamma
            is_unknown = ours.merged_gamma is not None and "next_step_n" not in ours  # merged by the old release
            assert_same_rows(ours, theirs.drop("next_step_n") if is_unknown else theirs, ("proc_id", "episode_id"))
        # Episode ids are random, so only which rows share one can be compared.
        ours, theirs = table(got, "episode_id"), table(expected, "episode_id")
        assert len(set(zip(ours, theirs))) == len(set(ours)) == len(set(theirs))


@pytest.mark.parametrize("name", CASES)
def test_a_state_names_nothing_of_ours_even_after_a_migration(name):
    build, workers, _ = CASES[name]
    loader = data_loader(build(), workers)
    loader.load_state_dict(stored(name, 1))
    list(itertools.islice(loader, 2))
    state = loader.state_dict()
    assert state["version"] == 3 and b"fastrl_lite" not in pickle.dumps(state)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("name", "build", "argument"),
    [
        ("thin_steps", lambda: single_stepper(ENVS, 24, seed=0).nskip(2).batch_steps(4), "accumulate=False"),
        ("block_thin", lambda: block(nskips=2), "accumulate=False"),
        ("block_flat", lambda: block(nsteps=2), "firstlast=False"),
    ],
)
def test_a_default_that_has_changed_is_refused_by_the_argument_that_restores_it(name, build, argument, version):
    with pytest.raises(ValueError, match=argument):
        data_loader(build()).load_state_dict(stored(name, version))


def test_a_block_that_terminated_on_truncation_is_refused_by_that_argument():
    with pytest.raises(ValueError, match="terminate_on_truncation=True"):
        data_loader(block(terminate_on_truncation=False)).load_state_dict(stored("block_plain", 2))


@pytest.mark.parametrize("version", [1, 2])
def test_steps_and_batches_that_torch_saved_still_load(version):
    items = torch.load(fixture_path("items", version), weights_only=False)  # our own file, of pickled objects
    for name, expected in saved_items().items():
        assert type(items[name]) is type(expected)
        assert_same_rows(as_rows(items[name]), as_rows(expected).drop("next_step_n"), ("proc_id", "episode_id"))


@pytest.mark.parametrize("version", [1, 2])
def test_a_span_that_windows_need_is_never_guessed(version):
    with pytest.raises(ValueError, match="next_step_n"):
        data_loader(REFUSED["skip_unknown"][0]()).load_state_dict(stored("skip_unknown", version))


def test_version_1_is_refused_if_any_worker_held_items_that_it_did_not_save():
    build, workers, _ = HALF_DONE["half_done"]
    with pytest.raises(ValueError, match="UnBatcher"):
        data_loader(build(), workers).load_state_dict(stored("half_done", 1))


def test_version_2_with_damage_is_refused():
    state = stored("nstep_batches", 2)
    with pytest.raises(ValueError, match="damaged"):
        data_loader(CASES["nstep_batches"][0]()).load_state_dict(state | {"turn": 1})


def test_version_1_with_other_settings_or_damage_is_refused():
    state = stored("nstep_batches", 1)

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
