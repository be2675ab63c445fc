"""What both steppers offer: their spaces, `state_keys`, `random_steps` and dotted `info_keys`."""

import itertools

import gymnasium as gym
import minigrid  # noqa: F401  here once, and not in each worker
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text
from stepping import KINDS, make_stepper
from toy_envs import Count, assert_same_rows, by_env, collect, count, single_stepper, table, vector_stepper

from fastrl_lite import GymStepper, GymTransformBlock, SyncedPolicy, VectorStepper, data_loader
from fastrl_lite.datapipes.iter import IterableWrapper

IDS = ("proc_id", "episode_id")


@pytest.fixture(params=[single_stepper, vector_stepper])
def stepper(request):
    return request.param


def take(steps, rows):
    return collect(steps.batch_steps(rows).header(1))


# Spaces


@pytest.mark.parametrize("kind", KINDS)
def test_the_spaces_are_of_one_env_and_asking_changes_no_row(kind):
    made = []

    def make():
        made.append(gym.make("Pendulum-v1"))
        return made[-1]

    asked, unasked = (make_stepper(kind, [make] * 2, seed=0) for _ in range(2))
    assert (asked.observation_space, asked.action_space) == (made[0].observation_space, made[0].action_space)
    head = take(asked, 4)
    assert len(made) == 2  # the env that was made for its spaces is the one that is stepped
    assert_same_rows(head, take(unasked, 4), IDS)
    unasked.action_space.sample()
    assert_same_rows(take(asked, 80), take(unasked, 80), IDS)


def test_asking_for_spaces_changes_no_row_in_workers(stepper):
    asked, unasked = (stepper(["CartPole-v1"] * 3, 4, seed=0) for _ in range(2))
    assert asked.action_space == Discrete(2)
    assert by_env(data_loader(asked, 2)) == by_env(unasked)


def test_a_vector_form_has_its_own_spaces():
    assert VectorStepper("ALE/Breakout-v5", num_envs=64).observation_space.shape == (4, 84, 84)
    assert VectorStepper(gym.make_vec("CartPole-v1", 3)).observation_space.shape == (4,)


def test_an_env_that_was_made_only_for_its_spaces_is_closed(stepper):
    closed = []

    class Closing(Count):
        def close(self):
            closed.append(self)

    with stepper([lambda: Closing(3)]) as steps:
        assert steps.action_space == Count.action_space and not closed
    assert len(closed) == 1


def test_spaces_from_sources_that_copy_or_cannot_go_back():
    for source in (itertools.cycle([Count(3), Count(2)]), IterableWrapper([Count(3), Count(2)]).cycle()):
        steps = GymStepper(source)
        assert steps.observation_space == Count.observation_space
        assert table(take(steps, 6), "env_id", "state") == [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2), (1, 100)]
    with pytest.raises(ValueError, match="yielded no envs"):
        _ = GymStepper([]).action_space


# state_keys


class Talking(Count):
    """Its `mission` cannot be stored, and its `arm.broken` does not fit its space."""

    observation_space = Dict(
        [("mission", Text(9)), ("at", Count.observation_space), ("arm", Dict(broken=Discrete(2), joint=Discrete(999)))]
    )

    def __init__(self):
        super().__init__(3)

    def observe(self):
        return {"mission": "go", "at": super().observe(), "arm": {"broken": 0.5, "joint": self.k}}

    def reset(self, **arguments):
        self.episode, self.k = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        return *super().step(action)[:4], {}


@pytest.mark.parametrize("kind", KINDS)
def test_state_keys_drop_the_rest_before_it_is_checked(kind):
    def agent(state):
        assert state.keys() == {"at", "arm"} and state["arm"].keys() == {"joint"}
        return state["arm"]["joint"]

    env = Talking if kind in ("single", "list") else lambda: gym.wrappers.TransformObservation(Talking(), whole, None)
    steps = make_stepper(kind, [env], agent, state_keys=["arm.joint", "at"])
    assert steps.observation_space == Dict(at=Count.observation_space, arm=Dict(joint=Discrete(999)))
    rows = take(steps, 5)
    assert (rows.state["at"].tolist(), rows.next_state["at"].tolist()) == ([0, 1, 2, 100, 101], [1, 2, 3, 101, 102])
    assert rows.action.tolist() == [0, 1, 2, 0, 1]


