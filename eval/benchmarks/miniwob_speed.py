"""MiniWoB episodes a minute in one worker, beside BrowserGym as shipped: python eval/benchmarks/miniwob_speed.py

The two take turns on the same tasks with the same actions, some of which lose. No step is answered from memory.
"""

import json
import os
import re
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from mempi.rollout.remote import RemoteSuite
from mempi_envs.web.browser import FLAGS, find_browser
from mempi_envs.web.miniwob import Miniwob, local_pages

PAGES, SEEDS = ["click-button", "enter-text"], 6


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
        typed, submit = wanted if wins else "wrong", ids["button 'Submit'"]
        return [f"fill({ids['textbox']!r}, {typed!r})", f"click({submit!r})"]
    buttons = sorted(ids.keys() - {"textbox"}, key=lambda name: (name == f"button {wanted!r}", name))
    return [f"click({ids[buttons[-1 if wins else 0]]!r})"]


def main() -> None:
    import browsergym.miniwob  # noqa: F401  (registers its tasks)
    import gymnasium

    seconds, rewards = {"mempi": 0.0, "browsergym": 0.0}, dict[str, list[float]](mempi=[], browsergym=[])
    spec = {"_target_": f"{Miniwob.__module__}.Miniwob", "tasks": PAGES, "seeds": SEEDS}
    with (
        closing(RemoteSuite(spec, 1)) as suite,
        closing(suite.make_env()) as ours,
        tempfile.TemporaryDirectory() as folder,
    ):
        lend_system_browser(folder)
        for page in PAGES:
            with gymnasium.make(f"browsergym/miniwob.{page}", task_kwargs={"base_url": local_pages()}) as stock:
                for seed in range(SEEDS):
                    task_id = f"{page}/{seed}"
                    actions = script_for(ours, task_id, wins=seed % 2 == 0)
                    starts = {"mempi": (ours, {"options": {"task_id": task_id}}), "browsergym": (stock, {"seed": seed})}
                    for name, (env, start) in starts.items():
                        started = time.perf_counter()
                        env.reset(**start)
                        rewards[name].append(sum(env.step(action)[1] for action in actions))
                        seconds[name] += time.perf_counter() - started
                    print(task_id, {name: each[-1] for name, each in rewards.items()}, flush=True)
    same = rewards["mempi"] == rewards["browsergym"]
    rates = {name: 60 * len(rewards[name]) / total for name, total in seconds.items()}
    print(json.dumps({"ratio": rates["mempi"] / rates["browsergym"], "episodes_a_minute": rates, "same_rewards": same}))
    sys.exit(not same)


if __name__ == "__main__":
    main()
