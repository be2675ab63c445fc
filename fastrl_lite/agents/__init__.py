"""Agents: what chooses the actions."""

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
    "AgentBase",
    "AgentHead",
    "ArgMaxer",
    "EpsilonSelector",
    "Normalizer",
    "SimpleModelRunner",
    "StepFieldSelector",
    "SyncedPolicy",
]
