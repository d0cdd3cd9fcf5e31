"""The RL trainer: Stage 2's loop. Every rank runs it.

Each task gives a group of branches, which are episodes with a sampled hint or with none. Δ is what abstaining earned
minus what speaking did, so the Δ gate trains a group's hints only where Δ < 0.
"""

import logging
import random
import time
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mempi.guide.guide import Guide
from mempi.guide.prefix_trees import PromptHintPairs
from mempi.objective.score_scale import ScoreScales
from mempi.rollout.mixture import part_name, training_shares
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.metrics import MetricsLog
from mempi.runtime.signals import Interruptions
from mempi.types import Bank, Reward
from mempi.utils.progress import Progress
from mempi.utils.seeding import derive_seed
from mempi.utils.timing import timed
from mempi_configs.plugins import build_callable, takes_by_name, target_of
from mempi_configs.schema import AlgoConfig, SamplerConfig
from mempi_train.algorithms.base import make_algorithm
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.abstain_estimates import AbstainEstimates
from mempi_train.rl.checkpoints import Checkpoints
from mempi_train.rl.curriculum import Curriculum
from mempi_train.rl.discoveries import Discoveries
from mempi_train.rl.experience_collector import ExperienceCollector
from mempi_train.rl.groups import Group, rescale, waive_length_penalty
from mempi_train.rl.metrics import group_metrics
from mempi_train.rl.state import TrainerState
from mempi_train.rl.update import Updater
from mempi_train.rl.validation import Validation
from mempi_train.rl.vllm_sampler import VllmSampler

log = logging.getLogger(__name__)

CALIBRATION_TASKS = 32


