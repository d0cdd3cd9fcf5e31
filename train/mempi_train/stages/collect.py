"""Before Stage 1: the agent explores the training tasks, and a hinter turns its episodes into a bank."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from mempi.agents.checks import ReferenceAgent
from mempi.bank.bank import build_bank, trajectory_id
from mempi.bank.exploration import explore
from mempi.bank.hinters.quoting import QuotingHinter
from mempi.bank.secrets import shared_secrets
from mempi.episodes.records import COLLECTION, Work
from mempi.episodes.table import EpisodeTable
from mempi.errors import MempiError
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.mixture import route
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.suite import BaseSuite
from mempi.runtime.stage_cache import shared_stage, taking_turns
from mempi.types import Bank, Episode, Hinter, Request
from mempi.utils.hooks import provides
from mempi.utils.seeding import digest
from mempi_configs.keys import bank_key, identity
from mempi_configs.schema import TrainConfig
from mempi_train.planning.planner import RunPlan
from mempi_train.stages.collect_diagnosis import advice_to_go_on, explain_empty_bank, hinter_cannot_read
from mempi_train.stages.hint_writing import save_stage, spends_from_cap, write_hints

log = logging.getLogger(__name__)


def explored_tasks(config: TrainConfig, suite: BaseSuite) -> list[str]:
    """The training tasks that the agent plays. The others have their own solutions played, which costs no episode."""

    def has_reference(task_id: str) -> bool:
        part, _ = route(suite, task_id)
        source = config.collect.source or part.collect_source
        return source == "reference" or (source == "auto" and provides(part, "solution"))

    return [task_id for task_id in suite.task_ids("train") if not has_reference(task_id)]


@dataclass
class Collection:
    """Its episodes are also kept in `stage_dir`, so a run with another hinter, more tries or more tasks reuses them."""

    config: TrainConfig
    scheduler: Scheduler
    hinter: Hinter
    plan: RunPlan

    def __post_init__(self) -> None:
        self.was_cut_short = False  # by the budget

    def make_stage(self, sources: Mapping[str, str]) -> Path:
        """Returns the shared stage's folder, with the bank and the trajectories behind it."""
        config = self.config
        task_ids = self.scheduler.suite.task_ids("train")
        log.info("collecting trajectories on %d training tasks", len(task_ids))
        explored = self.explore(task_ids)
        self.scheduler.table.secrets.update(shared_secrets(explored))  # those of the other ranks' episodes too
        played: list[object] = [task_ids, [(trajectory_id(episode), episode.merit) for episode in explored]]
        if spends_from_cap(self.hinter):
            played.append(astuple(config.spending))

        def make(folder: Path) -> None:
            episodes = [*explored, *self.solutions(task_ids)]
            bank = self.hints(episodes) or self._hints_of_best_scores(episodes)
            if not bank and not (config.logs or config.bank):
                self._replies_file.unlink(missing_ok=True)
                raise MempiError(explain_empty_bank(episodes, self.hinter))
            save_stage(folder, episodes, self._with_screenshots(bank))

        return shared_stage(config.stage_dir, "bank", bank_key(config, sources, played), make)

    def explore(self, task_ids: Sequence[str]) -> list[Episode]:
        """The agent's tries at those of the tasks that it is to explore, as far as the plan pays for them."""
        scheduler = self.scheduler
        options = self.config.collect
        to_explore = set(explored_tasks(self.config, scheduler.suite))
        task_ids = [task_id for task_id in task_ids if task_id in to_explore]
        if not task_ids:
            return []
        shared = Path(self.config.stage_dir, f"episodes-{scheduler.ledger.world.key}")
        shared.parent.mkdir(parents=True, exist_ok=True)
        paid_before = scheduler.table.paid_count
        episodes: list[Episode] = []
        tries: list[list[Episode]] = [[] for _ in range(options.tries)]
        allowance = partial(self._allowance, episodes)
        with (
            taking_turns(shared.with_name(f".{shared.name}.lock"), "collecting episodes"),
            scheduler.working_on(Work(COLLECTION), shared_table=EpisodeTable(shared)),
        ):
            for batch in self._batches(task_ids):
                rounds = explore(scheduler, batch, options.tries, options.temperature, self.config.seed, allowance)
                for attempt, one_try in enumerate(rounds):
                    episodes += one_try
                    tries[attempt] += one_try
                    if hinter_cannot_read(episodes, self.hinter):
                        return episodes
        reused = len(episodes) - (scheduler.table.paid_count - paid_before)
        if reused > 0:
            log.info("collection: reusing %d of %d episodes that were played before", reused, len(episodes))
        self.was_cut_short = allowance() < 1
        if self.was_cut_short:
            log.info("the budget ends the collection, after %d episodes", len(episodes))
        elif not self._is_followed_by_hindsight and (advice := advice_to_go_on(tries)):
            log.info("%s", advice)
        return episodes

    def solutions(self, task_ids: Sequence[str]) -> list[Episode]:
        """The other tasks' own solutions."""
        config = self.config
        suite = self.scheduler.suite
        explored = set(explored_tasks(config, suite))
        requests = [Request(task_id) for task_id in task_ids if task_id not in explored]
        if not requests:
            return []
        # Not the agent's step limit, which must not cut a solution.
        limits = {name: getattr(config.rollout, name) for name in ("batch_size", "retries", "max_fault_share")}
        with closing(gym_scheduler(suite, ReferenceAgent(suite), config.seed, **limits)) as solver:
            return solver.play(requests, "playing solutions")

    def hints(self, episodes: Sequence[Episode]) -> Bank:
        """An endpoint's replies are kept, so a hinter is paid only for the tasks whose episodes are new."""
        with self.scheduler.replies.kept_in(self._replies_file, keep=True):
            return write_hints(episodes, self.hinter, self.scheduler.ledger.budget)

    def _hints_of_best_scores(self, episodes: Sequence[Episode]) -> Bank:
        """Where tasks have only a score and none is ever solved, the quoting hinter quotes the better episodes."""
        sound = [episode for episode in episodes if not episode.fault]
        if type(self.hinter) is not QuotingHinter or not sound:
            return []
        mean_score = fmean(episode.score for episode in sound)
        lowest_score = min(episode.score for episode in sound)
        better = [episode for episode in sound if episode.score > max(mean_score, lowest_score)]
        return build_bank(better, self.hinter.with_partial())

    @property
    def _is_followed_by_hindsight(self) -> bool:
        algo = self.config.algo
        return algo.learns_from_table and algo.hindsight and bool(algo.steps) and not self.config.stop_after

    @property
    def _replies_file(self) -> Path:
        hinter = identity({"hinter": self.config.hinter})
        return Path(self.config.stage_dir, f".hints-{digest(self.scheduler.ledger.world.key, hinter)[:12]}")

    def _batches(self, task_ids: list[str]) -> list[list[str]]:
        """Under a limit, a few tasks at a time, in a fixed arbitrary order that begins with the added ones."""
        size = self.plan.collection_batch
        if size is None:
            return [task_ids]
        added = set(self.plan.added_tasks)
        ordered = sorted(task_ids, key=lambda task_id: (task_id not in added, digest(task_id)))
        return [ordered[first : first + size] for first in range(0, len(ordered), size)]

    def _allowance(self, episodes: Sequence[Episode]) -> float:
        """How many new episodes may follow these. Until one has scored, Stage 2 would have nothing to start from."""
        limit = self.plan.collection_limit
        if limit is None or not any(episode.success or episode.score for episode in episodes):
            return self.scheduler.ledger.budget.spare
        collected = self.scheduler.table.played([COLLECTION]).episodes
        return min(limit - collected, self.scheduler.ledger.budget.spare)

    def _with_screenshots(self, bank: Bank) -> Bank:
        if not self.config.guide.prompt.screenshot:
            return bank
        starts = self.scheduler.contexts([entry.task_id for entry in bank])
        screenshots = {start.task.id: start.screenshot for start in starts}
        return [replace(entry, screenshot=screenshots.get(entry.task_id)) for entry in bank]
