"""Mem-π guides: small models that decide whether to give a frozen agent a hint, and write it."""

from typing import TYPE_CHECKING, Any

from mempi.errors import MempiError
from mempi.types import (
    Action,
    Agent,
    Context,
    Episode,
    Guidance,
    LanguageModel,
    Memory,
    Observation,
    Reply,
    Step,
    Suite,
    Task,
    ToolCall,
    Turn,
)

if TYPE_CHECKING:
    from mempi.guide.guide import Guide

__version__ = "0.3.0"
__all__ = [
    "Action",
    "Agent",
    "Context",
    "Episode",
    "Guidance",
    "Guide",
    "LanguageModel",
    "Memory",
    "MempiError",
    "Observation",
    "Reply",
    "Step",
    "Suite",
    "Task",
    "ToolCall",
    "Turn",
]


def __getattr__(name: str) -> Any:
    # Guide pulls in torch, which the commands must not load before their config is checked.
    if name == "Guide":
        from mempi.guide.guide import Guide

        return Guide
    raise AttributeError(f"module 'mempi' has no attribute {name!r}")
