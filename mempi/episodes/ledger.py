"""A scheduler's ledger: it finds the episodes that are known, pays for new ones from the budget, and records them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from mempi.episodes.budget import EpisodeBudget
from mempi.episodes.keys import Replicates, World
from mempi.episodes.records import Work
from mempi.episodes.table import EpisodeTable
from mempi.types import Episode, Request
from mempi.utils.journal import Book
from mempi.utils.spending import SpendingMeter


class Ledger:
    """Until `keep_in` gives it a run's table, it has a temporary one."""

    def __init__(self, meter: SpendingMeter) -> None:
        self._scratch = TemporaryDirectory(prefix="mempi-episodes-")
        table = EpisodeTable(Path(self._scratch.name))
        self.keep_in(table, World(), EpisodeBudget(meter, table))

    def keep_in(self, table: EpisodeTable, world: World, budget: EpisodeBudget) -> None:
        """From now on, episodes of that world go into that table, and are paid from that budget."""
        self.table = table
        self.world = world
        self.budget = budget
        self.replicates = Replicates(world, Work())  # of the work at hand
        self.shared_table: EpisodeTable | None = None  # of `stage_dir`, while that work is one that runs share

    def find(self, key: str, request: Request, work: Work) -> Episode | None:
        """The episode, if it has been played. One that another run paid for is copied, and counts as spent."""
        shared = self.shared_table
        episode = self.table.episode(key)
        if episode and shared and not shared.has(key):
            shared.add_episode(episode, request, work, self.world.key)
        if episode is None and shared and shared.has(key) and self.budget.take(1):
            episode = shared.episode(key)
            assert episode
            self.table.add_episode(episode, request, work, self.world.key, borrowed=True)
        return episode

    def record(self, episode: Episode, request: Request, work: Work, is_probe: bool) -> None:
        """Writes down one try."""
        self.table.add_episode(episode, request, work, self.world.key, is_probe=is_probe)
        if self.shared_table and not (episode.fault or is_probe):
            self.shared_table.add_episode(episode, request, work, self.world.key)


@dataclass
class Order:
    """Episodes that are to be played. Their first tries have been taken from the budget."""

    ledger: Ledger
    work: Work
    requests: Mapping[str, Request]  # by key
    replies: Book | None = None  # the endpoints' replies that an earlier process left for this work
    keys: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.keys = list(self.requests)
        self._unplayed = len(self.keys)
        self._excused = 0

    def may_try_again(self) -> bool:
        """Takes one more try from the budget, if it has one."""
        is_affordable = bool(self.ledger.budget.take(1))
        self._unplayed += is_affordable
        return is_affordable

    def record(self, place: int, request: Request, episode: Episode, is_probe: bool = False) -> None:
        """Writes down a try for the request at that place."""
        self._unplayed -= 1
        self.ledger.record(replace(episode, key=self.keys[place]), request, self.work, is_probe)

    def use_replies(self, replies: Book) -> None:
        """Call it just before the first try."""
        self.replies = replies
        self._excused = replies.taken

    def is_excused(self) -> bool:
        """Each reply that is replayed excuses one fault, which may be an earlier run's."""
        if not self.replies or self._excused >= self.replies.taken:
            return False
        self._excused += 1
        return True

    def close(self) -> None:
        """Gives the tries that were abandoned back to the budget."""
        self.ledger.budget.give_back(self._unplayed)
        self._unplayed = 0
