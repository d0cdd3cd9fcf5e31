"""Stage 2 with `algo.max_staleness` above 0: later steps' episodes are played while earlier ones end and train.

The schedule is fixed, and does not depend on which episode ends first. After update s the guide writes the hints of
step s + 1 + max_staleness, and every step waits for all its own episodes. So no group is dropped for being slow, and a
resumed run equals an undisturbed one.
"""

import random
from pathlib import Path
from typing import Any

from mempi.runtime.metrics import MetricsLog
from mempi.utils.seeding import derive_seed
from mempi_train.rl.groups import Group
from mempi_train.rl.in_flight import GROUPS, VALIDATION, Batch
from mempi_train.rl.pipelined_experience import PipelinedExperience
from mempi_train.rl.trainer import RlTrainer
from mempi_train.rl.validation import Validation, at_best_threshold


class PipelinedTrainer(RlTrainer):
    """A validation is played in the pipeline too, and its step's checkpoint is kept until the result is in."""

    collector = PipelinedExperience
    experience: PipelinedExperience

    def train(self, metrics: MetricsLog) -> Path:
        with self.experience.playing():
            return super().train(metrics)

    def step(self, step: int) -> dict[str, Any]:
        batch = self._batch(GROUPS, step)
        assert batch
        record = super().step(step)
        self.state.in_flight.remove(batch)
        return {**record, "staleness": step - 1 - batch.sampled_after}

    def _resume(self, metrics: MetricsLog) -> None:
        super()._resume(metrics)
        for batch in self.state.in_flight:
            self.experience.start(batch)

    def _between_steps(self, metrics: MetricsLog, save_is_due: bool) -> None:
        config = self.config
        progress = self.state.progress
        now = progress.step
        for step in range(now + 1, min(now + 1 + config.max_staleness, config.steps) + 1):
            if not self._batch(GROUPS, step):
                tasks = self.curriculum.draw(config.tasks_per_step, derive_seed(self.scheduler.seed, "tasks", step))
                skip_abstain = self.abstain_estimates.skippable(tasks)
                self._start(GROUPS, step, self.experience.plan_step(tasks, self.algorithm, skip_abstain, step))
        if self._validation_is_due and now not in progress.being_validated:
            self._start(VALIDATION, now, self.experience.plan_validation())
            progress.being_validated.append(now)
            self._save()
        elif save_is_due:
            self._save()
        # A validation is queued behind step s + 1 + max_staleness, so it has little left to play once that is over.
        due = [step for step in progress.being_validated if step + config.max_staleness < now or now == config.steps]
        for step in due:
            self._finish_validation(step, metrics)
        if due and now == config.steps:
            self._save()

    def _groups(self, step: int, rng: random.Random) -> list[Group]:
        batch = self._batch(GROUPS, step)
        assert batch
        return self.experience.finish(batch, self.config.temperature)

    def _batch(self, kind: str, step: int) -> Batch | None:
        return next((batch for batch in self.state.in_flight if (batch.kind, batch.step) == (kind, step)), None)

    def _start(self, kind: str, step: int, records: list[dict[str, Any]]) -> None:
        batch = Batch(kind, step, self.state.progress.step, records, self.config.share_repeats)
        self.state.in_flight.append(batch)
        self.experience.start(batch)

    def _finish_validation(self, step: int, metrics: MetricsLog) -> None:
        batch = self._batch(VALIDATION, step)
        assert batch
        groups = self.experience.finish(batch)
        found = at_best_threshold(groups, self.reward, self._scales_to_widen, self.config.hint_price)
        metrics.log("validation", step, self._note_validation(step, found))
        self.state.progress.being_validated.remove(step)
        self.state.in_flight.remove(batch)

    def _can_export(self, step: int, found: Validation) -> bool:
        world = self.engine.world
        is_sound = world.is_main and self.state.checkpoints.set_threshold(step, found.threshold)
        return world.all_gather(is_sound)[0]
