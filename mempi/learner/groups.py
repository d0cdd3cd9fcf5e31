"""A situation's group: silence and every hint that is a candidate there, with the critic's belief about their values.

The group says what is worth playing next, and what the content head is to learn.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mempi.learner.critic import Belief, Critic
from mempi.learner.evidence import MAX_RECURRING_HINTS, Evidence, Situation
from mempi.learner.grounding import Grounding
from mempi.learner.similarity import situation_terms, words_in

MAX_OWN_HINTS = 64  # of a situation that has had more: half that did best when played, and half the latest
MAX_NEIGHBOURS = 12  # whose winning hints a situation borrows
WINNING_SHARE = 0.75  # of the range, above the lowest reward
DOUBT_DRAWS = 32
# Of the posterior's spread, in the draw that chooses what to play. Among dozens of candidates, the winner of a full
# draw is mostly a poor hint that was lucky.
EXPLORATION = 0.6
# Of the softmax over advantages, as a share of the rewards' range. A hint that is this much worse gets 1/e the weight.
TEMPERATURE = 0.05
MAX_TARGETS = 2
LEAST_TARGET_SHARE = 0.5  # of the best hint's weight; a lighter one is not worth its forward pass
LEAST_WORTH = 0.1  # of the range; a hint that is no further above the lowest reward is not taught
LEAST_GATE = 0.2
# Of the range, for a hint that is misplaced or made up. It is no ban, since that hint may be the very advice.
UNGROUNDED_COST = 0.25


@dataclass(frozen=True)
class ValuedGroup:
    """Tensors are [hints], with silence first."""

    situation: Situation
    hints: Sequence[str | None]
    belief: Belief  # about the reward, before a hint pays its costs
    costs: Tensor  # for its length, and for being misplaced or made up
    is_borrowed: Tensor  # the hint comes from other situations, and nothing speaks for it in this one
    is_idea: Tensor  # the user gave the hint for every task
    lowest: float  # of the rewards so far
    highest: float
    reward_range: float

    def worth_playing(
        self, count: int, generator: torch.Generator, ruled_out: Collection[str | None] = ()
    ) -> list[str | None]:
        """Thompson sampling: the different winners of `count` draws from the belief.

        A choice in `ruled_out` wins only if there is no other.
        """
        values = self._possible_values(count, generator, EXPLORATION)
        is_ruled_out = torch.tensor([hint in ruled_out for hint in self.hints])
        winners = values.masked_fill(is_ruled_out, -torch.inf).argmax(1).tolist()
        return [self.hints[place] for place in dict.fromkeys(winners)]

    def doubt(self, generator: torch.Generator) -> float:
        """The reward that is expected to be lost by taking today's best choice for the best."""
        values = self._possible_values(DOUBT_DRAWS, generator)
        return float(values.max(1).values.mean() - values.mean(0).max())

    def targets(self) -> dict[str, float]:
        """The hints to teach, weighted by a softmax of their advantages. There are none if no hint is any good.

        The weights sum to the square of `soundness`, since a half-right hint teaches its wrong half too.
        """
        if self.worth() < LEAST_WORTH:
            return {}
        values = self._cautious_values()[1:]
        advantages = values - values.mean()
        weights = (advantages / (TEMPERATURE * self.reward_range)).softmax(0)
        heaviest = weights.round(decimals=6).argsort(descending=True, stable=True)[:MAX_TARGETS]
        kept = heaviest[weights[heaviest] >= LEAST_TARGET_SHARE * weights.max()]
        hints = [self.hints[1 + place] or "" for place in kept.tolist()]
        shares = weights[kept] / weights[kept].sum()
        return dict(zip(hints, (self.soundness() ** 2 * shares).tolist(), strict=True))

    def worth(self) -> float:
        """What the best hint is believed to earn, from 0 at the lowest reward so far to 1 at the highest."""
        if len(self.hints) == 1:
            return 0.0
        return float(((self.belief.mean[self._best_hint()] - self.lowest) / self.reward_range).clamp(0, 1))

    def soundness(self) -> float:
        """How much of the best hint is believed to be right, which is its `worth` unless it is an idea.

        An idea states no facts of the task. Where the best one earns little, the task is hard, and it is still right.
        """
        is_idea = len(self.hints) > 1 and bool(self.is_idea[self._best_hint()])
        return 1.0 if is_idea else self.worth()

    def gate(self) -> float:
        """The Δ gate, made soft: from 1 where the best hint gains much over silence, down to a little where none does.

        It never shuts, since the decision head may speak there too.
        """
        values = self._cautious_values()
        gain = float(values.max() - values[0]) / self.reward_range
        return min(LEAST_GATE + 2 * gain, 1.0)

    def _best_hint(self) -> int:
        return 1 + int(self._cautious_values()[1:].argmax())

    def _cautious_values(self) -> Tensor:
        """A borrowed hint must be a standard deviation ahead before it displaces the situation's own."""
        caution = self.is_borrowed * self.belief.covariance.diagonal().sqrt()
        return self.belief.mean - caution - self.costs

    def _possible_values(self, count: int, generator: torch.Generator, spread: float = 1.0) -> Tensor:
        """[count, hints]. No hint is expected to beat the best reward so far, so a solved task is left alone."""
        values = self.belief.mean.lerp(self.belief.draw(count, generator), spread)
        capped = values.clamp(max=self.highest) if self.highest > self.lowest else values
        return capped + 1e-3 * values - self.costs  # the small term orders those at the cap


