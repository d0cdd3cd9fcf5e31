"""Errors that a user can act on. The commands print them as one message, without a traceback."""

from importlib.util import find_spec


class MempiError(Exception):
    """Bad input or a missing piece; the message names the cause."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise MempiError(message)


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        require(
            find_spec(module),
            f"{module} is not installed. In the mempi checkout, run: pip install -c constraints.txt '.[{extra}]'",
        )


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
