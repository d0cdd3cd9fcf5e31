"""`pilot=true`: plays a few training tasks with and without hints, until it can tell whether hints help."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean

import numpy as np

from mempi.episodes import records
from mempi.episodes.records import Work
from mempi.errors import require
from mempi.memory.search import EMBEDDING_MODEL
from mempi.memory.store import Store
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.distributed.sharded_rollout import across_ranks
from mempi.runtime.run_folder import BANK, FORMAT, PILOT
from mempi.types import SPLITS, Bank, Episode, Request
from mempi.utils.files import write_json
from mempi.utils.seeding import digest
from mempi_eval.intervals import rate
from mempi_train.cost_estimates import episode_counts
from mempi_train.run_artifacts import RunArtifacts

TASKS = 12
TRIES = 3
MAX_EPISODES = 150
NEAR_PERFECT = 0.9
# In standard errors. It is looked for after each of about five rounds, and chance passes it in 3% of all pilots.
CLEAR_EFFECT = 2.4
SOME_EFFECT = 1.0


@dataclass(frozen=True)
class Pilot:
    """What `pilot.json` holds. In each round, every task is played bare and with a hint."""

    tasks: int
    episodes: int  # that the pilot played, exploration included
    bare_success: float
    bare_interval: tuple[float, float]
    noisy_tasks: int  # whose bare episodes did not all score alike
    hinted_tasks: int
    own_hints: int  # hints that were written for that very task; the others are the nearest task's
    better_with_hint: int  # on average
    worse_with_hint: int
    gain: float  # of a hinted episode over the bare one of its round: in success, or in score where none differs
    gain_error: float  # its standard error, if hints did nothing
    run_episodes: int  # of the whole run, at most
    run_tokens: int | None  # of the agent; None where it reports none
    run_cost: float | None
    run_hours: float  # of playing, at the pilot's pace


class _Trials:
    """The pilot's episodes. Exploration chose the hints, so its own episodes are no fair control for them."""

    def __init__(self, first_tries: Mapping[str, Episode]) -> None:
        self.bare = {task_id: [episode] for task_id, episode in first_tries.items() if not episode.fault}
        self.pairs: list[tuple[Episode, Episode]] = []  # a bare and a hinted episode of one task and one round
        self.played: list[Episode] = []

    def add_round(self, episodes: Sequence[Episode]) -> None:
        """Takes in a round's episodes."""
        self.played += episodes
        sound = [episode for episode in episodes if not episode.fault]
        bare = {episode.task.id: episode for episode in sound if not episode.hint}
        for task_id, episode in bare.items():
            self.bare.setdefault(task_id, []).append(episode)
        self.pairs += [(bare[hinted.task.id], hinted) for hinted in sound if hinted.hint and hinted.task.id in bare]

    @property
    def noisy_tasks(self) -> int:
        """How many have scored differently without a hint."""
        return sum(len(set(map(_outcome, episodes))) > 1 for episodes in self.bare.values())

    @property
    def gains(self) -> list[tuple[str, float]]:
        """Each pair's task, and what its hint gained."""
        by_success = any(bare.success != hinted.success for bare, hinted in self.pairs)
        return [
            (bare.task.id, hinted.success - bare.success if by_success else hinted.score - bare.score)
            for bare, hinted in self.pairs
        ]

    @property
    def effect(self) -> tuple[float, float]:
        """The mean gain, and its standard error."""
        gains = [gain for _, gain in self.gains] or [0.0]
        return fmean(gains), math.sqrt(sum(gain**2 for gain in gains)) / len(gains)

    @property
    def is_conclusive(self) -> bool:
        """Whether the effect is clear, or nothing is noisy, so that another round would only repeat the last."""
        gain, error = self.effect
        has_replayed = any(len(episodes) > 1 for episodes in self.bare.values())
        return has_replayed and (not self.noisy_tasks or abs(gain) > CLEAR_EFFECT * error)


