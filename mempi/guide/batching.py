"""How much goes into one forward pass: batches of prompts for sampling, and micro-batches for scoring."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from mempi.guide.prefix_trees import TREE_TOKENS, PromptHintPairs, families, tree_tokens
from mempi.models.token_bytes import cache_bytes_per_token, sampling_bytes_per_row
from mempi.models.tokens import fill_batches

PROMPT_BATCH_TOKENS = 2048  # off a CUDA GPU, where more would be no faster
MOST_PROMPT_BATCH_TOKENS = 131_072
CACHE_SHARE = 0.1  # of a GPU's memory, for a batch's keys and values
READING_PASS_TOKENS = 8192  # a batch's prompts are read in passes of this size, which bounds their activations
GPU_SCORING_TOKENS = 4096


def prompt_batch_tokens(config: Any, cache_number_bytes: int, gpu_bytes: int | None) -> int:
    """The tokens in one batch for sampling, given the language model's config and its GPU's whole memory, if any.

    The free memory would not do: it varies, and the batches decide which hints a seed gives.
    """
    if not gpu_bytes:
        return PROMPT_BATCH_TOKENS
    fitting = int(CACHE_SHARE * gpu_bytes) // cache_bytes_per_token(config, cache_number_bytes)
    return min(max(fitting - fitting % PROMPT_BATCH_TOKENS, PROMPT_BATCH_TOKENS), MOST_PROMPT_BATCH_TOKENS)


def hint_share(config: Any, cache_number_bytes: int, hint_tokens: int) -> int:
    """How many of a GPU's batch tokens one hint takes: its own, and as many more as its logits would fill."""
    return hint_tokens + sampling_bytes_per_row(config) // cache_bytes_per_token(config, cache_number_bytes)


def scoring_tokens(device: torch.device) -> int:
    """The tokens to aim for in a forward pass that no training step sizes."""
    return GPU_SCORING_TOKENS if device.type == "cuda" else TREE_TOKENS


def micro_batches(branches: PromptHintPairs, budget: float, limit: float, ranks: int = 1) -> list[slice]:
    """Slices of the branches that each take one forward pass. A prompt's branches stay together wherever they can.

    `budget` is the tokens to aim for; `limit` is the model's for a tree, past which each branch goes alone. Where there
    are enough prompts, each of the `ranks` gets as many slices as the others.
    """
    chunks: list[Sequence[PromptHintPairs]] = []
    for chunk in fill_batches(families(branches), tree_tokens, min(budget, limit)):
        chunks += [chunk] if _tokens(chunk) <= limit else [[[branch]] for family in chunk for branch in family]
    while len(chunks) % ranks and any(len(chunk) > 1 for chunk in chunks):
        largest = max(range(len(chunks)), key=lambda place: _tokens(chunks[place]) * (len(chunks[place]) > 1))
        chunks[largest : largest + 1] = _halves(chunks[largest])
    sizes = [sum(map(len, chunk)) for chunk in chunks]
    return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _tokens(chunk: Sequence[PromptHintPairs]) -> int:
    return sum(map(tree_tokens, chunk))


def _halves(chunk: Sequence[PromptHintPairs]) -> list[Sequence[PromptHintPairs]]:
    before = [0, *accumulate(map(tree_tokens, chunk))]
    cut = min(range(1, len(chunk)), key=lambda place: abs(2 * before[place] - before[-1]))
    return [chunk[:cut], chunk[cut:]]
