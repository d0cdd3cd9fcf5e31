"""The one form of a message, whichever API it was written for."""

from dataclasses import dataclass
from typing import Literal

from mempi.types import ToolCall

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolResult:
    """What a tool call returned."""

    call_id: str  # empty where the format has no ids, and then it answers the earliest call that is still open
    text: str
    error: bool = False  # the format says that the call failed


@dataclass(frozen=True)
class Message:
    """One turn. Tool results always have the role `tool`, even where the API sends them as the user's."""

    role: Role
    text: str = ""  # the text parts, a line break between them; without reasoning parts or injected context
    calls: tuple[ToolCall, ...] = ()
    results: tuple[ToolResult, ...] = ()
    images: tuple[str, ...] = ()  # URLs; an inline image is a `data:` URL
    index: int = 0  # of the raw item that it came from; an item may give several messages, or none


@dataclass(frozen=True)
class Unread:
    """Something in a message that was not understood, and that may hold a call or a reply."""

    what: Literal["role", "item", "part", "field"]
    name: str  # the role, the type of the item or the part, or the field's name

    def __str__(self) -> str:
        noun = {"role": "role", "item": "type", "part": "part of the type", "field": "field"}[self.what]
        return f"the {noun} {self.name[:40]!r}"
