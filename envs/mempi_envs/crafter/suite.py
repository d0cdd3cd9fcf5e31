"""Crafter's achievements as tasks. A task is an achievement in one world, and each world is in one split."""

from collections.abc import Sequence
from itertools import product

from mempi.errors import require, require_extra
from mempi_envs.base import Scene, SplitSuite, TextEnv, numbered_splits, require_count, require_steps
from mempi_envs.crafter.recipes import FOR_ACHIEVEMENT, HOLDINGS_LABEL, SKILLS, in_words, plan, read_holdings

VIEW = tuple(product(range(-4, 5), range(-3, 4)))  # the cells in the frame, from the player
UNREMARKABLE = {"", "grass", "sand", "path", "arrow"}


class Crafter(SplitSuite):
    """Each of `achievements` (all, if empty) in each of `worlds` maps of `size` by `size` cells.

    An episode is lost when the player dies, or when `max_failures` skills have failed.
    """

    name = "crafter"
    needs_screening = True  # a world may have no diamond within reach

    def __init__(
        self,
        achievements: Sequence[str] = (),
        worlds: int = 20,
        size: int = 64,
        max_steps: int = 16,
        max_failures: int = 3,
    ) -> None:
        require_extra("crafter", "crafter")
        require_count("worlds", worlds)
        require_steps(max_steps)
        require(16 <= size <= 256, f"env.size must be from 16 to 256, not {size}")
        require(max_failures > 0, f"env.max_failures must be above 0, not {max_failures}")
        for each in achievements:
            require(each in FOR_ACHIEVEMENT, f"env.achievements has {each!r}; use {', '.join(FOR_ACHIEVEMENT)}")
        self._rules = (size, max_steps, max_failures)
        chosen = dict.fromkeys(achievements or FOR_ACHIEVEMENT)
        super().__init__(numbered_splits([f"{each}/" for each in chosen], worlds))

    def make_env(self) -> "CrafterEnv":
        return CrafterEnv(self.task_ids("all"), *self._rules)

    def kind(self, task_id: str) -> str:
        return SKILLS[_skill_of(task_id)].kind

    def solution(self, task_id: str) -> list[str]:
        """The recipes, followed without a slip. It is found by playing, as digging a way also yields stone and wood."""
        env = self.make_env()
        seen, _ = env.reset(options={"task_id": task_id})
        actions = []
        over = False
        while not over:
            actions.append(plan(_skill_of(task_id), read_holdings(seen["text"]))[0])
            seen, _, terminated, truncated, _ = env.step(actions[-1])
            over = terminated or truncated
        return actions


class CrafterEnv(TextEnv):
    """An action is the name of a skill. The observation is the frame, and a description of it."""

    shows_outcome = True

    def __init__(self, task_ids: Sequence[str], size: int, max_steps: int, max_failures: int) -> None:
        super().__init__(task_ids, max_steps)
        self._size = size
        self._max_failures = max_failures

    def begin(self, task_id: str) -> tuple[str, Scene]:
        from mempi_envs.crafter.game import new_game

        self._game = new_game(int(task_id.partition("/")[2]), self._size)
        self._wanted = SKILLS[_skill_of(task_id)]
        self._failures = 0
        return self._wanted.goal, self._scene("")

    def perform(self, action: str) -> Scene:
        from mempi_envs.crafter.skills import perform

        name = " ".join(action.lower().replace("_", " ").split())
        cause = perform(self._game, name) if name in SKILLS else "there is no such skill"
        self._failures += bool(cause)
        report = f"Failed: {cause}.\n" if cause else f"Done: {name}.\n"
        return self._scene(report, understood=name in SKILLS, error=bool(cause))

    def _scene(self, report: str, understood: bool = True, error: bool = False) -> Scene:
        game = self._game
        x, y = game.position
        seen = sorted({game.at((x + right, y + down)) for right, down in VIEW} - UNREMARKABLE)
        vitals = "Health {health}, food {food}, drink {drink}, energy {energy}.".format(**game.player.inventory)
        text = f"{report}You see: {', '.join(seen) or 'open ground'}.\n{vitals}\n"
        text += f"{HOLDINGS_LABEL}{in_words(game.holdings)}."
        won = game.player.achievements[self._wanted.achievement] > 0
        lost = not won and (game.player.health <= 0 or self._failures == self._max_failures)
        return Scene(text, tuple(SKILLS), float(won), won, lost, understood, error, screenshot=game.frame())


def _skill_of(task_id: str) -> str:
    return FOR_ACHIEVEMENT[task_id.partition("/")[0]]
