"""Turns OpenTelemetry's GenAI spans into records with `messages`. They may be OTLP JSON, or the Python SDK's JSON."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mempi.conversations.parts import first_of

INPUT = "gen_ai.input.messages"
OUTPUT = "gen_ai.output.messages"
SYSTEM = "gen_ai.system_instructions"
EVALUATION = {"gen_ai.evaluation.score.value": "score", "gen_ai.evaluation.score.label": "outcome"}


@dataclass(frozen=True)
class _Span:
    trace_id: str
    id: str
    parent_id: str | None
    start: str  # sorts in order of time
    failed: bool
    attributes: Mapping[str, Any]  # with those of its events

    @property
    def is_tool(self) -> bool:
        return self.attributes.get("gen_ai.operation.name") == "execute_tool"


def holds_spans(record: Mapping[str, Any]) -> bool:
    """Whether a JSON object is a span, or an export of spans."""
    context = record.get("context")
    is_sdk_span = isinstance(context, Mapping) and "span_id" in context and "attributes" in record
    return is_sdk_span or first_of(record, "resourceSpans", "resource_spans") is not None


def span_records(exports: Iterable[Mapping[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A record for each conversation, after its place. Its other fields are the attributes of the enclosing spans."""
    spans = {(span.trace_id, span.id): span for export in exports for span in _spans(export)}
    failed_calls = {
        (span.trace_id, span.attributes.get("gen_ai.tool.call.id"))
        for span in spans.values()
        if span.is_tool and span.failed
    }
    conversations = defaultdict[str, list[list[_Span]]](list)
    for span in sorted(spans.values(), key=lambda span: span.start):
        lineage = _lineage(span, spans)
        # A model that a tool calls is another agent, and its work is that tool's result.
        if INPUT in span.attributes and not any(each.is_tool for each in lineage):
            conversation = _inherited(lineage).get("gen_ai.conversation.id") or span.trace_id
            conversations[str(conversation)].append(lineage)
    for lineages in conversations.values():
        # Each request repeats the conversation so far, so the longest has it all. Of equals, the last is a retry.
        lineage = max(reversed(lineages), key=lambda lineage: len(_listed(lineage[0], INPUT)))
        call = lineage[0]
        messages = [*_listed(call, INPUT), *_listed(call, OUTPUT)[:1]]
        if SYSTEM in call.attributes:
            messages.insert(0, {"role": "system", "parts": _listed(call, SYSTEM)})
        traces = {each[0].trace_id for each in lineages}
        for part in (part for message in messages for part in message.get("parts") or ()):
            if part.get("type") == "tool_call_response" and any((t, part.get("id")) in failed_calls for t in traces):
                part["is_error"] = True
        attributes = {name: value for each in lineages for name, value in _inherited(each).items()}
        evaluation = {field: attributes[name] for name, field in EVALUATION.items() if name in attributes}
        yield f"trace {call.trace_id}", {**evaluation, **attributes, "messages": messages}


def _lineage(span: _Span, spans: Mapping[tuple[str, str], _Span]) -> list[_Span]:
    """The span, its parent, and so on."""
    lineage = [span]
    while (parent := spans.get((span.trace_id, lineage[-1].parent_id or ""))) and parent not in lineage:
        lineage.append(parent)
    return lineage


def _inherited(lineage: Sequence[_Span]) -> dict[str, Any]:
    return {name: value for span in reversed(lineage) for name, value in span.attributes.items()}


def _listed(span: _Span, name: str) -> list[Any]:
    """An attribute that is a list, or a list's JSON."""
    value = span.attributes.get(name) or []
    try:
        return list(json.loads(value) if isinstance(value, str) else value)
    except json.JSONDecodeError as error:
        if name == SYSTEM:
            return [{"type": "text", "content": value}]
        raise ValueError(
            f"{name} in trace {span.trace_id} is not JSON; if it was cut short, raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"
        ) from error


def _spans(export: Mapping[str, Any]) -> Iterator[_Span]:
    resources = first_of(export, "resourceSpans", "resource_spans")
    if resources is None:
        context = export["context"]
        failed = (export.get("status") or {}).get("status_code") == "ERROR"
        start = str(export.get("start_time"))
        yield _Span(
            context["trace_id"], context["span_id"], export.get("parent_id"), start, failed, _attributes(export)
        )
        return
    scopes = (scope for resource in resources for scope in first_of(resource, "scopeSpans", "scope_spans") or ())
    for span in (span for scope in scopes for span in scope.get("spans") or ()):
        yield _Span(
            first_of(span, "traceId", "trace_id"),
            first_of(span, "spanId", "span_id"),
            first_of(span, "parentSpanId", "parent_span_id"),
            str(first_of(span, "startTimeUnixNano", "start_time_unix_nano")).zfill(20),
            (span.get("status") or {}).get("code") in (2, "STATUS_CODE_ERROR"),
            _attributes(span),
        )


def _attributes(span: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for holder in [*(span.get("events") or ()), span]:
        attributes = holder.get("attributes") or {}
        found |= attributes if isinstance(attributes, Mapping) else _otlp_mapping(attributes)
    return found


def _otlp_mapping(pairs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {pair["key"]: _otlp_value(pair.get("value") or {}) for pair in pairs}


def _otlp_value(value: Mapping[str, Any]) -> Any:
    """OTLP wraps each value in an object that names its type, and writes integers as text."""
    if not value:
        return None
    kind, inner = next(iter(value.items()))
    if kind.startswith("array"):
        return list(map(_otlp_value, inner.get("values") or ()))
    if kind.startswith("kvlist"):
        return _otlp_mapping(inner.get("values") or ())
    return int(inner) if kind.startswith("int") else inner
