"""Several hints for each of many prompts, in batches that fit."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from mempi.guide.guide import Guide, Shown
from mempi.models.tokens import fill_batches

T = TypeVar("T")

BEAM_WIDTH = 8


def prompt_batches(
    guide: Guide, encoded: Sequence[tuple[T, list[int]]], hints: int
) -> Iterator[list[tuple[T, list[int]]]]:
    """Items with their prompts' token ids, in batches for each of whose prompts the guide can write that many hints."""
    if not guide.gpu_bytes:
        return fill_batches(encoded, lambda item: len(item[1]), guide.batch_tokens)
    longest = max((len(prompt) for _, prompt in encoded), default=1)  # the cache has as much room for each
    return fill_batches(encoded, lambda _: guide.batch_share(longest, hints), guide.batch_tokens)


def likeliest_hints(guide: Guide, inputs: Sequence[Shown]) -> list[list[str]]:
    """For each input, the hints of a beam search."""
    hints = []
    for batch in prompt_batches(guide, list(enumerate(guide.encode_all(inputs))), BEAM_WIDTH):
        hints += guide.likeliest(guide.prefill([prompt for _, prompt in batch]), [BEAM_WIDTH] * len(batch))
    return [list(filter(None, beams)) for beams in hints]
