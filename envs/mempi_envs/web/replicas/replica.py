"""One deployment, with the worker that plays on it."""

import logging
import time
from threading import Lock
from typing import Any

from mempi.errors import first_line
from mempi.types import Suite
from mempi_envs.web.replicas.deployments import Deployment
from mempi_envs.web.replicas.reset_command import ResetCommand

log = logging.getLogger(__name__)


class Replica:
    """A worker stays with its replica, since WebArena reads the sites' addresses once, as it is imported.

    Only that worker knows what an episode has reached. Without it, as at the start of a run, every site is dirty.
    """

    def __init__(self, deployment: Deployment, suite: Suite, command: ResetCommand | None) -> None:
        self.deployment = deployment
        self.full_reset_seconds = 0.0  # of the last reset of all its sites
        self._suite = suite
        self._command = command
        self._env: Any = None
        self._last_reset_failed = False
        self._lock = Lock()

    def env(self) -> Any:
        """The worker's environment, started if there is none."""
        with self._lock:
            if self._env is None:
                self._env = self._suite.make_env()
            return self._env

    def stop_worker(self) -> None:
        """Ends the worker and its browser, and with them any call that waits on it."""
        with self._lock:
            if self._env is not None:
                self._env.close()
                self._env = None

    def restore(self) -> None:
        """Closes the last episode's pages, then resets the sites that it may have changed. Raises if that fails."""
        own = list(self.deployment.own)
        reached = None if self._last_reset_failed else self._leave()
        sites = [site for site in own if reached is None or site in reached]
        if not (sites and self._command):
            return
        started = time.monotonic()
        self._last_reset_failed = True
        self._command.run(sites)
        self._last_reset_failed = False
        if sites == own:
            self.full_reset_seconds = time.monotonic() - started

    def close(self) -> None:
        """Stops its reset and its worker."""
        if self._command:
            self._command.stop()
        self.stop_worker()

    def _leave(self) -> list[str] | None:
        if (env := self._env) is None:
            return None
        try:
            return list(env.leave())
        except Exception as error:
            log.info(
                "replica %s lost its worker, so all its sites are reset: %s", self.deployment.name, first_line(error)
            )
            self.stop_worker()
            return None
