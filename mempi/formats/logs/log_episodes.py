"""From a record to the conversations in it, with every message accounted for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

from mempi.errors import MempiError
from mempi.formats.logs.left_out import WAY_OUT, MisreadingError
from mempi.formats.logs.log_records import Record
from mempi.formats.logs.log_shapes import system_prompt_in
from mempi.formats.logs.outcomes import StatedOutcome
from mempi.formats.messages import Dialogue, Message, read_dialogue, read_messages
from mempi.formats.messages.dialogue import split_at_resets
from mempi.formats.messages.formats import UnknownShapeError
from mempi.formats.messages.message import Unread


@dataclass(eq=False)
class Conversation:
    """A logged conversation, on its way to being an episode."""

    record: Record
    file: str
    messages: list[Message]
    prompt_length: int  # how many of the messages came before the record's reply
    outcome: StatedOutcome | None = None
    is_last: bool = True  # of its record's conversations, so the record's outcome is its own

    @property
    def stated_task(self) -> str:
        """The record's own words for the task, if it has any."""
        return self.record.task.strip() if isinstance(self.record.task, str) else ""

    @cached_property
    def dialogue(self) -> Dialogue:
        """Its request and its steps."""
        return read_dialogue(self.messages, self.stated_task)

    @property
    def request(self) -> str:
        """What the user asked for, or nothing."""
        return self.dialogue.request.text if self.dialogue.request else ""


def conversations_in(record: Record, file: str, read_as: Mapping[str, str]) -> Iterator[Conversation]:
    """The record's conversation, or several if the user cleared the context. Raises if any of it would be lost."""
    prompt = [*read_messages(system_prompt_in(record.whole)), *_accounted(record.where, record.messages, read_as)]
    messages = [*prompt, *_reply_to(prompt, record, read_as)]
    _require_no_other_replies(record, messages)
    *earlier, last = split_at_resets(messages)
    for turns in earlier:
        yield Conversation(record, file, turns, len(turns), is_last=False)
    yield Conversation(record, file, last, len(last) - (len(messages) - len(prompt)))


def require_calls_of_results(conversation: Conversation) -> None:
    """A result that answers no call shows that the call was not understood."""
    if unmatched := conversation.dialogue.unmatched:
        raise MisreadingError(
            f"{conversation.record.where}: message {unmatched[0] + 1} is the result of a call that mempi does not "
            f"find before it. collect.fields.messages can reshape the messages, or filter them. {WAY_OUT}"
        )


def actions_of(messages: Sequence[Message]) -> set[str]:
    """The tools that the assistant calls in these messages, and its replies that have no call."""
    actions = set()
    for message in messages:
        if message.role == "assistant":
            actions |= {f"{call.name} {call.id}" for call in message.calls} or {"".join(message.text.split())}
    return actions - {""}


def _accounted(where: str, items: Sequence[Any], read_as: Mapping[str, str]) -> list[Message]:
    def stop(index: int, unread: Unread) -> NoReturn:
        choices = "system, user, assistant, tool or ignore" if unread.what in ("role", "item") else "ignore"
        key = re.sub(r"\W", "_", unread.name[:200])
        raise MisreadingError(
            f"{where}: message {index + 1} has {unread}, which mempi does not understand, so a call or a reply could "
            f"be lost. Set +collect.read_as.{key} to {choices}. {WAY_OUT}"
        )

    try:
        return read_messages(items, read_as, stop)
    except UnknownShapeError as error:
        raise MisreadingError(f"{where}: {error}. collect.fields.messages can reshape it. {WAY_OUT}") from error


def _reply_to(prompt: Sequence[Message], record: Record, read_as: Mapping[str, str]) -> list[Message]:
    """The messages of the record's reply, but for those that its prompt has already."""
    if not record.reply:
        return []
    is_answered = bool(prompt) and prompt[-1].role == "assistant"
    if isinstance(record.reply, str):
        items = [] if is_answered else [{"role": "assistant", "content": record.reply}]
    else:
        items = record.reply
    reply = _accounted(f"{record.where}, in its reply", items, read_as)
    turns = [_words_of(message) for message in prompt if message.role != "system"]
    repeated = [_words_of(message) for message in reply if message.role != "system"]
    if is_answered and actions_of(reply) <= actions_of(prompt):
        return []
    if turns and repeated[: len(turns)] == turns:  # it is the whole conversation again
        reply = [message for message in reply if message.role != "system"][len(turns) :]
    return [replace(message, index=len(record.messages) + message.index) for message in reply]


def _words_of(message: Message) -> Message:
    return replace(message, index=0)


def _require_no_other_replies(record: Record, messages: Sequence[Message]) -> None:
    if not record.other_replies:
        return
    known = actions_of(messages)
    for held in record.other_replies:
        try:
            others = actions_of(read_messages(held.items, on_unread=lambda *_: None))
        except MempiError:
            continue
        if others - known:
            path = record.messages_path
            raise MisreadingError(
                f"{record.where}: {held.expression} holds replies or calls that {path} lacks. If they belong to the "
                f"episode, set \"collect.fields.messages='[{path}, {held.expression}][]'\", and if not, "
                f"collect.fields.messages={path}"
            )
