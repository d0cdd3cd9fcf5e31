"""What becomes of a fault: it is retried, and then either left out and counted, or blamed on its hint.

Leaving out every fault would flatter a hint that makes the agent crash or hang. So before a hinted request's last
retry, its task is played bare. If that works, and the hint then faults once more, the episode is the hint's failure.
Since the bare episode lies between two faults, a passing trouble of an unknown kind is not taken for the hint's doing.

A retry joins the end of its batch's queue. So it waits for no episode that is under way, and in a long batch a short
outage is over before it starts.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from mempi.errors import MempiError
from mempi.rollout.base import Rollout
from mempi.rollout.dispatcher import Dispatcher, dispatcher_for
from mempi.rollout.faults import as_fault, why_unusable
from mempi.rollout.player import Job
from mempi.types import Episode, Request
from mempi.utils.journal import context_with_replays
from mempi.utils.progress import Progress
from mempi.utils.secrets import hide_secrets
from mempi.utils.timing import timed

log = logging.getLogger(__name__)

MIN_FAULTS_TO_STOP = 5
# However well a long run began, this many faults in a row mean that something is down.
MAX_FAULTS_IN_A_ROW = 64
# If this many different hints fail by their faults before any hint has played, the agent cannot take a hint.
MAX_HINTS_THAT_NEVER_PLAY = 64


class TooManyFaultsError(MempiError):
    """So many episodes were left out that the rest cannot be trusted. It stops the run."""


class Tries(Protocol):
    """Pays for the tries of one batch, and hears of each."""

    def may_try_again(self) -> bool:
        """Asked before every try but a request's first. If not, its fault stands."""

    def record(self, place: int, request: Request, episode: Episode, is_probe: bool = False) -> None:
        """Told of each try as it ends. A probe is the bare episode that tests the hint of the request at `place`."""

    def is_excused(self) -> bool:
        """Asked at each fault of a first try. If it says so, that fault is retried and not counted."""


class _FreeTries:
    """For opening tasks, which costs nothing."""

    def may_try_again(self) -> bool:
        return True

    def record(self, place: int, request: Request, episode: Episode, is_probe: bool = False) -> None:
        pass

    def is_excused(self) -> bool:
        return False


class Retrier:
    """Plays requests until each has a result that stands, and keeps the count of faults over all its calls."""

    def __init__(self, retries: int = 2, max_fault_share: float = 0.2) -> None:
        self.retries = retries
        self._max_fault_share = max_fault_share
        self.requested = 0
        self.faults = 0  # that were left out
        self._faults_in_a_row = 0
        self.has_played_a_hint = False
        self._blamed_hints: set[str | None] = set()  # until a hint has played

    def play(
        self,
        rollout: Rollout,
        requests: Sequence[Request],
        label: str = "episodes",
        bare_rollout: Rollout | None = None,
        reused: int = 0,
        payer: Tries | None = None,
        only_open: bool = False,
    ) -> list[Any]:
        """Each request's last episode, or with `only_open` its task's start or a fault.

        Give `bare_rollout` where a memory takes part in the episodes of `rollout`; it plays without that memory.
        `reused` episodes of the same batch were known already, and count towards the share of faults.
        """
        self.requested += len(requests) + reused  # at once, or a few early faults would be too large a share
        batch = _Batch(self, rollout, bare_rollout, payer or _FreeTries(), Progress(label, len(requests)))
        for place, request in enumerate(requests):
            batch.add(Job(place, request, only_open))
        with timed("environments"):
            while dispatcher := batch.dispatcher_with_work():
                with closing(dispatcher.results()) as results:
                    for job, result in results:
                        batch.hear(job, _checked(result))
        return [batch.standing[place] for place in range(len(requests))]

    def leave_out(self, fault: Episode) -> None:
        """Counts a fault that stands. Too many stop the run."""
        self.faults += 1
        log.warning("fault in task %s, left out: %s", fault.task.id, fault.feedback)
        if self.are_too_many(self.faults, self.requested):
            raise _too_many(fault)

    def are_too_many(self, faults: int, episodes: int) -> bool:
        """Whether that many faults among that many episodes are over the cap."""
        return faults >= MIN_FAULTS_TO_STOP and faults > self._max_fault_share * episodes

    def follow_the_row(self, result: Any, is_suspect: bool) -> None:
        """Stops the run after too many faults in a row."""
        if not _is_fault(result):
            self._faults_in_a_row = 0
        elif _suggests_that_all_is_down(result, is_suspect):
            self._faults_in_a_row += 1
            if self._faults_in_a_row >= MAX_FAULTS_IN_A_ROW:
                raise _too_many(result)

    def note_blame(self, fault: Episode) -> None:
        """Stops the run if no hint ever plays."""
        log.warning("task %s plays bare, so its fault counts as the hint's failure: %s", fault.task.id, fault.feedback)
        if not self.has_played_a_hint:
            self._blamed_hints.add(fault.hint)
            if len(self._blamed_hints) >= MAX_HINTS_THAT_NEVER_PLAY:
                raise TooManyFaultsError(
                    f"too many faults: the agent plays without a hint, but with none of {len(self._blamed_hints)} "
                    f"different hints. Check how it takes a hint. The last: {fault.feedback}"
                )


