"""Tells from a result's text that its call failed, where the format has no field for that."""

import re
from typing import Any

from mempi.formats.messages.wrappers import first_of, unpacked

FAILED_STATES = ("error", "failed", "failure", "denied", "retried", "cancelled", "output-error")
HEAD_CHARS = 500  # further down, an error is more likely something that the call found

_FAILURE_AT_START = re.compile(
    r"(?:Call id: \S+\s+)?(?:Observation:\s*)?(?:"
    r"Error|(?:ERROR|error|[\w.]*(?:Error|Exception))\s*:|<tool_use_error>|<error>|An error occurred"
    r"|Failed to |Invalid |Unknown tool|Code execution failed|<returncode>-?[1-9]|Exit code:? -?[1-9])"
)
_TRACEBACK = re.compile(r"^(?:\W*|\w+: *)Traceback \(most recent call last\)", re.MULTILINE)


def shows_failure(result: str) -> bool:
    """Whether a result is an error's message, a traceback, a command's failure or a JSON object that reports one."""
    if _FAILURE_AT_START.match(result):
        return True
    head = result[:HEAD_CHARS]
    if "Traceback" in head and _TRACEBACK.search(head):
        return True
    return result.startswith("{") and _reports_failure(unpacked(result))


def _reports_failure(report: Any) -> bool:
    if not isinstance(report, dict):
        return False
    metadata = report.get("metadata")
    details = {**metadata, **report} if isinstance(metadata, dict) else report
    exit_code = first_of(details, "exit_code", "exitCode", "returncode", "return_code")
    error = first_of(report, "error", "Error", "is_error", "isError")
    has_error = bool(error) and not isinstance(error, float)  # a number may be a measurement's
    return (
        has_error
        or first_of(report, "success", "ok") is False
        # "failed" may be the state of an order that the call looked up.
        or report.get("status") == "error"
        or exit_code not in (None, 0, "0")
    )
