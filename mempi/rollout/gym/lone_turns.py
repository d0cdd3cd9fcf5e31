"""Asks an agent for single turns, many at once, so that each episode goes on as soon as its own reply arrives."""

import math
import time
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from threading import Event
from typing import TYPE_CHECKING, Any, cast

from mempi.agents.base import BaseAgent
from mempi.errors import MempiError, require
from mempi.llm.threads import STOP
from mempi.rollout.gym.agent_timeout import is_built_in
from mempi.rollout.gym.player import GymPlayer
from mempi.rollout.occupancy import BATCH_SIZE, ENVIRONMENTS, NO_WORK, OCCUPANCY, WORKERS
from mempi.rollout.player import Ended
from mempi.rollout.timed_call import Raised, TimedCall, start_call, wait_for_any
from mempi.types import Turn
from mempi.utils.timing import timed

if TYPE_CHECKING:
    from mempi.rollout.gym.loop import GymRollout


def acts_alone(agent: object) -> bool:
    """Whether it has an `act_alone`. One that it inherits does not count where it overrides `act`."""
    for owner in (agent, *type(agent).__mro__):
        names = getattr(owner, "__dict__", {})
        if "act_alone" in names or "act" in names:
            return "act_alone" in names and owner is not BaseAgent
    return False


class LoneTurns(GymPlayer):
    """Plays through the agent's `act_alone`. A built-in agent's calls have no time limit."""

    def __init__(self, rollout: "GymRollout", agent: Any) -> None:
        super().__init__(rollout)
        self._agent = agent
        self._timeout = math.inf if is_built_in(agent.act_alone) else rollout.timeout or math.inf
        self._stop = Event()  # once it is set, an endpoint sends no further request

    def advance(self, news: "Future[None]", has_backlog: bool) -> Ended:
        self._wait(news, has_backlog)
        for live in list(self._running.values()):
            if live.reply and live.reply.is_over:
                reply, live.reply = live.reply, None
                live.seconds += time.monotonic() - reply.started_at
                yield from self._take_action(live, self._action_in(reply))
        ready = yield from self._hear_environments()
        asked = ready[: self._rollout.turns_at_once - len(self._replies())]
        self._begin_turns(asked)
        for live in asked:
            live.reply = live.job.run(partial(self._ask, live.turn))

    def keep_what_is_paid_for(self) -> None:
        """Waits for the replies that are on their way, which get journaled."""
        self._stop.set()
        while outstanding := [reply for reply in self._replies() if not reply.is_over]:
            wait_for_any(outstanding)

    def close(self) -> None:
        self._stop.set()
        for reply in self._replies():
            reply.future.cancel()
        super().close()

    def _replies(self) -> list[TimedCall]:
        return [live.reply for live in self._running.values() if live.reply]

    def _ask(self, turn: Turn) -> TimedCall:
        variables = copy_context()
        variables.run(STOP.set, self._stop)
        start = partial(start_call, partial(self._agent.act_alone, turn), self._rollout.threads)
        return variables.run(TimedCall, start, self._timeout, "rollout.timeout")

    def _action_in(self, reply: TimedCall) -> str | BaseException:
        outcome = reply.outcome()
        action = outcome.error if isinstance(outcome, Raised) else outcome
        if isinstance(action, MempiError | KeyboardInterrupt):
            raise action
        require(isinstance(action, str | BaseException), f"{type(self._agent).__name__}.act_alone must return a string")
        return cast(str | BaseException, action)

    def _wait(self, news: "Future[None]", has_backlog: bool) -> None:
        """Until an environment or the agent has answered, or there is news."""
        replies = self._replies()
        free_turns = self._rollout.turns_at_once - len(replies)
        others = [live for live in self._running.values() if not live.reply]
        # An episode that only waits for a free turn has nothing to wait on.
        environments = [live.pending for live in others if free_turns or not live.is_ready]
        since = time.monotonic()
        with timed("the agent" if replies else "environments"):
            wait_for_any(replies, [*environments, news])
        stepping = min(len(others), free_turns)
        OCCUPANCY.add(since, len(replies), {ENVIRONMENTS: stepping, self._why_idle(has_backlog): free_turns - stepping})

    def _why_idle(self, has_backlog: bool) -> str:
        if not has_backlog:
            return NO_WORK
        return BATCH_SIZE if self.under_way == self._rollout.batch_size else WORKERS
