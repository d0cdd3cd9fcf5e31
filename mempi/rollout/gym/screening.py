"""Finds the tasks that cannot be graded here: their own solution fails, or doing nothing passes."""

from collections.abc import Sequence
from contextlib import closing

from mempi.agents.checks import IdleAgent, ReferenceAgent
from mempi.rollout.gym.loop import GymRollout
from mempi.rollout.scheduler import Scheduler
from mempi.types import Request, Suite


def screen(suite: Suite, task_ids: Sequence[str], batch_size: int) -> dict[str, str | None]:
    """For each task, why it is unfit, or None. A task whose screening ended in a fault is not in the result."""
    verdicts: dict[str, str | None] = {}
    rollout = GymRollout(suite, ReferenceAgent(suite), batch_size=batch_size)
    with closing(Scheduler(rollout, retries=1, max_fault_share=1)) as scheduler:
        solved = []
        for episode in scheduler.play(
            [Request(task_id) for task_id in task_ids], "screening tasks with their solutions"
        ):
            if episode.success:
                solved.append(Request(episode.task.id))
            elif not episode.fault or episode.fault_kind == "broken_task":
                verdicts[episode.task.id] = episode.feedback or "its solution fails"
        idle = Scheduler(rollout.with_agent(IdleAgent()), retries=1, max_fault_share=1)
        for episode in idle.play(solved, "screening tasks with an idle agent"):
            if not episode.fault:
                verdicts[episode.task.id] = "doing nothing passes" if episode.success else None
    return verdicts
