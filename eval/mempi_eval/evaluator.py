"""Evaluating one memory: it is fitted or loaded, and then plays the split."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from mempi.bank.secrets import episodes_without_secrets
from mempi.episodes.table import EpisodeTable
from mempi.errors import MempiError, require
from mempi.memory.base import BaseMemory, Tally
from mempi.rollout.attempts import Budget, Trial, play_trials
from mempi.rollout.episode_json import episode_of, episode_record
from mempi.rollout.memory_calls import advise_what_fits
from mempi.rollout.retrying import TooManyFaultsError
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Bank, Context, Episode, Guidance
from mempi.utils.hooks import provides
from mempi.utils.progress import Progress
from mempi.utils.timing import timed
from mempi_configs.schema import ALL, CompareConfig
from mempi_eval.intervals import pass_at
from mempi_eval.streams import Probes, blocks_of, forgetting

log = logging.getLogger(__name__)

FITTED = "memories"
LEARNED = "learned"


@dataclass
class MemoryResult:
    """What one memory did on the split."""

    trials: list[Trial] = field(default_factory=list)
    memory_tokens: list[float] = field(default_factory=list)  # for each trial
    facts: dict[str, Any] = field(default_factory=dict)  # these go into its row as they are

    def record(self) -> dict[str, Any]:
        """As JSON can hold it. An episode stands there as its key, but for a fault, which no key finds."""

        def stored(episode: Episode) -> object:
            return episode_record(episode) if episode.fault else episode.key

        trials = [{"attempts": list(map(stored, trial.attempts)), "counted": trial.counted} for trial in self.trials]
        return {"trials": trials, "memory_tokens": self.memory_tokens, "facts": self.facts}

    @classmethod
    def of(cls, record: dict[str, Any], table: EpisodeTable) -> "MemoryResult":
        """The inverse of `record`."""

        def loaded(stored: Any) -> Episode:
            episode = table.episode(stored) if isinstance(stored, str) else episode_of(stored)
            if episode is None:
                raise MempiError(f"{table.folder} has lost episodes. Restore it, or start afresh with fresh=true")
            return episode

        trials = [Trial(tuple(map(loaded, trial["attempts"])), trial["counted"]) for trial in record["trials"]]
        return cls(trials, record["memory_tokens"], record["facts"])


@dataclass
class Evaluator:
    """Holds every memory of a comparison to the same tasks and rules."""

    scheduler: Scheduler
    rules: CompareConfig
    split: str
    folder: Path
    shared: dict[str, Any] = field(default_factory=dict)  # work that the memories have in common

    def budget(self, name: str) -> Budget:
        """How often that memory may attempt a task."""
        rules = self.rules
        return Budget(rules.attempts_for(name), rules.max_tokens, rules.confidence, rules.oracle)

    def stored(self, name: str, memory: BaseMemory) -> Path | None:
        """Where an earlier comparison left it, if it is to be loaded."""
        if not (self.rules.fitted and can_be_loaded(memory)):
            return None
        path = stored_folder(self.rules.fitted, name)
        require(path.is_dir(), f"compare.fitted={self.rules.fitted} holds no {FITTED}/{name}")
        return path

    def load(self, name: str, memory: BaseMemory, path: Path) -> None:
        """Takes the place of fitting."""
        memory.attach(TrainingRollouts(self.scheduler, label=f"loading {name}"))
        memory.load(path)

    def fit(self, name: str, memory: BaseMemory, bank: Callable[[], Bank]) -> dict[str, Any]:
        """Fits the memory and saves it; returns what that cost."""
        if not provides(memory, "fit"):
            return {}
        started = time.monotonic()
        play = TrainingRollouts(self.scheduler, self.budget(name), f"fitting {name}", self.shared)
        if stored := self.stored(name, memory):
            self.load(name, memory, stored)
        else:
            log.info("fitting %s", name)
            with timed("fitting memories"):
                memory.fit(bank() if needs_bank(memory) else [], play)
        memory.save(self.folder / FITTED / name)
        if stored:
            return {}
        return {
            "fit_episodes": play.episodes,
            "fit_tokens": play.tokens,
            "fit_seconds": time.monotonic() - started,
            "fit_validations": play.validations,
        }

    def play(self, name: str, memory: BaseMemory) -> MemoryResult:
        """Plays the split with the memory's hints. An online memory learns from each batch of tasks as it ends."""
        log.info("evaluating %s on the %s split", name, self.split)
        scheduler = self.scheduler
        budget = self.budget(name)
        learns = provides(memory, "observe")
        online = learns and bool({name, ALL} & set(self.rules.online))
        starts = scheduler.contexts(scheduler.suite.task_ids(self.split))
        blocks = blocks_of(scheduler.suite, starts, self.rules.order, scheduler.seed)
        memory.open()
        own_rollouts = TrainingRollouts(scheduler, label=f"{name}, checking itself")
        memory.attach(own_rollouts)
        result = MemoryResult()
        clocked = _TimedMemory(memory)
        tally_before = _tally(memory)
        samples = self._samples(name, memory, starts)
        probes = Probes(scheduler, self.rules.probe_tasks, budget)
        progress = Progress(f"{name}, tasks", len(starts))
        for kind, block in blocks:
            size = self.rules.online_batch if online else max(len(block), 1)
            for first in range(0, len(block), size):
                tokens_before = _tally(memory)["tokens"]
                trials = play_trials(scheduler, clocked, block[first : first + size], budget, name)
                if online:
                    _observe(clocked, trials, own_rollouts)
                result.trials += trials
                result.memory_tokens += [(_tally(memory)["tokens"] - tokens_before) / len(trials)] * len(trials)
                progress.advance(len(trials))
            probes.after(kind, memory, name)
        self._check_faults(name, result.trials)

        unusable_share = _unusable_share(tally_before, _tally(memory))
        ordered = [start for _, block in blocks for start in block]
        measured = pass_at(list(samples.values()))
        measured |= memory.measure(ordered, [trial.episode for trial in result.trials])
        if online:
            memory.save(self.folder / LEARNED / name)
        result.facts = {
            "attempt_budget": budget.attempts,
            "mode": "online" if online else "frozen" if learns else None,
            "memory_seconds": clocked.seconds / max(len(starts), 1),
            "unusable_share": unusable_share,
            "long_tasks": len(clocked.long_tasks),
            "long_examples": _tally(memory)["long_examples"],
            "caveat": memory.caveat,
            "settings": dict(memory.settings),
            "search": list(memory.tried),
            "measures": measured,
            "online_episodes": own_rollouts.episodes,
            **forgetting(probes.scores or dict(memory.probes)),
        }
        # A sample is one attempt, made before any online learning, so it cannot stand for a play that has more.
        if samples and budget.attempts == 1 and not online:
            result.facts["samples"] = {"temperature": self.rules.sample_temperature, "successes": samples}
        return result

    def _check_faults(self, name: str, trials: Sequence[Trial]) -> None:
        """Holds one row to the cap on faults. In the run's own share, the other rows and training would hide them."""
        task_count = len(self.scheduler.suite.task_ids(self.split))
        faults = [trial.episode for trial in trials if trial.episode.fault]
        left_out = task_count - len(trials) + len(faults)  # a task that could not be started has no trial
        if self.scheduler.retrier.are_too_many(left_out, task_count):
            last = f" The last: {faults[-1].feedback}" if faults else ""
            raise TooManyFaultsError(
                f"too many faults: {name} lost {left_out} of its {task_count} tasks to them, which is over "
                f"rollout.max_fault_share; the same command goes on from what is saved.{last}"
            )

    def _samples(self, name: str, memory: BaseMemory, starts: Sequence[Context]) -> dict[str, list[int]]:
        """By task, whether each of the further plays of `compare.samples` succeeded. Faults are left out."""
        if self.rules.samples == 1:
            return {}
        once = replace(self.budget(name), attempts=1)
        successes: dict[str, list[int]] = {start.task.id: [] for start in starts}
        for number in range(1, self.rules.samples + 1):
            label = f"{name}, sample {number}"
            trials = play_trials(self.scheduler, memory, starts, once, label, self.rules.sample_temperature, number)
            for start, trial in zip(starts, trials, strict=True):
                if not trial.episode.fault:
                    successes[start.task.id].append(int(trial.episode.success))
        return successes


