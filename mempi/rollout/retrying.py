"""What becomes of a fault: it is retried, and then either left out and counted, or blamed on its hint.

Leaving out every fault would flatter a hint that makes the agent crash or hang. So before a hinted request's last
retry, its task is played bare. If that works, and the hint then faults once more, the episode is the hint's failure.
Since the bare episode lies between two faults, a passing trouble of an unknown kind is not taken for the hint's doing.
"""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Protocol

from mempi.errors import MempiError
from mempi.rollout.faults import as_fault, why_unusable
from mempi.types import Episode, Request
from mempi.utils.progress import Progress
from mempi.utils.secrets import hide_secrets
from mempi.utils.timing import timed

log = logging.getLogger(__name__)

Results = Generator[tuple[int, Any], None, None]  # each an episode or a task's start, with its request's place
Play = Callable[[list[Request]], Results]  # tries each request once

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
        self._retries = retries
        self._max_fault_share = max_fault_share
        self.requested = 0
        self.faults = 0  # that were left out
        self._faults_in_a_row = 0
        self._has_played_a_hint = False
        self._blamed_hints: set[str | None] = set()  # until a hint has played

    def play(
        self,
        play: Play,
        requests: Sequence[Request],
        label: str = "episodes",
        play_bare: Play | None = None,
        reused: int = 0,
        payer: Tries | None = None,
    ) -> Results:
        """Each request's last result, with its place, as soon as it stands.

        Give `play_bare` where a memory takes part in the episodes of `play`; it plays without that memory.
        `reused` episodes of the same batch were known already, and count towards the share of faults.
        """
        payer = payer or _FreeTries()
        self.requested += len(requests) + reused  # at once, or a few early faults would be too large a share
        progress = Progress(label, len(requests))
        pending = list(range(len(requests)))
        suspects: set[int] = set()  # the places of the requests whose hint may have caused a fault
        bare_episodes: dict[int, Episode] = {}
        tries = 0
        while pending:
            if tries == self._retries:
                suspected = {place: requests[place] for place in pending if place in suspects}
                bare_episodes = self._play_without_hints(play_bare or play, suspected, payer)
            again = []
            with timed("environments"), closing(play([requests[place] for place in pending])) as results:
                for position, unchecked in results:
                    place = pending[position]
                    result = _checked(unchecked)
                    is_hinted = bool(requests[place].hint or play_bare)
                    is_suspect = is_hinted and _may_be_a_hints_doing(result)
                    can_be_retried = _is_fault(result) and (is_suspect or result.fault_kind != "broken_task")
                    is_blamed = is_suspect and place in bare_episodes
                    payer.record(place, requests[place], _blamed(result, bare_episodes[place]) if is_blamed else result)
                    if can_be_retried and not tries and payer.is_excused() and payer.may_try_again():
                        again.append(place)
                        continue
                    if not tries:  # retries are all of faults, so they would always make a long row
                        self._follow_the_row(result, is_suspect)
                    if is_suspect:
                        suspects.add(place)
                    if not _is_fault(result):
                        self._has_played_a_hint |= is_hinted
                    elif can_be_retried and tries < self._retries and payer.may_try_again():
                        log.warning("fault in task %s, to retry: %s", result.task.id, result.feedback)
                        again.append(place)
                        continue
                    elif is_blamed:
                        self._note_blame(result)
                        result = _blamed(result, bare_episodes[place])
                    else:
                        self.leave_out(result)
                    progress.advance()
                    yield place, result
            pending = sorted(again)
            tries += 1

    def leave_out(self, fault: Episode) -> None:
        """Counts a fault that stands. Too many stop the run."""
        self.faults += 1
        log.warning("fault in task %s, left out: %s", fault.task.id, fault.feedback)
        if self.are_too_many(self.faults, self.requested):
            raise _too_many(fault)

    def are_too_many(self, faults: int, episodes: int) -> bool:
        """Whether that many faults among that many episodes are over the cap."""
        return faults >= MIN_FAULTS_TO_STOP and faults > self._max_fault_share * episodes

    def _play_without_hints(self, play: Play, suspected: dict[int, Request], payer: Tries) -> dict[int, Episode]:
        """By place, the bare episode of each request whose task plays bare. Only an outage is retried."""
        bare_requests = {place: replace(request, hint=None) for place, request in suspected.items()}
        place_of = {request: place for place, request in bare_requests.items()}
        pending = list(place_of)
        played: dict[Request, Episode] = {}
        for tries in range(self._retries + 1):
            pending = [request for request in pending if payer.may_try_again()]
            if not pending:
                break
            again = []
            with timed("environments"), closing(play(pending)) as results:
                for position, unchecked in results:
                    episode = _checked(unchecked)
                    payer.record(place_of[pending[position]], pending[position], episode, is_probe=True)
                    if not tries:
                        self._follow_the_row(episode, is_suspect=False)
                    if not episode.fault:
                        played[pending[position]] = episode
                    elif episode.fault_kind in ("outage", "lost_node"):
                        again.append(position)
            pending = [pending[position] for position in sorted(again)]
        return {place: played[request] for place, request in bare_requests.items() if request in played}

    def _follow_the_row(self, result: Any, is_suspect: bool) -> None:
        """Stops the run after too many faults in a row."""
        if not _is_fault(result):
            self._faults_in_a_row = 0
        elif _suggests_that_all_is_down(result, is_suspect):
            self._faults_in_a_row += 1
            if self._faults_in_a_row >= MAX_FAULTS_IN_A_ROW:
                raise _too_many(result)

    def _note_blame(self, fault: Episode) -> None:
        log.warning("task %s plays bare, so its fault counts as the hint's failure: %s", fault.task.id, fault.feedback)
        if not self._has_played_a_hint:
            self._blamed_hints.add(fault.hint)
            if len(self._blamed_hints) >= MAX_HINTS_THAT_NEVER_PLAY:
                raise TooManyFaultsError(
                    f"too many faults: the agent plays without a hint, but with none of {len(self._blamed_hints)} "
                    f"different hints. Check how it takes a hint. The last: {fault.feedback}"
                )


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
