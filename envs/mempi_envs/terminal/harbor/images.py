"""A task's own image, and containers of it."""

import subprocess
from dataclasses import asdict, dataclass

from mempi.errors import BrokenTaskError, MempiError
from mempi.utils.seeding import digest
from mempi_envs.terminal.docker import Docker
from mempi_envs.terminal.harbor.task import ROOT_USER, HarborTask
from mempi_envs.terminal.sandbox import SandboxError

ANSWER_SECONDS = 60


@dataclass(frozen=True)
class TaskContainer(Docker):
    """A container that keeps its image's variables and entry point, as Harbor's do."""

    network: bool = False
    workdir: str = "/"  # the image's

    def _launch(self) -> list[str]:
        return [*([] if self.network else ["--network=none"]), self.image, "bash", "--norc"]


def require_engine() -> None:
    """Raises a MempiError unless a Docker engine answers."""
    try:
        _ask_engine()
    except SandboxError as error:
        raise MempiError(f"the sandbox does not start, and commands never run without one: {error}") from error


def container_of(task: HarborTask, limits: Docker, network: bool) -> TaskContainer:
    """Builds the task's image, unless it names a prebuilt one. `network` allows what the task asks for."""
    image = task.image or f"mempi-harbor:{digest(task.folder)[:16]}"
    if not task.image:
        built = _docker("build", "--quiet", f"--tag={image}", str(task.context), seconds=task.build_seconds)
        if built.returncode:
            _ask_engine()  # an outage is not the task's fault
            raise BrokenTaskError(f"its image does not build: {_last_words(built)}")
    found = _docker("image", "inspect", "--format={{.Config.User}}|{{.Config.WorkingDir}}", "--", image)
    if found.returncode:
        _ask_engine()
        raise BrokenTaskError(f"its image is not here; run: docker pull {image}")
    user, _, workdir = found.stdout.strip().partition("|")
    if user and user not in ROOT_USER and not task.runs_as_root:
        raise BrokenTaskError("it needs a user other than root, which mempi does not support")
    options = {**asdict(limits), "image": image, "network": network and task.wants_network, "workdir": workdir or "/"}
    return TaskContainer(**options)


def _ask_engine() -> None:
    if (answer := _docker("version")).returncode:
        raise SandboxError(_last_words(answer))


def _docker(*words: str, seconds: float = ANSWER_SECONDS) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            ["docker", *words], stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=seconds
        )
    except FileNotFoundError as error:
        raise SandboxError("the docker command is not installed") from error
    except subprocess.TimeoutExpired as error:
        raise SandboxError(f"docker {words[0]} took more than {seconds:g} s") from error


def _last_words(done: "subprocess.CompletedProcess[str]") -> str:
    return " ".join(done.stderr.split())[-200:]
