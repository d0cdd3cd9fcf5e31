"""Plays on a Ray cluster of two nodes on loopback, and loses one midway. Nothing may be scored wrongly or left running.

Every episode succeeds if it is played to its end, so any failure is a fault that was scored. The last line printed is
JSON, and the exit status is 1 if a check fails. Usage: python eval/benchmarks/ray_nodes.py
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from mempi import Task
from mempi.rollout.ray.local_node import OBJECT_STORE_BYTES, announce_and_stay, local_node

TASKS = [f"task {number}" for number in range(240)]
SANDBOXES = ("env=terminal", "env.services=16", "env.screen=false", "env.workers=8", "agent=reference")
FUNCTION = ("env=function", "env.run=ray_nodes:episode", "env.tasks=ray_nodes:TASKS", "env.concurrency=16")
# The options, the number of episodes, and how the node goes. A frozen one closes no connection, as in a power cut.
RUNS = {
    "sandboxes": (SANDBOXES, 16 * 9, psutil.Process.kill),
    "function": (FUNCTION, len(TASKS), psutil.Process.kill),
    "function, node frozen": (FUNCTION, len(TASKS), psutil.Process.suspend),
}


def episode(task: Task, hint: str | None) -> float:
    """Leaves a daemon behind, as a careless browser driver would."""
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    time.sleep(0.5)
    return 1.0


def join(address: str) -> None:
    """The second node. `ray start` would not stay on loopback."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    ports = {"min_worker_port": 0, "max_worker_port": 0}
    options = RayParams(gcs_address=address, num_cpus=1, num_gpus=0, object_store_memory=OBJECT_STORE_BYTES, **ports)
    Node(options, head=False)
    announce_and_stay(address)


def family(process: psutil.Process) -> set[psutil.Process]:
    return set(process.children(recursive=True))


def running(processes: set[psutil.Process]) -> set[psutil.Process]:
    """Without the idle workers that a Ray node keeps for its next job."""
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE and process.name() != "ray::IDLE":
                found.add(process)
    return found


def played(folder: Path) -> int:
    with suppress(OSError):
        return sum(path.read_bytes().count(b"\n") for path in folder.glob("*/*.episodes"))
    return 0


def run(address: str, options: tuple[str, ...], count: int, lose: Callable[[psutil.Process], None]) -> dict[str, Any]:
    this = psutil.Process()
    before = family(this)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        said = stack.enter_context((folder / "log").open("w+"))
        stack.enter_context(local_node([sys.executable, __file__, address]))
        (second,) = set(this.children()) - before
        command = [
            *(str(Path(sys.executable).with_name("mempi-eval")), f"output_dir={folder}/run", "split=all", *options),
            *("memories=[none]", "tokenizer=tiny", "rollout.executor=ray", f"rollout.ray_address={address}"),
        ]
        started = time.monotonic()
        program = subprocess.Popen(command, cwd=Path(__file__).parent, stdout=said, stderr=said)
        stack.callback(program.kill)
        seen: set[psutil.Process] = set()
        lost: set[psutil.Process] = set()
        lost_after = None
        while program.poll() is None:
            time.sleep(0.2)
            seen |= family(this) - before
            if not lost and (lost_after := played(folder / "run")) >= count // 2:
                lost = {second, *family(second)}
                for process in second.children(recursive=True):
                    with suppress(psutil.Error):
                        lose(process)
        seconds = time.monotonic() - started
        time.sleep(1)  # Ray ends an actor after it has answered
        lost |= family(second) if running({second}) and lost else set()  # what started as the node was frozen
        left = running((seen | family(this)) - before - lost)  # while the first node is still up
        said.seek(0)
        log = said.read()
        if program.returncode or not lost:
            sys.exit(f"{log}\nthe run did not finish, or finished before a node was lost")
        lines = (folder / "run/episodes.jsonl").read_bytes().splitlines()
    return {
        "outcomes": Counter(json.loads(line)["outcome"] for line in lines),
        "lost_after": lost_after,
        "retried": log.count("to retry"),
        "processes_left": [process.name() for process in left | running(lost)],
        "seconds": round(seconds),
    }


def main() -> None:
    with local_node() as address:
        report = {name: run(address, *how) for name, how in RUNS.items()}
        head = family(psutil.Process())
    left = len(running(head))
    print(json.dumps({**report, "processes_left_of_ray": left}))
    whole = all(each["outcomes"] == {"success": RUNS[name][1]} for name, each in report.items())
    sys.exit(bool(left or not whole or any(each["processes_left"] for each in report.values())))


if __name__ == "__main__":
    if sys.argv[1:]:
        join(sys.argv[1])
    main()
