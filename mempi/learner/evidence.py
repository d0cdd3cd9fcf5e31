"""All that is known of which hints work where."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

MAX_RECURRING_HINTS = 48
MAX_LONE_WINNERS = 1024


@dataclass(frozen=True)
class Situation:
    """A point at which the guide is asked: a task's start, or a later step of its episode."""

    task_id: str
    goal: str
    observation: str
    screenshot: bytes | None = field(default=None, compare=False, repr=False)

    @property
    def shown(self) -> tuple[str, str, bytes | None]:
        """What a guide reads."""
        return self.goal, self.observation, self.screenshot


Choice = tuple[Situation, str | None]  # a hint in a situation; None is silence


@dataclass
class Tally:
    """The weighted rewards of one choice."""

    weight: float = 0.0
    total: float = 0.0
    total_of_squares: float = 0.0
    count: int = 0

    def add(self, reward: float, weight: float = 1.0) -> None:
        """Counts one more reward."""
        self.weight += weight
        self.total += weight * reward
        self.total_of_squares += weight * reward**2
        self.count += 1

    @property
    def mean(self) -> float:
        """Of the rewards."""
        return self.total / self.weight

    @property
    def scatter(self) -> float:
        """The weighted sum of the rewards' squared distances from their mean."""
        return max(self.total_of_squares - self.total * self.mean, 0.0)


class Evidence:
    """Rewards by situation and hint. Everything keeps the order in which it was added, so what is fitted repeats."""

    def __init__(self) -> None:
        self.played: dict[Choice, Tally] = {}
        self.in_hindsight: dict[Choice, Tally] = {}  # a hinter's hints, with the rewards of the episodes behind them
        self.situations: dict[Situation, Situation] = {}  # each, with its screenshot if that is known
        self.hints: dict[Situation, list[str]] = {}  # each situation's own candidates
        self.ideas: list[str] = []  # hints without a task, which are candidates everywhere
        self.authored: set[str] = set()  # the hints that a hinter or the user wrote, and not the guide
        self.explained: set[Situation] = set()  # where such a hint tells of a success

    def add_played(self, situation: Situation, hint: str | None, reward: float, weight: float = 1.0) -> None:
        """An episode that was played with that hint."""
        self.played.setdefault((situation, hint), Tally()).add(reward, weight)
        self.add_candidate(situation, hint)

    def add_hindsight(self, situation: Situation, hint: str, reward: float) -> None:
        """A hint that tells the agent to do again what earned that reward. It has not been played."""
        self.in_hindsight.setdefault((situation, hint), Tally()).add(reward)
        self.add_candidate(situation, hint)

    def add_candidate(self, situation: Situation, hint: str | None) -> None:
        """A hint that is worth considering there, with nothing known of its reward."""
        if situation.screenshot or situation not in self.situations:
            self.situations[situation] = situation
        hints = self.hints.setdefault(situation, [])
        if hint and hint not in hints:
            hints.append(hint)

    def add_authorship(self, situation: Situation, hint: str, tells_of_success: bool) -> None:
        """A hinter or the user wrote that hint for that situation."""
        self.authored.add(hint)
        if tells_of_success:
            self.explained.add(situation)

    def add_idea(self, situation: Situation, hint: str) -> None:
        """A hint without a task, which happens to have been dealt to that situation."""
        self.add_candidate(situation, None)
        if hint not in self.ideas:
            self.ideas.append(hint)

    def recurring_hints(self) -> list[str]:
        """The best of those that have come up in several situations, and so may serve in others too."""
        rewards = defaultdict[str, list[float]](list)
        tallies = self.in_hindsight | self.played
        for (_, hint), tally in tallies.items():
            if hint:
                rewards[hint].append(tally.mean)
        lowest = min((tally.mean for tally in tallies.values()), default=0.0)
        earned = {hint: sum(means) - lowest * len(means) for hint, means in rewards.items() if len(means) > 1}
        worthwhile = [hint for hint in earned if earned[hint] > 1e-9]
        return sorted(worthwhile, key=lambda hint: -earned[hint])[:MAX_RECURRING_HINTS]

    def lone_winners(self, least_reward: float) -> list[tuple[Situation, str]]:
        """The latest choices that earned that much with a hint that no other situation has had."""
        tallies = self.in_hindsight | self.played
        situations_with = Counter(hint for _, hint in tallies)
        winners = [
            (situation, hint)
            for (situation, hint), tally in tallies.items()
            if hint and situations_with[hint] == 1 and tally.mean >= least_reward
        ]
        return winners[-MAX_LONE_WINNERS:]
