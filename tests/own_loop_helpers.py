"""Tasks for an agent with a loop of its own, and a way to play them with no memory."""

from mempi import Task
from mempi_eval import evaluate

TINY = ["tokenizer=tiny"]
TASKS = {
    split: [Task(f"{split}{n}", f"Open door {n} in {split}.", data={"key": "x"}) for n in range(4)]
    for split in ("train", "validation", "test")
}


def bare(run, *overrides, tasks=TASKS):
    return evaluate(run, tasks, output_dir="out", overrides=[*TINY, *overrides]).results["none"]
