"""`prefetch` gives the items that the pipes before it would, and leaves no thread behind."""

import pickle
import signal
import threading
from itertools import islice

import pytest
import torch
from servers import wait_until
from torch.utils.data import DataLoader
from toy_envs import collect, count, single_stepper, table, vector_stepper

import fastrl_lite as fl
from fastrl_lite.datapipes.iter import IterableWrapper

ENVS = [count(4), count(7)]


def threads():
    return [thread for thread in threading.enumerate() if "prefetch" in thread.name]


def filled(**options):
    buffer = fl.ReplayBuffer(99, seed=0, **options)
    vector_stepper([count(99)], 14).sink(buffer).run()
    return buffer


def states(items):
    return [item.state.flatten().tolist() for item in items]


PIPES = {
    "samples": lambda: fl.SampleReader(filled(), 4, count=5),
    "epochs": lambda: fl.SampleReader(filled(sampler=fl.EpochSampler()), 3),
    "scan": lambda: fl.StoreReader(filled(), 3),
    "steps": lambda: vector_stepper(ENVS, 8, seed=0).nstep(3).firstlast().batch_steps(3),
    "list": lambda: IterableWrapper(list(single_stepper([count(9)], 5))),
    "workers": lambda: fl.data_loader(vector_stepper(ENVS, 8, seed=0).batch_steps(3), 2),
}


@pytest.mark.parametrize("name", PIPES)
def test_it_gives_the_same_passes_and_resumes_after_any_item(name):
    bare, ahead = PIPES[name](), PIPES[name]().prefetch(3)
    first, second = states(bare), states(bare)
    assert [states(ahead), states(ahead)] == [first, second] and not threads()
    for taken in [2] if name == "workers" else range(1, len(first) + 1):
        loader, resumed = (fl.data_loader(PIPES[name]().prefetch(3)) for _ in range(2))
        before = states(islice(items := iter(loader), taken))
        resumed.load_state_dict(loader.state_dict())
        assert not threads()
        assert before + states(resumed) == first == before + states(items) and states(resumed) == second


@pytest.mark.parametrize("wrap", [lambda pipe: pipe, lambda pipe: pipe.map(abs), fl.data_loader])
def test_it_runs_n_items_ahead_in_one_thread_that_a_break_ends(wrap):
    makers = []
    pipe = wrap(IterableWrapper(range(9)).map(lambda x: makers.append(threading.current_thread()) or x).prefetch(3))
    for _ in pipe:
        wait_until(lambda: len(makers) == 4, "the thread")
        assert list(set(makers)) == threads()
        break
    assert not threads() and len(makers) == 4 and list(pipe) == list(range(1, 9))


@pytest.mark.parametrize("wrap", [lambda pipe: pipe, lambda pipe: pipe.map(abs), fl.data_loader])
def test_close_ends_the_thread_of_a_loop_that_is_still_open(wrap):
    pipe = wrap(IterableWrapper(range(9)).prefetch())
    items = iter(pipe)
    assert next(items) == 0 and threads()
    pipe.close()
    assert not threads() and items


@pytest.mark.parametrize(
    "build",
    [PIPES["samples"], lambda: single_stepper([count(99)] * 2, 3), lambda: vector_stepper(ENVS, 6).batch_steps(2)],
)
def test_queued_items_count_against_the_pass_after_a_break(build):
    bare, ahead = build(), build().prefetch(4)
    for taken in (1, 9, 4, 9, 2, 2, 9):
        assert states(islice(ahead, taken)) == states(islice(bare, taken))


def test_a_list_starts_again_behind_a_header_or_a_cycle_and_a_copy_goes_on():
    head, twice = IterableWrapper(range(9)).prefetch().header(2), IterableWrapper(range(2)).prefetch().cycle(2)
    assert [(list(head), list(twice)) for _ in range(2)] == [([0, 1], [0, 1, 0, 1])] * 2 and not threads()
    pipe = fl.Stage(range(6)).prefetch()
    items = iter(pipe)
    assert next(items) == 0
    assert list(pickle.loads(pickle.dumps(pipe))) == list(items) == [1, 2, 3, 4, 5]


def test_an_error_comes_in_its_place_and_no_checkpoint_hides_it():
    def invert(number):
        tried.append(number)
        return 12 // number

    tried = []
    loader = fl.data_loader(IterableWrapper([1, 2, 0, 3]).map(invert).prefetch(4))
    items = iter(loader)
    assert next(items) == 12
    wait_until(lambda: 0 in tried, "the error")
    with pytest.raises(RuntimeError, match="prefetch"):
        loader.state_dict()
    assert next(items) == 6
    with pytest.raises(ZeroDivisionError):
        next(items)
    assert not threads() and list(loader) == [4]


