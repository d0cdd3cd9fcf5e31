"""Gathering Stage 2's experience on many ranks: each plays its shard of the tasks, and then all hold every group."""

import logging
import random
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mempi.errors import require
from mempi.guide.sampling import Sample
from mempi.objective.score_scale import ScoreScales
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.signals import Interruptions
from mempi.types import Context, Reward
from mempi.utils.seeding import derive_seed
from mempi_train.algorithms.base import Algorithm
from mempi_train.engines.ddp import DdpEngine
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.fork_points import fork_points
from mempi_train.rl.groups import Group, play_groups
from mempi_train.rl.search import search
from mempi_train.rl.validation import Validation, validate
from mempi_train.rl.vllm_sampler import VllmSampler

log = logging.getLogger(__name__)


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
        journals: Path,
    ) -> None:
        self._engine = engine
        self._guide = engine.guide
        self._world = engine.world
        self._process_group = process_group
        self._scheduler = scheduler
        self._reward = reward
        self._interruptions = interruptions
        self._vllm = vllm
        self._journals = journals
        self._too_long: set[str] = set()
        if not self._world.is_main:  # rank 0 has kept its own since the run began
            scheduler.outcomes.keep_in(journals / f"outcomes-{self._world.rank}")

    def play(
        self,
        tasks: Sequence[str],
        algorithm: Algorithm,
        skip_abstain: Container[str],
        failed_hints: Mapping[str, Collection[str]],
        step: int,
        rng: random.Random,
    ) -> list[Group]:
        """A group for each task: the branches that the algorithm asks for, with their episodes and rewards."""
        guide = self._guide
        scheduler = self._scheduler
        world = self._world
        config = algorithm.config
        rng_state = rng.getstate()
        write = self._write_with_vllm if self._vllm else None

        def play_shard() -> list[Group]:
            rng.setstate(rng_state)  # after a signal it may be played again
            own_rng = rng if world.size == 1 else random.Random(derive_seed(scheduler.seed, step, world.rank))
            contexts = self._contexts(world.shard(tasks))
            if scheduler.rollout.asks_during_episode:
                contexts = fork_points(guide, scheduler, contexts, own_rng.getrandbits(32))
            decide = partial(algorithm.decide, rng=own_rng)
            seed = own_rng.getrandbits(32)
            sampling = (config.temperature, seed, write, skip_abstain)
            groups = play_groups(guide, scheduler, contexts, decide, self._reward, *sampling, config.share_repeats)
            if config.search and config.self_imitation_weight:
                search(guide, scheduler, groups, self._reward, failed_hints)
            return groups

        if self._vllm:
            self._vllm.sync()
        return self._on_all_ranks(partial(self._journaled, step, "groups", play_shard))

    def validate(self, step: int, score_scales: ScoreScales | None, hint_price: float) -> Validation:
        """Scores the guide on the validation tasks."""
        scheduler = self._scheduler
        tasks = self._world.shard(scheduler.suite.task_ids("validation"))
        contexts = self._interruptions.run_interruptible(lambda: self._contexts(tasks))
        rounds = count()

        def on_all_ranks(work: Callable[[], Sequence[Any]]) -> list[Any]:
            return self._on_all_ranks(partial(self._journaled, step, f"validation{next(rounds)}", work))

        return validate(self._guide, scheduler, contexts, self._reward, on_all_ranks, score_scales, hint_price)

    def drop_journals(self, step: int) -> None:
        """A checkpoint now holds what this step and the earlier ones taught."""
        for path in self._journals.glob(f"step-*-{self._world.rank}"):
            if int(path.name.split("-")[1]) <= step:
                path.unlink()

    def features(self, tasks: Sequence[str]) -> Tensor:
        """[tasks, width]: the hidden states that the decision head reads."""
        guide = self._guide

        @torch.no_grad()
        def score_shard() -> list[Tensor]:
            contexts = self._contexts(self._world.shard(tasks))
            prompts = guide.encode_all([context.shown for context in contexts])
            return [guide.score([(prompt, ()) for prompt in prompts]).features.cpu()] if prompts else []

        found = self._on_all_ranks(score_shard)
        require(found, "no training task could be opened and fitted into guide.prompt.max_prompt_tokens")
        return torch.cat(found).to(guide.head.weight.device)

    def _contexts(self, tasks: Sequence[str]) -> list[Context]:
        """How the tasks start, without those that are too long for the guide."""
        guide = self._guide
        contexts = self._scheduler.contexts([each for each in tasks if each not in self._too_long])
        for task in (context.task for context in contexts):
            if not guide.prompt.fits(guide.tokenizer, task.goal):
                log.warning("Stage 2 leaves out task %s, which is over guide.prompt.max_prompt_tokens", task.id)
                self._too_long.add(task.id)
        return [context for context in contexts if context.task.id not in self._too_long]

    def _journaled(self, step: int, name: str, work: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """A step that is taken again samples the same hints, and so finds their episodes."""
        with self._scheduler.journaled(self._journal_path(step, name), keep=True):
            return work()

    def _journal_path(self, step: int, name: str) -> Path:
        return self._journals / f"step-{step}-{name}-{self._world.rank}"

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
