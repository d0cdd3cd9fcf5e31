"""`pilot=true`: a few dozen episodes on training tasks, which tell whether a whole run looks worth paying for."""

import time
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
NEAR_PERFECT = 0.9


@dataclass(frozen=True)
class Pilot:
    """What `pilot.json` holds. Each task is played bare twice, and once with a hint if the bank has any."""

    tasks: int
    episodes: int  # that the pilot played, exploration included
    bare_success: float
    bare_interval: tuple[float, float]
    noisy_tasks: int  # whose two bare episodes scored differently
    hinted_tasks: int
    own_hints: int  # hints that were written for that very task; the others are the nearest task's
    better_with_hint: int  # than both bare episodes
    worse_with_hint: int
    run_episodes: int  # of the whole run, at most
    run_tokens: int | None  # of the agent; None where it reports none
    run_cost: float | None
    run_hours: float  # of playing, at the pilot's pace


def run_pilot(run: RunArtifacts) -> str:
    """Writes `pilot.json`, and returns the account for the user. The whole run reuses what collection plays here."""
    scheduler = across_ranks(run.scheduler, run.process_group.world)
    tasks = sorted(scheduler.suite.task_ids("train"), key=digest)[:TASKS]
    explored, bank = _bank(run, tasks)
    hints = _hints(bank, scheduler, tasks)
    first = {each.task.id: each for each in reversed(explored) if not _from_solutions(run)}
    # Another seed, so that even an agent that is called deterministic plays again.
    requests = [Request(each, seed=1) for each in tasks] + [Request(each, hints[each]) for each in hints]
    requests += [Request(each) for each in tasks if each not in first]
    started = time.monotonic()
    size_before = scheduler.table.size
    with scheduler.working_on(Work(records.PILOT)):
        played = scheduler.play(requests, "pilot")
    if new_episodes := scheduler.table.size - size_before:
        seconds = (time.monotonic() - started) / new_episodes
    else:  # an earlier pilot has played them all
        seconds = fmean(episode.seconds for episode in played) / run.config.rollout.batch_size
    cost = fmean(episode.cost for episode in played)

    episodes = [each for each in [*first.values(), *played] if not each.fault]
    bare = {task: [each for each in episodes if each.task.id == task and not each.hint] for task in tasks}
    bare = {task: pair for task, pair in bare.items() if len(pair) == 2}
    require(bare, "the pilot's episodes ended in faults; dry_run=true checks the agent and the environment")
    hinted = [each for each in episodes if each.hint and each.task.id in bare]
    success = rate(np.array([[each.success for each in pair] for pair in bare.values()], dtype=float))
    sizes = {split: len(scheduler.suite.task_ids(split)) for split in SPLITS}
    total = sum(episode_counts(run.config, sizes).values())
    total = run.config.spending.max_episodes or total
    pilot = Pilot(
        tasks=len(bare),
        episodes=len(played) + (0 if _from_solutions(run) else len(explored)),
        bare_success=success.mean,
        bare_interval=(success.low, success.high),
        noisy_tasks=sum(_outcome(one) != _outcome(other) for one, other in bare.values()),
        hinted_tasks=len(hinted),
        own_hints=len({each.task.id for each in hinted} & {entry.task_id for entry in bank}),
        better_with_hint=sum(_outcome(each) > max(map(_outcome, bare[each.task.id])) for each in hinted),
        worse_with_hint=sum(_outcome(each) < min(map(_outcome, bare[each.task.id])) for each in hinted),
        run_episodes=total,
        run_tokens=round(total * fmean(each.tokens for each in episodes)) or None,
        run_cost=total * cost or None,
        run_hours=total * seconds / 3600,
    )
    write_json(run.folder / PILOT, {"format": FORMAT, **asdict(pilot)})
    return "\n".join([*_account(pilot), f"pilot: {run.folder / PILOT}"])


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
        f"  hints:      {pilot.better_with_hint} of {pilot.hinted_tasks} tasks did better than in both bare episodes, "
        f"and {pilot.worse_with_hint} worse; {pilot.own_hints} had a hint that was written for them"
    )
    tokens = f", {pilot.run_tokens:,} agent tokens" if pilot.run_tokens else ""
    cost = f", a cost of {pilot.run_cost:,.2f}" if pilot.run_cost else ""
    yield (
        f"  whole run:  at most {pilot.run_episodes:,} episodes{tokens}{cost} and {pilot.run_hours:.2g} hours of "
        "playing at this pace, besides the guide's own training and the baselines' fitting"
    )
    yield _advice(pilot)


def _advice(pilot: Pilot) -> str:
    moved = pilot.better_with_hint + pilot.worse_with_hint
    # Without any effect, the hinted episode of three is the odd one out half as often as one of the two bare ones.
    by_chance = pilot.noisy_tasks / 2
    if pilot.bare_success >= NEAR_PERFECT:
        return "Not worth it on these tasks: the agent solves nearly all of them alone."
    if not pilot.hinted_tasks:
        return (
            "Not yet: the episodes gave no hints. Try hinter=openai, more exploration, or hints of your own as bank=."
        )
    if pilot.better_with_hint > by_chance + 1:
        return "Worth trying: the agent has room to improve, and hints help it more often than its noise would."
    if moved > by_chance + 1:
        return "Uncertain: the agent reads hints, but these do not clearly help it. Read them, or try another hinter."
    return "Doubtful: hints change no more than noise does. Check that the hint reaches the agent's prompt."
