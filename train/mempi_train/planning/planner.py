"""What a command is to do in its folder, given what has been paid for there and what the budget has left.

A higher budget lets Stage 2 go on. Added tasks, or a budget that now pays for more collection or validation, have the
guide trained anew, on the episodes in the table and on what is new. No episode is paid for twice either way.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import Literal

from mempi.episodes.records import COLLECTION, COMPARISON, STAGE_TWO, VALIDATION, Work
from mempi.errors import require
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.run_folder import BANK, existing
from mempi.types import SPLITS, Memory, Request
from mempi.utils.seeding import digest
from mempi_configs.schema import TrainConfig
from mempi_eval.episode_needs import episodes_to_test, memories_changed_by
from mempi_train.planning.shares import Needs, allowed_steps, is_of_use, least_useful, needs_of, share, too_small
from mempi_train.rl.allowance import StageTwoPlan
from mempi_train.rl.checkpoints import Checkpoints
from mempi_train.rl.validation import validation_tasks

log = logging.getLogger(__name__)

PROBE_TASKS = 4  # played first under a cap on tokens or cost, to see what an episode uses
WITHOUT_LEARNING = ("none", "retry")  # their episodes stand, whatever becomes of the bank and the guide

Action = Literal["go on", "extend", "retrain"]


@dataclass(frozen=True)
class RunPlan:
    """What a folder keeps of its plan, so that a resumed run plays what an undisturbed one would."""

    caps: list[float | None] = field(default_factory=lambda: [None, None, None])  # `spending`, in its order
    stop_after: str | None = None  # the stages after it were not planned for
    collection_limit: int | None = None  # of the folder's collection episodes; None: no limit
    collection_batch: int | None = None  # tasks that are explored together under that limit
    validation_tasks: int | None = None  # None: all
    is_cut_short: bool = False  # a higher budget would pay for more collection or validation
    retrainings: int = 0
    replayed_steps: int = 0
    added_tasks: list[str] = field(default_factory=list)
    catch_up_steps: int = 0


@dataclass
class Planner:
    """`scheduler` has the folder's table and budget. `collects` says whether the run's bank needs the agent."""

    config: TrainConfig
    folder: Path
    scheduler: Scheduler
    memories: Mapping[str, Memory]
    collects: bool

    def decide(
        self,
        earlier: RunPlan | None,
        added: Mapping[str, list[str]],
        has_more_steps: bool,
        comparison_changes: Sequence[str],
    ) -> tuple[RunPlan, Action]:
        """The plan, and what becomes of the folder's work. Refuses a budget that is too small, before it is touched.

        `added` has each split's new tasks, and `comparison_changes` the options of the comparison that have changed.
        """
        is_trained = (self.folder / "guide").exists()
        self._refuse_overspent(earlier)
        if earlier and not is_trained:
            self._refuse_forgotten_caps(earlier)
        has_same_terms = bool(
            earlier
            and (earlier.caps, earlier.stop_after) == (self._caps, self.config.stop_after)
            and not (comparison_changes or any(added.values()))
        )
        earlier = earlier or RunPlan()
        if not existing(self.folder, (BANK, "distilled", "checkpoints", "guide")):
            return (earlier if has_same_terms else self._new_plan(earlier)), "go on"

        if added.get("train") or added.get("validation"):
            return self._new_plan(self._retraining(earlier, added.get("train", []))), "retrain"
        is_raised = self._is_raised(earlier, is_trained) and not (self.config.stop_after and is_trained)
        if is_raised and earlier.is_cut_short and self._is_of_use(self._needs(self.collects)):
            return self._new_plan(self._retraining(earlier, [])), "retrain"
        if not is_trained:
            return (earlier if has_same_terms else self._plan_for_the_rest(earlier)), "go on"

        for_more_steps = self._needs(collects=False)
        if has_more_steps or (is_raised and self._has_steps_left(earlier) and self._is_of_use(for_more_steps)):
            self._require(for_more_steps)
            return replace(earlier, caps=self._caps), "extend"
        if earlier.caps != self._caps and math.isfinite(self._left):
            log.info(
                "the guide stays as it is. To train on, raise algo.steps, or the budget by a step and a comparison"
            )
        if comparison_changes or any(added.values()):
            self._require_for_comparison(comparison_changes, len(added.get(self.config.split, ())))
        return earlier, "go on"

    def kept_from_collection(self) -> int:
        """The episodes that collection and its hinter must leave."""
        if (self.folder / "guide").exists():  # the bank is for the baselines alone
            return self._needs(collects=False).comparison
        return least_useful(self.config, self._needs(collects=False))

    def stage_two(self, plan: RunPlan) -> StageTwoPlan:
        """Call it when Stage 2 begins or resumes. Its answer is the same both times."""
        table = self.scheduler.table
        budget = self.scheduler.ledger.budget
        needs = self._needs(collects=False)
        kept_back = needs.comparison
        if self.collects and not (self.folder / BANK).exists():  # the baselines will need one
            to_collect = self._needs(collects=True).collection
            if plan.collection_limit is not None:
                to_collect = max(plan.collection_limit - self._collected, 0)
            kept_back += to_collect
        if needs.controls and math.isfinite(budget.left):
            for_all = budget.left + table.played(STAGE_TWO).episodes - kept_back
            kept_back += math.ceil(max(for_all, 0) * needs.controls / (1 + needs.controls))
        return StageTwoPlan(
            last_step=self.last_step(plan),
            kept_back=kept_back,
            caps=plan.caps,
            validation_tasks=plan.validation_tasks,
            retrainings=plan.retrainings,
            replayed_steps=plan.replayed_steps,
            added_tasks=plan.added_tasks,
            catch_up_steps=plan.catch_up_steps,
        )

    def last_step(self, plan: RunPlan) -> int:
        """Stage 2 takes every step that has been paid for, and those that the added tasks are owed."""
        paid_steps = self.scheduler.table.last_step()
        allowed = allowed_steps(self.config, len(self.scheduler.suite.task_ids("train")))
        return max(allowed, plan.replayed_steps + plan.catch_up_steps, paid_steps)

    @property
    def _caps(self) -> list[float | None]:
        return list(astuple(self.config.spending))

    @property
    def _left(self) -> float:
        return self.scheduler.ledger.budget.left

    @property
    def _collected(self) -> int:
        return self.scheduler.table.played([COLLECTION]).episodes

    def _new_plan(self, lineage: RunPlan) -> RunPlan:
        unlimited = replace(
            lineage,
            caps=self._caps,
            stop_after=self.config.stop_after,
            collection_limit=None,
            collection_batch=None,
            validation_tasks=None,
            is_cut_short=False,
        )
        self._probe()
        if math.isinf(self._left):
            return unlimited
        needs = self._needs(self.collects)
        self._require(needs)
        shares = share(self.config, needs, int(self._left))
        plan = unlimited
        if shares.validation_tasks < needs.validation_tasks:
            plan = replace(plan, validation_tasks=shares.validation_tasks, is_cut_short=True)
        if shares.collection < needs.collection:
            # So that a task's later tries, which find what is worth a hint, are not crowded out by first ones.
            tasks_at_once = max(shares.collection // 4, PROBE_TASKS)
            plan = replace(plan, collection_limit=self._collected + shares.collection, collection_batch=tasks_at_once)
        return plan

    def _plan_for_the_rest(self, earlier: RunPlan) -> RunPlan:
        """For an unfinished run whose budget, last stage or comparison has changed."""
        plan = replace(earlier, caps=self._caps, stop_after=self.config.stop_after)
        if math.isinf(self._left) or self.config.stop_after:
            return plan
        if (self.folder / "checkpoints").exists():  # its validation tasks are settled
            needs = self._needs(collects=False)
            to_finish = needs.comparison + (earlier.validation_tasks or needs.validation_tasks)
            if to_finish > self._left:
                raise too_small(self.config, int(self._left), to_finish, needs.comparison, self.scheduler.table.size)
            return plan
        if not (self.folder / BANK).exists():
            return self._new_plan(earlier)
        needs = self._needs(collects=False)
        self._require(needs)
        validated = share(self.config, needs, int(self._left)).validation_tasks
        if validated < needs.validation_tasks:
            return replace(plan, validation_tasks=validated, is_cut_short=True)
        return replace(plan, validation_tasks=None)

    def _retraining(self, earlier: RunPlan, added_tasks: list[str]) -> RunPlan:
        """The added tasks get as many steps, for their number, as the others have had."""
        replayed_steps = self.scheduler.table.last_step()
        earlier_tasks = len(self.scheduler.suite.task_ids("train")) - len(added_tasks)
        catch_up_steps = min(math.ceil(replayed_steps * len(added_tasks) / max(earlier_tasks, 1)), replayed_steps)
        return replace(
            earlier,
            retrainings=earlier.retrainings + 1,
            replayed_steps=replayed_steps,
            added_tasks=added_tasks,
            catch_up_steps=catch_up_steps,
        )

    def _needs(self, collects: bool) -> Needs:
        suite = self.scheduler.suite
        sizes = {split: len(suite.task_ids(split)) for split in SPLITS}
        paid = sum(min(self._compared(name), self._to_test(name)) for name in WITHOUT_LEARNING if name in self.memories)
        needs = needs_of(self.config, sizes, self.memories, collects, paid)
        return replace(needs, collection=max(needs.collection - self._collected, 0))

    def _compared(self, memory: str) -> int:
        return self.scheduler.table.played([COMPARISON], memory=memory).episodes

    def _to_test(self, memory: str) -> int:
        tasks = len(self.scheduler.suite.task_ids(self.config.split))
        return episodes_to_test(self.config.compare, memory, tasks)

    def _is_of_use(self, needs: Needs) -> bool:
        return math.isinf(self._left) or is_of_use(self.config, needs, int(self._left))

    def _require(self, needs: Needs) -> None:
        if not self._is_of_use(needs):
            least = least_useful(self.config, needs)
            raise too_small(self.config, int(self._left), least, needs.comparison, self.scheduler.table.size)
        self._say(needs)

    def _say(self, needs: Needs) -> None:
        if math.isfinite(self._left):
            shares = share(self.config, needs, int(self._left))
            log.info("the budget has %s episodes: %s", f"{int(self._left):,}", shares.describe())

    def _require_for_comparison(self, changed_options: Sequence[str], added_test_tasks: int) -> None:
        """The guide stays as it is, so only added or changed memories and added test tasks are to be played."""
        if math.isinf(self._left) or self.config.stop_after:
            return
        table = self.scheduler.table
        sizes = {split: len(self.scheduler.suite.task_ids(split)) for split in SPLITS}
        compared = table.memories_compared() - memories_changed_by(changed_options, self.memories)
        new_memories = {name: memory for name, memory in self.memories.items() if name not in compared}
        needs = needs_of(self.config, sizes, new_memories, collects=False)
        needed = needs.comparison + needs.controls * table.played(STAGE_TWO).episodes
        for name in compared & set(self.memories):
            needed += episodes_to_test(self.config.compare, name, added_test_tasks)
        if needed > self._left:
            raise too_small(self.config, int(self._left), needed, needed, table.size)

    def _is_raised(self, earlier: RunPlan, is_trained: bool) -> bool:
        """A finished run's budget is raised only by a higher cap, or a command that only compares would train on."""
        for before, now in zip(earlier.caps, self._caps, strict=True):
            is_lifted = now is None and not is_trained
            if before is not None and (is_lifted or (now is not None and now > before)):
                return True
        return False

    def _has_steps_left(self, plan: RunPlan) -> bool:
        latest = Checkpoints(self.folder / "checkpoints").latest()
        return latest is not None and self.last_step(plan) > latest.step

    def _refuse_overspent(self, earlier: RunPlan | None) -> None:
        spent = self.scheduler.table.size
        cap = self.config.spending.max_episodes
        is_new_cap = earlier is None or earlier.caps[0] != cap
        require(
            cap is None or spent <= cap or not is_new_cap,
            f"{self.folder} has paid for {spent:,} episodes, which is over spending.max_episodes={cap}. "
            "Choose another output_dir for a run with that budget",
        )

    def _refuse_forgotten_caps(self, earlier: RunPlan) -> None:
        for (name, cap), before in zip(asdict(self.config.spending).items(), earlier.caps, strict=True):
            option = f"spending.{name}"
            require(
                before is None or cap is not None or self.config.gives(option),
                f"the unfinished run in {self.folder} began with {option}={before}. "
                f"Give that or a higher cap again, or {option}=null for none",
            )

    def _probe(self) -> None:
        """Plays a few episodes that the run will need anyway, if nothing else tells what one costs."""
        scheduler = self.scheduler
        spending = self.config.spending
        if not (spending.max_cost or spending.max_tokens) or scheduler.table.paid_count:
            return
        if self.collects:
            work = Work(COLLECTION)
            task_ids = sorted(scheduler.suite.task_ids("train"), key=digest)[:PROBE_TASKS]
        else:
            work = Work(VALIDATION, 0)
            task_ids = validation_tasks(scheduler.suite, PROBE_TASKS)
        with scheduler.working_on(work):
            scheduler.play([Request(task_id) for task_id in task_ids], "seeing what an episode costs")