@dataclass
class _History:
    """What has happened to one request so far."""

    first_try: Job
    retries: int = 0
    suspected_at: float | None = None  # when it first had a fault that its hint may have caused
    bare_episode: Episode | None = None  # once its task has been seen to play without the hint


@dataclass
class _Probe:
    """A task's bare episode, which tests the hints of the requests that are `waiting` for their last retry."""

    first_try: Job
    retries: int = 0
    waiting: list[_History] = field(default_factory=list)
    is_over: bool = False
    episode: Episode | None = None  # unless it was a fault


class _Batch:
    """The tries of one call of `Retrier.play`. It hears of each as it ends, and submits the try that follows."""

    def __init__(
        self, retrier: Retrier, rollout: Rollout, bare_rollout: Rollout | None, payer: Tries, progress: Progress
    ) -> None:
        self.standing: dict[int, Any] = {}  # by place, the results that will not be tried again
        self._retrier = retrier
        self._payer = payer
        self._progress = progress
        self._memory_takes_part = bare_rollout is not None
        self._dispatcher = dispatcher_for(rollout)
        self._bare_dispatcher = dispatcher_for(bare_rollout) if bare_rollout else self._dispatcher
        self._histories: dict[int, _History] = {}  # by place
        self._latest_probes: dict[Request, _Probe] = {}
        self._probing: dict[Job, _Probe] = {}

    def add(self, first_try: Job) -> None:
        self._histories[first_try.place] = _History(first_try)
        self._dispatcher.submit(first_try)

    def dispatcher_with_work(self) -> Dispatcher | None:
        """A rollout with a memory and the bare one share their environments, so they take turns."""
        dispatchers = (self._dispatcher, self._bare_dispatcher)
        return next((dispatcher for dispatcher in dispatchers if dispatcher.has_backlog), None)

    def hear(self, job: Job, result: Any) -> None:
        if probe := self._probing.pop(job, None):
            self._after_probe(probe, result)
        else:
            self._after_try(self._histories[job.place], result)

    def _after_try(self, history: _History, result: Any) -> None:
        retrier, payer = self._retrier, self._payer
        place, request = history.first_try.place, history.first_try.request
        is_hinted = bool(request.hint) or self._memory_takes_part
        is_suspect = is_hinted and _may_be_a_hints_doing(result)
        can_be_retried = _is_fault(result) and (is_suspect or result.fault_kind != "broken_task")
        verdict = _blamed(result, history.bare_episode) if is_suspect and history.bare_episode else result
        payer.record(place, request, verdict)

        if not history.retries:
            if can_be_retried and payer.is_excused() and payer.may_try_again():
                self._retry(history)
                return
            retrier.follow_the_row(result, is_suspect)  # retries are all of faults, so they would make a long row
        if is_suspect and history.suspected_at is None:
            history.suspected_at = time.monotonic()
        if can_be_retried and history.retries < retrier.retries and payer.may_try_again():
            log.warning("fault in task %s, to retry: %s", result.task.id, result.feedback)
            self._retry(history)
            return

        if _is_fault(verdict):
            retrier.leave_out(verdict)
        elif _is_fault(result):
            retrier.note_blame(result)
        else:
            retrier.has_played_a_hint |= is_hinted
        self.standing[place] = verdict
        self._progress.advance()

    def _retry(self, history: _History) -> None:
        history.retries += 1
        probe = self._probe_for(history) if history.retries == self._retrier.retries else None
        if probe and not probe.is_over:
            probe.waiting.append(history)
            return
        history.bare_episode = probe.episode if probe else None
        self._dispatcher.submit(_retry_of(history.first_try))

    def _probe_for(self, history: _History) -> _Probe | None:
        """None if its hint is not suspected, or the budget is spent. A probe that starts after its fault is shared."""
        if history.suspected_at is None:
            return None
        bare_request = replace(history.first_try.request, hint=None)
        probe = self._latest_probes.get(bare_request)
        if probe and probe.first_try.started_at >= history.suspected_at:
            return probe
        if not self._payer.may_try_again():
            return None
        job = _retry_of(replace(history.first_try, request=bare_request))
        probe = self._latest_probes[bare_request] = self._probing[job] = _Probe(job)
        self._bare_dispatcher.submit(job)
        return probe

    def _after_probe(self, probe: _Probe, episode: Episode) -> None:
        """Only an outage is retried."""
        self._payer.record(probe.first_try.place, probe.first_try.request, episode, is_probe=True)
        if not probe.retries:
            self._retrier.follow_the_row(episode, is_suspect=False)
        is_outage = episode.fault and episode.fault_kind in ("outage", "lost_node")
        if is_outage and probe.retries < self._retrier.retries and self._payer.may_try_again():
            probe.retries += 1
            job = _retry_of(probe.first_try)
            self._probing[job] = probe
            self._bare_dispatcher.submit(job)
            return
        probe.is_over = True
        probe.episode = None if episode.fault else episode
        for history in probe.waiting:
            history.bare_episode = probe.episode
            self._dispatcher.submit(_retry_of(history.first_try))


