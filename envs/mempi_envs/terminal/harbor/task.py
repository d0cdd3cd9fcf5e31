"""Reads a task's folder: instruction.md, task.toml, environment/, tests/ and, if it has one, solution/."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, first_line, require
from mempi.formats.tables.tables import read_text

CONFIG = "task.toml"
ROOT_USER = ("root", "0", "root:root", "0:0")
DEFAULT_SECONDS = 600.0  # Harbor's, for a build and for the tests

# These lines mark a benchmark's text for those who filter training data, and are no part of the task.
_CANARY = re.compile(r"\A(?:[ \t]*(?:#.*canary.*|<!--.*canary.*-->)[ \t]*\r?\n)+", re.IGNORECASE)
_HOST_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


@dataclass(frozen=True)
class HarborTask:
    """What mempi uses of a task. `unsupported` says why no sandbox here can play it."""

    folder: Path
    instruction: str
    category: str
    image: str | None  # a prebuilt one
    workdir: str | None  # in place of the image's
    variables: Mapping[str, str]
    test_variables: Mapping[str, str]
    solution_variables: Mapping[str, str]
    build_seconds: float
    test_seconds: float
    wants_network: bool
    runs_as_root: bool  # it says so, whatever user its image has
    unsupported: str | None

    @property
    def context(self) -> Path:
        """The folder that its image is built from."""
        return self.folder / "environment"

    @property
    def has_dockerfile(self) -> bool:
        """Without one, the files of `context` are copied to the working folder."""
        return (self.context / "Dockerfile").is_file()


def read_tasks(data_dir: str) -> dict[str, HarborTask]:
    """Every task under `data_dir`, by its folder's path from there. `data_dir` may be one task."""
    root = Path(data_dir).expanduser().resolve()
    require(root.is_dir(), f"env.data_dir={data_dir} is not a folder")
    tasks = {
        root.name if folder == root else folder.relative_to(root).as_posix(): _read_task(folder.resolve())
        for folder in _task_folders(root)
    }
    if not tasks:
        is_older = any(root.glob("task.yaml")) or any(root.glob("*/task.yaml"))
        advice = "; convert Terminal-Bench's older task.yaml form with `harbor task migrate`" if is_older else ""
        raise MempiError(f"env.data_dir={data_dir} holds no Harbor task: no folder has a {CONFIG}{advice}")
    return tasks


def _task_folders(root: Path) -> Iterator[Path]:
    seen = set()  # links may go round in a circle, or name one task twice
    for folder, folders, files in os.walk(root, followlinks=True):
        is_new = Path(folder).resolve() not in seen
        seen.add(Path(folder).resolve())
        if is_new and CONFIG in files:
            yield Path(folder)
        descends = is_new and CONFIG not in files
        folders[:] = sorted(name for name in folders if descends and not name.startswith("."))


def _read_task(folder: Path) -> HarborTask:
    try:
        return _task(folder, tomllib.loads(read_text(folder / CONFIG)))
    except ValueError as error:
        raise MempiError(f"{folder / CONFIG}: {first_line(error)}") from error


def _task(folder: Path, config: dict[str, Any]) -> HarborTask:
    unsupported = next(_unsupported(folder, config), None)
    instruction = ""
    if not unsupported:
        for name in ("instruction.md", "tests/test.sh"):
            require((folder / name).is_file(), f"the task {folder} has no {name}")
        instruction = _CANARY.sub("", read_text(folder / "instruction.md")).strip()
        require(instruction, f"{folder / 'instruction.md'} is empty")
    environment = _get(config, "environment", dict, {})
    offline = "network_mode" not in environment and environment.get("allow_internet") is False
    modes = {_get(config, f"{part}.network_mode", str, "public") for part in ("environment", "agent", "verifier")}
    task = HarborTask(
        folder=folder,
        instruction=instruction,
        category=str(_get(config, "metadata.category", object, "all")),
        image=_get(config, "environment.docker_image", str),
        workdir=_get(config, "environment.workdir", str),
        variables=_variables(config, "environment"),
        test_variables=_variables(config, "verifier"),
        solution_variables=_variables(config, "solution"),
        build_seconds=_seconds(config, "environment.build_timeout_sec"),
        test_seconds=_seconds(config, "verifier.timeout_sec"),
        wants_network=modes == {"public"} and not offline,
        runs_as_root=_get(config, "agent.user", object) is not None,
        unsupported=unsupported,
    )
    has_image = unsupported or task.image or task.has_dockerfile
    require(has_image, f"the task {folder} has neither environment/Dockerfile nor a docker_image")
    return task


def _unsupported(folder: Path, config: dict[str, Any]) -> Iterator[str]:
    """To play a task without one of these would be to play another task."""

    def given(key: str) -> Any:
        return _get(config, key, object)

    users = {str(given(f"{part}.user") or "root") for part in ("agent", "verifier")}
    has_own_verifier = given("verifier.environment_mode") == "separate" or given("verifier.environment") is not None
    needs = {
        "several steps": given("steps"),
        "Docker Compose": (folder / "environment/docker-compose.yaml").exists(),
        "Windows": str(given("environment.os")).lower() == "windows",
        "an accelerator": given("environment.gpus") or given("environment.tpu"),
        "MCP servers": given("environment.mcp_servers"),
        "skills": given("environment.skills_dir"),
        "a health check": given("environment.healthcheck"),
        "an earlier conversation": (folder / "trajectory.json").exists(),
        "a separate container for its tests": has_own_verifier,
        "a user other than root": not users <= set(ROOT_USER),
    }
    yield from (f"it needs {what}, which mempi does not support" for what, needed in needs.items() if needed)
    for part in ("environment", "verifier"):
        for value in _get(config, f"{part}.env", dict, {}).values():
            if (found := _HOST_VARIABLE.fullmatch(str(value))) and found[2] is None:
                yield f"it needs the host's ${found[1]}, and no sandbox is given the host's variables"


def _variables(config: dict[str, Any], part: str) -> dict[str, str]:
    """`${NAME:-default}` asks for a variable of the host, and gets the default."""
    variables = {}
    for name, value in _get(config, f"{part}.env", dict, {}).items():
        if not (name.isascii() and name.isidentifier() and isinstance(value, str)):
            raise ValueError(f"{part}.env.{name} must be a variable's name, with a string for its value")
        found = _HOST_VARIABLE.fullmatch(value)
        variables[name] = (found[2] or "") if found else value
    return variables


def _seconds(config: dict[str, Any], key: str) -> float:
    seconds = _get(config, key, int | float, DEFAULT_SECONDS)
    if not 0 < seconds <= 1e6:
        raise ValueError(f"{key} must be above 0, and at most a million")
    return float(seconds)


def _get(config: dict[str, Any], key: str, kind: Any, default: Any = None) -> Any:
    """The value at a dotted key, or a ValueError if it is not of that kind."""
    table, _, name = key.rpartition(".")
    value = (_get(config, table, dict, {}) if table else config).get(name, default)
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{key} cannot be {value!r:.40}")
    return value
