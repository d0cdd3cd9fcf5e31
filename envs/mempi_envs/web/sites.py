"""WebArena's sites, and where they are hosted."""

import os
from urllib.parse import urlsplit

SITES = ("shopping", "shopping_admin", "reddit", "gitlab", "wikipedia", "map", "homepage")
READ_ONLY = ("wikipedia", "map", "homepage")  # no task changes them, so replicas may share them
NOT_HOSTED = "todo"  # as BrowserGym spells it
NOT_READY = "WebArena is not ready:"
PORTS = {"http": 80, "https": 443}


def variable_of(site: str) -> str:
    """The name of the environment variable that holds the site's address."""
    return f"WA_{site.upper()}"


def addresses_in_environment() -> dict[str, str]:
    """By site, for those whose variable is set."""
    found = {site: os.environ.get(variable_of(site), "") for site in SITES}
    return {site: url for site, url in found.items() if url not in ("", NOT_HOSTED)}


def host_of(url: str) -> str | None:
    """`name:port`, by which a browser's requests are told apart. None for what is not an http(s) address."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in PORTS or not parts.hostname:
        return None
    name = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    return f"{name}:{port or PORTS[parts.scheme]}"
