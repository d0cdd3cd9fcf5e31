"""Tells a task's category from its text."""

from collections.abc import Sequence

import numpy as np
import torch

from mempi.guide.head import LinearHead
from mempi.memory.search import Embedder
from mempi.objective.linear_fit import fit_logistic

PENALTY, MIN_SIMILARITY = 10.0, 0.45


class Router:
    """A logistic model for each category against the rest. A task that is like none met before has no category."""

    def __init__(self, embed: Embedder, known: Sequence[tuple[str, str]]) -> None:
        self._embed, self._names = embed, sorted({name for _, name in known})
        self._vectors, self._labels = embed([text for text, _ in known]), np.array([name for _, name in known])
        if len(self._names) > 1:
            features = torch.tensor(self._vectors)
            self._scaler = LinearHead(features.shape[1])
            self._scaler.calibrate(features)
            features, equal = self._scaler.standardise(features), torch.ones(len(known))
            self._fits = [fit_logistic(features, torch.tensor(self._labels == n), equal, PENALTY) for n in self._names]

    def route(self, texts: Sequence[str]) -> list[tuple[str, float]]:
        """A category for each, and the confidence in it."""
        if not self._names:
            return [("", 0.0)] * len(texts)
        vectors = self._embed(texts)
        chances = torch.ones(len(texts), 1)
        if len(self._names) > 1:
            features = self._scaler.standardise(torch.tensor(vectors))
            chances = torch.stack([(features @ weight + bias).sigmoid() for weight, bias in self._fits], 1)
            chances /= chances.sum(1, keepdim=True).clamp(min=1)
        familiar = (vectors @ self._vectors.T).max(1) >= MIN_SIMILARITY
        return [
            (self._names[int(row.argmax())], float(row.max() * ok))
            for row, ok in zip(chances, familiar.tolist(), strict=True)
        ]

    def likeness(self, category: str, others: Sequence[str]) -> float:
        """The highest cosine between its centre and another's."""
        centres = {name: self._vectors[self._labels == name].mean(0) for name in self._names}
        unit = {name: centre / np.linalg.norm(centre) for name, centre in centres.items()}
        return max((float(unit[category] @ unit[other]) for other in others if other != category), default=0.0)
