"""Where a log's record keeps its messages, task and outcome: a mapping of JMESPath expressions, and its presets."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError

from mempi.errors import MempiError, first_line, require

_HOLDERS = ("", "meta.", "metadata.", "info.", "extra.", "result.")  # where records tend to keep an outcome


def _first(*expressions: str) -> str:
    return f"not_null({', '.join(expressions)})"


def _anywhere(*names: str) -> list[str]:
    return [f"{holder}{name}" for holder in _HOLDERS for name in names]


def _first_list(*names: str) -> str:
    return f"[{', '.join(names)}][?type(@) == 'array'] | [0]"


def _all_passed() -> str:
    """Whether every test passed, where `passed` is a count beside `failed` or `total`. Otherwise, that number."""
    holders = ", ".join(holder.rstrip(".") or "@" for holder in _HOLDERS)
    counts = "passed: to_number(passed), failed: to_number(not_null(failed, failures)), total: to_number(total)"
    complete = "passed > `0` && (failed == null || failed == `0`) && (total == null || total == passed)"
    is_lone = "failed == null && total == null"
    return f"[{holders}][].{{{counts}}} | [?passed != null] | [0] | ({is_lone} && passed || {complete})"


@dataclass(frozen=True)
class Fields:
    """An expression for each part of a record. The defaults know the usual names."""

    records: str | None = None  # the list of records, where one JSON value holds them all
    conversation: str | None = None  # where a record is one event: the id that joins the events of an episode
    messages: str = _first_list("messages", "traj", "trajectory", "conversation", "conversations")
    task: str = "task"  # if it is not text, the task is the user's request
    task_id: str = "task_id"  # episodes that share it are tries at one task
    success: str = _first(
        *_anywhere("success", "is_success", "resolved", "solved", "is_correct"),
        f"[{', '.join(_anywhere('passed'))}][?to_number(@) == null] | [0]",  # a number may be a count of tests
        "[outcome][?@ == 'success' || @ == 'failure'] | [0]",
    )
    reward: str = _first(*_anywhere("reward", "score"), _all_passed())
    status: str = _first("outcome", "verdict", "status")  # may be any text; only a word such as "failed" counts

    def __post_init__(self) -> None:
        for name in NAMES:
            try:
                jmespath.compile(getattr(self, name) or "@")
            except JMESPathError as error:
                raise MempiError(
                    f"collect.fields.{name}={getattr(self, name)} is not a JMESPath expression, such as info.reward; "
                    "a name that holds a dot, a hyphen or a space needs double quotes"
                ) from error

    def pick(self, name: str, record: Any) -> Any:
        """That part of the record, or None."""
        expression = getattr(self, name)
        try:
            return jmespath.search(expression, record) if expression else None
        except JMESPathError as error:
            raise ValueError(f"collect.fields.{name}: {first_line(error):.200}") from error


@dataclass(frozen=True)
class Preset:
    """The fields of one tool's logs."""

    recognised_by: str  # an expression that is true of such a record
    fields: Fields


NAMES = tuple(each.name for each in fields(Fields))
_CONVERSATION = _first(
    *("conversation_id", "conversationid", "session_id", "sessionid", "thread_id", "chat_id", "episode_id"),
    *("trace_id", "run_id", "task_id"),
)
PRESETS = {
    "tau2": Preset(
        "simulations || (messages && reward_info)",
        # The simulated user has tools of their own.
        Fields(records="simulations", messages="messages[?requestor != 'user']", reward="reward_info.reward"),
    ),
    "inspect": Preset(
        "(eval && samples) || (messages && epoch && id != null && (scores || error || target))",
        Fields(records="samples", task_id="id", reward="values(scores || `{}`)[0].value", status="error && 'failed'"),
    ),
    "atif": Preset(
        "steps && starts_with(to_string(schema_version), 'ATIF')",
        Fields(messages="steps", reward=_first(*_anywhere("reward", "score"), "final_metrics.extra.reward")),
    ),
    "swe_agent": Preset(
        "history && trajectory",
        Fields(
            messages="history[?!is_demo].{role: role, content: action || content}",
            task_id="instance_id",
            status="info.exit_status && !starts_with(to_string(info.exit_status), 'submitted') && 'failed' || null",
        ),
    ),
    "responses": Preset(
        "!messages && input && type(output) == 'array' && output[0].type",
        Fields(messages="[type(input) == 'string' && {role: 'user', content: input} || input, output][]"),
    ),
    # Claude Code wraps each message in `message`, and Codex in `payload`. A subagent's turns are a side chain.
    "events": Preset(
        "!messages && (message.role || payload.role)",
        Fields(
            conversation=_CONVERSATION,
            messages="!ismeta && !issidechain && ((message.role && message) || (type == 'response_item' && payload) "
            "|| (payload.role && payload)) || null",
            status="outcome",
        ),
    ),
    "messages": Preset(
        "!messages && (((role || speaker) && (content || text || parts || tool_calls)) || (from && value) "
        "|| parts[0].part_kind)",
        Fields(
            conversation=_CONVERSATION,
            messages="(role || speaker || from || call_id || parts) && @ || null",
            status="outcome",
        ),
    ),
    "chat": Preset("`true`", Fields()),
}


class FieldMapping:
    """A preset, or `auto` to recognise one, with the user's own expressions in place of its fields."""

    def __init__(self, preset: str = "auto", own: Mapping[str, str | None] | None = None) -> None:
        require(preset in ("auto", *PRESETS), f"collect.preset must be auto or one of {', '.join(PRESETS)}")
        given = {name: expression for name, expression in (own or {}).items() if expression}
        self._presets = [
            replace(each, fields=replace(each.fields, **given))
            for name, each in PRESETS.items()
            if preset in ("auto", name)
        ]

    def fields_for(self, record: Mapping[str, Any]) -> Fields:
        """The fields of the first preset that recognises the record."""
        known = (each for each in self._presets if jmespath.search(each.recognised_by, record))
        return next(known, self._presets[-1]).fields
