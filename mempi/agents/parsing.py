"""Finding the action in what a model wrote."""

import re
from collections.abc import Sequence

_FENCE = re.compile(r"```(?:\w*[ \t]*\r?\n)?(.*?)(?:```|\Z)", re.DOTALL)
_LABEL = re.compile(r"^[ \t*]*action[ \t]*\d*[ \t*]*:", re.IGNORECASE | re.MULTILINE)
_BULLET = re.compile(r"^(?:>|[-*] |\d+[.)] )")


def parse_action(reply: str, admissible: Sequence[str] = ()) -> str:
    """The first admissible action that the reply names, or else its first line. Empty if it has none."""
    if fenced := _FENCE.search(reply):
        reply = fenced[1]
    if label := _LABEL.search(reply):
        reply = reply[label.end() :]
    named = [
        (found.start(), -len(action), action)
        for action in admissible
        if (found := re.search(rf"(?<!\w){re.escape(action)}(?!\w)", reply, re.IGNORECASE))
    ]
    if named:
        return min(named)[2]
    lines = (_BULLET.sub("", line.strip()).strip(" \t`*") for line in reply.splitlines())
    return next((line for line in lines if line), "")
