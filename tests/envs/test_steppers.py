import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toy_envs import Count, assert_same_rows, by_env, collect, count, env_source, single_stepper, table, vector_stepper

import fastrl_lite.datapipes as dp
from fastrl_lite import GymStepper, GymTypeTransform, ReplayBuffer, VectorStepper, env_seed

IDS = ("proc_id", "episode_id")


@pytest.fixture(params=[single_stepper, vector_stepper])
def stepper(request):
    return request.param


class Nested(gym.Env):
    observation_space = gym.spaces.Dict(
        pixels=gym.spaces.Box(0, 255, (2, 3), np.uint8),
        pair=gym.spaces.Tuple((gym.spaces.Discrete(5), gym.spaces.MultiBinary(2))),
    )
    action_space = gym.spaces.Dict(turn=gym.spaces.Discrete(3), push=gym.spaces.Box(-1, 1, (2,), np.float64))

    def observe(self):
        pixels = self.np_random.integers(256, size=(2, 3), dtype=np.uint8)
        return {"pixels": pixels, "pair": (int(pixels[0, 0]) % 5, (pixels[1, :2] % 2).astype(np.int8))}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), np.int32(action["turn"]), self.np_random.random() < 0.2, False, {}


def naive_rows(make, seed, steps):
    env = gym.make(make) if isinstance(make, str) else make()
    env.action_space.seed(seed + 2**31)
    state, _ = env.reset(seed=seed)
    total = 0.0
    for _ in range(steps):
        action = env.action_space.sample()
        next_state, reward, terminated, truncated, _ = env.step(action)
        total += float(reward)
        flags = {"terminated": terminated, "truncated": truncated, "discount": float(not terminated)}
        yield {
            "state": state,
            "action": action,
            "next_state": next_state,
            "reward": float(reward),
            "total_reward": total,
        } | flags
        state, total = (env.reset()[0], 0.0) if terminated or truncated else (next_state, total)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Hopper-v5", Nested])
def test_real_envs_give_the_rows_of_a_naive_loop(stepper, env):
    rows = collect(stepper([env] * 2, 210, seed=3))
    for env_id in range(2):
        expected = ReplayBuffer(210)
        expected.extend(list(naive_rows(env, env_seed(3, env_id), 210)))
        ignore = [name for name in rows.fields if name not in expected.fields]
        assert_same_rows(rows[rows.env_id == env_id], expected[:], ignore)
    assert (rows.terminated | rows.truncated).any()


def test_counters_and_ids(stepper):
    rows = collect(stepper([count(2), count(3)], 5, seed=0))
    assert by_env(rows, "episode_n", "step_n", "total_reward")[0] == [
        (1, 1, 1),
        (1, 2, 3),
        (2, 1, 1),
        (2, 2, 3),
        (3, 1, 1),
    ]
    assert rows.env_id.tolist() == [0, 1] * 5
    assert len(set(table(rows, "episode_id"))) == len(set(table(rows, "env_id", "episode_n", "episode_id"))) == 5
    assert set(rows.episode_id.tolist()).isdisjoint(collect(stepper([count(2)], 5, seed=0)).episode_id.tolist())
    assert {rows[name].dtype for name in ("env_id", "proc_id", "step_n", "episode_n", "episode_id")} == {torch.int64}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_reset_filler_never_becomes_a_row(mode):
    envs = [count(2), count(3, "terminated")]
    batches = list(VectorStepper(SyncVectorEnv(envs, autoreset_mode=mode), n=41, rollout_len=4, info_keys=["mask"]))
    rows = collect(batches)
    assert len(rows) == 41 and (rows.next_state == rows.state + 1).all()
    assert (len(batches[0]) == 8) == (mode is not AutoresetMode.NEXT_STEP)
    fields = "state", "reward", "discount", "truncated", "step_n", "episode_n", "total_reward", "mask", "next_mask"
    expected = by_env(vector_stepper(envs, 41, info_keys=["mask"]), *fields)
    for env, got in by_env(rows, *fields).items():
        assert got == expected[env][: len(got)]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_nested_spaces_in_a_vector_env(mode):
    def agent(obs):
        return {"turn": obs["pair"][0] % 3, "push": torch.full((len(obs["pair"][0]), 2), 0.25)}

    rows = collect(VectorStepper(lambda: SyncVectorEnv([Nested] * 2, autoreset_mode=mode), agent, seed=0, n=80))
    expected = collect(VectorStepper([Nested], agent, seed=0, n=25))
    assert_same_rows(rows[rows.env_id == 0][:25], expected, IDS)


