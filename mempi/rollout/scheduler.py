"""The rollout scheduler: it reuses known episodes, retries faults, and stops the run when there are too many."""

import logging
import math
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing
from copy import copy
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from mempi.errors import BrokenTaskError, NodeLostError, require
from mempi.rollout.base import Advise, Rollout
from mempi.rollout.episode_cache import OutcomeCache
from mempi.rollout.episode_json import episode_of, episode_record
from mempi.rollout.suite import BaseSuite
from mempi.types import Context, Episode, Request
from mempi.utils.background import in_a_thread
from mempi.utils.journal import Journal
from mempi.utils.progress import Progress
from mempi.utils.seeding import digest
from mempi.utils.timing import timed

log = logging.getLogger(__name__)

T = TypeVar("T")

MIN_FAULTS_TO_STOP = 5
# However well a long run began, this many faults in a row mean that something is down.
MAX_FAULTS_IN_A_ROW = 64


@dataclass
class _Counts:
    wanted: int = 0
    reused: int = 0
    requested: int = 0  # from the rollout
    faults: int = 0
    faults_in_a_row: int = 0


class Scheduler:
    """Turns requests into episodes. A fault is retried, then returned as a fault, never as a failure."""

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
        self._retries = retries
        self._max_fault_share = max_fault_share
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
        return {"faults": counts.faults, "episodes_wanted": counts.wanted, "episodes_reused": counts.reused}

    def through(self, rollout: Rollout) -> "Scheduler":
        """This scheduler, with its counts and known episodes, on another way to play the very same episodes."""
        other = copy(self)
        other.rollout = rollout
        return other

    def contexts(self, task_ids: Sequence[str]) -> list[Context]:
        """How each task starts. A task that cannot be started is left out, as a fault."""
        new = [task_id for task_id in dict.fromkeys(task_ids) if task_id not in self._starts]
        self._counts.requested += len(new)
        with closing(self._retrying(self.rollout.open_tasks, new, "opening tasks")) as opened:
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
        self._count_fault(as_fault(episode, cause), final=True)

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
        self._counts.requested += len(requests)  # at once, or a few early faults would be too large a share
        with closing(self._retrying(rollout.play, [requests[index] for index in pending], label)) as played:
            for place, episode in played:
                done[pending[place]] = episode
                if rollout.deterministic:  # at once, as another batch may ask for it before this one has ended
                    self.outcomes.add(requests[pending[place]], episode)
                if journal and not episode.fault:
                    journal.add(keys[pending[place]], episode_record(episode))
        return [done[index] for index in range(len(requests))]

    def _retrying(
        self, try_once: Callable[[list[T]], Generator[tuple[int, Any], None, None]], items: Sequence[T], label: str
    ) -> Generator[tuple[int, Any], None, None]:
        """Each item's last result, with its place."""
        counts = self._counts
        progress = Progress(label, len(items))
        pending = list(range(len(items)))
        journal = self._journal.book
        excused = journal.taken  # each reply that is replayed excuses one fault, which may be an earlier run's
        try:
            for attempt in count():
                again = []
                with timed("environments"), closing(try_once([items[index] for index in pending])) as results:
                    for place, result in results:
                        if isinstance(result, Episode) and not math.isfinite(result.score):
                            result = as_fault(result, f"the score is {result.score}")
                        fault = isinstance(result, Episode) and result.fault
                        hopeless = fault and bool(why_broken(result))
                        if fault and not hopeless and not attempt and excused < journal.taken:
                            excused += 1
                            again.append(pending[place])
                            continue
                        if not attempt and not hopeless and not lost_its_node(result):  # retries are all of faults
                            counts.faults_in_a_row = counts.faults_in_a_row + 1 if fault else 0
                        retry = fault and attempt < self._retries and not hopeless
                        if fault:
                            self._count_fault(result, final=not retry)
                        if retry:
                            again.append(pending[place])
                        else:
                            progress.advance()
                            yield pending[place], result
                if not (pending := sorted(again)):
                    return
                journal.replays = False
        finally:
            journal.replays = True

    def _count_fault(self, episode: Episode, final: bool) -> None:
        counts = self._counts
        counts.faults += final
        log.warning("fault in task %s, %s: %s", episode.task.id, "left out" if final else "to retry", episode.feedback)
        bearable = counts.faults < MIN_FAULTS_TO_STOP or counts.faults <= self._max_fault_share * counts.requested
        require(
            bearable and counts.faults_in_a_row < MAX_FAULTS_IN_A_ROW,
            f"too many faults; the same command goes on from what is saved. The last: {episode.feedback}",
        )


def as_fault(episode: Episode, cause: str) -> Episode:
    """Its steps are dropped, as their rewards may not be numbers either."""
    return replace(episode, outcome="fault", score=0.0, steps=(), feedback=cause)


def lost_its_node(result: object) -> bool:
    """One lost node gives many faults in a row, and they do not mean that anything else is down."""
    return isinstance(result, Episode) and result.fault and f"{NodeLostError.__name__}: " in (result.feedback or "")


def why_broken(episode: Episode) -> str:
    """Why the task cannot be played, if that is what the fault was. From a worker, an error comes as text."""
    return (episode.feedback or "").partition(f"{BrokenTaskError.__name__}: ")[2] if episode.fault else ""
