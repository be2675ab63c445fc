"""Rows are neither lost nor repeated by Ctrl-C, by exceptions, or by pipes and loaders that are not ours."""

import itertools
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from processes import run_together
from torch.utils.data import DataLoader
from toy_envs import Count, by_env, collect, count, single_stepper, table, vector_stepper
from user_pipes import Delay

import fastrl_lite as fl
import fastrl_lite.datapipes as dp
from fastrl_lite import _interrupts


def interrupt_often(work, times):
    """Call `work` again and again, pressing Ctrl-C at random moments."""
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    for delay in np.random.default_rng(0).uniform(0.001, 0.01, times):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay, 5)  # again later, in case a finalizer swallows it
            work()
        signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.mark.parametrize("stepper", [single_stepper, vector_stepper])
def test_ctrl_c_never_makes_a_sink_write_twice(stepper, tmp_path):
    buffer = fl.ReplayBuffer(10**6, tmp_path)
    pipe = stepper([count(10**6)] * 2).nstep(3).firstlast(0.5).sink(buffer)
    list(pipe.header(5))
    run_together(lambda: interrupt_often(pipe.run, 150))
    rows = buffer[:]
    assert len(set(table(rows, "episode_id", "step_n"))) == len(rows) > 50
    assert (rows.discount == 0.5 ** (rows.next_state - rows.state - 1)).all()


def test_ctrl_c_costs_a_loader_nothing():
    def wide():
        space = gym.spaces.Box(0, np.inf, (30_000,))
        return gym.wrappers.TransformObservation(Count(10**6), lambda obs: np.full(30_000, obs), space)

    def check():
        loader = fl.data_loader(fl.VectorStepper([wide], rollout_len=1), 1)
        seen, loops = [], itertools.count()

        def read(most=None):
            loop = next(loops)
            seen.extend((int(rows.step_n), loop) for rows in itertools.islice(loader, most))

        read(1)
        interrupt_often(read, 60)
        read(20)
        # An interrupt can take the one item that is on its way to the caller, but no other.
        steps_on, interrupts = np.diff(seen, axis=0).T
        assert len(seen) > 20 and steps_on.min() >= 1 and (steps_on - 1 <= interrupts).all()
        loader.close()

    run_together(check)


def failing_once(obs):
    if (obs == 9).any():
        raise ZeroDivisionError
    return 0


@pytest.mark.parametrize(
    "wrap",
    [
        lambda pipe: dp.iter.IterableWrapper(fl.data_loader(pipe)),
        lambda pipe: dp.iter.IterableWrapper(pipe),
        lambda pipe: fl.Header(fl.data_loader(pipe), 999),
        lambda pipe: DataLoader(pipe, batch_size=None),
        lambda pipe: fl.data_loader(pipe, batch_size=4),
    ],
)
def test_a_wrapped_pipeline_goes_on_after_an_exception_and_a_restart(wrap):
    def build():
        return fl.data_loader(fl.StorageSink(wrap(single_stepper([count(50)], None, failing_once)), buffer))

    buffer = fl.ReplayBuffer(999)
    loader = build()
    with pytest.raises(ZeroDivisionError):
        list(loader)
    list(itertools.islice(loader, 3))
    resumed = build()
    resumed.load_state_dict(loader.state_dict())
    list(itertools.islice(resumed, 5))
    assert buffer["state"].tolist()[:17] == [*range(9), *range(100, 108)]


@pytest.mark.parametrize("after", [fl.NStepFlattener, fl.data_loader])
def test_a_break_loses_nothing_in_torchs_own_pipes(after):
    pipe = after(single_stepper([count(99)]).header(12).batch(4).unbatch())
    assert collect(step for _ in range(9) for step in itertools.islice(pipe, 3)).state.tolist() == list(range(27))


@pytest.mark.parametrize("stepper", [single_stepper, vector_stepper])
def test_edits_reach_an_agent_that_has_run(stepper):
    selected = fl.StepFieldSelector(fl.AgentBase(None))
    pipe = stepper([count(99)], 2, fl.AgentHead(fl.EpsilonSelector(selected, epsilon=0)))
    assert collect(pipe).action.tolist() == [0, 1]
    fl.insert_dp(fl.traverse(pipe), selected, selected.map(torch.ones_like))
    assert collect(pipe).action.tolist() == [1, 1]
    pipe.agent = lambda obs: (7, {"extra": 1})
    assert table(pipe, "action", "extra") == [(7, 1)] * 2


