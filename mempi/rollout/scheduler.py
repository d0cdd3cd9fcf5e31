"""The scheduler turns requests into episodes. It reads those that the table has, and plays and records the others."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mempi.episodes.keys import Replicates
from mempi.episodes.ledger import Ledger, Order
from mempi.episodes.records import COLLECTION, FITTING, GUIDE, NOBODY, VALIDATIONS, Batch, Proposal, TaskProposals, Work
from mempi.episodes.table import EpisodeTable
from mempi.errors import BudgetError
from mempi.rollout.base import Advise, Rollout
from mempi.rollout.faults import as_fault
from mempi.rollout.retrying import Retrier
from mempi.rollout.suite import BaseSuite
from mempi.types import Context, Episode, Request
from mempi.utils.background import in_a_thread
from mempi.utils.seeding import digest
from mempi.utils.spending import SpendingMeter

log = logging.getLogger(__name__)

REPLIES = "replies"  # in the table's folder: what endpoints answered within work that is unfinished


@dataclass
class _Counts:
    wanted: int = 0
    reused: int = 0


class Scheduler:
    """Every episode of a run passes through here. Its `Retrier` decides what becomes of a fault."""

    def __init__(
        self,
        rollout: Rollout,
        seed: int = 0,
        retries: int = 2,
        max_fault_share: float = 0.2,
        meter: SpendingMeter | None = None,
    ) -> None:
        meter = meter or SpendingMeter()
        self.rollout = rollout
        self.seed = seed
        self.retrier = Retrier(retries, max_fault_share)
        self.ledger = Ledger(meter)
        self.replies = meter.journal  # of endpoints
        self._counts = _Counts()
        self._starts: dict[str, Context] = {}

    @property
    def suite(self) -> BaseSuite:
        """The tasks that can be played."""
        return self.rollout.suite

    @property
    def table(self) -> EpisodeTable:
        """Where its episodes are kept."""
        return self.ledger.table

    @property
    def metrics(self) -> dict[str, float]:
        """Counts since this process began."""
        counts = self._counts
        return {"faults": self.retrier.faults, "episodes_wanted": counts.wanted, "episodes_reused": counts.reused}

    def through(self, rollout: Rollout) -> "Scheduler":
        """This scheduler, with its ledger and its counts, on another way to play the very same episodes."""
        other = copy(self)
        other.rollout = rollout
        return other

    def contexts(self, task_ids: Sequence[str]) -> list[Context]:
        """How each task starts. A task that cannot be started is left out, as a fault."""
        new = [task_id for task_id in dict.fromkeys(task_ids) if task_id not in self._starts]
        opened = self.retrier.play(self.rollout, list(map(Request, new)), "opening tasks", only_open=True)
        self._starts |= {
            task_id: start for task_id, start in zip(new, opened, strict=True) if isinstance(start, Context)
        }
        return [self._starts[task_id] for task_id in task_ids if task_id in self._starts]

    @contextmanager
    def working_on(self, work: Work, adviser: str = "", shared_table: EpisodeTable | None = None) -> Iterator[None]:
        """The episodes that `play` is asked for in the block belong to that work.

        If the block is run again, it finds them in the table. It also finds the endpoints' replies within those that
        it had not finished. `adviser` is explained in `Replicates`, and `shared_table` in `Ledger`.
        """
        ledger = self.ledger
        outer = ledger.replicates, ledger.shared_table
        ledger.replicates = Replicates(ledger.world, work, adviser)
        ledger.shared_table = shared_table
        try:
            with self.replies.kept_in(self._replies_file(work)):
                yield
        finally:
            ledger.replicates, ledger.shared_table = outer

    def play(
        self, requests: Sequence[Request], label: str = "episodes", rollout: Rollout | None = None
    ) -> list[Episode]:
        """An episode for each request. `rollout`, from `with_memory`, plays in place of the scheduler's own.

        Raises BudgetError, before any is played, if the budget cannot pay for all.
        """
        rollout = rollout or self.rollout
        ledger = self.ledger
        work = ledger.replicates.work
        keys = [ledger.replicates.next_key(request, rollout, rollout is not self.rollout) for request in requests]
        wanted = dict(zip(keys, requests, strict=True))
        ledger.table.add_batch(_batch_of(work, keys, requests))

        known = {key: episode for key, request in wanted.items() if (episode := ledger.find(key, request, work))}
        owed = {key: request for key, request in wanted.items() if key not in known}
        self._note_reuse(work, label, len(requests), len(owed), rollout)
        self._take_all(len(owed), work)
        episodes = known | self._play(Order(ledger, work, owed), label, rollout, len(known))
        return [episodes[key] for key in keys]

    def affordable(self, requests: Sequence[Request], new_episodes: float) -> list[Request]:
        """Of requests for different tasks, all that this folder has played, and the first `new_episodes` others."""
        chosen = []
        for request in requests:
            is_played = self.table.has(self.ledger.replicates.peek_key(request, self.rollout))
            if is_played or new_episodes >= 1:
                chosen.append(request)
                new_episodes -= not is_played
        return chosen

    def play_advised(self, starts: Sequence[Context], advise: Advise, label: str = "episodes") -> list[Episode]:
        """An episode for each task, with advice at its start and wherever more is due."""
        advised = zip(starts, advise(starts), strict=True)
        requests = [Request(start.task.id, guidance.text or None) for start, guidance in advised]
        return self.play(requests, label, self.rollout.with_memory(advise))

    def play_owed(self, work: Work, requests: Mapping[str, Request], rollout: Rollout) -> None:
        """Plays those of a recorded batch's episodes, by key, that the table lacks and the budget allows."""
        with self.working_on(work):
            order = self._order_owed(work, requests, rollout)
            self._play(order, _label_of(work), rollout, len(requests) - len(order.keys))

    def start_owed(self, work: Work, requests: Mapping[str, Request]) -> "Future[None]":
        """`play_owed` in another thread. The rollout must be a `BackgroundRollout`."""
        order = self._order_owed(work, requests, self.rollout)  # in this thread, so that the budget is up to date

        def play() -> None:
            with self.replies.kept_in_this_context(self._replies_file(work)):
                self._play(order, _label_of(work), self.rollout, len(requests) - len(order.keys))

        return in_a_thread(play)

    def report_fault(self, episode: Episode, cause: str) -> None:
        """Counts an episode that turned out to be of no use after it was played. Too many stop the run."""
        self.retrier.leave_out(as_fault(episode, cause))

    def close(self) -> None:
        """Closes the rollout."""
        self.rollout.close()

    def _play(self, order: Order, label: str, rollout: Rollout, reused: int) -> dict[str, Episode]:
        """Each episode of the order, by key."""
        order.use_replies(self.replies.book)
        bare_rollout = None if rollout is self.rollout else self.rollout
        with closing(order):
            episodes = self.retrier.play(rollout, list(order.requests.values()), label, bare_rollout, reused, order)
        return {key: replace(episode, key=key) for key, episode in zip(order.keys, episodes, strict=True)}

    def _order_owed(self, work: Work, requests: Mapping[str, Request], rollout: Rollout) -> Order:
        owed = [key for key in requests if not self.table.has(key)]
        self._note_reuse(work, _label_of(work), len(requests), len(owed), rollout)
        affordable = owed[: self.ledger.budget.take(len(owed))]
        return Order(self.ledger, work, {key: requests[key] for key in affordable})

    def _take_all(self, episodes: int, work: Work) -> None:
        """A baseline that is being fitted must also leave the tokens and the money that later work needs."""
        budget = self.ledger.budget
        is_within_estimate = work.purpose != FITTING or episodes <= budget.spare
        taken = budget.take(episodes) if is_within_estimate else 0
        if taken < episodes:
            budget.give_back(taken)
            raise BudgetError(
                f"the budget has no room for {episodes} more episodes of {work.purpose}. "
                "Raise it under spending, and the same command goes on"
            )

    def _note_reuse(self, work: Work, label: str, wanted: int, owed: int, rollout: Rollout) -> None:
        self._counts.wanted += wanted
        self._counts.reused += wanted - owed
        is_routine = work.purpose in (COLLECTION, *VALIDATIONS) or rollout.deterministic
        if 0 < owed < wanted and not is_routine:
            log.info("%s: reusing %d of %d episodes that were played before", label, wanted - owed, wanted)

    def _replies_file(self, work: Work) -> Path:
        return self.table.folder / REPLIES / f"{digest(self.ledger.world.key, asdict(work))[:16]}-{self.table.rank}"


def _batch_of(work: Work, keys: Sequence[str], requests: Sequence[Request]) -> Batch:
    proposals = defaultdict(list)
    for key, request in zip(keys, requests, strict=True):
        proposer = (work.memory or GUIDE) if request.hint else NOBODY
        proposals[request.task_id].append(Proposal(request.hint, key, proposer))
    return Batch(work, tuple(TaskProposals(task_id, tuple(proposals[task_id])) for task_id in proposals))


def _label_of(work: Work) -> str:
    return f"{work.purpose} of step {work.step}"
