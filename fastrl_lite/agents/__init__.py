"""Agents: what chooses the actions."""

from fastrl_lite.agents.exploration import ActionClip, NormalExploration, OrnsteinUhlenbeck
from fastrl_lite.agents.normalizer import Normalizer
from fastrl_lite.agents.pipes import (
    AgentBase,
    AgentHead,
    ArgMaxer,
    EpsilonSelector,
    SimpleModelRunner,
    StepFieldSelector,
)
from fastrl_lite.agents.synced import SyncedPolicy

__all__ = [
    "ActionClip",
    "AgentBase",
    "AgentHead",
    "ArgMaxer",
    "EpsilonSelector",
    "NormalExploration",
    "Normalizer",
    "OrnsteinUhlenbeck",
    "SimpleModelRunner",
    "StepFieldSelector",
    "SyncedPolicy",
]
