"""ParamMem: a small model, fine-tuned on the bank, that is sampled for a reflection on each problem."""

import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mempi.bank.bank import read_table, save_bank
from mempi.errors import require
from mempi.finetuning.sft import fine_tune
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.guide.storage import fingerprint
from mempi.memory.base import Tally
from mempi.memory.baseline_base import Baseline
from mempi.memory.guided import check_policy, fits, tally_hints
from mempi.memory.llm_hints import needed, reflect
from mempi.memory.parammem import diversity
from mempi.memory.parammem.prefix import PrefixGuide
from mempi.memory.search import EMBEDDING_MODEL, embedder
from mempi.memory.store import Store, quoted
from mempi.models.freeing import drop_model, is_releasable, release
from mempi.models.loading import load_tokenizer
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.runtime.stage_cache import shared_stage
from mempi.types import Bank, Context, Entry, Episode, Guidance, LanguageModel
from mempi.utils.seeding import derive_seed, digest

ADAPTERS = ("lora", "prefix")
DIVERSITY_SAMPLES = 10
BATCH_SIZE = 8
REPLAY_RATIO = 1
REFLECTION_TOKENS = 64
UPDATE_RATE_SHARE = 1 / 3  # of the first fit's learning rate
QUEUED = "queued.jsonl"  # the hints that wait for the next update


class _Round(NamedTuple):
    """The module after a round of self-teaching, and what that round cost."""

    folder: Path
    examples: Sequence[Entry]
    episodes: int
    tokens: int


