"""Stage 2's work on many ranks: each does its shard, and then all hold every result."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mempi.runtime.signals import Interruptions
from mempi_train.engines.ddp import DdpEngine
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.groups import Group

T = TypeVar("T")


class Ranks:
    """All ranks call each method together."""

    def __init__(self, engine: DdpEngine, process_group: ProcessGroup, interruptions: Interruptions) -> None:
        self.world = engine.world
        self.interruptions = interruptions
        self._engine = engine
        self._process_group = process_group

    def map_shards(self, work: Callable[[list[T]], Sequence[Any]], items: Sequence[T]) -> list[Any]:
        """What `work` makes of each rank's shard of the items. It changes no weight, so a signal may cut it short."""
        shard = self.world.shard(items)
        return self._gathered(self.interruptions.run_interruptible(lambda: work(shard), self._engine.gathered_weights))

    def map_in_order(self, work: Callable[[list[T]], Sequence[Any]], items: Sequence[T]) -> list[Any]:
        """The same for work that gives one result for each item. The results come in the items' order."""

        def with_places(places: list[int]) -> list[tuple[int, Any]]:
            return list(zip(places, work([items[place] for place in places]), strict=True))

        by_place = dict(self.map_shards(with_places, range(len(items))))
        return [by_place[place] for place in range(len(items))]

    def map_shards_within_update(self, work: Callable[[list[T]], Sequence[Any]], items: Sequence[T]) -> list[Any]:
        """As `map_shards`, while the trainer's state is half changed and must not be saved. A signal waits."""
        with self._engine.gathered_weights():
            results = work(self.world.shard(items))
        return self._gathered(results)

    def from_main(self, read: Callable[[], T]) -> T:
        """What rank 0 reads once all have come this far, on every rank. Its tensors must be on the CPU."""
        self.world.barrier()
        found = [read()] if self.world.is_main else []
        self.world.barrier()  # a hinter may take longer than a collective would wait
        return self._process_group.all_gather(found)[0]

    def _gathered(self, results: Sequence[Any]) -> list[Any]:
        guide = self._engine.guide
        if self.world.size == 1 or not guide.vision:
            return self._process_group.all_gather(results)
        # A screenshot's ids mean something only to the rank that made them.
        for group in _groups_in(results):
            group.prompt = ()
        gathered = self._process_group.all_gather(results)
        with self._engine.gathered_weights():
            for group in _groups_in(gathered):
                group.prompt = guide.encode(*group.context.shown)
        return gathered


def _groups_in(results: Sequence[Any]) -> list[Group]:
    """A result may be a group, or a plan's pair of a group and its hints."""
    unwrapped = [result[0] if isinstance(result, tuple) else result for result in results]
    return [result for result in unwrapped if isinstance(result, Group)]
