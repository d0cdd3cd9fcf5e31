"""Where the requests of each API keep their conversation, and where a message keeps its text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mempi.errors import require

TEXT_PARTS = ("text", "input_text")


@dataclass(frozen=True)
class Slot:
    """A place in a request that holds text."""

    holder: dict[str, Any]
    field: str

    @property
    def text(self) -> str:
        """What it holds now."""
        return str(self.holder[self.field])

    def write(self, text: str) -> None:
        """Changes the request in place."""
        self.holder[self.field] = text


@dataclass(frozen=True)
class Api:
    """The names of a request's fields."""

    turns: str
    instructions: str | None = None  # a system prompt that stands beside the turns
    stores_turns: bool = False  # the upstream can keep earlier turns, which the client then does not send again

    def items(self, body: Mapping[str, Any]) -> str | list[Any]:
        """The request's raw turns."""
        items = body.get(self.turns) or []
        require(isinstance(items, str | list), f"the request's {self.turns} must be a list")
        return items

    def slots(self, body: dict[str, Any], index: int) -> list[Slot]:
        """The texts of the turn at `index`, without those within tool results."""
        if isinstance(body[self.turns], str):
            return [Slot(body, self.turns)]
        item = body[self.turns][index]
        content = item.get("content")
        if isinstance(content, str):
            return [Slot(item, "content")]
        parts = [part for part in content or () if isinstance(part, dict) and part.get("type") in TEXT_PARTS]
        return [Slot(part, "text") for part in parts if isinstance(part.get("text"), str)]


# By their routes under /v1.
APIS = {
    "chat/completions": Api("messages"),
    "responses": Api("input", "instructions", stores_turns=True),
    "messages": Api("messages", "system"),
}
