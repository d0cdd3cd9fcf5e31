"""From what a function or a command returned to an `Episode`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from numbers import Real
from typing import Any

from mempi.errors import MempiError, require
from mempi.formats.messages import read_dialogue, read_messages
from mempi.formats.messages.chat import MAX_BYTES, plain_messages
from mempi.rollout.faults import as_fault, why_unusable
from mempi.types import Episode, RolloutResult, Task
from mempi.utils.text import encodable

FIELDS = tuple(each.name for each in fields(RolloutResult))
MAX_TOKENS = 2**53


def result_of(returned: Any) -> RolloutResult:
    """Checks a `RolloutResult`, a mapping with its fields, or a bare score."""
    if isinstance(returned, Mapping):
        unknown = sorted(map(str, set(returned) - set(FIELDS)))
        require(not unknown, f"a result has no field {', '.join(unknown)}; it has: {', '.join(FIELDS)}")
        require("score" in returned, "a result needs a score")
        returned = RolloutResult(**returned)
    if not isinstance(returned, RolloutResult):
        _check(isinstance(_plain(returned), Real), "expected a RolloutResult, a number or a bool", returned)
        returned = RolloutResult(returned)
    result = RolloutResult(**{name: _plain(getattr(returned, name)) for name in FIELDS})
    _check(isinstance(result.score, Real), "score must be a number or a bool", result.score)
    for name in ("success", "looks_solved"):
        flag = getattr(result, name)
        _check(flag is None or (isinstance(flag, Real) and flag in (0, 1)), f"{name} must be true or false", flag)
    counted = result.tokens is None or (isinstance(result.tokens, int | float) and 0 <= result.tokens < MAX_TOKENS)
    _check(counted, "tokens must be one number, of all that were read and written", result.tokens)
    _check(isinstance(result.messages, list | tuple | None), "messages must be a list", result.messages)
    return result


def episode_from(result: RolloutResult, task: Task, hint: str | None, success_score: float | None) -> Episode:
    """The messages become the steps. A score that cannot be averaged, or too long a conversation, makes a fault."""
    unread = Episode(task, task.observation, (), "fault", hint=hint, reported_tokens=int(result.tokens or 0))
    if cause := why_unusable(result.score):
        return as_fault(unread, cause)
    score = float(result.score)
    try:
        messages = plain_messages(result.messages or ())
        dialogue = read_dialogue(read_messages(messages), task.goal)
    except (MempiError, RecursionError, ValueError) as error:
        if isinstance(error, MempiError) and _are_too_large(result.messages):
            return as_fault(unread, str(error))
        formats = "OpenAI's chat format, Responses items, Anthropic's or pydantic-ai's"
        raise MempiError(f"messages must be in {formats} ({error})") from error
    steps = [replace(step, hint=hint) for step in dialogue.steps]
    steps[-1:] = [replace(last, reward=score) for last in steps[-1:]]
    return Episode(
        task,
        task.observation,
        tuple(steps),
        "success" if _succeeded(result, success_score) else "failure",
        score,
        hint,
        feedback=_text(result.feedback),
        looks_solved=None if result.looks_solved is None else bool(result.looks_solved),
        answer=_text(result.answer),
        messages=messages,
        reported_tokens=int(result.tokens or 0),
    )


def _succeeded(result: RolloutResult, success_score: float | None) -> bool:
    if result.success is not None:
        return bool(result.success)
    require(
        success_score is not None or result.score <= 1 + 1e-9,
        f"the score is {result.score:g}, so the scale does not end at 1; return success as well, or say which score "
        "counts as one with env.success_score",
    )
    return result.score >= (1.0 if success_score is None else success_score)


def _check(is_right: bool, rule: str, value: object) -> None:
    if not is_right:
        shown = "so large a number" if isinstance(value, int) and abs(value) >= MAX_TOKENS else f"{value!r:.60}"
        raise MempiError(f"{rule}, not {shown}")


def _are_too_large(messages: Sequence[Any]) -> bool:
    text = json.dumps(messages, default=repr, ensure_ascii=False, skipkeys=True)
    return len(text.encode(errors="replace")) > MAX_BYTES


def _plain(value: Any) -> Any:
    """The only element of a NumPy array or a torch tensor, as Python's own."""
    return value.item() if getattr(value, "shape", None) in ((), (1,)) and hasattr(value, "item") else value


def _text(value: object) -> str | None:
    return None if value is None else encodable(str(value))
