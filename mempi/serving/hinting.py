"""Puts a conversation's hint into a request, in the message that holds the task."""

import asyncio
import base64
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mempi.conversations import Message, find_request, read_messages
from mempi.errors import MempiError, first_line, require
from mempi.serving.adviser import Shown
from mempi.serving.apis import Api, Slot
from mempi.serving.desk import Desk
from mempi.serving.reading import TaskReader
from mempi.utils.seeding import digest
from mempi.utils.templates import check_template, fill
from mempi.utils.text import encodable

log = logging.getLogger(__name__)

OWN_FIELD = "mempi"
STATED = ("task", "observation", "conversation")


@dataclass(frozen=True)
class Hinted:
    """What became of a request's hint."""

    verdict: str  # the desk's, or else no-task, skipped or failed
    id: str | None = None

    @property
    def headers(self) -> dict[str, str]:
        """How the client is told."""
        return {"x-mempi-hint": self.verdict, **({"x-mempi-guidance-id": self.id} if self.id else {})}


NO_TASK = Hinted("no-task")
SKIPPED = Hinted("skipped")
FAILED = Hinted("failed")


@dataclass(frozen=True)
class _Found:
    """The message to advise."""

    place: int  # among the conversation's messages
    shown: Shown
    slot: Slot


class HintAdder:
    """`template` takes the place of the message's text. The guide has `timeout` seconds."""

    def __init__(self, task_pattern: str | None, template: str, timeout: float) -> None:
        check_template("proxy.template", template, ["hint", "message"])
        self._reader = TaskReader(task_pattern)
        self._template = template
        self._timeout = timeout

    async def add(self, api: Api, body: dict[str, Any], name: str | None, follows: str | None, desk: Desk) -> Hinted:
        """Changes `body` in place. If anything fails, it stays without a hint.

        `name` is the client's for the conversation, and `follows` names the earlier turns that the upstream keeps.
        """
        try:
            stated = _stated(body.get(OWN_FIELD))
            messages = list(_messages(api, body))
            found = self._find(api, body, messages, stated)
            if not found:
                return NO_TASK
            name = name or stated.get("conversation")
            earlier = [(each.role, each.text) for each in messages[: found.place]]
            # An assistant's turn at the very end is only the start of its reply.
            is_answered = any(each.role == "assistant" for each in messages[found.place : -1])
            async with asyncio.timeout(self._timeout):
                served = await desk.serve(
                    found.shown,
                    conversation=name or digest(follows, earlier, found.shown),
                    opening=not (name or is_answered),
                    max_delay=self._timeout / 2,  # behind a later queue, it would most likely time out anyway
                )
        except Exception as error:
            cause = "the guide took over proxy.guide_timeout" if isinstance(error, TimeoutError) else first_line(error)
            log.warning("a request goes on without a hint: %s", cause)
            return FAILED
        if served.text:
            found.slot.write(fill(self._template, hint=served.text, message=found.slot.text))
        return Hinted(served.verdict, served.id)

    def _find(
        self, api: Api, body: dict[str, Any], messages: Sequence[Message], stated: Mapping[str, str]
    ) -> _Found | None:
        """The user's request, as in a log. A pattern that finds no task there is tried on the later messages."""
        system = next((each.text for each in messages if each.role == "system"), "")
        start = _place_of_request(messages)
        if start == len(messages) and stated.get("task"):
            start = 0
        for place, message in enumerate(messages[start:], start):
            slots = api.slots(body, message.index) if message.role == "user" else []
            if not slots:
                continue
            if stated.get("task"):
                read: tuple[str, str] | None = stated["task"], stated.get("observation", "")
            else:
                read = self._reader.read(message.text, [slot.text for slot in slots], system)
            if read:
                task, observation = read
                shown = encodable(task), encodable(observation), _screenshot(message)
                line = task.strip().partition("\n")[0]
                return _Found(place, shown, next((slot for slot in slots if line in slot.text), slots[0]))
        return None


def _place_of_request(messages: Sequence[Message]) -> int:
    """Past the end if the user has only greeted. The conversation is not over, so a turn to come is added."""
    going_on = [*messages, Message("user", "…", index=-1)]
    return going_on.index(find_request(going_on) or going_on[-1])


def _stated(field: Any) -> dict[str, str]:
    """What the client says in mempi's own field of the request."""
    given = {name: value for name, value in field.items() if value is not None} if isinstance(field, dict) else {}
    is_valid = isinstance(field, dict | None) and all(isinstance(given.get(name, ""), str) for name in STATED)
    require(is_valid, f"the request's field {OWN_FIELD} must be an object whose {', '.join(STATED)} are text")
    return given


def _messages(api: Api, body: Mapping[str, Any]) -> Iterator[Message]:
    if api.instructions and body.get(api.instructions):
        yield from read_messages([{"role": "system", "content": body[api.instructions]}])
    items = api.items(body)
    for index, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        with suppress(MempiError):  # an item that only the upstream understands must not cost the hint
            yield from (replace(message, index=index) for message in read_messages([item]))


def _screenshot(message: Message) -> bytes | None:
    """The first inline image. Other addresses are never fetched."""
    inline = (url.partition(",")[2] for url in message.images if url.startswith("data:"))
    return next(map(base64.b64decode, inline), None)