def test_native_cartpole_equals_a_naive_loop():
    rows = collect(VectorStepper("CartPole-v1", num_envs=8, seed=5, n=900))
    envs = gym.make_vec("CartPole-v1", 8)
    envs.action_space.seed(5 + 2**31)
    state, filler, expected = envs.reset(seed=5)[0], np.zeros(8, bool), []
    while len(expected) < 900:
        next_state, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
        expected += [(state[i].tolist(), next_state[i].tolist(), terminated[i], i) for i in np.flatnonzero(~filler)]
        state, filler = next_state, terminated | truncated
    assert table(rows, "state", "next_state", "terminated", "env_id") == expected[:900]


def test_atari_gives_the_same_rows_in_both_modes():
    import ale_py

    def make(mode):
        return ale_py.AtariVectorEnv("breakout", 2, autoreset_mode=mode, max_num_frames_per_episode=120, num_threads=1)

    next_step, same_step = make("NextStep"), make("SameStep")  # the second changes what the first declares
    one, other = (collect(VectorStepper(env, lambda obs: 1, seed=0, n=160)) for env in (next_step, same_step))
    assert one.state.shape == (160, 4, 84, 84) and one.truncated.sum() >= 4
    assert (one.next_state[:, :3] == one.state[:, 1:]).all() and (other.next_state[:, :3] == other.state[:, 1:]).all()
    assert_same_rows(one[one.env_id == 1][:60], other[other.env_id == 1][:60], IDS)


def test_limits_are_exact_and_passes_go_on():
    pipe = VectorStepper([count(99)] * 3, n=7)
    assert by_env(pipe, "state") == {0: [(0,), (1,), (2,)], 1: [(0,), (1,)], 2: [(0,), (1,)]}
    assert by_env(pipe, "state") == {0: [(3,), (4,), (5,)], 1: [(2,), (3,)], 2: [(2,), (3,)]}
    native = functools.partial(VectorStepper, "CartPole-v1", num_envs=8, seed=0)
    pipe = native(n=13)
    assert_same_rows(collect(batch for _ in range(30) for batch in pipe), collect(native(n=390)), IDS)


def test_it_never_steps_ahead():
    env = Count(99)
    next(iter(VectorStepper([env], rollout_len=5).nstep(1).firstlast()))
    assert env.k == 5


def test_neighbouring_seeds_share_no_stream(stepper):
    starts = [table(stepper(["CartPole-v1"] * 8, 1, seed=seed), "state") for seed in (0, 1)]
    assert len({str(state) for state in starts[0] + starts[1]}) == 16
    assert env_seed(np.int64(7), 0) == 7 and len({env_seed(s, i) for s in range(40) for i in range(256)}) == 40 * 256


class Reusing(Count):
    def __init__(self):
        super().__init__(3)
        self.array = np.zeros((), np.float32)
        self.info = {"mask": self.array}

    def observe(self):
        self.array[...] = super().observe()
        return self.array

    def step(self, action):
        return *super().step(action)[:4], self.info


def test_reused_arrays(stepper):
    got, expected = (collect(list(stepper([env], 8, seed=0, info_keys=["mask"]))) for env in (Reusing, count(3)))
    assert_same_rows(got, expected, IDS)


def test_a_key_that_a_reset_lacks_is_zero(stepper):
    class Late(Count):
        def step(self, action):
            return *super().step(action)[:4], {"heat": np.full(2, self.k + 0.5)}

    rows = collect(stepper([lambda: Late(2)], 3, info_keys=["heat"]))
    assert table(rows, "heat", "next_heat") == [([0, 0], [1.5] * 2), ([1.5] * 2, [2.5] * 2), ([0, 0], [1.5] * 2)]
    assert collect(stepper(["FrozenLake-v1"], 2, seed=0, info_keys=["prob"])).prob.tolist() == pytest.approx([1, 1 / 3])


