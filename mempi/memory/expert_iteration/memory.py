"""Expert iteration: from the Stage 1 guide, sample hints, play them, fine-tune on those that won, and repeat.

It has Stage 2's episodes and no RL objective, so it shows how much of Stage 2's gain is only more experience.
"""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mempi.errors import UnavailableError, require
from mempi.finetuning.sft import fine_tune
from mempi.guide.guide import Guide
from mempi.memory.baseline_base import Baseline, listed, merit
from mempi.memory.expert_iteration.experience import Experience
from mempi.memory.guided import GuideMemory, fits, trainable
from mempi.memory.matched_budget import MAX_REQUESTS_PER_EPISODE, MatchedBudget, affordable
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.runtime.training_record import STAGE_ONE, TrainingRecord, chosen_lessons
from mempi.types import Bank, Context, Guidance
from mempi.utils.files import copy
from mempi.utils.seeding import derive_seed

log = logging.getLogger(__name__)

TASKS_AT_ONCE = 16
BATCH_SIZE = 8
MIN_ROUNDS = 2  # in one round it would never sample from what it has learned
# Without a run to take them from.
ROUNDS = 3
LEARNING_RATES = (3e-4, 1.5e-3)


class _Round(NamedTuple):
    folder: Path
    settings: dict[str, Any]
    merit: tuple[float, float]  # on validation: success, then score


