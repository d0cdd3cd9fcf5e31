"""The outcomes of a whole log: what each record states, whether its scale is known, and what the rest count as."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mempi.errors import MempiError, require
from mempi.formats.logs.log_records import Record
from mempi.formats.logs.outcomes import (
    BROKEN_OFF,
    StatedOutcome,
    broke_off,
    is_blank,
    likely_outcome_fields,
    shows_failures,
    sign_of_another_scale,
    stated_outcome,
)
from mempi.types import Episode

log = logging.getLogger(__name__)

PRESUMED = "presumed"  # an episode's `outcome_source`
AUTO = "auto"  # for `unlabelled`: a success, unless other episodes state their outcomes
REQUEST_STATUSES = ("success", "succeeded", "ok", "failure", "failed", "error", "timeout")


def with_outcome(episode: Episode, outcome: StatedOutcome) -> Episode:
    """The episode with that outcome. Its score is the last step's reward."""
    steps = (*episode.steps[:-1], *(replace(last, reward=outcome.score) for last in episode.steps[-1:]))
    return replace(episode, steps=steps, outcome="success" if outcome.success else "failure", score=outcome.score)


class OutcomeReader:
    """Reads each record's outcome. With a `success_reward` of None it is 1, and another scale is refused."""

    def __init__(self, success_reward: float | None) -> None:
        self.success_reward = 1.0 if success_reward is None else success_reward
        self._is_scale_given = success_reward is not None
        self._other_scale: str | None = None  # the first sign that the scores do not end at 1, with its place
        self._goes_by_numbers = False
        self._likely_fields = defaultdict[str, list[Any]](list)  # the values of what may be an unread outcome
        self._first_places: dict[str, str] = {}  # of those fields

    def of(self, record: Record) -> StatedOutcome | None:
        """What the record states. Where no grader spoke, a run that broke off is a failure."""
        success, reward = (None if is_blank(value) else value for value in (record.success, record.reward))
        status = None if _has_status_of_request(record) else record.status
        outcome = stated_outcome(success, reward, status, self.success_reward)
        last_message = record.messages[-1] if record.messages else None
        if success is None and reward is None and broke_off(record.whole, record.status, last_message):
            return outcome if outcome and not outcome.success else BROKEN_OFF
        if outcome is None:
            return None
        self._goes_by_numbers |= outcome.is_from_number
        if not self._other_scale and (sign := sign_of_another_scale(outcome, record.whole)):
            self._other_scale = f"{record.where}: {sign}"
        return outcome

    def note_likely_fields(self, record: Record) -> None:
        """Remembers what may be an outcome under another name, in a record that states none."""
        for name, value in likely_outcome_fields(record.whole):
            self._likely_fields[name].append(value)
            self._first_places.setdefault(name, record.where)

    def require_known_scale(self) -> None:
        """On a scale that goes past 1, a score of 1 may be the worst there is."""
        require(
            self._is_scale_given or not (self._other_scale and self._goes_by_numbers),
            f"{self._other_scale}, so the scale does not end at 1. Say which score counts as a success with "
            "collect.success_reward, or name a field that is true or false as collect.fields.success",
        )

    def presumed(self, episodes: Sequence[Episode], unlabelled: str | None, has_verdicts: bool) -> list[Episode]:
        """The episodes, with an outcome for those that state none. `has_verdicts`: a grader spoke on some."""
        count = sum(episode.outcome_source == PRESUMED for episode in episodes)
        if likely := sorted(self._likely_fields, key=lambda name: -len(self._likely_fields[name]))[:3]:
            log.warning(
                "the outcome may be in %s; if so, give that as collect.fields.reward or collect.fields.success",
                " or ".join(likely),
            )
        if not (count and unlabelled):
            return list(episodes)
        cause = ""
        if unlabelled == AUTO and has_verdicts:
            unlabelled = "failure"
            cause = ", since others state one"
        elif unlabelled == AUTO:
            self._refuse_unread_failures()
            unlabelled = "success"
        log.warning(
            "%d episodes state no outcome, and count as %s (collect.unlabelled)%s; "
            "collect.judge has a model label them",
            count,
            unlabelled,
            cause,
        )
        outcome = StatedOutcome(unlabelled == "success", float(unlabelled == "success"))
        return [
            with_outcome(episode, outcome) if episode.outcome_source == PRESUMED else episode for episode in episodes
        ]

    def _refuse_unread_failures(self) -> None:
        suspects = [name for name, values in self._likely_fields.items() if shows_failures(values)]
        if suspects:
            raise MempiError(
                f"{self._first_places[suspects[0]]}: the logs state no outcome under a name that mempi knows, and "
                f"{' or '.join(suspects[:3])} may hold one. Give it as collect.fields.reward or "
                "collect.fields.success. If it is no outcome, collect.unlabelled=success counts every episode as a "
                "success"
            )


def _has_status_of_request(record: Record) -> bool:
    """A gateway's `status` says only whether the model answered."""
    is_of_request = record.is_request and record.status is record.whole.get("status")
    return is_of_request and str(record.status).lower() in REQUEST_STATUSES
