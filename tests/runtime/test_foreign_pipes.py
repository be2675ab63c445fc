"""torch's pipes, users' own and plain loaders run as they would alone, and resume or are refused by name."""

import itertools
import warnings

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes import iter as torch_pipes  # noqa: TID251
from toy_envs import collect, count, single_stepper
from user_pipes import Counting, Delay, Lagging, Passing, Stateless

import fastrl_lite as fl
import fastrl_lite.datapipes as dp

pytestmark = pytest.mark.filterwarnings("ignore:.*Lambda|.*Local function|Some child DataPipes")


def numbers(length=6, start=0):
    return dp.iter.IterableWrapper(range(start, start + length))


def state_of(step):
    return int(step.state)


def states(steps=6):
    """Numbers from a stepper, which cannot be replayed."""
    return single_stepper([count(99)], steps).map(state_of)


class Skipping(Counting):
    """Finds its own place in its source."""

    def __iter__(self):
        for item in itertools.islice(self.source, self.count, None):
            self.count += 1
            yield item
        self.count = 0


class Positioned(dp.iter.IterDataPipe):
    position = 0

    def __iter__(self):
        while self.position < 6:
            self.position += 1
            yield self.position
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Twice(Passing):
    def __iter__(self):
        yield from self.source
        yield from self.source


class SkippingOnce(Passing):
    """Skips what its state dict counted, in the first pass after loading it."""

    skip = position = 0

    def __iter__(self):
        skip, self.skip = self.skip, 0
        for position, item in itertools.islice(enumerate(self.source, 1), skip, None):
            self.position = position
            yield item

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.skip = state["position"]


class WithTable(Stateless):
    def __init__(self, source, table):
        self.source, self.table = source, table

    def __iter__(self):
        table = list(self.table)
        for item in self.source:
            yield item, table


