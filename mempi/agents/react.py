"""An agent on an endpoint that thinks, then acts."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mempi.agents.called_actions import called_action
from mempi.agents.parsing import WHOLE_REPLY, has_whole_action, names_an_action, parse_reply
from mempi.agents.prompts import PROMPTS
from mempi.agents.score_cache import ScoreCache
from mempi.agents.shown_history import PastActionLists, shown_history
from mempi.errors import require
from mempi.llm.connection import EndpointError, PromptTooLongError
from mempi.llm.endpoint import Endpoint
from mempi.llm.questions import with_text_around
from mempi.llm.replies import CutReplies
from mempi.types import Action, Episode, Messages, Reply, Turn
from mempi.utils.templates import check_template, fill

SHRINKS = 6  # each halves what the prompt shows of the observations
REMINDERS = 2
NO_TOOLS = "\n\nYou have no tools. Write your reply as text."


class ReactAgent:
    """A ReAct agent on an OpenAI-compatible endpoint. Options that it does not take itself go to its `Endpoint`.

    `cache` is the path of a file that keeps a deterministic agent's replies between runs. With `past_action_lists`,
    earlier turns keep their admissible actions, so that a server can cache the whole of each prompt for the next.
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
        past_action_lists: bool = True,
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
        self.past_action_lists = past_action_lists
        self._past_lists = PastActionLists()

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
        past_lists = self._past_lists.up_to(turn) if self.past_action_lists else {}
        (first, *later), actions = shown_history(turn, budget, past_lists)
        hint = fill(self.hint_template, hint=turn.hint) if turn.hint else ""
        messages: list[dict[str, Any]] = [
            {"role": "system", "content": self.prompts.get(family, self.prompts["text"])},
            {"role": "user", "content": fill(self.template, task=turn.task.goal, hint=hint, observation=first)},
        ]
        for action, seen in zip(actions, later, strict=True):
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
        """One turn's action. A reply that is only a tool call with no plain action in it is asked for again."""
        tokens = 0
        cost = 0.0
        for reminders in range(REMINDERS + 1):
            reply = self._reply(turn, NO_TOOLS * reminders)
            tokens += reply.tokens
            cost += reply.cost
            if (action := self._action(reply, turn)) is not None:
                return Action(action, tokens, cost)
        raise EndpointError(f"{self.endpoint.model} keeps calling {reply.calls[0].name}, though it is offered no tool")

    def end_episode(self, episode_id: str, episode: Episode) -> None:
        """Forgets what the episode's turns listed."""
        self._past_lists.forget(episode_id)

    def _reply(self, turn: Turn, reminder: str) -> Reply:
        """The model's reply. A prompt that is too long is sent again with less of the episode."""
        temperature = turn.temperature or self.temperature
        episode_chars = len(turn.start) + sum(len(step.action) + len(step.result) for step in turn.history)
        brief_budget = min(self.max_prompt_chars, episode_chars)  # leaves no room for earlier lists of actions
        budgets = [self.max_prompt_chars, *(brief_budget // 2**shrinks for shrinks in range(SHRINKS + 1))]
        too_long: list[Messages] = []
        wasted_cost = 0.0
        for budget in budgets:
            *earlier, last = self.prompt(turn, budget)
            messages = [*earlier, with_text_around(last, after=reminder)]
            if messages in too_long:
                continue
            try:
                reply = self.endpoint.reply(messages, self.max_tokens, temperature, turn.seed)
                return replace(reply, cost=reply.cost + wasted_cost)
            except PromptTooLongError as error:
                too_long.append(messages)
                wasted_cost += error.cost
                last_error = error
        raise last_error

    def _action(self, reply: Reply, turn: Turn) -> str | None:
        """None if the reply is a tool call that cannot be played."""
        family = turn.task.family
        if reply.calls and family in WHOLE_REPLY and not reply.text.strip():
            return None
        if reply.calls and family not in WHOLE_REPLY and not names_an_action(reply.text):
            return called_action(reply.calls[0], family, turn.observation.actions)
        if reply.cut and reply.text and not has_whole_action(reply.text, family, turn.observation.actions):
            self.cut_actions.add()
            if family not in WHOLE_REPLY:  # half an answer can be graded, but half a command must not run
                return ""
        return parse_reply(reply, family, turn.observation.actions)


def _written(action: str, family: str) -> str:
    """A past action as the prompt asks for it, so that the history sets a good example."""
    language = {"terminal": "bash", "database": "sql"}.get(family)
    return f"Action:\n```{language}\n{action}\n```" if language else f"Action: {action}"
