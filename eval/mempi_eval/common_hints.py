"""The guide's commonest hints, each against no hint on the tasks that it was given for."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mempi.episodes.records import COLLECTION, TRAINING, VALIDATION, EpisodeRow
from mempi.errors import MempiError
from mempi.rollout.attempts import Trial
from mempi.runtime.run_episodes import read_episodes
from mempi.runtime.training_record import TrainingRecord
from mempi.types import Episode
from mempi_eval import intervals
from mempi_eval.results import Row
from mempi_eval.tool_names import KnownWords
from mempi_eval.verdict import NO_MEMORY, STAGE_ONE, STAGE_TWO

log = logging.getLogger(__name__)

MAX_HINTS = 10  # for the comparison, and again for Stage 2
# Traces are read only to learn the agent's tools, and no more than these.
BARE_TRACES = 200
TRACES_FOR_A_HINT = 20
# A searched hint is played because its group failed, so beside that group's bare episode it would look too good.
STAGE_TWO_PURPOSES = (TRAINING, VALIDATION)


class _Play(NamedTuple):
    """An episode that is no fault. Its trace stays on the disk until `load` is called."""

    task_id: str
    hint: str | None
    success: bool
    load: Callable[[], Episode]
    world: str = ""


def common_hints(trials: Mapping[str, Sequence[Trial]], run: Path | None) -> list[Row]:
    """A row for each of the commonest hints in a comparison's `trials`, and then in the Stage 2 of `run`."""
    guide = STAGE_TWO if STAGE_TWO in trials else STAGE_ONE
    compared = _plays_of_trials(trials.get(guide, ())), _plays_of_trials(trials.get(NO_MEMORY, ()))
    try:
        trained = _plays_of_stage_two(run) if run and TrainingRecord.read(run) else ([], [])
        known_words = cache(lambda: KnownWords(_loaded([*compared[1], *trained[1]], BARE_TRACES)))
        return [*_rows(f"comparison ({guide})", *compared, known_words), *_rows("Stage 2", *trained, known_words)]
    except MempiError as error:  # the comparison has been paid for, and its table does not need these
        log.warning("the report leaves out the guide's commonest hints: %s", error)
        return []


def _plays_of_trials(trials: Iterable[Trial]) -> list[_Play]:
    """Each first attempt, once for every hint that it was given."""
    episodes = [trial.attempts[0] for trial in trials if not trial.attempts[0].fault]
    return [
        _Play(episode.task.id, hint, episode.success, partial(_itself, episode))
        for episode in episodes
        for hint in list(dict.fromkeys(episode.hints)) or [""]
    ]


def _itself(episode: Episode) -> Episode:
    return episode


def _plays_of_stage_two(run: Path) -> tuple[list[_Play], list[_Play]]:
    """Those with a hint, and those without."""
    rows = [row for row in read_episodes(run, borrowed=True) if row.outcome != "fault" and not row.is_probe]
    stage_two = [row for row in rows if row.purpose in STAGE_TWO_PURPOSES]
    bare = [row for row in stage_two if not row.hint]
    # A deterministic agent's bare episode is paid for once, and that may have been in the collection.
    played_bare = {(row.world, row.task_id) for row in bare}
    collected = [row for row in rows if row.purpose == COLLECTION and not row.hint and not row.temperature]
    bare += [row for row in collected if (row.world, row.task_id) not in played_bare]
    return [_play_of(row) for row in stage_two if row.hint], list(map(_play_of, bare))


def _play_of(row: EpisodeRow) -> _Play:
    return _Play(row.task_id, row.hint, row.success, lambda: row.episode, row.world)


def _rows(
    played_in: str, plays: Sequence[_Play], bare: Sequence[_Play], known_words: Callable[[], KnownWords]
) -> list[Row]:
    uses_by_hint = defaultdict[str, list[_Play]](list)
    for play in plays:
        if play.hint:
            uses_by_hint[play.hint].append(play)
    commonest = sorted(uses_by_hint, key=lambda hint: (-len(uses_by_hint[hint]), hint))[:MAX_HINTS]
    for hint in commonest:  # the agent may call a tool only when it is told to
        for episode in _loaded(uses_by_hint[hint], TRACES_FOR_A_HINT):
            known_words().add(episode)
    bare_success = _success_by_task(bare)
    return [
        {
            "played_in": played_in,
            "hint": hint,
            "uses": len(uses_by_hint[hint]),
            **_against_no_hint(_success_by_task(uses_by_hint[hint]), bare_success),
            "unknown_tools": known_words().unknown_tools(hint),
        }
        for hint in commonest
    ]


def _success_by_task(plays: Iterable[_Play]) -> dict[tuple[str, str], float]:
    successes = defaultdict(list)
    for play in plays:
        successes[play.world, play.task_id].append(play.success)
    return {task: fmean(outcomes) for task, outcomes in successes.items()}


def _against_no_hint(hinted: Mapping[tuple[str, str], float], bare: Mapping[tuple[str, str], float]) -> Row:
    """Each task weighs the same, however often it was played. Only tasks that were played both ways count."""
    tasks = [task for task in hinted if task in bare]
    if not tasks:
        return {"tasks": len(hinted), "success": fmean(hinted.values())}
    gain = intervals.difference(np.array([[hinted[task] - bare[task]] for task in tasks]))
    return {
        "tasks": len(tasks),
        "success": fmean(hinted[task] for task in tasks),
        "success_without": fmean(bare[task] for task in tasks),
        "difference": gain.mean,
        "difference_low": gain.low,
        "difference_high": gain.high,
    }


def _loaded(plays: Sequence[_Play], limit: int) -> Iterable[Episode]:
    """Up to that many of the episodes, spread evenly over them."""
    stride = max(-(-len(plays) // limit), 1)
    return (play.load() for play in plays[::stride])