def run_pilot(run: RunArtifacts) -> str:
    """Writes `pilot.json`, and returns the account for the user. The whole run reuses what collection plays here."""
    scheduler = across_ranks(run.scheduler, run.process_group.world)
    tasks = sorted(scheduler.suite.task_ids("train"), key=digest)[:TASKS]
    explored, bank = _bank(run, tasks)
    explored = [] if _from_solutions(run) else explored
    hints = _hints(bank, scheduler, tasks)
    trials = _Trials({episode.task.id: episode for episode in reversed(explored)})

    started = time.monotonic()
    size_before = scheduler.table.size
    rounds = max((MAX_EPISODES - len(explored)) // (len(tasks) + len(hints)), 1) if hints else 2
    with scheduler.working_on(Work(records.PILOT)):
        for seed in range(1, rounds + 1):  # with another seed, even an agent that is called deterministic plays again
            requests = [Request(task_id, seed=seed) for task_id in tasks]
            requests += [Request(task_id, hint, seed=seed) for task_id, hint in hints.items()]
            if seed > 1 and (trials.is_conclusive or scheduler.ledger.budget.spare < len(requests)):
                break
            trials.add_round(scheduler.play(requests, f"pilot, round {seed}"))
    if new_episodes := scheduler.table.size - size_before:
        seconds = (time.monotonic() - started) / new_episodes
    else:  # an earlier pilot has played them all
        seconds = fmean(episode.seconds for episode in trials.played) / run.config.rollout.batch_size

    pilot = _summary(run, trials, bank, len(explored), seconds)
    write_json(run.folder / PILOT, {"format": FORMAT, **asdict(pilot)})
    return "\n".join([*_account(pilot), f"pilot: {run.folder / PILOT}"])


def _summary(run: RunArtifacts, trials: _Trials, bank: Bank, explored: int, seconds_an_episode: float) -> Pilot:
    sound = [episode for episode in trials.played if not episode.fault]
    require(
        sound and trials.bare, "the pilot's episodes ended in faults; dry_run=true checks the agent and the environment"
    )
    plays = min(map(len, trials.bare.values()))
    success = rate(np.array([[episode.success for episode in bare[-plays:]] for bare in trials.bare.values()], float))
    gain_by_task = defaultdict[str, float](float)
    for task_id, gain in trials.gains:
        gain_by_task[task_id] += gain
    gain, gain_error = trials.effect
    sizes = {split: len(run.scheduler.suite.task_ids(split)) for split in SPLITS}
    total = run.config.spending.max_episodes or sum(episode_counts(run.config, sizes).values())
    return Pilot(
        tasks=len(trials.bare),
        episodes=explored + len(trials.played),
        bare_success=success.mean,
        bare_interval=(success.low, success.high),
        noisy_tasks=trials.noisy_tasks,
        hinted_tasks=len(gain_by_task),
        own_hints=len(gain_by_task.keys() & {entry.task_id for entry in bank}),
        better_with_hint=sum(task_gain > 0 for task_gain in gain_by_task.values()),
        worse_with_hint=sum(task_gain < 0 for task_gain in gain_by_task.values()),
        gain=gain,
        gain_error=gain_error,
        run_episodes=total,
        run_tokens=round(total * fmean(episode.tokens for episode in sound)) or None,
        run_cost=total * fmean(episode.cost for episode in sound) or None,
        run_hours=total * seconds_an_episode / 3600,
    )


def _bank(run: RunArtifacts, tasks: Sequence[str]) -> tuple[list[Episode], Bank]:
    """The user's own bank, or else a small one, with the episodes behind it."""
    config = run.config
    if (run.folder / BANK).exists():
        return [], run.collect()
    brief = replace(config, collect=replace(config.collect, tries=min(config.collect.tries, TRIES)))
    collection = replace(run.collection(), config=brief)
    episodes = [*collection.explore(tasks), *collection.solutions(tasks)]
    return episodes, collection.hints(episodes)


def _from_solutions(run: RunArtifacts) -> bool:
    """Whether any of the bank's episodes may be a task's own solution, and not the agent's work."""
    config = run.config
    sources = [config.collect.source or node.get("collect_source") for node in (config.env, *config.mix.values())]
    return run.scheduler.rollout.has_turns and any(source in ("reference", "auto") for source in sources)


def _hints(bank: Bank, scheduler: Scheduler, tasks: Sequence[str]) -> Mapping[str, str]:
    """Each task's own first hint, or else that of the nearest task."""
    if not bank:
        return {}
    store = Store(EMBEDDING_MODEL)
    store.fill(bank)
    starts = scheduler.contexts(tasks)
    nearest = zip(starts, store.nearest(starts, "bm25", 1), strict=True)
    hints = {start.task.id: found[0].entry.hint if found else bank[0].hint for start, found in nearest}
    return hints | {entry.task_id: entry.hint for entry in reversed(bank) if entry.task_id in hints}


def _outcome(episode: Episode) -> tuple[bool, float]:
    return episode.success, episode.score


def _account(pilot: Pilot) -> Iterator[str]:
    low, high = pilot.bare_interval
    yield f"A pilot of {pilot.episodes} episodes on {pilot.tasks} training tasks; so few give only a rough guide."
    yield f"  alone:      success {pilot.bare_success:.2f} [{low:.2f}, {high:.2f}]"
    yield f"  noise:      {pilot.noisy_tasks} of {pilot.tasks} tasks scored differently when played again"
    yield (
        f"  hints:      {pilot.better_with_hint} of {pilot.hinted_tasks} tasks did better with one, and "
        f"{pilot.worse_with_hint} worse, a gain of {pilot.gain:+.2f} ± {2 * pilot.gain_error:.2f}; "
        f"{pilot.own_hints} had a hint that was written for them"
    )
    tokens = f", {pilot.run_tokens:,} agent tokens" if pilot.run_tokens else ""
    cost = f", a cost of {pilot.run_cost:,.2f}" if pilot.run_cost else ""
    yield (
        f"  whole run:  at most {pilot.run_episodes:,} episodes{tokens}{cost} and {pilot.run_hours:.2g} hours of "
        "playing at this pace, besides the guide's own training and the baselines' fitting"
    )
    yield _advice(pilot)


def _advice(pilot: Pilot) -> str:
    if pilot.bare_success >= NEAR_PERFECT:
        return "Not worth it on these tasks: the agent solves nearly all of them alone."
    if not pilot.hinted_tasks:
        return (
            "Not yet: the episodes gave no hints. Try hinter=openai, more exploration, or hints of your own as bank=."
        )
    if pilot.noisy_tasks:
        helps = pilot.gain > CLEAR_EFFECT * pilot.gain_error
        is_read = pilot.gain < -CLEAR_EFFECT * pilot.gain_error
    else:  # every difference is the hint's doing
        helps = pilot.better_with_hint > pilot.worse_with_hint + 1
        is_read = pilot.better_with_hint + pilot.worse_with_hint > 1
    if helps:
        return "Worth trying: the agent has room to improve, and hints help it more than its noise would."
    if is_read:
        return "Uncertain: the agent reads hints, but these do not clearly help it. Read them, or try another hinter."
    unseen_gain = max(pilot.gain, 0) + 2 * pilot.gain_error
    limit = f" The pilot cannot rule out a gain of up to {unseen_gain:.2f}." if pilot.noisy_tasks else ""
    if pilot.noisy_tasks and pilot.gain > SOME_EFFECT * pilot.gain_error:
        return f"Cannot tell: hints may help a little, but the agent's noise could give as much.{limit}"
    return f"Doubtful: hints change no more than noise does. Check that the hint reaches the agent's prompt.{limit}"
