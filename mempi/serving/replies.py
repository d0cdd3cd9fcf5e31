"""Reads the upstream's reply as it passes, whole or streamed, to learn what the client will send back."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mempi.utils.files import json_object

MAX_READ_BYTES = 2**25


class Reply:
    """A reply so far. Each API has a subclass, which knows where its bodies and events keep the assistant's turn."""

    def __init__(self, is_stream: bool) -> None:
        self.id: str | None = None  # by which a later request can follow it up
        self.turns: list[Any] = []  # as a later request would hold them
        self.is_complete = False
        self._is_stream = is_stream
        self._unread = bytearray()
        self._size = 0

    def feed(self, chunk: bytes) -> None:
        """Takes the next bytes."""
        self._size += len(chunk)
        if self._size > MAX_READ_BYTES:
            return
        self._unread += chunk
        if self._is_stream and b"\n" in chunk:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                self._read(line.removeprefix(b"data:"))

    def end(self) -> None:
        """Reads what is left, once no more bytes will come."""
        self._read(self._unread.removeprefix(b"data:"))
        self._unread = bytearray()
        self.is_complete = True

    def _read(self, text: bytearray) -> None:
        read = self._read_event if self._is_stream else self._read_body
        # A reply in an unknown shape must still reach the client.
        with suppress(AttributeError, LookupError, TypeError):
            if parsed := json_object(bytes(text)):
                read(parsed)

    def _read_body(self, body: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _read_event(self, event: Mapping[str, Any]) -> None:
        raise NotImplementedError


class ChatReply(Reply):
    """The first choice of a chat completion."""

    def _read_body(self, body: Mapping[str, Any]) -> None:
        self.turns = [{**body["choices"][0]["message"], "role": "assistant"}]

    def _read_event(self, event: Mapping[str, Any]) -> None:
        choice = event["choices"][0]
        if choice.get("index"):
            return
        self.turns = self.turns or [{"role": "assistant", "content": "", "tool_calls": []}]
        delta = choice.get("delta") or {}
        self.turns[0]["content"] += delta.get("content") or ""
        # A call's first part has its id and name. Its arguments are not needed to recognise it.
        calls = delta.get("tool_calls") or ()
        self.turns[0]["tool_calls"] += [call for call in calls if (call.get("function") or {}).get("name")]
        self.is_complete |= bool(choice.get("finish_reason"))


class ResponsesReply(Reply):
    """A reply of the Responses API."""

    def _read_body(self, body: Mapping[str, Any]) -> None:
        self.id = body.get("id")
        self.turns = list(body.get("output") or self.turns)

    def _read_event(self, event: Mapping[str, Any]) -> None:
        if event.get("type") == "response.output_item.done":
            self.turns.append(event["item"])
        elif "response" in event:
            self._read_body(event["response"])
            self.is_complete |= event.get("type") in ("response.completed", "response.incomplete")


class MessagesReply(Reply):
    """A reply of Anthropic's Messages API."""

    def _read_body(self, body: Mapping[str, Any]) -> None:
        self.turns = [{"role": "assistant", "content": body["content"]}]

    def _read_event(self, event: Mapping[str, Any]) -> None:
        self.turns = self.turns or [{"role": "assistant", "content": []}]
        blocks = self.turns[0]["content"]
        match event["type"]:
            case "content_block_start":
                blocks.append(event["content_block"])
            case "content_block_delta":
                block = blocks[event["index"]]
                for field in ("text", "signature"):
                    if field in event["delta"]:
                        block[field] = (block.get(field) or "") + event["delta"][field]
            case "message_delta" | "message_stop":
                self.is_complete = True
