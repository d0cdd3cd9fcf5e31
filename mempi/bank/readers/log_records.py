"""From a JSON log to one record for each episode, however the file arranges them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mempi.bank.readers.log_fields import FieldMapping, Fields
from mempi.bank.readers.spans import INPUT, holds_spans, span_records
from mempi.bank.readers.tables import json_objects, json_values, keyed
from mempi.errors import MempiError, first_line

PARTS = ("messages", "task", "task_id", "success", "reward", "status")

Placed = tuple[str, dict[str, Any]]


class NotALogError(MempiError):
    """The file is sound, and holds nothing to learn from. In a folder, it is skipped."""


@dataclass(frozen=True)
class Record:
    """What the fields picked. Each is None where the record has no such part."""

    where: str
    whole: dict[str, Any]
    messages: Any = None
    task: Any = None
    task_id: Any = None
    success: Any = None
    reward: Any = None
    status: Any = None
    is_joined: bool = False  # from several events, so it may be the tail of a conversation that began elsewhere


@contextmanager
def located(where: str) -> Iterator[None]:
    """Names the place in the error of a record that has not the shape that its fields promise."""
    try:
        yield
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise MempiError(f"{where}: {cause}") from error


def log_records(path: Path, text: str, mapping: FieldMapping) -> Iterator[Record]:
    """The records of a file that is JSON or JSON Lines."""
    lines: list[Placed] = []
    for line, value in json_values(path, text):
        # A list of messages is a conversation, and a file may hold one to a line, or a list of them.
        is_nested = isinstance(value, list) and value and all(isinstance(each, list) for each in value)
        for each in value if is_nested else [value]:
            if isinstance(each, list) and not any(isinstance(item, dict) for item in each) and each:
                raise NotALogError(f"{path}, line {line}: expected a JSON object")
            objects = [(f"{path}, {place}", _in_any_case(found)) for place, found in json_objects(path, line, each)]
            if isinstance(each, list):
                yield from _records(path, objects, mapping)
            else:
                lines += objects
    yield from _records(path, lines, mapping)


def _records(path: Path, objects: Sequence[Placed], mapping: FieldMapping) -> Iterator[Record]:
    if any(holds_spans(each) for _, each in objects):
        with located(f"{path}, in its spans"):
            traces = list(span_records(each for _, each in objects if holds_spans(each)))
        if not traces:
            raise NotALogError(f"{path} has no span with {INPUT}; have the instrumentation record messages' content")
        objects = [(f"{path}, {place}", _in_any_case(record)) for place, record in traces]
    picked = [(where, each, mapping.fields_for(each)) for where, each in objects]
    if of_events := next((fields for *_, fields in picked if fields.conversation), None):
        yield from _joined(objects, of_events)
        return
    for where, whole, fields in picked:
        with located(where):
            inner = fields.pick("records", whole)
        if not isinstance(inner, list):
            yield _record(where, whole, fields)
            continue
        for number, each in enumerate(inner, 1):
            yield _record(f"{where}, record {number}", each, fields)


def _record(where: str, raw: Any, fields: Fields) -> Record:
    with located(where):
        if not isinstance(raw, dict):
            raise ValueError("expected a JSON object")
        whole = _in_any_case(raw)
        return Record(where, whole, **{name: fields.pick(name, whole) for name in PARTS})


def _joined(events: Sequence[Placed], fields: Fields) -> Iterator[Record]:
    """An event without a conversation's id belongs with the one before it. Of two outcomes, the later counts."""
    conversations = defaultdict[str, list[Record]](list)
    conversation = ""
    for where, whole in events:
        with located(where):
            own_id = fields.pick("conversation", whole)
        conversation = conversation if own_id is None else str(own_id)
        conversations[conversation].append(_record(where, whole, fields))
    for records in conversations.values():
        held = [each.messages for each in records if each.messages]
        messages = [message for each in held for message in (each if isinstance(each, list) else [each])]
        # A tool's `success` is that of one call.
        stating = [each for each in reversed(records) if str(each.whole.get("role")).lower() != "tool"]
        parts: dict[str, Any] = {
            name: next((getattr(each, name) for each in stating if getattr(each, name) is not None), None)
            for name in PARTS
        }
        if messages:
            yield Record(records[0].where, records[-1].whole, **{**parts, "messages": messages}, is_joined=True)


def _in_any_case(record: Mapping[str, Any]) -> dict[str, Any]:
    """The presets' expressions use names in lower case, and the user's spell them as the file does."""
    return {**keyed(record), **record}
