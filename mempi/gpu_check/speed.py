"""The speed of Stage 2's two heavy parts on their own, beside their floors: decoding, and the update's passes."""

import math
from dataclasses import replace

import torch

from mempi.gpu_check.machine import clock, median_seconds
from mempi.gpu_check.random_guide import random_tokens
from mempi.gpu_check.setting import Setting
from mempi.gpu_check.table import OK, Result, judged
from mempi.guide.decoding import lane_length
from mempi.guide.prefix_trees import PrefixTrees
from mempi.models.gradient_checkpointing import enable_gradient_checkpointing
from mempi.sizing.peak_memory import Batch, Pass, training_bytes

TOKEN_TARGET_SECONDS = 0.010
UPDATE_TARGET_TOKENS_PER_SECOND = 14_000
DECODING_ROUNDS = 3  # the best is taken, as the first warms up


def check_decoding(setting: Setting) -> Result:
    """The time for a token of every hint in a step. It includes moving the cache, and capturing the graph."""
    guide = setting.guide
    batch = setting.sizes.largest_batch
    prompts = [random_tokens(guide, batch.prompt_tokens, seed) for seed in range(batch.prompts)]
    owners = [prompt for prompt in range(batch.prompts) for _ in range(batch.hints_each)]
    captures = guide.step_repeater.captures
    reading = token = math.inf
    for seed in range(DECODING_ROUNDS):
        started = clock(setting.place)
        prefill = guide.prefill(prompts)
        read = clock(setting.place)
        samples = guide.write(prefill, owners, 1.0, seed)
        steps = max(max(len(sample.ids) for sample in samples) - 1, 1)
        token = min(token, (clock(setting.place) - read) / steps)
        reading = min(reading, read - started)

    floors = setting.floors(batch)
    needs_graph = setting.place.type == "cuda" and guide.step_repeater.captures == captures
    result = judged(
        f"{1e3 * token:.2f} ms a token, floor {1e3 * floors.token:.2f}; "
        f"attention alone {1e3 * _attention_seconds(setting, batch):.2f} ms, floor {1e3 * floors.cache_reading:.2f}; "
        f"reading the prompts {reading:.2f} s, floor {floors.reading:.2f} ({batch})",
        {f"no CUDA graph was captured: {guide.step_repeater.obstacle}": needs_graph},
    )
    return setting.with_target(result, f"at most {1e3 * TOKEN_TARGET_SECONDS:.0f} ms", token <= TOKEN_TARGET_SECONDS)


def _attention_seconds(setting: Setting, batch: Batch) -> float:
    """One decoding step's attention kernels, on random tensors of the static cache's layout."""
    shape = setting.sizes.shape
    columns = lane_length(batch.prompt_tokens, batch.hints_each * batch.hint_tokens)
    seats = batch.hints_each * shape.heads // shape.kv_heads
    like = torch.empty(0, device=setting.place, dtype=setting.precision)
    queries = like.new_empty(batch.prompts, shape.kv_heads, seats, shape.head_width).normal_()
    mask = like.new_zeros(batch.prompts, 1, seats, columns)
    layers = like.new_empty(shape.layers, 2, shape.kv_heads, batch.prompts, columns, shape.head_width).normal_()
    keys_and_values = [tuple(layer.transpose(1, 2)) for layer in layers]

    def attend() -> None:
        for keys, values in keys_and_values:
            torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask)

    return median_seconds(attend, setting.place)


def check_update(setting: Setting) -> Result:
    """The tokens a second of a forward and backward pass over one prompt's tree, checkpointed and, if it fits, not."""
    guide = setting.guide
    batch = replace(setting.sizes.largest_batch, prompts=1)
    prompt = random_tokens(guide, batch.prompt_tokens, 0)
    branches = [(prompt, random_tokens(guide, batch.hint_tokens, seed + 1)) for seed in range(batch.hints_each)]
    tokens = len(PrefixTrees(branches, torch.empty(0)).tokens)

    def rate(checkpointed_above: float) -> float:
        enable_gradient_checkpointing(guide.backbone, checkpointed_above)
        seconds = median_seconds(lambda: guide.score_once(branches).log_probs.sum().backward(), setting.place)
        guide.zero_grad()
        return tokens / seconds

    rates = {"with checkpointing": rate(0)}
    if setting.fits(training_bytes(setting.model, Pass(tokens, batch.hints_each * batch.hint_tokens))):
        rates["without"] = rate(math.inf)
    listed = ", ".join(f"{rate:,.0f} {name}" for name, rate in rates.items())
    figures = f"tokens a second: {listed}, {tokens / setting.floors(batch).update:,.0f} at the floor ({batch})"
    is_met = max(rates.values()) >= UPDATE_TARGET_TOKENS_PER_SECOND
    return setting.with_target(Result(OK, figures), f"{UPDATE_TARGET_TOKENS_PER_SECOND:,}", is_met)
