"""A `DatasetReader` among our other pipes, under workers, and across a resume."""

import pickle
from contextlib import closing
from itertools import islice

import pytest
from dataset_samples import NAMES, columns_of, d4rl, episodes_of, naive, quiet_reader, read, save, steps
from torch.utils.data import DataLoader
from toy_envs import assert_same_rows, collect, table

from fastrl_lite import ReplayBuffer, StepBatch, StorageError, StoreReader, data_loader, open_store
from fastrl_lite.datapipes.iter import IterableWrapper
from fastrl_lite.runtime.pipe import prepare

ROWS = steps([9, 4, 1, 12, 2, 7, 7, 3])
CHAINS = {
    "plain": lambda reader: reader,
    "nstep": lambda reader: reader.nstep(3).firstlast(0.5),
    "returns": lambda reader: reader.returns_to_go(0.5),
}


@pytest.fixture(params=["h5", "csv", "parquet"])
def make_reader(request, tmp_path):
    path = save(columns_of(ROWS, *NAMES.values()), request.param, tmp_path)
    return lambda: quiet_reader(path, 5, names=NAMES)


one_container = pytest.mark.parametrize("make_reader", ["csv"], indirect=True)


def in_order(items):
    rows = collect(items).drop("episode_id")
    return rows[rows.state.argsort()]


def test_windows_and_returns_stay_within_episodes():
    merged = collect(quiet_reader(d4rl(), 2).nstep(3).firstlast(0.5))
    assert table(merged) == [(0, 2.75, 2, 0), (1, 3.5, 2, 0), (2, 3, 2, 0), (100, 6.5, 102, 0.5), (101, 5, 102, 1)]
    assert collect(quiet_reader(d4rl(), 2).returns_to_go(0.5)).return_to_go.tolist() == [2.75, 3.5, 3, 6.5, 5]


def test_it_fills_every_kind_of_buffer(make_buffer):
    with make_buffer(100) as buffer:
        assert quiet_reader(columns_of(ROWS, *NAMES.values()), 7, names=NAMES).sink(buffer).run() == 41
        assert episodes_of(buffer[:]) == naive(ROWS) and len(buffer.episodes()) == 8


def test_a_pass_goes_on_after_a_break_and_the_next_repeats_it(make_reader):
    reader = make_reader()
    first = collect([*islice(reader, 2), *reader])
    assert episodes_of(first) == naive(ROWS) and [len(batch) for batch in reader] == [5] * 8 + [1]
    assert_same_rows(collect(reader), first)


@pytest.mark.parametrize("chain", CHAINS)
def test_a_resume_at_any_batch_is_exact(make_reader, chain):
    loader = data_loader(CHAINS[chain](make_reader()))
    items, states = zip(*((item, loader.state_dict()) for item in loader))
    for given, state in enumerate(states[:-1], 1):
        resumed = data_loader(CHAINS[chain](make_reader()))
        resumed.load_state_dict(state)
        assert_same_rows(collect(resumed), collect(items[given:]), ignore=())


@one_container
def test_the_state_of_other_data_is_refused(make_reader):
    state = data_loader(make_reader()).state_dict()
    for lengths, cause in (([9, 4], "rows"), ([4, 9, 1, 12, 2, 7, 7, 3], "other episodes")):
        with pytest.raises(ValueError, match=cause):
            other = data_loader(quiet_reader(columns_of(steps(lengths), *NAMES.values()), 5, names=NAMES))
            other.load_state_dict(state)
            list(other)


@pytest.mark.parametrize(
    ("make_reader", "chain"), [("h5", "plain"), ("csv", "nstep"), ("parquet", "returns")], indirect=["make_reader"]
)
def test_workers_take_whole_episodes_and_resume(make_reader, chain):
    expected = in_order(CHAINS[chain](make_reader()))
    loader, resumed = (data_loader(CHAINS[chain](make_reader()), 2) for _ in range(2))
    with closing(loader), closing(resumed):
        first = list(islice(loader, 3))
        resumed.load_state_dict(loader.state_dict())
        rest = list(resumed)
        assert_same_rows(in_order(first + rest), expected)
        assert len(collect(first + rest).episode_id.unique()) == 8
        assert_same_rows(in_order(resumed), expected)


@one_container
@pytest.mark.parametrize("chain", ["nstep", "returns"])
def test_workers_may_start_in_the_middle_of_an_episode_or_come_before_the_windows(make_reader, chain):
    expected = in_order(CHAINS[chain](make_reader()))
    pipe = CHAINS[chain](make_reader())
    first = list(islice(pipe, 2))
    with closing(data_loader(pipe, 2)) as loader:
        assert_same_rows(in_order([*first, *loader]), expected)
    with closing(data_loader(make_reader(), 2)) as loader:
        assert_same_rows(in_order(CHAINS[chain](IterableWrapper(loader, deepcopy=False))), expected)


@pytest.mark.parametrize("make_reader", ["jsonl.gz"], indirect=True)
def test_a_plain_dataloader_and_a_pickled_copy(make_reader):
    reader = make_reader()
    assert episodes_of(collect(DataLoader(reader, batch_size=None, num_workers=2))) == naive(ROWS)
    next(iter(reader))
    list(DataLoader([0], num_workers=1))  # a fork, which must leave the pass that is under way alone
    assert_same_rows(collect(pickle.loads(pickle.dumps(reader))), collect(reader), ignore=())


@one_container
def test_a_worker_that_takes_over_goes_on_where_the_last_was(make_reader):
    dead, heir = make_reader(), make_reader()
    next(iter(dead))
    prepare(heir)
    heir.take_over(1, dead.save_progress(owed_rows=0))
    assert_same_rows(collect(heir), collect(dead), ignore=())


def test_open_store_reads_a_dataset_and_never_writes_it(tmp_path):
    path = save(d4rl(), "npz", tmp_path)
    with pytest.warns(UserWarning, match="left out 1 row"):
        store = open_store(path)
    rows = StepBatch.cat([store.read(2), store.read(100)])
    assert table(rows) == table(read(path)) and not len(store.read(1))
    assert_same_rows(collect(pickle.loads(pickle.dumps(store)).scan(3)), rows, ignore=())
    assert StoreReader(store, 2, consume=False).sink(ReplayBuffer(9)).run() == 5
    with pytest.raises(StorageError, match="only read"):
        store.write(rows)
