"""Reflexion: after a failed attempt the agent writes a reflection, which the next attempt sees."""

from collections.abc import Sequence
from typing import Any

from mempi.errors import require
from mempi.memory.baseline_base import Baseline
from mempi.memory.llm_hints import needed, reflect
from mempi.memory.store import joined
from mempi.types import Context, Episode, Guidance, LanguageModel
from mempi.utils.templates import check_template


class Reflexion(Baseline):
    """Gives the reflections on a task's latest `window` attempts as the hint, so the first attempt has none."""

    needs_bank = False

    def __init__(
        self,
        llm: LanguageModel | None,
        window: int | Sequence[int] = 3,
        retry_temperature: float | Sequence[float] = 0.0,
        template: str | Sequence[str | None] | None = None,
        max_tokens: int = 64,
    ) -> None:
        super().__init__(template=template, retry_temperature=retry_temperature, window=window)
        self.limit("window", lambda value: value > 0, "above 0")
        self.limit("retry_temperature", lambda value: value >= 0, "at least 0")
        for each in filter(None, self.choices["template"]):
            check_template("template", each, ["trace"], ["task"])
        require(max_tokens > 0, "max_tokens must be above 0")
        self.llm = self._llm = needed(llm)
        self._max_tokens = max_tokens
        self._written: dict[tuple[Any, Episode], str | None] = {}

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        return list(map(Guidance, self.reflections(contexts)))

    def reflections(self, contexts: Sequence[Context]) -> list[str | None]:
        """For each context, the reflections on its latest attempts as one text, or None. Each is written once."""
        template = self.chosen["template"]
        recent = [context.earlier[-self.chosen["window"] :] for context in contexts]
        new = list(dict.fromkeys(e for episodes in recent for e in episodes if (template, e) not in self._written))
        for episode, text in zip(new, self._reflect(new) if new else (), strict=True):
            self._written[template, episode] = text
        return [joined(self._written[template, episode] for episode in episodes) for episodes in recent]

    def _reflect(self, episodes: Sequence[Episode]) -> list[str | None]:
        return reflect(self.llm, episodes, self.chosen["template"], self._max_tokens, self.tally)
