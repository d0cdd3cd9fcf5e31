"""What an endpoint's error means. Servers agree on neither the status nor the words, so both are read."""

import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from time import time

MAX_WAIT_SECONDS = 300.0

_NO_CREDIT = re.compile(
    r"insufficient[ _](quota|credits?|balance|funds)|credit[ _]balance.{0,12}(too low|exhausted)|out of credits?"
    r"|billing_(not_active|hard_limit)|(spend|organization_usage)_limit_exceeded|budget.{0,12}exceeded"
    r"|reached your.{0,30}usage limit",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(
    r"(invalid|incorrect|expired|missing).{0,12}api.?key|api.?key.{0,20}(not valid|invalid|expired)"
    r"|authentication_?error",
    re.IGNORECASE,
)
_NO_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|no such|not a valid) model\b|\bmodel \S+ (does not exist|(was |is )?not found)",
    re.IGNORECASE,
)
_OVERFLOW = re.compile(
    r"context.{0,20}(length|window|size|limit)|exceed\w*( \S+){0,3} context\b|(prompt|input).{0,20}too (long|large)"
    r"|max(imum)?[ _](model|prompt|input|seq\w*)[ _]len|input (token count|length)|tokens \+ .max_new_tokens",
    re.IGNORECASE,
)
_IN_FLIGHT = re.compile(r"in[ _-]flight[ _](budget_exhausted|requests)|openrouter_in_flight_budget")
_FLAGGED = re.compile(
    r"requires moderation|was flagged|flagged_input|content[ _](policy|filter)|request blocked|guardrail_(?!budget)",
    re.IGNORECASE,
)
# llama.cpp says this to all its requests once together they fill its cache. One prompt's overflow has other words.
_CROWDED = "Context size has been exceeded"
_NO_TOOLS = re.compile(r"support\w* tool", re.IGNORECASE)
# With a status that means "try later", these words may be about time or a rate.
_TOO_MUCH = re.compile(r"too (long|large|many tokens)|reduce the length|token limit", re.IGNORECASE)


class Refusal(Enum):
    """Why a request got no reply."""

    NO_CREDIT = auto()
    BAD_KEY = auto()
    NOT_FOUND = auto()  # the model, or the address
    TOO_LONG = auto()
    FLAGGED = auto()  # a filter stopped this one prompt
    CROWDED = auto()  # the server has no room for so many requests at once
    PASSING = auto()  # a later try may succeed
    BAD_REQUEST = auto()


def diagnose(status: int, said: str, sent: str, headers: Mapping[str, str], has_answered: bool) -> Refusal:
    """The meaning of an error's status, body and headers.

    `sent` is the prompt, whose words an error may only be echoing. `has_answered` tells that the key has worked before.
    """

    def says(pattern: re.Pattern[str]) -> bool:
        return any(found[0] not in sent for found in pattern.finditer(said))

    if status == 402 and (retry_after(headers) or says(_IN_FLIGHT)):  # OpenRouter's budget for requests in flight
        return Refusal.PASSING
    if status == 402 or says(_NO_CREDIT):
        return Refusal.NO_CREDIT
    if status == 403 and not says(_BAD_KEY) and (has_answered or _FLAGGED.search(said)):
        return Refusal.FLAGGED
    if status in (401, 403) or says(_BAD_KEY):
        return Refusal.BAD_KEY
    if status == 404 and says(_NO_TOOLS):  # OpenRouter's, for a model that exists
        return Refusal.BAD_REQUEST
    if status == 404 or (status in (400, 422) and says(_NO_MODEL)):
        return Refusal.NOT_FOUND
    if status == 429:  # waiting cannot help a request that alone is over a minute's tokens
        return Refusal.TOO_LONG if "Request too large" in said else Refusal.PASSING
    if (status == 200 or status >= 500) and _CROWDED in said:
        return Refusal.CROWDED
    if status == 413 or _OVERFLOW.search(said):
        return Refusal.TOO_LONG
    if status in (200, 408, 409) or status >= 500:
        return Refusal.PASSING
    return Refusal.TOO_LONG if _TOO_MUCH.search(said) else Refusal.BAD_REQUEST


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that the server asks a client to wait, or 0."""
    value = headers.get("retry-after", "0")
    seconds = 0.0
    try:
        seconds = float(value)
    except ValueError:
        with suppress(ValueError):
            seconds = parsedate_to_datetime(value).timestamp() - time()
    with suppress(KeyError, ValueError):
        seconds = float(headers["retry-after-ms"]) / 1000  # OpenAI's own client prefers it
    return min(seconds, MAX_WAIT_SECONDS) if seconds > 0 else 0.0
