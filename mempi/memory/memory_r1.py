"""Memory-R1: a manager that keeps the store and a selector that picks from it, both trained by GRPO on outcomes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file

from mempi.errors import require
from mempi.finetuning.choice_grpo import Chooser, Question, Reward
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.guide.storage import ADAPTER, read_settings
from mempi.memory.adapters import Adapters
from mempi.memory.baseline_base import Baseline, episode_reward
from mempi.memory.guided import check_policy
from mempi.memory.search import EMBEDDING_MODEL, embedder
from mempi.memory.store import Match, Store, is_about, query_of, quoted
from mempi.models.loading import loading
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Bank, Context, Entry, Episode, Guidance, Task

OPERATIONS = "AUDN"  # add, update, delete, no-op
ROLES = ("selector", "manager")
MAX_CANDIDATES = 9
SHOWN_CHARS = 240
ENTRIES_AT_ONCE = 16
PROBES = 2
PROMPT = PromptFormat("{task}{observation}\nAnswer:\n", max_prompt_tokens=1024, max_hint_tokens=1)


def apply(operation: str, old: Entry, new: Entry) -> list[Entry]:
    """What replaces `old`, the stored entry nearest to `new`, under one of the `OPERATIONS`."""
    merged = replace(new, hint=" ".join(dict.fromkeys([old.hint, new.hint]))[-2 * SHOWN_CHARS :])
    return {"A": [old, new], "U": [merged], "D": [], "N": [old]}[operation]


class MemoryR1(Baseline):
    """A manager policy edits the store, and a selector policy picks one of the nearest `candidates` entries, or none.

    With `managed` false the store is the whole bank, and only the selector acts. The two policies are LoRA adapters on
    one base model.
    """

    def __init__(
        self,
        model: str,
        managed: bool | Sequence[bool] = True,
        candidates: int = 3,
        steps: int = 20,
        tasks_per_step: int = 4,
        group_size: int = 8,
        learning_rate: float = 2e-4,
        temperature: float = 1.5,
        embedding_model: str = EMBEDDING_MODEL,
        device: str = "auto",
        dtype: str = "auto",
        seed: int = 0,
    ) -> None:
        super().__init__(managed=managed)
        require(0 < candidates <= MAX_CANDIDATES, f"candidates must be from 1 to {MAX_CANDIDATES}")
        require(
            min(steps, tasks_per_step, learning_rate, temperature, group_size - 1) > 0, "its GRPO options are too low"
        )
        check_policy(model)
        self._place = (device, dtype)
        self._seed = seed
        self._candidates = candidates
        self._run_grpo = partial(
            Chooser.train,
            steps=steps,
            questions_per_step=tasks_per_step,
            group_size=group_size,
            learning_rate=learning_rate,
            temperature=temperature,
            seed=seed,
        )
        self._embed = embedder(embedding_model)
        self.store = Store(embedding_model, by_hint=False)
        self.policies = Adapters(model, PROMPT, Lora(), self._place, seed)
        self._unwritten: list[Entry] = []

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """Trains the selector and then the manager by GRPO, and has the manager build the store from the bank."""
        self.policies.replace({})
        contexts = play.contexts("train")
        self.store.fill(bank)
        self._train_selector(contexts, play)
        self._train_manager(contexts, play)
        self.store.fill([])
        self.manage(bank)
        stores = {True: self.store.entries, False: bank}
        self.search(play, prepare=lambda: self.store.fill(stores[self.chosen["managed"]]))

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        self._write_back()
        found = self.store.nearest(contexts, "embedding", self._candidates)
        picks = self._choose("selector", list(map(_selection, contexts, found)))
        return [Guidance(_picked(matches, pick)) for matches, pick in zip(found, picks, strict=True)]

    def observe(self, episode: Episode) -> None:
        """Queues a success's hints, which reach the store at the next `advise` or `save`."""
        self._unwritten += quoted([episode])

    def manage(self, entries: Sequence[Entry]) -> None:
        """Merges new entries into the store, by the operation that the manager picks for each and its nearest entry."""
        for start in range(0, len(entries), ENTRIES_AT_ONCE):
            new = entries[start : start + ENTRIES_AT_ONCE]
            if not self.store.entries:
                self.store.fill(new)
                continue
            nearest = [found[0] for found in self.store.nearest(list(map(_context, new)), "embedding", 1)]
            operations = self._choose("manager", [_decision(m.entry, e) for m, e in zip(nearest, new, strict=True)])
            slots = [[entry] for entry in self.store.entries]
            for match, entry, operation in zip(nearest, new, operations, strict=True):
                slot = slots[match.place]  # another of this batch may have changed it
                slot[:1] = apply(operation, slot[0], entry) if slot else [entry] * (operation in "AU")
            self.store.fill(entry for slot in slots for entry in slot)

    def write_state(self, folder: Path) -> Any:
        self._write_back()
        self.store.save(folder)
        for role in ROLES:
            self.policies.using(role).save_pretrained(folder / role)

    def read_state(self, folder: Path, state: Any) -> None:
        self.store.load(folder)
        saved = read_settings(folder / ROLES[0])
        self.close()
        self.policies = Adapters(saved.base_model or "", saved.prompt, Lora(), self._place, self._seed)
        for role in ROLES:
            with self.policies.changing(role) as guide:
                _read_adapter(folder / role, guide)

    def open(self) -> Guide:
        return self.policies.guide

    def close(self) -> None:
        self.policies.close()

    def _write_back(self) -> None:
        new = self._unwritten
        self._unwritten = []
        if new:
            (self.manage if self.chosen["managed"] else self.store.add)(new)

    def _choose(self, role: str, questions: Sequence[Question]) -> list[str]:
        policy = Chooser(self.policies.using(role))
        for question in questions:
            self.tally.add(len(policy.encode(question)) + 1)
        return policy.choose(questions)

    def _train(self, role: str, questions: Sequence[Question], reward: Reward) -> None:
        with self.policies.changing(role) as guide:
            self._run_grpo(Chooser(guide), questions, reward)

    def _train_selector(self, contexts: Sequence[Context], play: TrainingRollouts) -> None:
        found = self.store.nearest(contexts, "embedding", self._candidates, not_own=True)

        def reward(answers: Sequence[tuple[int, str]]) -> list[float | None]:
            episodes = play.hinted([(contexts[number], _picked(found[number], pick)) for number, pick in answers])
            return [None if episode.fault else episode_reward(episode) for episode in episodes]

        self._train("selector", list(map(_selection, contexts, found)), reward)

    def _train_manager(self, contexts: Sequence[Context], play: TrainingRollouts) -> None:
        """An operation earns what the training tasks nearest to the new entry get from the entries that it leaves."""
        news = self.store.entries
        olds = self.store.nearest(list(map(_context, news)), "embedding", 1, not_own=True)
        cases = [(found[0].entry if found else new, new) for found, new in zip(olds, news, strict=True)]
        tasks = self._embed([query_of(context) for context in contexts])  # [contexts, width]

        def probes(number: int, operation: str) -> list[tuple[Context, str | None]]:
            old, new = cases[number]
            order = np.argsort(-(tasks @ self._embed([query_of(_context(new))])[0]), kind="stable")
            others = [i for i in order[: PROBES + 2] if not any(is_about(e, contexts[i]) for e in (old, new))]
            left = apply(operation, old, new)
            vectors = self._embed([query_of(_context(entry)) for entry in left])
            return [
                (contexts[i], left[int((vectors @ tasks[i]).argmax())].hint if left else None)
                for i in others[:PROBES] or order[:1]
            ]

        def reward(answers: Sequence[tuple[int, str]]) -> list[float | None]:
            planned = [probes(number, operation) for number, operation in answers]
            episodes = iter(play.hinted([pair for pairs in planned for pair in pairs]))
            played = [[next(episodes) for _ in pairs] for pairs in planned]
            return [None if any(e.fault for e in each) else fmean(map(episode_reward, each)) for each in played]

        self._train("manager", [_decision(old, new) for old, new in cases], reward)


