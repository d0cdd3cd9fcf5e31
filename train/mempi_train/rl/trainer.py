"""The RL trainer: Stage 2's loop. Every rank runs it.

    draw tasks -> propose hints -> the table -> play -> the table -> update

The default learner chooses what to play with its critic, and trains on the whole table (`table_learner.py`). An
on-policy algorithm plays the hints that the guide sampled, and trains on those groups (`update.py`).
"""

import logging
import random
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from mempi.episodes.cost import total
from mempi.episodes.records import SEARCH, TRAINING, TRUNK, Batch
from mempi.errors import SpendingCapError, require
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
from mempi_configs.plugins import build, build_callable, takes_by_name, target_of
from mempi_configs.schema import AlgoConfig, GrpoConfig, SamplerConfig
from mempi_train.algorithms.base import new_algorithm
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.allowance import Allowance, StageTwoPlan, validation_cost
from mempi_train.rl.checkpoints import Checkpoints
from mempi_train.rl.experience import Experience
from mempi_train.rl.groups import Group
from mempi_train.rl.hindsight import Hindsight, HintSource
from mempi_train.rl.history import History
from mempi_train.rl.metrics import group_metrics, search_metrics
from mempi_train.rl.proposers import Proposer
from mempi_train.rl.ranks import Ranks
from mempi_train.rl.recollection import Recollection
from mempi_train.rl.rewarding import rescale
from mempi_train.rl.state import TrainerState
from mempi_train.rl.steps import Steps
from mempi_train.rl.table_learner import Candidates, TableLearner
from mempi_train.rl.task_sampler import BySuite, InDoubt, TaskSampler
from mempi_train.rl.training_log import TrainingLog
from mempi_train.rl.update import Updater
from mempi_train.rl.validation import validation_tasks
from mempi_train.rl.validator import Validator
from mempi_train.rl.vllm_sampler import VllmSampler

log = logging.getLogger(__name__)

CALIBRATION_TASKS = 32


