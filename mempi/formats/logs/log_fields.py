"""Where a log's record keeps its messages, task and outcome: a mapping of JMESPath expressions, and its presets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError

from mempi.errors import MempiError, first_line, require
from mempi.formats.messages.formats import IGNORE, option_key

READ_AS = ("system", "user", "assistant", "tool", IGNORE)
HOLDER_NAMES = ("meta", "metadata", "info", "extra", "result")  # where records tend to keep an outcome
_HOLDERS = ("", *(f"{name}." for name in HOLDER_NAMES))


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
        "[correct, won, win][?type(@) == 'boolean'] | [0]",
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
        is_long_default = name in _USUAL_NAMES and expression is getattr(Fields, name)
        if is_long_default and (record.get(name) is not None or not _has_any(record, _USUAL_NAMES[name])):
            return record.get(name)  # what the expression would give, many times sooner
        try:
            return jmespath.search(expression, record) if expression else None
        except JMESPathError as error:
            raise ValueError(f"collect.fields.{name}: {first_line(error):.200}") from error


# The words in the default expressions of an outcome, among which are the names of all the fields that they read.
_USUAL_NAMES = {
    name: frozenset(re.findall(r"\w+", getattr(Fields, name))) - set(HOLDER_NAMES) for name in ("success", "reward")
}


def holders_in(record: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The record, and the objects within it in which records tend to keep an outcome."""
    return [record, *(record[name] for name in HOLDER_NAMES if isinstance(record.get(name), dict))]


def _has_any(record: Mapping[str, Any], names: frozenset[str]) -> bool:
    holds_list = any(isinstance(record.get(name), list) for name in HOLDER_NAMES)
    return holds_list or any(not names.isdisjoint(holder) for holder in holders_in(record))


@dataclass(frozen=True)
class Preset:
    """The fields of one tool's logs."""

    needs: tuple[str, ...]  # such a record has one of these fields, which is quicker to check than the expression
    recognised_by: str  # an expression that is true of such a record
    fields: Fields


NAMES = tuple(each.name for each in fields(Fields))
_CONVERSATION = _first(
    *("conversation_id", "conversationid", "session_id", "sessionid", "thread_id", "chat_id", "episode_id"),
    *("trace_id", "run_id", "task_id"),
)
PRESETS = {
    "tau2": Preset(
        ("simulations", "reward_info"),
        "simulations || (messages && reward_info)",
        # The simulated user has tools of their own.
        Fields(records="simulations", messages="messages[?requestor != 'user']", reward="reward_info.reward"),
    ),
    "inspect": Preset(
        ("samples", "epoch"),
        "(eval && samples) || (messages && epoch && id != null && (scores || error || target))",
        Fields(records="samples", task_id="id", reward="values(scores || `{}`)[0].value", status="error && 'failed'"),
    ),
    "atif": Preset(
        ("schema_version",),
        "steps && starts_with(to_string(schema_version), 'ATIF')",
        Fields(messages="steps", reward=_first(*_anywhere("reward", "score"), "final_metrics.extra.reward")),
    ),
    "swe_agent": Preset(
        ("history",),
        "history && trajectory",
        Fields(
            messages="history[?!is_demo].{role: role, content: action || content}",
            task_id="instance_id",
        ),
    ),
    "responses": Preset(
        ("output",),
        "!messages && input && type(output) == 'array' && output[0].type",
        Fields(messages="[type(input) == 'string' && {role: 'user', content: input} || input][]"),
    ),
    # Claude Code wraps each message in `message`, and Codex in `payload`. A subagent's turns are a side chain.
    "events": Preset(
        ("message", "payload"),
        "!messages && (message.role || payload.role)",
        Fields(
            conversation=_CONVERSATION,
            messages="!ismeta && !issidechain && ((message.role && message) || (type == 'response_item' && payload) "
            "|| (payload.role && payload)) || null",
            status="outcome",
        ),
    ),
    "messages": Preset(
        ("role", "speaker", "from", "parts"),
        "!messages && (((role || speaker) && (content || text || parts || tool_calls)) || (from && value) "
        "|| parts[0].part_kind)",
        Fields(
            conversation=_CONVERSATION,
            messages="(role || speaker || from || call_id || parts) && @ || null",
            status="outcome",
        ),
    ),
    "chat": Preset((), "`true`", Fields()),
}


class FieldMapping:
    """A preset, or `auto` to recognise one, with the user's own expressions in place of its fields.

    `read_as` says what to make of the roles, types and fields that mempi does not know.
    """

    def __init__(
        self,
        preset: str = "auto",
        own: Mapping[str, str | None] | None = None,
        read_as: Mapping[str, str] | None = None,
    ) -> None:
        require(preset in ("auto", *PRESETS), f"collect.preset must be auto or one of {', '.join(PRESETS)}")
        given = {name: expression for name, expression in (own or {}).items() if expression}
        self.given = frozenset(given)
        self.goes_by_shape = preset == "auto" and not self.given & {"records", "messages"}
        self._presets = {
            name: replace(known, fields=replace(known.fields, **given))
            for name, known in PRESETS.items()
            if preset in ("auto", name)
        }
        for name, role in (read_as or {}).items():
            require(role in READ_AS, f"collect.read_as.{name} must be one of {', '.join(READ_AS)}, not {role!r}")
        self.read_as = {option_key(str(name)): role for name, role in (read_as or {}).items()}

    def fields_for(self, record: Mapping[str, Any]) -> Fields:
        """The fields of the first preset that recognises the record."""
        *presets, last = self._presets.values()
        candidates = (preset for preset in presets if not record.keys().isdisjoint(preset.needs))
        return next((preset for preset in candidates if jmespath.search(preset.recognised_by, record)), last).fields

    def fields_of_messages(self) -> Fields:
        """The fields for a file that has a message to a line."""
        return self._presets["messages"].fields
