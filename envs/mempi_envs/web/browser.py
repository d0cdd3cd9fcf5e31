"""One Chromium for all of an environment's episodes, each in a new context.

As shipped, BrowserGym starts two browsers an episode, the second for a chat window, which ignores launch options.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from mempi.errors import MempiError, first_line, require

# A whole Chrome builds a window for each episode's context, which takes longer than a small page's episode.
HEADLESS_SHELLS = ("chromium-headless-shell", "chrome-headless-shell")
NAMES = (*HEADLESS_SHELLS, "chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
MAC_CHROME = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
# Playwright 1.44 asks for the old headless mode, which newer browsers have dropped.
FLAGS = ("--headless=new", "--disable-gpu", "--disable-quic")


def find_browser(given: str | None = None) -> str | None:
    """The path of the given browser, or of an installed Chrome. None leaves the choice to Playwright's download."""
    if given:
        found = shutil.which(os.fspath(Path(given).expanduser()))
        require(found, f"env.browser={given} is not a program")
        return found
    return next(filter(None, map(shutil.which, (*NAMES, MAC_CHROME))), None)


class SharedBrowser:
    """A browser that starts on first use. `slow_mo` is the milliseconds to wait after each of its actions."""

    def __init__(self, program: str | None, screenshots: bool, slow_mo: float = 0) -> None:
        self._program = find_browser(program)
        self._screenshots = screenshots
        self._slow_mo = slow_mo
        self._browser: Any = None
        self.blocked_hosts: Sequence[str] = ()  # each as name:port; set them before the first use
        self.on_request: Callable[[str], None] | None = None  # hears the address of every request, blocked or not

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """BrowserGym's environments use this browser within the block."""
        from browsergym.core import _get_global_playwright, env

        playwright = _get_global_playwright()
        self._browser = self._browser or self._launch(playwright)
        lent = SimpleNamespace(new_context=self._new_context, close=lambda: None)
        stand_in = SimpleNamespace(selectors=playwright.selectors, chromium=SimpleNamespace(launch=lambda **_: lent))
        with ExitStack() as patches:
            patches.enter_context(patch.multiple(env, _get_global_playwright=lambda: stand_in, Chat=_Transcript))
            if not self._screenshots:
                patches.enter_context(patch.object(env, "extract_screenshot", lambda _: None))
            yield

    def close(self) -> None:
        """Quits the browser. The next `in_use` starts another."""
        if self._browser:
            with suppress(Exception):
                self._browser.close()
            self._browser = None

    def _new_context(self, **options: Any) -> Any:
        context = self._browser.new_context(**options)
        if listener := self.on_request:
            context.on("request", lambda request: listener(request.url))
        return context

    def _launch(self, playwright: Any) -> Any:
        require(
            self._program or Path(playwright.chromium.executable_path).exists(),
            "web tasks need a browser: install Chromium or Chrome, or give its path as env.browser",
        )
        # Playwright's own routes would miss redirects, and turn the cache off.
        rules = ", ".join(f"MAP {host} ~NOTFOUND" for host in self.blocked_hosts)
        return playwright.chromium.launch(
            executable_path=self._program,
            args=[*FLAGS, f"--host-resolver-rules={rules}"] if rules else FLAGS,
            ignore_default_args=["--headless", "--hide-scrollbars"],
            slow_mo=self._slow_mo,
        )

    def check(self) -> None:
        """Starts and quits the browser, to raise a MempiError before the run if that fails."""
        from playwright.sync_api import Error

        try:
            with self.in_use():
                self.close()
        except Error as error:
            raise MempiError(f"the browser {self._program} does not start: {first_line(error)}") from error


class _Transcript:
    """The chat without its window: validators read the agent's answer from it."""

    def __init__(self, **_: Any) -> None:
        self.messages: list[dict[str, Any]] = []

    def add_message(self, role: str, msg: str) -> None:
        if role != "info":
            self.messages.append({"role": role, "timestamp": time.time(), "message": msg})

    def close(self) -> None:
        pass
