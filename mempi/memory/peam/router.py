"""Tells a task's category from its text."""

from collections.abc import Sequence

import numpy as np
import torch

from mempi.guide.head import LinearHead
from mempi.memory.search import Embedder
from mempi.objective.linear_fit import fit_logistic

PENALTY = 10.0
MIN_SIMILARITY = 0.45


class Router:
    """A logistic model for each category against the rest. A task that is like none met before has no category."""

    def __init__(self, embed: Embedder, known: Sequence[tuple[str, str]]) -> None:
        self._embed = embed
        self._names = sorted({name for _, name in known})
        self._vectors = embed([text for text, _ in known])  # [known, width]
        self._labels = np.array([name for _, name in known])
        self._heads = [self._fit(name) for name in self._names] if len(self._names) > 1 else []

    def route(self, texts: Sequence[str]) -> list[tuple[str, float]]:
        """A category for each text, and the confidence in it, which is 0 for a text unlike any known one."""
        if not self._names:
            return [("", 0.0)] * len(texts)
        vectors = self._embed(texts)
        probabilities = torch.ones(len(texts), 1)
        if self._heads:
            probabilities = torch.stack([head(torch.tensor(vectors)).detach().sigmoid() for head in self._heads], 1)
            probabilities /= probabilities.sum(1, keepdim=True).clamp(min=1)
        familiar = (vectors @ self._vectors.T).max(1) >= MIN_SIMILARITY
        return [
            (self._names[int(row.argmax())], float(row.max() * ok))
            for row, ok in zip(probabilities, familiar.tolist(), strict=True)
        ]

    def likeness(self, category: str, others: Sequence[str]) -> float:
        """The highest cosine between the category's mean embedding and that of any of the `others`, or 0 with none."""
        centres = {name: self._vectors[self._labels == name].mean(0) for name in self._names}
        unit = {name: centre / np.linalg.norm(centre) for name, centre in centres.items()}
        return max((float(unit[category] @ unit[other]) for other in others if other != category), default=0.0)

    def _fit(self, name: str) -> LinearHead:
        features = torch.tensor(self._vectors)
        targets = torch.tensor(self._labels == name)
        return LinearHead(features.shape[1]).fit(
            features, lambda x: fit_logistic(x, targets, torch.ones(len(x)), PENALTY)
        )
