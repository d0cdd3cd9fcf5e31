"""How a local model's conversations become token ids, and what it writes becomes a reply."""

import logging
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from mempi.errors import MempiError, first_line, require
from mempi.llm.replies import HARMONY_TOKENS, THINKING_TAGS, read_reply
from mempi.models import TINY
from mempi.models.tokens import defuse, encode_text
from mempi.types import Messages, Reply

log = logging.getLogger(__name__)

_ASKED = {"role": "user", "content": "Hello."}
_ANSWERED = {"role": "assistant", "content": "Goodbye"}


class ChatFormat:
    """A tokenizer's chat template, with `options` as its variables. Without one, the messages' texts are joined."""

    def __init__(self, name: str, tokenizer: Any, seq2seq: bool, options: Mapping[str, Any]) -> None:
        require(tokenizer.chat_template or not options, f"{name} has no chat template to take chat_template_kwargs")
        self._tokenizer = tokenizer
        self._seq2seq = seq2seq
        self._options = options
        self._writes_noise = name == TINY  # which is whole at any length, so that it can stand in for a hinter
        self._in_parts = False
        try:
            # A vision-language model's template may read only a list of parts, and leave out a plain text unannounced.
            self._in_parts = bool(tokenizer.chat_template) and _ASKED["content"] not in self._render([_ASKED], True)
            prompt = self._render([_ASKED], prompting=True) if tokenizer.chat_template else ""
        except (TemplateError, TypeError, ValueError) as error:
            raise MempiError(f"the chat template of {name} fails with {dict(options)}: {first_line(error)}") from error
        for option in options:
            if option not in str(tokenizer.chat_template):
                log.warning("the chat template of %s does not use %s, so it has no effect", name, option)
        # The tag with which the template starts the model's thought for it, if it does.
        self.opening = next((tag for tag in THINKING_TAGS if prompt.rstrip().endswith(tag)), "")

    def encode(self, messages: Messages) -> list[int]:
        """A conversation's token ids, up to where the model begins to write."""
        if self._tokenizer.chat_template:
            return self._ids(self._render(messages, prompting=True))
        text = "\n\n".join(message["content"] for message in messages)
        return encode_text(self._tokenizer, text if self._seq2seq else text + "\n", special=True)

    def encode_for_answer(self, messages: Messages) -> list[int]:
        """The ids up to where the answer begins, with any thought that the template opens closed again."""
        return self.encode(messages) + (self._ids(f"\n{THINKING_TAGS[self.opening]}\n\n") if self.opening else [])

    @cached_property
    def end_of_turn(self) -> int:
        """The token with which the template ends the model's turn, which need not be the tokenizer's `eos_token`."""
        # Some templates end a turn only by starting the next.
        for messages in ([_ASKED, _ANSWERED], [_ASKED, _ANSWERED, _ASKED]) if self._tokenizer.chat_template else ():
            _, found, after = self._render(messages, prompting=False).rpartition(_ANSWERED["content"])
            for token in self._ids(after.strip())[:1] if found else ():
                if token in self._tokenizer.added_tokens_decoder:
                    return token
        return int(self._tokenizer.eos_token_id)

    def decode(self, written: Sequence[int], stops: Collection[int]) -> Reply:
        """The reply in a row of generated ids. It was cut off unless it has one of `stops`."""
        ids = list(takewhile(lambda token: token not in stops, written))
        text = self._tokenizer.decode([token for token in ids if token not in self._unspoken]).strip()
        return read_reply(Reply(self.opening + text, cut=len(ids) == len(written) and not self._writes_noise))

    @cached_property
    def _unspoken(self) -> set[int]:
        """The special tokens, but for those that mark a thought."""
        marks = " ".join([*THINKING_TAGS, *THINKING_TAGS.values()])
        if "<|channel|>" in self._tokenizer.get_added_vocab():
            marks += " ".join(HARMONY_TOKENS)
        added = self._tokenizer.added_tokens_decoder
        special = {index for index, token in added.items() if token.special} | set(self._tokenizer.all_special_ids)
        return {index for index in special if self._tokenizer.convert_ids_to_tokens(index) not in marks}

    def _render(self, messages: Messages, prompting: bool) -> str:
        safe: list[Any] = [{**message, "content": defuse(self._tokenizer, message["content"])} for message in messages]
        if self._in_parts:
            safe = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in safe]
        render = self._tokenizer.apply_chat_template
        return str(render(safe, tokenize=False, add_generation_prompt=prompting, **self._options))

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
