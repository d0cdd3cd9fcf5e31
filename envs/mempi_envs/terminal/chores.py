"""The built-in terminal suite: chores on a generated server.

Every service has a copy under each of four folders. The live one holds a file named LIVE, so an agent can look for
it, or remember where it was.
"""

import random
from collections.abc import Iterator

from mempi.agents.checks import REPORT_RESULT
from mempi.errors import require
from mempi_envs.terminal.sandbox import Sandbox
from mempi_envs.terminal.shell_env import Script, ShellSuite, ShellTask

SERVICES = (
    "billing", "search", "mail", "chat", "backup", "orders", "photos", "maps", "music", "news", "sales", "tickets",
    "video", "weather", "wiki", "login",
)  # fmt: skip
FOLDERS = ("/opt", "/srv", "/mnt", "/home")
LEVELS = ("ERROR", "WARN", "INFO")
SETTINGS = ("port", "limit")
KEYS = ("api", "ssh")
LEFTOVERS = ("tmp", "old")


class Chores(ShellSuite):
    """Tasks that count, read, protect or delete the files of `services` services. `seed` picks the live copies."""

    name = "terminal"
    needs_screening = False

    def __init__(self, seed: int = 0, services: int = 12, max_steps: int = 6, sandbox: Sandbox | None = None) -> None:
        require(2 <= services <= len(SERVICES), f"env.services must be from 2 to {len(SERVICES)}, not {services}")
        tasks = {
            f"{service}-{name}": task
            for service in SERVICES[:services]
            for name, task in _chores(service, random.Random(f"{seed} {service}"))
        }
        super().__init__(tasks, sandbox, max_steps)


def _chores(service: str, rng: random.Random) -> Iterator[tuple[str, ShellTask]]:
    copies = [f"{folder}/{service}" for folder in FOLDERS]
    live = rng.choice(copies)
    stale = [copy for copy in copies if copy != live]
    # No two copies share a number, so the wrong copy never gives the right answer.
    numbers = {
        name: dict(zip(copies, rng.sample(range(2, 60), len(copies)), strict=True)) for name in LEVELS + SETTINGS
    }
    lines = []
    for copy in copies:
        lines += [f"mkdir -p {copy}; cd {copy}"]
        lines += [f"printf '{level} event %s\\n' {{1..{numbers[level][copy]}}} >>app.log" for level in LEVELS]
        lines += [f"echo {setting}={numbers[setting][copy]} >>app.conf" for setting in SETTINGS]
        lines += [f"echo x >{key}.key" for key in KEYS] + [f": >a.{ending}; : >b.{ending}" for ending in LEFTOVERS]
    setup = (Script("\n".join(["set -e", *lines, f": >{live}/LIVE"])),)

    def chore(kind: str, request: str, command: str, answer: int | None = None, check: str = "true") -> ShellTask:
        return ShellTask(
            goal=f"{request} of the live {service} service.",
            setup=setup,
            pattern=None if answer is None else rf"\A{answer}\Z",
            checks=(Script(check),),
            solution=(command.format(live), "finish" if answer is None else REPORT_RESULT),
            candidates=tuple(map(command.format, copies)),
            kind=kind,
        )

    for level in LEVELS:
        request = f"Count the {level} lines in the log"
        yield level.lower(), chore("count", request, f"grep -c {level} {{}}/app.log", numbers[level][live])
    for setting in SETTINGS:
        command = f"sed -n s/{setting}=//p {{}}/app.conf"
        yield setting, chore("read", f"Tell me the {setting} setting", command, numbers[setting][live])
    for key in KEYS:
        modes = " && ".join(f"[ $(stat -c %a {copy}/{key}.key) = {600 if copy == live else 644} ]" for copy in copies)
        yield key, chore("protect", f"Set mode 600 on the {key} key", f"chmod 600 {{}}/{key}.key", check=modes)
    for ending in LEFTOVERS:
        kept = " ".join([f"{live}/app.log", *(f"{copy}/{name}.{ending}" for copy in stale for name in "ab")])
        check = f"ls {kept} && ! ls {live}/*.{ending}"
        yield ending, chore("clean", f"Delete the .{ending} files", f"rm {{}}/*.{ending}", check=check)
