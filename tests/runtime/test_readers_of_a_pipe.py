"""Peeks, loops that stop at `len`, and several loops, threads or signal handlers on one pipeline."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import gymnasium as gym
import pytest
from torch.utils.data import DataLoader
from toy_envs import collect, single_stepper, table

import fastrl_lite as fl
import fastrl_lite.datapipes as dp

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def numbers(count):
    return dp.iter.IterableWrapper(list(range(count)))


class Four(dp.iter.IterDataPipe):
    def __iter__(self):
        yield from range(4)

    def __len__(self):
        return 4


@pytest.mark.parametrize("peeks_upstream", [False, True])
def test_a_peek_costs_the_workers_of_a_plain_dataloader_nothing(peeks_upstream):
    shuffled = numbers(8).shuffle()
    pipe = shuffled.sharding_filter().batch(2)
    next(iter(shuffled if peeks_upstream else pipe))
    loader = DataLoader(pipe, batch_size=None, num_workers=2)
    epochs = [[item for batch in loader for item in batch] for _ in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(8))] * 3
    assert len(set(map(tuple, epochs))) > 1


@pytest.mark.parametrize(
    "build",
    [
        lambda: numbers(4).map(abs),
        lambda: Four().batch(2).map(sum),
        lambda: fl.data_loader(numbers(4)).map(abs),
        lambda: numbers(5).batch(2, drop_last=True),
        lambda: numbers(5).header(2).map(abs),
        lambda: numbers(2).concat(numbers(3)),
        lambda: numbers(2).zip(numbers(3)),
        lambda: numbers(2).cycle(2),
        lambda: numbers(3).fork(1)[0],
        lambda: fl.Stage(numbers(3)).map(abs).header(3),
    ],
)
def test_a_loop_that_stops_at_len_gets_whole_epochs(build):
    pipe, whole = build(), list(build())
    assert [list(islice(pipe, len(whole))) for _ in range(4)] == [whole] * 4


@pytest.mark.parametrize("join", ["zip", "mux"])
def test_one_pipe_is_joined_to_itself_only_through_a_fork(join):
    pipe = numbers(3)
    left, right = pipe.fork(2)
    for first, second in [(pipe, pipe.map(abs)), (left, left), (left, pipe)]:
        with pytest.raises(ValueError, match="fork"):
            list(getattr(first, join)(second))
    assert list(left.zip(right.map(lambda x: x * 10))) == [(0, 0), (1, 10), (2, 20)]


@pytest.mark.parametrize("wrap", [lambda pipe: pipe, fl.data_loader])
def test_two_chains_read_one_list_in_turn_and_not_at_once(wrap):
    base = numbers(10)
    low, high = base.filter(lambda x: x < 7), base.filter(lambda x: x >= 7)
    assert list(wrap(low.concat(high))) == list(range(10))
    train, valid = wrap(low), wrap(high)
    assert [(list(train), list(valid)) for _ in range(2)] == [(list(range(7)), [7, 8, 9])] * 2
    with pytest.raises(RuntimeError, match="fork"):
        [list(valid) for _ in train]


@pytest.mark.parametrize("wrap", [lambda pipe: pipe, fl.data_loader])
@pytest.mark.parametrize("taken", [1, 4, 7])
def test_a_chain_starts_again_if_another_has_moved_its_list_since_a_break(wrap, taken):
    base = numbers(6)
    pairs, other = wrap(base.batch(2).map(list)), base.map(abs)
    assert next(iter(pairs)) == [0, 1]
    assert list(islice(other, taken)) == list(range(6))[:taken]
    assert [next(iter(pairs)), *pairs] == [[0, 1], [2, 3], [4, 5]]


def test_a_chain_with_a_stepper_is_refused_if_another_has_moved_its_list():
    base = numbers(6)
    pairs = single_stepper(["CartPole-v1"]).zip(base)
    next(iter(pairs))
    next(iter(base.map(abs)))
    with pytest.raises(ValueError, match="a pipeline for each"):
        next(iter(pairs))


@pytest.mark.parametrize("build", [lambda: numbers(3), lambda: numbers(3).map(abs)])
def test_nested_loops_over_one_list_are_refused(build):
    pipe = build()
    with pytest.raises(RuntimeError, match="fork"):
        [(outer, inner) for outer in pipe for inner in pipe]


def test_a_header_on_one_output_of_a_demux_starts_again_at_each_pass():
    even, odd = numbers(8).demux(2, lambda x: x % 2)
    first_odd = odd.header(2)
    assert [(list(even), list(first_odd)) for _ in range(3)] == [([0, 2, 4, 6], [1, 3])] * 3
    assert [(list(first_odd), list(even)) for _ in range(3)] == [([1, 3], [0, 2, 4, 6])] * 3


def test_a_second_thread_is_refused_in_mid_item_and_no_item_is_lost():
    entered, may_leave = threading.Event(), threading.Event()

    def wait(item):
        entered.set()
        may_leave.wait()
        return item

    pipe = numbers(4).map(wait)
    items = iter(pipe)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(next, items)
        entered.wait()
        try:
            for rival in (items, iter(pipe)):
                with pytest.raises(RuntimeError, match="lock"):
                    next(rival)
        finally:
            may_leave.set()
    assert [first.result(), *items] == [0, 1, 2, 3]


def test_a_signal_handler_gets_no_checkpoint_in_mid_step():
    class Signals(gym.Wrapper):
        def step(self, action):
            result = self.env.step(action)
            signal.raise_signal(signal.SIGUSR1)
            return result

    def handle(*_):
        with pytest.raises(RuntimeError, match="flag"):
            loader.state_dict()
        refused.append(True)

    refused = []
    loader = fl.data_loader(single_stepper([lambda: Signals(gym.make("Pendulum-v1"))], 3))
    usual = signal.signal(signal.SIGUSR1, handle)
    try:
        assert collect(loader).step_n.flatten().tolist() == [1, 2, 3]
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert len(refused) == 3


@pytest.mark.parametrize("hook_is_inside", [True, False])
def test_a_checkpoint_in_on_episode_resumes_exactly(hook_is_inside):
    def build(callback):
        steps = single_stepper(["CartPole-v1"], 80, seed=3)
        loader = fl.data_loader(steps.on_episode(callback) if hook_is_inside else steps)
        return loader, loader if hook_is_inside else loader.on_episode(callback)

    saved, later = [], []
    loader, pipe = build(lambda episode: saved.append((episode["length"], loader.state_dict())))
    rows = table(collect(pipe), "state", "next_state")
    (length, state), *rest = saved
    resumed, pipe = build(lambda episode: later.append(episode["length"]))
    resumed.load_state_dict(state)
    assert table(collect(pipe), "state", "next_state") == rows[length - hook_is_inside :]
    assert later == [length for length, _ in rest]


def test_a_list_starts_again_behind_a_users_stage():
    head, pairs = fl.Stage(numbers(6)).header(2), numbers(2).zip(fl.Stage(numbers(3)))
    assert [(list(head), list(pairs)) for _ in range(3)] == [([0, 1], [(0, 0), (1, 1)])] * 3
