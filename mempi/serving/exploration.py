"""Choosing at random what a conversation gets, so that its outcome can be learned from."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mempi.feedback.records import EXPLORING, HELD_OUT, USUAL
from mempi.guide.guide import Guide
from mempi.types import Guidance


@dataclass(frozen=True)
class Advice(Guidance):
    """Guidance, with the probability that sampling gives its hint."""

    likelihood: float = 0.0


@dataclass(frozen=True)
class Arms:
    """The shares of the conversations that are held out, and that get a sampled hint."""

    holdout: float = 0.0
    explore: float = 0.0

    def draw(self, uniform: float) -> str:
        """The arm for a random number from 0 to 1."""
        return HELD_OUT if uniform < self.holdout else EXPLORING if uniform < self.holdout + self.explore else USUAL

    def probability(self, given: Guidance, usual: Guidance) -> float:
        """That a context gets `given`, by any arm, where the guide's own answer is `usual`."""
        as_usual = (1 - self.holdout - self.explore) * (given.text == usual.text)
        if given.text is None:
            return self.holdout + as_usual
        return as_usual + self.explore * (given.likelihood if isinstance(given, Advice) else 0.0)

    def hint_probability(self, usual: Guidance) -> float:
        """That it gets any hint."""
        return 1 - self.holdout if usual.text else self.explore


class ExploringGuide:
    """A guide for an `Adviser`. An input that ends in a fourth part, which makes it unique, gets a sampled hint."""

    def __init__(self, guide: Guide) -> None:
        self._guide = guide
        self.prompt = guide.prompt
        self.batch_tokens = guide.batch_tokens

    def advise_batch(self, inputs: Sequence[Any]) -> list[Advice]:
        """Advice for each input."""
        usual = self._guide.advise_with_likelihood([each for each in inputs if len(each) == 3])
        exploring = [each[:3] for each in inputs if len(each) > 3]
        sampled = self._guide.advise_with_likelihood(exploring, 0.0, 1.0, secrets.randbits(32))
        answers = {True: iter(usual), False: iter(sampled)}
        found = [next(answers[len(each) == 3]) for each in inputs]
        return [Advice(guidance.text, guidance.speak_probability, likelihood) for guidance, likelihood in found]
