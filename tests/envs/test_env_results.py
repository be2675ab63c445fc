"""What an env returns reaches the rows unchanged, or the stepper says why it cannot."""

import copy
import functools
import itertools
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as vector_wrappers
from toy_envs import Count, assert_same_rows, by_env, collect, count, single_stepper, table, vector_stepper

from fastrl_lite import VectorStepper, data_loader

IDS = ("proc_id", "episode_id")
NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


def synced(mode, envs, steps, agent=None, **options):
    return VectorStepper(SyncVectorEnv(envs, autoreset_mode=mode), agent, n=steps * len(envs), **options)


@pytest.fixture(params=[single_stepper, vector_stepper])
def stepper(request):
    return request.param


@pytest.fixture(params=[single_stepper, vector_stepper, *AutoresetMode])
def any_stepper(request):
    return request.param if callable(request.param) else functools.partial(synced, request.param)


# Observations


class Scripted(gym.Env):
    """Episodes of two steps. Its observation is `odd` at the moment `when`, and otherwise zeros."""

    action_space = Discrete(2)

    def __init__(self, dtype, odd, when, is_nested=False):
        space = Box(0, 1, (2,), dtype)
        self.observation_space = Dict(part=Tuple((Discrete(2), space))) if is_nested else space
        self.zeros, self.odd, self.when, self.is_nested = np.zeros(2, dtype), odd, when, is_nested
        self.episodes = self.k = 0

    def observe(self, moment):
        value = self.odd if moment == self.when else self.zeros
        return {"part": (0, value)} if self.is_nested else value

    def reset(self, *, seed=None, options=None):
        self.episodes, self.k = self.episodes + 1, 0
        return self.observe("first reset" if self.episodes == 1 else "later reset"), {}

    def step(self, action):
        self.k += 1
        return self.observe("final" if self.k == 2 else "step"), 0.0, self.k == 2, False, {}


class Native(gym.vector.VectorEnv):
    """A vector env of one env, which casts nothing."""

    num_envs = 1

    def __init__(self, env, mode):
        self.env, self.metadata, self.has_ended = env, {"autoreset_mode": mode}, False
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.action_space = gym.vector.utils.batch_space(env.action_space, 1)

    def batched(self, value):
        if isinstance(value, dict):
            return {key: self.batched(part) for key, part in value.items()}
        return tuple(map(self.batched, value)) if isinstance(value, tuple) else np.array([value])

    def reset(self, *, seed=None, options=None):
        self.has_ended = False
        return self.batched(self.env.reset()[0]), {}

    def step(self, actions):
        if self.has_ended:
            return self.reset()[0], np.zeros(1), np.zeros(1, bool), np.zeros(1, bool), {}
        results = self.env.step(actions[0])[:4]
        observation, *outcome = map(self.batched, results)
        self.has_ended = results[2] or results[3]
        if self.has_ended and self.metadata["autoreset_mode"] is SAME_STEP:
            return self.reset()[0], *outcome, {"final_obs": observation}
        return observation, *outcome, {}


def native(mode, envs, steps):
    return VectorStepper(Native(envs[0](), mode), n=steps, autoreset=mode)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("when", ["first reset", "step", "final", "later reset"])
@pytest.mark.parametrize(
    "build",
    [single_stepper, vector_stepper, *(functools.partial(f, mode) for f in (synced, native) for mode in AutoresetMode)],
)
def test_an_observation_is_exact_or_refused(build, when, is_nested):
    def rows(dtype, odd):
        return collect(build([lambda: Scripted(dtype, odd, when, is_nested)], 4))

    name = "state.part.1" if is_nested else "state"
    lossy = [(np.uint8, [0.75, 300.0]), (np.int8, [1, 300]), (np.int64, [0, np.nan]), (np.float32, [0, 1e39])]
    for dtype, odd in lossy:
        with pytest.raises(ValueError, match=f"env's {name} is declared as {dtype.__name__}, which cannot hold"):
            rows(dtype, np.array(odd))
    with pytest.raises(ValueError, match=f"env's {name} has shape"):
        rows(np.uint8, np.ones(1, np.uint8))
    for dtype, odd in [(np.uint8, [3.0, 255.0]), (np.float32, [0.1, np.inf]), (np.float32, [1, 2**24 + 1])]:
        got = rows(dtype, odd)
        column = got.state if "reset" in when else got.next_state
        assert np.array(odd, dtype).tolist() in (column["part"][1] if is_nested else column).tolist()


