"""Faults of a hint that the rewards do not expose: it names what its situation lacks, or the guide made it up."""

from mempi.learner.evidence import Evidence, Situation
from mempi.learner.similarity import situation_terms, words_in


class Grounding:
    """Learns from the hinter's hints which words are always taken from the situation, such as an object's name.

    An agent often overlooks a wrong name and succeeds, so the rewards do not tell such a hint from the right one. A
    guide that is taught it stops reading its tasks, and then explores among names instead of among plans.
    """

    def __init__(self, evidence: Evidence) -> None:
        taken: set[str] = set()
        supplied: set[str] = set()
        for situation, hint in evidence.in_hindsight:
            shown = situation_terms(situation)
            taken |= words_in(hint) & shown
            supplied |= words_in(hint) - shown
        self._always_taken = taken - supplied
        self._ideas = evidence.ideas
        self._authored = {*evidence.authored, *evidence.ideas}
        self._explained = evidence.explained

    def is_misplaced(self, situation: Situation, hint: str | None) -> bool:
        """Whether the hint has such a word that this situation lacks. An idea is meant for every situation."""
        if not hint or hint in self._ideas:
            return False
        return not (words_in(hint) & self._always_taken) <= situation_terms(situation)

    def is_made_up(self, situation: Situation, hint: str) -> bool:
        """Whether the guide invented the hint, for a situation whose success a hinter has already retold.

        Where the agent succeeds anyway, a garbled hint would win by being a token shorter.
        """
        return situation in self._explained and hint not in self._authored
