"""Stage 2's experience as a pipeline: a batch's hints are written at one step, and its episodes used at a later one."""

import random
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial

from mempi.rollout.in_background import BackgroundRollout
from mempi.types import Episode
from mempi.utils.seeding import derive_seed
from mempi.utils.timing import timed
from mempi_train.algorithms.base import Algorithm
from mempi_train.rl.experience_collector import ExperienceCollector
from mempi_train.rl.groups import Group, Plan, plan_groups, requests_of, rewarded_groups
from mempi_train.rl.in_flight import Batch, plan_of, plan_records
from mempi_train.rl.staleness import rescore
from mempi_train.rl.validation import both_decisions


class PipelinedExperience(ExperienceCollector):
    """Every rank knows every batch whole, and plays its shard, so a run may resume on any number of ranks."""

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Episodes are played in the background until the block ends."""
        scheduler = self._scheduler
        self._episodes: dict[tuple[str, int], Future[list[Episode]]] = {}
        with closing(BackgroundRollout(scheduler.rollout)) as rollout:
            self._scheduler = scheduler.through(rollout)
            try:
                yield
            finally:
                self._scheduler = scheduler

    def plan_step(
        self, tasks: Sequence[str], algorithm: Algorithm, skip_abstain: Container[str], step: int
    ) -> list[dict[str, object]]:
        """The records of a step's groups, sampled from the guide as it is now."""
        write = self._write_with_vllm if self._vllm else None

        def plan_shard() -> list[dict[str, object]]:
            rng = random.Random(derive_seed(self._scheduler.seed, step, self._world.rank))
            contexts = self._contexts(self._world.shard(tasks))
            decide = partial(algorithm.decide, rng=rng)
            temperature = algorithm.config.temperature
            seed = rng.getrandbits(32)
            return plan_records(plan_groups(self._guide, contexts, decide, temperature, seed, write, skip_abstain))

        if self._vllm:
            self._vllm.sync()
        return self._on_all_ranks(plan_shard)

    def plan_validation(self) -> list[dict[str, object]]:
        """The records of the validation tasks' groups, with this guide's greedy hints."""

        def plan_shard() -> list[dict[str, object]]:
            contexts = self._contexts(self._world.shard(self._scheduler.suite.task_ids("validation")))
            return plan_records(plan_groups(self._guide, contexts, both_decisions, temperature=0.0, seed=0))

        return self._on_all_ranks(plan_shard)

    def start(self, batch: Batch) -> None:
        """Queues this rank's share of the batch's episodes behind those of earlier batches."""
        requests = requests_of(self._own_plan(batch), batch.share_repeats)
        journal = self._journal_path(batch.step, batch.kind)
        episodes = self._scheduler.start(requests, f"{batch.kind} of step {batch.step}", journal)
        self._episodes[batch.kind, batch.step] = episodes

    def finish(self, batch: Batch, temperature: float | None = None) -> list[Group]:
        """Waits for the batch's last episode. With the hints' `temperature`, the groups are ready for an update."""

        def finish_shard() -> list[Group]:
            with timed("waiting for episodes"):
                episodes = self._episodes[batch.kind, batch.step].result()
            plan = self._own_plan(batch)
            groups = rewarded_groups(self._guide, self._scheduler, plan, episodes, self._reward, batch.share_repeats)
            if temperature:
                with timed("Stage 2 updates"):
                    rescore(self._guide, groups, temperature)
            return groups

        groups = self._on_all_ranks(finish_shard)
        del self._episodes[batch.kind, batch.step]
        return groups

    def _own_plan(self, batch: Batch) -> Plan:
        return plan_of(self._world.shard(batch.records))