def test_large_integers_in_a_list_do_not_pass_through_floats(stepper):
    rows = collect(stepper([lambda: Scripted(np.uint64, [2**63 + 1, 1], "step")], 1))
    assert rows.next_state.tolist() == [[2**63 + 1, 1]]


def test_a_render_is_exact_or_refused():
    class Faint(Count):
        metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

        def render(self):
            return np.full((2, 2, 3), 0.5)

    with pytest.raises(ValueError, match="image is declared as uint8"):
        list(single_stepper([lambda: Faint(2)], 1, include_images=True))


# Final observations


class SameStep(VectorWrapper):
    def __init__(self, env, declares):
        super().__init__(env)
        if declares == "anew":
            self.metadata = env.metadata | {"autoreset_mode": SAME_STEP}
        elif declares == "in place":
            self.metadata["autoreset_mode"] = SAME_STEP

    def step(self, actions):
        observation, reward, terminated, truncated, info = self.env.step(actions)
        if (terminated | truncated).any():
            info = {"final_obs": observation.copy()}
            observation, _ = self.env.reset(options={"reset_mask": terminated | truncated})
        return observation, reward, terminated, truncated, info


class OwnMetadata(Count):
    def __init__(self, length):
        super().__init__(length)
        self.metadata = {"render_modes": []}  # some releases of Gymnasium write the mode into it


def two_counts(mode):
    return SyncVectorEnv([lambda: OwnMetadata(2), lambda: OwnMetadata(3)], autoreset_mode=mode)


@pytest.mark.parametrize(
    ("inner", "declares"), [(DISABLED, "anew"), (DISABLED, "in place"), (DISABLED, None), (NEXT_STEP, "anew")]
)
def test_a_wrapper_can_change_the_mode(inner, declares):
    env = VectorWrapper(SameStep(two_counts(inner), declares))
    assert table(VectorStepper(env, n=16)) == table(vector_stepper([count(2), count(3)], 8))


def test_a_wrapper_that_hides_its_mode_is_refused():
    with pytest.raises(ValueError, match=r"resets in the step that ends an episode.*SAME_STEP"):
        list(VectorStepper(SameStep(two_counts(NEXT_STEP), None), n=16))


class Reusing(Count):
    def __init__(self):
        super().__init__(3)
        self.array = np.zeros((), np.float32)

    def observe(self):
        self.array[...] = super().observe()
        return self.array


@pytest.mark.filterwarnings("error")
def test_an_env_may_rewrite_one_array(any_stepper):
    options = {"agent": lambda obs: 0, "info_keys": ["mask"]}
    got, expected = (collect(any_stepper([env] * 2, 8, **options)) for env in (Reusing, count(3)))
    assert_same_rows(got, expected, IDS)
    assert (got.next_state == got.state + 1).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rewritten_array_in_workers_and_across_a_resume(workers):
    def make(num_envs):
        return SyncVectorEnv([Reusing] * num_envs, autoreset_mode=SAME_STEP)

    loader, resumed = (data_loader(VectorStepper(make, num_envs=2, n=20, rollout_len=2), workers) for _ in range(2))
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert by_env([first, *resumed]) == by_env(vector_stepper([count(3)] * 2, 10))


def test_a_sync_vector_env_is_left_with_its_own_envs():
    env = SyncVectorEnv([lambda: Scripted(np.int8, np.array([1, 300]), "final")])
    envs = env.envs
    with pytest.raises(ValueError, match="cannot hold"):
        list(VectorStepper(env, n=4))
    assert env.envs is envs and type(envs[0]) is Scripted


class Calling(VectorWrapper):
    def __init__(self, env, function=lambda: None):
        super().__init__(env)
        self.function = function

    def step(self, actions):
        results = self.env.step(actions)
        self.function()
        return results


def calling(place, function):
    """A vector env of one env that calls `function` in each step, from this place."""

    def call(value):
        function()
        return value

    class Subclass(SyncVectorEnv):
        def step(self, actions):
            return call(super().step(actions))

    class Statistics(vector_wrappers.RecordEpisodeStatistics):
        def step(self, actions):
            return call(super().step(actions))

    class Env(Count):
        def step(self, action):
            return call(super().step(action))

    envs = [count(9)]
    return {
        "wrapper": lambda: Calling(SyncVectorEnv(envs), function),
        "inner wrapper": lambda: vector_wrappers.RecordEpisodeStatistics(Calling(SyncVectorEnv(envs), function)),
        "subclass": lambda: Subclass(envs),
        "subclass of a wrapper": lambda: Statistics(SyncVectorEnv(envs)),
        "callback": lambda: vector_wrappers.TransformReward(SyncVectorEnv(envs), call),
        "env": lambda: SyncVectorEnv([lambda: Env(9)]),
    }[place]()


