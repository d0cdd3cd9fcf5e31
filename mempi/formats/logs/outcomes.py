"""How a logged episode ended, from what its record states."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from mempi.formats.logs.log_fields import holders_in
from mempi.formats.logs.log_shapes import quoted_name
from mempi.formats.logs.transcripts import verdict_of
from mempi.formats.messages.parts import snake_case
from mempi.formats.messages.wrappers import unpacked

GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}  # Inspect's: correct, partial, incorrect, no answer
_LIKELY = re.compile(
    r"reward|score|succe|pass(ed|es)?$|solved|correct|outcome|grade|label$|rating|verdict|won$|accura|utility|exact_?match",
    re.I,
)
_VERDICT_NAMES = ("reward", "score", "success", "resolved", "rewards", "scores", "reward_info")
_NO_VERDICT = ("", "none", "null", "nan", "n/a", "{}", "[]", "pending", "ungraded", "unscored")
_ENDING_NAME = re.compile(
    r"(exit|end|stop|finish|final|run|terminal|termination)_?(status|reason|state|condition|type|code)|status|state|subtype"
)
_BAD_ENDING = re.compile(
    r"(?<!no_)error|exception|crash|timed?_?out|limit|max(imum)?_?(step|turn|iter|token|budget|retr)|exceed|abort|interrupt"
    r"|killed|stuck|exit_(cost|context|format|forfeit|api|total)|early_exit|give_up|gave_up|fail|incomplete|out_of"
)
_BREAKDOWN_NAMES = (
    "error",
    "exception",
    "exception_info",
    "traceback",
    "is_error",
    "crashed",
    "timed_out",
    "truncated",
)
_DEPTH = 3
_TOP_OF_SCALE = re.compile(r"max(imum)?_?(score|reward|points)|(score|reward)_?max|out_?of", re.I)


class StatedOutcome(NamedTuple):
    """Whether the task was solved, and the episode's score."""

    success: bool
    score: float
    is_from_number: bool = False  # the record states neither success nor failure, so its scale matters
    is_from_ending: bool = False  # no grader spoke, but the run broke off


BROKEN_OFF = StatedOutcome(False, 0.0, is_from_ending=True)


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


def lacks_verdict(record: Mapping[str, Any], reward: Any, has_grader: bool) -> bool:
    """Whether the record's reward is no number, or its place for a verdict is empty though the log has a grader."""
    values = (holder[name] for holder in holders_in(record) for name in _VERDICT_NAMES if name in holder)
    return (reward not in (None, "") and is_blank(reward)) or (has_grader and any(map(is_blank, values)))


def is_blank(value: Any) -> bool:
    """Whether a value is null, not a number, or a word for that."""
    return str(value).strip().lower() in _NO_VERDICT


def broke_off(record: Mapping[str, Any], status: Any, last_message: Any) -> bool:
    """Whether the run crashed or reached a limit, by its status, its other fields or its closing message."""
    endings = [status]
    if isinstance(last_message, dict) and last_message.get("role") == "exit":
        endings.append(str(last_message.get("content"))[:40].partition("\n")[0])
    for holder in holders_in(record):
        if any(holder.get(name) and not is_blank(holder[name]) for name in _BREAKDOWN_NAMES):
            return True
        endings += [value for name, value in holder.items() if _ENDING_NAME.fullmatch(snake_case(name))]
        if any(isinstance(holder.get(name), int) and holder[name] for name in ("exit_status", "exit_code")):
            return True
    return any(
        isinstance(ending, str) and _BAD_ENDING.search(re.sub(r"[ -]", "_", ending.lower())) for ending in endings
    )


def sign_of_another_scale(outcome: StatedOutcome, record: Mapping[str, Any]) -> str | None:
    """What in a record shows that its scores do not end at 1, if anything does."""
    if outcome.score > 1 + 1e-9:
        return f"the score is {outcome.score:g}"
    for holder in (record, *(value for value in record.values() if isinstance(value, Mapping))):
        for name, value in holder.items():
            if _TOP_OF_SCALE.fullmatch(name) and str(value) not in ("1", "1.0", "None"):
                return f"{name} is {value!r:.20}"
    return None


def likely_outcome_fields(
    record: Mapping[str, Any], depth: int = _DEPTH, is_within_likely: bool = False
) -> Iterator[tuple[str, Any]]:
    """A JMESPath expression for each field whose name, or whose holder's, suggests an outcome, with its value."""
    for name, value in record.items():
        step = quoted_name(name)
        is_likely = bool(_LIKELY.search(name))
        value = unpacked(value)
        if is_likely and isinstance(value, list) and value:
            step, value = f"{step}[-1]", value[-1]
        if isinstance(value, dict) and depth > 1:
            inner_fields = likely_outcome_fields(value, depth - 1, is_likely)
            yield from ((f"{step}.{path}", inner) for path, inner in inner_fields)
        elif isinstance(value, str | int | float) and (is_likely or is_within_likely):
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
