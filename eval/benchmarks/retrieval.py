"""Times one query at a time against a large bank: python eval/benchmarks/retrieval.py [hints]

Queries are embedded by the real model. The bank's vectors are random, as embedding it would take an hour on a CPU and
changes nothing about a search.
"""

import json
import random
import sys
import time

import numpy as np

from mempi import Context, Task
from mempi.memory.retrieval import Retrieval
from mempi.memory.search import EMBEDDING_MODEL, embedder
from mempi.types import Entry

QUERIES = 200
VOCABULARY = 20_000
LIMIT_MS = 50


def main(count: int) -> None:
    rng = random.Random(0)
    words = [f"w{number}" for number in range(VOCABULARY)]
    zipf = np.cumsum(1 / np.arange(1, VOCABULARY + 1)).tolist()

    def text(length: int) -> str:
        return " ".join(rng.choices(words, cum_weights=zipf, k=length))

    bank = [Entry(text(12), text(20), text(16)) for _ in range(count)]
    embed = embedder(EMBEDDING_MODEL)
    vectors = np.random.default_rng(0).normal(size=(count, embed(["width"]).shape[1])).astype(np.float32)
    embed._known.update(zip((f"{e.task}\n{e.observation}\n{e.hint}" for e in bank), vectors, strict=True))
    found = {}
    for method in ("bm25", "embedding"):
        memory = Retrieval(method, k=4)
        times = []
        memory.store.fill(bank)
        for _ in range(QUERIES + 1):
            context = Context(Task("", text(12)), text(20))
            started = time.perf_counter()
            memory.advise([context])
            times.append(1000 * (time.perf_counter() - started))
        median, slow = np.percentile(times[1:], [50, 95]).round(1).tolist()
        found[method] = {"index_s": round(times[0] / 1000, 1), "median_ms": median, "p95_ms": slow}
    print(json.dumps({"hints": count, **found}))
    sys.exit(any(each["median_ms"] > LIMIT_MS for each in found.values()))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
