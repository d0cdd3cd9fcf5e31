"""A guide's prompt as a chat template: the user's message is the task, and the system message is the observation."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mempi.guide.prompt import PromptFormat
from mempi.models.tokens import encode_text, shorten
from mempi.utils.templates import fill

# Stand-ins that no template contains, and that a model's own chat template leaves alone.
TASK = "\ue000"
OBSERVATION = "\ue001"

JINJA_READER = """{%- set request = namespace(task='', observation='') -%}
{%- for message in messages -%}
  {%- if message['role'] == 'user' -%}
    {%- set request.task = message['content'] -%}
  {%- elif message['role'] == 'system' -%}
    {%- set request.observation = message['content'] -%}
  {%- endif -%}
{%- endfor -%}
"""


@dataclass(frozen=True)
class ChatTemplate:
    """The whole prompt, with any start token and any chat markup spelled out."""

    text: str  # with TASK and OBSERVATION in their places

    @classmethod
    def of(cls, prompt: PromptFormat, tokenizer: Any) -> "ChatTemplate":
        """The template under which a runtime gives the model the tokens that it was trained on."""
        text = fill(prompt.template, task=TASK, observation=OBSERVATION)
        if prompt.chat:
            messages = [{"role": "user", "content": text}]
            return cls(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        adds_start = encode_text(tokenizer, "a", special=True)[0] == tokenizer.bos_token_id
        return cls(tokenizer.bos_token + text if adds_start else text)

    @property
    def jinja(self) -> str:
        """For transformers, vLLM and llama.cpp."""
        return JINJA_READER + self._written({TASK: "request.task", OBSERVATION: "request.observation"})

    @property
    def go(self) -> str:
        """For Ollama."""
        return self._written({TASK: ".Prompt", OBSERVATION: ".System"})

    def _written(self, variables: Mapping[str, str]) -> str:
        """Both languages print `{{ … }}`, and both read JSON's strings."""
        pieces = filter(None, re.split(f"([{TASK}{OBSERVATION}])", self.text))
        return "".join(f"{{{{ {variables.get(piece) or json.dumps(piece, ensure_ascii=False)} }}}}" for piece in pieces)


def encode_request(tokenizer: Any, task: str, observation: str, max_tokens: int) -> list[int]:
    """The tokens of a client's request, under the tokenizer's chat template. The client shortens the observation."""

    def encode(shown: str) -> list[int]:
        messages = [{"role": "system", "content": shown}, {"role": "user", "content": task}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    return encode(shorten(observation, lambda shown: len(encode(shown)) <= max_tokens))
