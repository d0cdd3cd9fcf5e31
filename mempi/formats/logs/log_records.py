"""From the JSON values of a log to one record for each episode or request, however the file arranges them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mempi.errors import MempiError, first_line
from mempi.formats.logs.left_out import WAY_OUT, LeftOut, MisreadingError
from mempi.formats.logs.log_fields import HOLDER_NAMES, FieldMapping, Fields
from mempi.formats.logs.log_shapes import (
    REPLY_NAMES,
    Held,
    messages_within,
    prompt_in,
    records_within,
    reply_in,
)
from mempi.formats.logs.span_exports import holds_spans
from mempi.formats.logs.spans import span_records
from mempi.formats.messages.formats import role_of
from mempi.formats.messages.parts import has_shape_of_call, kind_of
from mempi.formats.messages.wrappers import first_of, listed_messages, speaker_of, unpacked_whole
from mempi.formats.tables.tables import MAX_DEPTH, is_shallow, keyed

STATED_PARTS = ("task", "task_id", "success", "reward", "status")
# Unlike a task's id or a run's, these are never shared by two tries.
CONVERSATION_IDS = ("conversation_id", "session_id", "sessionid", "thread_id", "episode_id", "trace_id", "traceid")
_NAMED_FOR_ACTION = re.compile(r"tool|call|action|command|exec")

Placed = tuple[str, dict[str, Any]]


class NotALogError(MempiError):
    """The file is sound, and holds nothing to learn from. In a folder, it is skipped."""


@dataclass(frozen=True)
class Record:
    """The parts of one record. Each is None where the record has no such part."""

    where: str
    whole: dict[str, Any]
    messages: Any = None
    task: Any = None
    task_id: Any = None
    success: Any = None
    reward: Any = None
    status: Any = None
    reply: list[Any] | str | None = None  # the answer to the messages, where the record keeps that apart
    is_request: bool = False  # it has a place for such an answer, so other records may continue its conversation
    conversation: Any = None  # the id that those would share
    messages_path: str = "messages"  # in JMESPath
    other_replies: tuple[Held, ...] = ()  # further fields in which the assistant speaks


class RecordReader:
    """Finds the records among JSON values. A bad one is counted in `left_out`."""

    def __init__(self, mapping: FieldMapping, left_out: LeftOut) -> None:
        self._mapping = mapping
        self._left_out = left_out

    def records(self, source: str, values: Iterable[tuple[str, Any]]) -> Iterator[Record]:
        """The records of one file, from each of its JSON values after that value's place."""
        lines: list[Placed] = []
        for place, value in values:
            value = unpacked_whole(value) if isinstance(value, str) else value
            if isinstance(value, list):
                yield from self._of_list(source, place, value)
            else:
                lines += self._objects([(f"{source}, {place}", value)])
        yield from self._of_objects(source, lines)

    def _of_list(self, source: str, place: str, values: list[Any]) -> Iterator[Record]:
        """A list holds records, or the messages of one conversation, or such lists."""
        values = [unpacked_whole(value) if isinstance(value, str) else value for value in values]
        prefix = source if place == "line 1" else f"{source}, {place}"
        if values and all(isinstance(value, list) for value in values):
            for number, inner in enumerate(values, 1):
                yield from self._of_list(prefix, f"list {number}", inner)
        elif values and not any(isinstance(value, dict) for value in values):
            self._left_out.add(f"{source}, {place}: expected a JSON object")
        else:
            items = ((f"{prefix}, item {number}", value) for number, value in enumerate(values, 1))
            yield from self._of_objects(source, self._objects(items))

    def _objects(self, values: Iterable[tuple[str, Any]]) -> list[Placed]:
        objects = []
        for where, value in values:
            if not isinstance(value, dict):
                self._left_out.add(f"{where}: expected a JSON object")
            elif not is_shallow(value):
                self._left_out.add(f"{where}: nested too deeply; the limit is {MAX_DEPTH} levels")
            else:
                objects.append((where, _in_any_case(value)))
        return objects

    def _of_objects(self, source: str, objects: Sequence[Placed]) -> Iterator[Record]:
        if exports := [whole for _, whole in objects if holds_spans(whole)]:
            for where, call in _calls_in_spans(source, exports, self._left_out):
                with self._left_out.if_bad(where):
                    # A span's other attributes repeat its messages, or those of the whole run.
                    yield replace(self._record(where, call, self._mapping.fields_for(call)), other_replies=())
            return
        recognised = [(where, whole, self._mapping.fields_for(whole)) for where, whole in objects]
        if event_fields := self._fields_of_events(recognised):
            yield from self._joined(objects, event_fields)
            return
        for where, whole, fields in recognised:
            records = []
            with self._left_out.if_bad(where):
                records = self._of_object(where, whole, fields)
            yield from records

    def _fields_of_events(self, recognised: Sequence[tuple[str, dict[str, Any], Fields]]) -> Fields | None:
        """The fields by which to join the objects, if each is a message or an event and not a whole record."""
        if "conversation" in self._mapping.given and any(_is_request(whole) for _, whole, _ in recognised):
            return None
        for _, whole, fields in recognised:
            if fields.conversation:
                return fields
            if self._mapping.goes_by_shape and "messages" not in whole and _is_message(whole):
                return self._mapping.fields_of_messages()
        return None

    def _of_object(self, where: str, whole: dict[str, Any], fields: Fields) -> list[Record]:
        inner = fields.pick("records", whole)
        if isinstance(inner, list):
            return self._of_inner(where, inner, fields)
        record = self._record(where, whole, fields)
        if record.messages is not None or not self._mapping.goes_by_shape:
            return [record]
        lists = dict({path.lower(): (path, listed) for path, listed in records_within(whole)}.values())
        if len(lists) > 1:
            raise MisreadingError(
                f"{where}: {' and '.join(lists)} each list conversations; name one as collect.fields.records"
            )
        if not lists:
            return [record]
        ((path, listed),) = lists.items()
        records = self._of_inner(where, listed, None)
        if _are_steps_of_one_run(records):
            return [_as_step_of(record, step) for step in records]
        if _states_outcome(record) and not any(map(_states_outcome, records)):
            raise MisreadingError(
                f"{where}: it states one outcome, and {path} lists several conversations. Name the one that it is for "
                f"as collect.fields.messages, or take them all without it by collect.fields.records={path}"
            )
        return records

    def _of_inner(self, where: str, values: list[Any], fields: Fields | None) -> list[Record]:
        values = [unpacked_whole(value) if isinstance(value, str) else value for value in values]
        values = [{"messages": value} if isinstance(value, list) else value for value in values]
        records = []
        for place, whole in self._objects((f"{where}, record {n}", value) for n, value in enumerate(values, 1)):
            with self._left_out.if_bad(place):
                records.append(self._record(place, whole, fields or self._mapping.fields_for(whole)))
        return records

    def _record(self, where: str, whole: dict[str, Any], fields: Fields) -> Record:
        picked = fields.pick("messages", whole)
        messages = listed_messages(picked)
        if "messages" in self._mapping.given or fields.messages != Fields.messages:
            path = fields.messages
            others: list[Held] = []
        elif messages is not None:
            path = next((name for name in whole if whole[name] is picked), "messages")
            others = messages_within(whole, passed_over=picked)
        else:
            others = messages_within(whole)
            main = _main_conversation(where, others)
            path = main.expression if main else "messages"
            messages = main.items if main else None
            for holder in main.holders if main else ():
                whole = {**whole, **_in_any_case(holder)}
            others = [held for held in others if held is not main]
        reply = reply_in(whole)
        if messages is None and isinstance(reply, list) and prompt_in(whole):
            messages = []
        if messages is not None and (prompt := prompt_in(whole)) and not _has_user(messages):
            messages = [{"role": "user", "content": prompt}, *messages]
        return Record(
            where,
            whole,
            messages,
            **{name: fields.pick(name, whole) for name in STATED_PARTS},
            reply=reply,
            is_request=_is_request(whole) and fields.records == Fields.records,
            conversation=fields.pick("conversation", whole) if fields.conversation else _conversation_id(whole),
            messages_path=path,
            other_replies=tuple(held for held in others if held.has_replies),
        )

    def _joined(self, events: Sequence[Placed], fields: Fields) -> Iterator[Record]:
        """An event without a conversation's id belongs with the one before it. Of two outcomes, the later counts."""
        conversations = defaultdict[str, list[Record]](list)
        conversation = ""
        for where, whole in events:
            with self._left_out.if_bad(where):
                stated_id = fields.pick("conversation", whole)
                conversation = conversation if stated_id is None else str(stated_id)
                stated = {name: fields.pick(name, whole) for name in STATED_PARTS}
                conversations[conversation].append(Record(where, whole, self._of_event(whole, fields), **stated))
        for records in conversations.values():
            messages = [message for record in records for message in record.messages]
            # A tool's `success` is that of one call.
            stating = [record for record in reversed(records) if role_of(record.whole) != "tool"]
            parts: dict[str, Any] = {
                name: next((getattr(record, name) for record in stating if getattr(record, name) is not None), None)
                for name in STATED_PARTS
            }
            if messages:
                ending = stating[0].whole if stating else {}
                yield Record(records[0].where, ending, messages, **parts)

    def _of_event(self, event: dict[str, Any], fields: Fields) -> list[Any]:
        """The messages of an event. One that may be an action is passed on, to be read or reported."""
        if picked := fields.pick("messages", event):
            return listed_messages(picked) or [picked]
        is_set_aside = event.get("ismeta") or event.get("issidechain") or event.get("type") == "event_msg"
        if "messages" in self._mapping.given or is_set_aside:
            return []
        is_action = has_shape_of_call(event) or _NAMED_FOR_ACTION.search(kind_of(event))
        is_turn = role_of(event) in ("user", "assistant", "tool") or (speaker_of(event) and "content" in event)
        return [event] if is_action or is_turn else []


