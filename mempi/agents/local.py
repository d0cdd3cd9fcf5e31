"""An agent on a local model, which ranks the admissible actions or writes its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from mempi.agents.parsing import parse_reply
from mempi.errors import require
from mempi.llm.local_model import LocalModel
from mempi.llm.replies import THINKING_TOKENS
from mempi.models.tokens import encode_text, shorten
from mempi.types import Action, Messages, Turn
from mempi.utils.seeding import derive_seed, pick
from mempi.utils.templates import check_template, fill

DONE_STEPS = 16


class LocalAgent:
    """A frozen local model as the agent.

    In `rank` mode it picks among the admissible actions by log-likelihood. In `write` mode, or where none are listed,
    it generates the action. In ranking, `ranking_heat` multiplies the turn's temperature, and each score is divided by
    the action's length in tokens to the power `length_penalty`.
    """

    deterministic = True
    incidental_options = ("cache", "prefix_cache_mib", "batch_tokens")

    def __init__(
        self,
        model: str,
        template: str = "{hint}Task: {task}\n{history}{observation}\nNext action:",
        hint_template: str = "Hint: {hint}\n",
        mode: str = "rank",
        ranking_heat: float = 5.0,
        history_steps: int = 4,
        max_prompt_tokens: int = 512,
        max_action_tokens: int = 24,
        batch_tokens: int | None = None,
        device: str = "auto",
        dtype: str = "auto",
        cache: str | None = None,
        prefix_cache_mib: float = 512,
        length_penalty: float = 0.0,
        thinking_tokens: int = THINKING_TOKENS,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        require(mode in ("rank", "write"), f"agent.mode must be rank or write, not {mode!r}")
        require(0 <= length_penalty <= 2, f"agent.length_penalty must be from 0 to 2, not {length_penalty}")
        require(ranking_heat > 0, "agent.ranking_heat must be above 0")
        require(
            min(history_steps, prefix_cache_mib) >= 0, "agent.history_steps and prefix_cache_mib cannot be negative"
        )
        require(min(max_prompt_tokens, max_action_tokens) > 0, "the agent's token limits must be above 0")
        check_template("agent.template", template, ["task", "hint"], ["observation", "history", "done", "actions"])
        check_template("agent.hint_template", hint_template, ["hint"])
        self.template = template
        self.hint_template = hint_template
        self.mode = mode
        self.history_steps = history_steps
        self.ranking_heat = ranking_heat
        self.length_penalty = length_penalty
        self.max_prompt_tokens = max_prompt_tokens
        self.max_action_tokens = max_action_tokens
        self.language_model = LocalModel(
            model, device, dtype, batch_tokens, cache, prefix_cache_mib, thinking_tokens, chat_template_kwargs
        )
        self.language_model.releasable = False

    def act(self, turns: Sequence[Turn]) -> list[str]:
        ranked = [index for index, turn in enumerate(turns) if self.mode == "rank" and turn.observation.actions]
        actions = dict(zip(ranked, self._rank([turns[index] for index in ranked]), strict=True))
        for temperature in {turn.temperature for turn in turns}:
            written = [i for i, turn in enumerate(turns) if i not in actions and turn.temperature == temperature]
            if written:
                actions.update(zip(written, self._write([turns[index] for index in written]), strict=True))
        return [actions[index] for index in range(len(turns))]

    def prompt(self, turn: Turn) -> Messages:
        """The turn as one user message.

        Too long a prompt loses its oldest steps, then the end of the observation; never the task or the hint.
        """
        seen = [turn.start, *(step.result for step in turn.history)]
        past = [f"{before}\n> {step.action}\n" for before, step in zip(seen, turn.history, strict=False)]
        past = past[max(len(past) - self.history_steps, 0) :]

        def render(observation: str) -> Messages:
            text = fill(
                self.template,
                task=turn.task.goal,
                history="".join(past),
                done=", then ".join(step.action for step in turn.history[-DONE_STEPS:]) or "nothing",
                observation=observation,
                actions=", ".join(turn.observation.actions),
                hint=fill(self.hint_template, hint=turn.hint) if turn.hint else "",
            )
            return [{"role": "user", "content": text}]

        def fits(observation: str) -> bool:
            return len(self.language_model.encode(render(observation))) <= self.max_prompt_tokens

        while past and not fits(turn.observation.text):
            past.pop(0)
        return render(shorten(turn.observation.text, fits))

    def _rank(self, turns: Sequence[Turn]) -> list[str]:
        model = self.language_model
        prompts = list(map(self.prompt, turns))
        scored = model.score(prompts, [turn.observation.actions for turn in turns])
        if self.length_penalty:
            scored = [list(map(self._per_token, t.observation.actions, s)) for t, s in zip(turns, scored, strict=True)]
        chosen = [
            turn.observation.actions[pick(scores, self.ranking_heat * turn.temperature, turn.seed)]
            for turn, scores in zip(turns, scored, strict=True)
        ]
        return [Action(each, model.count(prompt, each)) for prompt, each in zip(prompts, chosen, strict=True)]

    def _per_token(self, action: str, score: float) -> float:
        return float(score / (len(encode_text(self.language_model.tokenizer, action)) + 1) ** self.length_penalty)

    def _write(self, turns: Sequence[Turn]) -> list[str]:
        replies = self.language_model.complete(
            list(map(self.prompt, turns)),
            max_tokens=self.max_action_tokens,
            temperature=turns[0].temperature,
            seed=derive_seed([turn.seed for turn in turns]),
        )
        return [
            Action(parse_reply(reply, turn.task.family, turn.observation.actions), reply.tokens)
            for reply, turn in zip(replies, turns, strict=True)
        ]