class Gains(NamedTuple):
    """The critic's belief about what speaking gains. Both are [situations]."""

    mean: Tensor
    variance: Tensor


class Valuer:
    """Makes groups from the evidence. `length_cost` is what a hint pays for its length, in units of reward."""

    def __init__(self, evidence: Evidence, length_cost: Callable[[str], float] = lambda hint: 0.0) -> None:
        self.evidence = evidence
        self.critic = Critic(evidence)
        self.length_cost = length_cost
        self.grounding = Grounding(evidence)
        self._recurring_hints = evidence.recurring_hints()
        self._lone_winners = evidence.lone_winners(self.critic.lowest + WINNING_SHARE * self.critic.reward_range)

    def groups(
        self, situations: Sequence[Situation], new_hints: Mapping[Situation, Sequence[str]] | None = None
    ) -> list[ValuedGroup]:
        """One for each situation. `new_hints` are further candidates, such as those that the guide has just written."""
        own_hints = [
            [None, *self._hints_of(situation), *(new_hints or {}).get(situation, ())] for situation in situations
        ]
        candidates = [
            list(dict.fromkeys([*own, *self._recurring_hints, *of_neighbours]))
            for own, of_neighbours in zip(own_hints, self._hints_of_neighbours(situations), strict=True)
        ]
        beliefs = self.critic.beliefs(list(zip(situations, candidates, strict=True)))
        return [
            ValuedGroup(
                situation,
                hints,
                belief,
                torch.tensor([self._cost(situation, hint) if hint else 0.0 for hint in hints]),
                torch.tensor([hint not in own for hint in hints]),
                torch.tensor([hint in self.evidence.ideas for hint in hints]),
                self.critic.lowest,
                self.critic.highest,
                self.critic.reward_range,
            )
            for situation, own, hints, belief in zip(situations, own_hints, candidates, beliefs, strict=True)
        ]

    def gains(self, situations: Sequence[Situation], hints: Sequence[str | None]) -> Gains:
        """What each hint earns in its situation over silence, before it pays for its length."""
        critic = self.critic
        pairs = [[None, hint] if hint else [None] for hint in hints]
        means = []
        variances = []
        for belief in critic.beliefs(list(zip(situations, pairs, strict=True))):
            values = belief.mean.clamp(critic.lowest, critic.highest)
            covariance = belief.covariance
            means.append(float(values[-1] - values[0]))
            variances.append(float(covariance[0, 0] + covariance[-1, -1] - 2 * covariance[0, -1]))
        return Gains(torch.tensor(means), torch.tensor(variances))

    def _cost(self, situation: Situation, hint: str) -> float:
        is_ungrounded = self.grounding.is_misplaced(situation, hint) or self.grounding.is_made_up(situation, hint)
        return self.length_cost(hint) + is_ungrounded * UNGROUNDED_COST * self.critic.reward_range

    def _hints_of_neighbours(self, situations: Sequence[Situation]) -> list[list[str]]:
        """Free-form hints seldom recur. Where few do, a situation borrows the winners of those most like it.

        It takes none that names what only the other situation has, such as its customer.
        """
        count = min(MAX_NEIGHBOURS, MAX_RECURRING_HINTS - len(self._recurring_hints))
        if not (count and situations and self._lone_winners):
            return [[] for _ in situations]
        neighbours, hints = zip(*self._lone_winners, strict=True)
        particulars = [words_in(hint) & situation_terms(neighbour) for neighbour, hint in self._lone_winners]
        borrowed = []
        for situation, row in zip(
            situations, self.critic.kernel.situation_cosines(situations, neighbours), strict=True
        ):
            terms = situation_terms(situation)
            by_likeness = row.round(decimals=6).argsort(descending=True, stable=True)
            alike = by_likeness[row[by_likeness] > 0].tolist()
            borrowed.append([hints[place] for place in alike if particulars[place] <= terms][:count])
        return borrowed

    def _hints_of(self, situation: Situation) -> list[str]:
        hints = self.evidence.hints.get(situation, [])
        if len(hints) > MAX_OWN_HINTS:
            played = self.evidence.played
            means = {hint: played[situation, hint].mean for hint in hints if (situation, hint) in played}
            proven = sorted(means, key=means.__getitem__)[-MAX_OWN_HINTS // 2 :]
            hints = [*proven, *hints[len(proven) - MAX_OWN_HINTS :]]
        return [*hints, *self.evidence.ideas]
