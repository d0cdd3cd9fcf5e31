"""The checks' results, as a Markdown table whose rows are printed as they end."""

import sys
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import NamedTuple

from mempi.errors import MempiError, first_line

OK = "ok"
MISSED = "missed"  # right, but short of its target
FAILED = "FAILED"
SKIPPED = "skipped"


class Result(NamedTuple):
    """What a check found."""

    status: str
    figures: str


class CannotRunError(Exception):
    """A check needs something that this machine lacks, so it is skipped."""


def judged(figures: str, faults: dict[str, bool]) -> Result:
    """A failure that names each of the faults that holds, or else a pass."""
    holding = [fault for fault, holds in faults.items() if holds]
    return Result(FAILED if holding else OK, "; ".join([*holding, figures]))


class Table:
    """Runs checks and prints their rows. Tracebacks, and whatever a library prints, go to stderr."""

    def __init__(self) -> None:
        self.has_failure = False
        print("| check | result | seconds | figures |\n|---|---|---|---|", flush=True)

    def run(self, name: str, check: Callable[[], Result]) -> bool:
        """Prints the check's row, and says whether it passed. An error is its failure, and stops no other check."""
        started = time.monotonic()
        try:
            with redirect_stdout(sys.stderr):
                status, figures = check()
        except CannotRunError as error:
            status, figures = SKIPPED, str(error)
        except MempiError as error:
            status, figures = FAILED, str(error)
        except Exception as error:
            traceback.print_exc()
            status, figures = FAILED, f"{type(error).__name__}: {first_line(error)}"
        cell = " ".join(figures.replace("|", "/").split())
        print(f"| {name} | {status} | {time.monotonic() - started:.0f} | {cell} |", flush=True)
        self.has_failure |= status == FAILED
        return status == OK
