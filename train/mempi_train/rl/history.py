"""A learner's view of the episode table. It has training episodes only, and none from validation or test."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from mempi.episodes.records import SEARCH, TRAINING, TaskProposals
from mempi.types import Episode
from mempi_configs.schema import AlgoConfig
from mempi_train.rl.batches import plan_of
from mempi_train.rl.groups import Group
from mempi_train.rl.ranks import Ranks

if TYPE_CHECKING:
    from mempi_train.rl.experience import Experience


class History:
    """All that the training tasks have been played with, up to and including the step at hand.

    It is read from the disk when asked for, in order of step, so a resumed run sees the same.
    """

    def __init__(self, experience: "Experience", ranks: Ranks, config: AlgoConfig) -> None:
        self.step = 0  # the last one whose episodes are in
        self._experience = experience
        self._ranks = ranks
        self._config = config

    def task_ids(self) -> list[str]:
        """The tasks that Stage 2 has played before the step at hand, in order of id."""
        return self._experience.scheduler.table.tasks_trained_on(self.step - 1)

    def episodes(self, task_id: str) -> list[Episode]:
        """The task's episodes, each once: the collection's, and then Stage 2's. Faults are left out."""
        ledger = self._experience.scheduler.ledger
        episodes = {row.key: row.episode for row in ledger.table.collected(task_id, ledger.world.key)}
        for task in self._proposed([task_id], since_step=1):
            for proposal in task.proposals:
                if proposal.episode_key not in episodes and (episode := ledger.table.episode(proposal.episode_key)):
                    episodes[proposal.episode_key] = episode
        return list(episodes.values())

    def groups(self, task_ids: Iterable[str], since_step: int = 1, until_step: int | None = None) -> list[Group]:
        """Stage 2's groups of those tasks, ready to be trained on again. This costs a forward pass, and no episode.

        Their rewards are on today's scale, and their probabilities those of today's guide. A sample's
        `sampler_log_probs` are those with which it was drawn. A proposer's hints have none, and are a
        group of their own.
        """
        config = self._config

        def read_shard(tasks: list[TaskProposals]) -> list[Group]:
            return self._experience.read(
                tasks, plan_of(tasks), config.share_repeats, config.temperature, counts_faults=False
            )

        return self._ranks.map_shards_within_update(read_shard, self._proposed(task_ids, since_step, until_step))

    def _proposed(self, task_ids: Iterable[str], since_step: int, until_step: int | None = None) -> list[TaskProposals]:
        table = self._experience.scheduler.table
        # In a pipeline, a step's search ends as many steps later as its hints began earlier.
        last_step = self.step if until_step is None else min(until_step, self.step)
        last_steps = {TRAINING: last_step, SEARCH: min(last_step, self.step - self._config.max_staleness)}
        return [
            task for task_id in dict.fromkeys(task_ids) for task in table.trained_on(task_id, since_step, last_steps)
        ]
