"""Finding a class or function by its dotted name."""

import sys
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from mempi.errors import MempiError, first_line


def locate(label: str, name: str) -> Any:
    """A module that is not installed is looked for in the working folder."""
    try:
        # Only then, and last: that folder may hold an `envs/` or a `wandb/` that must not pass for a package.
        if not find_spec(name.replace(":", ".").split(".")[0]) and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return resolve_name(name)
    except Exception as error:
        raise MempiError(f"cannot import {label}={name}: {first_line(error)}") from error
