"""Log-likelihood of candidate replies. A prompt, and the words all its candidates start with, are encoded once."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer, EncoderDecoderCache

from mempi.llm.prefix_cache import PrefixCache
from mempi.models.tokens import length_batches, pad, positions

Ids = list[int]


@torch.inference_mode()
def score_candidates(
    model: Any, prompts: Sequence[Ids], candidates: Sequence[Sequence[Ids]], prefixes: PrefixCache, cache_tokens: int
) -> list[list[float]]:
    """For each prompt, the summed log-probability of each of its candidate replies. All are given as token ids.

    Each candidate gets a copy of its prompt's cache, and `cache_tokens` bounds the copies that exist at once.
    """
    flat = [(owner, ids) for owner, options in enumerate(candidates) for ids in options]
    # Every candidate keeps two tokens of its own: one to feed and one to predict.
    shared = min(min(_common_length(options), min(map(len, options)) - 2) for options in candidates)
    shared = max(shared, 0)
    stems = torch.tensor([options[0][:shared] for options in candidates], dtype=torch.long, device=model.device)
    seq2seq = model.config.is_encoder_decoder
    ids, mask = pad(prompts, model.device, left=not seq2seq)

    if seq2seq:
        start = torch.full((len(prompts), 1), model.config.decoder_start_token_id, device=model.device)
        first = model(ids, attention_mask=mask, decoder_input_ids=torch.cat([start, stems], 1), use_cache=True)
    else:
        ids = torch.cat([ids, stems], 1)
        mask = torch.cat([mask, torch.ones_like(stems)], 1)
        known = prefixes.recall(prompts)
        new = slice(0 if known is None else known.get_seq_length(), None)
        first = model(
            ids[:, new],
            attention_mask=mask,
            position_ids=positions(mask)[:, new],
            cache=known,
            use_cache=True,
            logits_to_keep=shared + 1,
        )
        prefixes.keep(prompts, first.cache, shared)
    opening = first.logits[:, -shared - 1 :].float().log_softmax(-1)  # [prompts, shared + 1, vocabulary]
    stem_scores = _pick(opening[:, :-1], stems).sum(-1)

    scores = [0.0] * len(flat)
    for batch in length_batches([mask.shape[1] + len(ids) for _, ids in flat], cache_tokens):
        owners = torch.tensor([flat[index][0] for index in batch], device=model.device)
        tails, real = pad([flat[index][1][shared:] for index in batch], model.device)
        total = stem_scores[owners] + opening[owners, -1, tails[:, 0]]
        if tails.shape[1] > 1:
            logits = _continue(model, first, owners, mask[owners], tails[:, :-1])
            total += (_pick(logits.float().log_softmax(-1), tails[:, 1:]) * real[:, 1:]).sum(-1)
        for index, score in zip(batch, total.tolist(), strict=True):
            scores[index] = score
    remaining = iter(scores)
    return [[next(remaining) for _ in options] for options in candidates]


def _common_length(options: Sequence[Ids]) -> int:
    columns = list(zip(*options, strict=False))
    return next((place for place, tokens in enumerate(columns) if len(set(tokens)) > 1), len(columns))


def _continue(model: Any, first: Any, owners: Tensor, mask: Tensor, tokens: Tensor) -> Tensor:
    """The logits [rows, tokens, vocabulary] for `tokens` [rows, tokens], continuing from the output `first`.

    `owners` [rows] is each row's prompt in `first`, and `mask` [rows, width] is that prompt's attention mask.
    """
    cache = _rows_of(first.cache, owners)
    if model.config.is_encoder_decoder:
        encoded = (first.encoder_last_hidden_state[owners],)
        return model(encoder_outputs=encoded, attention_mask=mask, decoder_input_ids=tokens, cache=cache).logits
    mask = torch.cat([mask, torch.ones_like(tokens)], 1)
    places = positions(mask)[:, -tokens.shape[1] :]
    return model(tokens, attention_mask=mask, position_ids=places, cache=cache).logits


def _rows_of(cache: Any, rows: Tensor) -> Any:
    """A copy of the KV cache with the batch rows that `rows` [rows] lists, which may repeat."""
    parts = (
        (cache.self_attention_cache, cache.cross_attention_cache) if type(cache) is EncoderDecoderCache else (cache,)
    )
    # A plain layer replaces its tensors and never writes into them, so they need not be copied twice.
    plain = [layer for part in parts for layer in getattr(part, "layers", ()) if type(layer) is DynamicLayer]
    copied = copy.deepcopy(cache, {id(tensor): tensor for layer in plain for tensor in (layer.keys, layer.values)})
    copied.reorder_cache(rows)
    return copied


def _pick(log_probs: Tensor, ids: Tensor) -> Tensor:
    """From `log_probs` [rows, tokens, vocabulary], those of `ids` [rows, tokens], with shape [rows, tokens]."""
    return log_probs.gather(-1, ids.unsqueeze(-1)).squeeze(-1)
