"""MiniWoB episodes a minute in one worker, beside BrowserGym as shipped: python eval/benchmarks/miniwob_speed.py

They take turns on the same tasks with the same actions, some of which lose, after one untimed episode each. No step is
answered from memory. BrowserGym also plays without its pauses, to show how much of the gain those are.
"""

import json
import logging
import os
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from mempi.rollout.gym.remote_suite import RemoteEnv, RemoteSuite
from mempi_envs.web.browser import FLAGS, find_browser
from mempi_envs.web.miniwob import Miniwob, local_pages

PAGES = ["click-button", "enter-text"]
SEEDS = 4
STOCK: dict[str, dict[str, int]] = {"as shipped": {}, "without pauses": {"slow_mo": 0, "pre_observation_delay": 0}}


def lend_system_browser(folder: str) -> None:
    """BrowserGym's chat window takes no launch options, so the browser must lie where Playwright would put its own."""
    from playwright.sync_api import sync_playwright

    if not (program := find_browser()):
        return
    os.environ["PLAYWRIGHT_BROWSERS_PATH"] = folder
    with sync_playwright() as playwright:
        script = Path(playwright.chromium.executable_path)
    script.parent.mkdir(parents=True)
    script.write_text(f'#!/bin/sh\nexec "{program}" "$@" {" ".join(FLAGS)}\n')
    script.chmod(0o755)


def script_for(env: Any, task_id: str, wins: bool) -> list[str]:
    seen, _ = env.reset(options={"task_id": task_id})
    wanted = seen["goal"].split('"')[1]
    ids = {name: bid for bid, name in re.findall(r"\[(\d+)\] (textbox|button '.*')", seen["text"])}
    if task_id.startswith("enter-text"):
        typed = wanted if wins else "wrong"
        submit = ids["button 'Submit'"]
        return [f"fill({ids['textbox']!r}, {typed!r})", f"click({submit!r})"]
    buttons = sorted(ids.keys() - {"textbox"}, key=lambda name: (name == f"button {wanted!r}", name))
    return [f"click({ids[buttons[-1 if wins else 0]]!r})"]


def play(env: Any, task_id: str, actions: list[str]) -> tuple[float, float]:
    """The reward, and the seconds."""
    started = time.perf_counter()
    if isinstance(env, RemoteEnv):
        env.reset(options={"task_id": task_id})
    else:
        env.reset(seed=int(task_id.split("/")[1]))
    return sum(env.step(action)[1] for action in actions), time.perf_counter() - started


def main() -> None:
    import browsergym.miniwob  # noqa: F401  (registers its tasks)
    import gymnasium

    played = defaultdict(list)
    with ExitStack() as stack:
        spec = {"_target_": f"{Miniwob.__module__}.Miniwob", "tasks": PAGES, "seeds": SEEDS}
        ours = stack.enter_context(closing(stack.enter_context(closing(RemoteSuite(spec, 1))).make_env()))
        lend_system_browser(stack.enter_context(tempfile.TemporaryDirectory()))
        logging.getLogger("browsergym").setLevel(logging.ERROR)
        for page, seed in [(PAGES[0], 0), *product(PAGES, range(SEEDS))]:
            task_id = f"{page}/{seed}"
            make = partial(gymnasium.make, task_kwargs={"base_url": local_pages()})
            actions = script_for(ours, task_id, wins=seed % 2 == 0)
            played["mempi"].append(play(ours, task_id, actions))
            for name, options in STOCK.items():
                with make(f"browsergym/miniwob.{page}", **options) as stock:
                    played[name].append(play(stock, task_id, actions))
            print(task_id, {name: each[-1][0] for name, each in played.items()}, flush=True)
    same = len({tuple(reward for reward, _ in each) for each in played.values()}) == 1
    rates = {name: 60 / statistics.fmean(seconds for _, seconds in each[1:]) for name, each in played.items()}
    print(json.dumps({"ratio": rates["mempi"] / rates["as shipped"], "episodes_a_minute": rates, "same_rewards": same}))
    sys.exit(not same)


if __name__ == "__main__":
    main()
