"""How a task and an observation become the guide's prompt."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mempi.errors import TaskTooLongError, require
from mempi.models.tokens import encode_chat, encode_text, shorten
from mempi.utils.templates import check_template, fill

log = logging.getLogger(__name__)

MAX_TEXT_CHARS = 1_000_000


@dataclass(frozen=True)
class PromptFormat:
    """The guide's prompt template and token limits. They are saved with the guide."""

    template: str = "Task: {task}\n{observation}\nHint:\n"
    chat: bool = False  # wrap the text in the model's chat template
    max_prompt_tokens: int = 512
    max_hint_tokens: int = 32
    screenshot: bool = False  # the model is a vision-language model, and sees one before the text
    screenshot_pixels: int = 512  # on its longer side

    def __post_init__(self) -> None:
        check_template("guide.prompt.template", self.template, ["task"], ["observation"])
        require(min(self.max_prompt_tokens, self.max_hint_tokens) > 0, "the guide's token limits must be above 0")
        require(self.screenshot_pixels >= 32, "guide.prompt.screenshot_pixels must be at least 32")

    def within(self, positions: int) -> "PromptFormat":
        """This format, with a prompt limit that leaves room for a whole hint in a model of that many positions."""
        room = positions - self.max_hint_tokens - 1  # the hint's end token
        if self.max_prompt_tokens <= room:
            return self
        cause = f"the model reads at most {positions:,} tokens"
        require(room > 0, f"{cause}; lower guide.prompt.max_hint_tokens, or the memory's max_tokens")
        log.warning("%s, so prompts are held to %d, not max_prompt_tokens=%d", cause, room, self.max_prompt_tokens)
        return replace(self, max_prompt_tokens=room)

    def encode(
        self, tokenizer: Any, task: str, observation: str, wrap: Callable[[str], list[int]] | None = None
    ) -> list[int]:
        """The prompt's token ids, at most `max_prompt_tokens` of them.

        Only the observation is ever shortened. `wrap` turns the text into ids in the tokenizer's place.
        """
        if len(task) + len(observation) > MAX_TEXT_CHARS:
            raise TaskTooLongError(f"a task and its observation may have at most {MAX_TEXT_CHARS:,} characters")

        def ids(shown: str) -> list[int]:
            text = fill(self.template, task=task, observation=shown)
            if wrap:
                return wrap(text)
            if self.chat:
                return encode_chat(tokenizer, [{"role": "user", "content": text}])
            return encode_text(tokenizer, text, special=True)

        prompt = ids(shorten(observation, lambda shown: len(ids(shown)) <= self.max_prompt_tokens))
        if len(prompt) > self.max_prompt_tokens:
            raise TaskTooLongError(
                f"the task {task[:40]!r} needs {len(prompt)} tokens; max_prompt_tokens is {self.max_prompt_tokens}. "
                "Raise guide.prompt.max_prompt_tokens, or move the detail into the observation, which can be shortened"
            )
        return prompt

    def fits(self, tokenizer: Any, task: str) -> bool:
        """Whether the task has room in the prompt."""
        try:
            self.encode(tokenizer, task, "")
        except TaskTooLongError:
            return False
        return True

    def encode_hint(self, tokenizer: Any, hint: str) -> list[int]:
        """A hint as a training target. One that is cut at `max_hint_tokens` gets no end token: it is not whole."""
        ids = encode_text(tokenizer, hint)
        return ids[: self.max_hint_tokens] if len(ids) > self.max_hint_tokens else [*ids, tokenizer.eos_token_id]