@pytest.mark.parametrize("place", ["wrapper", "inner wrapper", "subclass", "subclass of a wrapper", "callback", "env"])
@pytest.mark.parametrize("change", ["set an attribute", "replace with a copy"])
def test_a_users_code_meets_its_own_envs(place, change):
    def skip_ahead():
        envs = vector.unwrapped.envs
        assert isinstance(envs[0], gym.Env)
        if change == "replace with a copy":
            envs[0] = copy.deepcopy(envs[0])
        envs[0].k += 1

    vector = calling(place, skip_ahead)
    assert collect(VectorStepper(vector, n=3)).next_state.tolist() == [1, 3, 5]


@pytest.mark.filterwarnings("error")
def test_gymnasiums_plain_wrappers_hide_nothing():
    env = vector_wrappers.ClipReward(SyncVectorEnv([Reusing], autoreset_mode=SAME_STEP), 0, 1)
    rows = collect(VectorStepper(vector_wrappers.RecordEpisodeStatistics(env), n=6))
    assert (rows.next_state == rows.state + 1).all()


def test_an_overwritten_final_observation_that_cannot_be_saved_is_refused():
    steps = VectorStepper(lambda: AsyncVectorEnv([Reusing], autoreset_mode=SAME_STEP), n=9)
    with steps, pytest.raises(ValueError, match="autoreset="):
        list(steps)
    with VectorStepper(lambda: AsyncVectorEnv([count(3)], autoreset_mode=SAME_STEP), n=9) as steps:
        assert table(steps) == table(vector_stepper([count(3)], 9))


class Halved(gym.vector.VectorRewardWrapper):
    def rewards(self, rewards):
        return rewards / 2


def test_a_same_step_env_under_an_unknown_wrapper_must_be_vouched_for():
    expected = table(vector_stepper([count(2), count(3)], 8), "state", "next_state")
    for make in (lambda: Calling(two_counts(SAME_STEP)), lambda: VectorWrapper(Calling(two_counts(SAME_STEP)))):
        with pytest.raises(ValueError, match=r"Calling.*autoreset="):
            VectorStepper(make())
        assert table(VectorStepper(make, n=16, autoreset="same_step"), "state", "next_state") == expected
    assert table(VectorStepper(Halved(two_counts(SAME_STEP)), n=16), "state", "next_state") == expected


def test_episode_statistics_that_a_masked_reset_spoils_are_refused():
    env = vector_wrappers.RecordEpisodeStatistics(two_counts(DISABLED))
    with pytest.raises(ValueError, match="info_keys"):
        list(VectorStepper(env, n=8, info_keys={"episode.r": 0.0}))


def breakout(**kwargs):
    task = {"id": "ALE/Breakout-v5", "kwargs": {"num_threads": 1, **kwargs}}
    return VectorStepper(task, lambda obs: 1, num_envs=2, seed=0, n=300)


def test_a_lost_life_drops_no_step():
    rows = collect(breakout(life_loss_info=True, autoreset_mode="SameStep"))
    whole_games = collect(breakout(autoreset_mode="SameStep"))
    assert rows.terminated.sum() > whole_games.terminated.sum() > 0
    assert torch.equal(rows.state, whole_games.state) and torch.equal(rows.next_state, whole_games.next_state)
    with pytest.raises(ValueError, match=r"life_loss_info=True.*SameStep"):
        list(breakout(life_loss_info=True))
    assert collect(breakout(episodic_life=True)).terminated.sum() > 4


# Tasks and seeds


def balance(state):
    return (state @ torch.tensor([0.1, 0.5, 10, 2]) > 0).long()


@pytest.mark.parametrize(
    ("kwargs", "truncated_at"),
    [
        ({"max_episode_steps": -1}, []),
        ({"max_episode_steps": None}, [500]),
        ({"max_episode_steps": 400}, [400]),
        ({"disable_env_checker": True}, [500]),
    ],
)
def test_a_task_means_the_same_with_num_envs_as_in_a_list(kwargs, truncated_at):
    task = {"id": "CartPole-v1", "kwargs": kwargs}
    for envs in (task, [task]):
        rows = collect(VectorStepper(envs, balance, num_envs=1, seed=0, n=510))
        assert rows.step_n[rows.truncated].tolist() == truncated_at and not rows.terminated.any()


