"""The tokens that a request is billed for, and their price."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mempi.errors import require

CACHE_WRITE_MARKUP = 1.25  # OpenAI's and Anthropic's, on the input price


@dataclass(frozen=True)
class Usage:
    """One request's tokens. `input_tokens` includes those that were read from a prompt cache, or written to one."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0


class Prices:
    """An endpoint's prices for a million tokens.

    Discounts for cached tokens vary widely, so none is assumed, and a cap on spending errs on the safe side.
    """

    def __init__(
        self, input_price: float, output_price: float, cached_input_price: float | None, cache_write_price: float | None
    ) -> None:
        self._input = input_price
        self._output = output_price
        self._cached = input_price if cached_input_price is None else cached_input_price
        self._cache_write = CACHE_WRITE_MARKUP * input_price if cache_write_price is None else cache_write_price
        require(min(self._input, self._output, self._cached, self._cache_write) >= 0, "prices cannot be negative")

    def cost(self, usage: Usage) -> float:
        """What those tokens cost."""
        plain_tokens = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
        return (
            plain_tokens * self._input
            + usage.cached_tokens * self._cached
            + usage.cache_write_tokens * self._cache_write
            + usage.output_tokens * self._output
        ) / 1e6


def read_usage(reported: Mapping[str, Any], estimate: Usage) -> Usage:
    """A completion's `usage`, with `estimate` for the counts that it lacks."""
    counts = {**reported, **{name: count for name, count in _prompt_details(reported).items() if count}}
    cached = _first_count(counts, "cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
    cache_write = _first_count(counts, "cache_write_tokens", "cache_creation_tokens", "cache_creation_input_tokens")
    prompt = _first_count(reported, "prompt_tokens")
    completion = _first_count(reported, "completion_tokens")
    total = _first_count(reported, "total_tokens")
    # Anthropic counts a cache's tokens beside the prompt's, and some gateways pass that on.
    if cached + cache_write > prompt or total == prompt + cached + cache_write + completion:
        prompt += cached + cache_write
    is_itemised = prompt and reported.get("completion_tokens") is not None
    if is_itemised:
        completion = max(completion, total - prompt)  # some APIs show a hidden thought only in the total
    return Usage(prompt or estimate.input_tokens, completion or estimate.output_tokens, cached, cache_write)


def has_hidden_thought(reported: Mapping[str, Any], usage: Usage) -> bool:
    """Whether a completion's `usage` shows that the model thought before it answered."""
    if (reported.get("completion_tokens_details") or {}).get("reasoning_tokens"):
        return True
    listed = reported.get("completion_tokens")
    unlisted = _first_count(reported, "total_tokens") - usage.input_tokens - int(listed or 0)
    return bool(reported.get("prompt_tokens")) and listed is not None and unlisted > 0


def _prompt_details(reported: Mapping[str, Any]) -> Mapping[str, Any]:
    return reported.get("prompt_tokens_details") or {}


def _first_count(counts: Mapping[str, Any], *names: str) -> int:
    return next((int(counts[name]) for name in names if counts.get(name)), 0)
