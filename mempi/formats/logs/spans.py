"""Turns the spans of a model's calls into records, one for each request."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from mempi.formats.logs.span_exports import Span, spans_in
from mempi.formats.messages.formats import role_of
from mempi.formats.messages.wrappers import first_of, listed_messages, unpacked_whole

# OpenTelemetry's names, then its older ones, OpenInference's and the AI SDK's. Each may be JSON, or a numbered family.
INPUTS = ("gen_ai.input.messages", "gen_ai.prompt", "llm.input_messages", "ai.prompt.messages")
OUTPUTS = ("gen_ai.output.messages", "gen_ai.completion", "llm.output_messages")
SYSTEM = "gen_ai.system_instructions"
EVALUATION = {"gen_ai.evaluation.score.value": "score", "gen_ai.evaluation.score.label": "outcome"}
MODEL_OPERATIONS = ("chat", "generate_content", "text_completion", "call_llm", "LLM")
TOOL_ARGUMENTS = ("gen_ai.tool.call.arguments", "gen_ai.tool.args", "input.value")
TOOL_RESULTS = ("gen_ai.tool.call.result", "gen_ai.output", "output.value")
_FLATTENED = re.compile(r"(system|developer|user): ")
_PREFIXED = re.compile(r"\b(message|message_content|tool_call)\.")  # as in `0.message.tool_calls.0.tool_call.id`

Spans = Mapping[tuple[str, str], Span]


def span_records(
    exports: Iterable[Mapping[str, Any]], on_bad: Callable[[str], None]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """A record for each call of a model, after its place. Its other fields are the attributes of enclosing spans."""
    spans = {(span.trace_id, span.id): span for export in exports for span in spans_in(export)}
    failed_tools = [span for span in spans.values() if _is_tool(span) and span.failed]
    failed_calls = {(span.trace_id, span.attributes.get("gen_ai.tool.call.id")) for span in failed_tools}
    conversations = defaultdict[str, list[list[Span]]](list)
    sequels = defaultdict[tuple[str, str], list[Span]](list)  # the spans between a request and the next
    for span in sorted(spans.values(), key=lambda span: span.start):
        lineage = _lineage(span, spans)
        # A model that a tool calls is another agent, and its work is that tool's result.
        if any(map(_is_tool, lineage[1:])):
            continue
        conversation = str(_inherited(lineage).get("gen_ai.conversation.id") or span.trace_id)
        if _input_of(span) is not None and not _is_tool(span):
            conversations[conversation].append(lineage)
        elif conversations.get(conversation) and (_is_tool(span) or _is_model(span)):
            last_request, *_ = conversations[conversation][-1]
            sequels[last_request.trace_id, last_request.id].append(span)
    for conversation, lineages in conversations.items():
        attributes = {name: value for lineage in lineages for name, value in _inherited(lineage).items()}
        evaluation = {field: attributes[name] for name, field in EVALUATION.items() if name in attributes}
        shared = {**evaluation, **{name: value for name, value in attributes.items() if not _holds_messages(name)}}
        traces = {lineage[0].trace_id for lineage in lineages}
        failed_ids = {call_id for trace_id, call_id in failed_calls if trace_id in traces and call_id}
        for call, *_ in lineages:
            place = f"trace {call.trace_id}, span {call.id}"
            try:
                request = _request_of(call, failed_ids)
            except ValueError as error:
                on_bad(f"{place}: {error}")
                continue
            if any(map(_is_model, sequel := sequels[call.trace_id, call.id])):
                request["response"] = list(_turns_of([call, *sequel]))
            yield place, {**shared, **request, "id": call.id, "conversation_id": conversation}


def _request_of(call: Span, failed_ids: set[str]) -> dict[str, Any]:
    prompt = _input_of(call)
    messages = listed_messages(prompt)
    if messages is None and str(prompt).lstrip().startswith(("[", "{")):
        raise ValueError("its messages are not JSON; if they were cut short, raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT")
    if messages is None and _FLATTENED.match(str(prompt)):
        raise ValueError("its messages were joined into one text, which drops their calls; record them as JSON")
    if messages is None:
        messages = [{"role": "user", "content": prompt}]
    if system := call.attributes.get(SYSTEM):
        content = unpacked_whole(system) if isinstance(system, str) else system
        messages = [{"role": "system", "content": content}, *messages]
    for message in messages:
        for part in (message.get("parts") or [message]) if isinstance(message, dict) else ():
            if isinstance(part, dict) and first_of(part, "tool_call_id", "id") in failed_ids:
                part["is_error"] = True
    return {"messages": messages, "response": _output_of(call)}


def _turns_of(spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    """The messages of a run whose tracer records the first request, and after that only what is new."""
    for span, following in zip_longest(spans, spans[1:]):
        output = _output_of(span)
        if _is_tool(span):
            yield {
                "type": "tool_call",
                "name": first_of(span.attributes, "gen_ai.tool.name", "tool.name"),
                "arguments": first_of(span.attributes, *TOOL_ARGUMENTS),
                "output": first_of(span.attributes, *TOOL_RESULTS),
                "is_error": span.failed,
            }
        elif output and not (following and _is_tool(following)):  # if a tool follows, the output was its call
            turns = listed_messages(output) or []
            yield from turns if any(map(role_of, turns)) else [{"role": "assistant", "content": output}]


def _is_model(span: Span) -> bool:
    operation = first_of(span.attributes, "gen_ai.operation.name", "openinference.span.kind")
    return operation in MODEL_OPERATIONS and _output_of(span) is not None


def _input_of(span: Span) -> Any:
    prompt = _first_family(span.attributes, INPUTS)
    is_model = span.attributes.get("openinference.span.kind") == "LLM"
    return span.attributes.get("input.value") if prompt is None and is_model else prompt


def _output_of(span: Span) -> Any:
    attributes = span.attributes
    choices = _first_family(attributes, OUTPUTS)
    if items := listed_messages(choices):
        first = items[0]  # the others are further samples
        return [first if role_of(first) or not isinstance(first, dict) else {"role": "assistant", **first}]
    if "ai.response.text" in attributes or "ai.response.toolCalls" in attributes:
        calls = attributes.get("ai.response.toolCalls")
        return {"role": "assistant", "content": attributes.get("ai.response.text"), "tool_calls": calls}
    return choices or first_of(attributes, "output.value", "gen_ai.output")


def _first_family(attributes: Mapping[str, Any], names: Sequence[str]) -> Any:
    """The first of these attributes, or the list that is spelt out as `name.0.role`, `name.0.content` and so on."""
    for name in names:
        if attributes.get(name) is not None:
            return attributes[name]
        tree: dict[str, Any] = {}
        for key, value in attributes.items():
            if key.startswith(f"{name}.") and key[len(name) + 1 :].partition(".")[0].isdecimal():
                *branches, leaf = _PREFIXED.sub("", key[len(name) + 1 :]).split(".")
                node = tree
                for branch in branches:
                    node = node.setdefault(branch, {})
                node[leaf] = value
        if tree:
            return _with_lists(tree)
    return None


def _with_lists(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    if tree and all(key.isdecimal() for key in tree):
        return [_with_lists(tree[key]) for key in sorted(tree, key=int)]
    return {key: _with_lists(value) for key, value in tree.items()}


def _holds_messages(name: str) -> bool:
    return name.startswith((*INPUTS, *OUTPUTS, SYSTEM, "input.value", "output.value", "tool.name"))


def _is_tool(span: Span) -> bool:
    kind = first_of(span.attributes, "gen_ai.operation.name", "openinference.span.kind", "traceloop.span.kind")
    return kind in ("execute_tool", "TOOL", "tool")


def _lineage(span: Span, spans: Spans) -> list[Span]:
    """The span, its parent, and so on."""
    lineage = [span]
    while (parent := spans.get((span.trace_id, lineage[-1].parent_id or ""))) and parent not in lineage:
        lineage.append(parent)
    return lineage


def _inherited(lineage: Sequence[Span]) -> dict[str, Any]:
    return {name: value for span in reversed(lineage) for name, value in span.attributes.items()}
