"""Errors that a user can act on. The commands print them as one message, without a traceback."""

from importlib.util import find_spec


class MempiError(Exception):
    """Bad input or a missing piece; the message names the cause."""


class SpendingCapError(MempiError):
    """The run has spent what it may. It stops between two pieces of work, and can go on with a higher cap."""


class MissingExtraError(MempiError):
    """An optional dependency is not installed."""


class BrokenTaskError(Exception):
    """One task cannot be set up or graded here, and trying again will not help."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise MempiError(message)


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if not _installed(module):
            raise MissingExtraError(
                f"{module} is not installed. In the mempi checkout, run: pip install -c constraints.txt -e '.[{extra}]'"
            )


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # of a dotted name's parent
        return False


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
