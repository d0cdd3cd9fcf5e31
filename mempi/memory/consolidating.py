"""Two paths. A new success is in the store at once, and now and then the store is distilled into the guide."""

import logging
import random
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mempi.bank.bank import read_table, save_bank
from mempi.errors import MempiError, require
from mempi.finetuning.sft import fine_tune
from mempi.guide.guide import Guide
from mempi.memory.baseline_base import Baseline, mean_reward
from mempi.memory.guided import GuideMemory, trainable
from mempi.memory.search import EMBEDDING_MODEL, embedder
from mempi.memory.store import Store, quoted
from mempi.rollout.episode_json import task_record
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Bank, Context, Entry, Episode, Guidance, Task
from mempi.utils.files import copy
from mempi.utils.seeding import derive_seed

log = logging.getLogger(__name__)

FEED_FORWARD = (".mlp.", ".feed_forward.", ".ffn.", ".fc1.", ".fc2.")
BATCH_SIZE = 4
REPLAY = "replay.jsonl"


@dataclass
class Version:
    """One checkpoint of the guide: which version it was fine-tuned from, on what, and whether it was accepted."""

    number: int
    parent: int | None
    episodes: list[str]  # the ids of those whose hints were new in it
    replayed: list[str]  # and of the older ones that were replayed
    accepted: bool = True
    gate: tuple[float, float] | None = None  # the mean reward on the held-out tasks, before and after