class ExpertIteration(Baseline):
    """A guide that always speaks, fine-tuned in `rounds` on its own hints that won.

    Each round is fine-tuned at each `learning_rate`, and goes on from the one that is best on validation. The best of
    all rounds is kept, and that may be round 0, which is `guide`. It plays exactly `episodes`, validation included.
    """

    def __init__(
        self,
        guide: GuideMemory,
        episodes: int | None = None,
        rounds: int | None = None,
        samples: int = 8,
        temperature: float = 1.0,
        keep: int = 2,
        learning_rate: float | Sequence[float] | None = None,
        epochs: float = 3,
        from_bank: bool | None = None,
        training_record: TrainingRecord | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        record = training_record
        self._guides_run = record if record and guide.folder == record.folder / STAGE_ONE else None
        if self._guides_run and not self._guides_run.has_stage_one:
            raise UnavailableError("it starts from the Stage 1 guide, and the run has none")
        self._budget = MatchedBudget(episodes, record)
        self._rates = _learning_rates(record) if learning_rate is None else listed(learning_rate)
        self._rounds = _default_rounds(record) if rounds is None else rounds
        require(self._rates, "learning_rate needs at least one value")
        require(
            min(self._rounds, samples, temperature, keep, epochs, *self._rates) > 0,
            "rounds, samples, temperature, keep, epochs and learning_rate must be above 0",
        )
        self.needs_bank = bool(record and record.trains_on_bank) if from_bank is None else from_bank
        self.weights = guide
        self.starts_from = guide.folder
        guide.tally = self.tally
        self._samples = samples
        self._temperature = temperature
        self._keep = keep
        self._epochs = epochs
        self._seed = seed
        self._home = tempfile.TemporaryDirectory()
        self._kept: dict[str, Any] = {}

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        """The round that was kept, and its learning rate."""
        return dict(self._kept)

    @property
    def caveat(self) -> str | None:  # type: ignore[override]
        """Says so if its training changed nothing."""
        unchanged = self._kept.get("round") == 0
        return "is the guide that it started from, as no round did as well on validation" if unchanged else None

    def fingerprint(self) -> str:
        return self.weights.fingerprint() + self._budget.fingerprint()

    def episodes_to_fit(self, train_tasks: int, validation_tasks: int, attempts: int) -> int | None:
        return self._budget.given

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """Plays the rounds. Stage 1's hints are replayed for the tasks that have no winning hint yet."""
        play = play.with_one_attempt()
        guide = self.weights.guide
        tasks = [context for context in play.contexts("train") if fits(guide, *context.shown)]
        require(tasks, "no training task fits the guide's prompt; raise guide.prompt.max_prompt_tokens")
        if self._guides_run:
            bank = chosen_lessons(self._guides_run.folder, bank)
        bank = trainable(guide, bank, self.tally)
        del guide  # each round loads its own

        held_out = play.contexts("validation")
        budget = self._budget.episodes(len(held_out))
        rounds = max(min(self._rounds, (budget // 2 - 1) // len(self._rates)), 1)
        validation = affordable(held_out, budget, 1 + rounds * len(self._rates), self._seed)
        last_episode = play.episodes + budget
        experience = Experience(tasks, self._seed)
        current = best = self._validated(play, validation, {"round": 0})
        for number in range(1, rounds + 1):
            share = (last_episode - play.episodes) // (rounds - number + 1)
            self._explore(play, experience, share - len(self._rates) * len(validation))
            if not (winners := experience.winners(self._keep)):
                self._explore(play, experience, len(self._rates) * len(validation))  # there is nothing to validate
                continue
            taught = {entry.task_id for entry in winners} | {entry.task for entry in winners}
            replayed = [entry for entry in bank if (entry.task_id or entry.task) not in taught]
            tuned = [
                self._fine_tuned(current, [*winners, *replayed], number, rate, play, validation) for rate in self._rates
            ]
            current = max(tuned, key=lambda each: each.merit)
            best = current if current.merit >= best.merit else best
            self.weights.load(current.folder)
            for folder in set(Path(self._home.name).iterdir()) - {current.folder, best.folder}:
                shutil.rmtree(folder)
        self.weights.load(best.folder)
        self._kept = best.settings

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        return self.weights.advise(contexts)

    def write_state(self, folder: Path) -> Any:
        copy(self.weights.folder, folder / "guide")
        return self._kept

    def read_state(self, folder: Path, state: Any) -> None:
        self.weights.load(folder / "guide")
        self._kept = dict(state)

    def open(self) -> Guide:
        return self.weights.open()

    def close(self) -> None:
        self.weights.close()

    def _explore(self, play: TrainingRollouts, experience: Experience, episodes: int) -> None:
        """Plays that many sampled hints."""
        last_episode = play.episodes + episodes
        last_request = play.requests + MAX_REQUESTS_PER_EPISODE * episodes
        while (episodes := last_episode - play.episodes) > 0 and play.requests < last_request:
            tasks = experience.draw(min(TASKS_AT_ONCE, -(-episodes // self._samples)))
            repeated = [context for context in tasks for _ in range(self._samples)]
            given = self.weights.write(repeated, 0.0, self._temperature, derive_seed(self._seed, play.requests))
            sampled = [(context, guidance.text or "") for context, guidance in zip(repeated, given, strict=True)]
            pairs = experience.worth_playing(sampled)[:episodes]
            experience.add(pairs, play.hinted(pairs))

    def _fine_tuned(
        self,
        start: _Round,
        examples: Bank,
        number: int,
        rate: float,
        play: TrainingRollouts,
        validation: Sequence[Context],
    ) -> _Round:
        self.weights.load(start.folder)
        seed = derive_seed(self._seed, number)
        fine_tune(
            self.weights.guide, examples, epochs=self._epochs, learning_rate=rate, batch_size=BATCH_SIZE, seed=seed
        )
        folder = Path(self._home.name, f"round-{number}-{rate}")
        self.weights.save(folder)
        self.weights.folder = folder  # the model in memory is the one that is there
        return self._validated(play, validation, {"round": number, "learning_rate": rate})

    def _validated(self, play: TrainingRollouts, validation: Sequence[Context], settings: dict[str, Any]) -> _Round:
        success, score = merit(play.on(self.weights, validation))
        self.tried.append({**settings, "success": success})
        log.info("expert iteration, round %d: %.3f on validation", settings["round"], success)
        return _Round(self.weights.folder, settings, (success, score))


def _default_rounds(record: TrainingRecord | None) -> int:
    """As many as Stage 2 has validations, so that both choose among as many guides."""
    if record is None or not record.validations:
        return ROUNDS
    return max(record.validations, MIN_ROUNDS)


def _learning_rates(record: TrainingRecord | None) -> list[float]:
    """Those of the run's two stages, which suit its model."""
    if record is None:
        return list(LEARNING_RATES)
    return sorted({float(record.config[stage]["learning_rate"]) for stage in ("algo", "distill")})
