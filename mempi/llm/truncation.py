"""Notices when a server has silently dropped the start of a prompt that does not fit its context, as Ollama does.

Such a server reports only the tokens that it kept. So a prompt in doubt is sent again with its first user message made
a little longer: if the count does not rise, the model was not shown that message whole.
"""

import json
from collections.abc import Callable
from dataclasses import replace

from mempi.llm.completions import Completion, estimate_tokens
from mempi.llm.questions import Question, with_text_around

OLLAMA = "fp_ollama"  # its system_fingerprint
PADDING = "\n1 2 3"
SMALLEST_KEPT_TOKENS = 1000  # Ollama keeps half of a context, and its default has never been below 2,048
SMALLEST_CONTEXT_TOKENS = 256
TEMPLATE_TOKENS = 32  # at most, around one message
IMAGE_TOKENS = 16_384  # at most


class TruncationWatch:
    """Tells from an endpoint's token counts whether its model saw a whole prompt."""

    def __init__(self) -> None:
        self._has_truncated = False
        self._known_to_fit = SMALLEST_CONTEXT_TOKENS

    def was_truncated(self, question: Question, completion: Completion, send: Callable[[Question], Completion]) -> bool:
        """Whether the server left out part of the question. If the counts leave a doubt, `send` is called once."""
        if not (completion.has_counts and self._is_in_doubt(question, completion)):
            return False
        kept_tokens = completion.usage.input_tokens
        padded = send(_padded(question))
        is_truncated = padded.has_counts and padded.usage.input_tokens <= kept_tokens
        self._has_truncated |= is_truncated
        return is_truncated

    def _is_in_doubt(self, question: Question, completion: Completion) -> bool:
        kept_tokens = completion.usage.input_tokens
        self._known_to_fit = max(self._known_to_fit, kept_tokens)
        # A gateway may hide which server is behind it.
        is_far_too_few = SMALLEST_KEPT_TOKENS <= kept_tokens < estimate_tokens(question.messages) / 2
        if not (completion.server == OLLAMA or self._has_truncated or is_far_too_few):
            return False
        # A message is dropped only if it does not fit beside those that are kept.
        largest_message = max(_most_tokens(message["content"]) for message in question.messages)
        return kept_tokens + largest_message + _most_call_tokens(question) > self._known_to_fit


def _most_tokens(content: object) -> int:
    """An upper bound, as a token has at least one byte."""
    if isinstance(content, list):
        return sum(_most_tokens(part["text"]) if "text" in part else IMAGE_TOKENS for part in content)
    return len(str(content).encode(errors="replace")) + TEMPLATE_TOKENS


def _most_call_tokens(question: Question) -> int:
    return max(len(json.dumps(message.get("tool_calls", ""))) for message in question.messages)


def _padded(question: Question) -> Question:
    messages = list(question.messages)
    first = next((place for place, message in enumerate(messages) if message["role"] != "system"), 0)
    messages[first] = with_text_around(messages[first], after=PADDING)
    return replace(question, messages=messages, max_tokens=16, room=0)  # the least that some servers take
