"""`processes=`: the rows of the same list without it, and real faults."""

import ctypes
import functools
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback

import gymnasium as gym
import numpy as np
import pytest
import torch
from pettingzoo.classic import tictactoe_v3
from processes import FORK, kill, run_together, start
from servers import unavailable
from soak.envs import comes_true, is_alive, shrink_dev_shm
from stepping import nested
from toy_envs import Count, by_env, collect, count
from toy_games import Visits

from fastrl_lite import StepBatch, VectorStepper, data_loader, evaluate

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastrl_lite")


class Chatty(gym.Env):
    """Pixels, text and a sequence, in and out, with one array that it rewrites."""

    observation_space = gym.spaces.Dict(
        pixels=gym.spaces.Box(0, 255, (3, 40, 40), np.uint8),
        heard=gym.spaces.Text(9, min_length=0),
        items=gym.spaces.Sequence(gym.spaces.Box(0, 9, (2,), np.float64)),
    )
    action_space = gym.spaces.Dict(say=gym.spaces.Text(5, charset="aé"), push=gym.spaces.Box(-1, 1, (2,)))

    def __init__(self):
        self.pixels = np.zeros((3, 40, 40), np.uint8)

    def observe(self, heard):
        self.pixels[:] = self.np_random.integers(256, size=self.pixels.shape)
        return {"pixels": self.pixels, "heard": heard, "items": (np.full(2, self.k / 3),) * self.k}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.k = 0
        return self.observe(""), {"mood": "new", "heat": 0.1}

    def step(self, action):
        self.k += 1
        info = {"mood": f"at {self.k}", "heat": np.float64(self.k / 3)}
        return self.observe(action["say"]), action["push"].sum(), self.k == 3, False, info


def talker(state, step):
    said = [f"{mood[-1]}é" for mood in step.next_mood]
    return {"say": said, "push": state["pixels"][:, 0, 0, :2] / 256}, {"thought": state["heard"]}


def recurrent(state, step, memory):
    total = memory + state.reshape(len(state), -1).sum(1) + step.reward + step.action + step.first
    return total.long() % 2, {"next_memory": total % 7}


def first_legal(state, memory):
    return state["action_mask"].argmax(1), {"next_memory": memory + 1}


class Fewer(Count):
    action_space = gym.spaces.Discrete(3)


MEMORY = {"memory": torch.zeros(())}
TAXI = "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"
CASES = {
    "random": (["CartPole-v1"] * 5, None, {}),
    "continuous": (["Pendulum-v1"] * 4, None, {"dtype": torch.float64}),
    "recurrent": (["CartPole-v1"] * 5, recurrent, MEMORY | {"random_steps": 13}),
    "nested": ([nested(count(2 + env)) for env in range(4)], None, {"info_keys": ["mask"], "state_keys": ["rest"]}),
    "unequal spaces": ([count(3), count(4), lambda: Fewer(2)], None, {"terminate_on_truncation": True}),
    "masked": ([TAXI] * 3, lambda state: 0, {"info_keys": ["action_mask"], "random_steps": 50}),
    "text, random": ([Chatty] * 4, None, {"info_keys": ["mood", "heat"], "dtype": torch.float32}),
    "text": ([Chatty] * 4, talker, {"info_keys": ["mood"], "random_steps": 5}),
    "games, random": ([Visits] * 3, None, {"global_state": True, "info_keys": {"seen.x": 0.0}}),
    "games": ([Visits] * 3, recurrent, MEMORY | {"random_steps": 9}),
    "turns": ([tictactoe_v3.env] * 3, first_legal, MEMORY | {"random_steps": 20}),
    "turns, mask as info": ([tictactoe_v3.env] * 3, None, {"state_keys": ["observation"]}),
}


def env_processes():
    """Other tests' loaders may have left workers, which are daemons."""
    return [child for child in multiprocessing.active_children() if not child.daemon]


def build(case, processes, rollout_len=4):
    envs, agent, options = CASES[case]
    return VectorStepper(envs, agent, seed=3, n=37, rollout_len=rollout_len, processes=processes, **options)


def assert_same(got, expected):
    """Bit for bit, but for the ids, which must divide the rows into the same episodes."""
    got, expected = (StepBatch.cat(rows).to_arrays() for rows in (got, expected))
    assert list(got) == list(expected)
    ids = [arrays.pop(("episode_id",))[0].tolist() for arrays in (got, expected)]
    assert list(map(ids[0].index, ids[0])) == list(map(ids[1].index, ids[1]))
    for path in got.keys() - {("proc_id",)}:
        assert (got[path][1], got[path][0].tolist()) == (expected[path][1], expected[path][0].tolist()), path


@pytest.mark.parametrize("case", CASES)
def test_the_rows_are_those_of_the_list_also_across_resumes_with_other_numbers(case):
    with build(case, None) as stepper:
        expected = [*stepper, *stepper, *stepper, *stepper, *stepper]
    got, state = [], None
    for processes, passes in ((2, 2), (3, 1), (None, 1), (9, 1)):
        with build(case, processes) as stepper:
            loader = data_loader(stepper)
            if state is not None:
                loader.load_state_dict(state, trust=case == "nested")
            got += (batch for _ in range(passes) for batch in loader)
            state = loader.state_dict()
    assert_same(got, expected)
    assert not env_processes()


