"""Before a task the model reads lesson files; after it, it turns the feedback into a lesson."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mempi.bank.secrets import episode_without_secrets
from mempi.errors import require
from mempi.memory.baseline_base import Baseline, episode_reward
from mempi.memory.lessons.files import MAX_FILE_CHARS, MAX_FILES, LessonFiles
from mempi.memory.lessons.managers import RankingManager, ToolCallingManager, name_for
from mempi.memory.llm_hints import needed, told
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Bank, Context, Episode, Guidance, LanguageModel
from mempi.utils.files import write_text

FOLDER = "lessons"
MAX_TASK_CHARS = 2000


class MemoryTool(Baseline):
    """Keeps lessons in text files, which a model reads before each task and revises after it.

    A file is pruned once `prune_after` tasks that read it did no better than the one that it was written after.
    """

    def __init__(
        self,
        llm: LanguageModel | None,
        from_bank: bool = True,
        max_listed: int = 20,
        max_calls: int = 8,
        max_tokens: int = 256,
        prune_after: int | None = 4,
    ) -> None:
        super().__init__()
        require(min(max_listed, max_calls, max_tokens, prune_after or 1) > 0, "its limits must be above 0")
        calling = getattr(needed(llm), "calls_tools", False)
        require(calling or hasattr(llm, "score"), "it needs a model that calls tools or scores replies")
        self._llm = llm
        self._home = tempfile.TemporaryDirectory()
        self.files = LessonFiles(Path(self._home.name), max_listed)
        self.needs_bank = from_bank
        self._manager = (ToolCallingManager if calling else RankingManager)(
            llm, self.files, self.tally, max_calls, max_tokens
        )
        self._prune_after = prune_after
        self._read: dict[str, list[str]] = {}
        self._scores: dict[str, list[float]] = {}  # for each file: of the task before it, then of those that read it

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """Seeds the files with the bank's hints, grouped by the first words of their tasks. No model is asked."""
        hints = defaultdict(list)
        for entry in bank:
            hints[name_for(entry.task, 12)].append(entry.hint)
        for name, lessons in list(hints.items())[:MAX_FILES]:
            write_text(self.files.root / name, "\n".join(dict.fromkeys(lessons))[:MAX_FILE_CHARS])

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        """The text of the files that the model chooses to read for each task."""
        given = []
        for context in contexts:
            read = self._read[context.task.id] = list(dict.fromkeys(self._manager.recall(_task(context.task.goal))))
            given.append(Guidance("\n".join(map(self.files.read_file, read)).strip() or None))
        return given

    def observe(self, episode: Episode) -> None:
        """Has the model revise the lessons, and prunes the files that have not helped.

        There is no revision after a success that read a lesson and got no feedback.
        """
        score = episode_reward(episode)
        read = self._read.pop(episode.task.id, [])
        for name in read:
            self._scores.setdefault(name, [0.0]).append(score)
        if episode.feedback or not (episode.success and read):
            episode = episode_without_secrets(episode)
            report = episode.feedback if episode.task.family == "writing" and episode.feedback else told(episode)
            for name in self._manager.revise(_task(episode.task.goal), report):
                self._scores.setdefault(name, [score])
        for name in read if self._prune_after else ():
            before, *after = self._scores.get(name, [0.0])
            recent = after[-(self._prune_after or 0) :]
            if len(recent) == self._prune_after and fmean(recent) <= before and fmean(recent) < 1:
                self.files.remove(name)
                del self._scores[name]

    def write_state(self, folder: Path) -> Any:
        for name in self.files.names():
            write_text(folder / FOLDER / name, self.files.read_file(name))
        return self._scores

    def read_state(self, folder: Path, state: Any) -> None:
        for name in self.files.names():
            self.files.remove(name)
        saved = LessonFiles(folder / FOLDER, 1) if (folder / FOLDER).is_dir() else None
        for name in saved.names() if saved else ():
            write_text(self.files.root / name, saved.read_file(name) if saved else "")
        self._scores = {str(name): list(map(float, scores)) for name, scores in state.items()}


def _task(goal: str) -> str:
    return goal[:MAX_TASK_CHARS]
