"""Simulated agents whose value for any hint is known exactly. They attach through `run(task, hint)`.

In each episode an agent makes a few choices, each among some tools. It takes a tool that the hint names only mostly,
and otherwise goes by its own knowledge. So it is helped by a right hint, hurt by a wrong one, and lucky now and then.

Tune on `TUNING` alone. The defaults were not chosen on the other two, but only `deployments` is wholly held out:
the learner borrows hints from like tasks because of how it failed on `lab_notes`.
"""

import itertools
import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mempi import Episode, Hint, Hinter, RolloutResult, Task

TASKS = 300
PEOPLE = "Ada Bruno Carla Dmitri Elena Farid Greta Hugo Imani Jonas Keiko Liam Mona Nils Omar".split()  # noqa: SIM905


@dataclass(frozen=True)
class Choice:
    """One choice of an episode. Without a hint, the agent takes the `right` tool with the probability `knows`."""

    tools: tuple[str, ...]
    right: str
    knows: float

    def probabilities(self, hint: str | None, obedience: float) -> dict[str, float]:
        """Of each tool. A hint that names several has the agent take any of those."""
        others = (1 - self.knows) / (len(self.tools) - 1)
        alone = {tool: self.knows if tool == self.right else others for tool in self.tools}
        named = [tool for tool in self.tools if re.search(rf"\b{tool}\b", hint or "")]
        if not named:
            return alone
        return {tool: obedience * (tool in named) / len(named) + (1 - obedience) * alone[tool] for tool in self.tools}


@dataclass
class SimulatedAgent:
    """`win_rates` has the chance of success for each number of right choices. A `graded` one scores their share."""

    goals: Sequence[tuple[str, Sequence[Choice]]]
    obedience: float
    win_rates: Sequence[float]
    graded: bool = False
    score_noise: float = 0.0
    partial_credit: float = 0.0  # a failure earns this, times its share of right choices
    write_hint: Callable[[Sequence[Choice], Sequence[str], random.Random], str] | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self.tasks = [Task(f"t{number}", goal) for number, (goal, _) in enumerate(self.goals)]
        self._choices = {task.id: choices for task, (_, choices) in zip(self.tasks, self.goals, strict=True)}
        self._luck = random.Random(self.seed)

    def run(self, task: Task, hint: str | None) -> RolloutResult:
        """Plays one episode, with luck of its own."""
        choices = self._choices[task.id]
        taken = []
        for choice in choices:
            probabilities = choice.probabilities(hint, self.obedience)
            taken += self._luck.choices(list(probabilities), list(probabilities.values()))
        right = sum(tool == choice.right for tool, choice in zip(taken, choices, strict=True))
        success = self._luck.random() < self.win_rates[right]
        if self.graded:
            score = right / len(choices) + self._luck.uniform(-self.score_noise, self.score_noise)
        else:
            score = 1.0 if success else self.partial_credit * right / len(choices)
        return RolloutResult(score, success, _conversation(task.goal, taken))

    def value(self, task: Task, hint: str | None) -> float:
        """The expected score of a graded agent, and any other's chance of success."""
        choices = self._choices[task.id]
        chances = [choice.probabilities(hint, self.obedience)[choice.right] for choice in choices]
        if self.graded:
            return sum(chances) / len(chances)
        value = 0.0
        for outcome in itertools.product((False, True), repeat=len(chances)):
            probability = math.prod(p if is_right else 1 - p for p, is_right in zip(chances, outcome, strict=True))
            value += probability * self.win_rates[sum(outcome)]
        return value

    def best_value(self, task: Task) -> float:
        """With a hint that names every right tool."""
        return self.value(task, " ".join(choice.right for choice in self._choices[task.id]))

    @property
    def hinter(self) -> Hinter | None:
        """A stand-in for a model hinter, where the agent has one. None: mempi's default, which quotes successes."""
        return _SimulatedHinter(self) if self.write_hint else None

    def hint_from(self, episode: Episode) -> str:
        """What that hinter writes for the episode."""
        assert self.write_hint
        choices = self._choices[episode.task.id]
        taken = [tool for choice in choices for tool in choice.tools if any(tool in s.action for s in episode.steps)]
        return self.write_hint(choices, taken, random.Random(f"{self.seed} {episode.task.id} {taken}"))


class _SimulatedHinter:
    def __init__(self, agent: SimulatedAgent) -> None:
        self._agent = agent

    def write(self, tries: Sequence[Sequence[Episode]]) -> list[list[Hint]]:
        best_tries = [max(episodes, key=lambda episode: episode.merit) for episodes in tries]
        return [[Hint(self._agent.hint_from(episode), (episode,))] for episode in best_tries]


