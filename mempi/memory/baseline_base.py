"""What the built-in baselines share: a search on the validation split, a tally of their model's work, and storage."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from mempi.errors import MempiError, first_line, require
from mempi.memory.base import BaseMemory, Tally
from mempi.models.freeing import release
from mempi.objective.rewards import outcome_minus_length
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.runtime.migrate import migrated_memory
from mempi.types import Bank, Context, Episode, Guidance, LanguageModel
from mempi.utils.files import json_object, read_json, write_json
from mempi.utils.own_files import OwnFiles, files_under

log = logging.getLogger(__name__)

FORMAT = 1
STATE = "memory.json"
# What the baselines saved in the releases that kept no list of their files.
EARLIER_FILES = (
    *(STATE, "searched.json", "entries.jsonl", "replay.jsonl", "queued.jsonl", "adapters.safetensors"),
    *("screenshots", "frames", "lessons", "module", "parammem", "guide", "selector", "manager", "version-[0-9]*"),
)


def listed(value: Any) -> list[Any]:
    """A list or tuple as a list, and any other value as a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def episode_reward(episode: Episode) -> float:
    """An episode's reward for a memory that learns: 1 for a success, and for a failure less, rising with its score."""
    return 1.0 if episode.success else outcome_minus_length(episode, 0.0, length_weight=0.0, partial_credit=1.0)


def success_rate(episodes: Sequence[Episode]) -> float:
    """The share of successes among the episodes that are not faults, or 0 if there are none."""
    return fmean([episode.success for episode in episodes if not episode.fault] or [0.0])


def mean_reward(episodes: Sequence[Episode]) -> float:
    """The mean `episode_reward` of the episodes that are not faults, or 0 if there are none."""
    return fmean([episode_reward(episode) for episode in episodes if not episode.fault] or [0.0])


def merit(episodes: Sequence[Episode]) -> tuple[float, float]:
    """What ranks two settings on validation: success, and then the score, which is all that some tasks have."""
    return success_rate(episodes), fmean([episode.score for episode in episodes if not episode.fault] or [-math.inf])


def search_options(
    label: str, choices: Mapping[str, Sequence[Any]], chosen: dict[str, Any], validate: Callable[[], Sequence[Episode]]
) -> list[dict[str, Any]]:
    """Sets each option in `chosen` to its value of most `merit`, in turn. `validate` plays `chosen` as it then is.

    Returns what was tried, each with its success.
    """
    tried: dict[str, dict[str, Any]] = {}
    merits: dict[str, tuple[float, float]] = {}

    def merit_with(name: str, value: Any) -> tuple[float, float]:
        chosen[name] = value
        if (key := repr(chosen)) not in tried:
            merits[key] = merit(validate())
            tried[key] = {**chosen, "success": merits[key][0]}
            log.info("%s with %s=%.40r: %.3f on validation", label, name, value, tried[key]["success"])
        return merits[key]

    for name, values in choices.items():
        if len(values) > 1:
            found = [merit_with(name, value) for value in values]
            chosen[name] = values[found.index(max(found))]
    return list(tried.values())


def count_candidates(choices: Mapping[str, Sequence[Any]]) -> int:
    """How many settings `search_options` validates."""
    alternatives = sum(len(values) - 1 for values in choices.values())
    return 1 + alternatives if alternatives else 0


def _of_earlier_release(folder: Path) -> list[str]:
    record = json_object((folder / STATE).read_bytes()) if (folder / STATE).is_file() else None
    is_saved_memory = record is not None and {"format", "kind", "state"} <= record.keys()
    return list(files_under(folder, EARLIER_FILES)) if is_saved_memory else []


