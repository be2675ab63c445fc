import gc
import io
import itertools
import threading
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from toy_envs import Count, assert_same_rows, by_env, collect, count, single_stepper, table, vector_stepper

import fastrl_lite.datapipes as dp
from fastrl_lite import (
    AgentBase,
    AgentHead,
    ArgMaxer,
    EpsilonSelector,
    GymStepper,
    GymTransformBlock,
    NStepper,
    ReplayBuffer,
    StepFieldSelector,
    VectorStepper,
    data_loader,
)

CARTPOLES = ["CartPole-v1"] * 3


def stored(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def check_resume(build, workers, before, after=None, ignore=("proc_id",)):
    """The rest of the pass and, if it is finite, the next pass must be equal."""
    loader = data_loader(build(), workers)
    items = iter(loader)
    finished = len(list(itertools.islice(items, before))) < before
    state = stored(loader.state_dict())
    items = iter(loader) if finished else items
    expected = list(itertools.islice(items, after)), [] if after else list(loader)
    loader = data_loader(build(), workers)
    loader.load_state_dict(state)
    got = list(itertools.islice(loader, after)), [] if after else list(loader)
    assert list(map(len, got)) == list(map(len, expected))
    assert_same_rows(collect(got[0] + got[1]), collect(expected[0] + expected[1]), ignore)


def stochastic(obs):
    return torch.randint(2, (len(obs),)), {"noise": np.random.rand()}


def exploring():
    return AgentHead(
        EpsilonSelector(ArgMaxer(StepFieldSelector(AgentBase(None)).map(lambda obs: obs[:, :2])), max_steps=30)
    )


PIPELINES = {
    "steps": lambda: single_stepper(CARTPOLES, 30).nskip(2, True).nstep(3).firstlast().batch_steps(4),
    "list": lambda: vector_stepper(CARTPOLES, 30, stochastic).nskip(2, True).nstep(3).firstlast().batch_steps(4),
    "native": lambda: (
        VectorStepper("CartPole-v1", exploring(), num_envs=5, n=203, rollout_len=3).nstep(3).flatten_nstep()
    ),
    "block": lambda: GymTransformBlock(exploring(), nsteps=3, firstlast=True, bs=4, n=50, synchronized_reset=True)(
        CARTPOLES
    ),
    "header": lambda: single_stepper(CARTPOLES, seed=0, seed_mode="repeat").nstep(2).firstlast().header(25),
}


@pytest.mark.filterwarnings("ignore:.*Lambda|.*Local function")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("before", [5, 11, 999])
@pytest.mark.parametrize("name", PIPELINES)
def test_the_rows_that_follow_are_those_of_an_uninterrupted_run(name, before, workers):
    check_resume(PIPELINES[name], workers, before)


@pytest.mark.parametrize("workers", [0, 2])
def test_taking_states_changes_nothing_and_each_is_exact(workers):
    def build():
        return data_loader(vector_stepper(CARTPOLES, 9, seed=0).nstep(3).firstlast().batch_steps(4), workers)

    loader, expected = build(), [table(batch) for batch in build()]
    states, got = [loader.state_dict()], []
    for batch in loader:
        got.append(table(batch))
        states += [loader.state_dict()]
    assert got == expected
    for taken, state in enumerate(states):
        loader.load_state_dict(state)
        assert loader.state_dict() == state and [table(batch) for batch in loader] == expected[taken:]


def test_workers_do_not_run_further_ahead_for_being_asked():
    buffer = ReplayBuffer(999, shared=True)
    loader = data_loader(single_stepper([count(9)] * 2).sink(buffer), 2)
    for taken, _ in enumerate(itertools.islice(loader, 60)):
        loader.state_dict()
        assert len(buffer) <= taken + 8


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", [single_stepper, vector_stepper])
def test_nothing_is_replayed_and_a_sink_that_stopped_gets_each_row_once(source, workers):
    buffer = ReplayBuffer(999, shared=True)
    loaders = [data_loader(source([count(500)] * 2, 40).sink(buffer), workers) for _ in range(2)]
    list(itertools.islice(loaders[0], 7))
    loaders[1].load_state_dict(loaders[0].state_dict())
    list(loaders[1])
    assert by_env(buffer[:], "state") == {env: [(k,) for k in range(40)] for env in (0, 1)}


def atari():
    import ale_py  # noqa: F401

    return gym.wrappers.FrameStackObservation(gym.make("ALE/Breakout-v5", max_episode_steps=70), 2)


@pytest.mark.parametrize("source", [single_stepper, vector_stepper])
@pytest.mark.parametrize("env", [atari, "Hopper-v5", "Blackjack-v1"])
def test_real_envs(source, env):
    check_resume(lambda: source([env], seed=0), 0, before=21, after=100)


def test_sticky_atari_actions_survive_at_any_step():
    loader = data_loader(single_stepper([atari], seed=0))
    steps, states = zip(*((step, loader.state_dict()) for step in itertools.islice(loader, 20)))
    assert_same_rows(collect(steps), collect(single_stepper([atari], 20, seed=0)), ignore=["episode_id"])
    for taken in range(9, 17):
        loader.load_state_dict(states[taken])
        assert_same_rows(collect(itertools.islice(loader, 3)), collect(steps[taken + 1 : taken + 4]))


def test_a_rendered_env():
    check_resume(lambda: single_stepper(["CartPole-v1"], include_images=True), 0, before=3, after=3)


class Forgetful(Count, gym.utils.EzPickle):
    def __init__(self):
        Count.__init__(self, 7)
        gym.utils.EzPickle.__init__(self)


class Locked(Count):
    def __init__(self):
        super().__init__(500)
        self.lock = threading.Lock()


class CarefullyLocked(Locked):
    def __getstate__(self):
        return vars(self) | {"lock": None}


class CarelesslyLocked(Locked):
    def __reduce__(self):
        return type(self), ()


@pytest.mark.parametrize("env", [Forgetful, CarefullyLocked])
def test_envs_with_pickling_of_their_own(env):
    check_resume(lambda: vector_stepper([env]), 0, before=2, after=9)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", [single_stepper, vector_stepper])
@pytest.mark.parametrize("env", [Locked, CarelesslyLocked])
def test_an_env_that_cannot_be_captured_starts_a_new_episode_with_one_warning(source, env, workers):
    loaders = [data_loader(source([env, env, count(500)], seed=0).nstep(2).firstlast(0.5), workers) for _ in range(2)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = list(itertools.islice(loaders[0], 6))
        loaders[1].load_state_dict(loaders[0].state_dict())
        rows = collect([*before, *itertools.islice(loaders[1], 40)])
    assert ["could not be captured" in str(w.message) for w in caught if w.category is UserWarning] == [True]
    assert {env: max(seen)[0] for env, seen in by_env(rows, "episode_n").items()} == {0: 2, 1: 2, 2: 1}
    assert (rows.state == rows.step_n - 1).all() and (rows.discount == 0.5 ** (rows.next_state - rows.state - 1)).all()
    lives = [rows.action[(rows.env_id == 0) & (rows.episode_n == life)][:2].tolist() for life in (1, 2)]
    assert lives[0] != lives[1]


def test_the_native_atari_vector_env_starts_new_episodes():
    loaders = [data_loader(VectorStepper("ALE/Breakout-v5", num_envs=2, seed=0, rollout_len=2)) for _ in range(2)]
    next(iter(loaders[0]))
    loaders[1].load_state_dict(loaders[0].state_dict())
    with pytest.warns(UserWarning, match="new episodes"):
        assert table(next(iter(loaders[1])), "episode_n", "step_n") == [(2, 1), (2, 1), (2, 2), (2, 2)]


class Numbering(dp.iter.IterDataPipe):
    def __init__(self, source):
        self.source, self.count = source, 0

    def __iter__(self):
        for step in self.source:
            self.count += 1
            yield step.replace(number=self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_users_pipe_a_plain_source_and_a_nested_loader():
    steps = list(single_stepper(CARTPOLES, 9))
    check_resume(lambda: Numbering(single_stepper(CARTPOLES, 9)), 2, before=5)
    check_resume(lambda: dp.iter.IterableWrapper(steps).header(20).nstep(2).firstlast(), 0, before=5)
    check_resume(lambda: NStepper(data_loader(single_stepper(CARTPOLES, 9), 2), 2).firstlast(), 0, before=5)


def test_a_state_from_another_loader_is_refused():
    state = data_loader(vector_stepper(CARTPOLES)).state_dict()
    with pytest.raises(ValueError, match="num_workers"):
        data_loader(vector_stepper(CARTPOLES), 2).load_state_dict(state)
    with pytest.raises(ValueError, match="NStepper"):
        data_loader(vector_stepper(CARTPOLES).nstep(2)).load_state_dict(state)


def chain(envs=CARTPOLES, seed=0, n=3, gamma=0.5, bs=4, size=2, stepper=vector_stepper, **options):
    pipe = stepper(envs, 30, seed=seed, **options).nstep(n).firstlast(gamma).batch_steps(bs)
    return pipe.batch(size).unbatch()


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"n": 5}, "n=3 in NStepper, but this loader has n=5"),
        ({"gamma": 0.9}, r"gamma=0\.5 in FirstLastMerger"),
        ({"bs": 5}, "bs=4 in StepBatcher"),
        ({"size": 3}, "batch_size=2 in Batcher"),
        ({"seed": 1}, "seed=0"),
        ({"envs": ["Acrobot-v1"] * 3}, "CartPole.*Acrobot"),
        ({"envs": CARTPOLES[:2]}, "envs="),
        ({"terminate_on_truncation": True}, "terminate_on_truncation"),
    ],
)
@pytest.mark.parametrize("stepper", [single_stepper, vector_stepper])
def test_a_state_with_other_settings_is_refused_and_changes_nothing(stepper, other, named):
    source = data_loader(chain(stepper=stepper))
    next(iter(source))
    loader = data_loader(chain(stepper=stepper, **other))
    items = iter(loader)
    first = next(items)
    with pytest.raises(ValueError, match=named):
        loader.load_state_dict(source.state_dict())
    assert table([first, *items]) == table(chain(stepper=stepper, **other))


