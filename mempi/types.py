"""The records that flow through mempi, and the protocols that plug into it.

    tasks -> episodes -> bank -> Stage 1 guide -> hints -> episodes -> rewards -> advantages -> update

Training and evaluation ask the world for one thing: play this `Task` with this hint (a `Request`), and say how it went
(an `Episode`). Whatever answers is a `Rollout`; the word names what plays, not the trajectory. There are
two kinds:

- Your own `RolloutFunction` plays the whole episode and returns a `RolloutResult`.
- mempi runs the loop between a Gymnasium `Suite` and an `Agent`, which answers each `Turn` with an action.

A `Hinter` turns episodes into a `Bank`. A `Memory`, such as a trained guide, reads a task's `Context` and returns
`Guidance`. In Stage 2 a `Reward` scores each episode, and a `GroupAdvantage` compares the episodes of one task.

The optional hooks of agents, suites and memories are on `BaseAgent`, `BaseSuite` and `BaseMemory`.
"""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import gymnasium

SPLITS = ("train", "validation", "test", "all")
MODEL_LABELLED = "model-labelled"

Outcome = Literal["success", "failure", "fault"]  # a fault is an outage or a crash, and never becomes a reward
FaultKind = Literal[
    "crash",  # the agent or the environment raised an error, or died
    "timeout",
    "bad_result",  # such as a score that is no finite number
    "outage",  # of an endpoint, the network or the machine; never a hint's doing
    "lost_node",  # likewise, of one machine of a cluster
    "broken_task",  # it cannot be set up or graded here
]
Messages = Sequence[Mapping[str, Any]]  # in OpenAI's chat format


# Tasks and episodes


@dataclass(frozen=True)
class Task:
    """Something for the agent to do. A memory reads `goal` and `observation`, and never `data` or `kind`."""

    id: str
    goal: str
    family: str = "text"  # the action syntax, such as web, terminal or code; it picks a built-in agent's prompt
    observation: str = ""  # what else is known at the start
    data: Any = field(default=None, compare=False)  # your own, such as the gold answer; only your function gets it
    kind: str = ""  # any category of your own, by which results are broken down


@dataclass(frozen=True)
class Step:
    """One action, and what came of it. In a conversation, each tool call or reply is a step."""

    action: str
    result: str
    reward: float = 0.0
    admissible: bool = True  # the environment understood the action
    error: bool = False  # it did not, or the action went wrong
    hint: str | None = None  # the one that the agent had in view
    tokens: int = field(default=0, compare=False)  # that the agent read and wrote


@dataclass(frozen=True)
class Request:
    """An episode to play: a task, with a hint or without."""

    task_id: str
    hint: str | None = None
    prefix: tuple[Step, ...] = ()  # steps to replay before the hint is given; only the Gymnasium rollout gets any
    temperature: float = 0.0  # of the agent; above zero while exploring or trying again
    seed: int = 0


@dataclass(frozen=True)
class Episode:
    """One play of a task, from any rollout."""

    task: Task
    observation: str  # the first one; the later ones are the steps' results
    steps: tuple[Step, ...]
    outcome: Outcome
    score: float = 0.0
    hint: str | None = None  # given at the start, or where the episode forked from another
    feedback: str | None = None  # for a fault, what went wrong
    looks_solved: bool | None = None  # by what the agent could see; None where only the scorer can tell
    answer: str | None = None  # what the environment took for the final answer
    seconds: float = field(default=0.0, compare=False)
    messages: Messages = field(default=(), compare=False, repr=False)  # from a log, or an agent's own loop
    reported_tokens: int = field(default=0, compare=False)  # the tokens that such an agent says it used
    outcome_source: str = field(default="", compare=False)  # where a log states none: presumed, or model-labelled
    fault_kind: FaultKind | None = None  # of a fault; a failure has one if it is a fault that its hint caused
    cost: float = field(default=0.0, compare=False)  # of the agent's tokens, at the configured prices
    key: str = field(default="", compare=False, repr=False)  # finds it in the run's episode table

    @property
    def tokens(self) -> int:
        """All that the agent read and wrote."""
        return self.reported_tokens + sum(step.tokens for step in self.steps)

    @property
    def success(self) -> bool:
        """Whether the task was solved."""
        return self.outcome == "success"

    @property
    def fault(self) -> bool:
        """Whether the episode broke down, and so says nothing of the agent or the hint."""
        return self.outcome == "fault"

    @property
    def blamed_on_hint(self) -> bool:
        """Whether it is a failure because it broke down again and again with its hint, and not without."""
        return self.outcome == "failure" and self.fault_kind is not None

    @property
    def is_conversation(self) -> bool:
        """Whether it comes from a log or from an agent's own messages, and not from the Gymnasium loop."""
        return bool(self.messages) or self.task.family == "log"

    @property
    def hints(self) -> list[str]:
        """Every hint that the agent was given, in order."""
        in_view = [step.hint for step in self.steps] or [self.hint]
        return [hint for hint, _ in groupby(in_view) if hint]

    @property
    def merit(self) -> tuple[bool, float, int]:
        """Orders a task's episodes: success, then score, then brevity."""
        return self.success, self.score, -len(self.steps)


