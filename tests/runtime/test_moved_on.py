"""A resume into a place that has had other rows since the checkpoint, and readers that consume their store."""

import itertools

import pytest
from toy_envs import collect, single_stepper, table, vector_stepper

import fastrl_lite as fl

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ENVS = ["Pendulum-v1"] * 2
CHAINS = {
    "batches": lambda target, workers: fl.data_loader(vector_stepper(ENVS, 30, seed=3).sink(target), workers),
    "steps": lambda target, workers: fl.data_loader(
        single_stepper(ENVS, 30, seed=3).nstep(3).firstlast().batch_steps(4).sink(target), workers
    ),
    "after the workers": lambda target, workers: fl.data_loader(
        fl.data_loader(vector_stepper(ENVS, 30, seed=3), workers).nstep(3).firstlast().sink(target)
    ),
}


def run_past_a_checkpoint(loader):
    items = iter(loader)
    list(itertools.islice(items, 3))
    state = loader.state_dict()
    list(itertools.islice(items, 6))  # more than two workers had prefetched
    loader.state_dict()  # which waits for the workers
    loader.close()
    return state


def check_no_row_repeats(rows):
    assert len(set(table(rows, "episode_id", "step_n"))) == len(rows.state.unique(dim=0)) == len(rows) > 40


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", CHAINS)
def test_steppers_start_new_episodes_and_a_later_checkpoint_is_exact(name, workers, tmp_path):
    buffer = fl.ReplayBuffer(999, tmp_path / "buffer")
    state = run_past_a_checkpoint(CHAINS[name](buffer, workers))
    old_ids = set(buffer["episode_id"].tolist())
    resumed, again = (CHAINS[name](buffer, workers) for _ in range(2))
    resumed.load_state_dict(state)
    list(itertools.islice(resumed, 5))
    again.load_state_dict(resumed.state_dict())
    resumed.close()
    list(again)
    check_no_row_repeats(buffer[:])
    assert len(set(buffer["episode_id"].tolist()) - old_ids) == len(ENVS)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.db"])
def test_a_store_is_checked_too(name, tmp_path):
    store = (fl.FileStorage if name.endswith("jsonl") else fl.SQLExperienceStorage)(tmp_path / name)
    state = run_past_a_checkpoint(CHAINS["batches"](store, 2))
    (resumed := CHAINS["batches"](store, 2)).load_state_dict(state)
    list(resumed)
    check_no_row_repeats(collect(store.scan(99)))


@pytest.mark.parametrize("reader", [lambda buffer: fl.StoreReader(buffer, 2), lambda buffer: fl.Stage(list(buffer[:]))])
def test_a_reader_that_would_give_rows_again_is_refused(reader):
    source, target = fl.ReplayBuffer(99), fl.ReplayBuffer(99)
    vector_stepper(ENVS, 10).sink(source).run()
    loader, resumed = (fl.data_loader(reader(source).sink(target)) for _ in range(2))
    with pytest.raises(ValueError, match="Restore the target"):
        resumed.load_state_dict(run_past_a_checkpoint(loader))
    resumed.load_state_dict(loader.state_dict())
    list(resumed)
    assert table(target[:], "state") == table(source[:], "state")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_consuming_reader_claims_no_batch_before_it_is_asked_for_one(workers, tmp_path):
    store = fl.SQLExperienceStorage(tmp_path / "rows.db")
    store.write({"x": list(range(200))})
    loader = fl.data_loader(fl.StoreReader(store, 25), workers)
    taken = [*itertools.islice(loader, 2), next(iter(loader))]
    loader.state_dict()
    loader.close()
    assert collect([*taken, store.read(50), *loader]).x.tolist() == list(range(200))


class Lag(fl.Stage):
    held = None

    def push(self, item):
        before, self.held = self.held, item
        return [] if before is None else [before]


class LagThatDiscards(Lag):
    def discard_items(self):
        self.held = None
        super().discard_items()


class Remembers(fl.Stage):
    def push(self, item):
        self.last = item
        return [item]


@pytest.mark.parametrize("stage", [Lag, LagThatDiscards, Remembers])
def test_a_stage_that_cannot_drop_its_rows_is_refused(stage):
    buffer = fl.ReplayBuffer(999)
    loader, resumed = (fl.data_loader(stage(single_stepper(ENVS, 60, seed=3)).sink(buffer)) for _ in range(2))
    resumed.load_state_dict(run_past_a_checkpoint(loader))
    if stage is Lag:
        with pytest.raises(ValueError, match="discard_items"):
            list(resumed)
        assert len(buffer) == 9
    else:
        list(resumed)
        check_no_row_repeats(buffer[:])
