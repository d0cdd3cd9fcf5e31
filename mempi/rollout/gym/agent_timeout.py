"""The time-out of a user's own agent.

The agent stays on the thread that made it, since it may hold objects that are bound to that thread, such as an SQLite
connection. So a late call is interrupted with a signal, as Ctrl-C would interrupt it.
"""

import logging
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any, TypeVar

from mempi.agents.base import BaseAgent
from mempi.errors import PACKAGES, MempiError, require, user_location
from mempi.rollout.in_background import PlayerThread
from mempi.types import Agent, Episode, Turn
from mempi.utils.background import in_a_thread
from mempi.utils.hooks import with_defaults

log = logging.getLogger(__name__)

T = TypeVar("T")

# The clean-up after an interruption may hang as well, as a thread pool's does, so it is interrupted in its turn.
REPEAT_SECONDS = 2.0
# After this many different batches in a row without an answer, it is the agent that is down, and not a task.
MAX_UNANSWERED = 5


class _Overdue(BaseException):
    """Not an Exception, which an agent's own retry loop would catch."""


class AgentTimeoutError(TimeoutError):
    """A call of the agent was interrupted for taking longer than `rollout.timeout`."""


def with_timeout(agent: Agent, seconds: float | None) -> Agent:
    """The agent with a time limit on each call. A built-in one gets none: it is slow at times, but does not hang."""
    acts = agent.act_alone if isinstance(agent, BaseAgent) and type(agent).act is BaseAgent.act else agent.act
    return agent if seconds is None or is_built_in(acts) else TimedAgent(agent, seconds)


def is_built_in(method: object) -> bool:
    """Whether the method is one of mempi's own."""
    return str(getattr(method, "__module__", "")).split(".")[0] in PACKAGES


class TimedAgent:
    """Stands in for an agent, and gives a time-out error for each turn of a batch that it does not answer in time."""

    def __init__(self, agent: Agent, seconds: float) -> None:
        self._agent = agent
        self._hooks = with_defaults(agent, BaseAgent)
        self._seconds = seconds
        self._unanswered: set[frozenset[str]] = set()
        self.deterministic = self._hooks.deterministic

    def end_episode(self, episode_id: str, episode: Episode) -> None:
        """Tells the agent. The episode is over and cannot become a fault, so a time-out here stops the run."""
        try:
            _call_within(self._seconds, partial(self._hooks.end_episode, episode_id, episode))
        except AgentTimeoutError as error:
            raise MempiError(f"{type(self._agent).__name__}.end_episode: {error}") from error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    def act(self, turns: Sequence[Turn]) -> Sequence[str | Exception]:
        """An action or an error for each turn."""
        try:
            actions = _call_within(self._seconds, partial(checked_actions, self._agent, turns))
        except AgentTimeoutError as error:
            self._unanswered.add(frozenset(turn.task.id for turn in turns))
            require(
                len(self._unanswered) < MAX_UNANSWERED,
                f"{type(self._agent).__name__}.act ran out of time {MAX_UNANSWERED} times in a row: {error}. If it is "
                "only slow, raise rollout.timeout; the same command goes on from what is saved",
            )
            return [error] * len(turns)
        self._unanswered.clear()
        return actions


def checked_actions(agent: Agent, turns: Sequence[Turn]) -> list[str | Exception]:
    """What the agent answers, which must be an action or an error for each turn."""
    actions = list(agent.act(turns))
    fits = len(actions) == len(turns) and all(isinstance(action, str | Exception) for action in actions)
    require(fits, f"{type(agent).__name__}.act must return one string for each turn")
    return actions


def _abandon_after(seconds: float, call: Callable[[], T]) -> T:
    """For an agent that has left its own thread already, where no signal can reach it."""
    future = in_a_thread(call)
    if not wait([future], min(seconds, threading.TIMEOUT_MAX)).done:
        raise AgentTimeoutError(f"no answer in {seconds:g} s (rollout.timeout)")
    return future.result()


def _call_within(seconds: float, call: Callable[[], T]) -> T:
    if isinstance(threading.current_thread(), PlayerThread):
        return _abandon_after(seconds, call)
    if threading.current_thread() is not threading.main_thread():  # only the main thread handles signals
        return call()
    number = signal.SIGVTALRM  # not SIGALRM, with which an agent may time its own calls
    finished = threading.Event()
    late = threading.Event()
    in_call = True

    def interrupt(*_: object) -> None:
        if in_call and late.is_set():
            raise _Overdue

    def watch() -> None:
        if finished.wait(min(seconds, threading.TIMEOUT_MAX)):
            return
        late.set()
        log.warning("the agent has not answered in %g s (rollout.timeout); interrupting it", seconds)
        while not finished.is_set():
            signal.pthread_kill(main_thread, number)
            finished.wait(min(seconds, REPEAT_SECONDS))

    main_thread = threading.get_ident()
    watchdog = threading.Thread(target=watch, name="mempi-agent-timeout", daemon=True)
    previous = signal.signal(number, interrupt)
    try:
        try:
            watchdog.start()
            return call()
        finally:
            in_call = False
    except _Overdue as overdue:
        location = user_location(overdue)
        waiting = f"; it was at {location}" if location else ""
        raise AgentTimeoutError(f"no answer in {seconds:g} s (rollout.timeout){waiting}") from None
    finally:
        finished.set()
        if watchdog.is_alive():
            watchdog.join()  # a signal that came after the next line would end the process
        signal.signal(number, previous)
