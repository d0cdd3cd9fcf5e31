"""What the function and the command share: one call is one episode, and its result is read and paid for."""

import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from mempi.errors import MempiError, require
from mempi.rollout.dispatcher import DispatchedRollout
from mempi.rollout.faults import cause_of, fault_kind_of
from mempi.rollout.occupancy import NO_WORK, OCCUPANCY
from mempi.rollout.own_loop.data_copy import copy_plain_data
from mempi.rollout.own_loop.results import episode_from, result_of
from mempi.rollout.own_loop.task_list import TaskList
from mempi.rollout.player import Ended, Job, Player
from mempi.rollout.timed_call import OverdueError, Raised, TimedCall, wait_for_any
from mempi.types import Context, Episode, Request, Task
from mempi.utils.seeding import derive_seed
from mempi.utils.spending import SpendingMeter
from mempi.utils.timing import timed

MAX_TEMPERATURE = 2.0  # the most that chat endpoints take


class OwnLoopRollout(DispatchedRollout):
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

    def call(self, task: Task, hint: str | None, seed: int, temperature: float) -> "Future[Any]":
        """Starts an episode. The future gives what was returned, or `Raised`; cancelling it abandons the episode."""
        raise NotImplementedError

    def new_player(self) -> Player:
        return _Calls(self)

    def start_of(self, task_id: str) -> Context:
        """How the task starts."""
        task = self._tasks.public(task_id)
        return Context(task, task.observation)

    def begin(self, request: Request) -> TimedCall:
        """Starts the request's episode, unless the spending cap is reached."""
        self._meter.permit()
        # A task's branches share a seed, so that luck is the same for all the hints that are compared.
        seed = derive_seed(self._seed, request.task_id, request.seed) % 2**31
        temperature = min(request.temperature, MAX_TEMPERATURE)
        task = self._tasks.private(request.task_id)
        task = replace(task, data=copy_plain_data(task.data))
        with timed("the agent"):
            return TimedCall(partial(self.call, task, request.hint, seed, temperature), self._timeout, "env.timeout")

    def episode_of(self, request: Request, call: TimedCall) -> Episode:
        """The episode of a call that is over."""
        task = self._tasks.public(request.task_id)
        seconds = time.monotonic() - call.started_at
        returned = call.outcome()
        if isinstance(returned, Raised):
            error = returned.error
            if isinstance(error, MempiError | KeyboardInterrupt):
                raise error
            cause = f"{self.option}: {error}" if isinstance(error, OverdueError) else cause_of(error, self.option)
            fault = Episode(task, task.observation, (), "fault", hint=request.hint, seconds=seconds)
            return replace(fault, feedback=cause, fault_kind=fault_kind_of(error))
        try:
            result = result_of(returned)
            cost = self._spend(result.tokens)
            episode = episode_from(result, task, request.hint, self._success_score)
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


class _Calls(Player):
    """The calls under way, of which there are at most `concurrency`."""

    def __init__(self, rollout: OwnLoopRollout) -> None:
        self._rollout = rollout
        self._calls: dict[Job, TimedCall] = {}

    @property
    def under_way(self) -> int:
        return len(self._calls)

    def has_room(self, job: Job) -> bool:
        return job.only_open or self.under_way < max(self._rollout.concurrency, 1)

    def start(self, job: Job) -> Context | None:
        if job.only_open:
            return self._rollout.start_of(job.request.task_id)
        self._calls[job] = job.run(partial(self._rollout.begin, job.request))
        return None

    def advance(self, news: "Future[None]", has_backlog: bool) -> Ended:
        since = time.monotonic()
        with timed("the agent"):
            wait_for_any(self._calls.values(), [news])
        OCCUPANCY.add(since, self.under_way, {NO_WORK: max(self._rollout.concurrency - self.under_way, 0)})
        for job in [job for job, call in self._calls.items() if call.is_over]:
            yield job, self._rollout.episode_of(job.request, self._calls.pop(job))

    def close(self) -> None:
        for call in self._calls.values():
            call.future.cancel()
