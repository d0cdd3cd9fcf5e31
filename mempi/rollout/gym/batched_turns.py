"""Asks an agent for many turns in one call, on the dispatcher's own thread. A local model needs such batches."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from mempi.errors import MempiError
from mempi.rollout.gym.agent_timeout import AgentTimeoutError, checked_actions
from mempi.rollout.gym.live_episode import LiveEpisode
from mempi.rollout.gym.player import GymPlayer
from mempi.rollout.player import Ended
from mempi.utils.timing import timed

# The agent's batch waits for slower environments for this share of its own last turn, and no longer than this.
# Then it goes on without them, and they work while it does.
PATIENCE_SHARE = 0.25
PATIENCE_SECONDS = 1.0


class BatchedTurns(GymPlayer):
    """Plays through the agent's `act`."""

    _is_sampling = False

    def advance(self, news: "Future[None]", has_backlog: bool) -> Ended:
        self._wait_for_environments(news)
        ready = yield from self._hear_environments()
        self._begin_turns(ready)
        actions: dict[str, str | Exception] = {}
        for batch in self._batches_of(ready):
            actions.update(zip([live.id for live in batch], self._act(batch), strict=True))
        for live in ready:
            yield from self._take_action(live, actions[live.id])

    def _wait_for_environments(self, news: "Future[None]") -> None:
        """What a model samples depends on its batch, so where it samples, slow environments get all the patience."""
        futures: list[Future[Any]] = [live.pending for live in self._running.values()]
        wait([*futures, news], return_when=FIRST_COMPLETED)
        self._is_sampling |= any(job.request.temperature for job in self._running)
        patience = math.inf if self._is_sampling else PATIENCE_SHARE * self._rollout.acting_seconds
        wait(futures, min(patience, PATIENCE_SECONDS))

    def _batches_of(self, ready: Sequence[LiveEpisode]) -> list[list[LiveEpisode]]:
        """An episode whose batch has failed gets calls of its own, so that no hint is blamed for another's crash.

        Other retries are kept apart from first tries, since only those may be given kept replies.
        """
        isolated = self._rollout.isolated
        together = [live for live in ready if live.request not in isolated]
        first_tries = [live for live in together if not live.job.is_retry]
        retries = [live for live in together if live.job.is_retry]
        alone = [[live] for live in ready if live.request in isolated]
        return [batch for batch in (first_tries, retries, *alone) if batch]

    def _act(self, batch: Sequence[LiveEpisode]) -> Sequence[str | Exception]:
        rollout = self._rollout
        started = time.monotonic()
        try:
            with timed("the agent"):
                actions = batch[0].job.run(partial(checked_actions, rollout.actor, [live.turn for live in batch]))
        except MempiError:
            raise
        except Exception as error:
            rollout.isolated.update(live.request for live in batch)
            return [error] * len(batch)
        rollout.acting_seconds = time.monotonic() - started
        for live, action in zip(batch, actions, strict=True):
            live.seconds += rollout.acting_seconds / len(batch)
            if isinstance(action, AgentTimeoutError):
                rollout.isolated.add(live.request)
        return actions
