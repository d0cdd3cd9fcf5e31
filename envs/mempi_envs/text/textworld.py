"""Games from TextWorld's generator. The task names only the last action of its quest."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, first_line, require, require_extra
from mempi.runtime.stage_cache import make_once
from mempi.utils.files import read_json
from mempi.utils.seeding import derive_seed, digest
from mempi_envs.base import Scene, SplitSuite, TextEnv, numbered_splits, require_count

GAME = "game.z8"
GENERATION_TRIES = 5

# The interpreter also saves files, restarts and quits on command, so only these verbs reach it, one at a time.
VERBS = (
    "close", "drop", "eat", "examine", "go", "insert", "inventory", "lock", "look", "open", "put", "take", "unlock",
)  # fmt: skip
_COMMAND = re.compile(rf"(?!.*\bthen\b)(?:{'|'.join(VERBS)})(?: [a-z0-9 '-]{{1,150}})?", re.IGNORECASE | re.ASCII)


class GeneratedGames(SplitSuite, ABC):
    """Each game is generated and compiled the first time it is needed. `shape` is all else that its file depends on."""

    def __init__(
        self, splits: Mapping[str, Sequence[str]], max_steps: int, seed: int, shape: object, cache_dir: str
    ) -> None:
        require_extra("textworld", "textworld")
        self.max_steps = max_steps
        self._seed = seed
        self._folder = Path(cache_dir).resolve() / digest(version("textworld"), seed, shape)[:12]
        super().__init__(splits)

    @abstractmethod
    def make_game(self, task_id: str, options: Any) -> None:
        """Compiles a game to `options.path`."""

    def make_env(self) -> "TextworldEnv":
        return TextworldEnv(self)

    def solution(self, task_id: str) -> list[str]:
        return list(read_json(self.compiled(task_id).with_suffix(".json"))["metadata"]["walkthrough"])

    def compiled(self, task_id: str) -> Path:
        """The path of the task's game file, which is generated if the cache lacks it."""
        make_once(self._folder / task_id, lambda draft: self._generate(task_id, draft / GAME))
        return self._folder / task_id / GAME

    def _generate(self, task_id: str, path: Path) -> None:
        import textworld
        from textworld.generator import QuestGenerationError

        for attempt in range(GENERATION_TRIES):
            options = textworld.GameOptions()
            options.seeds = derive_seed(self._seed, task_id, attempt)
            options.path = str(path)
            try:
                self.make_game(task_id, options)
            except QuestGenerationError as error:
                cause = first_line(error)
            else:
                return
        raise MempiError(f"TextWorld found no quest for {task_id}; it needs more rooms or objects ({cause})")


class Textworld(GeneratedGames):
    """`games` random quests of `quest_length` actions, each in a world of its own."""

    name = "textworld"

    def __init__(
        self,
        seed: int = 0,
        games: int = 100,
        rooms: int = 3,
        objects: int = 6,
        quest_length: int = 3,
        max_steps: int = 10,
        cache_dir: str = "outputs/textworld",
    ) -> None:
        require_count("games", games)
        require(min(rooms, objects, quest_length) > 0, "env.rooms, env.objects and env.quest_length must be above 0")
        require(max_steps >= quest_length, "env.max_steps must be at least env.quest_length")
        self._shape = (rooms, objects, quest_length)
        super().__init__(numbered_splits(["game-"], games), max_steps, seed, self._shape, cache_dir)

    def make_game(self, task_id: str, options: Any) -> None:
        import textworld

        options.nb_rooms, options.nb_objects, options.quest_length = self._shape
        options.grammar.only_last_action = True
        textworld.make(options)


class TextworldEnv(TextEnv):
    """Plays generated games; a reward is the share of the top score gained. Without a `suite`, `options` make one."""

    shows_outcome = True

    def __init__(self, suite: GeneratedGames | None = None, **options: Any) -> None:
        self._suite = suite or Textworld(**options)
        self._game: Any = None
        self._state: Any = None
        super().__init__(self._suite.task_ids("all"), self._suite.max_steps)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        import textworld

        self.close()
        wanted = ("admissible_commands", "description", "objective", "score", "max_score", "won", "lost")
        infos = textworld.EnvInfos(**dict.fromkeys(wanted, True))
        self._game = textworld.start(str(self._suite.compiled(task_id)), infos)
        self._state = self._game.reset()
        return _clean(self._state["objective"]), Scene(_clean(self._state["description"]), self._actions())

    def perform(self, action: str) -> Scene:
        if not (action in self._actions() or _COMMAND.fullmatch(action)):
            return Scene("Nothing happens.", self._actions())
        before = self._state["score"]
        self._state = state = self._game.step(action)[0]
        reward = (state["score"] - before) / state["max_score"]
        return Scene(_clean(state.feedback), self._actions(), reward, bool(state["won"]), bool(state["lost"]))

    def close(self) -> None:
        if self._game is not None:
            self._game.close()
            self._game = None

    def _actions(self) -> list[str]:
        return list(self._state["admissible_commands"])


def _clean(text: str) -> str:
    """Without the interpreter's prompt, status line and closing menu."""
    return " ".join(re.split(r"\n>|\*\*\* The End", text)[0].split())
