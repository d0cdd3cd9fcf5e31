"""The address of an API, as a user gives it."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl

from mempi.errors import require

_FORM = re.compile(r"https?://[^/@?#\s]+(/[^?#\s]*)?(\?[^#\s]*)?")
_SECRET_PARAMETER = re.compile(r"key|token|secret|passw|auth|credential|sig|^code$", re.IGNORECASE)


@dataclass(frozen=True)
class BaseUrl:
    """The `root` that routes are added to, and the `query` that every request carries, such as Azure's api-version."""

    root: str
    query: dict[str, str]


def read_base_url(url: str, option: str) -> BaseUrl:
    """Splits the value of `option`. One that may hold a key is refused, since addresses are stored and logged."""
    require(_FORM.fullmatch(url), f"{option} must look like http://host:port/v1")
    root, _, query_text = url.partition("?")
    query = dict(parse_qsl(query_text, keep_blank_values=True))
    require(
        not any(_SECRET_PARAMETER.search(name) for name in query),
        f"{option} must not hold a key, since it is stored and logged; put the key in an environment variable",
    )
    return BaseUrl(root.rstrip("/"), query)
