"""Where the requests of each API keep their conversation, and where a message keeps its text."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from mempi.errors import MempiError, require
from mempi.formats.messages import Message, read_messages
from mempi.serving.replies import ChatReply, MessagesReply, Reply, ResponsesReply
from mempi.utils.templates import fill

TEXT_PARTS = ("text", "input_text")
SYSTEM_ROLES = ("system", "developer")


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
    """The names of a request's fields, and the reader of its reply."""

    turns: str
    reply: type[Reply]
    instructions: str | None = None  # a system prompt that stands beside the turns
    stores_turns: bool = False  # the upstream can keep earlier turns, which the client then does not send again

    def items(self, body: Mapping[str, Any]) -> list[Any]:
        """The request's raw turns."""
        items = body.get(self.turns) or []
        require(isinstance(items, str | list), f"the request's {self.turns} must be a list")
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    def messages(self, body: Mapping[str, Any]) -> list[Message]:
        """The request's system prompt and turns."""
        instructions = body.get(self.instructions) if self.instructions else None
        system = read_messages([{"role": "system", "content": instructions}]) if instructions else []
        return [*system, *readable_messages(self.items(body))]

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

    def add_to_system(self, body: dict[str, Any], template: str, hint: str) -> None:
        """Writes the hint into the request's system prompt, which is made if there is none."""
        holder, field = self._system_prompt(body)
        system = holder.get(field)
        alone = fill(template, hint=hint, system="").strip()
        if not system:
            holder[field] = alone
        elif isinstance(system, str):
            holder[field] = fill(template, hint=hint, system=system)
        else:  # a part of its own, so that the upstream's cache of the client's parts still serves
            part = {"type": "input_text" if self.stores_turns else "text", "text": alone}
            comes_first = template.index("{hint}") < template.index("{system}")
            holder[field] = [part, *system] if comes_first else [*system, part]

    def _system_prompt(self, body: dict[str, Any]) -> tuple[dict[str, Any], str]:
        """The object and the field that hold the end of the system prompt."""
        # Where the upstream stores the turns, it forgets `instructions`, and so would lose the hint after one turn.
        if self.instructions and not self.stores_turns:
            return body, self.instructions
        turns = body[self.turns] = self.items(body)
        leading = list(takewhile(lambda turn: isinstance(turn, dict) and turn.get("role") in SYSTEM_ROLES, turns))
        if not leading:
            leading = [{"role": "system"}]
            turns.insert(0, leading[0])
        return leading[-1], "content"


def readable_messages(items: Sequence[Any]) -> list[Message]:
    """The messages of raw turns. An item that only the upstream understands is left out, and costs no hint."""
    messages = []
    for index, item in enumerate(items):
        with suppress(MempiError):
            messages += [replace(message, index=index) for message in read_messages([item])]
    return messages


# By their routes under /v1.
APIS = {
    "chat/completions": Api("messages", ChatReply),
    "responses": Api("input", ResponsesReply, "instructions", stores_turns=True),
    "messages": Api("messages", MessagesReply, "system"),
}
