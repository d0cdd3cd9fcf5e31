"""Every training episode so far, with its reward, as the default learner reads it from the episode table."""

from collections.abc import Iterator
from dataclasses import dataclass

from mempi.bank.bank import trajectory_id
from mempi.bank.secrets import episodes_without_secrets
from mempi.episodes.records import SEARCH, TRAINING, Work
from mempi.guide.guide import Guide
from mempi.learner.evidence import Situation
from mempi.objective.score_scale import ScoreScales
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Episode, Reward
from mempi_train.rl.rewarding import count_tokens, is_finite, later_hints


@dataclass
class Played:
    """What is kept in memory of one episode."""

    key: str
    step: int  # of Stage 2; 0 for the collection
    situation: Situation
    hint: str | None
    is_from_start: bool  # and not from a later point at which the guide was asked
    explored: bool  # the agent had a temperature, so it says little of the agent as it is used
    trajectory: str
    success: bool
    score: float
    hint_share: float  # the hint's tokens, over the most that it may have
    length_share: float  # with those of any later hints
    reward: float = 0.0
    length_cost: float = 0.0  # what the reward has lost to that length


def situation_of(context: Context) -> Situation:
    """The point at which the guide is shown that."""
    return Situation(context.task.id, *context.shown)


class TrainingLog:
    """Reads each episode once, in order of step, so a resumed run has the same log.

    `score_scales` is None for a reward that does not read them.
    """

    def __init__(
        self, guide: Guide, scheduler: Scheduler, reward: Reward, score_scales: ScoreScales | None, staleness: int
    ) -> None:
        self.played: dict[str, Played] = {}  # by key
        self.drawn_tasks: set[str] = set()  # by a step, even if all their episodes were faults
        self.step = -1  # the last one that has been read
        self._guide = guide
        self._scheduler = scheduler
        self._table = scheduler.table
        self._reward = reward
        self._score_scales = score_scales
        self._scales_of_rewards: object = None
        self._staleness = staleness

    def read_through(self, last_step: int) -> bool:
        """Takes in the steps up to that one, and says whether the log has changed. Rewards are on today's scale."""
        has_changed = last_step > self.step
        for step in range(self.step + 1, last_step + 1):
            for played, episode in self._collected() if step == 0 else self._of_step(step):
                if self._score_scales:
                    self._score_scales.observe([episode])
                if played.key not in self.played and self._set_reward(played, episode):
                    self.played[played.key] = played
            self.step = step
        scales = self._score_scales and self._score_scales.state()
        if scales != self._scales_of_rewards:
            self._scales_of_rewards = scales
            for played in self.played.values():
                self._set_reward(played, self.episode(played))
            has_changed = True
        return has_changed

    def episode(self, played: Played) -> Episode:
        """The whole of it, from the disk."""
        episode = self._table.episode(played.key)
        assert episode
        return episode

    def for_a_hinter(self, played: Played) -> Episode:
        """The episode, also without the secrets that only other episodes have named."""
        return episodes_without_secrets([self.episode(played)], self._table.secrets.copy())[0]

    def hint_share(self, hint: str | None) -> float:
        """Its tokens, over the most that a hint may have."""
        return count_tokens(self._guide, [hint]) / self._guide.prompt.max_hint_tokens if hint else 0.0

    def _collected(self) -> Iterator[tuple[Played, Episode]]:
        world = self._scheduler.ledger.world.key
        for task_id in self._scheduler.suite.task_ids("train"):
            for row in self._table.collected(task_id, world):
                episode = row.episode
                context = Context(episode.task, episode.observation)
                yield self._summary(episode, 0, context, None, explored=row.temperature > 0), episode

    def _of_step(self, step: int) -> Iterator[tuple[Played, Episode]]:
        """In a pipeline, a step's search ends as many steps later as its hints began earlier."""
        batches = [
            self._table.guide_batch(work) for work in (Work(TRAINING, step), Work(SEARCH, step - self._staleness))
        ]
        for task in (task for batch in batches if batch for task in batch.tasks):
            assert task.context
            self.drawn_tasks.add(task.task_id)
            for proposal in task.proposals:
                if episode := self._table.episode(proposal.episode_key):
                    yield self._summary(episode, step, task.context, proposal.hint, explored=False), episode

    def _summary(self, episode: Episode, step: int, context: Context, hint: str | None, explored: bool) -> Played:
        hint_share = self.hint_share(hint)
        return Played(
            key=episode.key,
            step=step,
            situation=situation_of(context),
            hint=hint,
            is_from_start=not context.history,
            explored=explored,
            trajectory=trajectory_id(episode),
            success=episode.success,
            score=episode.score,
            hint_share=hint_share,
            length_share=hint_share + sum(map(self.hint_share, later_hints(episode, context))),
        )

    def _set_reward(self, played: Played, episode: Episode) -> bool:
        """False if a reward of the user's gives no finite number."""
        reward = self._reward(episode, played.length_share)
        without_length = self._reward(episode, 0.0) if played.length_share else reward
        if not (is_finite(reward) and is_finite(without_length)):
            return False
        played.reward = float(reward)
        played.length_cost = float(without_length) - played.reward
        return True
