"""From what a function or a command returned to an `Episode`."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from numbers import Real
from typing import Any

from mempi.conversations import read_dialogue, read_messages
from mempi.conversations.chat import plain_messages
from mempi.errors import MempiError, require
from mempi.types import Episode, RolloutResult, Task
from mempi.utils.text import encodable

FIELDS = tuple(each.name for each in fields(RolloutResult))


def result_of(returned: Any) -> RolloutResult:
    """Checks a `RolloutResult`, a mapping with its fields, or a bare score."""
    if isinstance(returned, Mapping):
        unknown = sorted(map(str, set(returned) - set(FIELDS)))
        require(not unknown, f"a result has no field {', '.join(unknown)}; it has: {', '.join(FIELDS)}")
        require("score" in returned, "a result needs a score")
        returned = RolloutResult(**returned)
    if not isinstance(returned, RolloutResult):
        require(
            isinstance(_plain(returned), Real), f"expected a RolloutResult, a number or a bool, not {returned!r:.60}"
        )
        returned = RolloutResult(returned)
    result = RolloutResult(**{name: _plain(getattr(returned, name)) for name in FIELDS})
    require(isinstance(result.score, Real), f"score must be a number or a bool, not {result.score!r:.60}")
    for name in ("success", "looks_solved"):
        value = getattr(result, name)
        require(value in (None, True, False), f"{name} must be true or false, not {value!r:.60}")
    counted = result.tokens is None or (isinstance(result.tokens, int | float) and 0 <= result.tokens < math.inf)
    require(counted, f"tokens must be one number, of all that were read and written, not {result.tokens!r:.60}")
    listed = isinstance(result.messages, list | tuple | None)
    require(listed, f"messages must be a list, not {result.messages!r:.60}")
    return result


def episode_from(result: RolloutResult, task: Task, hint: str | None, success_score: float | None) -> Episode:
    """The messages become the steps. A score that is not finite makes the episode a fault."""
    score = float(result.score)
    if not math.isfinite(score):
        return Episode(
            task, task.observation, (), "fault", hint=hint, feedback=f"the score is {score}", fault_kind="bad_result"
        )
    try:
        messages = plain_messages(result.messages or ())
        dialogue = read_dialogue(read_messages(messages), task.goal)
    except (MempiError, RecursionError, ValueError) as error:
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


def _plain(value: Any) -> Any:
    """A NumPy or torch scalar as Python's own."""
    return value.item() if getattr(value, "shape", None) == () else value


def _text(value: object) -> str | None:
    return None if value is None else encodable(str(value))
