"""Stage 2's validations: when each is played, the threshold that it gives its guide, and which guide is the best."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from mempi.episodes.records import TRAINING, VALIDATION, Batch, TaskProposals, Work
from mempi.objective.score_scale import ScoreScales
from mempi.runtime.metrics import MetricsLog
from mempi.runtime.training_record import episodes_paid
from mempi.types import Episode, Reward
from mempi_train.rl.allowance import Allowance, StageTwoPlan, affordable
from mempi_train.rl.batches import plan_of, proposals_of
from mempi_train.rl.experience import Experience
from mempi_train.rl.fork_points import advice
from mempi_train.rl.groups import Group
from mempi_train.rl.ranks import Ranks
from mempi_train.rl.state import TrainerState
from mempi_train.rl.threshold import CLEAR_STANDARD_ERRORS, Trial, trials_of
from mempi_train.rl.validation import Validation, at_best_threshold, with_later_hints

log = logging.getLogger(__name__)

EVIDENCE_STEPS = 10  # whose groups count beside a validation's, when its threshold is chosen


class Validator:
    """In a pipeline a validation is queued like a step, and its checkpoint is kept until the result is in.

    `score_scales` is None for a reward of the user's that does not read them.
    """

    def __init__(
        self,
        experience: Experience,
        ranks: Ranks,
        state: TrainerState,
        reward: Reward,
        score_scales: ScoreScales | None,
        task_ids: Sequence[str],
        plan: StageTwoPlan,
        allowance: Allowance,
    ) -> None:
        self._experience = experience
        self._queue = experience.queue
        self._table = experience.scheduler.table
        self._ranks = ranks
        self._state = state
        self._config = state.algorithm.config
        self._guide = state.engine.guide
        self._reward = reward
        self._score_scales = score_scales
        self._task_ids = task_ids
        self._plan = plan
        self._allowance = allowance

    def resume(self) -> None:
        """Queues the validations that were under way at the checkpoint."""
        for step in self._state.progress.being_validated:
            batch = self._table.guide_batch(Work(VALIDATION, step))
            self._queue.start(batch or Batch(Work(VALIDATION, step), ()))

    def is_due(self, is_last_step: bool) -> bool:
        """Whether the guide is to be validated as it is now. Replayed steps are not, as that would cost episodes."""
        progress = self._state.progress
        if progress.step == progress.validated_step or progress.step in progress.being_validated:
            return False
        replayed_steps = self._plan.replayed_steps
        is_scheduled = progress.step % self._config.validate_every == 0 and progress.step > replayed_steps
        return is_last_step or is_scheduled or progress.step in (0, replayed_steps)

    def start(self, trials: Sequence[Trial] = ()) -> None:
        """Queues each task without a hint and with the greedy one, which gives the outcome at every threshold.

        `trials` are the default learner's evidence on silence.
        """
        progress = self._state.progress
        work = Work(VALIDATION, progress.step)
        plan = self._experience.greedy(self._task_ids)
        tasks = proposals_of(plan, partial(self._experience.episode_key, work), share_repeats=True, is_sampled=False)
        # Some of the tasks would not do, as the steps are compared with each other.
        if len(affordable(tasks, self._allowance.spare(), self._queue.is_owed)) < len(tasks):
            log.warning("the budget has no room to validate step %d, so any that was validated wins", progress.step)
            return
        batch = Batch(work, tasks, progress.step)
        self._queue.record(batch)
        self._queue.start(batch)
        progress.being_validated.append(progress.step)
        if trials:
            progress.trials[str(progress.step)] = [list(trial) for trial in trials]

    def finish_due(self, metrics: MetricsLog, is_last_step: bool) -> bool:
        """Takes in the validations that have had their time, and says whether there were any."""
        progress = self._state.progress
        lag = self._config.max_staleness
        # One that was queued before the step that has just ended has little left to play.
        due = [step for step in progress.being_validated if is_last_step or not lag or step + lag < progress.step]
        for step in due:
            self._finish(step, metrics)
        return bool(due)

    def _finish(self, step: int, metrics: MetricsLog) -> None:
        progress = self._state.progress
        batch = self._queue.wait(Work(VALIDATION, step))
        if not batch.tasks and step != progress.step:  # the table has lost its hints, and its guide is gone
            progress.being_validated.remove(step)
            return
        groups = self._experience.groups(batch, share_repeats=False)
        training = self._training_trials(step)
        validation = at_best_threshold(groups, self._reward, self._score_scales, self._config.hint_price, training)
        if self._experience.scheduler.rollout.asks_during_episode:
            # Those branches got their later hints at the old threshold.
            validation = with_later_hints(validation, self._play_advised(step, validation), self._guide, self._reward)

        self._guide.threshold = validation.threshold
        progress.validated_step = step
        progress.being_validated.remove(step)
        if self._is_best(step, validation) and self._give_threshold(step, validation.threshold):
            if self._config.learns_from_table and sum(self._leads(validation.played, progress.leader)) >= 0:
                progress.leader = dict(validation.played)
            progress.best_step = step
            progress.best_outcome = self._outcome(step, validation)
            progress.best_reward = validation.reward

        log.info("step %d: validation success %.2f, speak rate %.2f", step, validation.success, validation.speak_rate)
        played = self._table.played([VALIDATION], [step])
        counts = {"episodes": played.episodes, "agent_tokens": played.tokens}
        counts["episodes_paid"] = episodes_paid(self._table, step, step - self._config.max_staleness)
        figures = {name: value for name, value in asdict(validation).items() if name != "played"}
        metrics.log("validation", step, {**figures, **counts})

    def _training_trials(self, step: int) -> list[Trial]:
        """The default learner's, or else those of the groups of the steps that led to that guide."""
        if self._config.learns_from_table:
            return [Trial(*trial) for trial in self._state.progress.trials.pop(str(step), ())]
        steps = range(max(step - EVIDENCE_STEPS, 0) + 1, step + 1)
        batches = [self._table.guide_batch(Work(TRAINING, earlier)) for earlier in steps]
        tasks = [task for batch in batches if batch for task in batch.tasks]

        def read_shard(shard: list[TaskProposals]) -> list[Group]:
            return self._experience.read(shard, plan_of(shard), False, temperature=None, counts_faults=False)

        return trials_of(self._ranks.map_shards(read_shard, tasks), self._reward, self._config.hint_price)

    def _play_advised(self, step: int, validation: Validation) -> list[Episode]:
        scheduler = self._experience.scheduler

        def play_shard(task_ids: list[str]) -> list[Episode]:
            with scheduler.working_on(Work(VALIDATION, step), f"{self._experience.guide_name}, at its threshold"):
                contexts = self._experience.contexts(task_ids)
                return scheduler.play_advised(contexts, advice(self._guide, validation.threshold))

        episodes = self._ranks.map_shards(play_shard, self._task_ids)
        self._queue.catch_up()
        return episodes

    def _is_best(self, step: int, validation: Validation) -> bool:
        """The default learner's later guide has learned from all that an earlier one has, and more.

        So it wins unless it is clearly worse than the leader. Under other algorithms, it wins a tie.
        """
        progress = self._state.progress
        if progress.leader:
            leads = self._leads(validation.played, progress.leader)
            return sum(leads) >= -CLEAR_STANDARD_ERRORS * math.hypot(*leads)
        selection_key = [*self._outcome(step, validation), validation.reward]
        return step == 0 or selection_key >= [*progress.best_outcome, progress.best_reward]

    def _leads(self, played: Mapping[str, Any], leader: Mapping[str, Any]) -> list[float]:
        """For each task of both validations, by how much the first's reward is higher, on today's scale."""

        def reward_of(key: str, length_share: float) -> float:
            episode = self._table.episode(key)
            assert episode
            if not self._score_scales:  # a reward of the user's ranks by itself
                return self._reward(episode, length_share)
            return self._reward(episode, 0.0) - self._config.hint_price * length_share

        return [reward_of(*played[task_id]) - reward_of(*leader[task_id]) for task_id in played if task_id in leader]

    def _outcome(self, step: int, validation: Validation) -> list[float]:
        """What ranks the steps before the reward does.

        The default reward's scale may have widened since the best step, so only a reward of the user's ranks by itself.
        """
        ranks_by_outcome = self._score_scales and (step == 0 or self._state.progress.best_outcome)
        if not ranks_by_outcome:
            return []
        return [validation.success - self._config.hint_price * validation.length_share, validation.score]

    def _give_threshold(self, step: int, threshold: float) -> bool:
        """Sees to it that the step's checkpoint has the threshold. False if that checkpoint is damaged."""
        if step == self._state.progress.step:
            return True  # it is saved next
        return self._ranks.from_main(lambda: self._state.checkpoints.set_threshold(step, threshold))
