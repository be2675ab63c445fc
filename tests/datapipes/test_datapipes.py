import itertools

import pytest
from torch.utils.data import DataLoader

import fastrl_lite.datapipes as dp
from fastrl_lite import VectorStepper, data_loader, find_dp, find_dps, insert_dp, remove_dp, replace_dp, traverse


def end(graph):
    ((pipe, _),) = graph.values()
    return pipe


def test_header_pulls_nothing_beyond_its_limit():
    pulled = []
    pipe = dp.iter.IterableWrapper(range(9)).map(pulled.append).header(3)
    assert len(list(pipe)) == len(pipe) == 3 and pulled == [0, 1, 2]
    assert list(dp.iter.IterableWrapper(range(9)).map(pulled.append).header(0)) == [] and len(pulled) == 3


def test_cycle():
    assert list(dp.iter.IterableWrapper([1, 2]).cycle(2)) == [1, 2, 1, 2]
    assert list(dp.iter.IterableWrapper([1, 2]).cycle().header(5)) == [1, 2, 1, 2, 1]
    assert list(dp.iter.IterableWrapper([]).cycle()) == []
    with pytest.raises(ValueError, match="count"):
        dp.iter.IterableWrapper([]).cycle(-1)


def test_the_cache_yields_the_same_objects_also_after_a_break():
    pipe = dp.iter.InMemoryCacheHolder(dp.iter.MapToIterConverter(dp.map.Mapper([1, 2, 3], str).map(list)))
    first = next(iter(pipe))
    assert list(pipe) == [["1"], ["2"], ["3"]] and next(iter(pipe)) is first


def test_graph_helpers_work_on_local_classes():
    class Add(dp.iter.IterDataPipe):
        def __init__(self, source_datapipe, amount):
            self.source_datapipe, self.amount = source_datapipe, amount

        def __iter__(self):
            return (item + self.amount for item in self.source_datapipe)

    source = dp.iter.IterableWrapper([0, 1])
    pipe = Add(source, 10).header(5)
    assert find_dp(traverse(pipe), dp.iter.IterableWrapper) is source
    assert list(end(insert_dp(traverse(pipe), source, Add(source, 100)))) == [110, 111]
    outer, inner = find_dps(traverse(pipe), Add)
    with pytest.raises(ValueError, match="find_dps"):
        find_dp(pipe, Add)
    assert list(end(replace_dp(traverse(pipe), outer, Add(inner, 20)))) == [120, 121]
    assert list(end(remove_dp(traverse(pipe), inner))) == [20, 21]
    assert isinstance(end(remove_dp(traverse(pipe), pipe)), Add)
    with pytest.raises(LookupError, match="Cycler"):
        find_dp(traverse(pipe), dp.iter.Cycler)
    with pytest.raises(ValueError, match="not in the pipeline"):
        replace_dp(traverse(pipe), outer, source)


def test_replacing_one_of_several_sources():
    left, right = dp.iter.IterableWrapper([1]), dp.iter.IterableWrapper([2])
    assert list(end(replace_dp(traverse(left.concat(right)), right, dp.iter.IterableWrapper([3])))) == [1, 3]


class Endless(dp.iter.IterDataPipe):
    def __iter__(self):
        while True:
            yield 4


def test_header_in_a_spawned_worker():
    assert len(list(DataLoader(Endless().header(limit=10), num_workers=1, multiprocessing_context="spawn"))) == 10


def test_a_pipeline_shows_its_chain():
    pipe = VectorStepper("CartPole-v1", num_envs=2, seed=0).nstep(3).firstlast(0.9)
    assert repr(pipe).splitlines() == [
        "VectorStepper(envs='CartPole-v1', num_envs=2, seed=0, rollout_len=32)",
        "  -> NStepper(n=3)",
        "  -> FirstLastMerger(gamma=0.9)",
    ]


@pytest.mark.parametrize("taken", range(8))
def test_a_cycle_over_a_cache_goes_on_and_resumes_anywhere(taken):
    def loader():
        return data_loader(dp.iter.IterableWrapper([1, 2, 3]).in_memory_cache().cycle(3))

    first, second = loader(), loader()
    items = iter(first)
    head = list(itertools.islice(items, taken))
    second.load_state_dict(first.state_dict())
    assert head + list(second) == head + list(items) == [1, 2, 3] * 3
