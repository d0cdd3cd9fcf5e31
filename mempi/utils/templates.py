"""Prompt templates: text with `{name}` fields. Values are inserted once and never read as templates."""

import re
from collections.abc import Collection

from mempi.errors import require

_FIELD = re.compile(r"\{(\w+)\}")


def check_template(label: str, template: str, required: Collection[str], optional: Collection[str] = ()) -> None:
    """Refuses a template that lacks a required field or has an unknown one. `label` names it in the message."""
    fields = set(_FIELD.findall(template))
    allowed = [*required, *optional]
    for name in sorted(fields):
        require(name in allowed, f"{label} has the unknown field {{{name}}}; it may use: {', '.join(allowed)}")
    for name in required:
        require(name in fields, f"{label} must contain {{{name}}}")


def fill(template: str, **values: str) -> str:
    """The template with each `{name}` replaced by its value. Other braces stay as they are."""
    return _FIELD.sub(lambda field: values[field[1]], template)