def _calls_in_spans(source: str, exports: Sequence[dict[str, Any]], left_out: LeftOut) -> list[Placed]:
    try:
        calls = list(span_records(exports, lambda cause: left_out.add(f"{source}, {cause}")))
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise MempiError(f"{source}, in its spans: {cause}") from error
    if not calls and not left_out.causes:
        raise NotALogError(
            f"{source} has no span with gen_ai.input.messages, or a model's messages under another usual name; "
            "have the instrumentation record messages' content"
        )
    return [(f"{source}, {place}", _in_any_case(record)) for place, record in calls]


def _main_conversation(where: str, candidates: Sequence[Held]) -> Held | None:
    """The longest list in which the user speaks, or else the one list that there is, if it is no reply."""
    prompts = [held for held in candidates if held.path[0].lower() not in REPLY_NAMES]
    asked = [held for held in prompts if held.has_request] or [held for held in candidates if held.has_request]
    lengths = sorted((len(held.items) for held in asked), reverse=True)
    if len(asked) > 1 and lengths[0] == lengths[1]:
        first, second, *_ = (held for held in asked if len(held.items) == lengths[0])
        if first.items != second.items:
            raise MisreadingError(
                f"{where}: both {first.expression} and {second.expression} hold a conversation. Name the agent's as "
                f"collect.fields.messages. {WAY_OUT}"
            )
    return max(asked or prompts, key=lambda held: len(held.items), default=None)


