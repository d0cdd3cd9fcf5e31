"""Which headers the proxy passes on. Gateways invent their own, so all pass but those that are listed here."""

import re

from starlette.datastructures import Headers

KEY_HEADERS = ("authorization", "x-api-key", "api-key")

_OF_ONE_HOP = re.compile(
    r"connection|keep-alive|te|trailer|transfer-encoding|upgrade|proxy-.*|content-length|x-mempi-.*"
)
# A browser or a reverse proxy adds these for this server, and they may identify or sign in its user.
_FOR_THIS_SERVER = re.compile(
    r"host|expect|accept-encoding|cookie|origin|referer|via|forwarded|x-real-ip|cf-connecting-ip"
    r"|(x-forwarded|x-original|x-auth-request|remote|cf-access|x-amzn-oidc|x-goog-iap|x-ms-token|x-ms-client-principal)"
    r"(-.*)?"
)
# Some gateways let a header choose the address that they send the key to.
_MAY_REDIRECT = re.compile(r".*-(host|url|base|target|endpoint|config|provider)(-.*)?")
# The reply is relayed decoded, and as this server's.
_OF_THE_UPSTREAM_SERVER = re.compile(
    r"content-encoding|date|server|set-cookie|location|alt-svc|strict-transport-security|access-control-.*"
)


def upstream_headers(sent: Headers, upstream_key: str, pass_key: bool) -> list[tuple[bytes, bytes]]:
    """The headers for the upstream: the client's, with `upstream_key` in place of its key if there is one.

    Without `pass_key`, the client's key is mempi's own, and is withheld under any name. They are bytes, since httpx
    takes only ASCII as text.
    """
    client_keys = {_credential(sent[name]) for name in KEY_HEADERS if name in sent}

    def is_withheld(name: str, value: str) -> bool:
        if _OF_ONE_HOP.fullmatch(name) or _FOR_THIS_SERVER.fullmatch(name):
            return True
        if upstream_key and (name in KEY_HEADERS or _MAY_REDIRECT.fullmatch(name)):
            return True
        return not pass_key and _credential(value) in client_keys

    headers = [(name, value) for name, value in sent.items() if not is_withheld(name, value)]
    if upstream_key:
        headers.append(_key_header(sent, upstream_key))
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def is_sent_back(name: str) -> bool:
    """Whether a header of the upstream's reply goes to the client."""
    return not (_OF_ONE_HOP.fullmatch(name.lower()) or _OF_THE_UPSTREAM_SERVER.fullmatch(name.lower()))


def _credential(value: str) -> str:
    """A header's value without a scheme, such as Bearer."""
    return value.strip().rpartition(" ")[2]


def _key_header(sent: Headers, key: str) -> tuple[str, str]:
    """The key in the header that the client's own API uses."""
    if "api-key" in sent:
        return "api-key", key
    is_anthropic = "x-api-key" in sent or ("anthropic-version" in sent and "authorization" not in sent)
    return ("x-api-key", key) if is_anthropic else ("authorization", f"Bearer {key}")
