"""Prompt templates: text with `{name}` fields. Values are inserted once and never read as templates."""

import re
from collections.abc import Collection

from mempi.errors import require

_FIELD = re.compile(r"\{(\w+)\}")


def check_template(label: str, template: str, required: Collection[str], optional: Collection[str] = ()) -> None:
    fields = set(_FIELD.findall(template))
    allowed = [*required, *optional]
    for name in sorted(fields):
        require(name in allowed, f"{label} has the unknown field {{{name}}}; it may use: {', '.join(allowed)}")
    for name in required:
        require(name in fields, f"{label} must contain {{{name}}}")


def fill(template: str, **values: str) -> str:
    return _FIELD.sub(lambda field: values[field[1]], template)
