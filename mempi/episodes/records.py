"""What the episode table holds: proposals, which are written before they are played, and episodes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mempi.types import Context, Episode, FaultKind, Messages, Outcome

# Why an episode was played, in the order of a run.
PILOT = "pilot"
COLLECTION = "collection"
STAGE_ONE_SEARCH = "distill_search"  # validates a candidate for the Stage 1 guide
TRUNK = "trunk"  # finds the point at which a group forks, where the guide is asked during episodes
TRAINING = "training"  # a branch of one of Stage 2's groups
SEARCH = "search"  # a further hint for such a group, from a proposer
VALIDATION = "validation"
FITTING = "fitting"  # a baseline learns from it
COMPARISON = "comparison"
OTHER = "other"  # outside any run

STAGE_TWO = (TRUNK, TRAINING, SEARCH, VALIDATION)
VALIDATIONS = (STAGE_ONE_SEARCH, VALIDATION)
PURPOSES = (PILOT, COLLECTION, STAGE_ONE_SEARCH, *STAGE_TWO, FITTING, COMPARISON, OTHER)

# Who proposed a hint. A memory and a proposer go by their own names.
NOBODY = "nobody"
GUIDE = "guide"
CRITIC = "critic"  # the default learner's choice among a task's candidates


@dataclass(frozen=True)
class Work:
    """The piece of a run that asks for episodes."""

    purpose: str = OTHER
    step: int | None = None  # of Stage 2
    memory: str | None = None  # the one that is fitted or compared


@dataclass(frozen=True)
class Proposal:
    """A hint to try on a task, or the choice to give none."""

    hint: str | None
    episode_key: str  # finds its episode; equal proposals may share one
    proposer: str = NOBODY
    token_ids: tuple[int, ...] = ()  # as the guide wrote them
    log_probs: tuple[float, ...] = ()  # of those tokens, under the guide that wrote them
    cut_off: bool = False  # the token limit ended the hint
    is_sampled: bool = False  # so that `log_probs` is the behaviour policy's; a greedy hint is not

    @property
    def log_probability(self) -> float | None:
        """With which the hint was sampled. None for a greedy, a searched or a memory's hint."""
        return sum(self.log_probs) if self.is_sampled else None


@dataclass(frozen=True)
class TaskProposals:
    """What one batch proposes for one task."""

    task_id: str
    proposals: tuple[Proposal, ...]
    context: Context | None = None  # what the guide was shown, in Stage 2
    speak_probability: float | None = None


@dataclass(frozen=True)
class Batch:
    """Proposals that were made together. The table has all of a batch or none of it."""

    work: Work
    tasks: tuple[TaskProposals, ...]
    guide_step: int | None = None  # how many updates the guide that proposed them had had
    budget_share: float = 0.0  # of Stage 2's budget, how much had been spent by then

    @property
    def episode_keys(self) -> list[str]:
        """Of its different episodes."""
        keys = (proposal.episode_key for task in self.tasks for proposal in task.proposals)
        return list(dict.fromkeys(keys))


@dataclass(frozen=True)
class EpisodeRow:
    """One episode of a run, as `read_episodes` gives it. Each try at a fault is a row of its own."""

    task_id: str
    hint: str | None  # given at the start
    score: float
    outcome: Outcome
    purpose: str  # such as collection, training, validation or comparison
    split: str | None = None
    step: int | None = None  # of Stage 2
    memory: str | None = None  # the one that was fitted or compared
    fault_kind: FaultKind | None = None
    tokens: int = 0  # that the agent read and wrote
    cost: float = 0.0  # of those tokens, at the configured prices
    seconds: float = 0.0
    temperature: float = 0.0  # of the agent
    seed: int = 0
    world: str = ""  # a hash of the agent and the environment
    key: str = ""  # a hash of the world, the task, the request and the replicate
    borrowed: bool = False  # another run paid for it, and left it in `stage_dir`
    is_probe: bool = False  # the task was played bare, to see whether a hint had caused a fault
    _load: Callable[[], Episode] | None = field(default=None, compare=False, repr=False)

    @property
    def success(self) -> bool:
        """Whether the task was solved."""
        return self.outcome == "success"

    @property
    def episode(self) -> Episode:
        """The whole episode, with its steps and its feedback. It is read from the disk each time."""
        assert self._load
        return self._load()

    @property
    def messages(self) -> Messages:
        """The conversation, for an agent that runs its own loop."""
        return self.episode.messages


Record = dict[str, Any]  # a row as JSON has it
