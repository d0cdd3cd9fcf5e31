"""The baseline that Mem-π replaces: look up the nearest hints in the bank."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mempi.memory.baseline_base import Baseline, listed
from mempi.memory.search import EMBEDDING_MODEL, embedder
from mempi.memory.store import METHODS, Store, joined
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Bank, Context, Guidance


class Retrieval(Baseline):
    """Gives the hints of the `k` nearest tasks in the bank, found by `method`: `bm25` or `embedding`."""

    def __init__(
        self, method: str | Sequence[str] = "bm25", k: int | Sequence[int] = 1, embedding_model: str = EMBEDDING_MODEL
    ) -> None:
        super().__init__(method=method, k=sorted(set(listed(k))))
        self.limit("method", METHODS.__contains__, "bm25 or embedding")
        self.limit("k", lambda k: k > 0, "above 0")
        if "embedding" in self.choices["method"]:
            embedder(embedding_model)
        self.store = Store(embedding_model)

    @property
    def k(self) -> int:
        """How many hints are retrieved for a task."""
        return int(self.chosen["k"])

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        """The chosen options, and the success on validation of each `k` that was tried with the chosen method."""
        by_k = {tried["k"]: tried["success"] for tried in self.tried if tried["method"] == self.chosen["method"]}
        return {**super().settings, "validation_success": by_k}

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        self.store.fill(bank)
        self.search(play)

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        nearest = self.store.nearest(contexts, self.chosen["method"], self.k, self.holds_back_own_entries)
        return [Guidance(joined(match.entry.hint for match in found)) for found in nearest]

    def write_state(self, folder: Path) -> Any:
        return self.store.save(folder)

    def read_state(self, folder: Path, state: Any) -> None:
        self.store.load(folder)
