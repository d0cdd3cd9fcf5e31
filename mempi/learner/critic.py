"""The critic: a Gaussian process that values any hint in any situation, and says how sure it is.

A task has few episodes, and they are noisy. The critic pools each with those of like tasks and like hints.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from mempi.learner.evidence import Choice, Evidence, Situation, Tally
from mempi.learner.kernel import Kernel

# An exact fit takes cubic time. So more choices than this are dealt out to several fits, whose beliefs are multiplied
# (a Bayesian committee machine: Tresp, 2000).
BLOCK_SIZE = 1536
QUERIED_AT_ONCE = 256  # choices
# What a hint from hindsight may be worth, in episodes. The one that best foretells the played episodes is taken.
HINDSIGHT_WEIGHTS = (0.25, 1.0, 0.03)
HINDSIGHT_NOISE = 0.3  # even an agent without noise may not do again what it is told that it did
JITTER = 1e-4


class Belief(NamedTuple):
    """The critic's posterior over the values of one situation's hints, in units of reward."""

    mean: Tensor  # [hints]
    covariance: Tensor  # [hints, hints]

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """[count, hints]: values that the episodes so far leave possible."""
        noise = torch.randn(count, len(self.mean), generator=generator, dtype=self.mean.dtype)
        return self.mean + noise @ torch.linalg.cholesky(self.covariance).T


class _Row(NamedTuple):
    choice: Choice
    tally: Tally
    is_played: bool


class _Block(NamedTuple):
    choices: list[Choice]
    factor: Tensor  # the Cholesky factor of their covariance, with noise
    whitened: Tensor  # their standardised rewards, divided by it


class Critic:
    """Fitted to the evidence as it is made. Its time grows no faster than the evidence does."""

    def __init__(self, evidence: Evidence) -> None:
        rows = [_Row(choice, tally, True) for choice, tally in evidence.played.items()]
        rows += [_Row(choice, tally, False) for choice, tally in evidence.in_hindsight.items()]
        tallies = [row.tally for row in rows if row.is_played] or [row.tally for row in rows]
        self._centre, self._unit = _centre_and_unit(tallies)
        self.lowest = min((row.tally.mean for row in rows), default=0.0)
        self.highest = max((row.tally.mean for row in rows), default=1.0)
        self.hindsight_weight = HINDSIGHT_WEIGHTS[0]
        self.kernel = Kernel([row.choice for row in rows])
        blocks = _dealt_out(rows)
        if blocks:
            self._fit_prior(blocks[0])
        self._blocks = [self._fitted(block, self._covariance(block), self.hindsight_weight) for block in blocks]

    @property
    def reward_range(self) -> float:
        """From the lowest reward to the highest; 1 where they are the same."""
        return (self.highest - self.lowest) or 1.0

    def beliefs(self, candidates: Sequence[tuple[Situation, Sequence[str | None]]]) -> list[Belief]:
        """For each situation, about its hints."""
        beliefs: list[Belief] = []
        pending: list[list[Choice]] = []
        for number, (situation, hints) in enumerate(candidates, 1):
            pending.append([(situation, hint) for hint in hints])
            if sum(map(len, pending)) >= QUERIED_AT_ONCE or number == len(candidates):
                beliefs += self._beliefs(pending)
                pending = []
        return beliefs

    def _beliefs(self, groups: Sequence[Sequence[Choice]]) -> list[Belief]:
        choices = [choice for group in groups for choice in group]
        priors = self.kernel(choices, choices) + JITTER * torch.eye(len(choices))
        projections = [
            torch.linalg.solve_triangular(block.factor, self.kernel(block.choices, choices), upper=False)
            for block in self._blocks
        ]
        beliefs = []
        first = 0
        for group in groups:
            places = slice(first, first + len(group))
            first += len(group)
            prior = priors[places, places]
            precision = (1 - len(self._blocks)) * prior.inverse()
            weighted_mean = prior.new_zeros(len(group))
            for block, projection in zip(self._blocks, projections, strict=True):
                block_precision = (prior - projection[:, places].T @ projection[:, places]).inverse()
                precision += block_precision
                weighted_mean += block_precision @ (projection[:, places].T @ block.whitened)
            covariance = precision.inverse()
            beliefs.append(Belief(self._centre + self._unit * covariance @ weighted_mean, self._unit**2 * covariance))
        return beliefs

    def _fit_prior(self, rows: Sequence[_Row]) -> None:
        """Only played episodes shape the kernel: hindsight is chosen for its success, and would seem free of noise."""
        played = [row for row in rows if row.is_played]
        if not played:
            return
        self.kernel.fit(
            [row.choice for row in played],
            self._standardised(played),
            torch.tensor([row.tally.weight for row in played], dtype=torch.float64),
            scatter=sum(row.tally.scatter for row in played) / self._unit**2,
            repeats=sum(row.tally.count - 1 for row in played),
        )
        if len(played) == len(rows) or not any(row.choice[1] for row in played):
            return
        covariance = self._covariance(rows)

        def log_likelihood_of_played(hindsight_weight: float) -> float:
            """Given the hindsight, which comes first in a block."""
            block = self._fitted(rows, covariance, hindsight_weight)
            surprise = block.whitened.square() / 2 + block.factor.diagonal().log()
            return -float(surprise[-len(played) :].sum())

        self.hindsight_weight = max(HINDSIGHT_WEIGHTS, key=log_likelihood_of_played)

    def _covariance(self, rows: Sequence[_Row]) -> Tensor:
        choices = [row.choice for row in rows]
        return self.kernel(choices, choices)

    def _fitted(self, rows: Sequence[_Row], covariance: Tensor, hindsight_weight: float) -> _Block:
        noise = self.kernel.noise
        hindsight_noise = max(noise, HINDSIGHT_NOISE) / hindsight_weight
        variances = [noise / row.tally.weight if row.is_played else hindsight_noise for row in rows]
        factor = torch.linalg.cholesky(covariance + torch.diag(covariance.new_tensor(variances)))
        whitened = torch.linalg.solve_triangular(factor, self._standardised(rows)[:, None], upper=False)
        return _Block([row.choice for row in rows], factor, whitened[:, 0])

    def _standardised(self, rows: Sequence[_Row]) -> Tensor:
        return (torch.tensor([row.tally.mean for row in rows], dtype=torch.float64) - self._centre) / self._unit


def _centre_and_unit(tallies: Sequence[Tally]) -> tuple[float, float]:
    if not tallies:
        return 0.0, 1.0
    centre = fmean(tally.mean for tally in tallies)
    variance = fmean((tally.mean - centre) ** 2 + tally.scatter / tally.weight for tally in tallies)
    return centre, math.sqrt(variance) if variance > 1e-12 else 1.0


def _dealt_out(rows: Sequence[_Row]) -> list[list[_Row]]:
    """Blocks of about equal size, with their hindsight first. A situation's rows stay together, if they fit."""
    places = {situation: place for place, situation in enumerate(dict.fromkeys(row.choice[0] for row in rows))}
    ordered = sorted(rows, key=lambda row: places[row.choice[0]])
    size = math.ceil(len(rows) / math.ceil(len(rows) / BLOCK_SIZE)) if rows else 1
    blocks = [ordered[first : first + size] for first in range(0, len(rows), size)]
    return [sorted(block, key=lambda row: row.is_played) for block in blocks]