class RlTrainer:
    """Trains the guide in place. `bank` may be empty. `hint_source` adds to it, and only rank 0 has one."""

    def __init__(
        self,
        guide: Guide,
        scheduler: Scheduler,
        bank: Bank,
        config: AlgoConfig,
        plan: StageTwoPlan,
        checkpoints: Checkpoints,
        process_group: ProcessGroup,
        sampler: SamplerConfig,
        hint_source: HintSource | None = None,
    ) -> None:
        self.guide = guide
        self.scheduler = scheduler
        self.bank = list(bank)
        self.config = config = replace(config, steps=plan.last_step)
        self.plan = plan
        scheduler.ledger.budget.kept_back = plan.kept_back
        training_tasks = scheduler.suite.task_ids("train")

        score_scales = ScoreScales(lambda task_id: part_name(scheduler.suite, task_id))
        self.reward: Reward = build_callable("algo.reward", config.reward, score_scales=score_scales)
        reads_scales = takes_by_name(target_of("algo.reward", config.reward), "score_scales")
        self._scales_to_widen = score_scales if reads_scales else None

        self.algorithm = Candidates() if config.learns_from_table else new_algorithm(config)
        self.updater = None if config.learns_from_table else Updater(guide, config, process_group, self.algorithm)
        if self.updater:
            self.engine = self.updater.engine
        else:
            self.engine = process_group.make_engine(guide, config.max_grad_norm, config.micro_batch_tokens)
        self.interruptions = Interruptions(process_group.world, lambda: self.state.save())
        self._ranks = ranks = Ranks(self.engine, process_group, self.interruptions)
        vllm = VllmSampler(self.engine, config, sampler) if sampler.engine == "vllm" else None
        guide_name = f"guide {plan.retrainings}"
        self.experience = Experience(guide, scheduler, self.reward, ranks, vllm, config.max_staleness > 0, guide_name)
        self.history = self.algorithm.history = History(self.experience, ranks, config)
        self.algorithm.setup(config, guide.head)

        self._recollects = config.learns_from_table or bool(config.hindsight and config.imitation_weight)
        self.recollection = self._new_recollection(hint_source) if self._recollects and ranks.world.is_main else None
        self.learner = None
        task_sampler: TaskSampler = BySuite(training_shares(scheduler.suite))
        if isinstance(config, GrpoConfig) and config.learns_from_table:
            self.learner = TableLearner(config, self.engine, self.experience, ranks, self.recollection)
            task_sampler = InDoubt(training_shares(scheduler.suite), self.learner.doubts)
        task_sampler = new_task_sampler(config) or task_sampler
        task_sampler.setup(training_tasks, self.history)
        hindsight = self.recollection.hindsight if self.recollection else None
        self.state = TrainerState(checkpoints, self.engine, self.algorithm, task_sampler, score_scales, hindsight)

        validated_tasks = validation_tasks(scheduler.suite, plan.validation_tasks)
        cost = validation_cost(len(validated_tasks), scheduler.rollout.asks_during_episode)
        self._allowance = allowance = Allowance(scheduler.ledger, ranks, config, cost)
        choose = self.learner.choose if self.learner else None
        self.steps = Steps(self.experience, self.state, new_proposers(config), plan, allowance, choose)
        self.validator = Validator(
            self.experience, ranks, self.state, self.reward, self._scales_to_widen, validated_tasks, plan, allowance
        )

    def train(self, metrics: MetricsLog) -> Path:
        """Goes on from the newest checkpoint if there is one, and returns the one that did best on validation."""
        with self.interruptions, self.experience.queue.playing():
            self._resume(metrics)
            try:
                self._take_steps(metrics)
            except SpendingCapError:  # all ranks have saved a checkpoint
                log.warning("Stage 2 ends here, as its episodes used more of the budget than the earlier ones foretold")
        return self.state.checkpoints.path(self.state.progress.best_step)

    def step(self, step: int) -> dict[str, Any]:
        """Takes the step's episodes, updates the guide, and returns the step's metrics."""
        batch, groups, searched_earlier = self.steps.take(step)
        self.history.step = step
        if self._scales_to_widen:
            rescale(groups, self.reward, self._scales_to_widen)

        self._recollect(step)
        # A replayed step was proposed under another budget, so its share does not say how far this run has come.
        progress = self.config.progress(step, batch.budget_share if step > self.plan.replayed_steps else 0.0)
        if self.learner:
            losses = self.learner.update(step, progress, step_cost=batch.budget_share / step)
        else:
            losses = self._update_on_policy(groups, step, self.config.rate_share(progress))
        self.state.task_sampler.observe(groups)
        return {
            **group_metrics(groups),
            **search_metrics([*searched_earlier, *groups]),
            **losses,
            **self._counts(batch),
        }

    def _take_steps(self, metrics: MetricsLog) -> None:
        progress = self.state.progress
        progress_bar = Progress("Stage 2 steps", self.steps.last_step - progress.step)
        self._validate_and_save(metrics, save_is_due=False)
        while progress.step < self.steps.last_step:
            started = time.monotonic()
            self._recollect(progress.step)  # a validation may have widened the scales
            self.steps.propose_ahead()
            if progress.step < self.steps.last_step:  # or the budget has just ended it
                record = self.step(progress.step + 1)
                metrics.log("reinforce", progress.step + 1, {**record, "seconds": time.monotonic() - started})
                progress.step += 1
                progress_bar.total = progress_bar.done + 1 + self._likely_steps_left(record["episodes"])
                progress_bar.advance(note=f"reward {record['reward'] or 0:.2f}")
            self._validate_and_save(metrics, save_is_due=progress.step % self.config.save_every == 0)

    def _likely_steps_left(self, episodes_in_a_step: int) -> int:
        """A budget usually ends Stage 2 long before its last allowed step."""
        step = self.state.progress.step
        affordable_steps = self._allowance.spare(step, step + 1) / max(episodes_in_a_step, 1)
        return round(min(self.steps.last_step - step, max(affordable_steps, 0) + self.config.max_staleness))

    def _validate_and_save(self, metrics: MetricsLog, save_is_due: bool) -> None:
        is_last_step = self.state.progress.step >= self.steps.last_step
        validates = self.validator.is_due(is_last_step)
        if validates:
            step = self.state.progress.step
            self._recollect(step)
            self.validator.start(self.learner.fit_decision(step) if self.learner and step else ())
        has_result = self.validator.finish_due(metrics, is_last_step)
        # A pipeline's late result can wait for the next checkpoint, unless it is of this very step.
        has_own_result = has_result and self.state.progress.validated_step == self.state.progress.step
        if validates or save_is_due or has_own_result or (is_last_step and has_result):
            self.state.save()

    def _resume(self, metrics: MetricsLog) -> None:
        self.state.restore()
        progress = self.state.progress
        if progress.caps != self.plan.caps:
            progress.caps = self.plan.caps
            progress.budget_ended_at = None
        self.history.step = progress.step
        self._recollect(progress.step)
        if progress.step == 0 and not self.guide.head.weight.any():
            self._calibrate_decision_head()
        metrics.rewind(("reinforce",), progress.step)
        metrics.rewind(("validation",), progress.validated_step)
        self.validator.resume()
        self.steps.resume()

    @timed("Stage 2 updates")
    def _update_on_policy(self, groups: list[Group], step: int, rate_share: float) -> dict[str, float]:
        assert self.updater
        trained_on = self.algorithm.advantages(list(groups))  # Δ, the gate, and the branches' advantages
        losses = self.updater.update(trained_on, self._encoded(self._bank_sample(step)), rate_share)
        self.algorithm.after_update(trained_on, step)  # GRPO refits the decision head here, and PPO its critic
        return losses

    def _new_recollection(self, hint_source: HintSource | None) -> Recollection:
        config = self.config
        training_log = TrainingLog(self.guide, self.scheduler, self.reward, self._scales_to_widen, config.max_staleness)
        hindsight = None
        if hint_source and config.hindsight:
            hindsight = Hindsight(training_log, hint_source, reads_failures=config.learns_from_table)
        return Recollection(training_log, self.bank, hindsight)

    def _recollect(self, step: int) -> None:
        """Brings the evidence and the hindsight up to that step. Its scores widen every rank's scales."""
        if not self._recollects:
            return
        may_spend = self._allowance.spare(step, step + 1) > 0
        score_scales = self.state.score_scales

        def catch_up() -> dict[str, Any]:
            assert self.recollection
            with self._allowance.keeping_back_a_validation():
                self.recollection.catch_up(step, may_spend)
            return score_scales.state()

        with timed("the critic"):
            if scales := self._ranks.from_main(catch_up):
                score_scales.load(scales)

    def _counts(self, batch: Batch) -> dict[str, Any]:
        """What the step played, by the table."""
        step = batch.work.step or 0
        table = self.scheduler.table
        searched = table.played([SEARCH], [step - self.config.max_staleness])
        played = total([table.played([TRUNK, TRAINING], [step]), searched])
        counts = {"episodes": played.episodes, "agent_tokens": played.tokens}
        if self.config.max_staleness:
            counts["staleness"] = step - 1 - (batch.guide_step or 0)
        return {**counts, **self.engine.sum_over_ranks(self.scheduler.metrics)}

    def _bank_sample(self, step: int) -> Bank:
        """Stage 1's loss on it is added to the RL loss."""
        if not self.config.imitation_weight:
            return []

        def draw() -> Bank:
            bank = self.recollection.winning_hints() if self.recollection else self.bank
            rng = random.Random(derive_seed(self.scheduler.seed, "replay", step))
            return rng.sample(bank, min(self.config.tasks_per_step, len(bank)))

        return self._ranks.from_main(draw) if self._recollects else draw()

    def _encoded(self, entries: Bank) -> PromptHintPairs:
        guide = self.guide
        with self.engine.gathered_weights() if guide.vision else nullcontext():
            prompts = [guide.encode(entry.task, entry.observation, entry.screenshot) for entry in entries]
        hints = [guide.prompt.encode_hint(guide.tokenizer, entry.hint) for entry in entries]
        return list(zip(prompts, hints, strict=True))

    def _calibrate_decision_head(self) -> None:
        # Raw hidden states are so large and so alike that a head on them saturates within a few steps.
        task_ids = self.steps.draw_tasks(CALIBRATION_TASKS, self.scheduler.seed)
        self.guide.head.calibrate(self.experience.features(task_ids))


def new_task_sampler(config: AlgoConfig) -> TaskSampler | None:
    """The user's own, if `algo.task_sampler` names one."""
    if not config.task_sampler:
        return None
    task_sampler = build("algo.task_sampler", config.task_sampler)
    require(isinstance(task_sampler, TaskSampler), "algo.task_sampler must subclass mempi_train.TaskSampler")
    return task_sampler


def new_proposers(config: AlgoConfig) -> dict[str, Proposer]:
    """The user's own, by name."""
    proposers = {name: build(f"algo.proposers.{name}", node) for name, node in config.proposers.items()}
    for name, proposer in proposers.items():
        require(hasattr(proposer, "propose"), f"algo.proposers.{name} is not a proposer: it has no propose method")
    return proposers
