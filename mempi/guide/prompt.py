"""How a task and an observation become the guide's prompt."""

from dataclasses import dataclass
from typing import Any

from mempi.errors import require
from mempi.templates import check_template, fill
from mempi.tokens import encode_chat, encode_text, shorten

MAX_TEXT_CHARS = 1_000_000


@dataclass(frozen=True)
class PromptFormat:
    template: str = "Task: {task}\n{observation}\nHint:\n"
    chat: bool = False  # wrap the text in the model's chat template
    max_prompt_tokens: int = 512
    max_hint_tokens: int = 32

    def __post_init__(self) -> None:
        check_template("guide.prompt.template", self.template, ["task"], ["observation"])
        require(min(self.max_prompt_tokens, self.max_hint_tokens) > 0, "the guide's token limits must be above 0")

    def encode(self, tokenizer: Any, task: str, observation: str) -> list[int]:
        """Only the observation is ever shortened."""
        require(
            len(task) + len(observation) <= MAX_TEXT_CHARS,
            f"a task and its observation may have at most {MAX_TEXT_CHARS:,} characters",
        )

        def ids(shown: str) -> list[int]:
            text = fill(self.template, task=task, observation=shown)
            if self.chat:
                return encode_chat(tokenizer, [{"role": "user", "content": text}])
            return encode_text(tokenizer, text, special=True)

        prompt = ids(shorten(observation, lambda shown: len(ids(shown)) <= self.max_prompt_tokens))
        require(
            len(prompt) <= self.max_prompt_tokens,
            f"the task {task[:40]!r} needs {len(prompt)} tokens; max_prompt_tokens is {self.max_prompt_tokens}",
        )
        return prompt

    def encode_hint(self, tokenizer: Any, hint: str) -> list[int]:
        return [*encode_text(tokenizer, hint)[: self.max_hint_tokens], tokenizer.eos_token_id]
