"""A guide's exact value against the episodes paid for it, on the simulated agents.

    python eval/benchmarks/learning.py --tiny                       # a from-scratch guide, for discarding ideas
    python eval/benchmarks/learning.py --agents places -- algo=ppo  # the default guide; options of a run come last

Each run prints a line of JSON as it ends. `gain` is the share of the possible gain over no hint, on the test tasks.
"""

import argparse
import json
import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from simulated_agents import AGENTS, TUNING, SimulatedAgent

from mempi import Guide, Task, read_episodes
from mempi.rollout.suite import hash_splits
from mempi.runtime.metrics import METRICS, MetricsLog
from mempi_train import train

# A model with random weights needs more and larger steps than a pretrained one.
TINY = ["guide=tiny", 'guide.prompt.template="{task}"', "guide.lora.enabled=false", "distill.epochs=30"]
TINY += ["distill.learning_rate=5e-3", "algo.learning_rate=1e-3"]
EVERY_CHECKPOINT = ["checkpoints.keep=1000", "algo.save_every=1000"]


def values(agent: SimulatedAgent, tasks: Sequence[Task], guide_folder: Path) -> dict[str, float]:
    """The guide's exact value as it is, and if it always spoke."""
    guide = Guide.from_pretrained(guide_folder)
    advice = guide.advise_batch([(task.goal, "") for task in tasks], threshold=0.0)
    speaks = [(guidance.speak_probability or 0.0) >= guide.threshold for guidance in advice]
    hints = [guidance.text for guidance in advice]
    given = [hint if it_speaks else None for hint, it_speaks in zip(hints, speaks, strict=True)]
    return {
        "value": round(fmean(map(agent.value, tasks, given)), 3),
        "always_speaking": round(fmean(map(agent.value, tasks, hints)), 3),
        "speak_rate": round(fmean(speaks), 2),
    }


def measure(name: str, seed: int, episodes: int, options: Sequence[str], output: Path) -> dict[str, Any]:
    """Trains one guide within the budget, and values it at each validation."""
    agent = AGENTS[name](seed)
    folder = output / f"{name}-{seed}"
    overrides = [f"seed={seed}", f"spending.max_episodes={episodes}", "memories=[]", "env.concurrency=0"]
    with redirect_stdout(StringIO()):
        train(
            agent.run,
            agent.tasks,
            output_dir=folder,
            overrides=[*overrides, *EVERY_CHECKPOINT, *options],
            hinter=agent.hinter,
        )
    test_ids = set(hash_splits(task.id for task in agent.tasks)["test"])
    tasks = [task for task in agent.tasks if task.id in test_ids]
    alone = fmean(agent.value(task, None) for task in tasks)
    best = fmean(map(agent.best_value, tasks))
    exported = values(agent, tasks, folder / "guide")
    curve = [
        {"episodes": line["episodes_paid"], **values(agent, tasks, folder / f"checkpoints/step-{line['step']:06d}")}
        for line in MetricsLog(folder / METRICS).read()
        if line["stage"] == "validation"
    ]
    return {
        "agent": name,
        "seed": seed,
        "episodes": len(read_episodes(folder)),
        "alone": round(alone, 3),
        "best": round(best, 3),
        "stage_one": values(agent, tasks, folder / "distilled")["always_speaking"],
        **exported,
        "gain": round((exported["value"] - alone) / (best - alone), 2),
        "curve": curve,
    }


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
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("outputs/learning"))
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()
    logging.disable()
    run_options = [*(TINY if arguments.tiny else ()), *arguments.options]
    finished = []
    for agent_name in arguments.agents:
        for run_seed in arguments.seeds:
            finished.append(measure(agent_name, run_seed, arguments.episodes, run_options, arguments.output))
            print(json.dumps(finished[-1]), flush=True)
    draw(finished, arguments.output / "value.svg")
