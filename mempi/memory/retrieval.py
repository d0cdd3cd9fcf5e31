"""The baseline that Mem-π replaces: look up the nearest hints in the bank."""

from collections.abc import Callable, Sequence

import numpy as np

from mempi.bank.bank import Bank
from mempi.errors import require, require_extra
from mempi.memory.search import Bm25Index, EmbeddingIndex
from mempi.types import Context, Episode, Guidance, Memory


class Retrieval:
    def __init__(
        self,
        method: str = "bm25",
        k: int | Sequence[int] = 1,
        embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2",
    ) -> None:
        require(method in ("bm25", "embedding"), f"memory.retrieval.method must be bm25 or embedding, not {method!r}")
        if method == "embedding":
            require_extra("embedding", "sentence_transformers")
        self._choices = sorted({k} if isinstance(k, int) else set(k))
        require(self._choices and self._choices[0] > 0, f"memory.retrieval.k must be above 0, not {k}")
        self.method, self.k, self._model = method, self._choices[0], embedding_model
        self._validation: dict[int, float] = {}

    @property
    def settings(self) -> dict[str, object]:
        return {"method": self.method, "k": self.k, "validation_success": self._validation}

    def fit(self, bank: Bank, play: Callable[[Memory, str], Sequence[Episode]]) -> None:
        self._bank = bank
        texts = [f"{entry.task}\n{entry.observation}\n{entry.hint}" for entry in bank]
        self._index = Bm25Index(texts) if self.method == "bm25" else EmbeddingIndex(texts, self._model)
        if len(self._choices) > 1:
            for k in self._choices:
                self.k = k
                played = [episode.success for episode in play(self, "validation") if not episode.fault]
                self._validation[k] = sum(played) / max(len(played), 1)
            self.k = max(self._choices, key=self._validation.__getitem__)

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        queries = [f"{context.task.goal}\n{context.observation}" for context in contexts]
        return [Guidance(self._nearest(scores)) for scores in self._index.scores(queries)]

    def _nearest(self, scores: np.ndarray) -> str:
        # One hint from each of k tasks: a task's other hints would fill the slots with the same advice.
        hints: dict[tuple[str, str], str] = {}
        for index in np.argsort(-scores, kind="stable"):
            entry = self._bank[index]
            if entry.hint not in hints.values():
                hints.setdefault((entry.task, entry.observation), entry.hint)
            if len(hints) == self.k:
                break
        return " ".join(hints.values())
