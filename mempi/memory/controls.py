"""Controls that keep one part of a method and spoil another."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mempi.errors import require
from mempi.memory.baseline_base import Baseline
from mempi.memory.guided import GuideMemory
from mempi.memory.llm_hints import needed, write_hints
from mempi.types import Context, Guidance, LanguageModel
from mempi.utils.seeding import derive_seed
from mempi.utils.templates import check_template, fill

PROMPT = "An agent is about to try this task: {task}\n{observation}\nGive it one short hint."
MAX_OBSERVATION_CHARS = 2000


class Retry(Baseline):
    """No hints. It has a reflective method's attempts, and only the agent's temperature to vary them."""

    needs_bank = False

    def __init__(self, retry_temperature: float | Sequence[float] = 1.0) -> None:
        super().__init__(retry_temperature=retry_temperature)
        self.limit("retry_temperature", lambda value: value >= 0, "at least 0")


class Prompted(Baseline):
    """An untrained model, asked for a hint."""

    needs_bank = False
    _llm: LanguageModel

    def __init__(self, llm: LanguageModel | None, template: str | Sequence[str] = PROMPT, max_tokens: int = 32) -> None:
        super().__init__(template=template)
        for each in self.choices["template"]:
            check_template("template", each, ["task"], ["observation"])
        require(max_tokens > 0, "max_tokens must be above 0")
        self._llm = needed(llm)
        self._max_tokens = max_tokens

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        prompts = [
            fill(self.chosen["template"], task=each.task.goal, observation=each.observation[:MAX_OBSERVATION_CHARS])
            for each in contexts
        ]
        return list(map(Guidance, write_hints(self._llm, prompts, self._max_tokens, self.tally)))


class Shuffled(GuideMemory):
    """Speaks when the guide does, with a hint that the guide wrote for another task."""

    forwards_to = GuideMemory

    def __init__(self, **guide: Any) -> None:
        super().__init__(**guide)
        self._spare: list[tuple[str, str]] = []  # a task and its hint, for when only one task is being advised

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        given = super().advise(contexts)
        spoken = [(row, contexts[row].task.id, each.text) for row, each in enumerate(given) if each.text]
        random.Random(derive_seed(self.seed, "shuffled")).shuffle(spoken)
        donors = [(task_id, hint) for _, task_id, hint in spoken]
        for place, (row, task_id, _) in enumerate(spoken):
            others = (hint for donor, hint in [*donors[place:], *donors, *self._spare] if donor != task_id)
            given[row] = replace(given[row], text=next(others, None))
        self._spare = [*donors, *self._spare][:8]
        return given


class RandomGate(GuideMemory):
    """The guide's own hints, as often as it would give them, on tasks picked at random."""

    forwards_to = GuideMemory

    def __init__(self, **guide: Any) -> None:
        super().__init__(**guide)
        self._asked = 0
        self._would_speak = 0

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        if not contexts:
            return []
        given = self.write(contexts, threshold=0.0)
        self._asked += len(given)
        self._would_speak += sum((each.speak_probability or 0.0) >= self.guide.threshold for each in given)
        rng = random.Random(derive_seed(self.seed, "gate", self._asked))
        count = int(len(given) * self._would_speak / self._asked + rng.random())
        speaking = set(rng.sample(range(len(given)), count))
        return [Guidance(each.text if row in speaking else None) for row, each in enumerate(given)]
