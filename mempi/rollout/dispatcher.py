"""The one loop that runs episodes at once: it starts jobs while there is room, and gives each result as it ends.

It runs on its caller's thread, and not on an event loop. So an agent or an environment that needs the main thread has
it, Ctrl-C is an ordinary exception, and the caller may have an event loop of its own.
"""

import heapq
import time
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import count
from threading import Lock
from typing import cast

from mempi.errors import MempiError, SpendingCapError
from mempi.rollout.base import Opened, Played, Rollout
from mempi.rollout.player import Ended, Job, Player, WholeBatches
from mempi.types import Context, Request


class Dispatcher:
    """A queue of jobs, and the loop that feeds them to a player. Any thread may add to it while the loop runs."""

    def __init__(self, new_player: Callable[[], Player]) -> None:
        self._new_player = new_player
        self._waiting: list[tuple[int, int, Job]] = []  # a heap
        self._arrivals = count()
        self._news: Future[None] = Future()
        self.is_abandoned = False
        self._lock = Lock()

    @property
    def has_backlog(self) -> bool:
        """Whether any job waits to be started."""
        return bool(self._waiting)

    def submit(self, job: Job, priority: int = 0) -> None:
        """Jobs start by priority, the lowest first, and then in the order of submitting."""
        with self._lock:
            heapq.heappush(self._waiting, (priority, next(self._arrivals), job))
        self._announce()

    def withdraw(self, jobs: Collection[Job]) -> None:
        """Drops those of the jobs that have not been started."""
        with self._lock:
            self._waiting = sorted(entry for entry in self._waiting if entry[-1] not in jobs)

    def abandon(self) -> None:
        """The loop drops what is under way, and ends."""
        self.is_abandoned = True
        self._announce()

    def results(self, stays_open: bool = False) -> Ended:
        """Plays until no job is left, or with `stays_open` until `abandon`. Closing it abandons what is under way.

        At the spending cap it starts nothing more, and raises once the episodes that are being paid for have ended.
        """
        cap: SpendingCapError | None = None
        with closing(self._new_player()) as player:
            try:
                while True:
                    news = self._next_news()
                    if self.is_abandoned:
                        return
                    if not cap:
                        cap = yield from self._admit(player)
                    if player.under_way:
                        yield from player.advance(news, self.has_backlog)
                    elif cap:
                        raise cap
                    elif stays_open or self.has_backlog:
                        news.result()
                    else:
                        return
            except MempiError:
                player.keep_what_is_paid_for()
                raise

    def _admit(self, player: Player) -> Generator[tuple[Job, Context], None, SpendingCapError | None]:
        """Starts jobs while there is room. Yields those that end at once, and returns the cap if that stopped it."""
        while job := self._take_next(player):
            job.started_at = time.monotonic()
            try:
                known_start = player.start(job)
            except SpendingCapError as cap:
                return cap
            if known_start:
                yield job, known_start
        return None

    def _take_next(self, player: Player) -> Job | None:
        with self._lock:
            if self._waiting and player.has_room(self._waiting[0][-1]):
                return heapq.heappop(self._waiting)[-1]
            return None

    def _next_news(self) -> "Future[None]":
        """Done at the next `submit` or `abandon`. Ask for it before looking at the queue, so that none is missed."""
        with self._lock:
            if self._news.done():
                self._news = Future()
            return self._news

    def _announce(self) -> None:
        with self._lock:
            if not self._news.done():
                self._news.set_result(None)


class DispatchedRollout(Rollout):
    """A rollout that can take another job while some are under way, so that no episode waits for a whole batch."""

    def new_player(self) -> Player:
        """A player with nothing under way."""
        raise NotImplementedError

    def open_tasks(self, task_ids: Sequence[str]) -> Opened:
        return self._try_once([Request(task_id) for task_id in task_ids], only_open=True)

    def play(self, requests: Sequence[Request]) -> Played:
        return cast(Played, self._try_once(requests, only_open=False))

    def _try_once(self, requests: Sequence[Request], only_open: bool) -> Opened:
        dispatcher = Dispatcher(self.new_player)
        for place, request in enumerate(requests):
            dispatcher.submit(Job(place, request, only_open))
        with closing(dispatcher.results()) as results:
            for job, result in results:
                yield job.place, result


def dispatcher_for(rollout: Rollout) -> Dispatcher:
    """An empty dispatcher that plays on the rollout."""
    if isinstance(rollout, DispatchedRollout) and not _has_own_way_to_play(rollout):
        return Dispatcher(rollout.new_player)
    return Dispatcher(partial(WholeBatches, rollout))


def _has_own_way_to_play(rollout: DispatchedRollout) -> bool:
    """A subclass's own `play` or `open_tasks` must not be passed by."""
    methods = [getattr(method, "__func__", None) for method in (rollout.play, rollout.open_tasks)]
    return methods != [DispatchedRollout.play, DispatchedRollout.open_tasks]
