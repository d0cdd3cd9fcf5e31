"""An agent on an endpoint that thinks, then acts."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from mempi.agents.parsing import WHOLE_REPLY, has_whole_action, parse_reply
from mempi.agents.prompts import PROMPTS
from mempi.agents.score_cache import ScoreCache
from mempi.errors import require
from mempi.llm.connection import PromptTooLongError
from mempi.llm.endpoint import Endpoint
from mempi.llm.replies import CutReplies
from mempi.types import Action, Messages, Reply, Turn
from mempi.utils.templates import check_template, fill
from mempi.utils.text import clipped

SHRINKS = 6  # each halves what the prompt shows of the observations
PAST_PAGE_CHARS = 200  # an earlier page's ids are stale, so only its first lines, with any error, are shown


class ReactAgent:
    """A ReAct agent on an OpenAI-compatible endpoint. Options that it does not take itself go to its `Endpoint`.

    `cache` is the path of a file that keeps a deterministic agent's replies between runs.
    """

    forwards_to = Endpoint
    incidental_options = ("cache",)

    def __init__(
        self,
        template: str = "Task: {task}\n{hint}\n{observation}",
        hint_template: str = "Hint: {hint}\n",
        prompts: Mapping[str, str | None] | None = None,
        temperature: float = 0.0,
        max_tokens: int = 512,
        max_prompt_chars: int = 60_000,
        vision: bool = False,
        deterministic: bool = False,
        cache: str | None = None,
        **endpoint: Any,
    ) -> None:
        check_template("agent.template", template, ["task", "observation", "hint"])
        check_template("agent.hint_template", hint_template, ["hint"])
        require(min(max_tokens, max_prompt_chars) > 0 and temperature >= 0, "the agent's limits must be above 0")
        require(not (deterministic and temperature), "agent.deterministic needs agent.temperature=0")
        require(
            deterministic or not cache,
            "agent.cache gives a prompt the same reply every time, so it needs agent.deterministic=true",
        )
        self.endpoint = Endpoint(**endpoint)
        self.endpoint.cache = ScoreCache(cache) if cache else None
        self.cut_actions = CutReplies(
            f"a reply of {self.endpoint.model} was cut off at agent.max_tokens={max_tokens} before its action or "
            "answer was whole: raise that limit"
        )
        self.template = template
        self.hint_template = hint_template
        self.prompts = PROMPTS | {family: text for family, text in (prompts or {}).items() if text}
        self.temperature = temperature
        self.max_tokens = max_tokens
        self.max_prompt_chars = max_prompt_chars
        self.vision = vision
        self.deterministic = deterministic

    @property
    def language_model(self) -> Endpoint:
        """The agent's endpoint, which is lent to memories that need a model."""
        return self.endpoint

    @property
    def turns_at_once(self) -> int:
        """As many as its endpoint allows."""
        return self.endpoint.concurrency

    def act(self, turns: Sequence[Turn]) -> list[str | Exception]:
        """An action or an error for each turn."""
        return self.endpoint.each(self.act_alone, turns)

    def prompt(self, turn: Turn, budget: int) -> Messages:
        """The turn as a chat. `budget` bounds the characters of observations and actions; the oldest steps go first."""
        family = turn.task.family
        *earlier, _ = [turn.start, *(step.result for step in turn.history)]
        if family == "web":
            earlier = [clipped(text, PAST_PAGE_CHARS) for text in earlier]
        now = clipped(turn.observation.text, budget)
        steps = list(zip(earlier, (step.action for step in turn.history), strict=True))
        while steps and len(now) + sum(len(seen) + len(action) for seen, action in steps) > budget:
            steps.pop(0)
        if turn.observation.actions and family not in ("web", "terminal"):  # those two list theirs for ranking only
            now += "\n\nAdmissible actions:\n" + "\n".join(turn.observation.actions)

        first, *later = [seen for seen, _ in steps] + [now]
        hint = fill(self.hint_template, hint=turn.hint) if turn.hint else ""
        messages: list[dict[str, Any]] = [
            {"role": "system", "content": self.prompts.get(family, self.prompts["text"])},
            {"role": "user", "content": fill(self.template, task=turn.task.goal, hint=hint, observation=first)},
        ]
        for (_, action), seen in zip(steps, later, strict=True):
            messages += [
                {"role": "assistant", "content": _written(action, family)},
                {"role": "user", "content": seen or "(nothing)"},
            ]
        if self.vision and family == "web":
            require(turn.observation.screenshot, "agent.vision needs env.screenshot=true")
        if self.vision and turn.observation.screenshot:
            url = "data:image/png;base64," + base64.b64encode(turn.observation.screenshot).decode()
            parts = [
                {"type": "text", "text": messages[-1]["content"]},
                {"type": "image_url", "image_url": {"url": url}},
            ]
            messages[-1]["content"] = parts
        return messages

    def act_alone(self, turn: Turn) -> str:
        """One turn's action. A prompt that is too long is sent again with less of the episode."""
        shown = len(turn.start) + sum(len(step.action) + len(step.result) for step in turn.history)
        budget = min(self.max_prompt_chars, shown)
        for shrinks_left in reversed(range(SHRINKS + 1)):
            try:
                reply = self.endpoint.reply(
                    self.prompt(turn, budget), self.max_tokens, turn.temperature or self.temperature, turn.seed
                )
                break
            except PromptTooLongError:
                if not shrinks_left:
                    raise
                budget //= 2
        return Action(self._action(reply, turn), reply.tokens, reply.cost)

    def _action(self, reply: Reply, turn: Turn) -> str:
        family = turn.task.family
        if reply.cut and reply.text and not has_whole_action(reply.text, family, turn.observation.actions):
            self.cut_actions.add()
            if family not in WHOLE_REPLY:  # half an answer can be graded, but half a command must not run
                return ""
        return parse_reply(reply, family, turn.observation.actions)


def _written(action: str, family: str) -> str:
    """A past action as the prompt asks for it, so that the history sets a good example."""
    language = {"terminal": "bash", "database": "sql"}.get(family)
    return f"Action:\n```{language}\n{action}\n```" if language else f"Action: {action}"
