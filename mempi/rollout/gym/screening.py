"""Finds the tasks that cannot be graded here: their own solution fails, or doing nothing passes."""

from collections.abc import Sequence
from contextlib import closing

from mempi.agents.checks import IdleAgent, ReferenceAgent
from mempi.rollout.gym.live_episode import Request, broken_task
from mempi.rollout.scheduler import Runner
from mempi.types import Suite


def screen(suite: Suite, task_ids: Sequence[str], batch_size: int) -> dict[str, str | None]:
    """For each task, why it is unfit, or None. A task whose screening ended in a fault is not in the result."""
    verdicts: dict[str, str | None] = {}
    with closing(Runner(suite, ReferenceAgent(suite), batch_size=batch_size, retries=1, max_fault_share=1)) as runner:
        solved = []
        for episode in runner.play([Request(task_id) for task_id in task_ids], "screening tasks with their solutions"):
            if episode.success:
                solved.append(Request(episode.task.id))
            elif not episode.fault or broken_task(episode):
                verdicts[episode.task.id] = broken_task(episode) or episode.feedback or "its solution fails"
        for episode in runner.play(solved, "screening tasks with an idle agent", IdleAgent()):
            if not episode.fault:
                verdicts[episode.task.id] = "doing nothing passes" if episode.success else None
    return verdicts
