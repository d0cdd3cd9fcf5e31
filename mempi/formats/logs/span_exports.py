"""Reads spans as each tracer exports them: OTLP, the Python SDK, Jaeger, Tempo, Phoenix and Langfuse."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mempi.formats.messages.wrappers import first_of, unpacked

_RESOURCE_NAMES = ("resourceSpans", "resource_spans", "batches")
_SCOPE_NAMES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")


@dataclass(frozen=True)
class Span:
    """One span, whichever tracer wrote it."""

    trace_id: str
    id: str
    parent_id: str | None
    start: str  # sorts in order of time
    failed: bool
    attributes: Mapping[str, Any]  # with those of its events


def holds_spans(record: Mapping[str, Any]) -> bool:
    """Whether a JSON object is a span, or an export of spans."""
    return next(_raw_spans(record), None) is not None or first_of(record, "resourceSpans", "resource_spans") is not None


def spans_in(export: Mapping[str, Any]) -> Iterator[Span]:
    """The spans of an export."""
    for span in _raw_spans(export):
        yield _observation(span, export) if _is_observation(span) else _span(span)


def _raw_spans(export: Any) -> Iterator[Mapping[str, Any]]:
    if not isinstance(export, dict):
        return
    if _is_span(export) or _is_observation(export):
        yield export
        return
    inner = first_of(export, *_RESOURCE_NAMES, *_SCOPE_NAMES, "spans", "observations", "data", "trace")
    for holder in inner if isinstance(inner, list) else [inner]:
        yield from _raw_spans(holder)


def _is_span(value: Mapping[str, Any]) -> bool:
    context = value.get("context")
    has_id = first_of(value, "spanId", "spanID", "span_id") or (isinstance(context, dict) and "span_id" in context)
    has_time = first_of(value, "startTimeUnixNano", "start_time_unix_nano") is not None
    return bool(has_id) and ("attributes" in value or "tags" in value or has_time) and "messages" not in value


def _is_observation(value: Mapping[str, Any]) -> bool:
    """Langfuse's name for a span."""
    return "traceId" in value and "startTime" in value and str(value.get("type")).isupper()


def _span(span: Mapping[str, Any]) -> Span:
    ids = {**span, **(span.get("context") or {})}
    parent = first_of(span, "parentSpanId", "parent_span_id", "parent_id", "parent")
    parent = parent or next(iter(span.get("references") or ()), None)
    if isinstance(parent, dict):
        parent = first_of(parent, "span_id", "spanID")
    attributes = _attributes(span)
    status = span.get("status")
    code = first_of(status, "code", "status_code") if isinstance(status, dict) else span.get("status_code")
    return Span(
        str(first_of(ids, "traceId", "traceID", "trace_id")),
        str(first_of(ids, "spanId", "spanID", "span_id")),
        None if parent is None else str(parent),
        str(first_of(span, "startTimeUnixNano", "start_time_unix_nano", "startTime", "start_time")).zfill(20),
        str(code).upper() in ("2", "STATUS_CODE_ERROR", "ERROR") or attributes.get("error") is True,
        attributes,
    )


def _observation(observation: Mapping[str, Any], export: Mapping[str, Any]) -> Span:
    """Its input and output go under the names that OpenInference has for them."""
    kind = {"GENERATION": "LLM"}.get(observation["type"], observation["type"])
    attributes = {
        **_scores(export),
        "openinference.span.kind": kind,
        "input.value": observation.get("input"),
        "output.value": observation.get("output"),
        "tool.name": observation.get("name"),
    }
    return Span(
        str(observation["traceId"]),
        str(observation.get("id")),
        observation.get("parentObservationId"),
        str(observation["startTime"]),
        observation.get("level") == "ERROR",
        attributes,
    )


def _scores(export: Mapping[str, Any]) -> dict[str, Any]:
    """The scores of a Langfuse trace, by their names, where an outcome is looked for."""
    trace = export.get("trace")
    scores = export.get("scores") or (trace.get("scores") if isinstance(trace, dict) else None) or ()
    values = {str(score.get("name")): score.get("value") for score in scores if isinstance(score, dict)}
    return {**values, "scores": values} if values else {}


def _attributes(span: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for holder in [*(span.get("events") or ()), span]:
        attributes = unpacked(first_of(holder, "attributes", "tags")) or {}
        merged |= attributes if isinstance(attributes, dict) else _mapping_of(attributes)
    return merged


def _mapping_of(pairs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {pair["key"]: _plain_value(pair.get("value")) for pair in pairs}


def _plain_value(value: Any) -> Any:
    """OTLP wraps each value in an object that names its type, and writes integers as text. Jaeger does neither."""
    if not isinstance(value, dict):
        return value
    if not value:
        return None
    kind, inner = next(iter(value.items()))
    if kind.startswith("array"):
        return list(map(_plain_value, inner.get("values") or ()))
    if kind.startswith("kvlist"):
        return _mapping_of(inner.get("values") or ())
    return int(inner) if kind.startswith("int") else inner
