"""Finding a class or function by its dotted name."""

import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from mempi.errors import MempiError, describe, first_line, user_location


def locate(label: str, name: str) -> Any:
    """The object with that dotted name. `label` is the option that gave the name, for the error message.

    A module that is not installed is looked for in the working folder.
    """
    try:
        # Only then, and last: that folder may hold an `envs/` or a `wandb/` that must not pass for a package.
        top = name.replace(":", ".").split(".")[0]
        if top != "__main__" and not find_spec(top) and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return resolve_name(name)
    except Exception as error:
        cause = describe(error) if user_location(error) else first_line(error)
        raise MempiError(f"cannot import {label}={name}: {cause}") from error


def lazy_exports(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports each name from its module when it is first used."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return resolve_name(f"{modules[name]}:{name}")

    return find