@pytest.mark.parametrize("stepper", [single_stepper, vector_stepper])
def test_later_workers_give_a_seeded_sink_other_rows(stepper):
    pipe = stepper(["CartPole-v1"], 5, seed=0).sink(buffer := fl.ReplayBuffer(99, shared=True))
    list(first := fl.data_loader(pipe, 1))
    first.close()
    list(first)
    list(fl.data_loader(pipe, 1))
    assert len(buffer["state"].unique(dim=0)) == 15 and len(buffer["episode_id"].unique()) == 3


def test_rows_that_share_tensors_stay_apart():
    scratch = torch.zeros(())
    assert next(iter(fl.StepBatcher((fl.SimpleStep(x=scratch.fill_(k)) for k in range(3)), 3))).x.tolist() == [0, 1, 2]
    windows = single_stepper([count(9, reward=1)], 3).nstep(2)
    assert [sum(float(step.reward.mul_(2)) for step in window) for window in windows] == [4, 4, 2]


def test_steps_of_several_episodes_are_not_merged():
    with pytest.raises(ValueError, match="several episodes"):
        list(single_stepper([count(9)] * 2, 2).batch(2).firstlast())


def test_a_sink_takes_steps_as_plain_dicts():
    buffer = fl.ReplayBuffer(9)
    assert single_stepper(["CartPole-v1"], 3).map(dict).sink(buffer).run() == 3 and buffer["state"].shape == (3, 4)


def test_an_observation_of_the_wrong_shape_is_not_broadcast():
    env = gym.wrappers.TransformObservation(
        Count(9), lambda obs: obs if obs else np.zeros(3), gym.spaces.Box(0, 9, (3,))
    )
    with pytest.raises(ValueError, match="shape"):
        list(vector_stepper([env], 2))


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stepper", [single_stepper, vector_stepper])
def test_ctrl_c_at_any_moment_leaves_no_hole_in_an_episode(stepper, n, tmp_path):
    buffer = fl.ReplayBuffer(10**6, tmp_path)
    pipe = stepper([count(7), count(11)]).nstep(n).firstlast(0.5).sink(buffer)
    list(pipe.header(5))
    run_together(lambda: interrupt_often(pipe.run, 300))
    rows = by_env(buffer[:], "step_n", "state", "next_state")
    for env, length in enumerate([7, 11]):
        assert len(rows[env]) > 50
        assert [step_n for step_n, _, _ in rows[env]] == [at % length + 1 for at in range(len(rows[env]))]
        assert all(after - before == min(n, length - step_n + 1) for step_n, before, after in rows[env])


def test_ctrl_c_in_a_finalizer_is_not_swallowed():
    class Pressing:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def agent(observations):
        Pressing()
        return 0

    def check():
        with pytest.raises(KeyboardInterrupt):
            vector_stepper([count(9)], 99, agent).sink(fl.ReplayBuffer(99)).run()

    run_together(check)


def two_states(step):
    return {"state": step.state, "next_state": step.next_state}


