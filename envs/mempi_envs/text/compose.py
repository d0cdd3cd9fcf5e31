"""compose: each concept has a hidden value, and a task combines several. Some combinations were seen in training."""

import math
import random
from itertools import combinations, product

from mempi.errors import require
from mempi.rollout.suite import Figures
from mempi_envs.base import Scene, SplitSuite, TextEnv
from mempi_envs.text.errands_world import ITEMS

COLOURS = ("red", "blue", "green", "white", "black", "pink", "grey")
MAX_COMBINATIONS = 100_000
MAX_ACTIONS = 256
VALIDATION_SHARE = 0.2


class Compose(SplitSuite):
    """A test of generalisation: tasks combine `facts` of the `concepts`, each with one of `values` colours.

    Training has `seen` combinations, and the test asks for up to `asked` unseen ones. With the rule `parts` the answer
    lists the values. With `modular` it is their product plus one, modulo their number.
    """

    name = "compose"

    def __init__(
        self,
        concepts: int = 12,
        seen: int = 24,
        facts: int = 2,
        values: int = 3,
        rule: str = "parts",
        asked: int = 24,
        seed: int = 0,
    ) -> None:
        require(rule in ("parts", "modular"), f"env.rule must be parts or modular, not {rule!r}")
        require(2 <= facts < concepts <= len(ITEMS), f"env.concepts must be above env.facts and at most {len(ITEMS)}")
        require(2 <= values <= len(COLOURS) and asked > 0, f"env.values must be from 2 to {len(COLOURS)}")
        total = math.comb(concepts, facts)
        require(
            total <= MAX_COMBINATIONS and values**facts <= MAX_ACTIONS,
            f"these sizes give over {MAX_COMBINATIONS:,} combinations or {MAX_ACTIONS:,} answers; lower env.facts",
        )
        require(0 < seen <= total - 2, f"env.seen must be from 1 to {total - 2}, as there are {total} combinations")
        rng = random.Random(seed)
        names = rng.sample(ITEMS, concepts)
        self.values = {name: place % values for place, name in enumerate(names)}
        self.colours = COLOURS[:values]
        self.rule = rule
        self.seen_share = seen / total
        # Training takes from one end and the tests from the other, so a larger n leaves the unseen tasks alone.
        order = ["+".join(rng.sample(each, facts)) for each in rng.sample(list(combinations(names, facts)), total)]
        trained = order[:seen]
        unseen = order[seen:][::-1]
        aside = max(round(min(len(unseen), asked / (1 - VALIDATION_SHARE)) * VALIDATION_SHARE), 1)
        test = [f"unseen/{each}" for each in unseen[aside:][:asked]] + [
            f"seen/{each}" for each in trained[: asked // 2]
        ]
        splits = {
            "train": [f"train/{each}" for each in trained],
            "validation": [f"unseen/{each}" for each in unseen[:aside]],
        }
        super().__init__({**splits, "test": test})

    def make_env(self) -> "ComposeEnv":
        return ComposeEnv(self)

    def kind(self, task_id: str) -> str:
        return "unseen" if task_id.startswith("unseen/") else "seen"

    def measure(self, success_by_kind: Figures) -> Figures:
        """Accuracy on unseen combinations and on all, with the most that a pure look-up could get with this agent."""
        share = self.seen_share
        figures = {
            memory: {"unseen": by["unseen"], "overall": share * by["seen"] + (1 - share) * by["unseen"]}
            for memory, by in success_by_kind.items()
            if {"seen", "unseen"} <= set(by)
        }
        if bare := figures.get("none"):
            bare |= {"unseen_bound": bare["unseen"], "overall_bound": share + (1 - share) * bare["unseen"]}
        return figures

    def solution(self, task_id: str) -> list[str]:
        values = [self.values[name] for name in _names(task_id)]
        if self.rule == "modular":
            values = [(math.prod(values) + 1) % len(self.colours)]
        return [_say([self.colours[value] for value in values])]


class ComposeEnv(TextEnv):
    """An episode of one guess. A right guess reveals the facts behind it, and a wrong one reveals nothing."""

    shows_outcome = True

    def __init__(self, suite: Compose) -> None:
        self._suite = suite
        self._task_id = ""
        super().__init__(suite.task_ids("all"), max_steps=1)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        self._task_id = task_id
        names = _names(task_id)
        answers = product(self._suite.colours, repeat=len(names) if self._suite.rule == "parts" else 1)
        return f"Combine the {' and the '.join(names)}.", Scene(
            "Name the colours.", [_say(list(each)) for each in answers]
        )

    def perform(self, action: str) -> Scene:
        suite = self._suite
        names = _names(self._task_id)
        if [action.strip().lower()] != suite.solution(self._task_id):
            return Scene("That is wrong.", lost=True)
        facts = " and ".join(f"the {name} is {suite.colours[suite.values[name]]}" for name in names)
        whole = f"the {' and the '.join(names)} give {action.split()[-1]}"
        return Scene(f"{(facts if suite.rule == 'parts' else whole).capitalize()}.", reward=1.0, won=True)


def _names(task_id: str) -> list[str]:
    return task_id.partition("/")[2].split("+")


def _say(colours: list[str]) -> str:
    return f"say {' and '.join(colours)}"
