"""Vector envs with other conventions than Gymnasium's. The simulators here return what the real ones' source does."""

import copy
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from toy_envs import Count, by_env, collect, count, single_stepper, table, vector_stepper

from fastrl_lite import VectorStepper, data_loader, evaluate

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MODES = {"next_step": AutoresetMode.NEXT_STEP, "same_step": AutoresetMode.SAME_STEP, "disabled": AutoresetMode.DISABLED}


class OnDevice(torch.Tensor):
    """Like a tensor on a GPU, it does not turn into an array unasked."""

    def __array__(self, *args, **kwargs):
        raise TypeError("copy the tensor to the host first")


class Batched(gym.Env):
    """`Count(2)` and `Count(3)` as tensors, which it rewrites in place. It resets nothing by itself."""

    device = "cpu"

    def __init__(self, num_envs=2):
        self.num_envs, self.lengths = num_envs, torch.tensor([2, 3])[:num_envs]
        self.single_observation_space = Dict(policy=Count.observation_space)
        self.single_action_space = Box(-1, 1, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.episode, self.k, self.seen = torch.full((num_envs,), -1), torch.zeros(num_envs), torch.zeros(num_envs)

    def observe(self):
        return {"policy": self.seen.copy_(100 * self.episode + self.k).as_subclass(OnDevice)}

    def restart(self, envs):
        self.episode[envs] += 1
        self.k[envs] = 0

    def reset(self, *, seed=None, options=None):
        self.restart((options or {}).get("env_idx", slice(None)))
        return self.observe(), {"elapsed_steps": self.k.int(), "reconfigure": False}

    def step(self, action):
        self.k += 1
        results = self.k.clone(), torch.zeros(self.num_envs, dtype=torch.bool), self.k == self.lengths
        return self.observe(), *(part.as_subclass(OnDevice) for part in results), {"elapsed_steps": self.k.int()}


class LikeManiSkill(VectorEnv):
    """At any env's end, the info is that of the reset, and the step's is kept whole as `final_info`."""

    def __init__(self):
        self.env, self.num_envs = Batched(), 2
        for name in ("single_observation_space", "single_action_space", "observation_space", "action_space"):
            setattr(self, name, getattr(self.env, name))

    @property
    def unwrapped(self):
        return self.env

    def reset(self, **arguments):
        return self.env.reset(**arguments)

    def step(self, actions):
        observation, reward, terminated, truncated, info = self.env.step(actions)
        info["episode"] = {"return": self.env.k * (self.env.k + 1) / 2}
        if truncated.any():
            kept = {"final_observation": {"policy": observation["policy"].clone()}, "final_info": copy.deepcopy(info)}
            observation, info = self.reset(options={"env_idx": truncated.nonzero()[:, 0]})
            info |= kept | dict.fromkeys(["_final_observation", "_final_info", "_elapsed_steps"], truncated)
        return observation, reward, terminated, truncated, info


class LikeIsaacLab(Batched):
    """It takes only tensors, and has one info for its whole life, in which `final_obs` and `log` go stale."""

    is_vector_env = True

    def __init__(self, num_envs=2, is_recent=False):
        super().__init__(num_envs)
        self.extras, self.is_recent = {}, is_recent
        if is_recent:
            self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.extras

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action.to(self.device))
        self.extras["push"] = action[:, 0]
        if truncated.any():
            if self.is_recent:
                self.extras["final_obs"] = {"policy": observation["policy"].clone()}
            self.extras["log"] = {"Episode_Termination/time_out": int(truncated.sum())}
            self.restart(truncated)
        return self.observe(), reward, terminated, truncated, self.extras


def plain(rows):
    rows = collect(rows)
    return rows.replace(state=rows.state["policy"], next_state=rows.next_state["policy"])


def counts(steps=6):
    return vector_stepper([count(2), count(3)], steps)


def test_maniskills_final_observation_and_infos():
    keys = {"elapsed_steps": -1, "episode.return": -1.0, "reconfigure": True}
    rows = plain(VectorStepper(LikeManiSkill, n=12, autoreset="same_step", info_keys=keys))
    assert table(rows) == table(counts())
    assert table(rows, "next_elapsed_steps", "next_episode_return") == table(rows, "step_n", "total_reward")
    assert torch.equal(rows.elapsed_steps, rows.step_n - 1) and not rows.reconfigure[rows.step_n == 1].any()
    assert torch.equal(rows.episode_return, torch.where(rows.step_n == 1, -1, rows.total_reward - rows.reward))


