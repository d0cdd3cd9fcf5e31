"""Hints that can be looked up by a task."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mempi.bank.bank import build_bank, read_table, save_bank
from mempi.bank.hinters.quoting import QuotingHinter
from mempi.memory.search import Bm25Index, EmbeddingIndex
from mempi.types import Context, Entry, Episode

METHODS = ("bm25", "embedding")
ENTRIES = "entries.jsonl"
FIRST_SORTED = 64


class Match(NamedTuple):
    """A search result: the entry, its index in the store (`place`), and its similarity to the query."""

    place: int
    entry: Entry
    score: float


def key_of(goal: str, observation: str) -> str:
    """What stands for a task, alike when it is stored and when it is looked up."""
    return f"{goal}\n{observation}"


def query_of(context: Context) -> str:
    """The text that a task is looked up by: its goal and observation."""
    return key_of(context.task.goal, context.observation)


def quoted(episodes: Iterable[Episode]) -> list[Entry]:
    """Bank entries whose hints quote the decisive actions of the successful episodes."""
    return list(build_bank(episodes, QuotingHinter()))


def joined(hints: Iterable[str | None]) -> str | None:
    """The distinct, non-empty hints as one text, or None if there are none."""
    return " ".join(dict.fromkeys(filter(None, hints))) or None


class Store:
    """Bank entries, searchable by BM25 or by embedding. With `by_hint`, the hint is searched as well as its task."""

    def __init__(self, embedding_model: str, by_hint: bool = True) -> None:
        self._model = embedding_model
        self._by_hint = by_hint
        self.fill([])

    def fill(self, entries: Iterable[Entry]) -> None:
        """Replaces all the entries. The indexes are rebuilt at the next search."""
        self.entries = tuple(entries)
        self._indexes: dict[str, Bm25Index | EmbeddingIndex] = {}

    def add(self, entries: Iterable[Entry]) -> None:
        """Appends entries, so the existing ones keep their indices."""
        self.fill([*self.entries, *entries])

    def ranked(self, contexts: Sequence[Context], method: str, not_own: bool = False) -> Iterable[Iterator[Match]]:
        """For each context, every entry, the nearest first. Lazy, as each ranking holds a score for every entry.

        `method` is `bm25` or `embedding`. `not_own` leaves out the entries that came from the context's own task.
        """
        if not self.entries:
            return [iter(()) for _ in contexts]
        if method not in self._indexes:
            texts = [key_of(e.task, e.observation) + f"\n{e.hint}" * self._by_hint for e in self.entries]
            self._indexes[method] = Bm25Index(texts) if method == "bm25" else EmbeddingIndex(texts, self._model)
        scored = self._indexes[method].scores([query_of(context) for context in contexts])
        return (self._matches(c, scores, not_own) for c, scores in zip(contexts, scored, strict=True))

    def nearest(self, contexts: Sequence[Context], method: str, k: int, not_own: bool = False) -> list[list[Match]]:
        """For each context, the best `k` matches of `ranked` that differ in both task and hint.

        A task's other hints would fill the slots with the same advice.
        """
        return [list(islice(_varied(matches), k)) for matches in self.ranked(contexts, method, not_own)]

    def save(self, folder: Path) -> None:
        """Writes the entries into `folder`, as a bank file."""
        save_bank(folder / ENTRIES, self.entries)

    def load(self, folder: Path) -> None:
        """Replaces the entries with those that `save` wrote into `folder`."""
        self.fill(read_table(folder / ENTRIES))

    def _matches(self, context: Context, scores: np.ndarray, not_own: bool) -> Iterator[Match]:  # scores: [entries]
        for place in _best_first(scores):
            if not (not_own and is_about(self.entries[place], context)):
                yield Match(int(place), self.entries[place], float(scores[place]))


def is_about(entry: Entry, context: Context) -> bool:
    """Whether the entry came from the context's task: by id, or by goal if the entry has no id."""
    return entry.task_id == context.task.id if entry.task_id else entry.task == context.task.goal


def _best_first(scores: np.ndarray) -> Iterator[np.intp]:
    """The indices of `scores` [entries], highest first, with ties in their original order.

    Few callers get past the first entries, so the rest are sorted only when reached.
    """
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