def test_an_argument_that_the_vector_form_lacks():
    with pytest.raises(TypeError, match=r"max_episode_steps.*a list of tasks"):
        list(breakout(max_episode_steps=5))
    assert next(iter(breakout(max_episode_steps=-1))).state.shape[1:] == (4, 84, 84)


def test_a_seed_that_is_too_large_for_ale():
    with pytest.raises(ValueError, match=f"seed must be at most {2**31 - 1} for ALE"):
        list(VectorStepper("ALE/Breakout-v5", num_envs=2, seed=2**31, n=2))
    assert len(collect(VectorStepper("ALE/Breakout-v5", num_envs=2, seed=2**31 - 1, n=2))) == 2


def test_unseeded_workers_do_not_share_the_generator_of_a_class(stepper):
    Count.action_space.sample()
    actions = by_env(data_loader(stepper([count(9)] * 2, 8), 2), "action")
    assert actions[0] != actions[1]


# Infos and rewards


class Heating(Count):
    """Its `heat` is the integer 0 until step `warm_at`, and then 0.1."""

    def __init__(self, warm_at):
        super().__init__(3)
        self.warm_at = warm_at

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"heat": 0}

    def step(self, action):
        results = super().step(action)[:4]
        return *results, {"heat": 0.1 if self.k >= self.warm_at else 0}


@pytest.mark.parametrize("warm_at", [2, 3])
def test_an_info_value_that_changes_its_type(any_stepper, warm_at):
    envs = [lambda: Heating(99), lambda: Heating(warm_at)]
    with pytest.raises(ValueError, match=r"cannot hold 0\.1.*info_keys=\{'heat': np.float64\(0\)\}"):
        list(any_stepper(envs, 3, info_keys=["heat"]))
    for default in (0.0, np.float64(0)):
        rows = collect(any_stepper(envs, 3, info_keys={"heat": default}))
        warm = 0.1 if isinstance(default, np.float64) else float(np.float32(0.1))
        assert by_env(rows, "next_heat") == {0: [(0,)] * 3, 1: [(0,), (warm * (warm_at == 2),), (warm,)]}


def test_a_default_stands_in_for_an_absent_key(any_stepper):
    def agent(obs, step):
        return 0, {"told": step.next_absent}

    rows = collect(any_stepper([count(2)], 3, agent, info_keys={"absent": -1, "mask": 0.0}))
    assert table(rows, "absent", "next_absent", "told", "mask") == [(-1, -1, -1, 0), (-1, -1, -1, 1), (-1, -1, -1, 100)]


def test_none_is_no_default(any_stepper):
    def rows(info_keys):
        return collect(any_stepper([count(2)], 3, lambda obs: 0, info_keys=info_keys))

    assert_same_rows(rows(dict.fromkeys(["mask"])), rows(["mask"]), IDS)
    assert table(rows({"mask": None, "absent": -1}), "absent") == [(-1,)] * 3
    with pytest.raises(ValueError, match="no such key"):
        rows({"absent": None})


@pytest.mark.parametrize("workers", [0, 2])
def test_defaults_across_a_resume(stepper, workers):
    def build(default):
        return data_loader(stepper([lambda: Heating(3)] * 2, 6, info_keys={"heat": default}), workers)

    loader, resumed = build(0.0), build(0.0)
    items = iter(loader)
    next(items)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="info_defaults"):
        build(1.0).load_state_dict(loader.state_dict())
    assert table(resumed, "heat", "next_heat") == table(items, "heat", "next_heat")


def test_a_wrapper_may_change_an_info_value():
    class Doubling(VectorWrapper):
        def step(self, actions):
            *results, info = self.env.step(actions)
            return *results, info | {"mask": info["mask"].astype(np.float64) * 2}

    rows = collect(VectorStepper(Doubling(SyncVectorEnv([count(9)])), n=2, info_keys=["mask"]))
    assert rows.next_mask.tolist() == [2, 4]


class Spoilt(Count):
    """The second step of its first episode pays `bad`, and so does the third."""

    def __init__(self, bad):
        super().__init__(3)
        self.bad = bad

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.bad if self.k > 1 and not self.episode else reward, *rest


@pytest.mark.parametrize(("bad", "step"), [(np.nan, 2), (-np.inf, 2), (1e40, 2), (-(10**39), 2), (2.0**127, 3)])
def test_a_reward_or_a_total_that_is_not_finite_is_never_given(any_stepper, bad, step):
    steps, given = any_stepper([count(3), lambda: Spoilt(bad)], 6), []
    with pytest.raises(ValueError, match=f"env 1 .* step {step} "):
        given.extend(steps)
    given.extend(steps)  # the envs start new episodes
    rows = collect(given)
    assert rows.total_reward.isfinite().all() and (rows.next_state == rows.state + 1).all()
    assert rows[rows.env_id == 1].step_n.tolist()[:step] == [*range(1, step), 1]