def whole(observation):
    """Gymnasium's own batching refuses a fraction."""
    return observation | {"arm": observation["arm"] | {"broken": 0}}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_minigrid_without_its_mission_in_workers_and_across_a_resume(stepper):
    def build(workers, keys=("image", "direction")):
        return data_loader(stepper(["minigrid:MiniGrid-Empty-5x5-v0"] * 2, 6, seed=0, state_keys=keys), workers)

    loader, resumed = build(2), build(2)
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    rows, expected = collect([first, *resumed]), collect(build(0))
    assert rows.state.keys() == {"image", "direction"}
    assert_same_rows(rows[rows.env_id == 1], expected[expected.env_id == 1], IDS)
    with pytest.raises(ValueError, match="state_keys"):
        build(2, "image").load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("env", "keys", "error", "message"),
    [
        (
            Talking,
            ["at", "leg"],
            ValueError,
            r"'leg', but the observation has only the keys \['mission', 'at', 'arm'\]",
        ),
        (Talking, ["arm.hand"], ValueError, r"'arm.hand', but the observation's 'arm' .* \['broken', 'joint'\]"),
        (count(3), "at", TypeError, "is a Box, not a Dict"),
        (Talking, [], ValueError, "state_keys is empty"),
        (Talking, [0], TypeError, "must be strings"),
    ],
)
def test_wrong_state_keys(stepper, env, keys, error, message):
    with pytest.raises(error, match=message):
        list(stepper([env], 1, state_keys=keys))


# random_steps


class Echo(Count):
    """Its reward is the action that it got, and no random one is 0."""

    action_space = Discrete(1000, start=1)

    def __init__(self):
        super().__init__(3)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


def still(state, step):
    return 0, {"value": state, "last_action": step.action}


@pytest.mark.parametrize("random_steps", [0, 2, 11])
@pytest.mark.parametrize("kind", KINDS)
def test_exactly_the_first_rows_are_random_and_have_the_agents_extras(kind, random_steps):
    rows = take(make_stepper(kind, [Echo] * 3, still, seed=0, random_steps=random_steps), 18)
    assert (rows.action != 0).tolist() == [True] * random_steps + [False] * (18 - random_steps)
    assert table(rows, "reward", "value") == table(rows, "action", "state")
    assert torch.equal(rows.last_action[3:6], rows.action[:3])


@pytest.mark.parametrize("workers", [0, 2])
def test_random_steps_are_counted_over_workers_passes_and_a_resume(stepper, workers):
    def build(workers):
        return data_loader(stepper([Echo] * 3, 3, still, seed=0, random_steps=14), workers)

    loader, resumed, alone = build(workers), build(workers), build(0)
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    rows = collect([first, *resumed, *resumed, *resumed])
    assert (rows.action != 0).sum() == 14
    assert by_env(rows, "action") == by_env([*alone, *alone, *alone], "action")


def test_rows_from_before_the_workers_count(stepper):
    steps = stepper([Echo] * 4, 2, still, random_steps=11)
    assert collect(steps).action.all()
    assert (collect(data_loader(steps, 2)).action != 0).sum() == 3


def test_idle_workers_and_visits_that_only_reset_use_up_none(stepper):
    assert (collect(data_loader(stepper([Echo], 9, still, random_steps=5), 2)).action != 0).sum() == 5
    synchronized = single_stepper([Echo] * 3, 9, still, random_steps=8, synchronized_reset=True)
    assert (collect(data_loader(synchronized, 2)).action != 0).sum() == 8


