"""Hindsight: the bank keeps growing in Stage 2, from the episodes that it pays for."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mempi.bank.bank import build_bank
from mempi.bank.hinters.quoting import QuotingHinter, RetellingHinter
from mempi.learner.evidence import Situation
from mempi.types import Bank, Entry, Episode, Hinter
from mempi_train.rl.training_log import Played, TrainingLog


@dataclass(frozen=True)
class HintSource:
    """The run's hinter, as Stage 2 uses it."""

    hinter: Hinter
    ask: Callable[[Sequence[Episode]], Bank]  # has it write hints, within the budget
    usable: Callable[[Bank], Bank]  # leaves out those that the guide is not to learn
    retells_collection: bool = True  # False under `corrupt_bank`, which that would undo


class Hindsight:
    """The hints that were written after Stage 1. An entry's `trajectories` has the key of its episode in the table.

    The quoting hinter is free, so it retells every new trajectory. Any other may cost money, and is asked only about
    news from a task that was unsolved: its best episode yet, or a hint that failed in a new way.
    """

    def __init__(self, log: TrainingLog, source: HintSource, reads_failures: bool) -> None:
        self.entries: list[Entry] = []
        self.step = -1  # the last one that it has looked back on
        self._log = log
        self._hinter = source.hinter
        self._ask_hinter = source.ask
        self._usable = source.usable
        self._retells_collection = source.retells_collection
        self._reads_failures = reads_failures  # only the critic has a use for their hints

    @property
    def quotes(self) -> bool:
        """Whether a hint tells the agent to do again what it did, however that ended."""
        return type(self._hinter) is QuotingHinter

    def look_back(self, may_spend: bool) -> None:
        """Adds the hints of the episodes that the log has taken in since the last call."""
        if self.step == self._log.step:
            return
        from_start = [played for played in self._log.played.values() if played.is_from_start]
        earlier = [played for played in from_start if played.step <= self.step]
        new = [played for played in from_start if played.step > self.step and (played.success or self._reads_failures)]
        if not (self.quotes and self._retells_collection):  # Stage 1's bank has the hints of the collection
            earlier += [played for played in new if played.step == 0]
            new = [played for played in new if played.step > 0]
        if self.quotes:
            self.entries += self._usable(self._quoted(earlier, new))
        elif may_spend:
            self.entries += self._usable(self._reflected(earlier, new))
        self.step = self._log.step

    def _quoted(self, earlier: Sequence[Played], new: Sequence[Played]) -> Bank:
        assert isinstance(self._hinter, QuotingHinter)
        seen = {(played.trajectory, played.success) for played in earlier}
        entries: list[Entry] = []
        for played in new:
            if (played.trajectory, played.success) not in seen:
                seen.add((played.trajectory, played.success))
                quoted = build_bank([self._log.for_a_hinter(played)], RetellingHinter(self._hinter))
                entries += [replace(entry, trajectories=(played.key,)) for entry in quoted]
        return entries

    def _reflected(self, earlier: Sequence[Played], new: Sequence[Played]) -> Bank:
        before = defaultdict[Situation, list[Played]](list)
        for played in earlier:
            before[played.situation].append(played)
        best_new: dict[Situation, Played] = {}
        for played in sorted(new, key=_merit):
            if _is_news(played, before[played.situation]):
                best_new[played.situation] = played
        if not best_new:
            return []
        key_of_task = {played.situation.task_id: played.key for played in best_new.values()}
        written = self._ask_hinter([self._log.for_a_hinter(played) for played in best_new.values()])
        return [replace(entry, trajectories=(key_of_task[entry.task_id],)) for entry in written]


def _merit(played: Played) -> tuple[bool, float]:
    return played.success, played.score


def _is_news(played: Played, before: Sequence[Played]) -> bool:
    if any(earlier.success for earlier in before):
        return False
    if played.success:
        return True
    is_repeat = any(earlier.trajectory == played.trajectory for earlier in before)
    is_best_yet = all(played.score > earlier.score for earlier in before)
    return not is_repeat and (is_best_yet or played.hint is not None)
