"""Turns requests into episodes: reuses what is known, retries faults, and stops when there are too many."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from mempi.errors import require
from mempi.rollout.gym.live_episode import Request, broken_task
from mempi.rollout.gym.loop import Advise, Asking, BatchPlayer
from mempi.rollout.records import Journal, outcome_cache
from mempi.types import Agent, Context, Episode, Suite
from mempi.utils.progress import Progress
from mempi.utils.timing import timed

log = logging.getLogger(__name__)

MIN_FAULTS_TO_STOP = 5
# However well a long run began, this many faults in a row mean that something is down.
MAX_FAULTS_IN_A_ROW = 64

Ending = Generator[tuple[int, Episode], None, None]  # episodes as they end, each with the place of its request
Deal = Callable[[Sequence[Request], Callable[[Sequence[Request]], Ending]], Ending]


class Runner:
    """A fault is retried, then returned as a fault, never as a failure."""

    def __init__(
        self,
        suite: Suite,
        agent: Agent,
        seed: int = 0,
        batch_size: int = 32,
        max_steps: int | None = None,
        retries: int = 2,
        max_fault_share: float = 0.2,
        ask_every: int | None = None,
        ask_after_error: bool = False,
    ) -> None:
        self.suite = suite
        self.seed = seed
        self.retries = retries
        self.max_fault_share = max_fault_share
        self.asking = Asking(ask_every, ask_after_error)
        self.requested = self.faults = self._faults_in_a_row = 0
        self._player = BatchPlayer(suite, seed, batch_size, max_steps, self.asking)
        self._journal: Journal | None = None
        self.deal: Deal | None = None  # shares requests out between this rank and others
        self._wanted = self._reused = 0
        self.use_agent(agent)

    @property
    def counts(self) -> dict[str, float]:
        return {"faults": self.faults, "episodes_wanted": self._wanted, "episodes_reused": self._reused}

    def use_agent(self, agent: Agent) -> None:
        self.agent = agent
        self._outcomes = outcome_cache()

    def contexts(self, task_ids: Sequence[str]) -> list[Context]:
        """How each task starts. A task that cannot be started is left out, as a fault."""
        starts = self._player.starts
        self._play([Request(each) for each in dict.fromkeys(task_ids) if each not in starts], "opening tasks", None)
        return [starts[task_id] for task_id in task_ids if task_id in starts]

    def play(
        self,
        requests: Sequence[Request],
        label: str = "episodes",
        agent: Agent | None = None,
        advise: Advise | None = None,
    ) -> list[Episode]:
        """One episode a request. `advise` answers when a hint is due during one. What is certain is played once."""
        self._wanted += len(requests)
        certain = getattr(self.agent, "deterministic", False) and self.suite.deterministic
        if agent is not None or (advise and self.asking) or not certain:
            return self._play(requests, label, agent or self.agent, advise)
        known = {request: episode for request in requests if (episode := self._outcomes.get(request))}
        new = [request for request in dict.fromkeys(requests) if request not in known]
        self._reused += len(requests) - len(new)
        for request, episode in zip(new, self._play(new, label, self.agent), strict=True):
            known[request] = episode
            if not episode.fault:
                self._outcomes[request] = episode
        return [known[request] for request in requests]

    def play_advised(self, starts: Sequence[Context], advise: Advise, label: str = "episodes") -> list[Episode]:
        """One episode a task, with advice at its start and wherever more is due."""
        advised = zip(starts, advise(starts), strict=True)
        requests = [Request(start.task.id, guidance.text or None) for start, guidance in advised]
        return self.play(requests, label, advise=advise)

    def try_once(self, requests: Sequence[Request]) -> Ending:
        return self._player.play(requests, self.agent)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For while the other ranks have work of their own."""
        deal = self.deal
        self.deal = None
        try:
            yield
        finally:
            self.deal = deal

    @contextmanager
    def journaled(self, path: Path) -> Iterator[None]:
        """If the block is interrupted, the episodes that it finished wait in `path` for its next run."""
        self._journal = Journal(path)
        try:
            yield
        finally:
            self._journal = None
        path.unlink(missing_ok=True)

    def close(self) -> None:
        self._player.pool.close()

    def _play(
        self, requests: Sequence[Request], label: str, agent: Agent | None, advise: Advise | None = None
    ) -> list[Episode]:
        journal = self._journal if agent is self.agent else None  # one that stands in for it may have changed since
        done = {i: found for i, request in enumerate(requests) if journal and (found := journal.take(label, request))}
        self.requested += len(requests)  # at once, or a few early faults would be too large a share
        progress = Progress(label, len(requests) - len(done))
        for tries_left in reversed(range(self.retries + 1)):
            pending = [index for index in range(len(requests)) if index not in done]
            with timed("environments"), closing(self._try([requests[i] for i in pending], agent, advise)) as ending:
                for place, episode in ending:
                    if tries_left == self.retries and not broken_task(episode):  # retries are all of faults
                        self._faults_in_a_row = self._faults_in_a_row + 1 if episode.fault else 0
                    again = episode.fault and tries_left and not broken_task(episode)
                    self._count(episode, final=not again)
                    if again:
                        continue
                    done[pending[place]] = episode
                    progress.advance()
                    if journal and not episode.fault:
                        journal.add(label, requests[pending[place]], episode)
        return [done[index] for index in range(len(requests))]

    def _try(self, requests: Sequence[Request], agent: Agent | None, advise: Advise | None) -> Ending:
        # The other ranks have the agent, but no memory to ask or to act in its place.
        if self.deal and agent is self.agent and not (advise and self.asking):
            return self.deal(requests, self.try_once)
        return self._player.play(requests, agent, advise)

    def _count(self, episode: Episode, final: bool) -> None:
        if not episode.fault:
            return
        self.faults += final
        log.warning("fault in task %s, %s: %s", episode.task.id, "left out" if final else "to retry", episode.feedback)
        bearable = self.faults < MIN_FAULTS_TO_STOP or self.faults <= self.max_fault_share * self.requested
        require(
            bearable and self._faults_in_a_row < MAX_FAULTS_IN_A_ROW,
            f"too many faults; the same command goes on from what is saved. The last: {episode.feedback}",
        )
