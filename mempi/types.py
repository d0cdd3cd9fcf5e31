"""The records that flow through mempi, and the interfaces that plug into it.

A Suite lists tasks and makes their environment. A Memory reads a task's Context and returns Guidance. An Agent gets
that hint with every Turn and answers with an action. The Steps it took, and how they ended, are an Episode.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import gymnasium

SPLITS = ("train", "validation", "test", "all")

Outcome = Literal["success", "failure", "fault"]
Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Task:
    id: str
    goal: str


@dataclass(frozen=True)
class Observation:
    text: str
    actions: tuple[str, ...] = ()  # empty where the environment does not list them


@dataclass(frozen=True)
class Step:
    action: str
    result: str
    reward: float = 0.0
    admissible: bool = True


@dataclass(frozen=True)
class Episode:
    task: Task
    observation: str  # the first one; the later ones are the steps' results
    steps: tuple[Step, ...]
    outcome: Outcome
    score: float = 0.0
    hint: str | None = None
    feedback: str | None = None  # for a fault, what went wrong

    @property
    def success(self) -> bool:
        return self.outcome == "success"

    @property
    def fault(self) -> bool:
        return self.outcome == "fault"

    @property
    def merit(self) -> tuple[bool, float, int]:
        """Orders a task's episodes: success, then score, then brevity."""
        return self.success, self.score, -len(self.steps)


@dataclass(frozen=True)
class Context:
    """All that a memory may know when it is asked."""

    task: Task
    observation: str
    attempt: int = 0
    earlier: tuple[Episode, ...] = ()


@dataclass(frozen=True)
class Guidance:
    text: str | None = None  # None abstains
    speak_probability: float | None = None  # None from a memory that has no gate


@dataclass(frozen=True)
class Turn:
    """All that an agent may know when it acts."""

    task: Task
    start: str
    history: tuple[Step, ...]
    observation: Observation
    hint: str | None = None
    temperature: float = 0.0  # above zero only while exploring
    seed: int = 0


@dataclass(frozen=True)
class Reply:
    text: str


class LanguageModel(Protocol):
    def complete(
        self, conversations: Sequence[Messages], *, max_tokens: int, temperature: float = 0.0, seed: int = 0
    ) -> list[Reply]: ...


class Agent(Protocol):
    """Frozen. `deterministic` promises the same action for the same turn, which lets episodes be reused."""

    deterministic: bool

    def act(self, turns: Sequence[Turn]) -> list[str]: ...


class Memory(Protocol):
    """A memory that learns from the bank also has `fit(bank, play)`, which evaluation calls first."""

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]: ...


class Suite(Protocol):
    """Optional: `solution(task_id)` for the reference agent, and `kind(task_id)` to break results down."""

    name: str
    deterministic: bool

    def task_ids(self, split: str) -> list[str]: ...

    def make_env(self) -> "gymnasium.Env[dict[str, Any], str]": ...
