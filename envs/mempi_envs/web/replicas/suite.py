"""WebArena as the driver sees it when `env.replicas` is given."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mempi.errors import MempiError, require
from mempi_envs.web.hosted import outage, reset_words
from mempi_envs.web.replicas.deployments import missing_sites, read_deployments
from mempi_envs.web.replicas.leasing_env import LeasingEnv
from mempi_envs.web.replicas.pool import ReplicaPool
from mempi_envs.web.replicas.replica import Replica
from mempi_envs.web.replicas.reset_command import ResetCommand
from mempi_envs.web.sites import NOT_READY, SITES, host_of

log = logging.getLogger(__name__)

_hosts_in_use: set[str | None] = set()  # by this process's suites, such as two parts of a mixture


class ReplicatedSuite:
    """The suite `remote`, which is in worker processes, with one worker and one episode on each replica.

    It is a context manager. Leaving it without an error lets the last resets finish, so that the sites are left whole.
    """

    def __init__(self, remote: Any, ranks: int = 1) -> None:
        self._remote = remote
        self._ranks = ranks
        self._deployments = read_deployments(remote.spec["replicas"])
        self._hosts = {host_of(url) for each in self._deployments for url in each.own.values()}
        self._words = reset_words(remote.spec.get("reset_command"))
        replicas = [
            Replica(each, remote, ResetCommand(self._words, each, remote.timeout) if self._words else None)
            for each in self._deployments
        ]
        self._pool = ReplicaPool(replicas)
        self.workers = len(replicas)
        if remote.workers not in (1, self.workers):
            log.warning("env.workers has no effect with env.replicas: each of the %d has one worker", self.workers)

    def __enter__(self) -> "ReplicatedSuite":
        require(
            self._hosts.isdisjoint(_hosts_in_use),
            "two suites are given the same replicas, and would reset each other's sites; give each its own",
        )
        _hosts_in_use.update(self._hosts)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._pool.wait_for_resets()
        finally:
            self._pool.close()
            _hosts_in_use.difference_update(self._hosts)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._remote, name)

    def make_env(self) -> LeasingEnv:
        """An environment that takes a replica for each episode."""
        return LeasingEnv(self._pool)

    def check(self) -> None:
        """Names all that is missing in one message, what the workers lack included."""
        needed = [site for site in self._remote.spec.get("sites") or SITES if site != "homepage"]
        problems = [*missing_sites(self._deployments, needed), *self._outages(needed)]
        if self._ranks > 1:
            problems.append("one rank hands out the replicas, and plays on all of them: give distributed.players=1")
        try:
            self._remote.check()
        except MempiError as error:
            if not problems:
                raise
            problems.append(str(error).removeprefix(f"{NOT_READY}\n- "))
        require(not problems, "\n- ".join([NOT_READY, *problems]))

    def time_full_reset(self) -> float:
        """The mean seconds of the replicas' resets, once those under way have ended. Raises if one has failed."""
        failures = self._pool.wait_for_resets()
        require(not failures, "; ".join(failures))
        return sum(each.full_reset_seconds for each in self._pool.replicas) / self.workers

    def _outages(self, needed: list[str]) -> list[str]:
        """A run that was killed during a reset leaves sites down, so those that a reset may bring back only warn."""
        labels = {}
        restorable = set()
        for each in self._deployments:
            for site in filter(each.addresses.__contains__, needed):
                is_own = site in each.own
                labels[each.addresses[site]] = f"{site} of replica {each.name}" if is_own else f"the shared {site}"
                if is_own and self._words:
                    restorable.add(each.addresses[site])
        with ThreadPoolExecutor(max(len(labels), 1)) as threads:
            answers = dict(zip(labels, threads.map(outage, labels), strict=True))
        down = {url: f"{labels[url]} does not answer ({why})" for url, why in answers.items() if why}
        for url in sorted(restorable.intersection(down)):
            log.warning("%s; that replica gets no episode until a reset has brought it back", down.pop(url))
        return list(down.values())