def _read_adapter(folder: Path, guide: Guide) -> None:
    """Puts the adapter of a saved guide into the LoRA slot of `guide`."""
    with loading(str(folder)):
        tensors = load_file(folder / ADAPTER)
        expected = get_peft_model_state_dict(guide.backbone, save_embedding_layers=False)
        require(tensors.keys() == expected.keys(), f"{folder} holds an adapter for another model; fit the memory again")
        set_peft_model_state_dict(guide.backbone, tensors)


def _context(entry: Entry) -> Context:
    return Context(Task(entry.task_id, entry.task), entry.observation)


def _shown(entry: Entry) -> str:
    return f"{entry.task[:SHOWN_CHARS]} -> {entry.hint[:SHOWN_CHARS]}"


def _selection(context: Context, found: Sequence[Match]) -> Question:
    lines = [f"{number}. {_shown(match.entry)}" for number, match in enumerate(found, 1)]
    text = "\n".join(["Which memory helps? 0. None", *lines, f"Task: {context.task.goal[: 2 * SHOWN_CHARS]}"])
    return Question(text, "0123456789"[: len(found) + 1])


def _picked(found: Sequence[Match], pick: str) -> str | None:
    return found[int(pick) - 1].entry.hint if int(pick) else None


def _decision(old: Entry, new: Entry) -> Question:
    return Question(f"Stored: {_shown(old)}\nNew: {_shown(new)}\nAdd, Update, Delete or No-op?", OPERATIONS)
