"""A scripted stand-in for a slow agent on Crafter. It is no model, and its errors are drawn by chance."""

import random
import re
from collections.abc import Sequence

from mempi.errors import require
from mempi.types import Turn
from mempi.utils.seeding import derive_seed
from mempi_envs.crafter.recipes import FOR_GOAL, SKILLS, Holdings, lacking, plan, read_holdings

_SKILL_NAME = re.compile(rf"\b(?:{'|'.join(SKILLS)})\b")


class ErringPlanner:
    """Follows the recipes, but in a share `error_rate` of its turns skips a step, or at the last calls any other.

    Advice comes first, good or bad: it calls the skills that a hint names, in order, each once its needs are met.
    """

    deterministic = True

    def __init__(self, error_rate: float = 0.4, seed: int = 0) -> None:
        require(0 <= error_rate <= 1, f"agent.error_rate must be from 0 to 1, not {error_rate}")
        self._error_rate = error_rate
        self._seed = seed

    def act(self, turns: Sequence[Turn]) -> list[str]:
        return [self._choose(turn) for turn in turns]

    def _choose(self, turn: Turn) -> str:
        require(turn.task.goal in FOR_GOAL, "agent=erring_planner plays only env=crafter")
        holdings = read_holdings(turn.observation.text)
        if advised := _advised(turn, holdings):
            return advised
        right, *later = plan(FOR_GOAL[turn.task.goal], holdings)
        rng = random.Random(derive_seed(self._seed, turn.task.id, len(turn.history), turn.seed))
        if rng.random() >= self._error_rate:
            return right
        return later[0] if later else rng.choice([name for name in SKILLS if name != right])


def _advised(turn: Turn, holdings: Holdings) -> str | None:
    pending = _SKILL_NAME.findall((turn.hint or "").lower().replace("_", " "))
    for step in turn.history:
        if step.action in pending:
            pending.remove(step.action)
    return next((name for name in pending if not lacking(name, holdings)), None)
