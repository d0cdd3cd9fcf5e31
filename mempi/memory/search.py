"""Two ways to score a set of texts against queries."""

import re
from collections.abc import Iterator, Sequence

import bm25s
import numpy as np

from mempi.pretrained import loading


class Bm25Index:
    def __init__(self, texts: Sequence[str]) -> None:
        self._size, self._index = len(texts), bm25s.BM25()
        self._index.index([_words(text) for text in texts], show_progress=False)

    def scores(self, queries: Sequence[str]) -> Iterator[np.ndarray]:
        for query in queries:
            yield self._index.get_scores(words) if (words := _words(query)) else np.zeros(self._size)


class EmbeddingIndex:
    def __init__(self, texts: Sequence[str], model: str) -> None:
        from sentence_transformers import SentenceTransformer

        with loading(model):
            self._model = SentenceTransformer(model, model_kwargs={"use_safetensors": True})
        self._vectors = self._embed(texts)

    def scores(self, queries: Sequence[str]) -> Iterator[np.ndarray]:
        return (self._vectors @ vector for vector in self._embed(queries))

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        return np.asarray(self._model.encode(list(texts), normalize_embeddings=True, show_progress_bar=False))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