def test_a_checkpoint_of_only_a_part_of_the_chain_is_refused():
    with pytest.raises(ValueError, match="data_loader"):
        PIPES["samples"]().prefetch().load_state_dict(PIPES["samples"]().prefetch().state_dict())
    loader = fl.data_loader(PIPES["samples"]())
    next(items := iter(loader.prefetch()))
    with pytest.raises(ValueError, match=r"data_loader\(loader\.prefetch"):
        loader.state_dict()
    assert len(list(items)) == 4 and loader.state_dict()


@pytest.mark.parametrize("is_enabled", [False, True])
def test_the_thread_has_the_grad_mode_of_the_loop(is_enabled):
    with torch.set_grad_enabled(is_enabled):
        (output,) = IterableWrapper([torch.ones(1)]).map(torch.nn.Linear(1, 1)).prefetch()
    assert output.requires_grad == is_enabled


def test_ctrl_c_loses_no_item():
    def press(number):
        if number == 3:
            is_awaited.wait()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return number

    class Awaiting(fl.Stage):
        def poll(self):
            if len(seen) == 3:
                is_awaited.set()  # so that the signal comes inside the pipeline
            return ()

    seen, is_awaited = [], threading.Event()
    pipe = Awaiting(IterableWrapper(range(6)).map(press).prefetch())
    with pytest.raises(KeyboardInterrupt):
        seen.extend(pipe)
    assert not threads() and seen + list(pipe) == list(range(6))


def test_a_resume_into_a_buffer_that_moved_on_drops_the_queue():
    def build():
        return fl.data_loader(single_stepper([count(99)], 10, seed=0).prefetch(4).sink(buffer))

    buffer = fl.ReplayBuffer(99)
    next(items := iter(loader := build()))
    state = loader.state_dict()
    list(items)
    (resumed := build()).load_state_dict(state)
    assert len(list(resumed)) == 9 and len(set(table(buffer[:], "episode_id", "step_n"))) == 19


@pytest.mark.parametrize("device", ["meta", *["cuda"] * torch.cuda.is_available()])
def test_it_moves_the_tensors_of_any_item(device):
    batch, step = filled()[:], next(iter(single_stepper(ENVS)))
    items = [batch, step, {"pair": (torch.ones(2), "text")}]
    moved_batch, moved_step, tree = IterableWrapper(items).prefetch(device=device)
    assert {moved_batch.state.device.type, moved_step.reward.device.type, tree["pair"][0].device.type} == {device}
    assert (len(moved_batch), type(moved_step), tree["pair"][1]) == (14, fl.SimpleStep, "text")
    assert device == "meta" or moved_batch.state.cpu().equal(batch.state)


def test_profile_times_the_pipes_before_it():
    times = PIPES["samples"]().prefetch().profile(3)
    assert list(times["pipe"]) == ["SampleReader", "Prefetcher"] and (times.seconds > 0).all()


def test_what_must_not_run_ahead_is_refused():
    net = torch.nn.Linear(3, 1)
    for agent in (net, lambda state: net(state), fl.AgentHead(fl.SimpleModelRunner(fl.AgentBase(net)))):
        with pytest.raises(ValueError, match="SyncedPolicy"):
            fl.VectorStepper(["Pendulum-v1"], agent).batch_steps(2).prefetch()
    assert len(collect(fl.VectorStepper(["Pendulum-v1"], fl.SyncedPolicy(net), n=5).prefetch())) == 5
    with pytest.raises(ValueError, match=r"prefetch.*after the rollouts"):
        vector_stepper(ENVS).prefetch().rollouts(4)
    for critic in (net, lambda state: net(state)):
        with pytest.raises(ValueError, match="critic"):
            fl.VectorStepper(["Pendulum-v1"]).rollouts(4).gae(critic).prefetch()
    with pytest.raises(ValueError, match="consume=False"):
        fl.StoreReader(fl.QueueStorage(9), 2).prefetch()
    with pytest.raises(ValueError, match="n must"):
        vector_stepper(ENVS).prefetch(0)
    for loader in (lambda pipe: fl.data_loader(pipe, 1), lambda pipe: list(DataLoader(pipe, None, num_workers=1))):
        with pytest.raises(ValueError, match=r"data_loader\(pipe, n\)\.prefetch"):
            loader(vector_stepper(ENVS, 2).prefetch())
