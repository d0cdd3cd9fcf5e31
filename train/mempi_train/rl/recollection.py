"""Gathers the default learner's evidence: the training episodes, Stage 1's bank, and the hints from hindsight."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from mempi.bank.bank import trimmed
from mempi.bank.ideas import IDEA
from mempi.learner.evidence import Evidence, Situation
from mempi.learner.groups import Valuer
from mempi.types import Bank, Entry
from mempi_train.rl.hindsight import Hindsight
from mempi_train.rl.training_log import Played, TrainingLog

REWARD_DECIMALS = 9  # or the rounding of a length's price would make equal outcomes differ


class Recollection:
    """It lives on rank 0 alone, so that the ranks cannot come to differ by a rounding."""

    def __init__(self, log: TrainingLog, bank: Bank, hindsight: Hindsight | None) -> None:
        self.log = log
        self.hindsight = hindsight
        self.hint_share = cache(log.hint_share)
        self._bank = bank
        self._valuer: Valuer | None = None

    def catch_up(self, step: int, may_spend: bool) -> None:
        """Takes in the episodes up to that step. `may_spend` says whether a hinter may be paid to read them."""
        if self.log.read_through(step):
            self._valuer = None
        if self.hindsight:
            self.hindsight.look_back(may_spend)

    @property
    def valuer(self) -> Valuer:
        """With a critic that is fitted to all of it."""
        if self._valuer is None:
            price = self._price_of_length()
            self._valuer = Valuer(self._evidence(price), lambda hint: price * self.hint_share(hint))
        return self._valuer

    def winning_hints(self) -> Bank:
        """The bank, with the hints that hindsight has drawn from successes."""
        drawn_from_successes = [
            replace(entry, screenshot=source.situation.screenshot)
            for entry, source in self._in_hindsight()
            if source.success
        ]
        return [*self._bank, *drawn_from_successes]

    def situations_of(self, entries: Bank) -> list[list[Situation]]:
        """For each entry, the played starts that its hint is for, or else a situation of its own.

        A user's file seldom has a task's id or its observation, and a bank's text is trimmed.
        """
        starts_by_goal = defaultdict[str, dict[Situation, None]](dict)
        for played in self.log.played.values():
            if played.is_from_start:
                starts_by_goal[trimmed(played.situation.goal)][played.situation] = None

        def situations(entry: Entry) -> list[Situation]:
            starts = starts_by_goal[trimmed(entry.task)]
            own_starts = [start for start in starts if start.task_id == entry.task_id]
            observation = trimmed(entry.observation)
            alike = [start for start in own_starts or starts if observation in ("", trimmed(start.observation))]
            shown = [replace(start, screenshot=start.screenshot or entry.screenshot) for start in alike[:1]]
            return [*shown, *alike[1:]] or [Situation(entry.task_id, entry.task, entry.observation, entry.screenshot)]

        return list(map(situations, entries))

    def _price_of_length(self) -> float:
        """What the reward takes for a hint of the greatest length. The critic need not learn that from noise."""
        played = self.log.played.values()
        total_share = sum(episode.length_share for episode in played)
        return sum(episode.length_cost for episode in played) / total_share if total_share else 0.0

    def _evidence(self, price: float) -> Evidence:
        evidence = Evidence()
        rewards = {
            key: round(played.reward + price * played.hint_share, REWARD_DECIMALS)
            for key, played in self.log.played.items()
        }
        for key, played in self.log.played.items():
            if not played.explored:
                evidence.add_played(played.situation, played.hint, rewards[key])

        def add_written(situation: Situation, hint: str, source: Played) -> None:
            if source.success or (self.hindsight and self.hindsight.quotes):
                evidence.add_hindsight(situation, hint, rewards[source.key])
            else:  # a lesson from a failure, or a repair, may earn anything
                evidence.add_candidate(situation, hint)

        lowest, highest = min(rewards.values(), default=0.0), max(rewards.values(), default=1.0)
        reward_of_a_success = highest if highest > lowest else lowest + 1
        by_merit = sorted(self.log.played.values(), key=lambda played: (played.success, played.score))
        collected = {played.trajectory: played for played in by_merit if played.step == 0}
        for entry, (situation, *alike) in zip(self._bank, self.situations_of(self._bank), strict=True):
            sources = [collected[trajectory] for trajectory in entry.trajectories if trajectory in collected]
            if entry.hint_kind == IDEA:
                evidence.add_idea(situation, entry.hint)
            elif sources:
                best_source = max(sources, key=lambda source: source.reward)
                evidence.add_authorship(situation, entry.hint, best_source.success)
                add_written(situation, entry.hint, best_source)
            else:  # the user's own, or from logs or a task's solution
                # A hint with no episode behind it may be wrong, and must not stand in the way of a search.
                evidence.add_authorship(situation, entry.hint, tells_of_success=bool(entry.trajectories))
                evidence.add_hindsight(situation, entry.hint, reward_of_a_success)
            for other in alike:
                evidence.add_candidate(other, entry.hint)
        for entry, source in self._in_hindsight():
            evidence.add_authorship(source.situation, entry.hint, source.success)
            if entry.hint != source.hint:  # or its episode would count twice
                add_written(source.situation, entry.hint, source)
        return evidence

    def _in_hindsight(self) -> Iterator[tuple[Entry, Played]]:
        for entry in self.hindsight.entries if self.hindsight else ():
            if source := self.log.played.get(entry.trajectories[0]):
                yield entry, source