class Baseline(BaseMemory):
    """The base class of the built-in baselines, with hyperparameter search and saving.

    An option that is given as a list is chosen on the validation split. `choices` holds each option's candidate values,
    and `chosen` the value in use. Unless a subclass overrides `advise`, it always abstains.
    """

    tally: Tally
    _llm: LanguageModel | None = None  # the one that it asks, which `close` frees

    def __init__(self, **options: Any) -> None:
        self.choices: dict[str, list[Any]] = {}
        self.chosen: dict[str, Any] = {}
        self.offer(**options)
        self.tried: list[dict[str, Any]] = []
        self.tally = Tally()
        self.holds_back_own_entries = False

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        """The value in use for each searchable option."""
        return dict(self.chosen)

    @property
    def retry_temperature(self) -> float:  # type: ignore[override]
        """The agent's temperature after its first attempt: the option of that name, or else 0."""
        return float(self.chosen.get("retry_temperature", 0.0))

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        return [Guidance() for _ in contexts]

    def episodes_to_fit(self, train_tasks: int, validation_tasks: int, attempts: int) -> int | None:
        return self.episodes_to_search(validation_tasks, attempts)

    def episodes_to_search(self, validation_tasks: int, attempts: int) -> int:
        """The most that `search` plays."""
        return count_candidates(self.choices) * validation_tasks * attempts

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """Only runs the search; the bank is not read."""
        self.search(play)

    def close(self) -> None:
        """Frees its language model, if that is a local one and not the agent's."""
        release(self._llm)

    def offer(self, **options: Any) -> None:
        """Declares searchable options, each as a value or a list of candidates. The first is used until `search`."""
        for name, value in options.items():
            require(listed(value), f"{name} needs at least one value")
            self.choices[name] = listed(value)
            self.chosen[name] = listed(value)[0]

    def limit(self, name: str, test: Callable[[Any], object], rule: str) -> None:
        """Raises unless every candidate of an option passes `test`, which `rule` puts in words for the error."""
        for value in self.choices[name]:
            require(test(value), f"{name} must be {rule}, not {value!r}")

    def search(self, play: TrainingRollouts, prepare: Callable[[], None] = lambda: None) -> None:
        """Chooses the options by success on validation, and then by score, one at a time with the others held fixed.

        Of equally good values the first is kept. `prepare` makes a change of values take effect: it is called before
        each evaluation, and once at the end.
        """

        def validate() -> Sequence[Episode]:
            prepare()
            return play(self, "validation")

        self.tried += search_options(type(self).__name__, self.choices, self.chosen, validate)
        prepare()

    @contextmanager
    def holding_back_own_entries(self) -> Iterator[None]:
        """On a training task, what came from that very task is held back: no test task has such an entry."""
        self.holds_back_own_entries = True
        try:
            yield
        finally:
            self.holds_back_own_entries = False

    def measure(self, contexts: Sequence[Context], episodes: Sequence[Episode]) -> Mapping[str, Any]:
        """Raises if its model had every request refused, since its score would not be that of the method."""
        require(
            not self.tally.refused or self.tally.refused < self.tally.outputs,
            f"its endpoint refused all {self.tally.outputs:,} of its requests, for the cause in the warnings above; "
            "give it another model with llm=openai or llm=local",
        )
        return {}

    def save(self, folder: Path) -> None:
        """Replaces the memory that is saved in the folder, and leaves any other files there."""
        with OwnFiles(Path(folder), _of_earlier_release).replacing(STATE) as draft:
            state = self.write_state(draft)
            record = {"kind": type(self).__name__, "chosen": self.chosen, "tried": self.tried, "state": state}
            write_json(draft / STATE, {"format": FORMAT, **record, "tally": asdict(self.tally)})

    def load(self, folder: Path) -> None:
        """Restores a saved fit. An option that the config gives a single value keeps that value."""
        path = Path(folder, STATE)
        record = migrated_memory(read_json(path, FORMAT), type(self))
        kind = type(self).__name__
        require(record.get("kind") == kind, f"{folder} holds a {record.get('kind')}, not a {kind}")
        try:
            # Where the config gives a single value, that overrides the stored one.
            self.chosen |= {
                name: v
                for name, v in record["chosen"].items()
                if v in self.choices.get(name, ()) or len(self.choices.get(name, ())) > 1
            }
            self.tried = list(record["tried"])
            vars(self.tally).update(asdict(Tally(**record["tally"])))
            self.read_state(Path(folder), record["state"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise MempiError(f"{path} has a missing or wrong field: {first_line(error)}") from error

    def write_state(self, folder: Path) -> Any:
        """For subclasses to save what they learned: writes large files into `folder`, and returns the rest for JSON."""
        return None

    def read_state(self, folder: Path, state: Any) -> None:
        """For subclasses to restore what they learned, from `folder` and the `state` that `write_state` returned."""