def _conversation(goal: str, tools: Sequence[str]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": goal}]
    for number, tool in enumerate(tools):
        call = {"id": str(number), "type": "function", "function": {"name": tool, "arguments": "{}"}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": str(number), "content": "ok"})
    return messages


def hidden_tastes(seed: int) -> SimulatedAgent:
    """Each of 15 readers has three tastes that no task states. The score is graded and noisy."""
    rng = random.Random("tastes")
    aspects = [("brief", "medium", "lengthy"), ("formal", "casual", "playful"), ("prose", "bullets", "table")]
    tastes = {reader: [Choice(tools, rng.choice(tools), 1 / 3) for tools in aspects] for reader in PEOPLE}
    readers = [rng.choice(PEOPLE) for _ in range(TASKS)]
    goals = [(f"Review book {number} for {reader}.", tastes[reader]) for number, reader in enumerate(readers)]
    return SimulatedAgent(goals, 0.85, [0, 0, 0, 1], graded=True, score_noise=0.1, seed=seed)


def doubtful_advice(seed: int) -> SimulatedAgent:
    """Pass or fail, with luck. The hinter is right one time in four, and three kinds of eight need no hint."""
    rng = random.Random("advice")
    tools = ("restart", "reinstall", "downgrade", "reindex", "throttle", "unmount")
    services = ("mail", "search", "backup", "billing", "printer", "gateway", "calendar", "archive")
    fixes = {service: Choice(tools, rng.choice(tools), 0.97 if n < 3 else 0.15) for n, service in enumerate(services)}

    def write_hint(choices: Sequence[Choice], taken: Sequence[str], luck: random.Random) -> str:
        wrong = [tool for tool in tools if tool != choices[0].right]
        return f"Try to {choices[0].right if luck.random() < 0.25 else luck.choice(wrong)} it."

    broken = [rng.choice(services) for _ in range(TASKS)]
    goals = [(f"Ticket {number}: the {service} is down.", [fixes[service]]) for number, service in enumerate(broken)]
    return SimulatedAgent(goals, 0.9, [0.1, 0.85], write_hint=write_hint, seed=seed)


def support_desk(seed: int, obedience: float = 0.8) -> SimulatedAgent:
    """One right tool for each of eight kinds of request. A wrong one passes by a fluke one time in ten."""
    rng = random.Random("desk")
    tools = ("refund", "replace", "escalate", "reship", "credit", "repair", "cancel", "apologise")
    troubles = ("broken", "late", "missing", "wet", "doubled", "noisy", "scratched", "unwanted")
    right_tools = dict(zip(troubles, rng.sample(tools, len(tools)), strict=True))
    drawn = [rng.choice(troubles) for _ in range(TASKS)]
    goals = [
        (f"Order {n} is {trouble}.", [Choice(tools, right_tools[trouble], 0.36)]) for n, trouble in enumerate(drawn)
    ]
    return SimulatedAgent(goals, obedience, [0.1, 1], seed=seed)


def places(seed: int) -> SimulatedAgent:
    """An item and a person are each in one of six rooms. Two tasks in five state them, and half a plan earns credit."""
    rng = random.Random("places")
    rooms = ("attic", "cellar", "garage", "garden", "kitchen", "study")
    items = "lamp kettle hammer glove clock bucket ladder candle mirror basket".split()  # noqa: SIM905
    room_of = {name: rng.choice(rooms) for name in [*items, *PEOPLE]}
    goals = []
    for number in range(TASKS):
        item, person = rng.choice(items), rng.choice(PEOPLE)
        is_stated = rng.random() < 0.4
        where = f" They are in the {room_of[item]} and the {room_of[person]}." if is_stated else ""
        choices = [
            Choice(tuple(f"{verb}_{room}" for room in rooms), f"{verb}_{room_of[name]}", 0.97 if is_stated else 1 / 6)
            for verb, name in (("search", item), ("visit", person))
        ]
        goals.append((f"Errand {number}: bring the {item} to {person}.{where}", choices))
    return SimulatedAgent(goals, 0.9, [0, 0, 1], partial_credit=0.5, seed=seed)


def deployments(seed: int) -> SimulatedAgent:
    """The right rollout depends on the service and the region together, and the right check on the region alone."""
    rng = random.Random("deployments")
    services, regions = ("api", "queue", "cache", "worker"), ("north", "south", "east", "west")
    rollouts, checks = ("canary", "rolling", "shadow", "instant"), ("ping", "trace", "audit")
    rollout_of = {pair: rng.choice(rollouts) for pair in itertools.product(services, regions)}
    check_of = {region: rng.choice(checks) for region in regions}
    goals = []
    for number in range(TASKS):
        service, region = rng.choice(services), rng.choice(regions)
        choices = [Choice(rollouts, rollout_of[service, region], 0.4), Choice(checks, check_of[region], 0.6)]
        goals.append((f"Deploy build {number} of the {service} in the {region}.", choices))
    return SimulatedAgent(goals, 0.75, [0.05, 0.2, 0.9], seed=seed)


def lab_notes(seed: int) -> SimulatedAgent:
    """Hints are long and free-form, so that hardly any repeats. Only the three methods that they name matter."""
    rng = random.Random("lab")
    stages = [("rinse", "soak", "dry"), ("heat", "chill", "shake"), ("filter", "spin", "settle")]
    samples = ("soil", "resin", "algae", "plasma", "pollen", "quartz")
    methods = {sample: [Choice(tools, rng.choice(tools), 0.45) for tools in stages] for sample in samples}
    openings = ("From what I saw last time,", "It went best when we took care:", "A colleague swears by this:")
    asides = ("which takes patience", "as the manual suggests", "even if it looks odd", "without any hurry")

    def write_hint(choices: Sequence[Choice], taken: Sequence[str], luck: random.Random) -> str:
        clauses = [f"{tool} the sample, {luck.choice(asides)}" for tool in taken]
        return f"{luck.choice(openings)} first {clauses[0]}; next {clauses[1]}; and at last {clauses[2]}."

    drawn = [rng.choice(samples) for _ in range(TASKS)]
    goals = [(f"Prepare {sample} sample {number}.", methods[sample]) for number, sample in enumerate(drawn)]
    return SimulatedAgent(goals, 0.85, [0, 0.1, 0.3, 0.9], write_hint=write_hint, seed=seed)


TUNING = {agent.__name__: agent for agent in (hidden_tastes, doubtful_advice, support_desk, places)}
UNTUNED = {agent.__name__: agent for agent in (deployments, lab_notes)}
AGENTS: dict[str, Callable[[int], SimulatedAgent]] = {**TUNING, **UNTUNED}