class TwoStates(dp.iter.IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return map(two_states, self.source)


@pytest.mark.parametrize(
    "shape",
    [
        lambda steps: steps.map(two_states),
        lambda steps: steps.nstep(2).firstlast().header(9).map(two_states),
        lambda steps: dp.iter.IterableWrapper(list(steps)).map(two_states),
        lambda steps: fl.data_loader(steps.map(two_states)),
        lambda steps: Delay(steps).map(two_states),
        lambda steps: TwoStates(steps.groupby(len, group_size=2).unbatch()),
        lambda steps: steps.batch_steps(2).map(two_states),
        lambda steps: steps.batch(2).collate().map(two_states),
        TwoStates,
    ],
)
def test_a_dict_of_arrays_is_as_many_rows_as_it_was_made_from(shape):
    buffer = fl.ReplayBuffer(99)
    assert fl.StorageSink(shape(single_stepper(["CartPole-v1"], 3)), buffer).run() == 3
    assert buffer["state"].shape == (3, 4)


def test_a_dict_of_several_rows_from_one_step_is_columns_and_a_doubtful_one_is_refused():
    steps, buffer = single_stepper(["CartPole-v1"], 3), fl.ReplayBuffer(99)
    assert steps.map(lambda step: {"state": torch.stack([step.state, -step.state])}).sink(buffer).run() == 6
    assert buffer["state"].shape == (6, 4)
    with pytest.raises(ValueError, match=r"SimpleStep.*StepBatch"):
        steps.map(lambda step: {"observation": step.state}).sink(fl.ReplayBuffer(99)).run()
    with pytest.raises(ValueError, match=r"SimpleStep.*StepBatch"):
        Delay(steps).map(lambda step: {"observation": step.state}).sink(fl.ReplayBuffer(99)).run()


@pytest.mark.parametrize("slow", ["sink", "generator", "envs"])
def test_one_ctrl_c_in_slow_work_loses_and_repeats_nothing(slow, monkeypatch):
    monkeypatch.setattr(_interrupts, "OVERDUE_SECONDS", 0.01)
    monkeypatch.setattr(_interrupts, "FORCE_SECONDS", 60 if slow == "envs" else 0.02)
    presses = [signal.SIGINT]

    def dawdle(place):
        if place == slow and presses:
            signal.raise_signal(presses.pop())
            time.sleep(0.2)
        return 0

    class Buffer(fl.ReplayBuffer):
        def extend(self, rows):
            super().extend(rows)
            dawdle("sink")

    class Pairs(TwoStates):
        def __iter__(self):
            items = iter(self.source)
            for first in items:
                dawdle("generator")
                yield fl.StepBatch.cat([first, *itertools.islice(items, 1)])

    def check():
        buffer = Buffer(99)
        steps = vector_stepper([count(99)], 8, lambda _: dawdle("envs"))
        pipe = (Pairs(steps) if slow == "generator" else steps).sink(buffer)
        with pytest.raises(KeyboardInterrupt):
            pipe.run()
        pipe.run()
        assert buffer["state"].tolist() == list(range(len(buffer))) and len(buffer) > 8

    run_together(check)


@pytest.mark.parametrize("slow", ["push", "flush"])
def test_one_ctrl_c_does_not_cut_a_slow_stage(slow, monkeypatch):
    monkeypatch.setattr(_interrupts, "OVERDUE_SECONDS", 0.01)
    monkeypatch.setattr(_interrupts, "FORCE_SECONDS", 0.02)
    presses = [signal.SIGINT]

    class Pairs(Delay):
        def release(self, place):
            pair, self.held = self.held, []
            if place == slow and presses:
                signal.raise_signal(presses.pop())
                time.sleep(0.2)
            return pair

        def push(self, item):
            self.held.append(item)
            if len(self.held) == 2:
                yield self.release("push")

        def flush(self):
            return [self.release("flush")] if self.held else []

    def check():
        pipe, seen = Pairs(range(5)), []
        with pytest.raises(KeyboardInterrupt):
            seen.extend(pipe)
        assert [*seen, *pipe] == [[0, 1], [2, 3], [4]]

    run_together(check)


def test_collated_steps_are_counted_by_row():
    def collated():
        return single_stepper([count(99)], 10).batch(4).collate()

    assert [batch.state.tolist() for batch in collated().batch_steps(6)] == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9]]
    assert collect(collated().nskip(4, accumulate=False)).step_n.tolist() == [1, 4, 8]
    assert table(collated().nstep(3).firstlast(0.5)) == table(single_stepper([count(99)], 10).nstep(3).firstlast(0.5))


def test_tasks_are_copied_from_one_store_to_another(tmp_path):
    tasks = [{"id": "CartPole-v1", "kwargs": {}}, {"id": "Taxi-v4"}, {"seeds": [1, 2]}]
    source, target = fl.SQLTaskStorage(tmp_path / "a.db"), fl.SQLTaskStorage(tmp_path / "b.db")
    source.write(tasks)
    assert fl.StoreReader(source, 2).sink(target).run() == 3 and target.read(9) == tasks