def test_after_an_exception_envs_start_new_episodes(stepper):
    calls = iter(range(999))

    def agent(obs):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return 0

    pipe, items = stepper([count(50)], agent=agent).nstep(2).firstlast(0.5), []
    with pytest.raises(KeyboardInterrupt):
        items.extend(pipe)
    rows = collect([*items, *pipe.header(4)])
    assert table(rows, "state", "episode_n")[:4] == [(0, 1), (1, 1), (2, 1), (100, 2)]
    assert (rows.next_state - rows.state <= 2).all()


def test_close_closes_only_the_envs_that_were_made(stepper):
    closed = []

    class Closing(Count):
        def close(self):
            closed.append(self.lengths[0])

    pipe = stepper([lambda: Closing(3), Closing(4)], 2)
    list(pipe)
    pipe.close()
    assert closed == [3]
    with pytest.raises(ValueError, match="closed"):
        list(pipe)


def test_images_show_the_state():
    class Painted(Count):
        metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

        def render(self):
            return np.full((2, 2, 3), self.k, np.uint8)

    assert collect(single_stepper([lambda: Painted(2)], 3, include_images=True)).image[:, 0, 0, 0].tolist() == [0, 1, 0]
    (step,) = single_stepper(["CartPole-v1"], 1, include_images=True)
    assert (step.image.shape, step.image.dtype) == ((400, 600, 3), torch.uint8)
    assert "image" not in next(iter(single_stepper(["CartPole-v1"], 1)))


def test_the_factory_takes_every_form():
    env = Count(2)
    for transform in (GymTypeTransform, GymTypeTransform()):
        assert transform(env) is env and isinstance(transform(count(2)), Count)
        assert transform({"id": "Pendulum-v1", "kwargs": {"g": 3.0}}).unwrapped.g == 3
        assert transform("CartPole").spec.id == "CartPole-v1"


def test_envs_keep_their_episodes_without_a_cache():
    for source in (
        dp.iter.IterableWrapper([Count(9)]).cycle(3),
        env_source([count(9)]).source_datapipe.source_datapipe.cycle(3),
    ):
        assert collect(GymStepper(source)).step_n.tolist() == [1, 2, 3]


def with_space(space):
    env = Count(3)
    env.observation_space = space
    return env


@pytest.mark.parametrize(
    ("envs", "options", "message"),
    [
        (["Nope-v0"], {}, "unknown env id 'Nope-v0'"),
        ([], {}, "empty"),
        ([3], {}, "an id, a factory"),
        ([lambda: None], {}, "returned a NoneType"),
        ([with_space(gym.spaces.OneOf([gym.spaces.Discrete(2)]))], {}, "OneOf space of 'state'"),
        ([with_space(gym.spaces.Dict(path=gym.spaces.Sequence(gym.spaces.Text(2))))], {}, "Sequence.*state.path"),
        ([with_space(gym.spaces.Box(0, 1, (3,)))], {}, r"state has shape \(\)"),
        ([count(3)], {"info_keys": ["typo"]}, "'typo'"),
        ([count(3)], {"info_keys": ["reward"]}, "'reward'"),
        ([count(3)], {"info_keys": ["next_step_n"]}, "'next_step_n'"),
        ([count(3)], {"seed": -1}, "seed"),
        ([count(3)], {"agent": 5}, "agent"),
    ],
)
def test_bad_input_names_the_cause(stepper, envs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(stepper(envs, 2, **options))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: VectorStepper("CartPole-v1", num_envs=0), "num_envs"),
        (lambda: VectorStepper(["CartPole-v1"], num_envs=2), "num_envs is 2"),
        (lambda: VectorStepper("CartPole-v1", rollout_len=0), "rollout_len"),
        (lambda: VectorStepper([Count(2)] * 2), "same env twice"),
        (lambda: list(VectorStepper(["CartPole-v1", "Pendulum-v1"])), "same shapes"),
        (lambda: GymStepper([], seed_mode="other"), "seed_mode"),
        (lambda: list(GymStepper(["CartPole-v1"])), "TypeTransformer"),
        (lambda: list(GymStepper([Count(2)], include_images=True)), "rgb_array"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
