"""How often a pilot says "Worth trying": on a simulated support desk whose agent follows hints, and on a deaf one."""

import json
import logging
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from simulated_agents import support_desk

from mempi import read_episodes
from mempi_train import train

PILOTS = 20
OPTIONS = ["pilot=true", "guide=tiny", "memories=[]", "env.concurrency=0"]


def pilots(obedience: float) -> dict[str, Any]:
    """The count of each advice, and the pilots' episodes."""
    advice = Counter[str]()
    episodes = []
    for seed in range(PILOTS):
        agent = support_desk(seed, obedience)
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()) as output:
            train(agent.run, agent.tasks, output_dir=folder, overrides=[*OPTIONS, f"seed={seed}"])
            episodes.append(len(read_episodes(folder)))
        advice[output.getvalue().splitlines()[-2].partition(":")[0]] += 1
    return {**advice, "mean_episodes": sum(episodes) / PILOTS, "most_episodes": max(episodes)}


if __name__ == "__main__":
    logging.disable()
    print(json.dumps({"follows hints": pilots(0.8), "never sees them": pilots(0.0)}))
