"""The action in a tool call. Models that were trained to call tools may answer with one though none is offered."""

import shlex
from collections.abc import Sequence

from mempi.types import ToolCall
from mempi.utils.files import json_object

# The arguments that hold a whole action, by family of environment.
ACTION_ARGUMENTS = {
    "terminal": ("action", "command", "cmd", "script"),
    "database": ("action", "query", "sql", "statement"),
    "web": ("action",),
}
USUAL_ACTION_ARGUMENTS = ("action", "command")


def called_action(call: ToolCall, family: str, admissible: Sequence[str] = ()) -> str | None:
    """The action that the call plainly asks for, or None if that would be a guess."""
    arguments = json_object(call.arguments)
    if arguments is None:
        return None
    spelt_out = " ".join([call.name.replace("_", " "), *map(str, arguments.values())])
    if spelt_out in admissible:
        return spelt_out
    for name in ACTION_ARGUMENTS.get(family, USUAL_ACTION_ARGUMENTS):
        action = arguments.get(name)
        if family == "terminal" and isinstance(action, list):
            action = shlex.join(map(str, action))
        if not (isinstance(action, str) and action.strip()):
            continue
        # Beside other arguments, an "action" may be only a verb.
        if len(arguments) == 1 or name != "action" or action in admissible:
            return action.strip()
    return None
