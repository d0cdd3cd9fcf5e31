"""Puts a conversation's hint into a request, in the message that holds the task or in the system prompt."""

import asyncio
import base64
import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mempi.errors import TaskTooLongError, first_line, require
from mempi.feedback.ledger import Conversation
from mempi.formats.messages import Message, find_request
from mempi.serving.adviser import Shown
from mempi.serving.apis import Api, Slot
from mempi.serving.desk import Desk, Served
from mempi.serving.marks import Marks, has_signed_thinking, mark, marks_of
from mempi.serving.reading import TaskReader
from mempi.utils.templates import fill
from mempi.utils.text import encodable

log = logging.getLogger(__name__)

OWN_FIELD = "mempi"
STATED = ("task", "observation", "conversation")
MAX_PREAMBLES = 8
SYSTEM_FIELD = "{system}"  # a template that has it is for the system prompt
MESSAGE_TEMPLATE = "Hint: {hint}\n\n{message}"


@dataclass(frozen=True)
class Hinted:
    """What became of a request's hint."""

    verdict: str  # the desk's, or else no-task, skipped or failed
    id: str | None = None
    opened: Conversation | None = None  # the unnamed conversation that this request begins
    continued: Conversation | None = None  # or the one that it continues, as it was before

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


@dataclass(frozen=True)
class _Task:
    """A message that holds a task, and what has followed it."""

    shown: Shown
    slot: Slot
    marks: Marks
    is_answered: bool
    follows_signed_thinking: bool
    add_to_system: Callable[[str, str], None]  # takes a template and a hint

    def add_hint(self, conversation: Conversation) -> None:
        """Writes the conversation's hint, if it has one, just as it was written the first time."""
        if not (conversation.hint and conversation.template):
            return
        if SYSTEM_FIELD in conversation.template:
            self.add_to_system(conversation.template, conversation.hint)
        else:
            self.slot.write(fill(conversation.template, hint=conversation.hint, message=self.slot.text))


