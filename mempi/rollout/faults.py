"""From an error to the kind of fault that it causes. Worker processes import this, so it needs no library."""

import errno
import re
import socket
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import cast, get_args

from mempi.errors import BrokenTaskError, NodeLostError, describe, first_line
from mempi.types import Episode, FaultKind

# An error counts as an outage if its class, or a base of it, is defined in one of these.
CLIENT_MODULES = (
    *("openai", "anthropic", "litellm", "cohere", "groq", "mistralai", "ollama", "together"),
    *("botocore", "azure.core", "google.api_core", "google.genai"),
    *("httpx", "httpcore", "requests", "urllib3", "aiohttp", "grpc", "websockets"),
    *("http.client", "urllib.error", "ssl"),
)
# Agent frameworks define errors of both kinds in one module, so their endpoints' errors go by name.
ENDPOINT_ERROR_NAMES = ("ModelHTTPError", "ModelAPIError")
OUTAGE_ERRNOS = (
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ETIMEDOUT),
    *(errno.ENOSPC, errno.EMFILE, errno.ENFILE),
)
# How the usual clients of Python, Node, Go and curl report an outage.
OUTAGE_WORDS = re.compile(
    r"\b(?:openai|anthropic|litellm|httpx|httpcore|requests|urllib3?|aiohttp)\.[\w.]*(?:Error|Exception|Timeout)\b"
    r"|\b(?:API\w*|RateLimit|InternalServer|Overloaded|Connection\w*|ModelHTTP)Error\b"
    r"|\bE(?:CONNREFUSED|CONNRESET|TIMEDOUT|NOTFOUND|AI_AGAIN)\b"
    r"|(?i:connection (?:refused|reset|error)|fetch failed|could not resolve host|rate.limit|too many requests"
    r"|service unavailable|bad gateway|\b(?:HTTP|status code|error code):? (?:429|5\d\d)\b)"
)
MAX_SCORE = 1e30  # sums and squares of larger ones overflow


class FaultError(Exception):
    """An error that states its kind of fault, such as one that stands for an error in another process."""

    def __init__(self, message: str, fault_kind: FaultKind = "crash") -> None:
        super().__init__(message)
        self.fault_kind = fault_kind


def fault_kind_of(error: BaseException) -> FaultKind:
    """The kind of fault that the error causes. A class may declare its own, as `fault_kind`.

    An error that was raised because of an outage, or while one was handled, is an outage too.
    """
    if any(_own_kind(link) == "outage" for link in _chain(error)):
        return "outage"
    return _own_kind(error)


def cause_of(error: BaseException, source: str | None = None) -> str:
    """What went wrong, for a fault's `feedback`. For a broken task it is the reason alone."""
    if fault_kind_of(error) == "broken_task":
        return first_line(error)
    return f"{source}: {describe(error)}" if source else describe(error)


def kind_in_output(last_words: str) -> FaultKind:
    """The kind of fault of a program that failed, which leaves only text to go by."""
    return "outage" if OUTAGE_WORDS.search(last_words) else "crash"


def why_unusable(score: float) -> str | None:
    """What is wrong with a score that cannot be averaged, or None."""
    if abs(score) <= MAX_SCORE:
        return None
    if isinstance(score, float):
        return f"the score is {score}"
    return f"the score is beyond {MAX_SCORE:g}"  # an integer may be too long to print


def as_fault(episode: Episode, cause: str) -> Episode:
    """A finished episode whose result is of no use. Its steps are dropped, as their rewards may be no better."""
    return replace(episode, outcome="fault", fault_kind="bad_result", score=0.0, steps=(), feedback=cause)


def _own_kind(error: BaseException) -> FaultKind:
    declared = getattr(error, "fault_kind", None)
    if declared in get_args(FaultKind):
        return cast(FaultKind, declared)
    if isinstance(error, BrokenTaskError):
        return "broken_task"
    if isinstance(error, NodeLostError):
        return "lost_node"
    if _is_of_the_network(error) or any(map(_is_a_clients_error, type(error).__mro__)):
        return "outage"
    return "timeout" if isinstance(error, TimeoutError) else "crash"


def _is_of_the_network(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | socket.gaierror):
        return True
    if isinstance(error, TimeoutError) and error.errno is None:  # a socket's has no class or number of its own
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
        return bool(modules & {"socket", "ssl"})
    return isinstance(error, OSError) and error.errno in OUTAGE_ERRNOS


def _is_a_clients_error(error_class: type) -> bool:
    in_a_client = any(f"{error_class.__module__}.".startswith(f"{module}.") for module in CLIENT_MODULES)
    return in_a_client or error_class.__name__ in ENDPOINT_ERROR_NAMES


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error, all that led to it, and the members of any group among them."""
    seen: set[int] = set()
    waiting: list[BaseException | None] = [error]
    while waiting:
        link = waiting.pop()
        if link is None or id(link) in seen:
            continue
        seen.add(id(link))
        yield link
        waiting += [link.__cause__, link.__context__]
        if isinstance(link, BaseExceptionGroup):
            waiting += link.exceptions
