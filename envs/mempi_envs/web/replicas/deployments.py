"""Reads and checks `env.replicas`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mempi.errors import MempiError, require
from mempi_envs.web.sites import READ_ONLY, SITES, addresses_in_environment, host_of, variable_of

SHAPE = "a list of entries such as {name: a, gitlab: 'http://a:8023'}"


@dataclass(frozen=True)
class Deployment:
    """The addresses of one replica, by site."""

    name: str
    own: Mapping[str, str]  # these are reset
    shared: Mapping[str, str]  # read-only sites from the `WA_*` variables, which are not

    @property
    def addresses(self) -> dict[str, str]:
        """All that an episode on this replica may visit."""
        return {**self.shared, **self.own}


def read_deployments(given: str | Sequence[Mapping[str, Any]]) -> list[Deployment]:
    """From the list itself, or from the path of a YAML or JSON file that holds it."""
    entries = _read_file(given) if isinstance(given, str) else given
    is_list = isinstance(entries, Sequence) and entries and all(isinstance(each, Mapping) for each in entries)
    require(is_list, f"env.replicas must be, or name a file that holds, {SHAPE}")
    deployments = [_deployment(number, entry) for number, entry in enumerate(entries, 1)]
    names = [each.name for each in deployments]
    for name in names:
        require(names.count(name) == 1, f"env.replicas has two replicas named {name}; give each its own name")
    _require_apart(deployments)
    return deployments


def missing_sites(deployments: Sequence[Deployment], needed: Collection[str]) -> Iterator[str]:
    """A line for each needed site that some replica lacks."""
    for site in needed:
        if lacking := [each.name for each in deployments if site not in each.addresses]:
            or_shared = f", or set {variable_of(site)} for all to share" if site in READ_ONLY else ""
            yield f"env.replicas has no {site} for {', '.join(lacking)}: add it{or_shared}, or narrow env.sites"


def _read_file(path: str) -> Any:
    try:
        return yaml.safe_load(Path(path).expanduser().read_bytes())
    except (OSError, ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise MempiError(f"cannot read env.replicas={path} ({cause}); it must hold {SHAPE}") from error


def _deployment(number: int, entry: Mapping[str, Any]) -> Deployment:
    name = entry.get("name")
    require(
        type(name) in (str, int) and str(name).strip() and str(name).isprintable(),
        f"entry {number} of env.replicas needs a name, by which env.reset_command knows it",
    )
    own = {site: url for site, url in entry.items() if site != "name"}
    for site, url in own.items():
        require(site in SITES, f"replica {name} of env.replicas has {site!r}; the sites are {', '.join(SITES)}")
        require(
            isinstance(url, str) and host_of(url),
            f"{site} of replica {name} in env.replicas must be an http(s) address, not {url!r}",
        )
    require(own, f"replica {name} of env.replicas has no site; env.replicas must be {SHAPE}")
    shared = {site: url for site, url in addresses_in_environment().items() if site in READ_ONLY and site not in own}
    for site, url in shared.items():
        require(host_of(url), f"{variable_of(site)} must be an http(s) address, not {url!r}")
    # WebArena appends paths to these.
    return Deployment(str(name), {site: url.rstrip("/") for site, url in own.items()}, shared)


def _require_apart(deployments: Sequence[Deployment]) -> None:
    owners = {host_of(url): each.name for each in deployments for url in each.own.values()}
    for each in deployments:
        for site, url in each.addresses.items():
            owner = owners.get(host_of(url), each.name)
            require(
                owner == each.name,
                f"{site} of replica {each.name} is on {host_of(url)}, which replica {owner} has too. Give each "
                f"replica its own hosts or ports. To share one of {', '.join(READ_ONLY)}, leave it out of "
                "every entry of env.replicas and set its WA_* variable",
            )
