"""WorkArena's atomic tasks on ServiceNow instances. Each episode has a user of its own, so workers may share one."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from mempi.errors import MempiError, describe, first_line, require, require_extra
from mempi_envs.base import numbered_splits, require_count
from mempi_envs.web.env import WebOptions, WebSuite
from mempi_envs.web.hosted import ResetHook, outage

SETTINGS = ("SNOW_INSTANCE_URL", "SNOW_INSTANCE_UNAME", "SNOW_INSTANCE_PWD")
NOT_READY = "WorkArena is not ready"


class Workarena(WebSuite):
    """`seeds` instances of each of `tasks`, or of all if that is empty.

    They run on the site in the `SNOW_INSTANCE_*` variables. Without those, WorkArena draws one from its pool for each
    episode.
    """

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
        self._site_of: dict[str, str] = {}  # where each task was last started
        splits = numbered_splits([f"{name}/" for name in sorted(set(tasks or self._classes))], seeds)
        super().__init__(splits, WebOptions(max_steps, max_tokens, screenshot, settle_seconds, browser))

    def kind(self, task_id: str) -> str:
        return str(self._kinds.get(task_id.split("/")[0], "other"))

    def check(self) -> None:
        given = [name for name in SETTINGS if os.environ.get(name)]
        # WorkArena takes three empty variables for a site, and would pass over one or two in silence.
        has_own_site = given or all(name in os.environ for name in SETTINGS)
        (_check_own_site if has_own_site else _check_pool)()
        super().check()

    def task(self, task_id: str) -> tuple[Callable[..., Any], int]:
        name, number = task_id.split("/")

        def make_task(seed: int) -> Any:
            task = self._classes[name](seed=seed)
            self._site_of[task_id] = task.instance.snow_url
            self.sites = sorted({*self.sites, task.instance.snow_url})
            return task

        return make_task, int(number)

    def restore(self) -> None:
        self._hook.run()

    def confirm_failure(self, task_id: str) -> None:
        site = self._site_of[task_id]
        if down := outage(site):
            raise ConnectionError(f"the ServiceNow instance {site} does not answer ({down})")


def _check_own_site() -> None:
    missing = [name for name in SETTINGS if not os.environ.get(name)]
    require(not missing, f"{NOT_READY}: set {', '.join(missing)}, or unset all three to use its instance pool")
    url, user, password = (os.environ[name] for name in SETTINGS)
    fault = _instance_fault(url, user, password)
    require(not fault, f"{NOT_READY}: {SETTINGS[0]} {fault}")


def _check_pool() -> None:
    """One working instance will do, since an episode that draws a broken one is a fault, and is played again."""
    from browsergym.workarena.instance import fetch_instances

    own_site = f"To use an instance of your own, set {', '.join(SETTINGS)}"
    try:
        pool = fetch_instances()
    except (OSError, RuntimeError) as error:
        raise MempiError(f"{NOT_READY}: {first_line(error).rstrip('.')}. {own_site}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise MempiError(
            f"{NOT_READY}: its pool, from SNOW_INSTANCE_POOL or else the Hub, is not a JSON list of instances "
            f"({describe(error)}). {own_site}"
        ) from error
    require(pool, f"{NOT_READY}: its instance pool is empty. {own_site}")
    for entry in pool:
        if not (fault := _instance_fault(str(entry["url"]), "admin", entry["password"])):
            return
    raise MempiError(f"{NOT_READY}: no instance of its pool works; the last {fault}. {own_site}")


def _instance_fault(url: str, user: str, password: str) -> str | None:
    from browsergym.workarena.instance import SNowInstance

    if down := outage(url):  # first, as WorkArena's own probe would wait for hours
        return f"does not answer ({down})"
    try:
        SNowInstance(url, (user, password))  # finds an instance that is hibernating
    except (OSError, RuntimeError) as error:
        return f"cannot be used ({first_line(error)})"
    return None
