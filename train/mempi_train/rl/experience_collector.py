"""Gathering Stage 2's experience on many ranks: each plays its shard of the tasks, and then all hold every group."""

import random
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mempi.errors import require
from mempi.guide.sampling import Sample
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.signals import Interruptions
from mempi.types import Reward
from mempi.utils.seeding import derive_seed
from mempi_train.algorithms.base import Algorithm
from mempi_train.engines.ddp import DdpEngine
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.fork_points import fork_points
from mempi_train.rl.groups import Group, play_groups
from mempi_train.rl.validation import Validation, validate
from mempi_train.rl.vllm_sampler import VllmSampler


class ExperienceCollector:
    """All ranks call each method together. None changes a weight, so a signal may cut any of them short."""

    def __init__(
        self,
        engine: DdpEngine,
        process_group: ProcessGroup,
        scheduler: Scheduler,
        reward: Reward,
        interruptions: Interruptions,
        vllm: VllmSampler | None,
    ) -> None:
        self._engine = engine
        self._guide = engine.guide
        self._world = engine.world
        self._process_group = process_group
        self._scheduler = scheduler
        self._reward = reward
        self._interruptions = interruptions
        self._vllm = vllm

    def play(
        self, tasks: Sequence[str], algorithm: Algorithm, skip_abstain: Container[str], step: int, rng: random.Random
    ) -> list[Group]:
        """A group for each task: the branches that the algorithm asks for, with their episodes and rewards."""
        guide = self._guide
        scheduler = self._scheduler
        world = self._world
        rng_state = rng.getstate()
        write = self._write_with_vllm if self._vllm else None

        def play_shard() -> list[Group]:
            rng.setstate(rng_state)  # after a signal it may be played again
            own_rng = rng if world.size == 1 else random.Random(derive_seed(scheduler.seed, step, world.rank))
            contexts = scheduler.contexts(world.shard(tasks))
            if scheduler.rollout.asks_during_episode:
                contexts = fork_points(guide, scheduler, contexts, own_rng.getrandbits(32))
            decide = partial(algorithm.decide, rng=own_rng)
            temperature = algorithm.config.temperature
            seed = own_rng.getrandbits(32)
            return play_groups(guide, scheduler, contexts, decide, self._reward, temperature, seed, write, skip_abstain)

        if self._vllm:
            self._vllm.sync()
        return self._on_all_ranks(play_shard)

    def validate(self) -> Validation:
        """Scores the guide on the validation tasks."""
        scheduler = self._scheduler
        tasks = self._world.shard(scheduler.suite.task_ids("validation"))
        contexts = self._interruptions.run_interruptible(lambda: scheduler.contexts(tasks))
        return validate(self._guide, scheduler, contexts, self._reward, self._on_all_ranks)

    def features(self, tasks: Sequence[str]) -> Tensor:
        """[tasks, width]: the hidden states that the decision head reads."""
        guide = self._guide

        @torch.no_grad()
        def score_shard() -> list[Tensor]:
            contexts = self._scheduler.contexts(self._world.shard(tasks))
            prompts = guide.encode_all([context.shown for context in contexts])
            return [guide.score([(prompt, ()) for prompt in prompts]).features.cpu()] if prompts else []

        found = self._on_all_ranks(score_shard)
        require(found, "no training task could be opened")
        return torch.cat(found).to(guide.head.weight.device)

    def _on_all_ranks(self, work: Callable[[], Sequence[Any]]) -> list[Any]:
        """What every rank makes of its shard of the tasks, on every rank."""
        found = self._interruptions.run_interruptible(work, self._engine.gathered_weights)
        if self._world.size == 1 or not self._guide.vision:
            return self._process_group.all_gather(found)
        # A screenshot's ids mean something only to the rank that made them.
        for group in (each for each in found if isinstance(each, Group)):
            group.prompt = ()
        gathered = self._process_group.all_gather(found)
        with self._engine.gathered_weights():
            for group in (each for each in gathered if isinstance(each, Group)):
                group.prompt = self._guide.encode(*group.context.shown)
        return gathered

    def _write_with_vllm(self, prompts: Sequence[Sequence[int]], seed: int) -> list[Sample]:
        assert self._vllm
        with self._interruptions.shielded():  # or its engine would keep the requests
            return self._vllm.write(prompts, seed)
