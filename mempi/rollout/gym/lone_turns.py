"""Asks an agent for single turns, many at once, so that each episode goes on as soon as its own reply arrives."""

import asyncio
import inspect
from concurrent.futures import Future
from functools import partial
from threading import Event
from typing import Any

from mempi.agents.base import BaseAgent
from mempi.errors import MempiError
from mempi.llm.threads import STOP
from mempi.rollout.gym.agent_timeout import AgentTimeoutError
from mempi.types import Turn
from mempi.utils.background import DaemonThreads, run_on_event_loop


def acts_alone(agent: object) -> bool:
    """Whether it has an `act_alone`. One that it inherits does not count where it overrides `act`."""
    for owner in (agent, *type(agent).__mro__):
        names = getattr(owner, "__dict__", {})
        if "act_alone" in names or "act" in names:
            return "act_alone" in names and owner is not BaseAgent
    return False


class LoneTurns:
    """The calls of one agent's `act_alone`, each with a time limit unless `timeout` is None."""

    def __init__(self, agent: Any, timeout: float | None, threads: DaemonThreads) -> None:
        self._agent = agent
        self._timeout = timeout
        self._threads = threads

    def ask(self, turn: Turn, stop: Event) -> "Future[str | BaseException]":
        """The action or the error. Once `stop` is set, an endpoint sends no further request for it."""
        return run_on_event_loop(self._answer(turn, stop))

    async def _answer(self, turn: Turn, stop: Event) -> str | BaseException:
        STOP.set(stop)
        limit = asyncio.timeout(self._timeout)
        try:
            async with limit:
                action = await self._threads.run(partial(self._call, turn))
                action = await action if inspect.isawaitable(action) else action
        except BaseException as error:  # a future cannot carry every kind
            if limit.expired():
                return AgentTimeoutError(f"no answer in {self._timeout:g} s (rollout.timeout)")
            return error
        if isinstance(action, str | BaseException):
            return action
        return MempiError(f"{type(self._agent).__name__}.act_alone must return a string")

    def _call(self, turn: Turn) -> Any:
        try:
            return self._agent.act_alone(turn)
        except BaseException as error:
            return error
