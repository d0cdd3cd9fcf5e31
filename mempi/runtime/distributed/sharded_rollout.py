"""Episodes across ranks. Rank 0 shards the requests and takes episodes in as they end; retries stay its job."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mempi.rollout.base import Advise, Opened, Played, Rollout, WrapAgent
from mempi.rollout.episode_json import episode_of, episode_record, request_of
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.distributed.world import World
from mempi.types import Request
from mempi.utils.journal import REPLAYS, Book, context_with_replays


class ShardedRollout(Rollout):
    """Rank 0's side. The other ranks get a `play` job, with `agent` to say which of their rollouts is meant."""

    def __init__(self, local: Rollout, world: World, agent: str) -> None:
        self._local = local
        self._world = world
        self._agent = agent
        self.suite = local.suite
        self.deterministic = local.deterministic
        self.has_turns = local.has_turns
        self.asks_during_episode = local.asks_during_episode
        self.resumable = local.resumable
        self.language_model = local.language_model

    def open_tasks(self, task_ids: Sequence[str]) -> Opened:
        return self._local.open_tasks(task_ids)

    def with_memory(self, advise: Advise | None, wrap: WrapAgent | None = None) -> Rollout:
        """A memory lives on rank 0, so the episodes in which it takes part are played there."""
        changed = self._local.with_memory(advise, wrap)
        return self if changed is self._local else changed

    def play(self, requests: Sequence[Request]) -> Played:
        world = self._world
        stride = world.rollout_ranks
        busy = set(range(1, min(stride, len(requests))))
        journal = world.meter.journal.book if world.meter else Book()
        for rank in busy:
            job = {
                "agent": self._agent,
                "requests": list(map(asdict, requests[rank::stride])),
                "journal": journal.path and f"{journal.path.absolute()}.{rank}",
                "replays": REPLAYS.get(),
            }
            world.send(rank, ["play", job])
        with closing(self._local.play(world.shard(requests))) as own:
            for place, episode in own:
                yield place * stride, episode
                yield from self._arrived(busy)
        while busy:
            world.wait_until(lambda: any(map(world.has_message, busy)))
            yield from self._arrived(busy)
        world.sync_spending()

    def _arrived(self, busy: set[int]) -> Played:
        """The episodes that are waiting. A rank that has sent all of its own is taken out of `busy`."""
        world = self._world
        for rank in sorted(busy):
            while rank in busy and world.has_message(rank):
                if message := world.receive(rank):
                    place, record = message
                    yield rank + place * world.rollout_ranks, episode_of(record)
                else:
                    busy.remove(rank)


def across_ranks(scheduler: Scheduler, world: World, agent: str = "agent") -> Scheduler:
    """Rank 0's scheduler, playing on every rank."""
    return scheduler.through(ShardedRollout(scheduler.rollout, world, agent)) if world.size > 1 else scheduler


def play_shard(world: World, scheduler: Scheduler, job: Mapping[str, Any]) -> None:
    """Another rank's side of a `play` job. Rank 0 records the episodes, and this rank the replies within them."""
    if world.meter:
        world.meter.journal.follow(Path(job["journal"]) if job["journal"] else None)

    def play_and_send() -> None:
        for place, episode in scheduler.rollout.play(list(map(request_of, job["requests"]))):
            world.send(0, [place, episode_record(episode)])

    context_with_replays(job["replays"]).run(play_and_send)
    world.sync_spending()
    world.send(0, None)