@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.OrderEnforcing])
def test_isaac_labs_env_is_many_envs_and_gets_tensors(wrap):
    keys = {"push": 0.0, "log.Episode_Termination/time_out": 0}
    steps = VectorStepper(wrap(LikeIsaacLab(is_recent=True)), seed=0, n=12, info_keys=keys)
    assert steps.action_space.shape == (2,) and steps.observation_space["policy"].shape == ()
    rows = plain(steps)
    assert table(rows) == table(counts())
    assert torch.equal(rows.next_push, rows.action[:, 0]) and rows.next_push.unique().numel() == 12
    assert rows["next_log_Episode_Termination/time_out"].tolist() == [0, 0] + [1] * 8 + [2, 2]


def test_without_a_final_observation_the_last_state_stands_in_only_when_asked():
    with pytest.raises(ValueError, match=r"no 'final_obs' or 'final_observation'.*final_obs='repeat'"):
        list(VectorStepper(LikeIsaacLab, n=12, autoreset="same_step"))
    rows = plain(VectorStepper(LikeIsaacLab, n=12, autoreset="same_step", final_obs="repeat"))
    assert by_env(rows)[1] == [(e + k, k + 1, e + min(k + 1, 2), 1) for e in (0, 100) for k in range(3)]
    real = VectorStepper(LikeIsaacLab(is_recent=True), n=12, final_obs="repeat")
    assert table(plain(real)) == table(counts())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_simulator_in_workers_and_across_a_resume(workers):
    def build(**options):
        steps = VectorStepper(LikeIsaacLab, num_envs=2, seed=0, n=12, rollout_len=2, autoreset="same_step", **options)
        return data_loader(steps, workers)

    loader, resumed = build(final_obs="repeat"), build(final_obs="repeat")
    items = iter(loader)
    next(items)
    state = loader.state_dict()
    resumed.load_state_dict(state)
    rows = plain(resumed)
    assert table(rows, "env_id", "state", "action") == table(plain(items), "env_id", "state", "action")
    assert torch.equal(rows.next_state, rows.state + ~rows.truncated)
    with pytest.raises(ValueError, match="final_obs='repeat'"):
        build().load_state_dict(state)


def test_evaluate_takes_the_conventions():
    assert sorted(evaluate(LikeManiSkill, None, 4, autoreset="same_step")["return"]) == [3, 3, 6, 6]


class Says(VectorWrapper):
    """Two `Count`s in one mode that declare another, or none, and may rename or hide what they say of finals."""

    def __init__(self, mode, declares=None, final="final_obs"):
        super().__init__(SyncVectorEnv([count(2), count(3)], autoreset_mode=MODES[mode]))
        self.metadata, self.final = {} if declares is None else {"autoreset_mode": declares}, final

    @property
    def unwrapped(self):
        return self

    def step(self, actions):
        *results, info = self.env.step(actions)
        if "final_obs" in info:
            finals, mask = info.pop("final_obs"), info.pop("_final_obs")
            info |= {self.final: finals, f"_{self.final}": mask}
        return *results, info


def first_rows(steps):
    return {env: rows[:5] for env, rows in by_env(steps).items()}


@pytest.mark.parametrize("declares", [None, "sometimes", *AutoresetMode])
@pytest.mark.parametrize("mode", MODES)
def test_autoreset_comes_before_any_declaration(mode, declares):
    assert first_rows(VectorStepper(Says(mode, declares), n=14, autoreset=mode)) == first_rows(counts())


def test_the_names_and_infos_of_gymnasium_before_1():
    class Old(Says):
        def step(self, actions):
            *results, info = super().step(actions)
            if "final_info" in info:
                masks = zip(info["final_info"]["mask"], info["_final_info"])
                info["final_info"] = np.array([{"mask": mask} if has_ended else None for mask, has_ended in masks])
            return *results, info

    env = Old("same_step", final="final_observation")
    rows = collect(VectorStepper(env, n=12, autoreset=AutoresetMode.SAME_STEP, info_keys=["mask"]))
    assert table(rows) == table(counts()) == table(rows, "mask", "reward", "next_mask", "discount")


class Opaque(VectorWrapper):
    """For all that the stepper knows, it resets its envs in a way of its own."""


