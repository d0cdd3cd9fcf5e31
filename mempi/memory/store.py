"""Hints that can be looked up by a task."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mempi.bank.bank import build_bank, read_table, save_bank
from mempi.bank.quoting import QuotingHinter
from mempi.memory.search import Bm25Index, EmbeddingIndex
from mempi.types import Context, Entry, Episode

METHODS = ("bm25", "embedding")
ENTRIES = "entries.jsonl"
FIRST_SORTED = 64


class Match(NamedTuple):
    place: int
    entry: Entry
    score: float


def key_of(goal: str, observation: str) -> str:
    """What stands for a task, alike when it is stored and when it is looked up."""
    return f"{goal}\n{observation}"


def query_of(context: Context) -> str:
    return key_of(context.task.goal, context.observation)


def quoted(episodes: Iterable[Episode]) -> list[Entry]:
    """What the successful ones did, as entries."""
    return list(build_bank(episodes, QuotingHinter()))


def joined(hints: Iterable[str | None]) -> str | None:
    return " ".join(dict.fromkeys(filter(None, hints))) or None


class Store:
    """With `by_hint`, the hint's own words are searched as well as its task's."""

    def __init__(self, embedding_model: str, by_hint: bool = True) -> None:
        self._model = embedding_model
        self._by_hint = by_hint
        self.fill([])

    def fill(self, entries: Iterable[Entry]) -> None:
        self.entries = tuple(entries)
        self._indexes: dict[str, Bm25Index | EmbeddingIndex] = {}

    def add(self, entries: Iterable[Entry]) -> None:
        self.fill([*self.entries, *entries])

    def ranked(self, contexts: Sequence[Context], method: str, not_own: bool = False) -> Iterable[Iterator[Match]]:
        """For each context, every entry, the nearest first. One at a time, as each holds a score for every entry."""
        if not self.entries:
            return [iter(()) for _ in contexts]
        if method not in self._indexes:
            texts = [key_of(e.task, e.observation) + f"\n{e.hint}" * self._by_hint for e in self.entries]
            self._indexes[method] = Bm25Index(texts) if method == "bm25" else EmbeddingIndex(texts, self._model)
        scored = self._indexes[method].scores([query_of(context) for context in contexts])
        return (self._matches(c, scores, not_own) for c, scores in zip(contexts, scored, strict=True))

    def nearest(self, contexts: Sequence[Context], method: str, k: int, not_own: bool = False) -> list[list[Match]]:
        """One hint from each of k tasks: a task's other hints would fill the slots with the same advice."""
        return [list(islice(_varied(matches), k)) for matches in self.ranked(contexts, method, not_own)]

    def save(self, folder: Path) -> None:
        save_bank(folder / ENTRIES, self.entries)

    def load(self, folder: Path) -> None:
        self.fill(read_table(folder / ENTRIES))

    def _matches(self, context: Context, scores: np.ndarray, not_own: bool) -> Iterator[Match]:
        for place in _best_first(scores):
            if not (not_own and is_about(self.entries[place], context)):
                yield Match(int(place), self.entries[place], float(scores[place]))


def is_about(entry: Entry, context: Context) -> bool:
    return entry.task_id == context.task.id if entry.task_id else entry.task == context.task.goal


def _best_first(scores: np.ndarray) -> Iterator[np.intp]:
    """The order of a stable sort. Few callers get past the first entries, so the rest are sorted only when reached."""
    leading = scores >= np.partition(scores, -min(FIRST_SORTED, len(scores)))[-min(FIRST_SORTED, len(scores))]
    for places in map(np.flatnonzero, (leading, ~leading)):
        yield from places[np.argsort(-scores[places], kind="stable")]


def _varied(matches: Iterable[Match]) -> Iterator[Match]:
    seen: set[object] = set()
    for match in matches:
        marks = {match.entry.hint, (match.entry.task, match.entry.observation)}
        if not marks & seen:
            seen |= marks
            yield match