class ParamMem(Baseline):
    """A small model, fine-tuned on the bank with LoRA or prefix tuning, that samples a reflection for each attempt.

    Fits are kept in `stage_dir`, under a hash of what shapes them, so memories that share a module train it once.
    """

    def __init__(
        self,
        model: str,
        llm: LanguageModel | None = None,
        adapter: str = "lora",
        rank: int = 16,
        alpha: float = 32.0,
        prefix_length: int = 16,
        learning_rate: float | Sequence[float] = 1.5e-3,
        epochs: float = 6,
        examples: int | None = None,
        first_temperature: float | Sequence[float] = 0.2,
        later_temperature: float = 1.0,
        teaching_rounds: int | Sequence[int] = 0,
        teaching_samples: int = 4,
        update_every: int = 8,
        update_epochs: float = 3,
        diversity_tasks: int = 0,
        max_prompt_tokens: int = 512,
        max_tokens: int = 32,
        embedding_model: str = EMBEDDING_MODEL,
        device: str = "auto",
        dtype: str = "auto",
        stage_dir: str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate, teaching_rounds=teaching_rounds, first_temperature=first_temperature
        )
        require(adapter in ADAPTERS, f"adapter must be lora or prefix, not {adapter!r}")
        sizes = rank, alpha, prefix_length, epochs, teaching_samples, update_every, update_epochs
        require(min(sizes) > 0 and (examples is None or examples > 0), "its sizes and counts must be above 0")
        require(
            min(later_temperature, diversity_tasks) >= 0, "later_temperature and diversity_tasks cannot be negative"
        )
        self.limit("learning_rate", lambda value: value > 0, "above 0")
        for name in ("teaching_rounds", "first_temperature"):
            self.limit(name, lambda value: value >= 0, "at least 0")
        check_policy(model)
        self._llm = needed(llm) if any(self.choices["teaching_rounds"]) else None
        self._model = model
        self._prefix = prefix_length if adapter == "prefix" else 0
        self._lora = Lora(rank, alpha)
        self._prompt = PromptFormat(max_prompt_tokens=max_prompt_tokens, max_hint_tokens=max_tokens)
        self._epochs = epochs
        self._update_epochs = update_epochs
        self._update_every = update_every
        self._limit = examples
        self._samples = teaching_samples
        self._diversity_tasks = diversity_tasks
        self.later_temperature = later_temperature
        self._place = (device, dtype)
        self._seed = seed
        self._embed = embedder(embedding_model) if diversity_tasks else None
        self._scratch = ExitStack()
        self._stage_dir = stage_dir or self._scratch.enter_context(tempfile.TemporaryDirectory())
        self.examples = Store(embedding_model)
        self._folder = Path()
        self._unwritten = list[Entry]()

    @cached_property
    def guide(self) -> Guide:
        """The fine-tuned model, loaded on first use."""
        return (PrefixGuide if self._prefix else Guide).from_pretrained(self._folder, *self._place)

    def episodes_to_fit(self, train_tasks: int, validation_tasks: int, attempts: int) -> int:
        rounds = max(self.choices["teaching_rounds"]) * len(self.choices["learning_rate"])
        return rounds * train_tasks * (2 + self._samples) + self.episodes_to_search(validation_tasks, attempts)

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """Fine-tunes on the bank, then for each of `teaching_rounds` on reflections that solved a failed task."""
        readable = self._readable(bank)
        require(readable or not bank, "no task of the bank fits its prompt; raise memory.parammem.max_prompt_tokens")
        examples = sorted(readable, key=lambda entry: digest(self._seed, entry.task, entry.hint))[: self._limit]
        shape = self._model, self._prefix, self._lora, self._prompt, self._epochs, self._update_epochs, self._samples
        key = digest("parammem", shape, id(self._llm), self._stage_dir, self._seed, examples)
        rounds: dict[float, list[_Round]] = play.shared.setdefault(key, {})
        paid_for = set[tuple[float, int]]()

        def prepare() -> None:
            rate = self.chosen["learning_rate"]
            made = rounds.setdefault(rate, [])
            for number in range(self.chosen["teaching_rounds"] + 1):
                if number == len(made):
                    made.append(self._next_round(made, examples, play))
                elif (rate, number) not in paid_for:
                    play.charge(made[number].episodes, made[number].tokens)
                paid_for.add((rate, number))
            chosen = made[self.chosen["teaching_rounds"]]
            self._use(chosen.folder, chosen.examples)

        self.search(play, prepare=prepare)

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        """Samples a reflection for each context. It first trains on the queued hints, if there are `update_every`."""
        if len(self._unwritten) >= self._update_every:
            self.update(self._unwritten)
            self._unwritten = []
        attempt = max((context.attempt for context in contexts), default=0)
        temperature = self.later_temperature if attempt else self.chosen["first_temperature"]
        hints = self.sample(contexts, temperature, attempt)
        tally_hints(self.tally, self.guide, contexts, [hint or "" for hint in hints])
        return list(map(Guidance, hints))

    def sample(self, contexts: Sequence[Context], temperature: float, salt: object) -> list[str | None]:
        """A reflection for each context, without the gate. `salt` is mixed into the seed, to vary the samples."""
        shown = [context.shown for context in contexts]
        return [each.text for each in self.guide.advise_batch(shown, 0.0, temperature, derive_seed(self._seed, salt))]

    def observe(self, episode: Episode) -> None:
        """Queues a success's hints for the next update."""
        self._unwritten += self._readable(quoted([episode]))

    def update(self, new: Sequence[Entry]) -> None:
        """Trains on a few new examples, with as many old ones, so that those are not forgotten."""
        if new:
            old = self.examples.entries
            replay = random.Random(len(old) + self._seed).sample(old, min(len(old), REPLAY_RATIO * len(new)))
            self._use(self._trained(self._folder, [*new, *replay], self._update_epochs), [*old, *new])

    def measure(self, contexts: Sequence[Context], episodes: Sequence[Episode]) -> dict[str, Any]:
        """How diverse its samples are on the first `diversity_tasks` tasks, and how that correlates with success."""
        sound = [(c, e.success) for c, e in zip(contexts, episodes, strict=True) if not e.fault]
        pairs = list(islice((pair for pair in sound if fits(self.guide, *pair[0].shown)), self._diversity_tasks))
        if not (pairs and self._embed):
            return {}
        repeated = [context for context, _ in pairs for _ in range(DIVERSITY_SAMPLES)]
        vectors = self._embed([hint or "" for hint in self.sample(repeated, self.later_temperature, "diversity")])
        spreads = list(map(diversity.spread, vectors.reshape(len(pairs), DIVERSITY_SAMPLES, -1)))
        return diversity.summary(spreads, [success for _, success in pairs])

    def write_state(self, folder: Path) -> Any:
        self.guide.save_pretrained(folder / "module")
        self.examples.save(folder)
        if self._unwritten:
            save_bank(folder / QUEUED, self._unwritten)
        return {"prefix": bool(self._prefix)}

    def read_state(self, folder: Path, state: Any) -> None:
        require(
            state["prefix"] == bool(self._prefix), f"{folder} holds the other kind of adapter; fit the memory again"
        )
        self.examples.load(folder)
        self._unwritten = read_table(folder / QUEUED) if (folder / QUEUED).exists() else []
        self._use(folder / "module", self.examples.entries)

    def open(self) -> Guide:
        return self.guide

    def close(self) -> None:
        drop_model(self, "guide")
        super().close()

    @contextmanager
    def making_room_for(self, llm: LanguageModel | None) -> Iterator[None]:
        """A local `llm` that is not the agent's takes the module's place in memory for the block."""
        if is_releasable(llm):
            drop_model(self, "guide")
        try:
            yield
        finally:
            release(llm)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._model)

    def _readable(self, entries: Sequence[Entry]) -> list[Entry]:
        """Those whose tasks fit the prompt. The others are counted."""
        kept = [entry for entry in entries if self._prompt.fits(self._tokenizer, entry.task)]
        self.tally.long_examples += len(entries) - len(kept)
        return kept

    def _next_round(self, made: Sequence[_Round], examples: Sequence[Entry], play: TrainingRollouts) -> _Round:
        episodes = play.episodes
        tokens = play.tokens
        if made:
            self._use(made[-1].folder, made[-1].examples)
            self.update(self._useful_reflections(play, len(made)))
        else:
            self._use(self._trained(None, examples, self._epochs), examples)
        return _Round(self._folder, self.examples.entries, play.episodes - episodes, play.tokens - tokens)

    def _use(self, folder: Path, examples: Sequence[Entry]) -> None:
        if folder != self._folder:
            self.close()
        self._folder = folder
        self.examples.fill(examples)

    def _trained(self, start: Path | None, examples: Sequence[Entry], epochs: float) -> Path:
        rate = self.chosen["learning_rate"] * (UPDATE_RATE_SHARE if start else 1)

        def make(folder: Path) -> None:
            if not start:
                self.close()
                self.guide = self._untrained()
            try:
                fine_tune(
                    self.guide, examples, epochs=epochs, learning_rate=rate, batch_size=BATCH_SIZE, seed=self._seed
                )
                self.guide.save_pretrained(folder / "module")
            finally:
                self.close()  # the model in memory is no longer that of `_folder`

        training_data = [(entry.task, entry.observation, entry.hint) for entry in examples]
        shape = fingerprint(start) if start else (self._model, self._prefix, self._lora, self._prompt)
        return (
            shared_stage(self._stage_dir, "parammem", [shape, training_data, rate, epochs, self._seed], make) / "module"
        )

    def _untrained(self) -> Guide:
        torch.manual_seed(self._seed)
        if self._prefix:
            return PrefixGuide.start(self._model, self._prompt, self._prefix, True, *self._place)
        return Guide.create(self._model, self._prompt, self._lora, *self._place)

    def _useful_reflections(self, play: TrainingRollouts, number: int) -> list[Entry]:
        """For training tasks that still fail: the agent's reflection or one of the module's samples, if it works."""
        contexts = [context for context in play.contexts("train") if fits(self.guide, *context.shown)]
        played = play.hinted(list(zip(contexts, self.sample(contexts, 0.0, 0), strict=True)))
        failed = {c: e for c, e in zip(contexts, played, strict=True) if e.outcome == "failure"}
        with self.making_room_for(self._llm):
            reflections = reflect(needed(self._llm), list(failed.values()), None, REFLECTION_TOKENS, Tally())
        repeated = [context for context in failed for _ in range(self._samples)]
        samples = self.sample(repeated, self.later_temperature, ("teaching", number))
        offers = [*zip(failed, reflections, strict=True), *zip(repeated, samples, strict=True)]
        tries = [(context, hint) for context, hint in dict.fromkeys(offers) if hint]
        worked = [pair for pair, episode in zip(tries, play.hinted(tries), strict=True) if episode.success]
        return [Entry(c.task.goal, c.observation, hint, c.task.id, hinter="self-taught") for c, hint in worked]
