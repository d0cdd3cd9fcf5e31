"""How much a problem's sampled reflections differ."""

from collections.abc import Sequence
from statistics import StatisticsError, correlation, fmean
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist
from scipy.stats import entropy

CLUSTER_DISTANCE = 0.1


def spread(vectors: np.ndarray) -> dict[str, float]:
    """The diversity of one problem's embedded reflections, which have shape [samples, width].

    `distance` is the mean cosine distance between pairs, and `entropy` that of the clusters' sizes, in nats.
    """
    distances = pdist(vectors, "cosine").clip(min=0)
    clusters = fcluster(linkage(distances, "average"), CLUSTER_DISTANCE, "distance")
    return {"distance": float(distances.mean()), "entropy": float(entropy(np.bincount(clusters)))}


def summary(spreads: Sequence[dict[str, float]], successes: Sequence[bool]) -> dict[str, Any]:
    """Each diversity measure's mean over the tasks, and its Pearson correlation with success (None if undefined)."""
    found: dict[str, Any] = {"diversity_tasks": len(spreads)}
    for name in ("distance", "entropy"):
        values = [each[name] for each in spreads]
        found[f"diversity_{name}"] = fmean(values)
        try:
            found[f"diversity_{name}_correlation"] = correlation(values, list(map(float, successes)))
        except StatisticsError:  # one of the two never varies
            found[f"diversity_{name}_correlation"] = None
    return found
