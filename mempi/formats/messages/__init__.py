"""One form for the conversations of every API and log. Logs, `RolloutResult.messages` and the proxy all use it."""

from mempi.formats.messages.dialogue import Dialogue, find_request, read_dialogue
from mempi.formats.messages.formats import read_messages
from mempi.formats.messages.message import Message, ToolResult

__all__ = ["Dialogue", "Message", "ToolResult", "find_request", "read_dialogue", "read_messages"]