def test_random_steps_refuse_a_log_prob_before_any_step(stepper):
    class Policy(torch.nn.Module):
        def forward(self, state):
            return 0, {"log_prob": -state}

    env = Echo()
    with pytest.raises(ValueError, match=r"random_steps.*log_prob"):
        list(stepper([env], 1, SyncedPolicy(Policy()), random_steps=1))
    assert env.k == 0
    with pytest.raises(ValueError, match="random_steps must be at least 0"):
        stepper([env], random_steps=-1)


def test_the_block_passes_both_on():
    def make():
        space = Dict(at=Count.observation_space, mission=Text(9))
        env = gym.wrappers.TransformObservation(Count(3), lambda at: {"at": at, "mission": "go"}, space)
        return gym.wrappers.TransformAction(env, lambda action: action, Box(1, 2, (2,)))

    rows = collect(GymTransformBlock(lambda state: [0, 0], n=5, state_keys=["at"], random_steps=3)([make]))
    assert rows.state.keys() == {"at"} and rows.action.all(1).tolist() == [True] * 3 + [False] * 2


# Dotted info_keys


@pytest.mark.parametrize("kind", [*KINDS, "vector wrapper"])
def test_a_dotted_key_reads_gymnasiums_episode_statistics(kind):
    def agent(state, step):
        return 0, {"told": step.next_episode_r}

    options = {"info_keys": {"episode.r": -1.0, "episode.l": 0, "mask.deeper": 7}}
    if kind == "vector wrapper":
        env = gym.wrappers.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([count(2), count(3)]))
        steps = VectorStepper(env, agent, **options)
    else:
        envs = [lambda length=length: gym.wrappers.RecordEpisodeStatistics(Count(length)) for length in (2, 3)]
        steps = make_stepper(kind, envs, agent, **options)
    rows = take(steps, 16)
    assert torch.equal(rows.next_episode_r, torch.where(rows.truncated, rows.total_reward, -1))
    assert torch.equal(rows.next_episode_l, rows.step_n * rows.truncated)
    assert set(table(rows, "episode_r", "told", "episode_l", "next_mask_deeper")) == {(-1, -1, 0, 7)}


def test_statistics_from_outside_a_same_step_env_go_to_the_episode_that_ended():
    inner = gym.vector.SyncVectorEnv([count(2), count(3)], autoreset_mode="SameStep")
    env = gym.wrappers.vector.RecordEpisodeStatistics(inner, stats_key="stats")
    rows = collect(VectorStepper(env, n=12, info_keys={"stats.r": -1.0, "mask": None}))
    reported = rows.next_stats_r[rows.truncated].tolist()
    assert reported == list(env.return_queue) and reported[:2] == [3, 6]
    assert (rows.stats_r == -1).all() and (rows.next_stats_r[~rows.truncated] == -1).all()
    assert table(rows, "mask", "next_mask") == table(rows, "state", "next_state")


def test_a_default_does_not_hide_an_info_of_another_form():
    class Unbatched(gym.vector.VectorWrapper):
        def step(self, actions):
            observations, rewards, *ends, _ = self.env.step(actions)
            return observations, rewards, *ends, {"paid": np.array([{"now": rewards[0]}, None])}

    options = {"n": 4, "info_keys": {"paid.now": -1.0}}
    inner = gym.vector.SyncVectorEnv([count(3)] * 2)
    assert collect(VectorStepper(Unbatched(inner), **options)).next_paid_now.tolist() == [1, -1, 2, -1]
    with pytest.raises(TypeError, match="take away any DictInfoToList"):
        list(VectorStepper(gym.wrappers.vector.DictInfoToList(inner), **options))


def test_a_key_with_a_dot_of_its_own_and_a_clash_of_names(stepper):
    class Dotted(Count):
        def step(self, action):
            return *super().step(action)[:4], {"arm.load": 5}

    assert table(stepper([lambda: Dotted(3)], 1, info_keys=["arm.load"]), "next_arm.load") == [(5,)]
    assert table(stepper([lambda: Dotted(3)], 1, info_keys={"arm.load": 0}), "next_arm_load") == [(5,)]
    with pytest.raises(ValueError, match=r"'episode\.id': the name 'episode_id'"):
        stepper([count(3)], info_keys={"episode.id": 0})
