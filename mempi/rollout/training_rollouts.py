"""What a memory may play while it is fitted: training and validation tasks, never test tasks."""

from collections.abc import Sequence
from copy import copy
from statistics import fmean
from typing import Any, NamedTuple

from mempi.errors import require
from mempi.rollout.attempts import ONE_ATTEMPT, Budget, play_trials
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Episode, Memory, Request

OPEN_SPLITS = ("train", "validation")


class _Validation(NamedTuple):
    task_ids: frozenset[str]
    episodes_so_far: int
    success: float


class TrainingRollouts:
    """The `play` of a memory's `fit(bank, play)`. It counts the episodes and their tokens, and refuses test tasks."""

    def __init__(
        self,
        scheduler: Scheduler,
        budget: Budget = ONE_ATTEMPT,
        label: str = "fitting",
        shared: dict[str, Any] | None = None,
    ) -> None:
        self._scheduler = scheduler
        self._budget = budget
        self._label = label
        self._asked = list[tuple[int, int]]()  # episodes and tokens
        self._keys: set[str] = set()  # of the episodes that have been counted
        self._requests = list[int]()
        self._validations = list[_Validation]()
        self.shared = {} if shared is None else shared  # work that a comparison's memories have in common
        self.finished: set[str] = set()  # tasks of a stream that have been scored, and so may be played again

    @property
    def episodes(self) -> int:
        """How many it has played or read, retries included. A deterministic agent's repeat counts once."""
        return sum(episodes for episodes, _ in self._asked)

    @property
    def requests(self) -> int:
        """How many have been asked for, with every repeat. Bound a loop by this too, since repeats may be free."""
        return sum(self._requests)

    @property
    def tokens(self) -> int:
        """All that the agent read and wrote in them."""
        return sum(tokens for _, tokens in self._asked)

    @property
    def validations(self) -> list[tuple[int, float]]:
        """For each play of validation tasks: how many episodes had been counted by its end, and its success.

        Points on different tasks make no curve, so these are only the plays that had every task that any had.
        """
        task_ids = {task_id for validation in self._validations for task_id in validation.task_ids}
        complete = [validation for validation in self._validations if validation.task_ids == task_ids]
        return [(validation.episodes_so_far, validation.success) for validation in complete]

    def charge(self, episodes: int, tokens: int) -> None:
        """Adds to the counts. A memory that takes work from `shared` calls it with what that work cost."""
        self._asked.append((episodes, tokens))

    def __call__(self, memory: Memory, split: str) -> list[Episode]:
        """The attempt that counts for each of the split's tasks, under the budget that the memory is tested with."""
        return self.on(memory, self.contexts(split))

    def on(self, memory: Memory, contexts: Sequence[Context]) -> list[Episode]:
        """The same, for some of the tasks."""
        self._check(contexts)
        trials = play_trials(self._scheduler, memory, contexts, self._budget, self._label)
        self._count([episode for trial in trials for episode in trial.attempts])
        episodes = [trial.episode for trial in trials]
        self._note_validation(episodes)
        return episodes

    def with_one_attempt(self) -> "TrainingRollouts":
        """For fitting a part of the memory that never tries again. It shares this one's count."""
        once = copy(self)
        once._budget = ONE_ATTEMPT
        return once

    def contexts(self, split: str) -> list[Context]:
        """How each task of `train` or `validation` starts."""
        require(split in OPEN_SPLITS, f"a memory may be fitted on train or validation tasks, not on {split}")
        return self._scheduler.contexts(self._scheduler.suite.task_ids(split))

    def hinted(self, pairs: Sequence[tuple[Context, str | None]]) -> list[Episode]:
        """An episode for each task with its hint."""
        self._check([context for context, _ in pairs])
        requests = [Request(context.task.id, hint or None) for context, hint in pairs]
        episodes = self._scheduler.play(requests, self._label)
        self._count(episodes)
        self._note_validation(episodes)
        return episodes

    def kind(self, task_id: str) -> str:
        """The task's category; empty if the suite has none."""
        return self._scheduler.suite.kind(task_id)

    def _count(self, episodes: Sequence[Episode]) -> None:
        self._requests.append(len(episodes))
        new = {episode.key: episode for episode in episodes if episode.key not in self._keys}
        self._keys.update(new)
        self.charge(sum(map(self._scheduler.table.tries, new)), sum(episode.tokens for episode in new.values()))

    def _note_validation(self, episodes: Sequence[Episode]) -> None:
        task_ids = frozenset(episode.task.id for episode in episodes)
        successes = [episode.success for episode in episodes if not episode.fault]
        if successes and task_ids <= set(self._scheduler.suite.task_ids("validation")):
            self._validations.append(_Validation(task_ids, self.episodes, fmean(successes)))

    def _check(self, contexts: Sequence[Context]) -> None:
        allowed = {
            task_id for split in OPEN_SPLITS for task_id in self._scheduler.suite.task_ids(split)
        } | self.finished
        for context in contexts:
            require(context.task.id in allowed, f"{context.task.id} is not a train or validation task")