class NeverResets(Says):
    def step(self, actions):
        return np.zeros(2, np.float32), np.zeros(2), np.ones(2, bool), np.zeros(2, bool), {}


@pytest.mark.parametrize(
    ("env", "autoreset", "message"),
    [
        (functools.partial(Says, "same_step"), "next_step", "resets in the step that ends an episode"),
        (functools.partial(Says, "same_step", final="final_observation"), "next_step", "resets in the step"),
        (functools.partial(Says, "same_step", final="other"), "next_step", "gave a reward in the step after"),
        (functools.partial(Says, "same_step"), "disabled", "resets in the step that ends an episode"),
        (functools.partial(Says, "next_step"), "same_step", "no 'final_obs'"),
        (functools.partial(Says, "disabled"), "same_step", "no 'final_obs'"),
        (functools.partial(Says, "next_step", "sometimes"), None, "unknown autoreset mode 'sometimes'"),
        (functools.partial(NeverResets, "next_step", "NextStep"), None, "ended an episode in the step after"),
        (lambda: Opaque(gym.make_vec("CartPole-v1", 4)), "disabled", "changed the observations of others"),
        (lambda: SyncVectorEnv([count(2)]), "same_step", "was made to reset in 'next_step' mode"),
        (LikeManiSkill, None, "declares no.*pass autoreset="),
        (LikeManiSkill, "next_step", "resets in the step"),
        (LikeIsaacLab, None, "declares no.*pass autoreset="),
        (LikeIsaacLab, "next_step", "gave a reward"),
        (LikeIsaacLab, "disabled", "changed the observations of others"),
        (Batched, "disabled", "changed the observations of others"),
        (count(2), "same_step", "how a vector env resets"),
    ],
)
def test_a_mode_that_is_unknown_or_contradicted_is_an_error(env, autoreset, message):
    with pytest.raises(ValueError, match=message):
        list(VectorStepper(env, seed=0, n=400, autoreset=autoreset))


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "ALE/Breakout-v5", lambda: gym.wrappers.vector.ClipReward(SyncVectorEnv([count(2)]), 0, 9)]
)
def test_a_stand_in_does_not_hide_the_fillers_of_an_env_whose_mode_is_known(env):
    with pytest.raises(ValueError, match="was made to reset in 'next_step' mode"):
        list(VectorStepper(env, n=1, autoreset="same_step", final_obs="repeat"))


def test_a_vector_env_of_sequences_with_parts_is_refused():
    class Pairs(Count):
        """Two envs' samples look just like one sample's two parts."""

        action_space = gym.spaces.Sequence(gym.spaces.Tuple([gym.spaces.Discrete(9)] * 2), stack=True)

    with pytest.raises(TypeError, match=r"'action', a Sequence of a Dict or a Tuple\. Pass a list"):
        list(VectorStepper(SyncVectorEnv([lambda: Pairs(3)] * 2), n=2))


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_mode_is_never_assumed(mode, monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)  # as ALE leaves it
    with pytest.raises(ValueError, match="autoreset="):
        VectorStepper(Says(mode, final="other"))
    with pytest.raises(ValueError, match="autoreset="):
        list(VectorStepper(lambda: Says(mode, final="other"), n=14))


def test_a_stated_next_step_mode_is_checked():
    with pytest.raises(ValueError, match="gave a reward"):
        list(VectorStepper(Says("same_step", final="other"), n=14, autoreset="next_step"))


def test_a_wrapper_may_shift_the_rewards_of_a_declared_next_step_env():
    env = gym.wrappers.vector.TransformReward(SyncVectorEnv([count(2)]), lambda reward: reward + 10)
    assert collect(VectorStepper(env, n=4, autoreset="next_step")).reward.tolist() == [11, 12] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"autoreset": "SameStep"}, "autoreset must be one of 'next_step', 'same_step', 'disabled'"),
        ({"final_obs": True}, "final_obs must be one of 'repeat'"),
        ({"autoreset": "disabled", "final_obs": "repeat"}, "is for same-step envs"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        VectorStepper("CartPole-v1", **options)


def test_a_simulator_is_no_single_env():
    with pytest.raises(TypeError, match="to VectorStepper"):
        list(single_stepper([LikeIsaacLab], 1))
    with pytest.raises(ValueError, match="cannot be divided among workers"):
        data_loader(VectorStepper(LikeIsaacLab(), autoreset="same_step"), 2)