def flipped(data):
    return data[:99] + bytes([data[99] ^ 1]) + data[100:]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda state: state | {"workers": [state["workers"][0][:-9], state["workers"][1]]}, "damaged"),
        (lambda state: state | {"workers": [state["workers"][0], flipped(state["workers"][1])]}, "damaged"),
        (lambda state: state | {"workers": state["workers"][:1]}, "damaged"),
        (lambda state: state | {"turn": 7}, "damaged"),
        (lambda state: state | {"pipeline": None}, "damaged"),
        (
            lambda state: {key: value for key, value in state.items() if key != "undelivered"},
            "'undelivered' is missing",
        ),
        (lambda state: state | {"version": 4}, "newer"),
        (lambda state: {"model": 1}, "not from data_loader"),
        (lambda state: None, "not from data_loader"),
    ],
)
def test_a_damaged_state_is_refused_and_the_workers_go_on(damage, cause):
    loader = data_loader(chain(), 2)
    items = iter(loader)
    first = next(items)
    with pytest.raises(ValueError, match=cause):
        loader.load_state_dict(damage(loader.state_dict()))
    assert by_env([first, *items]) == by_env(chain())


@pytest.mark.parametrize("given_as", [lambda env: env, lambda env: lambda: env])
@pytest.mark.parametrize("source", [single_stepper, vector_stepper])
def test_a_live_env_gets_the_state_and_goes_on(source, given_as):
    envs = [gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")) for _ in range(2)]
    statistics = envs[1].obs_rms
    loader, resumed = (data_loader(source([given_as(env)], 40, seed=0)) for env in envs)
    items = iter(loader)
    list(itertools.islice(items, 9))
    resumed.load_state_dict(loader.state_dict())
    assert_same_rows(collect(resumed), collect(items))
    assert envs[1].obs_rms is statistics and statistics.count == envs[0].obs_rms.count > 40
    assert (envs[1].unwrapped.state == envs[0].unwrapped.state).all()


def test_a_live_vector_env_gets_the_state_too():
    envs = [gym.make_vec("CartPole-v1", 3, "sync") for _ in range(2)]
    inner = list(envs[1].envs)
    loader, resumed = (data_loader(VectorStepper(env, seed=0, n=60, rollout_len=4)) for env in envs)
    items = iter(loader)
    next(items)
    resumed.load_state_dict(loader.state_dict())
    assert table(resumed, "state") == table(items, "state")
    assert [env.unwrapped.state.tolist() for env in inner] == [env.unwrapped.state.tolist() for env in envs[0].envs]


@pytest.mark.filterwarnings("error:.*could not be captured")
@pytest.mark.parametrize("wrapper", ["RecordEpisodeStatistics", "NormalizeObservation", "NormalizeReward"])
def test_a_wrapped_vector_env(wrapper):
    def make():
        return getattr(gym.wrappers.vector, wrapper)(gym.make_vec("CartPole-v1", 2, "sync"))

    check_resume(lambda: VectorStepper(make, seed=0, rollout_len=3), 0, before=2, after=9)


def test_a_state_that_is_taken_after_an_error_goes_on():
    def build():
        return data_loader(single_stepper([count(9)], 6).map(lambda step: 6 // (int(step.step_n) - 3)))

    loader, resumed = build(), build()
    with pytest.raises(ZeroDivisionError):
        list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [6, 3, 2]


def test_a_long_run_resumes_without_going_round_its_envs_again():
    visits = []

    def build():
        envs = dp.iter.IterableWrapper([Count(9), Count(9)]).map(lambda env: visits.append(env) or env)
        return data_loader(GymStepper(envs.cycle()))

    loader, resumed = build(), build()
    list(itertools.islice(loader, 1001))
    visits.clear()
    resumed.load_state_dict(loader.state_dict())
    assert table(itertools.islice(resumed, 2), "env_id", "step_n") == [(1, 6), (0, 7)] and len(visits) < 9


class ClosedWhenDropped(CartPoleVectorEnv):
    """As every vector env of Gymnasium 1.1 is. A blank copy has no attributes, so closing it would raise."""

    def __del__(self):
        assert self.screens is None


@pytest.mark.filterwarnings("error")
def test_saving_a_vector_env_makes_no_blank_copy_of_it():
    check_resume(lambda: VectorStepper(lambda: ClosedWhenDropped(3), seed=0), 0, before=1, after=2)
    gc.collect()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_an_agent_that_draws_on_the_gpu():
    def agent(obs):
        return torch.randint(2, (len(obs),), device="cuda")

    check_resume(lambda: vector_stepper(CARTPOLES, 30, agent), 0, before=5)


@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_is_skipped_on_mps(monkeypatch, workers):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    loader = data_loader(vector_stepper(CARTPOLES, 2), workers, pin_memory=True)
    assert len(collect(loader)) == 6 and not loader.pin_memory
