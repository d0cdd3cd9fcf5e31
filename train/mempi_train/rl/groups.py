"""A step's experience: for each task, a group of branches that the agent has played from the same point."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from mempi.episodes.records import GUIDE
from mempi.guide.sampling import Sample
from mempi.objective.advantages import silence_gain
from mempi.types import Context, Episode


@dataclass
class Branch:
    """One play of a group's task, with a sampled hint or with none."""

    sample: Sample | None  # None: the guide abstained
    episode: Episode
    reward: float
    decision_advantage: float = 0.0
    content_advantages: Sequence[float] = ()  # one a token
    length_share: float = 0.0  # the tokens of all its hints, over the most that one may have
    is_repeat: bool = False  # it shares the episode of an earlier branch with the same hint
    proposer: str = GUIDE  # or the name of the `Proposer` whose hint it is

    @property
    def ids(self) -> tuple[int, ...]:
        """The hint's token ids; none where the guide abstained."""
        return self.sample.ids if self.sample else ()


@dataclass
class Group:
    """The branches of one task, which are compared with each other."""

    context: Context
    prompt: Sequence[int]  # token ids
    features: Tensor  # [width]: the hidden state that the decision head reads
    speak_probability: float
    branches: list[Branch]
    estimated_delta: float | None = None  # a critic's
    stale_probability: float | None = None  # of speaking, where an older guide made the decisions
    searched: dict[str, Branch] = field(default_factory=dict)  # by hint, without samples: what the proposers tried

    @property
    def sampler_probability(self) -> float:
        """The speak probability that `decide` was given."""
        return self.speak_probability if self.stale_probability is None else self.stale_probability

    @property
    def rewards(self) -> list[float]:
        """Of each branch."""
        return [branch.reward for branch in self.branches]

    @property
    def spoke(self) -> list[bool]:
        """Whether each branch has a hint."""
        return [branch.sample is not None for branch in self.branches]

    @property
    def delta(self) -> float | None:
        """Δ: what abstaining earned over speaking. None unless both were tried, or a critic estimates it."""
        return silence_gain(self.rewards, self.spoke) if self.estimated_delta is None else self.estimated_delta

    @property
    def all_failed(self) -> bool:
        """Whether no branch succeeded."""
        return not any(branch.episode.success for branch in self.branches)


Plan = list[tuple[Group, list[Sample | None]]]  # groups without branches, and the hint of each branch to be played
