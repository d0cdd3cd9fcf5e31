"""ParamAgent: each attempt sees the agent's own reflections and a fresh sample from ParamMem."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mempi.memory.parammem.module import ParamMem
from mempi.memory.reflexion import Reflexion
from mempi.memory.search import EMBEDDING_MODEL, embedder
from mempi.memory.store import Store, joined, quoted
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Bank, Context, Episode, Guidance


class ParamAgent(Reflexion):
    """Reflexion, with a sample from `module` added to every attempt's hint.

    With `similar` above 0 it is ParamAgent-plus: later attempts also see what solved that many similar problems.
    """

    forwards_to = Reflexion
    needs_bank = True

    def __init__(
        self, module: ParamMem, similar: int | Sequence[int] = 0, embedding_model: str = EMBEDDING_MODEL, **options: Any
    ) -> None:
        super().__init__(**options)
        self.offer(similar=similar)
        self.limit("similar", lambda value: value >= 0, "at least 0")
        if any(self.choices["similar"]):
            embedder(embedding_model)
        self.module = module
        self.solved = Store(embedding_model, by_hint=False)
        module.tally = self.tally

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        """The chosen options, with the module's under `module`."""
        return {**super().settings, "module": self.module.settings}

    @property
    def caveat(self) -> str | None:  # type: ignore[override]
        """Warns if most of the agent's reflections were unusable, which the module's samples hide in the tally."""
        written = [text for (template, _), text in self._written.items() if template == self.chosen["template"]]
        poor = written.count(None) > len(written) / 2
        return (
            f"could use only {1 - written.count(None) / len(written):.0%} of the agent's reflections" if poor else None
        )

    def episodes_to_fit(self, train_tasks: int, validation_tasks: int, attempts: int) -> int:
        for_module = self.module.episodes_to_fit(train_tasks, validation_tasks, attempts=1)
        return for_module + self.episodes_to_search(validation_tasks, attempts)

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """Fits the module with one attempt a task, then searches its own options with the full budget of attempts."""
        self.module.fit(bank, play.with_one_attempt())
        self.solved.fill(bank if any(self.choices["similar"]) else [])
        self.search(play)

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        count = self.chosen["similar"] if any(context.attempt for context in contexts) else 0
        similar = self.solved.nearest(contexts, "embedding", count) if count else [[] for _ in contexts]
        reflections = self.reflections(contexts)  # first, so that the module is the model that stays loaded
        parts = zip(self.module.advise(contexts), reflections, similar, strict=True)
        return [Guidance(joined([new.text, own, *(match.entry.hint for match in found)])) for new, own, found in parts]

    def observe(self, episode: Episode) -> None:
        self.module.observe(episode)
        if self.chosen["similar"]:
            self.solved.add(quoted([episode]))

    def measure(self, contexts: Sequence[Context], episodes: Sequence[Episode]) -> dict[str, Any]:
        """The module's diversity metrics."""
        return self.module.measure(contexts, episodes)

    def write_state(self, folder: Path) -> Any:
        self.module.save(folder / "parammem")
        self.solved.save(folder)

    def read_state(self, folder: Path, state: Any) -> None:
        self.module.load(folder / "parammem")
        self.solved.load(folder)

    def open(self) -> None:
        self.module.open()

    def close(self) -> None:
        self.module.close()
        super().close()

    def _reflect(self, episodes: Sequence[Episode]) -> list[str | None]:
        with self.module.making_room_for(self.llm):
            return super()._reflect(episodes)
