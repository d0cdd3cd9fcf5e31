"""What the loss needs from the logits. They are a micro-batch's largest tensor, so no second copy is kept."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

TOP_K = 5
CHUNK_NUMBERS = {"cpu": 2**20, "cuda": 2**26, "mps": 2**24}  # a CPU's chunk stays in its cache


def read_logits(
    logits: Tensor,  # [rows, vocabulary]
    rows: Tensor,  # [targets]: the row of logits that predicts each target
    targets: Sequence[int],
    temperature: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each target, at its row: its log-probability, the entropy, and the top-k entropy, each [targets].

    All are at `temperature`. The full entropy has no gradient.
    """
    chosen = torch.tensor(targets, dtype=torch.long, device=rows.device)
    log_probs, likeliest, entropy = _Read.apply(logits, rows, chosen, temperature)
    top_k = likeliest.log_softmax(-1)
    return log_probs, entropy[rows], -(top_k.exp() * top_k).sum(-1)[rows]


class _Read(torch.autograd.Function):
    """From logits [rows, vocabulary]: log-probabilities [targets], top logits [rows, TOP_K] and entropy [rows]."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, ...]:
        likeliest, top_k = logits.topk(TOP_K)
        peaks = likeliest[:, :1].float()
        totals = torch.empty_like(peaks)
        entropy = peaks.new_empty(len(logits))
        for chunk, weights in _weights(logits, peaks, temperature):
            totals[chunk] = weights.sum(-1, keepdim=True)
            entropy[chunk] = torch.special.entr(weights.div_(totals[chunk]), out=weights).sum(-1)
        log_probs = (logits[rows, targets] - peaks[rows, 0]) / temperature - totals[rows, 0].log()
        ctx.save_for_backward(logits, rows, targets, top_k, peaks, totals)
        ctx.mark_non_differentiable(entropy)
        ctx.temperature = temperature
        return log_probs, likeliest.float() / temperature, entropy

    @staticmethod
    def backward(ctx: Any, by_log_probs: Tensor, by_likeliest: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        logits, rows, targets, top_k, peaks, totals = ctx.saved_tensors
        by_log_probs = by_log_probs / ctx.temperature
        by_likeliest = by_likeliest / ctx.temperature
        by_weights = -torch.zeros_like(totals).index_add_(0, rows, by_log_probs[:, None]) / totals
        gradient = torch.empty_like(logits)
        for chunk, part in _weights(logits, peaks, ctx.temperature):
            inside = (rows >= chunk.start) & (rows < chunk.stop)
            part.mul_(by_weights[chunk]).scatter_add_(1, top_k[chunk], by_likeliest[chunk])
            part.index_put_((rows[inside] - chunk.start, targets[inside]), by_log_probs[inside], accumulate=True)
            gradient[chunk] = part
        return gradient, None, None, None


def _weights(logits: Tensor, peaks: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    """Slices of rows, with their unnormalised probabilities [chunk, vocabulary]. Each is written over the last."""
    size = max(CHUNK_NUMBERS[logits.device.type] // logits.shape[1], 1)
    scratch = torch.empty_like(logits[:size], dtype=torch.float32)
    for start in range(0, len(logits), size):
        chunk = slice(start, start + size)
        yield chunk, scratch[: len(logits[chunk])].copy_(logits[chunk]).sub_(peaks[chunk]).div_(temperature).exp_()
