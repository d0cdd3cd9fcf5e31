"""Fitting a bank and the guide's token limits to each other, so that no hint is taught cut short."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mempi.errors import require
from mempi.guide.prompt import PromptFormat
from mempi.models.tokens import encode_text
from mempi.runtime.run_folder import BANK
from mempi.types import Bank
from mempi_configs.schema import PromptConfig, TrainConfig

log = logging.getLogger(__name__)

MAX_FITTED_HINT_TOKENS = 512


def fitted_prompt(config: TrainConfig, prompt: PromptFormat, tokenizer: Any, bank: Bank) -> PromptFormat:
    """Unless the user has set `max_hint_tokens`, it is raised to the bank's longest hint."""
    limit = config.guide.prompt.max_hint_tokens
    if limit != PromptConfig.max_hint_tokens or config.gives("guide.prompt.max_hint_tokens"):
        return replace(prompt, max_hint_tokens=limit)
    lengths = [len(encode_text(tokenizer, entry.hint)) for entry in bank]
    longest = max((length for length in lengths if length <= MAX_FITTED_HINT_TOKENS), default=0)
    return replace(prompt, max_hint_tokens=max(longest, prompt.max_hint_tokens))


def teachable(prompt: PromptFormat, tokenizer: Any, bank: Bank) -> Bank:
    """The entries whose task and hint fit whole."""
    return [
        entry
        for entry in bank
        if len(encode_text(tokenizer, entry.hint)) <= prompt.max_hint_tokens and prompt.fits(tokenizer, entry.task)
    ]


def report_left_out(prompt: PromptFormat, tokenizer: Any, bank: Bank, hint_kind: str | None = None) -> None:
    """Names the entries that `teachable` leaves out, of that kind or of any, and refuses a bank that has no others."""
    entries = {line: entry for line, entry in enumerate(bank, 1) if hint_kind in (None, entry.hint_kind)}
    lengths = {line: len(encode_text(tokenizer, entry.hint)) for line, entry in entries.items()}
    long_hints = [line for line, length in lengths.items() if length > prompt.max_hint_tokens]
    long_tasks = [line for line, entry in entries.items() if not prompt.fits(tokenizer, entry.task)]
    causes = []
    if long_hints:
        causes.append(
            f"{len(long_hints)} of {len(entries)} hints are over {prompt.max_hint_tokens} tokens "
            f"({_lines(long_hints)}); guide.prompt.max_hint_tokens={max(lengths.values())} would take them all"
        )
    if long_tasks:
        causes.append(
            f"{len(long_tasks)} of {len(entries)} hints have a task of over {prompt.max_prompt_tokens} tokens "
            f"({_lines(long_tasks)}, such as {entries[long_tasks[0]].task[:40]!r}); "
            "raise guide.prompt.max_prompt_tokens to take them"
        )
    require(len({*long_hints, *long_tasks}) < len(entries), f"no hint in the bank fits the guide: {'. '.join(causes)}")
    for cause in causes:
        log.warning("left out of the guide's training: %s", cause)


def _lines(numbers: Sequence[int]) -> str:
    return f"{BANK}, line {', '.join(map(str, numbers[:10]))}" + (" and more" if len(numbers) > 10 else "")
