"""How alike two situations are, and two hints, by the words that they share."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Generic, TypeVar

import torch
from scipy.sparse import csr_array
from torch import Tensor

from mempi.learner.evidence import Situation

T = TypeVar("T", bound=Hashable)

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+"
MAX_CHARS = 8000  # of a text; a guide reads no further either


@lru_cache(maxsize=2**14)
def words_in(text: str) -> frozenset[str]:
    """Its different words, in lower case."""
    return frozenset(re.findall(_WORD, text[:MAX_CHARS].lower()))


def situation_terms(situation: Situation) -> frozenset[str]:
    """The words of its goal and its observation."""
    return words_in(situation.goal) | words_in(situation.observation)


@lru_cache(maxsize=2**14)
def hint_terms(hint: str | None) -> frozenset[str]:
    """Its words, and its pairs of neighbours with punctuation, which tell a first step from a last."""
    tokens = re.findall(rf"{_WORD}|\S", (hint or "")[:MAX_CHARS].lower())
    return words_in(hint or "") | {f"{first} {second}" for first, second in pairwise(tokens)}


class WordSpace(Generic[T]):
    """Compares items by their terms. A term that all the known items have tells nothing, and weighs nothing.

    With `least_count=2`, neither does one that a single item has, such as an order's number.
    """

    def __init__(self, known: Iterable[T], terms_of: Callable[[T], frozenset[str]], least_count: int) -> None:
        items = list(dict.fromkeys(known))
        counts = Counter(term for item in items for term in terms_of(item))
        shared_terms = sorted(term for term, count in counts.items() if count >= least_count)
        self._terms_of = terms_of
        self._columns = {term: column for column, term in enumerate(shared_terms)}
        self._weights = {term: math.sqrt(1 - counts[term] / (len(items) + 1)) for term in shared_terms}
        self._weight_if_unknown = 1.0 if least_count == 1 else 0.0
        self._vectors: dict[T, tuple[list[int], list[float]]] = {}

    def compare(self, first: Sequence[T], second: Sequence[T]) -> tuple[Tensor, Tensor]:
        """Each pair's cosine, and whether the two are the same item. Both are [first, second]."""
        numbers = {item: number for number, item in enumerate(dict.fromkeys([*first, *second]))}
        rows = torch.tensor([numbers[item] for item in first])
        columns = torch.tensor([numbers[item] for item in second])
        distinct_rows, row_places = rows.unique(return_inverse=True)
        distinct_columns, column_places = columns.unique(return_inverse=True)
        vectors = self._matrix(list(numbers))
        products = vectors[distinct_rows.numpy()] @ vectors[distinct_columns.numpy()].T
        cosines = torch.from_numpy(products.toarray())[:, column_places][row_places]
        return cosines, rows[:, None] == columns

    def _matrix(self, items: Sequence[T]) -> csr_array:
        starts = [0]
        columns: list[int] = []
        values: list[float] = []
        for item in items:
            if item not in self._vectors:
                self._vectors[item] = self._vector(item)
            columns += self._vectors[item][0]
            values += self._vectors[item][1]
            starts.append(len(columns))
        return csr_array((values, columns, starts), shape=(len(items), len(self._columns) + 1), dtype=float)

    def _vector(self, item: T) -> tuple[list[int], list[float]]:
        terms = self._terms_of(item)
        known = sorted(term for term in terms if term in self._columns)
        weights = [self._weights[term] for term in known]
        # Unknown words lengthen the vector, so that a garbled hint is like no other.
        length = math.hypot(*weights, self._weight_if_unknown * math.sqrt(len(terms) - len(known)))
        return [self._columns[term] for term in known], [weight / length for weight in weights]