# An agent with a loop of its own


@dataclass(frozen=True)
class RolloutResult:
    """How one episode of your own agent went."""

    score: float
    success: bool | None = None  # None: the score reaches env.success_score, which is 1 unless you set it
    messages: Sequence[Any] = ()  # the conversation, as your model's API or framework has it; hinters read it
    feedback: str | None = None  # what the scorer has to say; model hinters read it
    tokens: int | None = None  # that the agent read and wrote
    looks_solved: bool | None = None  # whether the agent believes it is done; if so, no memory has it try again
    answer: str | None = None  # where looks_solved is None, the attempts end once their answers agree


class RolloutFunction(Protocol):
    """Plays one whole episode, sync or async. If it also declares `seed` or `temperature`, it is given them."""

    def __call__(self, task: Task, hint: str | None, /) -> RolloutResult | float | Awaitable[RolloutResult | float]:
        """A bare number or bool is the score. An exception or a time-out makes the episode a fault."""


# An agent in the Gymnasium loop


@dataclass(frozen=True)
class Observation:
    """What the environment shows now."""

    text: str
    actions: tuple[str, ...] = ()  # empty where the environment does not list them
    screenshot: bytes | None = field(default=None, repr=False)  # PNG


@dataclass(frozen=True)
class Turn:
    """All that an agent may know when it acts."""

    task: Task
    start: str  # the first observation
    history: tuple[Step, ...]
    observation: Observation
    hint: str | None = None
    temperature: float = 0.0  # above zero while exploring or trying again
    seed: int = 0
    episode_id: str = field(default="", compare=False)  # the same for all turns of one episode, and for no other


class Action(str):
    """An action with the tokens that the agent read and wrote for it, and their cost. A plain string serves as well."""

    tokens: int
    cost: float

    def __new__(cls, text: str, tokens: int = 0, cost: float = 0.0) -> "Action":
        action = super().__new__(cls, text)
        action.tokens = tokens
        action.cost = cost
        return action


class Agent(Protocol):
    """A frozen agent. `BaseAgent` adds the optional `end_episode` hook."""

    deterministic: bool  # promises the same action for the same turn, which lets episodes be reused

    def act(self, turns: Sequence[Turn]) -> Sequence[str | Exception]:
        """An action for each turn. An exception in its place makes that episode alone a fault."""


class Suite(Protocol):
    """Tasks, and the Gymnasium environment that plays them. `BaseSuite` has the optional hooks."""

    name: str
    deterministic: bool  # the same actions always have the same results

    def task_ids(self, split: str) -> list[str]:
        """The tasks of `train`, `validation`, `test` or `all`."""

    def make_env(self) -> "gymnasium.Env[dict[str, Any], str]":
        """A new environment. Its `reset` is given `options={"task_id": …}`."""


# The bank


@dataclass(frozen=True)
class Hint:
    """For the bank: the text that a hinter wrote, and the episodes that it learned it from."""

    text: str
    sources: tuple[Episode, ...]
    kind: str = field(default="", compare=False)  # where a hinter writes several kinds; distill.search chooses one


