"""The RL trainer: Stage 2's loop. Every rank runs it.

    draw tasks -> propose hints -> the table -> play -> the table -> groups -> advantages -> update

Each task gives a group of branches, which are episodes with a sampled hint or with none. Δ is what abstaining earned
minus what speaking did, so the Δ gate trains a group's hints only where Δ < 0.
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
from mempi_configs.schema import AlgoConfig, SamplerConfig
from mempi_train.algorithms.base import new_algorithm
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.abstain_estimates import AbstainEstimates
from mempi_train.rl.allowance import Allowance, StageTwoPlan, validation_cost
from mempi_train.rl.checkpoints import Checkpoints
from mempi_train.rl.discoveries import Discoveries
from mempi_train.rl.experience import Experience
from mempi_train.rl.groups import Group
from mempi_train.rl.history import History
from mempi_train.rl.metrics import group_metrics, search_metrics
from mempi_train.rl.proposers import BeamSearch, Proposer
from mempi_train.rl.ranks import Ranks
from mempi_train.rl.rewarding import rescale, waive_length_penalty
from mempi_train.rl.state import TrainerState
from mempi_train.rl.steps import Steps
from mempi_train.rl.task_sampler import FailureFocus, TaskSampler
from mempi_train.rl.update import Updater
from mempi_train.rl.validation import validation_tasks
from mempi_train.rl.validator import Validator
from mempi_train.rl.vllm_sampler import VllmSampler

log = logging.getLogger(__name__)

CALIBRATION_TASKS = 32


class RlTrainer:
    """Trains the guide in place. `bank` is for SFT replay and for the default task sampler, and may be empty."""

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

        self.algorithm = new_algorithm(config)
        self.updater = Updater(guide, config, process_group, self.algorithm)
        self.engine = self.updater.engine
        self.state = TrainerState(
            checkpoints,
            self.engine,
            self.algorithm,
            new_task_sampler(config) or FailureFocus(training_shares(scheduler.suite), bank, config.focus),
            AbstainEstimates(training_tasks, config.abstain_period),
            score_scales,
            Discoveries(),
        )

        self.interruptions = Interruptions(process_group.world, self.state.save)
        ranks = Ranks(self.engine, process_group, self.interruptions)
        vllm = VllmSampler(self.engine, config, sampler) if sampler.engine == "vllm" else None
        guide_name = f"guide {plan.retrainings}"
        self.experience = Experience(guide, scheduler, self.reward, ranks, vllm, config.max_staleness > 0, guide_name)
        self.history = self.algorithm.history = History(self.experience, ranks, config, self._waived)
        self.algorithm.setup(config, guide.head)
        self.state.task_sampler.setup(training_tasks, self.history)

        validated_tasks = validation_tasks(scheduler.suite, plan.validation_tasks)
        cost = validation_cost(len(validated_tasks), scheduler.rollout.asks_during_episode)
        allowance = Allowance(scheduler.ledger, ranks, config, cost)
        self.steps = Steps(self.experience, self.state, self._proposers(), plan, allowance)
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
        config = self.config
        state = self.state
        batch, groups, searched_earlier = self.steps.take(step)
        self.history.step = step

        if self._scales_to_widen:
            rescale(groups, self.reward, self._scales_to_widen)
        groups = self._waived(state.abstain_estimates.apply(groups))
        if config.self_imitation_weight:
            state.discoveries.observe([*self._waived(searched_earlier), *groups])

        with timed("Stage 2 updates"):
            trained_on = self.algorithm.advantages(list(groups))  # Δ, the gate, and the branches' advantages
            from_bank = self._encoded(self._bank_sample(step))
            discovered = self._encoded(state.discoveries.draw(config.tasks_per_step))
            losses = self.updater.update(trained_on, from_bank, self._rate_share(batch), discovered)  # its loss
            self.algorithm.after_update(trained_on, step)  # GRPO refits the decision head here, and PPO its critic
        state.task_sampler.observe(groups)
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
            self.steps.propose_ahead()
            if progress.step < self.steps.last_step:  # or the budget has just ended it
                record = self.step(progress.step + 1)
                metrics.log("reinforce", progress.step + 1, {**record, "seconds": time.monotonic() - started})
                progress.step += 1
                progress_bar.advance(note=f"reward {record['reward'] or 0:.2f}")
            self._validate_and_save(metrics, save_is_due=progress.step % self.config.save_every == 0)

    def _validate_and_save(self, metrics: MetricsLog, save_is_due: bool) -> None:
        is_last_step = self.state.progress.step >= self.steps.last_step
        validates = self.validator.is_due(is_last_step)
        if validates:
            self.validator.start()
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
        if progress.step == 0 and not self.guide.head.weight.any():
            self._calibrate_decision_head()
        metrics.rewind(("reinforce",), progress.step)
        metrics.rewind(("validation",), progress.validated_step)
        self.validator.resume()
        self.steps.resume()

    def _proposers(self) -> dict[str, Proposer]:
        config = self.config
        proposers = new_proposers(config)
        if config.search and config.self_imitation_weight:
            return {"search": BeamSearch(self.state.discoveries.failed), **proposers}
        return proposers

    def _waived(self, groups: list[Group]) -> list[Group]:
        if not self.config.waive_length_on_failure:
            return groups
        return [waive_length_penalty(group, self.reward) for group in groups]

    def _rate_share(self, batch: Batch) -> float:
        """A replayed step was proposed under another budget, so its share of that one says nothing."""
        step = batch.work.step or 0
        return self.config.rate_share(step, batch.budget_share if step > self.plan.replayed_steps else 0.0)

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
        """Stage 1's loss on it is added to the RL loss. A task that has needed a discovery keeps no hint in it."""
        if not self.config.imitation_weight:
            return []
        bank = [entry for entry in self.bank if entry.task_id not in self.state.discoveries.entries]
        rng = random.Random(derive_seed(self.scheduler.seed, "replay", step))
        return rng.sample(bank, min(self.config.tasks_per_step, len(bank)))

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
