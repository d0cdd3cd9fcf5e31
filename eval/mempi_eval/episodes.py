"""A comparison's `episodes.jsonl`: one line for each attempt of each memory."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from mempi.bank.secrets import episodes_without_secrets
from mempi.errors import MempiError
from mempi.rollout.attempts import Trial
from mempi.rollout.episode_json import episode_of, episode_record
from mempi.types import Episode
from mempi.utils.files import check_format, write_jsonl

FORMAT = 1
EPISODES = "episodes.jsonl"


def write_trials(folder: Path, trials: Mapping[str, Sequence[Trial]]) -> None:
    """Writes every attempt of each memory's trials to the folder's `episodes.jsonl`, without timings.

    The report and W&B read that file, so the secrets in it are hidden.
    """
    lines = (
        {"format": FORMAT, "memory": name, "attempt": number, "counted": number == trial.counted}
        | {key: value for key, value in episode_record(episode).items() if key != "seconds"}  # equal runs, equal files
        for name, its_trials in trials.items()
        for trial in its_trials
        for number, episode in enumerate(episodes_without_secrets(trial.attempts))
    )
    write_jsonl(folder / EPISODES, lines)


def read_trials(folder: Path) -> dict[str, list[Trial]]:
    """Each memory's trials, from the folder's `episodes.jsonl`."""
    lines: dict[str, dict[str, list[tuple[Episode, bool]]]] = defaultdict(lambda: defaultdict(list))
    with (folder / EPISODES).open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line) if line.strip() else None
                if record:
                    check_format(f"{folder / EPISODES}, line {number}", record["format"], FORMAT)
                    episode = episode_of(record)
                    lines[record["memory"]][episode.task.id].append((episode, record.get("counted", True)))
            except (KeyError, RecursionError, TypeError, ValueError) as error:
                raise MempiError(f"{folder / EPISODES}, line {number}: not an episode ({error})") from error
    return {
        name: [
            Trial(tuple(e for e, _ in each), max(range(len(each)), key=lambda i: each[i][1])) for each in by.values()
        ]
        for name, by in lines.items()
    }
