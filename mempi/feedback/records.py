"""The record of one conversation's guidance, and the ways in which feedback is refused."""

from dataclasses import dataclass

from mempi.errors import MempiError

HELD_OUT = "held-out"  # no hint, whatever the guide says
USUAL = "usual"  # the guide's decision, and its likeliest hint
EXPLORING = "exploring"  # a sampled hint, whatever the decision


@dataclass(frozen=True)
class Record:
    """What a conversation was given, how likely that was, and how it ended."""

    id: str
    time: float  # seconds since 1970
    conversation: str | None  # a digest, by which its later turns find it
    version: str  # of the guide
    task: str
    observation: str
    screenshot: bytes | None
    arm: str
    hint: str | None
    speak_probability: float  # the decision head's
    probability: float  # that this context got this very hint, or else none, over all the arms
    hint_probability: float  # that it got any hint
    holdout: float  # the share of conversations that was being held out
    score: float | None = None

    @property
    def shown(self) -> tuple[str, str, bytes | None]:
        """The guide's input."""
        return self.task, self.observation, self.screenshot


class FeedbackError(MempiError):
    """Feedback that is not recorded. `status` is the HTTP one."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