class Hinter(Protocol):
    """Turns episodes into hints for the bank."""

    def write(self, tries: Sequence[Sequence[Episode]]) -> list[list[Hint]]:
        """The hints for each task, from that task's episodes."""


@dataclass(frozen=True)
class Entry:
    """A row of the bank: (task, observation) -> hint, with where the hint came from."""

    task: str  # the task's goal
    observation: str
    hint: str
    task_id: str = ""
    trajectories: tuple[str, ...] = ()  # ids in trajectories.jsonl
    hinter: str = ""
    screenshot: bytes | None = field(default=None, repr=False)
    hint_kind: str = field(default="", compare=False)


Bank = Sequence[Entry]


# Memories


@dataclass(frozen=True)
class Context:
    """All that a memory may know when it is asked."""

    task: Task
    observation: str
    attempt: int = 0
    earlier: tuple[Episode, ...] = ()  # the attempts so far, without what only the scorer knows
    history: tuple[Step, ...] = ()  # empty unless the memory is asked during the episode
    screenshot: bytes | None = field(default=None, repr=False)

    @property
    def shown(self) -> tuple[str, str, bytes | None]:
        """What a guide reads."""
        return self.task.goal, self.observation, self.screenshot


@dataclass(frozen=True)
class Guidance:
    """A memory's answer: a hint, or silence."""

    text: str | None = None  # None abstains
    speak_probability: float | None = None  # None from a memory that does not estimate one


class Memory(Protocol):
    """Anything that gives hints. `BaseMemory` has the optional hooks."""

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        """Guidance for each context."""


# Reinforcement learning. A group is one task's branches: episodes from the same start, each with a hint or without.


class Reward(Protocol):
    """What a branch earns."""

    def __call__(self, episode: Episode, length_share: float, /) -> float:
        """`length_share` is the hint's tokens over the most allowed, and 0 where the guide abstained."""


@dataclass(frozen=True)
class Advantages:
    """One entry for each branch. A branch that abstained has no content, and its entry is not read."""

    decision: Sequence[float]  # of having spoken, or of having abstained
    content: Sequence[float]  # of the hint's tokens


class GroupAdvantage(Protocol):
    """Compares the branches of a group, as GRPO does."""

    def __call__(self, rewards: Sequence[float], spoke: Sequence[bool], /) -> Advantages:
        """Both have an entry for each branch."""


class TokenAdvantage(Protocol):
    """Compares one hint with a critic, as PPO does."""

    def __call__(self, reward: float, values: Sequence[float], /) -> list[float]:
        """An advantage for each token, given the critic's value before it."""


class StepCallback(Protocol):
    """Hears of each training step, on rank 0."""

    def __call__(self, stage: str, step: int, metrics: Mapping[str, Any], /) -> None:
        """`stage` is `distill`, `reinforce` or `validation`, and `metrics` is that line of metrics.jsonl."""


# Language models, for hinters, reflections and judges


@dataclass(frozen=True)
class ToolCall:
    """A call that a model asked for."""

    id: str
    name: str
    arguments: str  # JSON, as the model wrote it
    sent_back: Mapping[str, Any] = field(default_factory=dict, compare=False)  # fields that its server needs again


@dataclass(frozen=True)
class Reply:
    """What a model answered."""

    text: str
    tokens: int = field(default=0, compare=False)  # read and written
    calls: tuple[ToolCall, ...] = ()
    cut: bool = False  # the token limit ended it, and not the model
    thought: str | None = None  # what a reasoning model wrote before `text`; empty if it thought in secret
    cost: float = field(default=0.0, compare=False)  # at the endpoint's configured prices
    sent_back: Mapping[str, Any] = field(default_factory=dict, compare=False)  # fields to repeat with `calls`
    refused: bool = False  # the server would not take the prompt, so there is no text

    @property
    def cut_thinking(self) -> bool:
        """Whether the token limit came before any answer did."""
        return self.cut and self.thought is not None and not (self.text or self.calls)


class LanguageModel(Protocol):
    """A chat model. One whose `calls_tools` is true also takes `tools=`, a list in OpenAI's form."""

    def complete(
        self, conversations: Sequence[Messages], *, max_tokens: int, temperature: float = 0.0, seed: int = 0
    ) -> list[Reply]:
        """A reply to each conversation."""
