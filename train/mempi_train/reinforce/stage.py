"""What Stage 2 works with, and how that is played on every rank, validated, saved and restored."""

import logging
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from mempi.bank.bank import Bank
from mempi.errors import require
from mempi.guide.guide import Guide
from mempi.guide.sampling import Sample
from mempi.objective.rewards import Reward
from mempi.rollout.mixture import training_shares
from mempi.rollout.scheduler import Runner
from mempi.utils.seeding import derive_seed
from mempi.utils.timing import timed
from mempi_configs.plugins import bind
from mempi_configs.schema import AlgoConfig, SamplerConfig
from mempi_train.engine.crew import Crew
from mempi_train.interruptions import Interruptions
from mempi_train.reinforce.abstaining import AbstainEstimates
from mempi_train.reinforce.algorithms import make_algorithm
from mempi_train.reinforce.checkpoints import Checkpoints, Position
from mempi_train.reinforce.curriculum import Curriculum
from mempi_train.reinforce.forks import fork_points
from mempi_train.reinforce.groups import Group, play_groups
from mempi_train.reinforce.update import Updater
from mempi_train.reinforce.validation import validate
from mempi_train.reinforce.vllm import VllmSampler

log = logging.getLogger(__name__)

CALIBRATION_TASKS = 32


class Stage:
    def __init__(
        self,
        guide: Guide,
        runner: Runner,
        bank: Bank,
        config: AlgoConfig,
        seed: int,
        checkpoints: Checkpoints,
        crew: Crew,
        sampler: SamplerConfig,
    ) -> None:
        self.guide = guide
        self.runner = runner
        self.bank = list(bank)
        self.config = config
        self.seed = seed
        self.checkpoints = checkpoints
        self.crew = crew
        self.team = crew.team
        self.curriculum = Curriculum(training_shares(runner.suite), bank, config.focus)
        self.abstaining = AbstainEstimates(runner.suite.task_ids("train"), config.abstain_period)
        self.reward: Reward = bind("algo.reward", config.reward)
        self.algorithm = make_algorithm(config, guide.head)
        self.updater = Updater(guide, config, crew)
        self.engine = self.updater.engine
        self.position = Position()
        self.sampler = VllmSampler(self.engine, config, sampler) if sampler.engine == "vllm" else None
        self.interruptions = Interruptions(self.team, self.save)

    def play(self, tasks: Sequence[str], step: int, rng: random.Random) -> list[Group]:
        guide = self.guide
        runner = self.runner
        state = rng.getstate()
        write = self._write_with_vllm if self.sampler else None
        known = self.abstaining.known(tasks)

        def share() -> list[Group]:
            rng.setstate(state)  # it may be played again
            own = rng if self.team.size == 1 else random.Random(derive_seed(self.seed, step, self.team.rank))
            contexts = runner.contexts(self.team.share(tasks))
            if runner.asking:
                contexts = fork_points(guide, runner, contexts, own.getrandbits(32))
            decide = partial(self.algorithm.decide, rng=own)
            seed = own.getrandbits(32)
            return play_groups(
                guide, runner, contexts, decide, self.reward, self.config.temperature, seed, write, known
            )

        if self.sampler:
            self.sampler.sync()
        return self._everywhere(share)

    def rehearsal(self, rng: random.Random) -> list[tuple[list[int], list[int]]]:
        guide = self.guide
        count = min(self.config.tasks_per_step, len(self.bank)) * bool(self.config.imitation_weight)
        with self.engine.whole() if guide.vision else nullcontext():
            return [
                (guide.encode(e.task, e.observation, e.screenshot), guide.prompt.encode_hint(guide.tokenizer, e.hint))
                for e in rng.sample(self.bank, count)
            ]

    def validate(self) -> dict[str, float]:
        tasks = self.team.share(self.runner.suite.task_ids("validation"))
        position = self.position
        contexts = self.interruptions.together(lambda: self.runner.contexts(tasks))
        found = validate(self.guide, self.runner, contexts, self.reward, self._everywhere)
        self.guide.threshold = found.threshold
        position.validated_step = position.step
        if position.step == 0 or found.reward >= position.best_reward:
            position.best_step = position.step
            position.best_reward = found.reward
        log.info("step %d: validation success %.2f, speak rate %.2f", position.step, found.success, found.speak_rate)
        return asdict(found)

    def begin(self) -> Position:
        own = self.checkpoints.position() if self.team.leads else None
        if saved := self.team.gather(own and asdict(own))[0]:
            self.position = Position(**saved)
            log.info("resuming after step %d", self.position.step)
            tensors, self.guide.threshold = self.checkpoints.load(self.position.step)
            for name, fit in self.algorithm.fits.items():
                fit.rows = tensors[f"fit/{name}"]
                fit.refit()
            self.engine.load(tensors)
            self.curriculum.failure_rates.copy_(tensors["failure_rates"])
            self.abstaining.sums.copy_(tensors.get("abstain_sums", self.abstaining.sums))
        if self.position.validated_step < 0 and not self.guide.head.weight.any():
            self._calibrate()
        return self.position

    @timed("checkpoints")
    def save(self) -> None:
        tensors = {f"fit/{name}": fit.rows for name, fit in self.algorithm.fits.items()}
        tensors |= {**self.engine.state(), "failure_rates": self.curriculum.failure_rates}
        tensors["abstain_sums"] = self.abstaining.sums
        with self.engine.whole(), self.crew.on_leader() as leads:
            if leads:
                self.checkpoints.save(self.position, self.guide, tensors)

    def _everywhere(self, work: Callable[[], Sequence[Any]]) -> list[Any]:
        """What every rank makes of its share of the tasks, on every rank."""
        found = self.interruptions.together(work, self.engine.whole)
        if self.team.size == 1 or not self.guide.vision:
            return self.crew.pooled(found)
        # A screenshot's ids mean something only to the rank that made them.
        for group in (each for each in found if isinstance(each, Group)):
            group.prompt = ()
        pooled = self.crew.pooled(found)
        with self.engine.whole():
            for group in (each for each in pooled if isinstance(each, Group)):
                group.prompt = self.guide.encode(*group.context.shown)
        return pooled

    def _write_with_vllm(self, prompts: Sequence[Sequence[int]], seed: int) -> list[Sample]:
        assert self.sampler
        with self.interruptions.shielded():  # or its engine would keep the requests
            return self.sampler.write(prompts, seed)

    def _calibrate(self) -> None:
        # Raw hidden states are so large and so alike that a head on them saturates within a few steps.
        tasks = self.team.share(self.curriculum.draw(CALIBRATION_TASKS, self.seed))

        @torch.no_grad()
        def features() -> list[torch.Tensor]:
            prompts = self.guide.encode_all([context.shown for context in self.runner.contexts(tasks)])
            return [self.guide.score([(prompt, ()) for prompt in prompts]).features.cpu()] if prompts else []

        found = self._everywhere(features)
        require(found, "no training task could be opened")
        self.guide.head.calibrate(torch.cat(found).to(self.guide.head.weight.device))
