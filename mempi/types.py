"""The records that flow through mempi, and the interfaces that plug into it.

A Suite lists tasks and makes their environment. A Memory reads a task's Context and returns Guidance. An Agent gets
that hint with every Turn and answers with an action. The Steps it took, and how they ended, are an Episode.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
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
    family: str = "text"  # such as web, terminal or code: tells an agent how its actions are written


@dataclass(frozen=True)
class Observation:
    text: str
    actions: tuple[str, ...] = ()  # empty where the environment does not list them
    screenshot: bytes | None = field(default=None, repr=False)  # PNG


class Action(str):
    """An action that says how many tokens the agent read and wrote for it. A plain string serves as well."""

    tokens: int

    def __new__(cls, text: str, tokens: int = 0) -> "Action":
        action = super().__new__(cls, text)
        action.tokens = tokens
        return action


@dataclass(frozen=True)
class Step:
    action: str
    result: str
    reward: float = 0.0
    admissible: bool = True  # the environment understood the action
    error: bool = False  # it did not, or the action went wrong
    hint: str | None = None  # the one that the agent had in view
    tokens: int = field(default=0, compare=False)  # that the agent read and wrote


@dataclass(frozen=True)
class Episode:
    task: Task
    observation: str  # the first one; the later ones are the steps' results
    steps: tuple[Step, ...]
    outcome: Outcome
    score: float = 0.0
    hint: str | None = None  # given at the start, or where the episode forked from another
    feedback: str | None = None  # for a fault, what went wrong
    looks_solved: bool | None = None  # by what the agent could see; None where only a hidden check can tell
    answer: str | None = None  # what the environment took for the final answer
    seconds: float = field(default=0.0, compare=False)

    @property
    def tokens(self) -> int:
        return sum(step.tokens for step in self.steps)

    @property
    def success(self) -> bool:
        return self.outcome == "success"

    @property
    def fault(self) -> bool:
        return self.outcome == "fault"

    @property
    def hints(self) -> list[str]:
        """Every hint that the agent was given, in order."""
        return [hint for hint, _ in groupby(step.hint for step in self.steps) if hint]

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
    earlier: tuple[Episode, ...] = ()  # the attempts so far, without what only a hidden check knows
    history: tuple[Step, ...] = ()  # empty unless the memory is asked during the episode
    screenshot: bytes | None = field(default=None, repr=False)

    @property
    def shown(self) -> tuple[str, str, bytes | None]:
        """What a guide reads."""
        return self.task.goal, self.observation, self.screenshot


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
    temperature: float = 0.0  # above zero while exploring or trying again
    seed: int = 0


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, as the model wrote it


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int = field(default=0, compare=False)  # read and written
    calls: tuple[ToolCall, ...] = ()


class LanguageModel(Protocol):
    """One whose `calls_tools` is true also takes `tools=`, a list in OpenAI's form."""

    def complete(
        self, conversations: Sequence[Messages], *, max_tokens: int, temperature: float = 0.0, seed: int = 0
    ) -> list[Reply]: ...


class Agent(Protocol):
    """Frozen. `deterministic` promises the same action for the same turn, which lets episodes be reused."""

    deterministic: bool

    def act(self, turns: Sequence[Turn]) -> Sequence[str | Exception]:
        """An action for each turn. An exception in its place makes that episode alone a fault."""


class Memory(Protocol):
    """Optional: `fit(bank, play)`, which is called first; `observe(episode)`, to learn while it is used;
    `wrap(agent)`, to act itself; `save(folder)` and `load(folder)`; `open()` and `close()` around its use.

    The built-in memories also use these names, which the comparison reads: `attach`, `caveat`, `fingerprint`,
    `measure`, `needs_bank`, `observe_attempts`, `probes`, `retry_temperature`, `settings`, `tally` and `tried`.
    """

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]: ...


class Suite(Protocol):
    """Optional: `solution(task_id)` for the reference agent, `kind(task_id)` to break results down, and `check()`,
    which is called before a run and raises MempiError for whatever is missing.

    The built-in suites also use these names, which a run reads: `fingerprint`, `is_stream`, `needs_screening`, `note`,
    `seen_share` and `workers`.
    """

    name: str
    deterministic: bool

    def task_ids(self, split: str) -> list[str]: ...

    def make_env(self) -> "gymnasium.Env[dict[str, Any], str]": ...
