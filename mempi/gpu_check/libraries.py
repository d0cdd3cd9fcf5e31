"""Which libraries are missing or too old. It imports none of them, since an old one can fail in any way."""

import re
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
ESSENTIAL = ("torch", "transformers", "peft")


def installed_version(library: str) -> str | None:
    """None if the library is not installed."""
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def shortcomings(libraries: Iterable[str]) -> list[str]:
    """A clause for each of these libraries that is missing, or older than mempi asks for."""
    least_versions = _least_versions()
    clauses = []
    for library in libraries:
        version = installed_version(library)
        least = least_versions.get(library, "0")
        if version is None:
            clauses.append(f"{library} is missing")
        elif _release(version) < _release(least):
            clauses.append(f"{library} {version} is too old, as mempi needs {least} or later")
    return clauses


def _least_versions() -> dict[str, str]:
    """From the checkout's project file, or else from the installed package."""
    project_file = CHECKOUT / "pyproject.toml"
    if project_file.is_file():
        requirements = tomllib.loads(project_file.read_text())["project"]["dependencies"]
    else:
        requirements = metadata.requires("mempi") or []
    bounds = (re.match(r"([\w-]+).*?>=([\d.]+)", requirement) for requirement in requirements)
    return {bound[1]: bound[2] for bound in bounds if bound}


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
