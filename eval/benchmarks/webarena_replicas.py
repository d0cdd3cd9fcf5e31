"""WebArena on four replicas with a slow reset, beside one: python eval/benchmarks/webarena_replicas.py

BrowserGym's WebArena tasks are played in Chromium, with their pauses, on stand-in sites. Every episode writes notes on
its task's site, and every third also on a site outside its task. An episode that is shown a note of another's has seen
a change. `--skip-reset wikipedia` makes the reset command miss that site, and so shows that this check can fail.

The clock starts once every worker has started a task, and stops when the last episode's reset has ended. Each side
plays the same twelve episodes, `--rounds` times. One replica takes them in turn, so one round gives its pace; four need
more, or they would mostly be waiting for the last long episode.
"""

import argparse
import json
import os
import random
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import webarena_stand_in

from mempi.types import Episode, Request, Turn
from mempi.utils.spending import SpendingMeter
from mempi_configs.builders.rollouts import open_scheduler
from mempi_configs.compose import load_config

# On the map, which needs no login. Each is graded by an exact match.
ANSWERS = {"webarena.70": "15213", "webarena.71": "15232", "webarena.72": "06516", "webarena.73": "10027"}
SITES = ("map", "wikipedia", "gitlab")  # the task's, the one that some episodes wander to, and one that none visits
MAX_STEPS = 30
EPISODES_A_ROUND = 12


class NoteTaker:
    """Plays the actions in its hint, a line each."""

    def act(self, turns: Sequence[Turn]) -> list[str]:
        return [str(turn.hint).splitlines()[len(turn.history)] for turn in turns]


def workload(rounds: int, replica: dict[str, str]) -> list[Request]:
    """Episodes of lognormal length. They quote the first replica's addresses wherever they are played, as hints may."""
    rng = random.Random(0)
    lengths = [min(max(round(rng.lognormvariate(1.6, 0.8)), 3), MAX_STEPS) for _ in range(EPISODES_A_ROUND)]
    requests = []
    for number, steps in enumerate(lengths * rounds):
        task_id = list(ANSWERS)[number % len(ANSWERS)]
        sites = ["map"] * (steps - 2) + ["map" if number % 3 else "wikipedia"]
        actions = [f"goto('{replica[site]}/write/episode{number}')" for site in sites]
        requests.append(Request(task_id, "\n".join([*actions, f"send_msg_to_user('{ANSWERS[task_id]}')"])))
    return requests


def notes_seen(episode: Episode) -> set[str]:
    return set(re.findall(r"note:([\w-]+)", " ".join([episode.observation, *(step.result for step in episode.steps)])))


def measure(count: int, rounds: int, options: argparse.Namespace) -> dict[str, Any]:
    with ExitStack() as stack:
        hosted = [
            {site: stack.enter_context(closing(webarena_stand_in.Site())) for site in SITES} for _ in range(count)
        ]
        replicas = [
            {"name": f"r{number}", **{name: site.url for name, site in sites.items()}}
            for number, sites in enumerate(hosted)
        ]
        reset = [sys.executable, webarena_stand_in.__file__, str(options.reset_seconds), *options.skip_reset]
        values = {"env.replicas": replicas, "env.reset_command": shlex.join(reset), "env.python": options.python}
        overrides = ["env=webarena", "env.sites=[map]", "env.judged_tasks=false", "env.settle_seconds=0"]
        overrides += ["env.screenshot=false", "agent=custom", "agent._target_=webarena_replicas.NoteTaker"]
        config = load_config("eval", overrides, values=values)
        scheduler = stack.enter_context(open_scheduler(config, ["test"], SpendingMeter()))
        scheduler.contexts(scheduler.suite.task_ids("all")[:count])
        scheduler.suite.time_full_reset()
        requests = workload(rounds, replicas[0])
        started = time.perf_counter()
        episodes = scheduler.play(requests)
        playing = time.perf_counter() - started
        scheduler.suite.time_full_reset()
        seconds = time.perf_counter() - started
    seen = [notes_seen(episode) for episode in episodes]
    return {
        "episodes_a_minute": 60 * len(episodes) / seconds,
        "episodes": len(episodes),
        "seconds": seconds,
        "seconds_to_last_episode": playing,
        "steps": sum(len(episode.steps) for episode in episodes),
        "solved": sum(episode.success for episode in episodes),
        "saw_own_change": sum(f"episode{number}" in notes for number, notes in enumerate(seen)),
        "saw_anothers_change": sum(bool(notes - {f"episode{number}"}) for number, notes in enumerate(seen)),
        "resets_after_the_first": {site: sum(max(each[site].resets - 1, 0) for each in hosted) for site in SITES},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--rounds", type=int, nargs="+", default=[1, 3], help="for each of --replicas")
    parser.add_argument("--reset-seconds", type=float, default=10)
    parser.add_argument("--skip-reset", nargs="*", default=[], choices=SITES)
    parser.add_argument("--python", default=str(Path(__file__).parents[2] / ".venv-webarena/bin/python"))
    options = parser.parse_args()
    if len(options.rounds) != len(options.replicas) or min(*options.rounds, *options.replicas) < 1:
        parser.error("give as many --rounds as --replicas, each at least 1")
    sides = dict(zip(options.replicas, options.rounds, strict=True))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizers/punkt_tab").mkdir(
            parents=True
        )  # or BrowserGym downloads it; these tasks do not use it
        os.environ["NLTK_DATA"] = folder
        for name in [name for name in os.environ if name.startswith("WA_")]:  # they may point at real sites
            del os.environ[name]
        runs = {count: measure(count, rounds, options) for count, rounds in sides.items()}
    isolated = all(not run["saw_anothers_change"] for run in runs.values())
    whole = all(run["solved"] == run["saw_own_change"] == run["episodes"] for run in runs.values())
    ratio = runs[max(runs)]["episodes_a_minute"] / runs[min(runs)]["episodes_a_minute"]
    print(json.dumps({"ratio": ratio, "isolated": isolated, "all_played": whole, "replicas": runs}))
    sys.exit(not (isolated and whole))


if __name__ == "__main__":
    main()
