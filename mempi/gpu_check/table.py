"""The checks' results, as a Markdown table."""

import sys
import traceback
from collections.abc import Callable
from typing import NamedTuple

from mempi.errors import MempiError, first_line

OK = "ok"
FAILED = "FAILED"
SKIPPED = "skipped"


class Result(NamedTuple):
    """What a check found."""

    status: str
    figures: str


def judged(figures: str, faults: dict[str, bool]) -> Result:
    """A failure that names each of the faults that holds, or else a pass."""
    found = [fault for fault, holds in faults.items() if holds]
    return Result(FAILED if found else OK, "; ".join([*found, figures]))


class Table:
    """Runs checks and keeps their results. Progress and tracebacks go to stderr."""

    def __init__(self) -> None:
        self.rows: dict[str, Result] = {}

    def run(self, name: str, check: Callable[[], Result]) -> bool:
        """Adds the check's row, and says whether it passed. An error is its failure, and stops no other check."""
        print(f"{name} ...", end=" ", file=sys.stderr, flush=True)
        try:
            result = check()
        except MempiError as error:
            result = Result(FAILED, str(error))
        except Exception as error:
            traceback.print_exc()
            result = Result(FAILED, f"{type(error).__name__}: {first_line(error)}")
        print(result.status, file=sys.stderr, flush=True)
        self.rows[name] = result
        return result.status == OK

    @property
    def failed(self) -> bool:
        """Whether any check did."""
        return any(result.status == FAILED for result in self.rows.values())

    def __str__(self) -> str:
        lines = ["| check | result | figures |", "|---|---|---|"]
        for name, (status, figures) in self.rows.items():
            cell = " ".join(figures.replace("|", "/").split())
            lines.append(f"| {name} | {status} | {cell} |")
        return "\n".join(lines)
