"""Which tasks and hints expert iteration plays, and which hints it learns from."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from mempi.memory.baseline_base import episode_reward
from mempi.types import Context, Entry, Episode
from mempi.utils.seeding import derive_seed

FOCUS = 0.95  # how far to favour tasks that still fail, as Stage 2 does


class Experience:
    """The hints that have been played on each training task, and what they earned."""

    def __init__(self, tasks: Sequence[Context], seed: int) -> None:
        self._tasks = {context.task.id: context for context in tasks}
        self._rng = random.Random(derive_seed(seed, "expert iteration"))
        self._rewards: dict[str, dict[str, list[float]]] = defaultdict(dict)  # by task and hint
        self._sampled = Counter[tuple[str, str]]()

    def draw(self, count: int) -> list[Context]:
        """Tasks to try next. Those that no hint has solved come up more often."""

        def urgency(task_id: str) -> float:
            solved = any(fmean(rewards) >= 1 for rewards in self._rewards[task_id].values())
            return self._rng.expovariate(1 - FOCUS if solved else 1.0)  # the least of these are a weighted sample

        return [self._tasks[task_id] for task_id in sorted(self._tasks, key=urgency)[:count]]

    def worth_playing(self, sampled: Sequence[tuple[Context, str]]) -> list[tuple[Context, str]]:
        """Each hint that is new to its task, once. A task with no new one plays a known one again."""
        self._sampled.update((context.task.id, hint) for context, hint in sampled)
        hints: dict[str, list[str]] = defaultdict(list)
        for context, hint in dict.fromkeys(sampled):
            hints[context.task.id].append(hint)
        return [
            (self._tasks[task_id], hint)
            for task_id, its in hints.items()
            for hint in [hint for hint in its if hint not in self._rewards[task_id]] or its[:1]
        ]

    def add(self, pairs: Sequence[tuple[Context, str]], episodes: Sequence[Episode]) -> None:
        """Records how each hint did. A fault says nothing of it."""
        for (context, hint), episode in zip(pairs, episodes, strict=True):
            if not episode.fault:
                self._rewards[context.task.id].setdefault(hint, []).append(episode_reward(episode))

    def winners(self, keep: int) -> list[Entry]:
        """Up to `keep` of each task's best hints, if those solved it or did better than another.

        Of equally good hints the likeliest come first, so that a task that anything solves teaches no nonsense.
        """
        entries = []
        for task_id, played in self._rewards.items():
            means = {hint: fmean(rewards) for hint, rewards in played.items()}
            top = max(means.values(), default=0.0)
            if top >= 1 or len(set(means.values())) > 1:
                best = sorted((-self._sampled[task_id, h], len(h), h) for h in means if h and means[h] == top)
                task, observation, screenshot = self._tasks[task_id].shown
                entries += [Entry(task, observation, hint, task_id, screenshot=screenshot) for *_, hint in best[:keep]]
        return entries
