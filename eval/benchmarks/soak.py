"""Plays 500 episodes while things break, and checks that nothing broken was scored, left running or leaked.

The endpoint plays perfectly whenever it answers properly, so any failure is a fault that was scored. The last line
printed is JSON, and the exit status is 1 if a check fails. Usage: python eval/benchmarks/soak.py
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from threading import Thread
from typing import Any

import psutil

from mempi.episodes.row_files import ROWS
from mempi.runtime.run_folder import EPISODE_TABLE
from mempi_envs.terminal.chores import Chores

SERVICES = 16
WEB_SEEDS = 24
ROUNDS = 3  # (16 × 9 + 24) × 3 = 504 episodes
BAD_REPLY_SHARE = 0.15
BAD_COMMAND_SHARE = 0.06
SECONDS_BETWEEN_KILLS = 6.0
ALLOWED_GROWTH = 1.1
BAD_REPLIES = {"429": (429, "{}"), "500": (500, "{}"), "garbage": (200, "<html>"), "empty": (200, '{"choices": []}')}
BAD_COMMANDS = {"hang": "sleep 999", "flood": "yes"}
# What marks each kind of victim's command line.
VICTIMS = {"worker": "worker.py", "browser": "--remote-debugging-pipe", "sandbox": "--unshare-all"}

SOLUTIONS = {task.goal: task.solution for task in Chores(services=SERVICES).tasks.values()}
injected = Counter[str]()
rng = random.Random(0)


def best_action(messages: list[dict[str, str]]) -> str:
    goal = messages[1]["content"].splitlines()[0].removeprefix("Task: ")
    seen = messages[-1]["content"]
    if goal not in SOLUTIONS:
        button = re.search(rf"\[(\w+)\] button '{goal.split(chr(34))[1]}'", seen)
        return f"click('{button[1] if button else ''}')"
    command, ending = SOLUTIONS[goal]
    if len(messages) == 2 and rng.random() < BAD_COMMAND_SHARE:
        injected[kind := rng.choice(list(BAD_COMMANDS))] += 1
        return BAD_COMMANDS[kind]
    return ending.replace("{result}", seen) if command in messages[-2]["content"] else command


class FlakyEndpoint(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        if rng.random() < BAD_REPLY_SHARE:
            injected[kind := rng.choice(list(BAD_REPLIES))] += 1
            status, body = BAD_REPLIES[kind]
        else:
            status = 200
            body = json.dumps({"choices": [{"message": {"content": f"Action: {best_action(messages)}"}}]})
        self.send_response(status)
        self.send_header("Retry-After", "0.05")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: Any) -> None:
        pass


def kill_one(family: list[psutil.Process]) -> bool:
    for kind in sorted(VICTIMS, key=injected.__getitem__):
        for process in rng.sample(family, len(family)):
            with suppress(psutil.Error):
                words = " ".join(process.cmdline())
                if VICTIMS[kind] in words and "supervisor.py" not in words:
                    process.kill()
                    injected[kind] += 1
                    return True
    return False


def watch(run: "subprocess.Popen[bytes]", folder: Path) -> tuple[set[psutil.Process], list[tuple[float, float]]]:
    """Kills things until the run ends. Returns every process seen, and samples of the run's and the family's MiB."""
    main = psutil.Process(run.pid)
    seen = set()
    memory = []
    last_kill = time.monotonic()
    while run.poll() is None:
        time.sleep(1)
        with suppress(psutil.Error):
            seen.update(family := main.children(recursive=True))
            if any(folder.glob(f"{EPISODE_TABLE}/*{ROWS}")):  # episodes are being played
                if time.monotonic() - last_kill > SECONDS_BETWEEN_KILLS and kill_one(family):
                    last_kill = time.monotonic()
                sizes = [process.memory_info().rss / 2**20 for process in (main, *family)]
                memory.append((sizes[0], sum(sizes)))
    return seen, memory


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), FlakyEndpoint)
    Thread(target=server.serve_forever, daemon=True).start()
    rounds = [f"round{number}" for number in range(ROUNDS)]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *(str(Path(sys.executable).with_name("mempi-eval")), f"output_dir={folder}", "split=all"),
            *("env=terminal", f"env.services={SERVICES}", "env.sandbox.command_seconds=2", "+env@mix.web=miniwob"),
            *("mix.web.tasks=[click-button]", f"mix.web.seeds={WEB_SEEDS}", "mix.web.workers=1", "agent=openai"),
            "mix.web.remember_steps=false",  # or only the first round would use a browser
            *("agent.model=flaky", f"agent.base_url=http://127.0.0.1:{server.server_port}/v1", "agent.retries=1"),
            *("agent.backoff_seconds=0.01", "agent.api_key_env=NO_KEY", f"memories=[{','.join(rounds)}]"),
            *(f"+memory.{name}._target_=mempi.memory.none.NoMemory" for name in rounds),
        ]
        started = time.monotonic()
        run = subprocess.Popen(command, stdout=sys.stderr)
        seen, memory = watch(run, Path(folder))
        if run.returncode:
            sys.exit("the run did not finish")
        if len(memory) < ROUNDS:
            sys.exit("no table of episodes was seen, so nothing was killed")
        outcomes = Counter(
            json.loads(line)["outcome"] for line in Path(folder, "episodes.jsonl").read_bytes().splitlines()
        )

    # Each round does the same work, so the first and the last can be compared.
    third = len(memory) // ROUNDS
    own = [round(median(size for size, _ in part)) for part in (memory[:third], memory[-third:])]
    peak = [round(max(size for _, size in part)) for part in (memory[:third], memory[-third:])]
    left = sum(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in seen)
    report = {"outcomes": outcomes, "injected": injected, "processes_left": left, "main_mib": own, "peak_mib": peak}
    print(json.dumps({**report, "seconds": round(time.monotonic() - started)}))
    grew = any(last > ALLOWED_GROWTH * first for first, last in (own, peak))
    untried = set(injected) != {*BAD_REPLIES, *BAD_COMMANDS, *VICTIMS}
    sys.exit(bool(outcomes["failure"] or left or grew or untried))


if __name__ == "__main__":
    main()
