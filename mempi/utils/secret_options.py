"""Keeps secrets out of what is stored, sent or hashed, where an option or a variable names them."""

import re
from collections.abc import Mapping
from typing import Any

from mempi.utils.secrets import HIDDEN, hide_secrets, hide_secrets_in

SECRET_NAME = re.compile(r"(api[_-]?key|secret|password|(^|[_-])token|authorization)$", re.IGNORECASE)
# A token may also be a piece of a model's text. Its name says so, or its value is one that no credential has.
TEXT_TOKEN_NAME = re.compile(r"(^|[_-])(stop|end|start|done|[be]os|eot|pad|sep|mask|unk|cls|special)[_-]token$", re.I)
TEXT_TOKEN_VALUE = re.compile(r"<.*>|\[.*\]|\W*")
LONG_WORD = re.compile(r"\S{16}")  # text without one is not searched for keys, as data may hold a great deal of it


def is_secret_name(name: str) -> bool:
    """Whether an option or a variable of that name holds a secret."""
    return bool(SECRET_NAME.search(name)) and not TEXT_TOKEN_NAME.search(name)


def without_secret(name: str, value: Any) -> Any:
    """One value, hidden whole if its name is a secret's, and else without the keys in its text."""
    if not isinstance(value, str):
        return value
    if _is_named_secret(name, value):
        return HIDDEN
    return hide_secrets(value) if LONG_WORD.search(value) else value


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as it may be stored or sent. A key is hidden by its option's name, and within any text or list."""
    return dict(hide_secrets_in(_without_secret_options(config)))


def _without_secret_options(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_secret_options(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_secret_options(item, name) for item in value]
    return HIDDEN if isinstance(value, str) and _is_named_secret(name, value) else value


def _is_named_secret(name: str, value: str) -> bool:
    is_text_token = name.lower().endswith("token") and TEXT_TOKEN_VALUE.fullmatch(value)
    return is_secret_name(name) and not is_text_token
