"""Trains a guide for the agent beside this file: python train_guide.py [option=value ...]"""

import sys

from tidy_agent import GOAL, play, start

from mempi import RolloutResult, Task
from mempi_train import train

# The benchmark's own folds, whose objects differ.
FOLDS = {
    "train": ("train", range(56)),
    "validation": ("dev", range(10000, 10010)),
    "test": ("test", range(20000, 20030)),
}
OPTIONS = ["env.name=commonsense", "env.concurrency=0", "env.deterministic=true", "memory.retrieval.k=1"]
SHORT_RUN = ["collect.tries=2", "algo={steps:4,tasks_per_step:4,group_size:4,validate_every:4}"]


def run(task: Task, hint: str | None, temperature: float, seed: int) -> RolloutResult:
    won, messages, tokens = play(*task.data, hint, temperature, seed)
    return RolloutResult(won, messages=messages, tokens=tokens)


tasks = {
    split: [Task(str(n), GOAL, observation=start(fold, n)[0], data=(fold, n)) for n in numbers]
    for split, (fold, numbers) in FOLDS.items()
}
train(run, tasks, output_dir="outputs/commonsense", overrides=[*OPTIONS, *SHORT_RUN, *sys.argv[1:]])