class Consolidating(Baseline):
    """A store of recent successes, which is distilled into the guide after each `every` episodes.

    Each distillation makes a version, trained on the new hints and `replay` times as many older ones. The gate accepts
    it unless the mean reward on held-out tasks falls by more than `tolerance`.

    Version 0 is the guide that it starts from. `rollback_to` and `without` take effect when it is loaded.
    """

    def __init__(
        self,
        guide: GuideMemory,
        every: int = 16,
        layers: str = "all",
        replay: float = 0.5,
        replay_window: int | None = None,
        epochs: float = 8,
        learning_rate: float = 1e-3,
        hold_out: float = 0.2,
        gate_tasks: int = 8,
        tolerance: float = 0.0,
        min_similarity: float = 0.98,
        retry_temperature: float = 1.0,
        rollback_to: int | None = None,
        without: Sequence[str] = (),
        embedding_model: str = EMBEDDING_MODEL,
        seed: int = 0,
    ) -> None:
        super().__init__(retry_temperature=retry_temperature)
        require(layers in ("all", "feed_forward"), f"layers must be all or feed_forward, not {layers!r}")
        require(
            min(every, epochs, learning_rate, gate_tasks) > 0,
            "every, epochs, learning_rate and gate_tasks must be above 0",
        )
        require(
            min(replay, tolerance, hold_out) >= 0 and hold_out < 1,
            "replay, tolerance and hold_out must be at least 0, and hold_out below 1",
        )
        require(replay_window is None or replay_window > 0, "replay_window must be above 0")
        embedder(embedding_model)
        self._window = replay_window
        self.weights = guide
        self.starts_from = guide.folder
        guide.tally = self.tally
        self.store = Store(embedding_model, by_hint=False)
        self._bank = list[Entry]()
        self._every = every
        self._layers = layers
        self._replay = replay
        self._epochs = epochs
        self._learning_rate = learning_rate
        self._hold_out = hold_out
        self._gate_tasks = gate_tasks
        self._tolerance = tolerance
        self._min_similarity = min_similarity
        self._seed = seed
        self._on_load: list[Any] = [rollback_to, list(without)]
        self._home = tempfile.TemporaryDirectory()
        self._folders = {0: guide.folder}
        self.versions = [Version(0, None, [], [])]
        self.current = 0
        self._held_out: list[Context] = []
        self._play: TrainingRollouts | None = None
        self._observed = 0

    def fingerprint(self) -> str:
        return self.weights.fingerprint()

    def attach(self, play: TrainingRollouts) -> None:
        self._play = play

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """Trains nothing: it keeps the bank for replay, and `play` for the gate."""
        require(self._on_load == [None, []], "rollback_to and without need compare.fitted=<a run>/learned")
        self._bank = list(bank)
        self._play = play

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        """The nearest stored hint if it reaches `min_similarity`, and otherwise the guide's answer.

        After a failed attempt it abstains: what it knows may be what is out of date.
        """
        first = [context for context in contexts if not context.attempt]
        nearest = zip(first, self.store.nearest(first, "embedding", 1) if first else (), strict=True)
        given = {
            c: Guidance(found[0].entry.hint) for c, found in nearest if found and found[0].score >= self._min_similarity
        }
        rest = [context for context in first if context not in given]
        given.update(zip(rest, self.weights.advise(rest), strict=True))
        return [given.get(context, Guidance()) for context in contexts]

    def observe(self, episode: Episode) -> None:
        """Stores a success's hints, notes a held-out task for the gate, and consolidates when that is due."""
        self.store.fill([*quoted([episode]), *self.store.entries])  # of two alike, the newer is found
        if self._is_held_out(episode.task.id):
            self._held_out = [*self._held_out, Context(episode.task, episode.observation)][-self._gate_tasks :]
        self._observed += 1
        if self._observed % self._every == 0:
            self.consolidate()

    def consolidate(self) -> None:
        """Fine-tunes a new version on the stored hints that the current one has not learned, if there are any.

        Episodes whose version fails the gate wait for the next.
        """
        learned = {episode for version in self._lineage() for episode in version.episodes}
        usable = [entry for entry in self.store.entries if not self._is_held_out(entry.task_id)]
        if new := [entry for entry in usable if not learned & set(entry.trajectories)]:
            older = [*(entry for entry in usable if entry not in new), *self._bank][: self._window]  # newest first
            count = min(round(self._replay * len(new)), len(older))
            self._new_version(new, random.Random(derive_seed(self._seed, len(self.versions))).sample(older, count))

    def rollback(self, number: int) -> None:
        """Goes back to an accepted version. Only the weights change; `rebuild` also takes a source out of the store."""
        require(number in self._folders, f"there is no version {number}; there are {sorted(self._folders)}")
        self.current = number
        self.weights.load(self._folders[number])

    def rebuild(self, without: Sequence[str]) -> None:
        """Trains again from the last version that owes nothing to these episodes or tasks."""

        def is_named(entry: Entry) -> bool:
            return bool({entry.task_id, *entry.trajectories} & set(without))

        everything = [*self.store.entries, *self._bank]
        for name in without:
            require(
                any(name in (entry.task_id, *entry.trajectories) for entry in everything),
                f"it holds no source {name!r}",
            )
        tainted = {episode for entry in everything if is_named(entry) for episode in _sources([entry])}
        self.store.fill(entry for entry in self.store.entries if not is_named(entry))
        if any(map(is_named, self._bank)):
            log.warning("a named source is in the bank: it is no longer replayed, but version 0 was trained on it")
        self._bank = [entry for entry in self._bank if not is_named(entry)]
        for version in self._lineage():
            if tainted & {*version.episodes, *version.replayed}:
                self.rollback(version.parent or 0)
        self.consolidate()

    def measure(self, contexts: Sequence[Context], episodes: Sequence[Episode]) -> dict[str, int]:
        """How many new versions the gate accepted and rejected."""
        accepted = sum(version.accepted for version in self.versions[1:])
        return {"versions_accepted": accepted, "versions_rejected": len(self.versions) - 1 - accepted}

    def write_state(self, folder: Path) -> Any:
        self.store.save(folder)
        save_bank(folder / REPLAY, self._bank)
        for number, source in self._folders.items():
            copy(source, folder / f"version-{number}")
        held_out = [[task_record(context.task), context.observation] for context in self._held_out]
        history = {"current": self.current, "versions": list(map(asdict, self.versions))}
        return {**history, "observed": self._observed, "held_out": held_out, "applied": self._on_load}

    def read_state(self, folder: Path, state: Any) -> None:
        """Restores the versions, then applies `rollback_to` and `without` unless the saved state already has."""
        self.store.load(folder)
        self._bank = read_table(folder / REPLAY)
        self.versions = [Version(**each) for each in state["versions"]]
        self._folders = {int(v.number): self._version_folder(int(v.number)) for v in self.versions if v.accepted}
        for number, target in self._folders.items():
            copy(folder / f"version-{number}", target)
        self._held_out = [Context(Task(**task), observation) for task, observation in state["held_out"]]
        self._observed = int(state["observed"])
        rollback_to, without = (None, []) if state["applied"] == self._on_load else self._on_load
        self.rollback(state["current"] if rollback_to is None else rollback_to)
        if without:
            self.rebuild(without)

    def open(self) -> Guide:
        return self.weights.open()

    def close(self) -> None:
        self.weights.close()

    def _new_version(self, new: Sequence[Entry], replayed: Sequence[Entry]) -> None:
        examples = trainable(self.weights.guide, [*new, *replayed], self.tally)
        if not set(examples) & set(new):
            return
        before = self._gate_score()
        number = len(self.versions)
        self._fine_tune(examples)
        after = self._gate_score()
        version = Version(number, self.current, _sources(new), _sources(replayed), after >= before - self._tolerance)
        self.versions.append(replace(version, gate=(before, after)))
        log.info(
            "version %d: %.2f, against %.2f; %s", number, after, before, "accepted" if version.accepted else "rejected"
        )
        if version.accepted:
            self.weights.save(self._folders.setdefault(number, self._version_folder(number)))
        self.rollback(number if version.accepted else self.current)

    def _fine_tune(self, examples: Bank) -> None:
        guide = self.weights.guide
        for name, weight in guide.trainable_weights().items():
            weight.requires_grad_(self._layers == "all" or any(part in name for part in FEED_FORWARD))
        require(guide.trainable_weights(), "the guide trains no feed-forward layer; use layers=all")
        fine_tune(
            guide,
            examples,
            epochs=self._epochs,
            learning_rate=self._learning_rate,
            batch_size=BATCH_SIZE,
            seed=self._seed,
        )

    def _gate_score(self) -> float:
        """On recent tasks that were never trained on, as they show the world as it is now; else on validation tasks."""
        if not self._play:
            raise MempiError("the gate has nothing to play; call fit or attach first")
        self._play.finished |= {context.task.id for context in self._held_out}
        return mean_reward(
            self._play.on(self.weights, self._held_out or self._play.contexts("validation")[: self._gate_tasks])
        )

    def _lineage(self) -> list[Version]:
        """The current version and its ancestors, newest first."""
        lineage = [self.versions[self.current]]
        while (parent := lineage[-1].parent) is not None and parent < lineage[-1].number:
            lineage.append(self.versions[parent])
        return lineage

    def _is_held_out(self, task_id: str) -> bool:
        return derive_seed(self._seed, "gate", task_id) % 1000 < 1000 * self._hold_out

    def _version_folder(self, number: int) -> Path:
        return Path(self._home.name, f"version-{number}")


def _sources(entries: Sequence[Entry]) -> list[str]:
    return sorted({source for entry in entries for source in entry.trajectories or [entry.task_id]})
