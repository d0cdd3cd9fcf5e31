"""Which errors cost a comparison one memory, and which stop the whole run."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from mempi.agents import endpoint
from mempi.errors import MempiError, SpendingCapError, describe
from mempi.rollout import memory_calls, scheduler
from mempi.utils.text import clipped, encodable

log = logging.getLogger(__name__)

MAX_CAUSE_CHARS = 500


class Failures:
    """The memories that failed, each with its error."""

    def __init__(self) -> None:
        self.errors: dict[str, Exception] = {}

    @property
    def causes(self) -> dict[str, str]:
        """A line of text for each."""
        return {name: _cause(error) for name, error in self.errors.items()}

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        """An error in the block is recorded as that memory's, unless it stops the run."""
        try:
            yield
        except Exception as error:
            if stops_the_run(error):
                raise
            log.warning("%s failed, and is left out: %s", name, _cause(error))
            traceback.clear_frames(error.__traceback__)  # or they would keep its model in memory
            self.errors[name] = error

    def as_one_error(self) -> Exception:
        """For a comparison in which every memory failed."""
        if len(self.errors) == 1:
            return next(iter(self.errors.values()))
        return MempiError("every memory failed:" + "".join(f"\n  {name}: {why}" for name, why in self.causes.items()))


def stops_the_run(error: Exception) -> bool:
    """Whether it is a spending cap, an endpoint's refusal of the key or the model, or trouble on the agent's side.

    A memory plays episodes, and an episode may ask the memory, so the innermost of the two is the one that failed.
    """
    if isinstance(error, SpendingCapError):
        return True
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, MempiError) and endpoint.__name__ in modules:
        return True
    sides = [name for name in modules if name in (scheduler.__name__, memory_calls.__name__)]
    return sides[-1:] == [scheduler.__name__]


def _cause(error: Exception) -> str:
    said = str(error) if isinstance(error, MempiError) else describe(error)
    return clipped(encodable(" ".join(said.split())), MAX_CAUSE_CHARS)
