"""The rollout scheduler: it reuses known episodes, retries faults, and stops the run when there are too many."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing
from copy import copy
from dataclasses import asdict, dataclass
from pathlib import Path

from mempi.rollout.base import Advise, Rollout
from mempi.rollout.episode_cache import OutcomeCache
from mempi.rollout.episode_json import episode_of, episode_record
from mempi.rollout.faults import as_fault
from mempi.rollout.retrying import Play, Results, Retrier
from mempi.rollout.suite import BaseSuite
from mempi.types import Context, Episode, Request
from mempi.utils.background import in_a_thread
from mempi.utils.journal import Journal
from mempi.utils.seeding import digest

log = logging.getLogger(__name__)


@dataclass
class _Counts:
    wanted: int = 0
    reused: int = 0


class Scheduler:
    """Turns requests into episodes. Its `Retrier` decides what becomes of a fault."""

    def __init__(
        self,
        rollout: Rollout,
        seed: int = 0,
        retries: int = 2,
        max_fault_share: float = 0.2,
        journal: Journal | None = None,
    ) -> None:
        self.rollout = rollout
        self.seed = seed
        self.retrier = Retrier(retries, max_fault_share)
        self._counts = _Counts()
        self._starts: dict[str, Context] = {}
        self.outcomes = OutcomeCache()
        self._journal = journal or Journal()

    @property
    def suite(self) -> BaseSuite:
        """The tasks that can be played."""
        return self.rollout.suite

    @property
    def metrics(self) -> dict[str, float]:
        """Counts since this process began."""
        counts = self._counts
        return {"faults": self.retrier.faults, "episodes_wanted": counts.wanted, "episodes_reused": counts.reused}

    def through(self, rollout: Rollout) -> "Scheduler":
        """This scheduler, with its counts and known episodes, on another way to play the very same episodes."""
        other = copy(self)
        other.rollout = rollout
        return other

    def contexts(self, task_ids: Sequence[str]) -> list[Context]:
        """How each task starts. A task that cannot be started is left out, as a fault."""
        new = [task_id for task_id in dict.fromkeys(task_ids) if task_id not in self._starts]

        def open_tasks(requests: Sequence[Request]) -> Results:
            return self.rollout.open_tasks([request.task_id for request in requests])

        with closing(self._retrying(open_tasks, list(map(Request, new)), "opening tasks")) as opened:
            self._starts.update({new[place]: start for place, start in opened if isinstance(start, Context)})
        return [self._starts[task_id] for task_id in task_ids if task_id in self._starts]

    def play(
        self, requests: Sequence[Request], label: str = "episodes", rollout: Rollout | None = None
    ) -> list[Episode]:
        """An episode for each request. `rollout`, from `with_memory`, plays in place of the scheduler's own."""
        rollout = rollout or self.rollout
        self._counts.wanted += len(requests)
        if not rollout.deterministic:
            return self._play(rollout, requests, label)
        known = {request: episode for request in requests if (episode := self.outcomes.get(request))}
        new = [request for request in dict.fromkeys(requests) if request not in known]
        self._counts.reused += len(requests) - len(new)
        known.update(zip(new, self._play(rollout, new, label), strict=True))
        return [known[request] for request in requests]

    def start(self, requests: Sequence[Request], label: str, journal: Path) -> "Future[list[Episode]]":
        """`play` in another thread, with a journal of its own. The rollout must be a `BackgroundRollout`."""

        def play() -> list[Episode]:
            self._journal.use_in_this_context(journal)
            return self.play(requests, label)

        return in_a_thread(play)

    def play_advised(self, starts: Sequence[Context], advise: Advise, label: str = "episodes") -> list[Episode]:
        """An episode for each task, with advice at its start and wherever more is due."""
        advised = zip(starts, advise(starts), strict=True)
        requests = [Request(start.task.id, guidance.text or None) for start, guidance in advised]
        return self.play(requests, label, self.rollout.with_memory(advise))

    def journaled(self, path: Path, keep: bool = False) -> AbstractContextManager[None]:
        """Episodes and endpoints' replies are logged to `path`, and not paid for again if the block is run again.

        Without `keep`, the file is removed once the block has finished.
        """
        return self._journal.kept_in(path, keep)

    def report_fault(self, episode: Episode, cause: str) -> None:
        """Counts an episode that turned out to be of no use after it was played. Too many stop the run."""
        self.retrier.leave_out(as_fault(episode, cause))

    def close(self) -> None:
        """Closes the rollout."""
        self.rollout.close()

    def _play(self, rollout: Rollout, requests: Sequence[Request], label: str) -> list[Episode]:
        journal = self._journal if rollout.resumable else None
        keys = [digest(label, asdict(request)) for request in requests]
        done = {index: episode_of(found) for index, key in enumerate(keys) if journal and (found := journal.take(key))}
        if done:
            log.info("%s: reusing %d of %d episodes that were played before", label, len(done), len(requests))
        for index, episode in done.items() if rollout.deterministic else ():
            self.outcomes.add(requests[index], episode)
        pending = [index for index in range(len(requests)) if index not in done]
        unplayed = [requests[index] for index in pending]
        play_bare = None if rollout is self.rollout else self.rollout.play
        with closing(self._retrying(rollout.play, unplayed, label, play_bare, reused=len(done))) as played:
            for place, episode in played:
                done[pending[place]] = episode
                if rollout.deterministic:  # at once, as another batch may ask for it before this one has ended
                    self.outcomes.add(requests[pending[place]], episode)
                if journal and not episode.fault:
                    journal.add(keys[pending[place]], episode_record(episode))
        return [done[index] for index in range(len(requests))]

    def _retrying(
        self, play: Play, requests: Sequence[Request], label: str, play_bare: Play | None = None, reused: int = 0
    ) -> Results:
        """The retrier's results. Only first tries get the journal's replies, as a kept one may have caused a fault."""
        book = self._journal.book
        excused = book.taken

        def is_excused() -> bool:
            """Each reply that is replayed excuses one fault, which may be an earlier run's."""
            nonlocal excused
            if excused >= book.taken:
                return False
            excused += 1
            return True

        def play_and_stop_replaying(batch: list[Request]) -> Results:
            yield from play(batch)
            book.replays = False

        try:
            yield from self.retrier.play(play_and_stop_replaying, requests, label, play_bare, reused, is_excused)
        finally:
            book.replays = True