def test_rollouts_and_a_changed_rollout_len():
    def run(processes):
        with build("recurrent", processes) as stepper:
            first = list(stepper.rollouts(11, exact=True))
            stepper.rollout_len = 2
            return [*first, *stepper]

    assert_same(run(2), run(None))


def test_an_id_is_a_list_and_the_agent_has_the_live_weights():
    module = torch.nn.Linear(4, 1)
    with VectorStepper("CartPole-v1", lambda state: module(state)[:, 0] > 0, num_envs=4, n=8, processes=2) as stepper:
        assert stepper.action_space.n == 2
        for bias in (-9, 9):
            module.bias.data.fill_(bias)
            assert collect(stepper).action.tolist() == [bias > 0] * 8


def test_evaluate():
    got, expected = (evaluate(["CartPole-v1"] * 3, None, 7, seed=0, processes=k) for k in (2, None))
    assert got[["return", "env_id"]].equals(expected[["return", "env_id"]])
    with pytest.raises(ValueError, match="update_running_mean"):
        evaluate(lambda: gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), None, 1, processes=1)


class Global(Count):
    observation_space = gym.spaces.Box(0, 1, (3,), np.float64)

    def observe(self):
        return np.array([random.random(), np.random.random(), torch.rand(()).item()])


@pytest.mark.parametrize("seed", [None, 0])
def test_processes_do_not_repeat_each_others_global_draws(seed):
    first, again = (collect(VectorStepper([lambda: Global(9)] * 2, seed=seed, n=4, processes=2)).state for _ in "12")
    assert len(first.unique()) == 12 and torch.equal(first, again) == (seed is not None)


SHARED_SPACE = gym.spaces.Discrete(1000, seed=0)


class Sharing(Count):
    def __init__(self):
        super().__init__(9)
        self.action_space = SHARED_SPACE


def test_unseeded_processes_do_not_repeat_the_draws_of_a_shared_space():
    actions = by_env(collect(VectorStepper([Sharing] * 2, n=16, processes=2)), "action")
    assert actions[0] != actions[1]


def sync():
    return gym.make_vec("CartPole-v1", 2, "sync")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: VectorStepper([count(3)], processes=-1), "processes"),
        (lambda: VectorStepper(sync(), processes=2), "processes"),
        (lambda: VectorStepper(sync, processes=2), "processes"),
        (lambda: VectorStepper(lambda num_envs: sync(), num_envs=2, processes=2), "processes"),
        (lambda: VectorStepper("ALE/Breakout-v5", num_envs=2, processes=2), "processes"),
        (lambda: data_loader(VectorStepper([count(3)], processes=1), 1), "processes"),
        (lambda: torch.utils.data.DataLoader(VectorStepper([count(3)], processes=1), None, num_workers=1), "processes"),
        (lambda: VectorStepper([count(3), "CartPole-v1"], processes=2), "envs"),
        (lambda: VectorStepper([count(3), Visits], processes=2), "envs"),
        (lambda: VectorStepper([Visits, tictactoe_v3.env], processes=2), "envs"),
        (lambda: VectorStepper([functools.partial(lambda env: env, Count(3))] * 2, processes=1), "envs"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(iter(make()))
    gc.collect()
    assert not env_processes()


class Faulty(Count):
    """Calls `fault` in its third step, unless `switch` has been cleared. Its info has its process and a random draw."""

    def __init__(self, fault=None, switch=None):
        super().__init__(99)
        self.fault, self.switch = fault, switch

    def step(self, action):
        if self.k == 2 and self.fault and self.switch.value:
            self.switch.value = 0
            self.fault()
        return *super().step(action)[:4], {"pid": os.getpid(), "draw": self.np_random.random()}


def with_a_fault(fault, switch=None):
    """Envs 2 and 3 share the second process."""
    envs = [Faulty, Faulty, Faulty, functools.partial(Faulty, fault, switch or FORK.RawValue("b", 1))]
    return VectorStepper(envs, seed=0, n=16, info_keys=["pid", "draw"], processes=2)


def assert_goes_on(stepper, is_restarted):
    """The calls before the fault come first, and then new episodes."""
    rows = collect(stepper)
    assert by_env(rows, "step_n") == dict.fromkeys(range(4), [(1,), (2,), (1,), (2,)])  # noqa: RUF024
    assert len(rows.next_draw.unique()) == 16 and len(rows.episode_id.unique()) == 8
    pids = [len(set(pids)) for pids in by_env(rows, "next_pid").values()]
    assert pids == [1, 1, 1 + is_restarted, 1 + is_restarted]


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("error", "kind"), [(KeyError("one and two"), KeyError), (Awkward("one", "two"), RuntimeError)]
)
def test_an_envs_exception_arrives_with_its_traceback(error, kind):
    def break_down():
        raise error

    with with_a_fault(break_down) as stepper:
        with pytest.raises(kind, match="one and two") as caught:
            collect(stepper)
        assert "in break_down" in "".join(traceback.format_exception(caught.value))
        assert_goes_on(stepper, is_restarted=False)


