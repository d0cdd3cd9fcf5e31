"""Runs `env.reset_command` for one replica."""

import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from threading import Event

from mempi.errors import first_line
from mempi.utils.supervisor import SupervisedProcess
from mempi_envs.web.hosted import last_words, outage
from mempi_envs.web.replicas.deployments import Deployment
from mempi_envs.web.sites import SITES, variable_of

POLL_SECONDS = 0.05
PROBE_PAUSE_SECONDS = 1.0


class ResetError(Exception):
    """The sites were not restored."""

    fault_kind = "outage"


class ResetCommand:
    """The user's command, which has `timeout` seconds to restore the sites. It does not outlive the run."""

    def __init__(self, words: Sequence[str], deployment: Deployment, timeout: float) -> None:
        self._words = words
        self._deployment = deployment
        self._timeout = timeout
        self._stopped = Event()
        self._process: SupervisedProcess | None = None

    def run(self, sites: Sequence[str]) -> None:
        """Returns once the command has succeeded and the sites answer."""
        deadline = time.monotonic() + self._timeout
        try:
            self._run_command(sites, deadline)
        except OSError as error:
            raise ResetError(f"env.reset_command did not start: {first_line(error)}") from error
        for site in sites:
            while why := outage(self._deployment.own[site]):  # a container is started before it serves
                self._pause(PROBE_PAUSE_SECONDS, deadline, f"{site} does not answer ({why}) after env.reset_command")

    def stop(self) -> None:
        """Kills the command if it is running, and refuses to run it again. Another thread may call it."""
        self._stopped.set()
        if process := self._process:
            process.stop()

    def _run_command(self, sites: Sequence[str], deadline: float) -> None:
        self._raise_if_stopped()
        with tempfile.TemporaryFile() as errors:
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": errors}
            self._process = SupervisedProcess(self._words, env=self._variables(sites), **streams)
            try:
                while (status := self._process.process.poll()) is None:
                    self._pause(POLL_SECONDS, deadline, "env.reset_command has not returned")
            finally:
                self._process.stop()
            self._raise_if_stopped()  # a command that was stopped also has status 0
            if status:
                errors.seek(0)
                raise ResetError(f"env.reset_command exited with status {status}: {last_words(errors.read())}")

    def _pause(self, seconds: float, deadline: float, state: str) -> None:
        if time.monotonic() > deadline:
            raise ResetError(f"{state}, and its {self._timeout:g} s (env.timeout) are over")
        self._stopped.wait(seconds)
        self._raise_if_stopped()

    def _raise_if_stopped(self) -> None:
        if self._stopped.is_set():
            raise ResetError("the run was stopped")

    def _variables(self, sites: Sequence[str]) -> dict[str, str]:
        # The driver's own WA_* variables may point at another replica.
        inherited = {name: value for name, value in os.environ.items() if name not in map(variable_of, SITES)}
        addresses = {variable_of(site): url for site, url in self._deployment.addresses.items()}
        return {**inherited, **addresses, "MEMPI_REPLICA": self._deployment.name, "MEMPI_SITES": " ".join(sites)}