class RlTrainer:
    """Trains the guide in place. `bank` is for SFT replay and for the curriculum, and may be empty."""

    collector: type[ExperienceCollector] = ExperienceCollector

    def __init__(
        self,
        guide: Guide,
        scheduler: Scheduler,
        bank: Bank,
        config: AlgoConfig,
        checkpoints: Checkpoints,
        journals: Path,
        process_group: ProcessGroup,
        sampler: SamplerConfig,
    ) -> None:
        self.guide = guide
        self.scheduler = scheduler
        self.bank = list(bank)
        self.config = config
        self.score_scales = ScoreScales(lambda task_id: part_name(scheduler.suite, task_id))
        self.reward: Reward = build_callable("algo.reward", config.reward, score_scales=self.score_scales)
        self._reads_scales = takes_by_name(target_of("algo.reward", config.reward), "score_scales")
        self.algorithm = make_algorithm(config, guide.head)
        self.curriculum = Curriculum(training_shares(scheduler.suite), bank, config.focus)
        self.abstain_estimates = AbstainEstimates(scheduler.suite.task_ids("train"), config.abstain_period)
        self.discoveries = Discoveries()
        self.updater = Updater(guide, config, process_group, self.algorithm)
        self.engine = self.updater.engine
        self.state = TrainerState(
            checkpoints,
            self.engine,
            self.algorithm,
            self.curriculum,
            self.abstain_estimates,
            self.score_scales,
            self.discoveries,
        )
        self.interruptions = Interruptions(process_group.world, self.state.save)
        vllm = VllmSampler(self.engine, config, sampler) if sampler.engine == "vllm" else None
        self.experience = self.collector(
            self.engine, process_group, scheduler, self.reward, self.interruptions, vllm, journals
        )

    def train(self, metrics: MetricsLog) -> Path:
        """Goes on from the newest checkpoint if there is one, and returns the one that did best on validation."""
        config = self.config
        with self.interruptions:
            self._resume(metrics)
            progress = self.state.progress
            first_step = progress.step
            progress_bar = Progress("Stage 2 steps", config.steps - first_step)
            while True:
                step = progress.step
                self._between_steps(metrics, save_is_due=step > first_step and step % config.save_every == 0)
                if step == config.steps:
                    return self.state.checkpoints.path(progress.best_step)
                record = self.step(step + 1)
                metrics.log("reinforce", step + 1, record)
                progress.step += 1
                progress_bar.advance(note=f"reward {record['reward'] or 0:.2f}")

    def step(self, step: int) -> dict[str, Any]:
        """Plays a batch of tasks, updates the guide, and returns the step's metrics."""
        config = self.config
        started = time.monotonic()
        rng = random.Random(derive_seed(self.scheduler.seed, "step", step))

        groups = self._groups(step, rng)
        if self._reads_scales:
            rescale(groups, self.reward, self.score_scales)
        groups = self.abstain_estimates.apply(groups)
        if config.waive_length_on_failure:
            groups = [waive_length_penalty(group, self.reward) for group in groups]
        if config.self_imitation_weight:
            self.discoveries.observe(groups)

        with timed("Stage 2 updates"):
            groups = self.algorithm.advantages(groups)  # Δ, the gate, and the advantages of decisions and hints
            replay = self._encoded(self._bank_sample(rng))
            discovered = self._encoded(self.discoveries.draw(config.tasks_per_step))
            losses = self.updater.update(groups, replay, config.rate_share(step), discovered)  # its loss
            self.algorithm.after_update(groups, step)  # GRPO refits the decision head here, and PPO its critic
        self.curriculum.observe(groups)
        counts = self.engine.sum_over_ranks(self.scheduler.metrics)
        return {**group_metrics(groups), **losses, **counts, "seconds": time.monotonic() - started}

    def _resume(self, metrics: MetricsLog) -> None:
        self.state.restore()
        progress = self.state.progress
        has_begun = progress.validated_step >= 0 or self.state.in_flight
        if not has_begun and not self.guide.head.weight.any():
            self._calibrate_decision_head()
        metrics.rewind(("reinforce",), progress.step)
        metrics.rewind(("validation",), progress.validated_step)

    def _groups(self, step: int, rng: random.Random) -> list[Group]:
        tasks = self.curriculum.draw(self.config.tasks_per_step, rng.getrandbits(32))
        skip_abstain = self.abstain_estimates.skippable(tasks)
        return self.experience.play(tasks, self.algorithm, skip_abstain, self.discoveries.failed, step, rng)

    def _between_steps(self, metrics: MetricsLog, save_is_due: bool) -> None:
        step = self.state.progress.step
        if self._validation_is_due:
            found = self.experience.validate(step, self._scales_to_widen, self.config.hint_price)
            metrics.log("validation", step, self._note_validation(step, found))
            self._save()
        elif save_is_due:
            self._save()

    @property
    def _validation_is_due(self) -> bool:
        step = self.state.progress.step
        is_scheduled = step % self.config.validate_every == 0 or step == self.config.steps
        return is_scheduled and self.state.progress.validated_step != step

    @property
    def _scales_to_widen(self) -> ScoreScales | None:
        return self.score_scales if self._reads_scales else None

    def _note_validation(self, step: int, found: Validation) -> dict[str, float]:
        """Sets the guide's threshold, and notes whether that step is the best so far."""
        progress = self.state.progress
        self.guide.threshold = found.threshold
        progress.validated_step = step
        # The default reward's scale may have widened since the best step, so only a reward of the user's ranks them.
        ranks_by_outcome = self._reads_scales and (step == 0 or progress.best_outcome)
        outcome = [found.success - self.config.hint_price * found.length_share, found.score] if ranks_by_outcome else []
        is_best = step == 0 or [*outcome, found.reward] >= [*progress.best_outcome, progress.best_reward]
        if is_best and self._can_export(step, found):
            progress.best_outcome = outcome
            progress.best_step = step
            progress.best_reward = found.reward
        log.info("step %d: validation success %.2f, speak rate %.2f", step, found.success, found.speak_rate)
        return asdict(found)

    def _can_export(self, step: int, found: Validation) -> bool:
        """Sees to it that the step's checkpoint has the threshold that was found. Here it is saved next."""
        return True

    def _save(self) -> None:
        self.state.save()
        progress = self.state.progress
        self.experience.drop_journals(min([progress.step + 1, *progress.being_validated]) - 1)

    def _bank_sample(self, rng: random.Random) -> Bank:
        """Stage 1's loss on it is added to the RL loss. A task that has needed a discovery keeps no hint in it."""
        bank = [entry for entry in self.bank if entry.task_id not in self.discoveries.entries]
        return rng.sample(bank, min(self.config.tasks_per_step, len(bank)) if self.config.imitation_weight else 0)

    def _encoded(self, entries: Bank) -> PromptHintPairs:
        guide = self.guide
        with self.engine.gathered_weights() if guide.vision else nullcontext():
            return [
                (guide.encode(e.task, e.observation, e.screenshot), guide.prompt.encode_hint(guide.tokenizer, e.hint))
                for e in entries
            ]

    def _calibrate_decision_head(self) -> None:
        # Raw hidden states are so large and so alike that a head on them saturates within a few steps.
        tasks = self.curriculum.draw(CALIBRATION_TASKS, self.scheduler.seed)
        self.guide.head.calibrate(self.experience.features(tasks))
