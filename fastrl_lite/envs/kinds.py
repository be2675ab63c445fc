"""Telling the kinds of env apart by their interfaces, and explaining the errors of envs for the old Gym API."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeGuard

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from fastrl_lite.data.tree import Tree

ByAgent = Mapping[Hashable, Tree]
Turn = tuple[Tree, float, bool, bool, Mapping[str, Any]]  # observation, reward, terminated, truncated, info
_TURNS_AS_PARALLEL = "turn_based_aec_to_parallel_wrapper"  # a class of PettingZoo
_CHECKERS = ("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "ClipOutOfBoundsWrapper", "TerminateIllegalWrapper")


class Game(Protocol):
    """A parallel env of PettingZoo."""

    possible_agents: Sequence[Hashable]
    agents: Sequence[Hashable]  # those that act in the next step

    @property
    def unwrapped(self) -> object: ...

    def observation_space(self, agent: Hashable) -> gym.Space: ...

    def action_space(self, agent: Hashable) -> gym.Space: ...

    def reset(self, seed: int | None = None) -> tuple[ByAgent, ByAgent]: ...

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]: ...

    def state(self) -> np.ndarray: ...

    def close(self) -> None: ...


class TurnBasedGame(Protocol):
    """What stepping needs of an AEC env of PettingZoo. Its agents and spaces are as those of a `Game`."""

    agents: Sequence[Hashable]
    agent_selection: Hashable
    rewards: ByAgent  # of the last move
    _cumulative_rewards: ByAgent  # since each agent's own last move

    def last(self) -> Turn: ...

    def observe(self, agent: Hashable) -> Tree: ...

    def step(self, action: Tree) -> None: ...

    def state(self) -> np.ndarray: ...


GymEnv = gym.Env | gym.vector.VectorEnv
AnyEnv = GymEnv | Game


def is_env(value: object) -> TypeGuard[AnyEnv]:
    return isinstance(value, GymEnv) or is_game(value)


def is_game(value: object) -> TypeGuard[Game]:
    """Whether it has one of PettingZoo's interfaces: parallel or turn-based."""
    has_methods = all(callable(getattr(type(value), name, None)) for name in ("observation_space", "step"))
    return has_methods and not isinstance(value, GymEnv)


def list_wrappers(env: Any) -> list[Any]:
    """The Gymnasium wrappers around an env or a vector env, outermost first."""
    return [env, *list_wrappers(env.env)] if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else []


def list_agents(game: Game) -> list[Hashable]:
    agents = list(getattr(game, "possible_agents", ()))
    if not agents:
        raise ValueError(f"{game} has no possible_agents, by which agents are numbered: set it to all that can appear")
    return agents


def is_turn_based(env: object) -> bool:
    return hasattr(type(env), "agent_iter")


def unwrap_turns(env: AnyEnv) -> AnyEnv:
    """The game inside `turn_based_aec_to_parallel`, whose rows would have actions that the game ignored."""
    return vars(env)["aec_env"] if type(env).__name__ == _TURNS_AS_PARALLEL else env


def skip_checkers(game: TurnBasedGame) -> TurnBasedGame:
    """The game inside PettingZoo's checking wrappers. They only forward its attributes, and that is slow."""
    kind = type(game)
    is_checker = kind.__name__ in _CHECKERS and kind.__module__.startswith("pettingzoo.")
    return skip_checkers(vars(game)["env"]) if is_checker else game


def read_turn(game: TurnBasedGame, inner: Any, agent: Hashable) -> Turn:
    """What `game.last()` gives, where `inner` is `skip_checkers(game)` and `agent` is the selected one."""
    if inner is game:
        return game.last()
    observation, reward = game.observe(agent), inner._cumulative_rewards[agent]  # noqa: SLF001
    return observation, reward, inner.terminations[agent], inner.truncations[agent], inner.infos[agent]


def refuse_wrapped_turns(game: object) -> None:
    """Raise if `turn_based_aec_to_parallel` is still there, under another wrapper or as a base class."""
    if any(kind.__name__ == _TURNS_AS_PARALLEL for kind in type(game).__mro__):
        raise TypeError(
            "envs holds a game with a wrapper around turn_based_aec_to_parallel, which ignores the actions of agents "
            "that wait for their turn. Pass the turn-based (AEC) game itself, with wrappers for that kind of game."
        )
    for inner in map(getattr(game, "__dict__", {}).get, ("env", "aec_env", "par_env")):
        if inner is not None:
            refuse_wrapped_turns(inner)


def is_simulator(env: object) -> TypeGuard[gym.Env]:
    """Whether it is a `gym.Env` by its class and many envs by its spaces, as those of Isaac Lab and ManiSkill are."""
    if not isinstance(env, gym.Env):
        return False
    inner = env.unwrapped
    if not all(hasattr(inner, name) for name in ("num_envs", "single_observation_space", "single_action_space")):
        return False
    single, count = env.get_wrapper_attr("single_observation_space"), env.get_wrapper_attr("num_envs")
    return bool(getattr(inner, "is_vector_env", False)) or env.observation_space == batch_space(single, count)


# As Python says it, and as Cython does.
_OLD_STEP = re.compile(r"not enough values to unpack \(expected 5, got 4\)|need more than 4 values to unpack")
_OLD_RESET = re.compile(
    r"values to unpack \(expected 2\b|cannot unpack non-iterable|iteration over a 0-d"
    r"|reset\(\) got an unexpected keyword argument '(seed|options)'"
)
_ADVICE = "Update it, or wrap an env of the old Gym API in shimmy.GymV21CompatibilityV0."


def explain_old_step(env: object, error: Exception) -> None:
    """Raise a clearer error, if this one came from a `step` that returned four values."""
    if _OLD_STEP.search(str(error)):
        raise ValueError(
            f"the step of {env} seems to return four values, but must return "
            f"(observation, reward, terminated, truncated, info). {_ADVICE}"
        ) from error


def explain_old_reset(env: object, error: Exception) -> None:
    """Raise a clearer error, if this one came from a `reset` that takes no seed or returns no info."""
    if _OLD_RESET.search(str(error)):
        raise old_reset_error(env) from error


def old_reset_error(env: object) -> ValueError:
    return ValueError(f"the reset of {env} must take seed and options, and return (observation, info). {_ADVICE}")
