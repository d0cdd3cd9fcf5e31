"""The one reader of replies: it parts the answer from the thinking, for agents, hinters, memories and judges."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from threading import Lock
from typing import Any

from mempi.errors import require
from mempi.types import Reply, ToolCall

log = logging.getLogger(__name__)

THINKING_TOKENS = 8192
THINKING_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
}
# Harmony, the format of gpt-oss, sends the thinking and the answer on named channels.
HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")

_OPENING = "|".join(map(re.escape, THINKING_TAGS))
_CLOSING = "|".join(map(re.escape, THINKING_TAGS.values()))
_AFTER_CLOSING = "|".join(f"(?<={re.escape(tag)})" for tag in THINKING_TAGS.values())
_TAG = re.compile(rf"(?P<opening>(?:^[ \t]*|{_AFTER_CLOSING})(?:{_OPENING}))|{_CLOSING}", re.MULTILINE)
_CHANNEL = re.compile(r"<\|channel\|>(\w*)(?:.{0,200}?<\|message\|>(.*?))?(?=<\|(?:end|return|call|start)\|>|\Z)", re.S)
_BARE_FINAL = "assistantfinal"  # what is left of Harmony's marks when a server drops special tokens
_BARE_ANALYSIS = re.compile(r"\s*analysis(?=[A-Z])")


def read_reply(reply: Reply) -> Reply:
    """The reply with only its answer as `text`, and any thinking moved to `thought`. Reading it again changes nothing.

    A thought needs no opening tag, as a chat template may have put that into the prompt.
    """
    while (read := _read_once(reply)) != reply:  # an answer may itself begin with a thought
        reply = read
    return reply


def _read_once(reply: Reply) -> Reply:
    if "<|channel|>" in reply.text:
        channels = _CHANNEL.findall(reply.text)
        thought = "\n".join(text for name, text in channels if name != "final")
        answer = "\n".join(text for name, text in channels if name == "final")
    elif _BARE_FINAL in reply.text:
        thought, _, answer = reply.text.lstrip().removeprefix("analysis").rpartition(_BARE_FINAL)
    elif reply.cut and _BARE_ANALYSIS.match(reply.text):
        thought = reply.text.lstrip().removeprefix("analysis")
        answer = ""
    elif _TAG.search(reply.text):
        thought, answer = _part_by_tags(reply.text)
    else:
        return reply
    answer = answer.strip("\r\n") if answer.strip() else ""
    # Empty tags before an answer are how a model skips thinking; a reply cut off after a tag was about to think.
    if thought.strip() or (reply.cut and not answer):
        return replace(reply, text=answer, thought=f"{reply.thought or ''}\n{thought}".strip())
    return replace(reply, text=answer)


def _part_by_tags(text: str) -> tuple[str, str]:
    thought = ""
    answer = ""
    inside = False
    start = 0
    for tag in _TAG.finditer(text):
        piece = text[start : tag.start()]
        if inside:
            thought += piece
        elif tag["opening"]:
            answer += piece
        else:  # it closes a thought that the prompt opened
            thought += answer + piece
            answer = ""
        inside = bool(tag["opening"])
        start = tag.end()
    return (thought + text[start:], answer) if inside else (thought, answer + text[start:].lstrip(" "))


def reply_from(record: Mapping[str, Any]) -> Reply:
    """The reply that `dataclasses.asdict` made this record of."""
    return Reply(**{**record, "calls": tuple(ToolCall(**call) for call in record["calls"])})


def check_thinking_options(thinking_tokens: object, chat_template_kwargs: object) -> None:
    """Raises a MempiError unless a model can take these."""
    require(
        type(thinking_tokens) is int and thinking_tokens >= 0,
        f"thinking_tokens must be a whole number, 0 or more, not {thinking_tokens!r}",
    )
    require(
        isinstance(chat_template_kwargs, Mapping | None),
        f"chat_template_kwargs must be a mapping, such as {{enable_thinking: false}}, not {chat_template_kwargs!r}",
    )


class CutReplies:
    """Counts the replies that a token limit made useless, and warns at the first and whenever their number doubles."""

    def __init__(self, cause: str) -> None:
        self.count = 0
        self._cause = cause
        self._lock = Lock()

    def add(self) -> None:
        """Counts one more. Any thread may call this."""
        with self._lock:
            self.count += 1
            if self.count.bit_count() == 1:
                log.warning("%s (%d so far)", self._cause, self.count)


def cut_thoughts(model: str, thinking_tokens: int) -> CutReplies:
    """A counter of the model's replies that ended in mid-thought."""
    return CutReplies(
        f"{model} was cut off by its token limit while thinking, and gave no answer. It may write max_tokens and "
        f"thinking_tokens={thinking_tokens} more, within its context window: raise those, or turn thinking off with "
        "chat_template_kwargs"
    )
