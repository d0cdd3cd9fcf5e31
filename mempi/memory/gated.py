"""Retrieval behind a learned gate. Beside Mem-π, it shows what abstention earns without generation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mempi.guide.head import LinearHead
from mempi.memory.baseline_base import episode_reward
from mempi.memory.retrieval import Retrieval
from mempi.memory.search import EMBEDDING_MODEL, embedder
from mempi.memory.store import query_of
from mempi.objective.linear_fit import fit_logistic
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Bank, Context, Guidance


class GatedRetrieval(Retrieval):
    """The gate is fitted as the guide's decision head is: towards the better branch of each training task."""

    def __init__(
        self,
        method: str | Sequence[str] = "bm25",
        k: int | Sequence[int] = 1,
        penalty: float | Sequence[float] = 10.0,
        embedding_model: str = EMBEDDING_MODEL,
    ) -> None:
        super().__init__(method, k, embedding_model)
        self.offer(penalty=penalty)
        self.limit("penalty", lambda value: value > 0, "above 0")
        self._embed = embedder(embedding_model)
        self._gate = LinearHead(0)

    def episodes_to_fit(self, train_tasks: int, validation_tasks: int, attempts: int) -> int:
        retrievals = len(self.choices["method"]) + len(self.choices["k"]) - 1
        return (1 + retrievals) * train_tasks + self.episodes_to_search(validation_tasks, attempts)

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """Plays each training task with its retrieved hint and without, and fits the gate to the gain in reward."""
        self.store.fill(bank)
        contexts = play.contexts("train")
        unhinted = play.hinted([(context, None) for context in contexts])
        datasets: dict[tuple[str, int], tuple[torch.Tensor, torch.Tensor]] = {}

        def fit_gate() -> None:
            if (key := (self.chosen["method"], self.k)) not in datasets:
                with self.holding_back_own_entries():
                    hints, features = self._candidates(contexts)
                pairs = zip(unhinted, play.hinted(list(zip(contexts, hints, strict=True))), strict=True)
                gains = [
                    0.0 if before.fault or after.fault else episode_reward(after) - episode_reward(before)
                    for before, after in pairs
                ]
                datasets[key] = features, torch.tensor(gains)
            self._fit_gate(*datasets[key])

        self.search(play, prepare=fit_gate)

    @torch.no_grad()
    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        """The retrieved hint where the gate's probability is at least one half, and otherwise an abstention."""
        hints, features = self._candidates(contexts)
        probabilities = self._gate(features).sigmoid().tolist()
        return [
            Guidance(hint if probability >= 0.5 else None, probability)
            for hint, probability in zip(hints, probabilities, strict=True)
        ]

    def write_state(self, folder: Path) -> Any:
        super().write_state(folder)
        return {name: tensor.tolist() for name, tensor in self._gate.state_dict().items()}

    def read_state(self, folder: Path, state: Any) -> None:
        super().read_state(folder, state)
        self._gate = LinearHead(len(state["weight"]))
        self._gate.load_state_dict({name: torch.tensor(values) for name, values in state.items()})

    def _candidates(self, contexts: Sequence[Context]) -> tuple[list[str | None], torch.Tensor]:
        """The hints, and the gate's features [contexts, width + 1]: the task's embedding and its cosine to the hint."""
        hints = [guidance.text for guidance in super().advise(contexts)]
        tasks = torch.tensor(self._embed([query_of(context) for context in contexts]))
        similarity = (tasks * torch.tensor(self._embed([hint or "" for hint in hints]))).sum(-1, keepdim=True)
        return hints, torch.cat([tasks, similarity], -1)

    def _fit_gate(self, features: torch.Tensor, gains: torch.Tensor) -> None:
        """Logistic regression from `features` [tasks, width + 1] to the sign of `gains` [tasks], weighted by size."""
        self._gate = LinearHead(features.shape[1])
        self._gate.fit(features, lambda rows: fit_logistic(rows, gains > 0, gains.abs(), self.chosen["penalty"]))
