"""A whole `mempi-train` that is killed and resumed: python eval/benchmarks/killed_run.py --help

The agent is simulated, and notes each episode that it plays. The kill comes one step after a checkpoint, so the resumed
run must take that step again without playing it.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

from simulated_training import LEARNING_RATE, hint_reward, paper_overrides, random_tasks, work_parser, write_jsonl

from mempi import RolloutResult, Task

STEPS = 4
SAVE_EVERY = 2
KILLED_AFTER = 3
TOOLS = ("go", "ask", "pay")
CALLS = "calls.jsonl"  # in the command's working folder


def agent(task: Task, hint: str | None, temperature: float = 0.0) -> RolloutResult:
    """Without a hint it succeeds only when it explores, which gives collection a tool call to make a hint of."""
    with Path(CALLS).open("a") as calls:
        calls.write(json.dumps({"task": task.id, "hint": hint}) + "\n")
    tool = {"name": TOOLS[zlib.crc32(task.id.encode()) % len(TOOLS)], "arguments": "{}"}
    messages = [
        {"role": "user", "content": task.goal},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": tool}]},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]
    return RolloutResult(score=hint_reward(hint) if hint else float(temperature > 0), messages=messages)


def kill(stage: str, step: int, metrics: Any) -> None:
    if (stage, step) == ("reinforce", KILLED_AFTER):
        os.kill(os.getpid(), signal.SIGKILL)


def mempi_train(folder: Path, overrides: list[str], expected_status: int) -> None:
    paths = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "mempi_train", *overrides]
    status = subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": paths}, stdout=sys.stderr).returncode
    if status != expected_status:
        sys.exit(f"error: mempi-train ended with status {status}, and not {expected_status}")


def main() -> None:
    options = work_parser(__doc__).parse_args()
    if Path(options.model).is_dir():
        options.model = str(Path(options.model).resolve())
    tasks = random_tasks(options, train=options.tasks, validation=4, test=4)
    changes = {
        "env": "function",
        "env.run": "killed_run:agent",
        "env.tasks": "tasks.jsonl",
        "output_dir": "run",
        "tokenizer": options.model,
        "memories": "[none,distilled,mempi]",
        "distill.epochs": 1,
        "distill.learning_rate": LEARNING_RATE,
        "algo.steps": STEPS,
        "algo.save_every": SAVE_EVERY,
    }
    overrides = paper_overrides(options, **changes)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        records = [{"id": task.id, "goal": task.goal, "split": split} for split in tasks for task in tasks[split]]
        write_jsonl(folder / "tasks.jsonl", records)
        mempi_train(folder, [*overrides, "+callbacks.kill._target_=killed_run.kill"], -signal.SIGKILL)
        (folder / CALLS).unlink()
        mempi_train(folder, overrides, 0)
        calls = [json.loads(line) for line in (folder / CALLS).read_text().splitlines()]
        metrics = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
        outcome = {
            "steps": STEPS,
            "killed_after": KILLED_AFTER,
            "hints_played": sum(call["task"].startswith("train") and bool(call["hint"]) for call in calls),
            "hints_owed": (STEPS - KILLED_AFTER) * options.tasks * options.hints,
            "logged_steps": [line["step"] for line in metrics if line.get("stage") == "reinforce"],
            "has_report": (folder / "run/report.html").is_file(),
        }
    print(json.dumps(outcome))


if __name__ == "__main__":
    main()
