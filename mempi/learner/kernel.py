"""The critic's prior: how far the reward of one choice foretells that of another.

The covariance is a weighted sum of products, each of one likeness of situations and one of hints. The weights are
fitted, so the episodes decide how much carries over from task to task. Where nothing does, each task stands alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mempi.learner.evidence import Choice, Situation
from mempi.learner.similarity import WordSpace, hint_terms, situation_terms, words_in

# The weights before any episode, as shares of the rewards' variance.
# Columns: any two choices; both speak or both are silent; shared words; shared pairs of words; the same hint.
FIRST_WEIGHTS = torch.tensor(
    [
        [0.30, 0.10, 0.05, 0.02, 0.02],  # any two situations
        [0.10, 0.10, 0.50, 0.10, 0.05],  # shared words
        [0.03, 0.03, 0.10, 0.05, 0.02],  # shared pairs of words
        [0.05, 0.02, 0.03, 0.02, 0.03],  # the same situation
    ],
    dtype=torch.float64,
)
OVERLAP_WEIGHT = 0.3  # of the share of a hint's words that its situation has too
FIRST_NOISE = 0.4
LEAST_NOISE = 0.01
PRIOR_STRENGTH = 2.0  # how many observations each first weight is worth
FITTING_STEPS = 6


class Likeness(NamedTuple):
    """Of each pair from two lists of choices. All are [first, second]."""

    situation_cosines: Tensor
    same_situation: Tensor
    same_decision: Tensor
    hint_cosines: Tensor
    same_hint: Tensor
    overlaps: Tensor

    def of_situations(self) -> list[Tensor | float]:
        """One for each row of the weights."""
        return [1.0, self.situation_cosines, self.situation_cosines.square(), self.same_situation]

    def of_hints(self) -> Tensor:
        """[columns of the weights, first, second]"""
        cosines = self.hint_cosines
        return torch.stack([torch.ones_like(cosines), self.same_decision, cosines, cosines.square(), self.same_hint])


class Kernel:
    """The covariance of standardised rewards. `known` has every choice that there is evidence on."""

    def __init__(self, known: Sequence[Choice]) -> None:
        self.weights = FIRST_WEIGHTS
        self.noise = FIRST_NOISE  # the variance of one episode around its choice's value
        self._situations = WordSpace((situation for situation, _ in known), situation_terms, least_count=2)
        self._hints = WordSpace[str | None]((hint for _, hint in known if hint), hint_terms, least_count=1)

    def __call__(self, first: Sequence[Choice], second: Sequence[Choice]) -> Tensor:
        """[first, second]"""
        likeness = self._likeness(first, second)
        return self._covariance(likeness, likeness.of_hints())

    def situation_cosines(self, first: Sequence[Situation], second: Sequence[Situation]) -> Tensor:
        """[first, second]: how alike their words are."""
        return self._situations.compare(first, second)[0]

    def fit(self, choices: Sequence[Choice], means: Tensor, weights: Tensor, scatter: float, repeats: int) -> None:
        """Raises the marginal likelihood of the choices' mean rewards, by MacKay's fixed-point steps.

        `weights` counts each choice's episodes. `scatter` is their squared distance from those means, over `repeats`
        episodes that were not their choice's first.
        """
        likeness = self._likeness(choices, choices)
        of_hints = likeness.of_hints()
        of_situations = likeness.of_situations()
        for _ in range(FITTING_STEPS):
            covariance = self._covariance(likeness, of_hints) + torch.diag(self.noise / weights)
            precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
            residuals = precision @ means
            # For each part of the kernel: how much of the rewards it explains, and how much it would by chance.
            explained, by_chance = (
                torch.stack([of_hints.flatten(1) @ (matrix * part).flatten() for part in of_situations])
                for matrix in (residuals.outer(residuals), precision)
            )
            self.weights = _refitted(self.weights, explained, by_chance, FIRST_WEIGHTS)
            unexplained = (residuals.square() / weights).sum() + scatter / self.noise**2
            expected = (precision.diagonal() / weights).sum() + repeats / self.noise
            self.noise = max(float(_refitted(self.noise, unexplained, expected, FIRST_NOISE)), LEAST_NOISE)

    def _covariance(self, likeness: Likeness, of_hints: Tensor) -> Tensor:
        covariance = OVERLAP_WEIGHT * likeness.overlaps
        for part, weights in zip(likeness.of_situations(), self.weights, strict=True):
            covariance += part * torch.tensordot(weights, of_hints, 1)
        return covariance

    def _likeness(self, first: Sequence[Choice], second: Sequence[Choice]) -> Likeness:
        first_situations, first_hints = zip(*first, strict=True)
        second_situations, second_hints = zip(*second, strict=True)
        return Likeness(
            *self._situations.compare(first_situations, second_situations),
            _speaks(first_hints)[:, None] == _speaks(second_hints),
            *self._hints.compare(first_hints, second_hints),
            _overlaps(first).outer(_overlaps(second)),
        )


def _refitted(variance: Tensor | float, explained: Tensor, by_chance: Tensor, first: Tensor | float) -> Tensor:
    """One step for a variance. It stays near its `first` value until the episodes say otherwise."""
    return (variance**2 * explained + PRIOR_STRENGTH * first) / (variance * by_chance + PRIOR_STRENGTH)


def _speaks(hints: Sequence[str | None]) -> Tensor:
    return torch.tensor([hint is not None for hint in hints])


def _overlaps(choices: Sequence[Choice]) -> Tensor:
    """A hint that was written for another task tends to name things that this one lacks."""
    shares = []
    for situation, hint in choices:
        words = words_in(hint or "")
        shares.append(len(words & situation_terms(situation)) / max(len(words), 1))
    return torch.tensor(shares, dtype=torch.float64)