class Dataset(torch.utils.data.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source

    state_dict, load_state_dict = Stateless.state_dict, Stateless.load_state_dict


class Five(dp.iter.Header):
    def __init__(self, source):
        super().__init__(source, 5)


def fork_and(join, source):
    left, right = source.fork(2)
    return getattr(left.map(lambda x: -x), join)(right)


def demux_and_concat(source):
    even, odd = source.demux(2, lambda x: x % 2)
    return even.concat(odd)


CHAINS = {
    "own state": lambda: Counting(numbers()),
    "own state, over a stepper": lambda: Counting(states()),
    "own place": lambda: Skipping(numbers()),
    "own source": lambda: Positioned().zip(numbers()),
    "holding": lambda: Lagging(numbers()).zip(Lagging(states())),
    "zip": lambda: states().zip(numbers()),
    "zip, cut short": lambda: states().zip(numbers(4)),
    "zip behind a user's pipe": lambda: Stateless(states().zip(numbers().map(str))),
    "mux": lambda: states().mux(numbers(6, 10), states(None)),
    "concat": lambda: numbers(2).concat(states(3), numbers(2, 10), states(2)),
    "fork and zip": lambda: fork_and("zip", states()),
    "fork and concat": lambda: fork_and("concat", states(4)),
    "fork of a list": lambda: fork_and("mux", numbers(4)),
    "demux": lambda: demux_and_concat(states()),
    "batch": lambda: states(9).batch(4),
    "unbatch": lambda: states(9).batch(2).batch(2, drop_last=True).unbatch(-1),
    "filter": lambda: states(9).filter(lambda x: x % 3 > 0),
    "cycle": lambda: states(2).cycle(3).zip(numbers(4).cycle()),
    "header": lambda: states(None).header(5).zip(numbers(9).header(7)),
    "a table beside a stepper": lambda: WithTable(states(), numbers(3)),
    "a dataset over a stepper": lambda: Dataset(states()),
    "a subclass of header": lambda: Five(states(None)),
    "a generator's items, over a list": lambda: Pairing(numbers().map(abs).batch(4).unbatch()),
    "a user's pipe after a stage over a list": lambda: Pairing(Delay(numbers())),
    "torch's own, over a list": lambda: torch_pipes.IterableWrapper(range(9)).batch(4).unbatch().header(7),
    "torch's own map": lambda: torch_pipes.Mapper(states(), str),
    "half of a fork": lambda: states().fork(2)[0],
    "plain loader": lambda: Counting(DataLoader(states(), batch_size=None)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_loader_gives_what_torch_alone_would(name):
    alone, loader = CHAINS[name](), fl.data_loader(CHAINS[name]())
    assert [list(loader), list(loader)] == [list(alone), list(alone)]


def test_a_pipe_may_iterate_its_source_twice():
    assert list(fl.data_loader(Twice(states(2).zip(numbers())))) == list(Twice(states(2).zip(numbers())))


SHUFFLED = {
    "shuffle": lambda: numbers(9).shuffle(buffer_size=4),
    "shuffle, over a stepper": lambda: states(9).shuffle(buffer_size=4),
    "shuffled cycles": lambda: numbers(4).shuffle().cycle(3),
    "behind a user's pipe": lambda: Pairing(numbers(8).shuffle()),
    "torch's own shuffle": lambda: torch_pipes.IterableWrapper(range(9)).shuffle(),
}


@pytest.mark.filterwarnings("error::UserWarning:fastrl_lite")
@pytest.mark.parametrize("name", CHAINS | SHUFFLED)
def test_a_resume_at_any_item_gives_the_rest_and_the_next_pass(name):
    build = (CHAINS | SHUFFLED)[name]
    for taken in range(len(list(build())) + 1):
        loader = fl.data_loader(build())
        items = iter(loader)
        list(itertools.islice(items, taken))
        state = loader.state_dict()
        expected = [list(items), list(loader)]
        resumed = fl.data_loader(build())
        resumed.load_state_dict(state)
        assert [list(resumed), list(resumed)] == expected, taken


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pipe_with_state_gets_it_back_and_its_source_goes_on(workers):
    loader, resumed = (fl.data_loader(Counting(numbers().sharding_filter()), workers) for _ in range(2))
    assert list(itertools.islice(loader, 3)) == [0, 1, 2]
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [3, 4, 5]
    assert workers or resumed.inner_pipeline().count == 6


def test_a_pipe_that_skips_once_after_loading_resumes_in_a_later_pass():
    loader, resumed = (fl.data_loader(SkippingOnce(numbers())) for _ in range(2))
    assert [list(loader), list(itertools.islice(loader, 2))] == [[0, 1, 2, 3, 4, 5], [0, 1]]
    resumed.load_state_dict(loader.state_dict())
    assert [list(resumed), list(resumed)] == [[2, 3, 4, 5], [0, 1, 2, 3, 4, 5]]


def test_a_break_leaves_the_outputs_of_a_demux_in_step():
    loader = fl.data_loader(demux_and_concat(numbers()))
    assert [list(itertools.islice(loader, 4)), list(loader), list(loader)] == [[0, 2, 4, 1], [3, 5], [0, 2, 4, 1, 3, 5]]


def test_sources_of_one_length_end_together_in_every_pass():
    loader = fl.data_loader(numbers(4).zip(states(4)))
    assert [[state for _, state in loader] for _ in range(3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@pytest.mark.parametrize("after", [lambda pipe: pipe, fl.data_loader])
def test_a_break_at_the_last_of_the_flushed_rows_ends_the_pass(after):
    pipe = after(single_stepper([count(99)], 5).nstep(3).firstlast())
    assert [len(list(itertools.islice(pipe, 5))), len(list(pipe))] == [5, 5]


def test_a_pass_is_divided_in_its_middle_unless_a_generator_may_hold_items():
    pipe = numbers(9).sharding_filter().filter(lambda x: x != 1)
    assert [next(iter(pipe)), *sorted(fl.data_loader(pipe, 2))] == [0, *range(2, 9)]
    pipe = fl.Stage(Pairing(numbers(9).sharding_filter()))
    next(iter(pipe))
    with pytest.raises(ValueError, match="Pairing"):
        fl.data_loader(pipe, 2)


class Summing(Passing):
    def __init__(self, source):
        self.source, self.total = source, 0

    def __iter__(self):
        for item in self.source:
            self.total += item + 1
            yield self.total


class Pairing(Passing):
    def __iter__(self):
        items = iter(self.source)
        for pair in zip(items, items):
            yield from pair


class Flattening(Passing):
    def __iter__(self):
        for rows in self.source:
            yield from rows


def stored():
    buffer = fl.ReplayBuffer(9)
    buffer.extend({"x": range(9)})
    return buffer


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: Pairing(states()), "Pairing"),
        (lambda: states().groupby(lambda x: x % 2, group_size=2), "Grouper"),
        (lambda: Delay(x for x in range(9)), "generator"),
        (lambda: Flattening(fl.VectorStepper([count(99)])), "Flattening.*Stage"),
        (lambda: Counting(Passing(states())).map(abs), "Passing"),
        (lambda: torch_pipes.UnBatcher(states().batch(4)), "UnBatcher"),
        (lambda: Passing(fl.StoreReader(stored(), 2)), "Passing"),
        (lambda: Summing(states()), "Summing"),
        (lambda: states().in_memory_cache(), "InMemoryCacheHolder"),
        (lambda: Delay(DataLoader(range(9), shuffle=True)), "DataLoader"),
        (lambda: Delay(DataLoader(states(), batch_size=None, num_workers=1, persistent_workers=True)), "DataLoader"),
        (
            lambda: Stateless(DataLoader(states(), batch_size=None, num_workers=1, persistent_workers=True)),
            "DataLoader",
        ),
        (lambda: Delay(DataLoader(states(), batch_size=None, num_workers=1)), "DataLoader"),
    ],
)
def test_what_cannot_resume_is_refused_by_name_and_goes_on(build, named):
    items = iter(loader := fl.data_loader(build()))
    next(items)
    with pytest.raises(ValueError, match=named):
        loader.state_dict()
    assert next(items) is not None


def test_the_outputs_of_a_fork_may_be_read_apart():
    left, right = states().fork(2)
    assert list(zip(Delay(left), right)) == [(k, k) for k in range(6)]


@pytest.mark.parametrize("after", [fl.Stage, fl.data_loader])
def test_editing_another_pipeline_changes_nothing(after):
    pipe, other = after(Pairing(states(99).batch(4).unbatch())), numbers().map(str)
    assert list(itertools.islice(pipe, 1)) == [0]
    fl.insert_dp(other, other.datapipe, other.datapipe.map(abs))
    assert list(itertools.islice(pipe, 4)) == [1, 2, 3, 4]


@pytest.mark.parametrize("source", [lambda: numbers(99), lambda: states(99).batch(4).unbatch()])
@pytest.mark.parametrize("inserted", [fl.Stage, Passing, lambda pipe: pipe.map(abs)])
def test_editing_this_pipeline_loses_nothing(source, inserted):
    pipe = Delay(source())
    assert list(itertools.islice(pipe, 2)) == [0, 1]
    fl.insert_dp(pipe, pipe.source_datapipe, added := inserted(pipe.source_datapipe))
    assert list(itertools.islice(pipe, 3)) == [2, 3, 4]
    fl.remove_dp(pipe, added)
    assert list(itertools.islice(pipe, 3)) == [5, 6, 7]


def test_no_trace_is_left_on_the_users_pipes():
    envs = dp.iter.IterableWrapper([count(9)()])
    inner = fl.GymStepper(envs.cycle(3)).map(state_of)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(fl.Stage(Passing(inner))) == [0, 1, 2]
    assert envs.deepcopy and list(inner) == [3, 4, 5]


def test_a_file_is_not_read_again_after_a_resume(tmp_path):
    path = tmp_path / "rows.jsonl"
    fl.FileStorage(path).write({"x": list(range(10))})
    for same_handle in (False, True):
        store = fl.FileStorage(path)
        loader = fl.data_loader(fl.StoreReader(store, 3))
        before = next(iter(loader))
        resumed = fl.data_loader(fl.StoreReader(store if same_handle else fl.FileStorage(path), 3))
        resumed.load_state_dict(loader.state_dict())
        list(loader)
        assert collect([before, *resumed]).x.tolist() == list(range(10))


@pytest.mark.parametrize("n", [4, 30])
def test_cycle_goes_on_after_a_pass_that_releases_nothing(n):
    steps = fl.VectorStepper([count(50, "terminated")], n=n)
    assert len(collect(steps.returns_to_go(0.9).cycle(300 // n))) == 300


def test_an_endless_cycle_of_nothing_ends():
    assert list(dp.iter.IterableWrapper([1]).filter(lambda item: False).cycle()) == []
    assert list(dp.iter.IterableWrapper([]).cycle(10**12)) == []


@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_source_that_consumes_loses_nothing_after_its_exception(is_stateful):
    queue, failures = list(range(6)), [OSError()]

    class Consuming(dp.iter.IterDataPipe):
        def __iter__(self):
            while queue:
                if queue[0] == 3 and failures:
                    raise failures.pop()
                yield queue.pop(0)

    if is_stateful:
        Consuming.state_dict, Consuming.load_state_dict = lambda self: {}, lambda self, state: None
    pipe, given = Consuming().map(int), []
    with pytest.raises(OSError):
        given.extend(iter(pipe))
    if not is_stateful:
        with pytest.raises(ValueError, match="state_dict"):
            next(iter(pipe))
        pipe = Consuming().map(int)
    assert given + list(pipe) == list(range(6))


BARE = {
    "map": lambda: dp.iter.IterableWrapper([0, 1]).map(int),
    "windows": lambda: single_stepper([count(9)], 4).nstep(2),
    "a user's stage": lambda: Delay(range(3)),
    "zip": lambda: dp.iter.IterableWrapper([0, 1]).zip(range(2)),
    "stepper": lambda: single_stepper([count(9)], 4),
}


@pytest.mark.parametrize("name", BARE)
def test_a_framework_that_resumes_only_the_last_pipe_is_refused(name):
    from torchdata import nodes

    loader, resumed = (nodes.Loader(nodes.IterableWrapper(BARE[name]())) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="data_loader"):
        list(resumed)


def test_the_state_of_a_map_is_not_taken_for_that_of_its_chain():
    pipe = BARE["map"]()
    with pytest.raises(ValueError, match="data_loader"):
        pipe.load_state_dict(pipe.state_dict())