def _retry_of(job: Job) -> Job:
    """It gets none of the replies that an earlier process kept, as one of them may have caused the fault."""
    return Job(job.place, job.request, job.only_open, is_retry=True, variables=context_with_replays(False))


def _blamed(fault: Episode, bare: Episode) -> Episode:
    """The fault as its hint's failure."""
    score = min(0.0, fault.score, bare.score)  # where scores are negative, 0 would be the best of them
    return replace(fault, outcome="failure", score=score, looks_solved=False)


def _checked(result: Any) -> Any:
    if _is_fault(result) and result.feedback:  # a rollout of the user's may quote an exception as it is
        result = replace(result, feedback=hide_secrets(result.feedback))
    if isinstance(result, Episode) and (cause := why_unusable(result.score)):
        return as_fault(result, cause)
    return replace(result, fault_kind="crash") if _is_fault(result) and not result.fault_kind else result


def _is_fault(result: Any) -> bool:
    return isinstance(result, Episode) and result.fault


def _may_be_a_hints_doing(result: Any) -> bool:
    if not _is_fault(result):
        return False
    if result.fault_kind == "broken_task":
        return bool(result.steps)  # the agent may have broken what grades it
    return result.fault_kind in ("crash", "timeout", "bad_result")


def _suggests_that_all_is_down(fault: Episode, is_suspect: bool) -> bool:
    """One lost node gives many faults in a row, and so may one bad hint, which the bare episodes will show.

    Time-outs always count, since waiting for a whole batch of them could take hours.
    """
    if fault.fault_kind == "timeout":
        return True
    return not is_suspect and fault.fault_kind not in ("broken_task", "lost_node")


def _too_many(last: Episode) -> TooManyFaultsError:
    return TooManyFaultsError(
        f"too many faults; the same command goes on from what is saved. The last: {last.feedback}"
    )
