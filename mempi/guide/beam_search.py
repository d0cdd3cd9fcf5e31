"""A prompt's likeliest hints, which sampling from a confident guide would hardly ever give."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mempi.guide.decoding import Decoder


class _Beam(NamedTuple):
    log_prob: float
    ids: tuple[int, ...]
    row: int | None  # of the decoder, before the last of `ids`; None once the hint has ended


def beam_search(
    decoder: Decoder, logits: Tensor, widths: Sequence[int], end: int, max_tokens: int
) -> list[list[tuple[int, ...]]]:
    """For each row of `logits` [prompts, vocabulary], up to its width of whole hints, the likeliest first."""
    beams = [[_Beam(0.0, (), row)] for row in range(len(widths))]
    for number in range(max_tokens):
        top = logits.float().log_softmax(-1).topk(min(max(widths), logits.shape[-1]))
        options = [
            list(zip(*pair, strict=True)) for pair in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ]
        beams = [_extended(own, options, end)[:width] for own, width in zip(beams, widths, strict=True)]
        live = [(beam.row, beam.ids[-1]) for own in beams for beam in own if beam.row is not None]
        if not live or number == max_tokens - 1:
            break
        with torch.inference_mode():
            tokens = torch.tensor([token for _, token in live], device=logits.device)
            logits, _ = decoder.advance([row for row, _ in live], tokens)
        rows = iter(range(len(live)))
        beams = [[beam if beam.row is None else beam._replace(row=next(rows)) for beam in own] for own in beams]
    return [[beam.ids for beam in own if beam.row is None] for own in beams]


def _extended(beams: Sequence[_Beam], options: Sequence[Sequence[tuple[float, int]]], end: int) -> list[_Beam]:
    """The hints that have ended, and the others with one token more, the likeliest first."""
    longer = [
        _Beam(beam.log_prob + log_prob, (*beam.ids, token), None if token == end else beam.row)
        for beam in beams
        if beam.row is not None
        for log_prob, token in options[beam.row]
    ]
    return sorted([*(beam for beam in beams if beam.row is None), *longer], key=lambda beam: -beam.log_prob)