# Messages


class OldStep(Count):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class OldReset(Count):
    def reset(self):
        return self.observe()


class NoInfo(Count):
    def reset(self, **arguments):
        return self.observe()


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: gym.wrappers.RecordEpisodeStatistics(env)])
@pytest.mark.parametrize(
    ("env", "message"),
    [(OldStep, "terminated, truncated"), (OldReset, r"\(observation, info\)"), (NoInfo, r"\(observation, info\)")],
)
def test_an_env_of_the_old_api(any_stepper, env, message, wrap, seed):
    with pytest.raises(ValueError, match=f"{env.__name__}|SyncVectorEnv") as caught:
        list(any_stepper([lambda: wrap(env(3))], 2, seed=seed))
    assert caught.match(f"{message}.*shimmy")


def test_an_async_vector_env_in_a_worker():
    with pytest.raises(ValueError, match=r"AsyncVectorEnv.*list of envs.*num_workers=0"):
        list(data_loader(VectorStepper(lambda: AsyncVectorEnv([count(3)]), n=2), 1))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Dict(odd=gym.Space(), direction=Discrete(4)), "'state.odd' has no fixed shape.*state_keys"),
        (Dict(), "Dict space of 'state' is empty"),
        (Dict(goal=Tuple(()), direction=Discrete(4)), "Tuple space of 'state.goal' is empty.*state_keys"),
    ],
)
def test_a_space_that_cannot_be_stored(stepper, space, message):
    env = Count(3)
    env.observation_space = space
    with pytest.raises(TypeError, match=message):
        list(stepper([env], 1))


# Wide rows


class Wide(Count):
    """Its rows take a little over 1 MiB."""

    observation_space = Box(0, 255, (2**19,), np.uint8)

    def observe(self):
        return np.full(2**19, self.k, np.uint8)


def sizes(batches):
    return [len(batch) for batch in batches]


def test_wide_rows_come_in_smaller_batches_unless_a_length_is_given():
    def rows(**options):
        batches = VectorStepper([lambda: Wide(5)] * 16, seed=0, n=16 * 7, **options)
        return [table(batch, "env_id", "step_n", "action", "truncated") for batch in batches]

    bounded, whole = rows(), rows(rollout_len=32)
    assert (sizes(bounded), sizes(whole)) == ([48, 48, 16], [112])
    assert list(itertools.chain(*bounded)) == whole[0]
    assert sizes(VectorStepper([count(5)] * 16, n=600)) == [512, 88]


def test_wide_extras_count_too_and_a_resume_keeps_the_batches():
    def build():
        agent = lambda obs: (0, {"hidden": torch.zeros(len(obs), 2**18)})  # noqa: E731
        return data_loader(VectorStepper([count(5)] * 16, agent, n=16 * 7))

    loader, resumed = build(), build()
    assert len(next(iter(loader))) == 48
    resumed.load_state_dict(loader.state_dict())
    assert sizes(resumed) == [48, 16]


def test_a_state_from_before_batches_were_bounded_loads():
    def build(**options):
        return data_loader(VectorStepper([count(99)] * 2, seed=0, n=200, **options))

    loader, resumed = build(rollout_len=32), build()
    items = iter(loader)
    next(items)
    resumed.load_state_dict(loader.state_dict())
    assert table(resumed) == table(items)


def test_collect_holds_few_wide_rows(tmp_path):
    (tmp_path / "wide.py").write_text(
        "import gymnasium as gym, numpy as np, tracemalloc\n"
        "class Wide(gym.Env):\n"
        "    observation_space, action_space = gym.spaces.Box(0, 255, (2**19,), np.uint8), gym.spaces.Discrete(2)\n"
        "    def reset(self, seed=None, options=None): return np.zeros(2**19, np.uint8), {}\n"
        "    def step(self, action):\n"
        "        if not tracemalloc.is_tracing(): tracemalloc.start()\n"
        "        return np.ones(2**19, np.uint8), 0.0, False, False, {}\n"
        "gym.register('Wide-v0', Wide)\n"
    )
    code = "from fastrl_lite.commands.collect import collect; import tracemalloc\n"
    code += "collect('wide:Wide-v0', 512, 'out', num_envs=16, capacity=16); print(tracemalloc.get_traced_memory()[1])"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "wrote 512 rows" in done.stdout and int(done.stdout.split()[-1]) < 400 * 2**20