def _has_user(messages: Sequence[Any]) -> bool:
    return any(role_of(item) in ("user", None) for item in messages)  # an unknown shape may be the user's too


def _is_message(whole: dict[str, Any]) -> bool:
    return role_of(whole) is not None and not any(len(held.items) > 1 for held in messages_within(whole))


def _is_request(whole: Mapping[str, Any]) -> bool:
    return any(name in whole for name in REPLY_NAMES)


def _conversation_id(whole: Mapping[str, Any]) -> Any:
    metadata = whole.get("metadata")
    return first_of({**metadata, **whole} if isinstance(metadata, dict) else whole, *CONVERSATION_IDS)


def _are_steps_of_one_run(records: Sequence[Record]) -> bool:
    """Whether each has the same request as the one before, and is longer. Tries at one task have their own outcomes."""
    chats = [record.messages or [] for record in records]
    requests = [next((item for item in chat if role_of(item) == "user"), None) for chat in chats]
    lengths = list(map(len, chats))
    are_growing = lengths == sorted(set(lengths)) and all(request == requests[0] for request in requests)
    return are_growing and all(record.is_request or not _states_outcome(record) for record in records)


def _states_outcome(record: Record) -> bool:
    return record.success is not None or record.reward is not None


def _as_step_of(run: Record, step: Record) -> Record:
    """The step with what its run states, such as the outcome."""
    names = [name for name in STATED_PARTS if getattr(run, name) is not None and getattr(step, name) is None]
    if _states_outcome(run) and step.is_request:  # a step's own reward is only a part of the run's
        names += ["success", "reward"]
    stated = {name: getattr(run, name) for name in names}
    return replace(step, whole={**step.whole, **run.whole}, conversation=run.where, **stated)


def _in_any_case(record: Mapping[str, Any]) -> dict[str, Any]:
    """The presets' expressions use names in lower case, and the user's spell them as the file does."""
    whole = {**keyed(record), **record}
    for name in HOLDER_NAMES:
        if isinstance(holder := whole.get(name), str) and holder.startswith("{"):
            whole[name] = unpacked_whole(holder)
    return whole
