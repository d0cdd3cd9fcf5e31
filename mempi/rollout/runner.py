"""Plays episodes side by side, so that the agent acts on a batch of turns."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mempi.errors import MempiError, first_line, require
from mempi.progress import Progress
from mempi.seeding import derive_seed
from mempi.types import Agent, Context, Episode, Observation, Outcome, Step, Suite, Task, Turn

log = logging.getLogger(__name__)

MIN_FAULTS_TO_STOP = 5


@dataclass(frozen=True)
class Request:
    task_id: str
    hint: str | None = None


@dataclass
class _Live:
    index: int
    hint: str | None
    env: Any
    task: Task
    start: str = ""
    observation: Observation = field(default=Observation(""))
    steps: list[Step] = field(default_factory=list)

    def end(self, outcome: Outcome, feedback: str | None = None) -> Episode:
        score = sum(step.reward for step in self.steps)
        return Episode(self.task, self.start, tuple(self.steps), outcome, score, self.hint, feedback)


class Runner:
    """An exception in the environment or the agent is a fault: retried, then returned as such, never a failure."""

    def __init__(
        self,
        suite: Suite,
        agent: Agent,
        seed: int = 0,
        batch_size: int = 32,
        max_steps: int | None = None,
        retries: int = 2,
        max_fault_share: float = 0.2,
    ) -> None:
        self.suite, self.agent, self.seed, self.max_steps = suite, agent, seed, max_steps
        self.batch_size, self.retries, self.max_fault_share = batch_size, retries, max_fault_share
        self.requested = self.played = self.faults = 0
        self._idle: list[Any] = []
        self._contexts: dict[str, Context] = {}
        self._outcomes: dict[Request, Episode] = {}

    def contexts(self, task_ids: Sequence[str]) -> list[Context]:
        """How each task starts. A task that cannot be started is left out, as a fault."""
        progress = Progress("opening tasks", len(task_ids))
        for task_id in task_ids:
            if task_id not in self._contexts:
                self._open(task_id)
            progress.advance()
        return [self._contexts[task_id] for task_id in task_ids if task_id in self._contexts]

    def play(self, requests: Sequence[Request], label: str = "episodes", agent: Agent | None = None) -> list[Episode]:
        """One episode a request. With the runner's own agent, a request whose outcome is certain is played once."""
        self.requested += len(requests)
        if agent is not None or not (self.agent.deterministic and self.suite.deterministic):
            return self._play_with_retries(requests, agent or self.agent, label)
        new = [request for request in dict.fromkeys(requests) if request not in self._outcomes]
        fresh = dict(zip(new, self._play_with_retries(new, self.agent, label), strict=True))
        self._outcomes.update({request: episode for request, episode in fresh.items() if not episode.fault})
        return [fresh.get(request) or self._outcomes[request] for request in requests]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _open(self, task_id: str) -> None:
        for _ in range(self.retries + 1):
            live = _Live(0, None, None, Task(task_id, ""))
            if (fault := self._guard(live, self._reset)) is None:
                self._idle.append(live.env)
                self._contexts[task_id] = Context(live.task, live.start)
                return
        self._count([fault] if fault else [])

    def _play_with_retries(self, requests: Sequence[Request], agent: Agent, label: str) -> list[Episode]:
        episodes: dict[int, Episode] = {}
        pending = list(range(len(requests)))
        for _ in range(self.retries + 1):
            episodes.update(zip(pending, self._play([requests[i] for i in pending], agent, label), strict=True))
            pending = [index for index in pending if episodes[index].fault]
        ordered = [episodes[index] for index in range(len(requests))]
        self._count(ordered)
        return ordered

    def _count(self, episodes: Sequence[Episode]) -> None:
        self.played += len(episodes)
        for episode in episodes:
            if episode.fault:
                self.faults += 1
                log.warning("fault in task %s: %s", episode.task.id, episode.feedback)
                require(
                    self.faults < MIN_FAULTS_TO_STOP or self.faults <= self.max_fault_share * self.played,
                    f"too many faults among {self.played} episodes; the last: {episode.feedback}",
                )

    def _play(self, requests: Sequence[Request], agent: Agent, label: str) -> list[Episode]:
        waiting, progress = deque(enumerate(requests)), Progress(label, len(requests))
        done: dict[int, Episode] = {}
        running: list[_Live] = []
        while waiting or running:
            finished = len(done)
            while waiting and len(running) < self.batch_size:
                index, request = waiting.popleft()
                live = _Live(index, request.hint, None, Task(request.task_id, ""))
                if fault := self._guard(live, self._reset):
                    done[index] = fault
                else:
                    running.append(live)
            if running:
                done.update(self._advance(running, agent))
            running = [live for live in running if live.index not in done]
            progress.advance(len(done) - finished)
        return [done[index] for index in range(len(requests))]

    def _advance(self, running: Sequence[_Live], agent: Agent) -> dict[int, Episode]:
        turns = [Turn(live.task, live.start, tuple(live.steps), live.observation, live.hint) for live in running]
        try:
            moves = list(zip(running, agent.act(turns), strict=True))
        except MempiError:
            raise
        except Exception as error:
            self._idle.extend(live.env for live in running)
            return {live.index: live.end("fault", _describe("agent", error)) for live in running}
        return {live.index: ended for live, action in moves if (ended := self._guard(live, self._step, action))}

    def _reset(self, live: _Live) -> None:
        live.env = self._idle.pop() if self._idle else self.suite.make_env()
        seen, _ = live.env.reset(seed=derive_seed(self.seed, live.task.id), options={"task_id": live.task.id})
        live.task, live.start, live.observation = Task(live.task.id, seen["goal"]), seen["text"], _observation(seen)

    def _step(self, live: _Live, action: str) -> Episode | None:
        admissible = action in live.observation.actions if live.observation.actions else bool(action)
        seen, reward, terminated, truncated, info = live.env.step(action)
        live.observation = _observation(seen)
        live.steps.append(Step(action, seen["text"], float(reward), admissible))
        if not (terminated or truncated or len(live.steps) == self.max_steps):
            return None
        episode = live.end(
            "success" if info.get("success", terminated and reward > 0) else "failure", info.get("feedback")
        )
        self._idle.append(live.env)
        return episode

    def _guard(self, live: _Live, call: Callable[..., Episode | None], *arguments: str) -> Episode | None:
        try:
            return call(live, *arguments)
        except MempiError:
            raise
        except Exception as error:
            # An environment that has crashed is not used again.
            if live.env is not None:
                with suppress(Exception):
                    live.env.close()
            return live.end("fault", _describe("environment", error))


def _observation(seen: dict[str, Any]) -> Observation:
    return Observation(seen["text"], tuple(seen.get("actions", ())))


def _describe(source: str, error: Exception) -> str:
    return f"{source}: {type(error).__name__}: {first_line(error)}"
