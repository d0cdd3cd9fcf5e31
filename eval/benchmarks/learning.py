"""A guide's exact value against the episodes paid for it, on the simulated agents.

    python eval/benchmarks/learning.py --tiny                       # a from-scratch guide, for discarding ideas
    python eval/benchmarks/learning.py --agents places -- algo=ppo  # the default guide; options of a run come last
    python eval/benchmarks/learning.py --controls --episodes 2400   # the three controls in place of the default learner

Each run prints a line of JSON as it ends. `gain` is the share of the possible gain over no hint, on the test tasks.
"""

import argparse
import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from simulated_agents import AGENTS, TUNING

from mempi import Guide, read_episodes
from mempi.rollout.suite import hash_splits
from mempi.runtime.metrics import METRICS, MetricsLog
from mempi_eval import evaluate
from mempi_eval.evaluator import FITTED
from mempi_train import train

# A model with random weights needs more and larger steps than a pretrained one.
TINY = ["guide=tiny", 'guide.prompt.template="{task}"', "guide.lora.enabled=false", "distill.epochs=30"]
TINY += ["distill.learning_rate=5e-3", "algo.learning_rate=1e-3"]
EVERY_CHECKPOINT = ["checkpoints.keep=1000", "algo.save_every=1000"]
LONG_COLLECTION = ["stop_after=distill", "collect.tries=100"]
EXPERT_ITERATION = ["memories=[expert_iteration]", "memory.expert_iteration.rounds=2", "max_tasks.test=1"]


@dataclass
class Trial:
    """One agent with one seed, and the budget and the options of every method that is trained for it."""

    name: str
    seed: int
    episodes: int
    options: Sequence[str]
    output: Path

    def __post_init__(self) -> None:
        self.agent = AGENTS[self.name](self.seed)
        test_ids = set(hash_splits(task.id for task in self.agent.tasks)["test"])
        self.test_tasks = [task for task in self.agent.tasks if task.id in test_ids]
        self.alone = fmean(self.agent.value(task, None) for task in self.test_tasks)
        self.best = fmean(map(self.agent.best_value, self.test_tasks))

    def train(self, method: str, options: Sequence[str]) -> Path:
        """Returns the run's folder. The methods share their collection and their Stage 1, where those are the same."""
        home = self.output / f"{self.name}-{self.seed}"
        overrides = [f"seed={self.seed}", f"spending.max_episodes={self.episodes}", f"stage_dir={home / 'stages'}"]
        overrides += ["memories=[]", "env.concurrency=0", *options, *self.options]
        agent = self.agent
        with redirect_stdout(StringIO()):
            train(agent.run, agent.tasks, output_dir=home / method, overrides=overrides, hinter=agent.hinter)
        return home / method

    def values(self, guide_folder: Path) -> dict[str, float]:
        """The guide's exact value as it is, and if it always spoke."""
        guide = Guide.from_pretrained(guide_folder)
        advice = guide.advise_batch([(task.goal, "") for task in self.test_tasks], threshold=0.0)
        speaks = [(guidance.speak_probability or 0.0) >= guide.threshold for guidance in advice]
        hints = [guidance.text for guidance in advice]
        given_hints = [hint if it_speaks else None for hint, it_speaks in zip(hints, speaks, strict=True)]
        value = fmean(map(self.agent.value, self.test_tasks, given_hints))
        return {
            "value": round(value, 3),
            "gain": round((value - self.alone) / (self.best - self.alone), 2),
            "always_speaking": round(fmean(map(self.agent.value, self.test_tasks, hints)), 3),
            "speak_rate": round(fmean(speaks), 2),
        }

    def result(self, method: str, run: Path, guide_folder: Path) -> dict[str, Any]:
        """The line that is printed for a method."""
        return {
            "agent": self.name,
            "seed": self.seed,
            "method": method,
            "options": list(self.options),
            "episodes": len(read_episodes(run, borrowed=True)),
            "alone": round(self.alone, 3),
            "best": round(self.best, 3),
            **self.values(guide_folder),
        }


def measure_learner(trial: Trial) -> dict[str, Any]:
    """Trains one guide within the budget, and values it at each validation."""
    started = time.monotonic()
    run = trial.train("learner", EVERY_CHECKPOINT)
    seconds = round(time.monotonic() - started)
    curve = [
        {"episodes": line["episodes_paid"], **trial.values(run / f"checkpoints/step-{line['step']:06d}")}
        for line in MetricsLog(run / METRICS).read()
        if line["stage"] == "validation"
    ]
    stage_one = curve[0]["always_speaking"]
    return {**trial.result("learner", run, run / "guide"), "stage_one": stage_one, "seconds": seconds, "curve": curve}


def measure_controls(trial: Trial) -> Iterator[dict[str, Any]]:
    """Expert iteration starts from the Stage 1 of `algo=paper`, and plays as many episodes as its Stage 2."""
    paper = trial.train("paper", ["algo=paper"])
    yield trial.result("paper", paper, paper / "guide")

    comparison = paper.with_name("expert_iteration")
    overrides = [f"run={paper}", f"seed={trial.seed}", "env.concurrency=0", *EXPERT_ITERATION]
    with redirect_stdout(StringIO()):
        evaluate(trial.agent.run, trial.agent.tasks, output_dir=comparison, overrides=overrides)
    yield trial.result("expert_iteration", paper, comparison / FITTED / "expert_iteration/guide")

    stage_one = trial.train("stage_one", LONG_COLLECTION)
    yield trial.result("stage_one", stage_one, stage_one / "distilled")


def draw(runs: Sequence[dict[str, Any]], path: Path) -> None:
    """A panel for each agent, with a line for each seed."""
    names = list(dict.fromkeys(run["agent"] for run in runs))
    figure = Figure(figsize=(3 * len(names), 3), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False, sharey=True)[0], strict=True):
        for run in (run for run in runs if run["agent"] == name):
            axes.plot([point["episodes"] for point in run["curve"]], [point["value"] for point in run["curve"]], "o-")
            for level in ("alone", "best"):
                axes.axhline(run[level], color="grey", linestyle=":")
        axes.set(title=f"{name} (simulated)", xlabel="episodes paid", ylabel="exact value")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", nargs="+", choices=list(AGENTS), default=list(TUNING))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--episodes", type=int, default=1200)
    parser.add_argument("--controls", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("outputs/learning"))
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()
    logging.disable()
    run_options = [*(TINY if arguments.tiny else ()), *arguments.options]
    finished = []
    for agent_name in arguments.agents:
        for run_seed in arguments.seeds:
            trial = Trial(agent_name, run_seed, arguments.episodes, run_options, arguments.output)
            for result in measure_controls(trial) if arguments.controls else [measure_learner(trial)]:
                print(json.dumps(result), flush=True)
                finished.append(result)
    if not arguments.controls:
        draw(finished, arguments.output / "value.svg")
