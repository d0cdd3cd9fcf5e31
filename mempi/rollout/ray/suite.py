"""A Gymnasium suite whose environments are on the cluster. The agent stays with the run."""

from typing import Any

from mempi.rollout.gym.remote_suite import AnyWorker, RemoteSuite
from mempi.rollout.ray.cluster import Cluster
from mempi.rollout.ray.worker import RayWorker


class RaySuite(RemoteSuite):
    """A `RemoteSuite`, which gets the other arguments, with its workers on `cluster`."""

    def __init__(self, cluster: Cluster, *arguments: Any) -> None:
        self._cluster = cluster
        super().__init__(*arguments)

    def start_worker(self, plays: bool = True) -> AnyWorker:
        """Tasks are listed and checked on the cluster too, since only its nodes need have the browser or sandbox."""
        if self._cluster.is_local and not plays:
            return super().start_worker(plays)
        return RayWorker(self._cluster, self.python)
