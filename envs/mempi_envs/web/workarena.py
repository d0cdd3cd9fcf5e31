"""WorkArena's atomic tasks on a ServiceNow instance. Each episode has a user of its own, so workers may share one."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from mempi.errors import MempiError, first_line, require, require_extra
from mempi_envs.base import numbered_splits, require_count
from mempi_envs.web.env import WebOptions, WebSuite
from mempi_envs.web.hosted import ResetHook, outage

SETTINGS = ("SNOW_INSTANCE_URL", "SNOW_INSTANCE_UNAME", "SNOW_INSTANCE_PWD")


class Workarena(WebSuite):
    """`seeds` instances of each of `tasks`, or of all if that is empty, on the site in the `SNOW_*` variables."""

    name = "workarena"
    deterministic = False
    slow_mo = 1000  # as its tasks ask, for their set-up too

    def __init__(
        self,
        tasks: Sequence[str] = (),
        seeds: int = 20,
        reset_command: str | None = None,
        workers: int = 1,
        max_steps: int = 15,
        max_tokens: int = 4000,
        screenshot: bool = False,
        settle_seconds: float = 1.5,
        browser: str | None = None,
    ) -> None:
        require_count("seeds", seeds)
        require_extra("workarena", "browsergym.workarena")
        from browsergym.workarena import ATOMIC_TASKS, TASK_CATEGORY_MAP

        self._classes = {task.get_task_id().split(".")[-1]: task for task in ATOMIC_TASKS}
        self._kinds = {name.split(".")[-1]: kind for name, kind in TASK_CATEGORY_MAP.items()}
        for name in tasks:
            require(
                name in self._classes, f"WorkArena has no task {name!r}; it has: {', '.join(sorted(self._classes))}"
            )
        self._hook = ResetHook(reset_command)
        require(
            workers <= 1 or not self._hook,
            "one worker's reset would hit another's episode: "
            "use env.workers=1, and on several ranks distributed.players=1",
        )
        self.sites = [os.environ.get(SETTINGS[0], "")]
        splits = numbered_splits([f"{name}/" for name in sorted(set(tasks or self._classes))], seeds)
        super().__init__(splits, WebOptions(max_steps, max_tokens, screenshot, settle_seconds, browser))

    def kind(self, task_id: str) -> str:
        return str(self._kinds.get(task_id.split("/")[0], "other"))

    def check(self) -> None:
        from browsergym.workarena.instance import SNowInstance

        missing = [name for name in SETTINGS if not os.environ.get(name)]
        require(not missing, f"WorkArena is not ready: set {', '.join(missing)}")
        down = outage(self.sites[0])
        require(not down, f"WorkArena is not ready: {SETTINGS[0]} does not answer ({down})")
        try:
            SNowInstance()  # also finds an instance that is hibernating
        except (OSError, RuntimeError) as error:
            raise MempiError(f"WorkArena is not ready: {first_line(error)}") from error
        super().check()

    def task(self, task_id: str) -> tuple[Callable[..., Any], int]:
        name, seed = task_id.split("/")
        return self._classes[name], int(seed)

    def restore(self) -> None:
        self._hook.run()

    def confirm_failure(self, task_id: str) -> None:
        if down := outage(self.sites[0]):
            raise ConnectionError(f"{SETTINGS[0]} does not answer ({down})")
