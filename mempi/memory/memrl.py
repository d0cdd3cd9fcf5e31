"""MemRL: retrieval that learns, from rewards, how useful each entry is."""

import random
from collections.abc import Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from mempi.errors import require
from mempi.memory.baseline_base import Baseline, episode_reward
from mempi.memory.llm_hints import needed, reflect
from mempi.memory.search import EMBEDDING_MODEL, embedder
from mempi.memory.store import Match, Store, joined, quoted
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Bank, Context, Entry, Episode, Guidance, LanguageModel
from mempi.utils.progress import Progress
from mempi.utils.seeding import derive_seed

TASKS_AT_ONCE = 16


class MemRL(Baseline):
    """Recalls `candidates` entries by similarity, and keeps the `k` best by similarity and utility together."""

    _llm: LanguageModel

    def __init__(
        self,
        llm: LanguageModel | None,
        candidates: int | Sequence[int] = 5,
        k: int | Sequence[int] = 3,
        min_similarity: float | Sequence[float] = 0.5,
        utility_weight: float | Sequence[float] = 0.5,
        learning_rate: float = 0.3,
        first_utility: float = 0.5,
        epochs: int = 1,
        max_tokens: int = 64,
        embedding_model: str = EMBEDDING_MODEL,
        seed: int = 0,
    ) -> None:
        super().__init__(k=k, utility_weight=utility_weight, candidates=candidates, min_similarity=min_similarity)
        for name in ("k", "candidates"):
            self.limit(name, lambda value: value > 0, "above 0")
        self.limit("utility_weight", lambda value: 0 <= value <= 1, "from 0 to 1")
        require(0 < learning_rate <= 1, "learning_rate must be above 0 and at most 1")
        require(epochs >= 0 and max_tokens > 0, "epochs cannot be negative, and max_tokens must be above 0")
        embedder(embedding_model)
        self._llm = needed(llm)
        self._max_tokens = max_tokens
        self._seed = seed
        self._learning_rate = learning_rate
        self._first_utility = first_utility
        self._epochs = epochs
        self.store = Store(embedding_model, by_hint=False)
        self.utilities = list[float]()
        self._used: dict[str, set[int]] = {}
        self._unwritten: list[Episode] = []

    def episodes_to_fit(self, train_tasks: int, validation_tasks: int, attempts: int) -> int:
        return self._epochs * train_tasks + self.episodes_to_search(validation_tasks, attempts)

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """Stores the bank, learns the utilities over `epochs` passes of the training tasks, then runs the search."""
        self._add(bank)
        contexts = play.contexts("train")
        progress = Progress("learning MemRL's utilities, tasks", self._epochs * len(contexts))
        with self.holding_back_own_entries():
            for epoch in range(self._epochs):
                random.Random(derive_seed(self._seed, epoch)).shuffle(contexts)
                for start in range(0, len(contexts), TASKS_AT_ONCE):
                    some = contexts[start : start + TASKS_AT_ONCE]
                    for episode in play.hinted([(c, g.text) for c, g in zip(some, self.advise(some), strict=True)]):
                        self.observe(episode)
                    progress.advance(len(some))
        self.search(play)

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        """The best entries' hints, joined. It records which entries each task used, for `observe` to update."""
        self._write_back()
        given = []
        for context, ranked in zip(
            contexts, self.store.ranked(contexts, "embedding", self.holds_back_own_entries), strict=True
        ):
            near = takewhile(lambda match: match.score > self.chosen["min_similarity"], ranked)
            kept = self._best(list(islice(near, self.chosen["candidates"])))
            earlier = self._used.get(context.task.id, set()) if context.history or context.attempt else set()
            self._used[context.task.id] = earlier | {match.place for match in kept}
            given.append(Guidance(joined(match.entry.hint for match in kept)))
        return given

    def observe(self, episode: Episode) -> None:
        """Moves the utility of each entry used towards the episode's reward, and queues the episode to be stored."""
        used = self._used.pop(episode.task.id, ())
        if not episode.fault:
            for place in used:
                self.utilities[place] += self._learning_rate * (episode_reward(episode) - self.utilities[place])
            self._unwritten.append(episode)

    def write_state(self, folder: Path) -> Any:
        self._write_back()
        self.store.save(folder)
        return self.utilities

    def read_state(self, folder: Path, state: Any) -> None:
        self.store.load(folder)
        self.utilities = [float(value) for value, _ in zip(state, self.store.entries, strict=True)]

    def _best(self, near: list[Match]) -> list[Match]:
        if not near:
            return []
        weight = self.chosen["utility_weight"]
        combined = (1 - weight) * _z_scores([m.score for m in near]) + weight * _z_scores(
            [self.utilities[m.place] for m in near]
        )
        return [near[index] for index in np.argsort(-combined, kind="stable")[: self.chosen["k"]]]

    def _write_back(self) -> None:
        """Waits until the entries are needed, so that the reflections are written as a batch."""
        episodes = self._unwritten
        self._unwritten = []
        failed = [episode for episode in episodes if not episode.success]
        texts = reflect(self._llm, failed, None, self._max_tokens, self.tally)
        lessons = [Entry(e.task.goal, e.observation, t, e.task.id) for e, t in zip(failed, texts, strict=True) if t]
        known = {(entry.task_id, entry.hint) for entry in self.store.entries} if episodes else set()
        if new := [entry for entry in [*quoted(episodes), *lessons] if (entry.task_id, entry.hint) not in known]:
            self._add(new)

    def _add(self, entries: Sequence[Entry]) -> None:
        self.store.add(entries)
        self.utilities += [self._first_utility] * len(entries)


def _z_scores(values: Sequence[float]) -> np.ndarray:
    """The z-scores, with shape [values]; zeros if the values do not vary."""
    array = np.array(values)
    return (array - array.mean()) / array.std() if array.std() > 1e-6 else np.zeros(len(array))
