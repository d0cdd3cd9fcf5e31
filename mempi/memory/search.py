"""Two ways to score a set of texts against queries."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import bm25s
import numpy as np
import torch

from mempi.errors import require_extra
from mempi.models import TINY
from mempi.models.loading import loading, pick_device
from mempi.utils.seeding import derive_seed

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TINY_WIDTH = 256
REMEMBERED_TEXTS = 200_000


class Embedder:
    """Embeds texts as unit vectors, with a cache. The model `tiny` counts words, and needs no download."""

    def __init__(self, model: str) -> None:
        if model != TINY:
            require_extra("embedding", "sentence_transformers")
        self._name = model
        self._known: dict[str, np.ndarray] = {}

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """The embeddings, with shape [texts, width]."""
        if len(self._known) > REMEMBERED_TEXTS:
            self._known.clear()
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            self._known.update(zip(new, self._embed(new), strict=True))
        return np.array([self._known[text] for text in texts])

    @cached_property
    def _model(self) -> Any:
        from sentence_transformers import SentenceTransformer

        with loading(self._name):
            return SentenceTransformer(self._name, device=str(pick_device()), model_kwargs={"use_safetensors": True})

    def _embed(self, texts: list[str]) -> np.ndarray:  # [texts, width]
        if self._name != TINY:
            return np.asarray(self._model.encode(texts, normalize_embeddings=True, show_progress_bar=False))
        places = [[derive_seed(word) % TINY_WIDTH for word in words(text)] or [0] for text in texts]
        counts = np.array([np.bincount(row, minlength=TINY_WIDTH) for row in places])
        return np.asarray(counts / np.linalg.norm(counts, axis=1, keepdims=True), dtype=np.float32)


@cache
def embedder(model: str) -> Embedder:
    """The process's shared `Embedder` for a model. Raises at once if the `embedding` extra is needed and missing."""
    return Embedder(model)


class Bm25Index:
    """Keyword search over a fixed list of texts."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._size = len(texts)
        self._index = bm25s.BM25()
        self._index.index([words(text) or [""] for text in texts], show_progress=False)

    def scores(self, queries: Sequence[str]) -> Iterator[np.ndarray]:
        """For each query, every text's BM25 score, with shape [texts]."""
        for query in queries:
            yield self._index.get_scores(found) if (found := words(query)) else np.zeros(self._size)


class EmbeddingIndex:
    """Dense retrieval over a fixed list of texts."""

    def __init__(self, texts: Sequence[str], model: str) -> None:
        self._embed = embedder(model)
        self._vectors = torch.from_numpy(self._embed(texts))  # [texts, width]

    def scores(self, queries: Sequence[str]) -> Iterator[np.ndarray]:
        """For each query, its cosine similarity to every text, with shape [texts]."""
        # In torch, as NumPy's threads and the embedder's would keep each other waiting.
        return ((self._vectors @ torch.from_numpy(vector)).numpy() for vector in self._embed(queries))


def words(text: str) -> list[str]:
    """The text's runs of letters, digits and underscores, case-folded."""
    return re.findall(r"\w+", text.casefold())
