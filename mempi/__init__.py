"""Mem-π guides: small models that decide whether to give a frozen agent a hint, and write it."""

from typing import TYPE_CHECKING

from mempi.agents.base import BaseAgent
from mempi.errors import MempiError
from mempi.memory.base import BaseMemory
from mempi.rollout.base import Rollout
from mempi.rollout.suite import BaseSuite
from mempi.types import (
    Action,
    Advantages,
    Agent,
    Bank,
    Context,
    Entry,
    Episode,
    GroupAdvantage,
    Guidance,
    Hint,
    Hinter,
    LanguageModel,
    Memory,
    Observation,
    Reply,
    Request,
    Reward,
    RolloutFunction,
    RolloutResult,
    Step,
    StepCallback,
    Suite,
    Task,
    TokenAdvantage,
    ToolCall,
    Turn,
)
from mempi.utils.imports import lazy_exports

if TYPE_CHECKING:
    from mempi.episodes.records import EpisodeRow
    from mempi.guide.guide import Guide
    from mempi.rollout.training_rollouts import TrainingRollouts
    from mempi.runtime.run_episodes import read_episodes

__version__ = "0.3.0"
__all__ = [
    "Action",
    "Advantages",
    "Agent",
    "Bank",
    "BaseAgent",
    "BaseMemory",
    "BaseSuite",
    "Context",
    "Entry",
    "Episode",
    "EpisodeRow",
    "GroupAdvantage",
    "Guidance",
    "Guide",
    "Hint",
    "Hinter",
    "LanguageModel",
    "Memory",
    "MempiError",
    "Observation",
    "Reply",
    "Request",
    "Reward",
    "Rollout",
    "RolloutFunction",
    "RolloutResult",
    "Step",
    "StepCallback",
    "Suite",
    "Task",
    "TokenAdvantage",
    "ToolCall",
    "TrainingRollouts",
    "Turn",
    "read_episodes",
]


# Loaded on first use: the commands check their config before they import torch, and environment workers may lack both
# torch and mempi's other dependencies.
__getattr__ = lazy_exports(
    __name__,
    {
        "EpisodeRow": "mempi.episodes.records",
        "read_episodes": "mempi.runtime.run_episodes",
        "Guide": "mempi.guide.guide",
        "TrainingRollouts": "mempi.rollout.training_rollouts",
    },
)
