"""One memory's turn in a comparison: it is fitted or loaded, then plays the split."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from mempi.bank.bank import Bank
from mempi.errors import require
from mempi.rollout.attempts import Budget, Trial, play_trials
from mempi.rollout.records import episode_of
from mempi.rollout.scheduler import Runner
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Context, Guidance
from mempi.utils.progress import Progress
from mempi.utils.timing import timed
from mempi_configs.schema import ALL, CompareConfig
from mempi_eval.intervals import pass_at
from mempi_eval.streams import Probes, blocks_of, forgetting

log = logging.getLogger(__name__)

FITTED = "memories"
LEARNED = "learned"


@dataclass
class Sitting:
    trials: list[Trial] = field(default_factory=list)
    memory_tokens: list[float] = field(default_factory=list)  # for each trial
    facts: dict[str, Any] = field(default_factory=dict)  # these go into its row as they are

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Sitting":
        trials = [Trial(tuple(map(episode_of, each["attempts"])), each["counted"]) for each in record["trials"]]
        return cls(trials, record["memory_tokens"], record["facts"])


class _Timed:
    def __init__(self, memory: Any) -> None:
        self._memory = memory
        self.seconds = 0.0

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        return list(self.call("advise", contexts))

    def call(self, method: str, argument: Any) -> Any:
        started = time.monotonic()
        with timed("asking memories"):
            result = getattr(self._memory, method)(argument)
        self.seconds += time.monotonic() - started
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memory, name)


@dataclass
class Examiner:
    runner: Runner
    rules: CompareConfig
    split: str
    folder: Path
    shared: dict[str, Any] = field(default_factory=dict)

    def budget(self, name: str) -> Budget:
        rules = self.rules
        return Budget(rules.attempts_for(name), rules.max_tokens, rules.confidence, rules.oracle)

    def stored(self, name: str, memory: Any) -> Path | None:
        """Where an earlier comparison left it, if it is to be loaded."""
        if not (self.rules.fitted and hasattr(memory, "fit") and hasattr(memory, "load")):
            return None
        given = Path(self.rules.fitted)
        path = given / name if given.name in (FITTED, LEARNED) else given / FITTED / name
        require(path.is_dir(), f"compare.fitted={self.rules.fitted} holds no {FITTED}/{name}")
        return path

    def load(self, name: str, memory: Any, path: Path) -> None:
        getattr(memory, "attach", lambda _: None)(TrainingRollouts(self.runner, label=f"loading {name}"))
        memory.load(path)

    def fit(self, name: str, memory: Any, bank: Callable[[], Bank]) -> dict[str, Any]:
        """Fits the memory and saves it; returns what that cost."""
        if not hasattr(memory, "fit"):
            return {}
        started = time.monotonic()
        play = TrainingRollouts(self.runner, self.budget(name), f"fitting {name}", self.shared)
        if stored := self.stored(name, memory):
            self.load(name, memory, stored)
        else:
            log.info("fitting %s", name)
            with timed("fitting memories"):
                memory.fit(bank() if needs_bank(memory) else [], play)
        if hasattr(memory, "save"):
            memory.save(self.folder / FITTED / name)
        return {} if stored else {"fit_episodes": play.episodes, "fit_seconds": time.monotonic() - started}

    def play(self, name: str, memory: Any) -> Sitting:
        log.info("evaluating %s on the %s split", name, self.split)
        runner = self.runner
        budget = self.budget(name)
        learns = hasattr(memory, "observe")
        online = learns and bool({name, ALL} & set(self.rules.online))
        starts = runner.contexts(runner.suite.task_ids(self.split))
        blocks = blocks_of(runner.suite, starts, self.rules.order, runner.seed)
        getattr(memory, "open", lambda: None)()
        play = TrainingRollouts(runner, label=f"{name}, checking itself")
        getattr(memory, "attach", lambda _: None)(play)
        sitting = Sitting()
        clocked = _Timed(memory)
        fitted = _tally(memory)
        sitting.facts = {
            "attempt_budget": budget.attempts,
            "mode": "online" if online else "frozen" if learns else None,
        }
        measured = self._pass_at(name, memory, starts)
        probes = Probes(runner, self.rules.probe_tasks, budget)
        progress = Progress(f"{name}, tasks", len(starts))
        for kind, block in blocks:
            size = self.rules.online_batch if online else max(len(block), 1)
            for first in range(0, len(block), size):
                before = _tally(memory)["tokens"]
                trials = play_trials(runner, clocked, block[first : first + size], budget, name)
                for trial in trials if online else ():
                    if not trial.episode.fault:
                        play.finished.add(trial.episode.task.id)
                        getattr(memory, "observe_attempts", lambda _: None)(trial.attempts)
                        clocked.call("observe", trial.episode)
                sitting.trials += trials
                sitting.memory_tokens += [(_tally(memory)["tokens"] - before) / len(trials)] * len(trials)
                progress.advance(len(trials))
            probes.after(kind, memory, name)

        # What it wrote while it was searched over counts only if it wrote nothing since.
        counts = _tally(memory)
        counts = {key: counts[key] - fitted[key] for key in counts} if counts["outputs"] > fitted["outputs"] else counts
        if hasattr(memory, "measure"):
            ordered = [start for _, block in blocks for start in block]
            measured |= memory.measure(ordered, [trial.episode for trial in sitting.trials])
        if online and hasattr(memory, "save"):
            memory.save(self.folder / LEARNED / name)
        sitting.facts |= {
            "memory_seconds": clocked.seconds / max(len(starts), 1),
            "unusable_share": counts["unusable"] / counts["outputs"] if counts["outputs"] else None,
            "caveat": getattr(memory, "caveat", None),
            "settings": getattr(memory, "settings", {}),
            "search": getattr(memory, "tried", []),
            "measures": measured,
            "online_episodes": play.episodes,
            **forgetting(probes.scores or getattr(memory, "probes", {})),
        }
        return sitting

    def _pass_at(self, name: str, memory: Any, starts: Sequence[Context]) -> dict[str, float]:
        count = self.rules.samples
        temperature = self.rules.sample_temperature
        if count == 1:
            return {}
        once = replace(self.budget(name), attempts=1)
        plays = [
            play_trials(self.runner, memory, starts, once, f"{name}, sample {number}", temperature, number)
            for number in range(1, count + 1)
        ]
        return pass_at([[t.episode.success for t in each if not t.episode.fault] for each in zip(*plays, strict=True)])


def needs_bank(memory: Any) -> bool:
    return hasattr(memory, "fit") and getattr(memory, "needs_bank", True)


def _tally(memory: Any) -> dict[str, int]:
    return asdict(memory.tally) if hasattr(memory, "tally") else {"tokens": 0, "outputs": 0, "unusable": 0}
