"""Turns `rollout.executor` into the place where episodes are played."""

from contextlib import AbstractContextManager, closing, nullcontext

from mempi.rollout.ray.cluster import Cluster
from mempi_configs.schema import RolloutConfig


def open_cluster(options: RolloutConfig) -> AbstractContextManager[Cluster | None]:
    """The Ray cluster, or None where episodes are played on this machine without it."""
    return closing(Cluster(options.ray_address)) if options.executor == "ray" else nullcontext()
