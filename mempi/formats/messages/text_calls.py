"""Finds the calls that a model wrote into its reply: as markup, as JSON, or as a list after "Calling tools:"."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from mempi.formats.messages.parts import as_text, has_shape_of_call, read_call
from mempi.formats.messages.wrappers import first_of, unpacked_whole
from mempi.types import ToolCall

COMMAND_NAMES = ("keystrokes", "command", "cmd", "action")
COMMAND_LIST_NAMES = ("commands", "actions", "tool_calls", "calls")
MAX_LITERAL_CHARS = 200_000

_TAGGED_CALL = re.compile(r"<(tool_call|function_call|tool_use)>((?:(?!<\1>).)*?)</\1>", re.S)
# The model may have been stopped at the closing tag.
_FUNCTION = re.compile(r'<(?:function=|invoke name=")([\w.-]+)"?>(.*?)(?=</function>|</invoke>|<function=|\Z)', re.S)
_PARAMETER = re.compile(r'<parameter(?:=| name=")([\w.-]+)"?>(.*?)(?=</parameter>|<parameter|\Z)', re.S)
_TAGGED_COMMAND = re.compile(
    r"^[ \t]*<(execute(?:_bash|_ipython|_browse)?|bash|command|keystrokes|action|code)(?: [^<>\n]*)?>"
    r"((?:(?!<\1>).)*?)</\1>",
    re.S | re.M,
)
_LISTED_CALLS = re.compile(r"(?:^Calling tools:|\[TOOL_CALLS\])\s*(\[.*\])", re.S | re.M)
_FENCED_JSON = re.compile(r"```(?:json)?[ \t]*\n(\s*[\[{].*?)```", re.S)
_JSON_ON_A_LINE = re.compile(r"^\{\s*\".*\}\Z", re.S | re.M)


def call_text(call: ToolCall) -> str:
    """A tool call as a step's action: `name(arguments)`."""
    return f"{call.name}({call.arguments})"


def calls_in_markup(reply: str) -> list[str] | None:
    """The actions that a reply writes in tags or after a marker, or None if it has none."""
    if "<" in reply:
        if functions := _FUNCTION.findall(reply):
            return [_function_call(name, body) for name, body in functions]
        if tagged := _TAGGED_CALL.findall(reply):
            return [action for _, body in tagged for action in calls_in_json(body.strip()) or [_bare_call(body)]]
        if commands := _TAGGED_COMMAND.findall(reply):
            return [command.strip() for _, command in commands if command.strip()]
    return [call_text(read_call(call)) for call in listed_calls(reply)] or None


def calls_in_json(reply: str) -> list[str] | None:
    """The actions of a reply that is JSON, or ends in it. None if the JSON is an answer, and names no action."""
    if "{" not in reply:
        return None
    if reply.startswith(("{", "[")):
        written = reply
    elif fenced := _FENCED_JSON.search(reply):
        written = fenced[1]
    elif reply.endswith("}") and (bare := _JSON_ON_A_LINE.search(reply)):
        written = bare[0]
    else:
        return None
    value = unpacked_whole(written)
    if isinstance(value, list) and value and all(map(has_shape_of_call, value)):
        return [call_text(read_call(call)) for call in value]
    return _actions_of(value) if isinstance(value, dict) else None


def listed_calls(text: str) -> list[Any]:
    """The calls after a marker, as JSON or as Python prints them."""
    listed = _LISTED_CALLS.search(text) if "[" in text else None
    if not listed:
        return []
    calls = unpacked_whole(listed[1])
    if isinstance(calls, str) and len(calls) <= MAX_LITERAL_CHARS:
        with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            calls = ast.literal_eval(calls)
    return calls if isinstance(calls, list) and all(map(has_shape_of_call, calls)) else []


def _actions_of(value: dict[str, Any]) -> list[str] | None:
    if isinstance(value.get("action"), str) and "action_input" in value:
        arguments = as_text(value["action_input"])
        is_answer = value["action"].lower() == "final answer"
        return [f"answer: {arguments}" if is_answer else f"{value['action']}({arguments})"]
    if has_shape_of_call(value):
        return [call_text(read_call(value))]
    commands = first_of(value, *COMMAND_LIST_NAMES, *COMMAND_NAMES, "tool_call", "function_call")
    if commands is None:
        return None
    actions = []
    for command in commands if isinstance(commands, list) else [commands]:
        if isinstance(command, dict):
            actions += _actions_of(command) or _keyed_call(command)
        else:
            actions.append(as_text(command).strip())
    return [action for action in actions if action]


def _keyed_call(command: dict[str, Any]) -> list[str]:
    """A call whose one key is the tool's name, as in `{"click": {"index": 3}}`, or else the command as it is."""
    if any(name in command for name in COMMAND_NAMES):  # it is blank, as when an agent only waits
        return []
    if len(command) != 1:
        return [as_text(command)]
    return [f"{name}({as_text(arguments)})" for name, arguments in command.items()]


def _function_call(name: str, body: str) -> str:
    parameters = {key: value.strip() for key, value in _PARAMETER.findall(body)}
    return f"{name}({json.dumps(parameters, ensure_ascii=False) if parameters else body.strip()})"


def _bare_call(body: str) -> str:
    """A tagged call that has no arguments, or is no JSON."""
    with suppress(ValueError):
        return call_text(read_call(body.strip()))
    return body.strip()
