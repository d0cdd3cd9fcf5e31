"""The batches whose hints are in the table, and whose episodes the trainer has not yet taken."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from mempi.episodes.records import Batch, Work
from mempi.rollout.base import Rollout
from mempi.rollout.in_background import BackgroundRollout
from mempi.rollout.scheduler import Scheduler
from mempi.utils.timing import timed
from mempi_train.rl.batches import requests_of
from mempi_train.rl.ranks import Ranks


@dataclass(frozen=True)
class _Queued:
    batch: Batch
    finish_shard: Callable[[], object]  # returns once this rank's episodes of the batch are in the table


class BatchQueue:
    """Every rank knows every batch whole and plays its shard, so a run may resume on any number of ranks.

    With `in_background`, a batch is played from the moment it is queued. Otherwise it is played when it is waited for,
    in the main thread, where `advised(rollout)` may let the guide take part in the episodes.
    """

    def __init__(
        self, scheduler: Scheduler, ranks: Ranks, in_background: bool, advised: Callable[[Rollout], Rollout]
    ) -> None:
        self.scheduler = scheduler
        self._ranks = ranks
        self._in_background = in_background
        self._advised = advised
        self._queued: dict[Work, _Queued] = {}
        self._owners: dict[str, Work] = {}  # by episode key, the queued batch that plays it

    def __contains__(self, work: Work) -> bool:
        return work in self._queued

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Surrounds Stage 2. Episodes that are still under way at its end are abandoned."""
        if not self._in_background:
            yield
            return
        scheduler = self.scheduler
        with closing(BackgroundRollout(scheduler.rollout)) as rollout:
            self.scheduler = scheduler.through(rollout)
            try:
                yield
            finally:
                self.scheduler = scheduler

    def is_owed(self, key: str) -> bool:
        """Whether proposing that episode would cost one."""
        return key not in self._owners and not self.scheduler.table.has(key)

    def record(self, batch: Batch) -> None:
        """Writes a new batch into the table, where every rank then finds it."""
        if self._ranks.world.is_main:
            self.scheduler.table.add_batch(batch)
        self.catch_up()

    def start(self, batch: Batch) -> None:
        """Queues a recorded batch. Its episodes that the table has, or that another batch plays, are not played."""
        world = self._ranks.world
        wanted = {} if self.scheduler.table.is_closed(batch) else requests_of(batch.tasks)
        requests = {key: request for key, request in wanted.items() if key not in self._owners}
        self._owners |= dict.fromkeys(requests, batch.work)
        # By task, since a task's branches share the agent's and the environment's caches.
        own_tasks = set(world.shard(list(dict.fromkeys(task.task_id for task in batch.tasks))))
        shard = {key: request for key, request in requests.items() if request.task_id in own_tasks}
        finish_shard: Callable[[], object]
        if self._in_background:
            finish_shard = self.scheduler.start_owed(batch.work, shard).result
        else:
            finish_shard = partial(self.scheduler.play_owed, batch.work, shard, self._advised(self.scheduler.rollout))
        self._queued[batch.work] = _Queued(batch, finish_shard)

    def wait(self, work: Work) -> Batch:
        """Takes the batch off the queue, once every rank's table has its episodes."""
        batch = self._queued[work].batch
        players = {work, *(self._owners[key] for key in batch.episode_keys if key in self._owners)}

        def finish_shards(_: object) -> list[None]:
            with timed("waiting for episodes") if self._in_background else nullcontext():
                for player in players:
                    self._queued[player].finish_shard()
            return []

        self._ranks.map_shards(finish_shards, ())
        self.catch_up()
        if self._ranks.world.is_main:
            self.scheduler.table.close_batch(batch)
        del self._queued[work]
        self._owners = {key: owner for key, owner in self._owners.items() if owner != work}
        return batch

    def catch_up(self) -> None:
        """Has each rank's table take in what the others have written."""
        table = self.scheduler.table
        table.catch_up(self._ranks.world.all_gather(table.writer))
