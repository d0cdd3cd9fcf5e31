"""A worker's side of a replica: it keeps the browser off the others, and notes which sites an episode has reached."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from mempi.errors import require
from mempi_envs.base import Scene
from mempi_envs.web.env import WebEnv
from mempi_envs.web.sites import host_of

if TYPE_CHECKING:
    from mempi_envs.web.webarena import Webarena

ORIGIN = re.compile(r"https?://(\[[0-9a-f:]+\]|[\w.-]*\w)(:\d+)?", re.IGNORECASE)


class ReplicaEnv(WebEnv):
    """Plays on the replica that the driver names in `options["replica"]`, which is the same for every episode."""

    def __init__(self, suite: "Webarena") -> None:
        super().__init__(suite)
        self._webarena = suite
        self._name = ""
        self._addresses: Mapping[str, str] = {}
        self._others: dict[str, str] = {}  # the other replicas' names, by host
        self._counterparts: dict[str | None, str] = {}  # this replica's origins, by the same site's host on another
        self._reached: set[str | None] = set()  # hosts, in this episode
        self._browser.on_request = lambda url: self._reached.add(host_of(url))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Starts a task on sites that the driver has restored."""
        place = (options or {}).get("replica", {})
        require(place, "env.replicas are handed out to worker processes: give env.workers=1")
        if not self._name:
            self._settle_on(**place)
        require(place["name"] == self._name, f"the worker of replica {self._name} cannot play on {place['name']}")
        self._reached.clear()
        self._touched = False
        with self._staying_on_replica():
            return super().reset(seed=seed, options=options)

    def perform(self, action: str) -> Scene:
        """A hint may quote another replica's address. In an action, that stands for the same site on this one."""
        if action not in self._calls:
            action = ORIGIN.sub(lambda found: self._counterparts.get(host_of(found[0]), found[0]), action)
        with self._staying_on_replica():
            return super().perform(action)

    def leave(self) -> list[str]:
        """Closes the episode's pages, whose scripts might go on writing, and names the sites that it may have changed.

        Once the agent has acted, those are the task's own, and any other that got a request: even a GET can write.
        """
        self._leave()
        if not self._touched:
            return []
        own = self._webarena.sites_of(self._task_id)
        return [site for site, url in self._addresses.items() if site in own or host_of(url) in self._reached]

    def _settle_on(self, name: str, addresses: Mapping[str, str], others: Mapping[str, Mapping[str, str]]) -> None:
        self._name = name
        self._addresses = addresses
        self._webarena.use_replica(name, addresses)
        for other, sites in others.items():
            for site, url in sites.items():
                self._others[str(host_of(url))] = other
                if site in addresses:
                    here = urlsplit(addresses[site])
                    self._counterparts[host_of(url)] = f"{here.scheme}://{here.netloc}"
        self._browser.blocked_hosts = list(self._others)

    @contextmanager
    def _staying_on_replica(self) -> Iterator[None]:
        """A blocked request breaks the page through no fault of the agent's, so the episode must not be scored."""
        try:
            yield
        finally:
            for host in filter(self._reached.__contains__, self._others):
                raise ConnectionError(
                    f"a page of replica {self._name} leads to {host}, which is replica {self._others[host]}'s; "
                    "set each site's base URL to its own address"
                )
