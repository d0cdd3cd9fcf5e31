"""MiniWoB++: small web tasks whose pages come with the package. A task is a page and a seed."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, require_extra
from mempi_envs.base import numbered_splits, require_count
from mempi_envs.web.env import WebOptions, WebSuite

ACTION_MILLISECONDS = 2000  # the pages are local, so an element that is not there by then will not come


class Miniwob(WebSuite):
    """`seeds` instances of each page in `tasks`, or of every page if that is empty. A task's kind is its page."""

    name = "miniwob"

    def __init__(
        self,
        tasks: Sequence[str] = ("click-button",),
        seeds: int = 20,
        max_steps: int = 5,
        max_tokens: int = 400,
        screenshot: bool = False,
        settle_seconds: float = 0.0,
        browser: str | None = None,
    ) -> None:
        require_count("seeds", seeds)
        require_extra("web", "browsergym.miniwob", "miniwob")
        from browsergym.miniwob import ALL_MINIWOB_TASKS

        self._classes = {task.subdomain: task for task in ALL_MINIWOB_TASKS}
        names = list(dict.fromkeys(tasks)) or list(self._classes)
        for name in names:
            if name not in self._classes:
                near = " or ".join(get_close_matches(name, self._classes, cutoff=0.0))
                raise MempiError(f"MiniWoB has no task {name!r}; did you mean {near}?")
        self.deterministic = not any(self._classes[name].nondeterministic for name in names)
        options = WebOptions(max_steps, max_tokens, screenshot, settle_seconds, browser)
        super().__init__(numbered_splits([f"{name}/" for name in names], seeds), options)

    def kind(self, task_id: str) -> str:
        return task_id.split("/")[0]

    def task(self, task_id: str) -> tuple[Callable[..., Any], int]:
        name, seed = task_id.split("/")
        return partial(_on_local_pages, self._classes[name]), int(seed)


def local_pages() -> str:
    """The file URL of the folder of pages in the installed `miniwob` package."""
    package = find_spec("miniwob")  # importing it would load Selenium
    assert package and package.origin
    return (Path(package.origin).parent / "html" / "miniwob").as_uri() + "/"


def _on_local_pages(task_class: Callable[..., Any], seed: int) -> Any:
    task = task_class(seed=seed, base_url=local_pages())
    task.timeout = ACTION_MILLISECONDS
    return task
