"""The records of a log that give no episode: each is counted, and the first few are named."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from mempi.errors import MempiError, first_line

log = logging.getLogger(__name__)

MAX_NAMED = 5
WAY_OUT = "From Python, train(logs=…) also takes records that your own code has made"


class MisreadingError(MempiError):
    """Going on would lose calls or replies, or confuse episodes. It stops the run, in a folder too."""


class LeftOut:
    """The place and the cause of each record that was left out."""

    def __init__(self) -> None:
        self.causes: list[str] = []

    def add(self, cause: str) -> None:
        """Counts a record. `cause` begins with its place."""
        self.causes.append(cause)

    @contextmanager
    def if_bad(self, where: str) -> Iterator[None]:
        """Leaves out the record at `where` if the block finds that it has not the shape that its fields promise."""
        try:
            yield
        except MisreadingError:
            raise
        except KeyError as error:
            self.add(f"{where}: {error} is missing")
        except (AttributeError, MempiError, RecursionError, TypeError, ValueError) as error:
            cause = first_line(error)
            self.add(cause if cause.startswith(where) else f"{where}: {cause}")

    def warn(self) -> None:
        """Names the first few, and counts the rest."""
        for cause in self.causes[:MAX_NAMED]:
            log.warning("a record is left out: %s", cause)
        if len(self.causes) > MAX_NAMED:
            log.warning("%d records are left out in all", len(self.causes))
