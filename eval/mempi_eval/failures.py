"""Which errors cost a comparison one memory, and which stop the whole run."""

import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mempi.errors import MempiError, SpendingCapError, describe
from mempi.llm import endpoint
from mempi.rollout import memory_calls, scheduler
from mempi.rollout.retrying import TooManyFaultsError
from mempi.utils.text import clipped, encodable

log = logging.getLogger(__name__)

MAX_CAUSE_CHARS = 500


class Failures:
    """Which of the memories in `names` failed, and why."""

    def __init__(self, names: Sequence[str]) -> None:
        self._causes: dict[str, str | None] = dict.fromkeys(names)
        self._lone_error: Exception | None = None

    @property
    def causes(self) -> dict[str, str]:
        """A line of text for each that failed, in the order of `names`."""
        return {name: cause for name, cause in self._causes.items() if cause is not None}

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        """An error in the block is recorded as that memory's, unless it stops the run."""
        try:
            yield
        except Exception as error:
            if stops_the_run(error):
                raise
            self._causes[name] = _cause(error)
            log.warning("%s failed, and is left out: %s", name, self._causes[name])
            if len(self._causes) == 1:  # otherwise its traceback would keep its model beside the next memory's
                self._lone_error = error

    def as_one_error(self) -> Exception:
        """For a comparison in which every memory failed."""
        if self._lone_error:
            return self._lone_error
        return MempiError("every memory failed:" + "".join(f"\n  {name}: {why}" for name, why in self.causes.items()))


def stops_the_run(error: Exception) -> bool:
    """Whether it is an endpoint's refusal of the key or the model, or trouble on the agent's side.

    A memory plays episodes, and an episode may ask the memory, so the innermost of the two is the one that failed.
    """
    if isinstance(error, SpendingCapError):  # the table is made from the memories that the budget did pay for
        return False
    if isinstance(error, TooManyFaultsError):
        return True
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, MempiError) and endpoint.__name__ in modules:
        return True
    sides = [name for name in modules if name in (scheduler.__name__, memory_calls.__name__)]
    return sides[-1:] == [scheduler.__name__]


def _cause(error: Exception) -> str:
    said = str(error) if isinstance(error, MempiError) else describe(error)
    return clipped(encodable(" ".join(said.split())), MAX_CAUSE_CHARS)
