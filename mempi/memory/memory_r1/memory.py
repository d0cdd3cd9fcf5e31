"""Memory-R1: a manager that keeps the store and an answer policy that reads it, both trained by GRPO on outcomes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file

from mempi.errors import require
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.storage import ADAPTER, read_settings
from mempi.memory.adapters import Adapters
from mempi.memory.baseline_base import Baseline, episode_reward
from mempi.memory.guided import check_policy
from mempi.memory.memory_r1.choice_grpo import Answer, Chooser, Question, Reward
from mempi.memory.memory_r1.forms import OneTokenForm, WritingForm, can_write, written
from mempi.memory.search import EMBEDDING_MODEL, embedder
from mempi.memory.store import Store, is_about, query_of, quoted
from mempi.models.loading import loading
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Bank, Context, Entry, Episode, Guidance, Task

ROLES = ("selector", "manager")  # the first is the paper's answer policy
MAX_CANDIDATES = 9
ENTRIES_AT_ONCE = 16
PROBES = 2


class MemoryR1(Baseline):
    """A manager policy edits the store, and an answer policy makes a hint of the nearest `candidates` entries, or none.

    With `writes`, they write the updated entry and the hint, in at most `max_tokens`. Without, each answers with one
    token, which suits a tiny model. By default a model of 1B parameters or more writes. With `managed` false the store
    is the whole bank, and only the answer policy acts. The two policies are LoRA adapters on one base model.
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
        writes: bool | None = None,
        max_tokens: int = 64,
    ) -> None:
        super().__init__(managed=managed)
        require(0 < candidates <= MAX_CANDIDATES, f"candidates must be from 1 to {MAX_CANDIDATES}")
        require(
            min(steps, tasks_per_step, learning_rate, temperature, group_size - 1) > 0,
            "steps, tasks_per_step, learning_rate and temperature must be above 0, and group_size at least 2",
        )
        require(max_tokens > 0, "max_tokens must be above 0")
        check_policy(model)
        self._writes = writes
        self.form = _form(can_write(model) if writes is None else writes)
        self._place = (device, dtype)
        self._seed = seed
        self._candidates = candidates
        self._answers_in_training = steps * tasks_per_step * group_size  # of the selector, and of the manager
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
        self.policies = Adapters(model, self.form.prompt(model, max_tokens), Lora(), self._place, seed)
        self._unwritten: list[Entry] = []

    @property
    def caveat(self) -> str | None:  # type: ignore[override]
        """Says so in the results if it had the one-token form."""
        return None if self.form.writes else "had its one-token form, in which it picks among hints and writes none"

    def episodes_to_fit(self, train_tasks: int, validation_tasks: int, attempts: int) -> int:
        return self._answers_in_training * (1 + PROBES) + self.episodes_to_search(validation_tasks, attempts)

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
        answers = self._choose("selector", list(map(self.form.selection, contexts, found)))
        return list(map(Guidance, map(self.form.hint, found, answers)))

    def observe(self, episode: Episode) -> None:
        """Queues a success's hints, which reach the store at the next `advise` or `save`."""
        self._unwritten += quoted([episode])

    def manage(self, entries: Sequence[Entry]) -> None:
        """Merges new entries into the store, by the operation that the manager picks for each and its nearest entry."""
        for start in range(0, len(entries), ENTRIES_AT_ONCE):
            waiting = entries[start : start + ENTRIES_AT_ONCE]
            while waiting:
                waiting = self._manage_batch(waiting)

    def write_state(self, folder: Path) -> Any:
        self._write_back()
        self.store.save(folder)
        for role in ROLES:
            self.policies.using(role).save_pretrained(folder / role)
        return {"writes": True} if self.form.writes else None

    def read_state(self, folder: Path, state: Any) -> None:
        writes = bool(state and state["writes"])
        require(
            self._writes in (None, writes),
            f"{folder} was fitted with writes={str(writes).lower()}; leave that option out, or fit the memory again",
        )
        self.form = _form(writes)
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

    def _manage_batch(self, entries: Sequence[Entry]) -> list[Entry]:
        """Returns the entries that must wait, as what was written for them rests on an entry that has changed since."""
        if not self.store.entries:
            self.store.fill(entries)
            return []
        nearest = [found[0] for found in self.store.nearest(list(map(_context, entries)), "embedding", 1)]
        questions = [self.form.decision(match.entry, new) for match, new in zip(nearest, entries, strict=True)]
        slots = [[entry] for entry in self.store.entries]
        waiting = []
        for match, new, answer in zip(nearest, entries, self._choose("manager", questions), strict=True):
            slot = slots[match.place]  # another of this batch may have changed it
            if self.form.writes and not (slot and slot[0] is match.entry):
                waiting.append(new)
            else:
                slot[:1] = self.form.apply(answer, slot[0], new) if slot else [new] * (answer.option in "AU")
        self.store.fill(entry for slot in slots for entry in slot)
        return waiting

    def _choose(self, role: str, questions: Sequence[Question]) -> list[Answer]:
        policy = Chooser(self.policies.using(role))
        answers = policy.choose(questions)
        for question, answer in zip(questions, answers, strict=True):
            tokens = len(policy.encode(question)) + 1 + len(answer.ids)
            self.tally.add(tokens, answer.text is None or written(answer) is not None)
        return answers

    def _train(self, role: str, questions: Sequence[Question], reward: Reward) -> None:
        with self.policies.changing(role) as guide:
            self._run_grpo(Chooser(guide), questions, reward)

    def _train_selector(self, contexts: Sequence[Context], play: TrainingRollouts) -> None:
        found = self.store.nearest(contexts, "embedding", self._candidates, not_own=True)

        def reward(answers: Sequence[tuple[int, Answer]]) -> list[float | None]:
            episodes = play.hinted(
                [(contexts[number], self.form.hint(found[number], each)) for number, each in answers]
            )
            return [None if episode.fault else episode_reward(episode) for episode in episodes]

        self._train("selector", list(map(self.form.selection, contexts, found)), reward)

    def _train_manager(self, contexts: Sequence[Context], play: TrainingRollouts) -> None:
        """An operation earns what the training tasks nearest to the new entry get from the entries that it leaves."""
        news = self.store.entries
        olds = self.store.nearest(list(map(_context, news)), "embedding", 1, not_own=True)
        cases = [(found[0].entry if found else new, new) for found, new in zip(olds, news, strict=True)]
        tasks = self._embed([query_of(context) for context in contexts])  # [contexts, width]

        def probes(number: int, answer: Answer) -> list[tuple[Context, str | None]]:
            old, new = cases[number]
            order = np.argsort(-(tasks @ self._embed([query_of(_context(new))])[0]), kind="stable")
            others = [i for i in order[: PROBES + 2] if not any(is_about(e, contexts[i]) for e in (old, new))]
            left = self.form.apply(answer, old, new)
            vectors = self._embed([query_of(_context(entry)) for entry in left])
            return [
                (contexts[i], left[int((vectors @ tasks[i]).argmax())].hint if left else None)
                for i in others[:PROBES] or order[:1]
            ]

        def reward(answers: Sequence[tuple[int, Answer]]) -> list[float | None]:
            planned = [probes(number, answer) for number, answer in answers]
            episodes = iter(play.hinted([pair for pairs in planned for pair in pairs]))
            played = [[next(episodes) for _ in pairs] for pairs in planned]
            return [None if any(e.fault for e in each) else fmean(map(episode_reward, each)) for each in played]

        self._train("manager", [self.form.decision(old, new) for old, new in cases], reward)


def _form(writes: bool) -> OneTokenForm:
    return WritingForm() if writes else OneTokenForm()


def _read_adapter(folder: Path, guide: Guide) -> None:
    """Puts the adapter of a saved guide into the LoRA slot of `guide`."""
    with loading(str(folder)):
        tensors = load_file(folder / ADAPTER)
        expected = get_peft_model_state_dict(guide.backbone, save_embedding_layers=False)
        require(tensors.keys() == expected.keys(), f"{folder} holds an adapter for another model; fit the memory again")
        set_peft_model_state_dict(guide.backbone, tensors)


def _context(entry: Entry) -> Context:
    return Context(Task(entry.task_id, entry.task), entry.observation)
