"""How much of the ReAct agent's prompts a server could cache: python eval/benchmarks/prompt_cache.py env=…

It takes the options of mempi-eval. A simulated agent plays random admissible actions, and no endpoint is called.
Sizes are in characters, with each episode cached alone and no least length for a cached prefix.
"""

import json
import os
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing

from mempi.agents.react import ReactAgent
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request, Turn
from mempi_configs.builders.suites import open_suite
from mempi_configs.compose import load_config

EPISODES = 8
READ_PRICE = 0.1  # of the input price
WRITE_PRICE = 1.25


class RandomAgent:
    """Keeps each episode's turns."""

    deterministic = False

    def __init__(self) -> None:
        self.turns: dict[str, list[Turn]] = defaultdict(list)

    def act(self, turns: Sequence[Turn]) -> list[str]:
        for turn in turns:
            self.turns[turn.episode_id].append(turn)
        return [random.Random(f"{t.task.id} {len(t.history)}").choice(t.observation.actions) for t in turns]


def measure(agent: ReactAgent, episodes: Sequence[Sequence[Turn]]) -> dict[str, float]:
    """For a cache that reuses any shared start, and for one that reuses only a whole earlier prompt."""
    chars = Counter[str]()
    for turns in episodes:
        previous = ""
        for turn in turns:
            prompt = "".join(map(json.dumps, agent.prompt(turn, agent.max_prompt_chars)))
            chars["sent"] += len(prompt)
            chars["any_start"] += len(os.path.commonprefix([previous, prompt]))  # noqa: RUF071
            chars["whole_prompt"] += len(previous) if prompt.startswith(previous) else 0
            previous = prompt
    figures = {"chars_an_episode": chars["sent"] / len(episodes)}
    for cache, miss_price in (("any_start", 1.0), ("whole_prompt", WRITE_PRICE)):
        billed = READ_PRICE * chars[cache] + miss_price * (chars["sent"] - chars[cache])
        figures |= {f"{cache}_share": chars[cache] / chars["sent"], f"{cache}_billed": billed / len(episodes)}
    return {name: round(figure, 2) for name, figure in figures.items()}


def main() -> None:
    player = RandomAgent()
    config = load_config("eval", sys.argv[1:])
    with open_suite(config, ["test"]) as suite, closing(gym_scheduler(suite, player)) as scheduler:
        scheduler.play([Request(task_id) for task_id in suite.task_ids("test")[:EPISODES]])
    episodes = list(player.turns.values())
    print(f"{len(episodes)} episodes, {sum(map(len, episodes))} turns")
    for past_action_lists in (True, False):
        agent = ReactAgent(model="unused", base_url="http://localhost/v1", past_action_lists=past_action_lists)
        print(f"past_action_lists={past_action_lists}", measure(agent, episodes))


if __name__ == "__main__":
    main()
