"""A BrowserGym task behind mempi's observations."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mempi.errors import require
from mempi_envs.base import Scene, SplitSuite, TextEnv
from mempi_envs.web import page
from mempi_envs.web.actions import checked_call
from mempi_envs.web.browser import SharedBrowser

MAX_ERROR_CHARS = 200


@dataclass(frozen=True)
class WebOptions:
    """The settings that all web suites share."""

    max_steps: int = 10
    max_tokens: int = 2000  # of a page, as the agent is shown it
    screenshot: bool = False
    settle_seconds: float = 0.5  # to wait after an action, before the page is read
    browser: str | None = None  # the program; None looks for an installed one

    def __post_init__(self) -> None:
        require(self.max_steps > 0, f"env.max_steps must be above 0, not {self.max_steps}")
        require(self.settle_seconds >= 0, f"env.settle_seconds must be at least 0, not {self.settle_seconds}")
        require(self.max_tokens >= 100, f"env.max_tokens must be at least 100, not {self.max_tokens}")


class WebSuite(SplitSuite, ABC):
    """The base of the web suites, which each map a task id to a BrowserGym task."""

    sites: Sequence[str] = ()  # where the agent may go by address; with any, observations show the open tabs
    slow_mo: float = 0  # ms after each browser action; the shared browser does not take it from BrowserGym's task
    incidental_options: Sequence[str] = ("browser",)

    def __init__(self, splits: Mapping[str, Sequence[str]], options: WebOptions) -> None:
        super().__init__(splits)
        self.options = options

    @abstractmethod
    def task(self, task_id: str) -> tuple[Callable[..., Any], int]:
        """BrowserGym's task class, and the seed for it."""

    def restore(self) -> None:
        """Undoes what an earlier episode did to the sites."""

    def confirm_failure(self, task_id: str) -> None:
        """Raises if the episode may have failed for a reason other than the agent."""

    def check(self) -> None:
        SharedBrowser(self.options.browser, screenshots=False).check()

    def make_env(self) -> "WebEnv":
        return WebEnv(self)


class WebEnv(TextEnv):
    """Shows a page as its accessibility tree. An action is a BrowserGym call, or one of the listed phrases."""

    family = "web"

    def __init__(self, suite: WebSuite) -> None:
        from browsergym.core.action.highlevel import HighLevelActionSet

        self._suite = suite
        self._options = suite.options
        self._browser = SharedBrowser(suite.options.browser, suite.options.screenshot, suite.slow_mo)
        self._to_code = HighLevelActionSet(multiaction=False, strict=True).to_python_code
        self._gym: Any = None
        self._touched = True  # by whoever used the sites before this environment
        super().__init__(suite.task_ids("all"), suite.options.max_steps)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        from browsergym.core.env import BrowserEnv

        self._leave()
        if self._touched:
            self._suite.restore()
            self._touched = False
        self._task_id = task_id
        task, seed = self._suite.task(task_id)
        self._gym = BrowserEnv(task, action_mapping=self._to_code, pre_observation_delay=self._options.settle_seconds)
        with self._browser.in_use():
            self._seen, _ = self._gym.reset(seed=seed)
        return self._seen["goal"], self._scene()

    def perform(self, action: str) -> Scene:
        try:
            call = checked_call(self._calls.get(action, action), self._suite.sites)
        except ValueError as error:
            return replace(self._scene(str(error)), understood=False)
        self._touched = True
        with self._browser.in_use():
            self._seen, reward, ended, _, _ = self._gym.step(call)
        won = reward >= 1
        if ended and not won:
            self._suite.confirm_failure(self._task_id)
        problem = next(iter(self._seen["last_action_error"].splitlines()), "")[:MAX_ERROR_CHARS]
        scene = self._scene(f"The action failed: {problem}" if problem else "")
        return replace(
            scene, reward=float(reward), won=won, lost=ended and not won, understood=True, error=bool(problem)
        )

    def time_up(self, last: Scene) -> Scene:
        """Raises if a site is down, so that the episode is a fault and not a failure."""
        self._suite.confirm_failure(self._task_id)
        return last

    def close(self) -> None:
        with suppress(Exception):
            self._leave()
        self._browser.close()

    def _leave(self) -> None:
        gym = self._gym
        self._gym = None
        if gym is not None:
            gym.close()

    def _scene(self, notice: str = "") -> Scene:
        seen = self._seen
        heading = [notice] if notice else []
        for tab, url in enumerate(seen["open_pages_urls"] if self._suite.sites else ()):
            heading.append(f"Tab {tab}{' (active)' if tab == seen['active_page_index'][0] else ''}: {url[:200]}")
        nodes = page.read_tree(seen["axtree_object"], seen["extra_element_properties"])
        kept = page.prune(nodes, self._options.max_tokens - page.estimate_tokens("\n".join([*heading, ""])))
        self._calls = page.candidates(kept, seen["goal"]) or {"wait": "noop()"}
        text = "\n".join([*heading, page.render(kept, whole=len(kept) == len(nodes))])
        return Scene(text, list(self._calls), screenshot=_png(seen["screenshot"]))


def _png(pixels: Any) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    if pixels is not None:
        Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
