"""How a logged episode ended, from what its record states."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from mempi.bank.readers.transcripts import verdict_of

GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}  # Inspect's: correct, partial, incorrect, no answer
_LIKELY = re.compile(r"reward|score|succe|pass(ed|es)?$|solved|correct|outcome|grade|label|rating|verdict|won$", re.I)
_DEPTH = 3
_TOP_OF_SCALE = re.compile(r"max(imum)?_?(score|reward|points)|(score|reward)_?max|out_?of", re.I)


class StatedOutcome(NamedTuple):
    """Whether the task was solved, and the episode's score."""

    success: bool
    score: float
    is_from_number: bool = False  # the record states neither success nor failure, so its scale matters


def stated_outcome(success: Any, reward: Any, status: Any, success_reward: float) -> StatedOutcome | None:
    """From a record's fields, or None if they state no outcome. A stated success or failure wins over the reward."""
    score = _reward(reward, success_reward)
    stated = _verdict(success)
    if stated is None and success is not None:
        number = _reward(success, success_reward)
        if score is None:
            score = number
        elif number in (0, 1):
            stated = bool(number)
    # A status of "success" often means only that the run did not crash, so it yields to a reward.
    if stated is None and (_verdict(status) is False or score is None):
        stated = _verdict(status)
    if score is None:
        return None if stated is None else StatedOutcome(stated, stated * success_reward)
    if stated is not None:
        return StatedOutcome(stated, score)
    is_graded = _verdict(reward) is not None or (isinstance(reward, str) and reward in GRADES)
    return StatedOutcome(score >= success_reward, score, is_from_number=not is_graded)


def sign_of_another_scale(outcome: StatedOutcome, record: Mapping[str, Any]) -> str | None:
    """What in a record shows that its scores do not end at 1, if anything does."""
    if outcome.score > 1 + 1e-9:
        return f"the score is {outcome.score:g}"
    for holder in (record, *(value for value in record.values() if isinstance(value, Mapping))):
        for name, value in holder.items():
            if _TOP_OF_SCALE.fullmatch(name) and str(value) not in ("1", "1.0", "None"):
                return f"{name} is {value!r:.20}"
    return None


def likely_outcome_fields(record: Mapping[str, Any], depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """A JMESPath expression for each field whose name suggests an outcome, with its value."""
    for name, value in record.items():
        step = name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else f'"{name}"'
        if isinstance(value, Mapping) and depth > 1:
            yield from ((f"{step}.{path}", inner) for path, inner in likely_outcome_fields(value, depth - 1))
        elif isinstance(value, str | int | float) and _LIKELY.search(name):
            yield step, value


def shows_failures(values: Collection[Any]) -> bool:
    """Whether a field with these values would call some episodes failures, if it were their outcome."""
    numbers = {value for value in values if isinstance(value, int | float)}
    return len(numbers) > 1 or 0 in numbers or any(_verdict(value) is False for value in values)


def _verdict(value: Any) -> bool | None:
    return verdict_of(str(value).strip()) if isinstance(value, str | bool) else None


def _reward(value: Any, of_success: float) -> float | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    if (verdict := _verdict(value)) is not None:
        return verdict * of_success
    if isinstance(value, str) and value in GRADES:
        return GRADES[value] * of_success
    try:
        number = float(value)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(
            f"its outcome is {value!r:.60}; collect.fields.reward must pick a number, or collect.fields.success "
            "true or false"
        ) from error
    if not math.isfinite(number):
        raise ValueError(f"the reward is {value}")
    return number
