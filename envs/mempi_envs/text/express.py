"""TextWorldExpress: TextWorld Commonsense and seven other games, in the benchmark's own folds."""

import logging
from collections.abc import Mapping
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, require
from mempi.runtime.stage_cache import make_once
from mempi.utils.checks import check_choice
from mempi.utils.files import read_json, write_json
from mempi.utils.seeding import digest
from mempi_envs.base import Scene, SplitSuite, TextEnv, require_steps
from mempi_envs.text.express_engine import Engine, EngineError, Game, require_engine
from mempi_envs.text.express_games import SEEDS_PER_FOLD, Solutions, choose_games

log = logging.getLogger(__name__)

GAMES = ("twc", "cookingworld", "coin", "mapreader", "arithmetic", "sorting", "simonsays", "peckingorder")
SWITCHES = ("includeDoors", "limitInventorySize", "memorization", "verbose")
MAX_PARAM = 1000
USUAL_STEPS = 50
FORMAT = 1
GAMES_FILE = "games.json"


class TextworldExpress(SplitSuite):
    """Different games of the kind `game`, made with the benchmark's `params`. A task's id is `<fold>/<seed>`.

    Without `max_steps` an episode has 50 steps, or as many as the longest gold path if that is more.
    """

    def __init__(
        self,
        game: str = "twc",
        params: Mapping[str, int] | None = None,
        train_games: int = 200,
        validation_games: int = 40,
        test_games: int = 120,
        max_steps: int | None = None,
        cache_dir: str = "outputs/textworld",
    ) -> None:
        check_choice("env.game", game, GAMES)
        counts = {"train": train_games, "validation": validation_games, "test": test_games}
        for split, count in counts.items():
            require(
                1 <= count <= SEEDS_PER_FOLD, f"env.{split}_games must be from 1 to {SEEDS_PER_FOLD:,}, not {count}"
            )
        require_steps(USUAL_STEPS if max_steps is None else max_steps)
        self.name = game
        self._params = _checked_params(params or {})
        require_engine()
        self._engine: Engine | None = None
        self._players: set[TextworldExpressEnv] = set()
        games = self._games(counts, Path(cache_dir))
        self._solutions = {task_id: solution for split in counts for task_id, solution in games[split].items()}
        self.max_steps = max_steps or max(USUAL_STEPS, *map(len, self._solutions.values()))
        super().__init__({split: list(games[split]) for split in counts})
        self._warn_of_shortfalls(counts)

    def make_env(self) -> "TextworldExpressEnv":
        return TextworldExpressEnv(self)

    def solution(self, task_id: str) -> list[str]:
        return list(self._solutions[task_id])

    def fingerprint(self) -> str:
        return digest(self._solutions)

    def start(self, player: "TextworldExpressEnv", task_id: str) -> Game:
        """The task's game, in the one JVM that this suite's environments share until all of them `leave`."""
        self._players.add(player)
        if self._engine and not self._engine.is_running:
            self._stop_engine()
        self._engine = self._engine or Engine(self.name, self._params)
        fold, seed = task_id.split("/")
        return self._engine.start(fold, int(seed))

    def leave(self, player: "TextworldExpressEnv") -> None:
        """Ends the JVM if no other environment uses it."""
        self._players.discard(player)
        if not self._players:
            self._stop_engine()

    def _stop_engine(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def _games(self, counts: Mapping[str, int], cache_dir: Path) -> dict[str, Solutions]:
        def generate(draft: Path) -> None:
            with closing(Engine(self.name, self._params)) as engine:
                write_json(draft / GAMES_FILE, {"format": FORMAT, "games": choose_games(engine, counts)})

        folder = cache_dir / f"{self.name}-{digest(FORMAT, version('textworld-express'), self._params, counts)[:12]}"
        try:
            make_once(folder, generate)
        except EngineError as error:
            raise MempiError(f"cannot generate {self.name} games with env.params={self._params}: {error}") from error
        return dict(read_json(folder / GAMES_FILE, FORMAT)["games"])

    def _warn_of_shortfalls(self, counts: Mapping[str, int]) -> None:
        for split, count in counts.items():
            if (found := len(self.task_ids(split))) < count:
                log.warning(
                    "%s has only %d different games left for %s, not %d; ask for fewer, or enlarge it with env.params",
                    *(self.name, found, split, count),
                )
        if cut := sum(len(solution) > self.max_steps for solution in self._solutions.values()):
            log.warning("%d gold paths of %s are longer than env.max_steps, and will not win", cut, self.name)


class TextworldExpressEnv(TextEnv):
    """Plays a suite's games; a reward is the change in the game's score."""

    shows_outcome = True

    def __init__(self, suite: TextworldExpress) -> None:
        self._suite = suite
        self._game: Any = None
        super().__init__(suite.task_ids("all"), suite.max_steps)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        self._game = game = self._suite.start(self, task_id)
        return game.goal, Scene(game.state.text, game.state.actions)

    def perform(self, action: str) -> Scene:
        before = self._game.state
        command = next((each for each in before.actions if each.lower() == action.strip().lower()), None)
        if command is None:
            return Scene("Nothing happens.", before.actions)
        after = self._game.step(command)
        return Scene(after.text, after.actions, after.score - before.score, after.won, after.lost, understood=True)

    def close(self) -> None:
        self._game = None
        self._suite.leave(self)


def _checked_params(params: Mapping[str, Any]) -> dict[str, int]:
    """The simulator checks names and ranges, but ignores what it cannot parse, and takes any switch but 1 for off."""
    for name, value in params.items():
        require(str(name).isidentifier(), f"env.params has no {name!r}")
        top = 1 if name in SWITCHES else MAX_PARAM
        fits = isinstance(value, int) and 0 <= value <= top
        require(fits, f"env.params.{name} must be a whole number from 0 to {top}, not {value!r}")
    return {name: int(value) for name, value in sorted(params.items())}