class HintAdder:
    """`template` takes the place of the `{message}` or `{system}` in it. The guide has `timeout` seconds."""

    def __init__(self, task_pattern: str | None, template: str, timeout: float) -> None:
        self._reader = TaskReader(task_pattern)
        self._template = template
        self._timeout = timeout

    async def add(self, api: Api, body: dict[str, Any], name: str | None, api_key: str, desk: Desk) -> Hinted:
        """Changes `body` in place. If anything fails, it stays without a hint.

        `name` is the client's for the conversation, and `api_key` is the one that the client sent.
        """
        try:
            stated = _stated(body.get(OWN_FIELD))
            tasks = self._tasks(api, body, stated, api_key)
            if not tasks:
                return NO_TASK
            if name := name or stated.get("conversation"):
                return await self._add_to_named(tasks, name, desk)
            return await self._add_to_unnamed(tasks, desk)
        except Exception as error:
            log.warning("a request goes on without a hint: %s", first_line(error))
            return FAILED

    async def _add_to_named(self, tasks: Sequence[_Task], name: str, desk: Desk) -> Hinted:
        key = mark("name", name)
        conversation = await desk.conversations.named(key)
        if not conversation:
            begun = await self._begin(key, tasks[-1], name, desk)
            # Another of its requests may have been sent on meanwhile.
            conversation = await desk.conversations.named(key) or begun
        await desk.conversations.keep(conversation)
        hinted_before = (task for task in tasks if task.marks.opening == conversation.opening)
        next(hinted_before, tasks[-1]).add_hint(conversation)
        return Hinted(conversation.verdict, conversation.guidance_id)

    async def _add_to_unnamed(self, tasks: Sequence[_Task], desk: Desk) -> Hinted:
        *preambles, task = tasks
        marks = task.marks
        known = None
        if marks.reply:
            known = await desk.conversations.continued_by(marks, needs_same_reply=not task.is_answered)
        if known:
            await desk.conversations.keep(replace(known, history=marks.history))
            task.add_hint(known)
            await _restore_preambles(preambles, known, desk, is_new=False)
            return Hinted(known.verdict, known.guidance_id, continued=known)
        begun = await self._begin(uuid.uuid4().hex, task, None, desk)
        begun = replace(
            begun, client=marks.client, screenshot=marks.screenshot, signature=marks.signature, history=marks.history
        )
        await desk.conversations.keep(begun)
        task.add_hint(begun)
        await _restore_preambles(preambles, begun, desk, is_new=True)
        return Hinted(begun.verdict, begun.guidance_id, opened=None if task.is_answered else begun)

    async def _begin(self, key: str, task: _Task, name: str | None, desk: Desk) -> Conversation:
        """What a conversation gets that the proxy does not know. One that has been answered gets no first hint."""
        served: Served | None = await desk.guidance_of(name) if name else None
        if not served and task.is_answered:
            return Conversation(key, SKIPPED.verdict)
        try:
            async with asyncio.timeout(self._timeout):
                # Behind a queue that is later than half the time, it would most likely time out anyway.
                served = served or await desk.serve(task.shown, name, max_delay=self._timeout / 2)
        except Exception as error:
            log.warning("a conversation goes on without a hint: %s", _cause(error))
            return Conversation(key, FAILED.verdict, opening=task.marks.opening)
        # Such thinking would be refused under another system prompt.
        must_use_message = task.follows_signed_thinking and SYSTEM_FIELD in self._template
        template = MESSAGE_TEMPLATE if must_use_message else self._template
        return Conversation(key, served.verdict, served.id, served.text, template, opening=task.marks.opening)

    def _tasks(self, api: Api, body: dict[str, Any], stated: Mapping[str, str], api_key: str) -> list[_Task]:
        """The request's task, last. Before it come instructions that passed for the task until they got their "OK"."""
        messages = api.messages(body)
        current = self._find(api, body, messages, stated)
        if not current:
            return []
        replies = [place for place in range(current.place) if messages[place].role == "assistant"]
        earlier = (self._find(api, body, messages[:place], stated) for place in replies[:MAX_PREAMBLES])
        by_place = {task.place: task for task in [*earlier, current] if task}
        items = api.items(body)
        add_to_system = partial(api.add_to_system, body)
        tasks = []
        for place, task in by_place.items():
            marks = marks_of(body, api_key, items, messages, place, task.shown)
            is_answered = _is_answered(messages[place:]) or bool(marks.signature)
            follows_signed = has_signed_thinking(items[: messages[place].index])
            tasks.append(_Task(task.shown, task.slot, marks, is_answered, follows_signed, add_to_system))
        return tasks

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


async def _restore_preambles(preambles: Sequence[_Task], conversation: Conversation, desk: Desk, is_new: bool) -> None:
    """Writes again the hints that instructions got while they passed for the task."""
    for preamble in preambles:
        key = mark("preamble", conversation.key, preamble.marks.opening)
        if not is_new:
            earlier = await desk.conversations.named(key)
        elif earlier := await desk.conversations.continued_by(preamble.marks, needs_same_reply=True):
            await desk.conversations.keep(replace(earlier, history=preamble.marks.history))
        if earlier:
            preamble.add_hint(earlier)
            # Many conversations have the same instructions and the same "OK", so the match is made only once.
            pinned = Conversation(key, earlier.verdict, earlier.guidance_id, earlier.hint, earlier.template)
            await desk.conversations.keep(pinned)


def _cause(error: Exception) -> str:
    """Why the guide gave no answer, in words for the log, which must not quote a user."""
    if isinstance(error, TimeoutError):
        return "the guide took over proxy.guide_timeout"
    if isinstance(error, TaskTooLongError):
        return "the task is too long for the guide's max_prompt_tokens"
    return first_line(error)


def _is_answered(from_task_on: Sequence[Message]) -> bool:
    """An assistant's text at the very end may be only the start of its reply, which the client has written."""
    *earlier, last = from_task_on
    return bool(last.calls) or any(message.role == "assistant" for message in earlier)


def _screenshot(message: Message) -> bytes | None:
    """The first inline image. Other addresses are never fetched."""
    inline = (url.partition(",")[2] for url in message.images if url.startswith("data:"))
    return next(map(base64.b64decode, inline), None)
