"""What the function and the command share: calls side by side, their time-outs and the spending cap."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any

from mempi.errors import MempiError, SpendingCapError, describe, require
from mempi.rollout.base import Opened, Played, Rollout
from mempi.rollout.own_loop.results import episode_from, result_of
from mempi.rollout.own_loop.task_list import TaskList
from mempi.types import Context, Episode, Request, Task
from mempi.utils.seeding import derive_seed
from mempi.utils.spending import SpendingMeter
from mempi.utils.timing import timed

MAX_TEMPERATURE = 2.0  # the most that chat endpoints take


@dataclass(frozen=True)
class Raised:
    """An error as a call's result. A future cannot carry every kind, such as StopIteration or SystemExit."""

    error: BaseException


@dataclass(frozen=True)
class _Call:
    place: int
    request: Request
    started: float


class OwnLoopRollout(Rollout):
    """One call is one episode. The options are explained in `configs/mempi_configs/env/shared/own_loop.yaml`."""

    option = ""  # the config key that names what is called, for messages

    def __init__(
        self,
        tasks: Any,
        name: str = "tasks",
        concurrency: int = 32,
        timeout: float = 900.0,
        deterministic: bool = False,
        success_score: float | None = None,
        token_price: float = 0.0,
        run_seed: int = 0,
        meter: SpendingMeter | None = None,
    ) -> None:
        require(0 <= concurrency <= 4096, f"env.concurrency must be from 0 to 4096, not {concurrency}")
        require(timeout > 0 and token_price >= 0, "env.timeout must be above 0, and env.token_price at least 0")
        self._meter = meter or SpendingMeter()
        require(self._meter.max_cost is None or token_price, "spending.max_cost needs env.token_price")
        self.suite = self._tasks = TaskList(tasks, name)
        self.deterministic = deterministic
        self.concurrency = concurrency
        self._timeout = timeout
        self._success_score = success_score
        self._token_price = token_price
        self._seed = run_seed

    def call(self, task: Task, hint: str | None, seed: int, temperature: float) -> "Future[Any]":
        """Starts an episode. The future gives what was returned, or `Raised`; cancelling it abandons the episode."""
        raise NotImplementedError

    def open_tasks(self, task_ids: Sequence[str]) -> Opened:
        for place, task in enumerate(map(self._tasks.public, task_ids)):
            yield place, Context(task, task.observation)

    def play(self, requests: Sequence[Request]) -> Played:
        waiting = deque(enumerate(requests))
        running: dict[Future[Any], _Call] = {}
        stop: MempiError | None = None  # raised once the episodes that are being paid for have ended
        try:
            while waiting or running:
                try:
                    while waiting and len(running) < max(self.concurrency, 1):
                        self._meter.permit()
                        call = _Call(*waiting.popleft(), time.monotonic())
                        running[self._start(call.request)] = call
                except SpendingCapError as error:
                    stop = error
                    waiting.clear()
                for future in self._wait(running):
                    call = running.pop(future)
                    yield call.place, self._episode(call, future)
        finally:
            for future in running:
                future.cancel()
        if stop:
            raise stop

    def _start(self, request: Request) -> "Future[Any]":
        # A task's branches share a seed, so that luck is the same for all the hints that are compared.
        seed = derive_seed(self._seed, request.task_id, request.seed) % 2**31
        temperature = min(request.temperature, MAX_TEMPERATURE)
        with timed("the agent"):
            return self.call(self._tasks.private(request.task_id), request.hint, seed, temperature)

    def _wait(self, running: "dict[Future[Any], _Call]") -> "list[Future[Any]]":
        """The calls that have ended or run out of time."""
        if running:
            first_deadline = min(call.started for call in running.values()) + self._timeout
            with timed("the agent"):
                wait(running, max(first_deadline - time.monotonic(), 0), FIRST_COMPLETED)
        now = time.monotonic()
        return [future for future, call in running.items() if future.done() or now - call.started >= self._timeout]

    def _episode(self, call: _Call, future: "Future[Any]") -> Episode:
        task = self._tasks.public(call.request.task_id)
        seconds = time.monotonic() - call.started
        fault = Episode(task, task.observation, (), "fault", hint=call.request.hint, seconds=seconds)
        if future.cancel():
            return replace(fault, feedback=f"{self.option}: no result in {self._timeout:g} s (env.timeout)")
        returned = future.result()
        if isinstance(returned, Raised):
            if isinstance(returned.error, MempiError | KeyboardInterrupt):
                raise returned.error
            return replace(fault, feedback=f"{self.option}: {describe(returned.error)}")
        try:
            result = result_of(returned)
            self._spend(result.tokens)
            return replace(episode_from(result, task, call.request.hint, self._success_score), seconds=seconds)
        except MempiError as error:
            raise MempiError(f"{self.option}, on task {task.id}: {error}") from error

    def _spend(self, tokens: int | None) -> None:
        capped = self._meter.max_cost is not None or self._meter.max_tokens is not None
        require(tokens is not None or not capped, "a spending cap can hold only if every result gives its tokens")
        if tokens:
            self._meter.add(tokens, 0, tokens * self._token_price / 1e6)
