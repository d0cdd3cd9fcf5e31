"""Finding the action in what a model wrote. Of several actions, the first counts."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress

from mempi.agents.sentences import sentence_ends
from mempi.llm.replies import read_reply
from mempi.types import Reply

MAX_REPLY_CHARS = 100_000
MAX_CALL_TRIES = 50
MAX_CALL_CHARS = 20_000
WHOLE_REPLY = ("code", "math", "question", "writing")  # their environments find the answer themselves

_FENCE = re.compile(r"```(?:\w*[ \t]*\r?\n)?(.*?)(?:```|\Z)", re.DOTALL)
_LABEL = re.compile(r"^[ \t*]*act(?:ion)?[ \d*]*:[ \t*]*", re.IGNORECASE | re.MULTILINE)
_THOUGHT = re.compile(r"^[ \t*]*(?:thought|think)[ \d*]*:.*$", re.IGNORECASE | re.MULTILINE)
_BULLET = re.compile(r"^(?:>|[-*] |\d+[.)] )")
_CALL = re.compile(r"\b[a-z_]{2,20}\(")
_ENDING = re.compile(
    r"^[ \t*`]*(?:(?P<finish>finish)[.`* \t]*$"
    r"|(?:final )?answer(?:\((?P<called>.*)\)|(?:\*\*)?[ \t]*:(?:\*\*(?=\s))?))",
    re.IGNORECASE | re.MULTILINE,
)
_AFTER_ANSWER = re.compile(r"\n[ \t]*\n|\n[ \t*]*(?:thought|act|action|observation)[ \d*]*:", re.IGNORECASE)
_WRAPPED = re.compile(r"(\*\*|`)(.+)\1", re.DOTALL)
_TOOL_NAME = re.compile(r"\s*(?:bash|sql|operation|answer)[ \t]*(?:\n|$)", re.IGNORECASE)


def parse_reply(reply: Reply | str, family: str, admissible: Sequence[str] = ()) -> str:
    """The action, written as that family of environments takes it. Empty if the reply has none.

    A thought is searched only if it is all that the model wrote, and the model itself ended it.
    """
    reply = read_reply(Reply(reply) if isinstance(reply, str) else reply)
    if reply.thought and not (reply.text.strip() or reply.cut):
        return _parse(_conclusion(reply.thought, family), family, admissible)
    return _parse(reply.text, family, admissible)


def has_whole_action(text: str, family: str, admissible: Sequence[str] = ()) -> bool:
    """Whether a ReAct reply that was cut off had got past its thought, to an action that more text would not change."""
    return names_an_action(text) and _parse(text, family, admissible) == _parse(text + "x", family, admissible)


def names_an_action(text: str) -> bool:
    """Whether a reply's text has an action under its label."""
    return bool(_LABEL.search(text))


def _conclusion(thought: str, family: str) -> str:
    """The end of a thought, as the actions before it were only weighed."""
    if family in WHOLE_REPLY:
        return thought
    for pattern in (_LABEL, _FENCE):
        if found := list(pattern.finditer(thought)):
            return thought[found[-1].start() :]
    return thought[max((end for end in sentence_ends(thought) if end < len(thought)), default=0) :].split("\n")[-1]


def _parse(reply: str, family: str, admissible: Sequence[str]) -> str:
    reply = reply[:MAX_REPLY_CHARS].replace("\r\n", "\n")
    if family in WHOLE_REPLY:
        return reply.strip("\n")  # code may start with an indent
    if family in ("terminal", "database"):
        return parse_command(reply)
    return (parse_call(reply) if family == "web" else "") or parse_action(reply, admissible)


def parse_action(reply: str, admissible: Sequence[str] = ()) -> str:
    """The first admissible action that the reply names, or else its first line."""
    reply = _after_label(reply)
    if fenced := _FENCE.search(reply):
        reply = fenced[1] if fenced[1].strip() else reply[: fenced.start()]  # or the label was inside the fence
    if reply.strip() and _LABEL.search(reply):  # it went on to imagine later steps
        reply = _LABEL.split(reply, maxsplit=1)[0]
    named = [
        (found.start(), -len(action), action)
        for action in admissible
        if (found := re.search(rf"(?<!\w){re.escape(action)}(?!\w)", reply, re.IGNORECASE))
    ]
    return min(named)[2] if named else _first_line(reply)


def parse_call(reply: str) -> str:
    """The first whole call, such as fill('7', 'a (b)')."""
    reply = _after_label(reply)
    tries = 0
    for start in _CALL.finditer(reply, 0, reply.rfind(")") + 1):
        for end in re.finditer(r"\)", reply[start.end() : start.start() + MAX_CALL_CHARS]):
            if (tries := tries + 1) > MAX_CALL_TRIES:
                return ""
            call = reply[start.start() : start.end() + end.end()]
            with suppress(MemoryError, RecursionError, SyntaxError, ValueError):
                ast.parse(call, mode="eval")
                return call
    return ""


def parse_command(reply: str) -> str:
    """A fenced script, `answer: …` or `finish`, whichever comes first; failing those, the first line."""
    reply = _after_label(reply)
    fenced = _FENCE.search(reply)
    ending = _ENDING.search(reply)
    if ending and not (fenced and fenced.start() < ending.start()):
        return "finish" if ending["finish"] else f"answer: {ending['called'] or _answer(reply[ending.end() :])}"
    if fenced:
        return fenced[1].strip()
    named = _TOOL_NAME.match(reply)
    line = _first_line(reply[named.end() :] if named else reply, strip=" \t")  # * and ` mean something in a command
    return (line[1:-1] if re.fullmatch("`[^`]+`", line) else line).removeprefix("$ ")


def _answer(text: str) -> str:
    """Rows may run over several lines; anything else is one line."""
    text = text.strip()
    if fenced := _FENCE.match(text):
        return fenced[1].strip()
    text = _AFTER_ANSWER.split(text, maxsplit=1)[0] if text.startswith(("[", "(")) else text.split("\n")[0]
    wrapped = _WRAPPED.fullmatch(text := text.strip())
    return wrapped[2] if wrapped else text


def _after_label(reply: str) -> str:
    label = _LABEL.search(reply)
    return reply[label.end() :] if label else _THOUGHT.sub("", reply)


def _first_line(reply: str, strip: str = " \t`*") -> str:
    lines = (_BULLET.sub("", line.strip()).strip(strip) for line in reply.splitlines())
    return next((line for line in lines if line), "")
