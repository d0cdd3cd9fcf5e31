"""Episodes across ranks. The leader deals requests out and takes episodes in as they end; retries stay its job."""

import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from mempi.rollout.gym.live_episode import Request
from mempi.rollout.records import episode_of
from mempi.rollout.scheduler import Ending, Runner
from mempi.types import Episode, Step
from mempi.utils.spending import Meter
from mempi_configs.schema import RunConfig
from mempi_eval.assembly import open_runner
from mempi_eval.command import LOGGERS
from mempi_eval.ranks.team import Team


def lead(team: Team, runner: Runner, splits: Sequence[str], meter: Meter) -> None:
    """Has the others open the suite, now that its tasks are screened."""
    if team.size > 1:
        team.meter = meter
        runner.deal = partial(_deal, team)
        team.order("open", splits=list(splits))


def follow(config: RunConfig, team: Team, jobs: Mapping[str, Callable[..., object]] | None = None) -> None:
    """A job is called with the runner and the order's arguments."""
    for name in LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    orders = team.orders()
    for _, opening in orders:
        team.meter = meter = Meter(**asdict(config.spending))
        with open_runner(config, opening["splits"], meter, team.players) as runner:
            for job, arguments in orders:
                (partial(_play, team) if job == "play" else (jobs or {})[job])(runner, **arguments)


def _deal(team: Team, requests: Sequence[Request], play: Callable[[Sequence[Request]], Ending]) -> Ending:
    busy = set(range(1, min(team.players, len(requests))))
    for rank in busy:
        team.send(rank, ["play", {"requests": list(map(asdict, requests[rank :: team.players]))}])

    def arrived() -> Iterator[tuple[int, Episode]]:
        for rank in sorted(busy):
            while rank in busy and team.has_mail(rank):
                if message := team.receive(rank):
                    yield rank + message[0] * team.players, episode_of(message[1])
                else:
                    busy.remove(rank)

    own: Generator[tuple[int, Episode], None, None] = play(team.share(requests))
    with closing(own):
        for place, episode in own:
            yield place * team.players, episode
            yield from arrived()
    while busy:
        team.wait_until(lambda: any(map(team.has_mail, busy)))
        yield from arrived()
    team.sync_spending()


def _play(team: Team, runner: Runner, requests: list[dict[str, Any]]) -> None:
    wanted = [replace(Request(**each), prefix=tuple(Step(**step) for step in each["prefix"])) for each in requests]
    for place, episode in runner.try_once(wanted):
        team.send(0, [place, asdict(episode)])
    team.sync_spending()
    team.send(0, None)
