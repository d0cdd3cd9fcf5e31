"""ALFWorld's household games, read from the official data layout."""

import logging
import random
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from mempi.errors import require, require_extra
from mempi.utils.files import read_json
from mempi.utils.progress import Progress
from mempi.utils.seeding import digest
from mempi_envs.base import Scene, SplitSuite, TextEnv, require_steps
from mempi_envs.text.alfworld_engine import new_engine

log = logging.getLogger(__name__)

GAME = "game.tw-pddl"
RELEASE = "json_2.1.1"
FOLDERS = ("train", "valid_train", "valid_seen", "valid_unseen")
VALIDATION_SHARE = 0.15
MAX_GAME_BYTES = 16 * 2**20

_INTRO = re.compile(r"(?:-= Welcome.*?=-)?+(.*)Your task is to:(.*)", re.DOTALL)
_PLACING = re.compile(r"(?:put|move) (.+?) (?:in/on|in|on|to) (.+)", re.DOTALL)


class Alfworld(SplitSuite):
    """The solvable games in `data_dir`. Validation is ALFWorld's `valid_seen`, and test is its `valid_unseen`.

    A fixed sample of `agent_games` training games is set aside for fine-tuning an agent, and is in no split.
    The planner's translation of each game is kept in `cache_dir`.
    """

    name = "alfworld"
    incidental_options = ("cache_dir",)

    def __init__(
        self, data_dir: str, max_steps: int = 50, agent_games: int = 0, cache_dir: str = "outputs/textworld"
    ) -> None:
        require_steps(max_steps)
        given = Path(data_dir).expanduser()
        require(given.is_dir(), f"env.data_dir={data_dir} is not a folder")
        self.root = given / RELEASE if (given / RELEASE).is_dir() else given
        self.max_steps = max_steps
        self.cache_dir = Path(cache_dir).expanduser().absolute()
        require(
            any((self.root / folder).is_dir() for folder in FOLDERS),
            f"env.data_dir={data_dir} holds no ALFWorld games; expected {RELEASE}/<split>/<task>/<trial>/{GAME}",
        )
        require_extra("alfworld", "alfworld", "textworld", "fast_downward")
        train = self._games("train")
        validation = self._games("valid_seen")
        if not train and (train := self._games("valid_train")):
            log.warning("%s has no train/ games, so valid_train/ stands in for them", self.root)
        if not validation:
            validation = sorted(train, key=digest)[: round(VALIDATION_SHARE * len(train))]
            train = sorted(set(train) - set(validation))
        require(
            0 <= agent_games < max(len(train), 1),
            f"env.agent_games must be from 0 to {len(train) - 1:,}, so that a training game is left, not {agent_games}",
        )
        shuffled = list(train)
        random.Random(0).shuffle(shuffled)
        self.agent_games = shuffled[:agent_games]
        train = sorted(shuffled[agent_games:])
        super().__init__({"train": train, "validation": validation, "test": self._games("valid_unseen")})

    def make_env(self) -> "AlfworldEnv":
        return AlfworldEnv(self)

    def kind(self, task_id: str) -> str:
        return task_id.split("/")[1].split("-")[0]

    def solution(self, task_id: str) -> list[str]:
        """The game's walkthrough, or a plan for the older files that have none."""
        game = self.read(task_id)
        if game.get("walkthrough"):
            return list(game["walkthrough"])
        self._planner.load(game)
        return list(self._planner.reset()["policy_commands"])

    def read(self, task_id: str) -> dict[str, Any]:
        """The task's game file as a dict, checked for the fields that the engine needs."""
        path = self.root / task_id / GAME
        require(path.stat().st_size <= MAX_GAME_BYTES, f"{path} is over the limit of {MAX_GAME_BYTES // 2**20} MiB")
        game = read_json(path)
        for key in ("pddl_domain", "pddl_problem", "grammar") if game.get("solvable") else ():
            found = game.get(key)
            require(isinstance(found, str) and found.strip(), f"{path} is not an ALFWorld game: it has no {key}")
        require(isinstance(game.get("walkthrough") or [], list), f"{path}: its walkthrough must be a list of commands")
        return game

    @cached_property
    def _planner(self) -> Any:
        return new_engine(self.cache_dir, policy_commands=True)

    def _games(self, folder: str) -> list[str]:
        """Skips what ALFWorld's own loader skips."""
        found = [path.parent.relative_to(self.root).as_posix() for path in (self.root / folder).glob(f"*/*/{GAME}")]
        games = []
        progress = Progress(f"reading {folder}", len(found))
        for task_id in sorted(found):
            if "movable" not in task_id and "Sliced" not in task_id and self.read(task_id).get("solvable"):
                games.append(task_id)
            progress.advance()
        return games


class AlfworldEnv(TextEnv):
    """Plays ALFWorld's games as text. Without a `suite`, `options` go to a new `Alfworld`."""

    shows_outcome = True

    def __init__(self, suite: Alfworld | None = None, **options: Any) -> None:
        self._suite = suite or Alfworld(**options)
        # Each engine leaks a copy of the planner library, so this one plays game after game.
        self._engine = new_engine(self._suite.cache_dir)
        self._actions: list[str] = []
        super().__init__(self._suite.task_ids("all"), self._suite.max_steps)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        self._engine.load(self._suite.read(task_id))
        state = self._engine.reset()
        intro = _INTRO.match(state.feedback.strip())
        if intro is None:
            raise ValueError("the game states no task")
        self._actions = state["admissible_commands"]
        return intro[2].strip(), Scene(intro[1].strip(), self._actions)

    def perform(self, action: str) -> Scene:
        state, _, _ = self._engine.step(self._reword(action.strip().lower().removesuffix(".")))
        self._actions = state["admissible_commands"]
        return Scene(state.feedback.strip(), self._actions, reward=float(state["won"]), won=bool(state["won"]))

    def _reword(self, action: str) -> str:
        """Releases say `put X in/on Y` or `move X to Y`; either works in any game."""
        placing = _PLACING.fullmatch(action)
        forms = [placing.expand(r"put \1 in/on \2"), placing.expand(r"move \1 to \2")] if placing else []
        return next((form for form in forms if form in self._actions), action)
