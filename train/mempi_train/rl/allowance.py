"""How much of the run's budget Stage 2 may still spend on its steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from mempi.episodes.ledger import Ledger
from mempi.episodes.records import STAGE_TWO, TaskProposals
from mempi_configs.schema import AlgoConfig
from mempi_train.rl.ranks import Ranks

MIN_STEP_SHARE = 0.5  # the budget's last step is taken only if it can pay for this share of its tasks


@dataclass(frozen=True)
class StageTwoPlan:
    """What the run's plan says of Stage 2. Rank 0 sends it to the others."""

    last_step: int  # unless the budget ends it sooner
    kept_back: int = 0  # episodes, for the comparison
    caps: list[float | None] = field(default_factory=list)  # the budget; another one lets a stopped run go on
    validation_tasks: int | None = None  # None: all
    retrainings: int = 0  # how often the folder's guide has been trained anew
    replayed_steps: int = 0  # these have their episodes from the guide that was trained before
    added_tasks: list[str] = field(default_factory=list)  # training tasks which that guide never had
    catch_up_steps: int = 0  # after the replayed ones, this many steps draw only from those

    def is_catching_up(self, step: int) -> bool:
        """Whether that step draws from the added tasks alone."""
        return self.replayed_steps < step <= self.replayed_steps + self.catch_up_steps


class Allowance:
    """All ranks call each method together, and get rank 0's answer. `validation_cost` is that of one, at most."""

    def __init__(self, ledger: Ledger, ranks: Ranks, config: AlgoConfig, validation_cost: int) -> None:
        self._ledger = ledger
        self._ranks = ranks
        self._config = config
        self._validation_cost = validation_cost

    def spare(self, now: int = 0, through_step: int | None = None) -> float:
        """The episodes that are free. With `through_step`, the validations from `now` to there are set aside first."""
        budget = self._ledger.budget
        if not budget.is_limited:
            return math.inf
        spare = self._ranks.from_main(lambda: budget.spare)
        if through_step is None:
            return spare
        scheduled = sum(step % self._config.validate_every == 0 for step in range(now + 1, through_step))
        return spare - (scheduled + 1) * self._validation_cost  # the last step is always validated

    @contextmanager
    def keeping_back_a_validation(self) -> Iterator[None]:
        """For work that spends whatever is spare, as a hinter does. One rank may call this alone."""
        self._ledger.budget.kept_back += self._validation_cost
        try:
            yield
        finally:
            self._ledger.budget.kept_back -= self._validation_cost

    def share_spent(self) -> float:
        """Of all that Stage 2 has, from 0 to 1."""
        budget = self._ledger.budget
        table = self._ledger.table

        def read() -> float:
            spent = budget.charged - table.played_apart_from(STAGE_TWO).episodes
            return spent / max(spent + budget.spare, 1)

        return self._ranks.from_main(read) if budget.is_limited else 0.0


def smallest_step(config: AlgoConfig, asks_during_episode: bool) -> int:
    """The episodes that a step needs room for. Where there are trunks, every task has one."""
    trunks = config.tasks_per_step if asks_during_episode else 0
    return trunks + math.ceil(MIN_STEP_SHARE * config.tasks_per_step) * config.group_size


def validation_cost(tasks: int, asks_during_episode: bool) -> int:
    """The most new episodes that a validation after the first needs. The bare ones are played only once."""
    return 3 * tasks if asks_during_episode else tasks


def affordable(tasks: Sequence[TaskProposals], spare: float, is_owed: Callable[[str], bool]) -> list[TaskProposals]:
    """The first tasks, as far as `spare` episodes pay for all their proposals."""
    chosen = []
    owed: set[str] = set()
    for task in tasks:
        owed |= {proposal.episode_key for proposal in task.proposals if is_owed(proposal.episode_key)}
        if len(owed) > spare:
            break
        chosen.append(task)
    return chosen