def die_leaving_a_child():
    if not os.fork():
        time.sleep(3600)
    os._exit(3)


@pytest.mark.parametrize("die", [lambda: os.kill(os.getpid(), signal.SIGKILL), die_leaving_a_child])
def test_a_process_that_dies_is_named_and_started_again(die):
    with with_a_fault(die) as stepper:
        with pytest.raises(RuntimeError, match="envs 2 to 3"):
            collect(stepper)
        assert_goes_on(stepper, is_restarted=True)


def test_a_checkpoint_after_a_death_starts_new_episodes():
    def make():
        return data_loader(VectorStepper([Faulty] * 2, seed=0, n=4, info_keys=["pid", "draw"], processes=2))

    loader, resumed = make(), make()
    before = collect(loader)
    os.kill(int(before.next_pid[-1]), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="env 1"):
        loader.state_dict()
    with pytest.warns(UserWarning, match="new episodes"):
        resumed.load_state_dict(loader.state_dict())
        after = collect(resumed)
    assert by_env(after, "step_n") == {0: [(3,), (4,)], 1: [(1,), (2,)]}
    assert not set(after.next_draw.tolist()) & set(before.next_draw.tolist())
    assert by_env(collect(loader), "step_n")[1] == [(1,), (2,)]
    loader.close(), resumed.close()


def test_ctrl_c_ends_an_env_that_hangs_and_waiting_takes_no_processor():
    def hang():
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(3600)

    with with_a_fault(hang) as stepper:
        began, used = time.monotonic(), time.process_time()
        with pytest.raises(KeyboardInterrupt):
            collect(stepper)
        assert time.process_time() - used < (time.monotonic() - began) / 2
        assert_goes_on(stepper, is_restarted=True)


def test_nothing_outlives_a_killed_caller():
    """Though an env hangs with the GIL and has a process of its own, and a fork of the caller lives on."""
    pids = FORK.RawArray("q", 4)

    def hang():
        pids[2] = subprocess.Popen(["sleep", "3600"]).pid
        ctypes.PyDLL(None).sleep(3600) if sys.platform == "linux" else time.sleep(3600)

    def caller():
        stepper = with_a_fault(hang)
        stepper.n = 4
        pids[:2] = collect(stepper).next_pid.unique().tolist()
        pids[3] = start(time.sleep, 3600).pid
        stepper.n = None
        collect(stepper)

    process = start(caller)
    try:
        assert comes_true(lambda: all(pids))
        process.kill()
        assert comes_true(lambda: not any(map(is_alive, pids[:3]))) and is_alive(pids[3])
    finally:
        for pid in filter(is_alive, filter(None, pids)):
            os.kill(pid, signal.SIGKILL)
        kill(process)


def test_envs_are_closed_when_the_stepper_is_closed_or_dropped_and_outlive_its_thread():
    closed = FORK.RawValue("q")

    class Closing(Count):
        def close(self):
            closed.value += 1

    with VectorStepper([lambda: Closing(9)] * 2, n=2, processes=1) as stepper:
        thread = threading.Thread(target=collect, args=[stepper])
        thread.start(), thread.join()
        assert collect(stepper).step_n.tolist() == [2, 2]
    assert closed.value == 2
    collect(VectorStepper([lambda: Closing(9)], n=2, processes=1))
    gc.collect()
    assert closed.value == 3 and not env_processes()


def test_a_fork_of_the_caller_leaves_its_processes_alone():
    def in_the_fork():
        with pytest.warns(UserWarning, match="new episodes"):
            assert collect(stepper).step_n.tolist() == [1, 1]
        stepper.close()

    with VectorStepper([count(9)] * 2, n=2, processes=2) as stepper:
        collect(stepper)
        run_together(in_the_fork)
        assert collect(stepper).state.tolist() == [1, 1]


def test_it_needs_no_room_in_dev_shm():
    is_small = FORK.RawValue("b")

    def caller():
        is_small.value = shrink_dev_shm()
        assert_same(build("text", 2), build("text", None))

    run_together(caller)
    if not is_small.value:
        unavailable("a mount namespace needs root on Linux")


NOTEBOOK = """
import multiprocessing, gymnasium as gym
from fastrl_lite import StepBatch, VectorStepper, data_loader

class Mine(gym.Wrapper, gym.utils.EzPickle):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        gym.utils.EzPickle.__init__(self)
        self.scale = 1

    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, self.scale * reward, *rest

def make(processes):
    live = Mine()
    live.scale = 3
    envs = [lambda: Mine(), live]
    return data_loader(VectorStepper(envs, lambda state: state[:, 2] > 0, seed=0, n=50, processes=processes))

multiprocessing.set_start_method("spawn")
plain, spawned, resumed = make(None), make(1), make(None)
got = list(spawned)
resumed.load_state_dict(spawned.state_dict())
got = StepBatch.cat([*got, *resumed])
assert got.state.equal(StepBatch.cat([*plain, *plain]).state) and got.reward.sum() == 200
"""


def test_code_with_no_file_runs_under_spawn_and_exits_without_close():
    result = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
