"""Errors that a user can act on. The commands print them as one message, without a traceback."""

import sysconfig
import traceback
from collections.abc import Mapping
from importlib.util import find_spec
from types import CodeType
from typing import Any

from mempi.utils.secrets import hide_secrets

PACKAGES = ("mempi", "mempi_configs", "mempi_envs", "mempi_eval", "mempi_train")


class MempiError(Exception):
    """Bad input or a missing piece; the message names the cause, and shows no secret that it quotes."""

    def __str__(self) -> str:
        return hide_secrets(super().__str__())


class SpendingCapError(MempiError):
    """The run has spent what it may. It stops between two pieces of work, and can go on with a higher cap."""


class BudgetError(SpendingCapError):
    """The budget cannot pay for a piece of work. None of that work has been played."""


class UnavailableError(MempiError):
    """A part cannot be used in this set-up. `memories=[all]` leaves such a memory out, with a note."""


class MissingExtraError(UnavailableError):
    """An optional dependency is not installed."""


class TaskTooLongError(MempiError):
    """A task does not fit a model's prompt, even without its observation. Other tasks can go on."""


class BrokenTaskError(Exception):
    """One task cannot be set up or graded here, and trying again will not help."""


class NodeLostError(Exception):
    """The machine that was playing an episode is gone. All its episodes fail at once, and others can play them."""


def require(condition: object, message: str) -> None:
    """Raises a MempiError with the message unless the condition holds."""
    if not condition:
        raise MempiError(message)


def require_extra(extra: str, *modules: str) -> None:
    """Names the command that installs the extra, unless all its modules are there."""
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
    """The start of an error's message, without secrets, or its type if it has none."""
    return next(iter(hide_secrets(str(error)).strip().splitlines()), type(error).__name__)


def is_users_code(code: CodeType, module_globals: Mapping[str, Any]) -> bool:
    """False for mempi's own code, for an installed library's, and for what either of them generates."""
    names = {name: module_globals.get(name) for name in ("__name__", "__package__")}
    return is_users_module({**names, "__file__": code.co_filename})


def is_users_module(module_globals: Mapping[str, Any]) -> bool:
    """The same, of a module."""
    if str(module_globals.get("__package__")).split(".")[0] in PACKAGES:
        return False
    file = module_globals.get("__file__")
    if not file or file.startswith("<"):
        is_namespace = "__path__" in module_globals and not file
        return is_namespace or module_globals.get("__name__") == "__main__"  # typed in, or given with -c
    return not file.startswith(tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))))


def user_location(error: BaseException) -> str | None:
    """The file and line of the innermost frame that is neither mempi's nor an installed library's."""
    # The first frame is the one that caught the error.
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))[1:]):
        if is_users_code(frame.f_code, frame.f_globals):
            return f"{frame.f_code.co_filename}, line {line}"
    return None


def describe(error: BaseException) -> str:
    """An error in one line: its type, its message and, if it passed through a user's code, their file and line."""
    location = user_location(error)
    return f"{type(error).__name__}: {first_line(error)}" + (f" ({location})" if location else "")
