"""What the function and the command share: calls side by side, their time-outs and the spending cap."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from mempi.errors import MempiError, SpendingCapError, require
from mempi.rollout.base import Opened, Played, Rollout
from mempi.rollout.faults import cause_of, fault_kind_of
from mempi.rollout.job_queue import JobQueue
from mempi.rollout.occupancy import NO_WORK, OCCUPANCY
from mempi.rollout.own_loop.clock import EpisodeClock
from mempi.rollout.own_loop.data_copy import copy_plain_data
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
    clock: EpisodeClock


class OwnLoopRollout(Rollout):
    """One call is one episode. The options are explained in `configs/mempi_configs/env/shared/own_loop.yaml`."""

    option = ""  # the config key that names what is called, for messages
    incidental_options = ("concurrency", "timeout", "token_price")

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
        self._queue_moved_at = 0.0  # when an episode was last seen to begin

    def call(self, task: Task, hint: str | None, seed: int, temperature: float) -> "Future[Any]":
        """Starts an episode. The future gives what was returned, or `Raised`; cancelling it abandons the episode."""
        raise NotImplementedError

    def open_tasks(self, task_ids: Sequence[str]) -> Opened:
        for place, task_id in enumerate(task_ids):
            yield place, self._opening(task_id)

    def play(self, requests: Sequence[Request]) -> Played:
        return cast(Played, self.play_queue(JobQueue.of(requests)))

    def play_queue(self, queue: JobQueue) -> Opened:
        running: dict[Future[Any], _Call] = {}
        stop: MempiError | None = None  # raised once the episodes that are being paid for have ended
        try:
            while not queue.is_done(len(running)) and (running or not stop):
                change = queue.next_change()
                try:
                    yield from () if stop else self._admit(queue, running)
                except SpendingCapError as error:
                    stop = error
                if running or not (stop or queue.is_done(0)):
                    for future in self._wait(running, change):
                        call = running.pop(future)
                        yield call.place, self._episode(call, future)
        finally:
            for future in running:
                future.cancel()
        if stop:
            raise stop

    def _opening(self, task_id: str) -> Context:
        task = self._tasks.public(task_id)
        return Context(task, task.observation)

    def _admit(self, queue: JobQueue, running: "dict[Future[Any], _Call]") -> Opened:
        while (job := queue.first) and (job.only_open or len(running) < max(self.concurrency, 1)):
            queue.take(job)
            if job.only_open:
                yield job.place, self._opening(job.request.task_id)
                continue
            self._meter.permit()
            call = _Call(job.place, job.request, EpisodeClock())
            running[job.run(partial(self._start, job.request, call.clock))] = call

    def _start(self, request: Request, clock: EpisodeClock) -> "Future[Any]":
        # A task's branches share a seed, so that luck is the same for all the hints that are compared.
        seed = derive_seed(self._seed, request.task_id, request.seed) % 2**31
        temperature = min(request.temperature, MAX_TEMPERATURE)
        task = self._tasks.private(request.task_id)
        task = replace(task, data=copy_plain_data(task.data))
        with timed("the agent"), clock.as_current():
            return self.call(task, request.hint, seed, temperature)

    def _wait(self, running: "dict[Future[Any], _Call]", change: "Future[None]") -> "list[Future[Any]]":
        """The calls that have ended or run out of time, once there is one or the queue has changed."""
        if not running:
            change.result()
        else:
            since = time.monotonic()
            # A queued episode may begin at any moment, and then has no more than the time-out.
            first_deadline = min(*self._deadlines(running).values(), since + self._timeout)
            with timed("the agent"):
                wait([*running, change], max(first_deadline - since, 0), FIRST_COMPLETED)
            OCCUPANCY.add(since, len(running), {NO_WORK: max(self.concurrency - len(running), 0)})
        now = time.monotonic()
        return [future for future, deadline in self._deadlines(running).items() if future.done() or now >= deadline]

    def _deadlines(self, running: "dict[Future[Any], _Call]") -> "dict[Future[Any], float]":
        starts = [call.clock.started for call in running.values() if not call.clock.is_queued]
        self._queue_moved_at = max([self._queue_moved_at, *starts])
        return {future: call.clock.deadline(self._timeout, self._queue_moved_at) for future, call in running.items()}

    def _episode(self, call: _Call, future: "Future[Any]") -> Episode:
        task = self._tasks.public(call.request.task_id)
        seconds = time.monotonic() - call.clock.started
        fault = Episode(task, task.observation, (), "fault", hint=call.request.hint, seconds=seconds)
        if future.cancel():
            if call.clock.is_queued:
                cause = f"{self.option}: it could not begin in {self._timeout:g} s, as another blocks the event loop"
                return replace(fault, feedback=cause, fault_kind="outage")
            cause = f"{self.option}: no result in {self._timeout:g} s (env.timeout)"
            return replace(fault, feedback=cause, fault_kind="timeout")
        returned = future.result()
        if isinstance(returned, Raised):
            if isinstance(returned.error, MempiError | KeyboardInterrupt):
                raise returned.error
            return replace(
                fault, feedback=cause_of(returned.error, self.option), fault_kind=fault_kind_of(returned.error)
            )
        try:
            result = result_of(returned)
            cost = self._spend(result.tokens)
            episode = episode_from(result, task, call.request.hint, self._success_score)
            return replace(episode, seconds=seconds, cost=cost)
        except MempiError as error:
            raise MempiError(f"{self.option}, on task {task.id}: {error}") from error

    def _spend(self, tokens: int | None) -> float:
        """Counts an episode's tokens, and returns their cost."""
        is_countable = tokens is not None or not self._meter.is_capped
        require(is_countable, "a cap on tokens or cost can hold only if every result gives its tokens")
        cost = (tokens or 0) * self._token_price / 1e6
        if tokens:
            self._meter.add(tokens, 0, cost)
        return cost