def stored_folder(fitted: str, name: str) -> Path:
    """Where `compare.fitted` has that memory, if it has it."""
    given = Path(fitted)
    return given / name if given.name in (FITTED, LEARNED) else given / FITTED / name


def needs_bank(memory: BaseMemory) -> bool:
    """Whether it is fitted, and to a bank."""
    return provides(memory, "fit") and memory.needs_bank


def can_be_loaded(memory: BaseMemory) -> bool:
    """Whether a saved copy can take the place of fitting it."""
    return provides(memory, "fit") and provides(memory, "load")


class _TimedMemory:
    def __init__(self, memory: BaseMemory) -> None:
        self.memory = memory
        self.seconds = 0.0
        self.long_tasks: set[str] = set()  # their ids

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        with self.timing():
            given, long_tasks = advise_what_fits(self.memory, contexts)
        self.long_tasks |= long_tasks
        return given

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = time.monotonic()
        with timed("asking memories"):
            yield
        self.seconds += time.monotonic() - started

    def __getattr__(self, name: str) -> Any:
        return getattr(self.memory, name)


def _observe(clocked: _TimedMemory, trials: Sequence[Trial], own_rollouts: TrainingRollouts) -> None:
    for trial in trials:
        if not trial.episode.fault:
            own_rollouts.finished.add(trial.episode.task.id)
            attempts = tuple(episodes_without_secrets(trial.attempts))
            clocked.memory.observe_attempts(attempts)
            with clocked.timing():
                clocked.memory.observe(attempts[trial.counted])


def _tally(memory: BaseMemory) -> dict[str, int]:
    return asdict(memory.tally or Tally())


def _unusable_share(before: dict[str, int], after: dict[str, int]) -> float | None:
    """What it wrote while it was fitted counts only if it has written nothing since."""
    counts = {key: after[key] - before[key] for key in after} if after["outputs"] > before["outputs"] else after
    return counts["unusable"] / counts["outputs"] if counts["outputs"] else None
