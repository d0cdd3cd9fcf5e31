"""Checks an agent's action before BrowserGym, which runs it as Python, gets to see it."""

import ast
from collections.abc import Collection
from urllib.parse import urlsplit

# BrowserGym's own, without upload_file, which would hand the host's files to a page.
ALLOWED = (
    "click", "dblclick", "hover", "focus", "fill", "clear", "press", "select_option", "drag_and_drop", "scroll", "noop",
    "goto", "go_back", "go_forward", "new_tab", "tab_focus", "tab_close", "send_msg_to_user", "report_infeasible",
)  # fmt: skip
MAX_ACTION_CHARS = 20_000


def checked_call(action: str, sites: Collection[str]) -> str:
    """One allowed call with constant arguments, or ValueError with what to tell the agent."""
    try:
        call = ast.parse(action.strip()[:MAX_ACTION_CHARS], mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id in ALLOWED):
            raise ValueError
        values = [ast.literal_eval(each) for each in (*call.args, *(keyword.value for keyword in call.keywords))]
        written = ast.unparse(call)
    except (MemoryError, OverflowError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError("Give one action, such as click('12') or fill('7', 'text').") from error
    if call.func.id == "noop":
        return "noop()"  # with an argument, it waits as long as it is told to
    if call.func.id == "goto" and not (len(values) == 1 and _on_site(str(values[0]), sites)):
        raise ValueError("That address is not on this task's sites.")
    return written


def _on_site(url: str, sites: Collection[str]) -> bool:
    parts = urlsplit(url)
    return parts.scheme in ("http", "https") and parts.netloc in {urlsplit(site).netloc for site in sites}
