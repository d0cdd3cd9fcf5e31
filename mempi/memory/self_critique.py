"""The baseline for lesson files: draft, critique and redraft at every step, with nothing kept."""

from collections.abc import Sequence
from dataclasses import replace

from mempi.errors import require
from mempi.memory.baseline_base import Baseline
from mempi.memory.llm_hints import needed, write_hints
from mempi.types import Action, Agent, LanguageModel, Turn
from mempi.utils.templates import check_template, fill

CRITIQUE = "Task: {task}\n{observation}\n\nDraft:\n{draft}\n\nWhat should be changed in the draft? Reply briefly."
REDRAFT = "Your draft was: {draft}\nA critique of it: {critique}\nDo better."
MAX_OBSERVATION_CHARS = 4000


class SelfCritique(Baseline):
    """Wraps the agent, so that a model critiques each action and the agent then chooses again."""

    needs_bank = False
    _llm: LanguageModel

    def __init__(
        self, llm: LanguageModel | None, template: str | Sequence[str] = CRITIQUE, max_tokens: int = 64
    ) -> None:
        super().__init__(template=template)
        for each in self.choices["template"]:
            check_template("template", each, ["draft"], ["task", "observation"])
        require(max_tokens > 0, "max_tokens must be above 0")
        self._llm = needed(llm)
        self._max_tokens = max_tokens

    def wrap(self, agent: Agent) -> "SelfCritique":
        self._agent = agent
        self.deterministic = False
        return self

    def act(self, turns: Sequence[Turn]) -> list[str | Exception]:
        """Each turn's redrafted action, with the tokens of both drafts. Without a usable critique the draft stands."""
        actions = list(self._agent.act(turns))
        drafts = {row: draft for row, draft in enumerate(actions) if isinstance(draft, str)}
        prompts = [
            fill(
                self.chosen["template"],
                task=turns[row].task.goal,
                observation=turns[row].observation.text[:MAX_OBSERVATION_CHARS],
                draft=draft,
            )
            for row, draft in drafts.items()
        ]
        critiques = zip(drafts, write_hints(self._llm, prompts, self._max_tokens, self.tally, whole=True), strict=True)
        again = {
            row: replace(turns[row], hint=fill(REDRAFT, draft=drafts[row], critique=critique))
            for row, critique in critiques
            if critique
        }
        for row, final in zip(again, self._agent.act(list(again.values())) if again else (), strict=True):
            spent = sum(getattr(each, "tokens", 0) for each in (drafts[row], final))
            actions[row] = Action(final, spent) if isinstance(final, str) else final
        return actions
