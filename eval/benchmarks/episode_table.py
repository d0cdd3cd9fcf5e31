"""How long a large episode table takes to open, and what it adds to a step of Stage 2 and to the run's memory.

The agent is simulated and answers at once, and the guide is the tiny one, so that the table's share shows.
"""

import argparse
import json
import logging
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from mempi import Context, Episode, Request, RolloutResult, Step, Task, read_episodes
from mempi.episodes.records import TRAINING, Batch, Proposal, TaskProposals, Work
from mempi.episodes.table import EpisodeTable

TASKS = [Task(f"t{number}", f"Open door {number}") for number in range(200)]
GROUP = 8
OPTIONS = ["guide=tiny", "guide.prompt.max_hint_tokens=8", "distill.enabled=false", "algo.imitation_weight=0"]
OPTIONS += ["algo.on_policy=true"]  # so that a step reads none of the table; learner_time.py has the default learner


def agent(task: Task, hint: str | None) -> RolloutResult:
    return RolloutResult(float(len(hint or "") % 2))


def fill(folder: Path, episodes: int) -> None:
    """Episodes of ten steps with 96-token hints, under steps that the timed run does not take."""
    table = EpisodeTable(folder, split_of={task.id: "train" for task in TASKS})
    steps = tuple(Step(f"go to room {number}", "You see a table and two chairs. " * 5) for number in range(10))
    for group in range(episodes // GROUP):
        task = TASKS[group % len(TASKS)]
        work = Work(TRAINING, -1 - group // GROUP)
        hint = "Look in the kitchen first, and then bring it to the hall. " * 3
        keys = [f"{group}-{branch}" for branch in range(GROUP)]
        proposals = tuple(Proposal(hint, key, "guide", (5,) * 96, (-0.1234567,) * 96, is_sampled=True) for key in keys)
        table.add_batch(Batch(work, (TaskProposals(task.id, proposals, Context(task, ""), 0.5),), 0))
        for key in keys:
            episode = Episode(task, "", steps, "success", 1.0, hint, key=key)
            table.add_episode(episode, Request(task.id, hint), work, "earlier")


def train_on(folder: Path) -> dict[str, float]:
    from mempi_train import train

    logging.disable()
    seconds: list[float] = []

    def note(stage: str, step: int, metrics: Any) -> None:
        if stage == "reinforce":
            seconds.append(metrics["seconds"])

    train(agent, TASKS, output_dir=folder, overrides=[*OPTIONS, "memories=[]", "algo.steps=20"], callbacks=[note])
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"step_seconds": round(median(seconds), 3), "peak_mib": round(peak_mib)}


def measure(episodes: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "episodes").mkdir()
        (folder / ".mempi.json").write_text(json.dumps({"format": 1, "files": {"episodes": None}}))
        started = time.perf_counter()
        fill(folder / "episodes", episodes)
        filled = time.perf_counter()
        EpisodeTable(folder / "episodes")
        opened = time.perf_counter()
        assert len(read_episodes(folder)) == episodes
        read = time.perf_counter()
        output = subprocess.check_output([sys.executable, __file__, "--train-in", scratch], text=True)
    return {
        "write_ms_an_episode": round(1000 * (filled - started) / max(episodes, 1), 2),
        "open_seconds": round(opened - filled, 2),
        "read_episodes_seconds": round(read - opened, 2),
        **json.loads(output.splitlines()[-1]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, nargs="+", default=[0, 100_000])
    parser.add_argument("--train-in", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train_in:
        print(json.dumps(train_on(arguments.train_in)))
    else:
        print(json.dumps({episodes: measure(episodes) for episodes in arguments.episodes}))
