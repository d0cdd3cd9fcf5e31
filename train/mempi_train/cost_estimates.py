"""Rough sizes of a run, from its config alone."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModel

from mempi.agents.endpoint import CHARS_PER_TOKEN
from mempi.errors import MempiError
from mempi.models.loading import loading
from mempi.models.tiny import TINY, tiny_model
from mempi_configs.schema import TrainConfig

GIB = 2**30
SYSTEM_PROMPT_TOKENS = 250
TOKENS_A_STEP = 100
REPLY_TOKENS = 80
USUAL_STEPS = 10
SAME_BUDGET = ("expert_iteration", "gepa")  # they play as many episodes as Stage 2
STAGE_ONE_RECIPES = 6  # that distill.search tries, with three kinds of hint
# Bytes kept for the backward pass, for each token, layer and unit of width, in bfloat16.
KEPT_PLAIN = 80
KEPT_RECOMPUTED = 2
OVERHEAD_GIB = 2


class Shape(NamedTuple):
    weights: float
    layers: int
    width: int
    vocabulary: int


def episode_counts(config: TrainConfig, tasks: Mapping[str, int] | None) -> dict[str, int]:
    """The most that each part of the run plays. `tasks` has the size of each split, if that is known."""
    algo = config.algo
    counts = {"Stage 2": algo.steps * algo.tasks_per_step * algo.group_size}
    if tasks:
        attempts = sum(map(config.compare.attempts_for, config.compared))
        counts["collection"] = 0 if config.bank or config.logs else tasks["train"] * config.collect.tries
        rounds = 2 * (-(-algo.steps // algo.validate_every) + 1) if algo.steps else 0
        counts["validation"] = tasks["validation"] * (rounds + STAGE_ONE_RECIPES * config.distill.search)
        counts["comparison"] = tasks[config.split] * attempts
    if controls := [name for name in config.compared if name in SAME_BUDGET]:
        stage_two = counts["Stage 2"] + counts.get("validation", 0)
        counts["controls"] = sum(config.memory[name].get("episodes") or stage_two for name in controls)
    return counts


def step_limit(config: TrainConfig) -> int:
    """The most steps that an episode takes, or a usual number where the config does not say."""
    return int(config.rollout.max_steps or config.env.get("max_steps") or USUAL_STEPS)


def lines(config: TrainConfig, tasks: Mapping[str, int] | None, start_chars: int) -> Iterator[str]:
    """The estimates, as a dry run prints them."""
    counts = episode_counts(config, tasks)
    total = sum(counts.values())
    parts = ", ".join(f"{name} {count:,}" for name, count in counts.items())
    yield f"episodes: at most {total:,} ({parts}), and those that other baselines play as they are fitted"
    if "base_url" in config.agent:
        steps = step_limit(config)
        first = SYSTEM_PROMPT_TOKENS + (start_chars // CHARS_PER_TOKEN or config.env.get("max_tokens", TOKENS_A_STEP))
        read = total * steps * (first + TOKENS_A_STEP * (steps - 1) // 2)
        written = total * steps * REPLY_TOKENS
        cost = (read * config.agent.get("input_price", 0) + written * config.agent.get("output_price", 0)) / 1e6
        priced = f", costing {cost:,.0f}" if cost else ""
        yield f"API tokens: about {read:,} in and {written:,} out{priced}, if every episode takes {steps} steps"
    if shape := _shape(config.guide.model):
        ranks = (config.distributed.num_processes or torch.cuda.device_count() or 8) * config.distributed.num_nodes
        size = _memory(config, shape, ranks) / GIB + OVERHEAD_GIB
        yield f"GPU memory: about {size:.0f} GiB on each of {ranks} for the guide, in bfloat16, without a local agent"


def _shape(name: str) -> Shape | None:
    try:
        with loading(name), torch.device("meta"):
            model = tiny_model() if name == TINY else AutoModel.from_config(AutoConfig.from_pretrained(name))
    except MempiError:
        billions = re.search(r"(\d+(?:\.\d+)?)B\b", name)  # all that is known of a model that cannot be reached
        width = round((float(billions[1]) * 1e9 / 0.1) ** (1 / 3)) if billions else 0
        return Shape(float(billions[1]) * 1e9, max(width // 128, 1), width, 150_000) if billions else None
    text = model.config.get_text_config()
    output = 0 if getattr(text, "tie_word_embeddings", True) else text.vocab_size * text.hidden_size
    return Shape(model.num_parameters() + output, text.num_hidden_layers, text.hidden_size, text.vocab_size)


def _memory(config: TrainConfig, shape: Shape, ranks: int) -> float:
    """The larger of playing, when the weights are whole, and updating."""
    lora = config.guide.lora
    options = config.distributed
    algo = config.algo
    prompt = config.guide.prompt
    trained = 24 * lora.rank * shape.width * shape.layers if lora.enabled else shape.weights
    weights = 4 * trained + 2 * shape.weights * lora.enabled
    optimiser = 12 * trained if options.strategy == "ddp" else (4 if options.offload else 16) * trained / ranks
    buckets = 4 * trained * (options.strategy == "ddp" and ranks > 1)  # DDP keeps them beside a pass's gradients
    reference = 4 * trained * bool(algo.kl_weight)
    tokens = max(algo.micro_batch_tokens, prompt.max_prompt_tokens + algo.group_size * prompt.max_hint_tokens)
    plain_tokens = algo.micro_batch_tokens if options.checkpoints_long_micro_batches else tokens
    plain = 0 if options.gradient_checkpointing else KEPT_PLAIN * shape.layers * plain_tokens
    kept = max(plain, (KEPT_RECOMPUTED * shape.layers + KEPT_PLAIN) * tokens)
    logits = 16 * shape.vocabulary * min(tokens, algo.tasks_per_step * algo.group_size * prompt.max_hint_tokens) / 4
    updating = weights / (ranks if options.strategy == "zero3" else 1) + kept * shape.width + logits
    playing = weights + 3 * prompt.max_prompt_tokens * shape.layers * shape.width * algo.group_size
    return max(updating, playing) + optimiser + buckets + reference
