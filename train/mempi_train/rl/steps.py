"""The episodes of Stage 2's steps: which are proposed when, and how they come back as groups.

The schedule is fixed, and does not depend on which episode ends first. After update s the guide writes the hints of
step s + 1 + `algo.max_staleness`, and every step waits for all its own episodes. So no group is dropped for being slow,
and a resumed run equals an undisturbed one. Without staleness, the queue holds one step at a time.
"""

import logging
import math
import random
from collections.abc import Callable, Sequence
from functools import partial

from mempi.episodes.records import CRITIC, SEARCH, TRAINING, Batch, Work
from mempi.errors import require
from mempi.utils.seeding import derive_seed
from mempi_train.rl.allowance import MIN_STEP_SHARE, Allowance, StageTwoPlan, affordable, smallest_step
from mempi_train.rl.batches import has_same_hints, proposals_of
from mempi_train.rl.experience import Experience, with_searched
from mempi_train.rl.groups import Group, Plan
from mempi_train.rl.proposers import Proposer
from mempi_train.rl.state import TrainerState

log = logging.getLogger(__name__)


class Steps:
    """All ranks call each method together. A batch that the table already has is never proposed anew.

    `choose` is the default learner's choice of what to play, given the guide's own hints and the step. Without it, they
    are all played.
    """

    def __init__(
        self,
        experience: Experience,
        state: TrainerState,
        proposers: dict[str, Proposer],
        plan: StageTwoPlan,
        allowance: Allowance,
        choose: Callable[[Plan, int], Plan] | None,
    ) -> None:
        self._experience = experience
        self._queue = experience.queue
        self._table = experience.scheduler.table
        self._state = state
        self._config = state.algorithm.config
        self._lag = self._config.max_staleness
        self._proposers = proposers
        self._plan = plan
        self._allowance = allowance
        self._choose = choose
        self._training_tasks = set(experience.scheduler.suite.task_ids("train"))
        self._fresh_plans: dict[int, Plan] = {}  # by step: what the guide sampled just now, with its hidden states

    @property
    def last_step(self) -> int:
        """As far as it is known yet."""
        progress = self._state.progress
        return self._plan.last_step if progress.budget_ended_at is None else progress.budget_ended_at

    def resume(self) -> None:
        """Queues the searches that were under way at the checkpoint. `propose_ahead` does so for the steps."""
        now = self._state.progress.step
        for step in range(now - self._lag + 1, now + 1):
            if search := self._table.guide_batch(Work(SEARCH, step)):
                self._queue.start(search)

    def propose_ahead(self) -> None:
        """Queues the next step, and in a pipeline those after it. If the budget has no room, Stage 2 ends before."""
        progress = self._state.progress
        for step in range(progress.step + 1, min(progress.step + 1 + self._lag, self.last_step) + 1):
            if Work(TRAINING, step) in self._queue:
                continue
            batch = self._recorded(step) or self._propose(step)
            if batch is None:
                log.info("the budget ends Stage 2 after step %d", step - 1)
                progress.budget_ended_at = step - 1
                return
            self._queue.start(batch)

    def take(self, step: int) -> tuple[Batch, list[Group], list[Group]]:
        """Waits for the step. Returns its batch, its groups, and any earlier groups whose search has only now ended."""
        config = self._config
        batch = self._queue.wait(Work(TRAINING, step))
        fresh_plan = self._fresh_plans.pop(step, None)
        if self._choose and not self._proposers:  # the default learner reads no probabilities or hidden states
            groups = self._experience.groups(batch, config.share_repeats)
        else:
            groups = self._experience.groups(batch, config.share_repeats, fresh_plan, config.temperature)
        self._start_search(step, groups)

        search = Work(SEARCH, step - self._lag)
        if search not in self._queue:
            return batch, groups, []
        searched = self._experience.groups(self._queue.wait(search), share_repeats=False)
        if not self._lag:
            return batch, with_searched(groups, searched), []
        earlier_batch = self._table.guide_batch(Work(TRAINING, search.step))
        assert earlier_batch
        earlier = with_searched(self._experience.groups(earlier_batch, config.share_repeats), searched)
        return batch, groups, [group for group in earlier if group.searched]

    def draw_tasks(self, count: int, seed: int) -> list[str]:
        """From the task sampler, which may not reach beyond the training tasks."""
        task_ids = list(self._state.task_sampler.draw(count, seed))
        strangers = [task_id for task_id in task_ids if task_id not in self._training_tasks]
        require(not strangers, f"the task sampler drew {strangers[:3]}, and may draw only the ids of training tasks")
        return task_ids

    def _recorded(self, step: int) -> Batch | None:
        """The step's hints from before a restart. They may have been paid for, so they stand."""
        batch = self._table.guide_batch(Work(TRAINING, step))
        if batch and not (self._lag or self._choose) and step > self._plan.replayed_steps:
            # On a CPU the guide samples them again to the bit, and the update is then that of an undisturbed run.
            plan, proposed = self._sample(step)
            if has_same_hints(batch, proposed.tasks):
                self._fresh_plans[step] = plan
        return batch

    def _propose(self, step: int) -> Batch | None:
        """A new batch, with as many of its tasks as the budget pays for. None if those are too few."""
        now = self._state.progress.step
        asks_later = self._experience.scheduler.rollout.asks_during_episode
        if asks_later and self._allowance.spare(now, step) < smallest_step(self._config, asks_later):
            return None  # the trunks are played before their groups are known
        plan, batch = self._sample(step)
        tasks = affordable(batch.tasks, self._allowance.spare(now, step), self._queue.is_owed)
        if len(tasks) < math.ceil(MIN_STEP_SHARE * len(batch.tasks)):
            return None
        batch = Batch(batch.work, tuple(tasks), now, self._allowance.share_spent())
        self._queue.record(batch)
        if not self._lag:
            self._fresh_plans[step] = plan
        return batch

    def _sample(self, step: int) -> tuple[Plan, Batch]:
        plan = self._experience.sample(self._tasks_of(step), self._state.algorithm, step)
        work = Work(TRAINING, step)
        key_of = partial(self._experience.episode_key, work)
        if self._choose:
            plan = self._choose(plan, step)
            return plan, Batch(work, proposals_of(plan, key_of, share_repeats=True, is_sampled=False, proposer=CRITIC))
        return plan, Batch(work, proposals_of(plan, key_of, self._config.share_repeats, is_sampled=True))

    def _tasks_of(self, step: int) -> Sequence[str]:
        count = self._config.tasks_per_step
        seed = derive_seed(self._experience.scheduler.seed, "tasks", step)
        if self._plan.is_catching_up(step):
            added = self._plan.added_tasks
            return random.Random(seed).sample(added, min(count, len(added)))
        return self.draw_tasks(count, seed)

    def _start_search(self, step: int, groups: Sequence[Group]) -> None:
        """Has the proposers add hints to the step's groups, unless Stage 2 would end before those came back."""
        work = Work(SEARCH, step)
        if step + self._lag > self.last_step:
            return
        batch = self._table.guide_batch(work)
        if batch is None and self._proposers and step > self._plan.replayed_steps:
            proposed = self._experience.further_hints(self._proposers, groups, work)
            spare = self._allowance.spare(step - 1, step + self._lag)
            if tasks := affordable(proposed, spare, self._queue.is_owed):
                batch = Batch(work, tuple(tasks), step - 1)
                self._queue.record(batch)
        if batch:
            self._queue.start(batch)
