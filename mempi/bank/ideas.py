"""Hints without a task. The user does not know where they work, so each is a candidate for every task."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice

from mempi.types import Bank, Context

IDEA = "idea"  # the kind of such a hint, once it has been dealt to a task


def with_ideas_dealt(bank: Bank, training_tasks: Callable[[], Sequence[Context]]) -> Bank:
    """The bank, with its hints without a task dealt out in turn to the training tasks.

    So Stage 1 learns to write every one of them, and the baselines have the same ones to choose from.
    """
    ideas = [entry for entry in bank if not entry.task]
    if not ideas:
        return bank
    starts = training_tasks()
    pairs = islice(zip(cycle(starts), cycle(ideas)), max(len(starts), len(ideas)))
    dealt = [
        replace(
            idea,
            task=start.task.goal,
            observation=start.observation,
            task_id=start.task.id,
            screenshot=start.screenshot,
            hint_kind=IDEA,
        )
        for start, idea in pairs
    ]
    return [*(entry for entry in bank if entry.task), *dealt]
