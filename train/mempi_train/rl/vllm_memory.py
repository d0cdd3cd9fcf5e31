"""How much of a GPU vLLM gets. These are sums on a model's config, so they need neither vLLM nor a GPU."""

import math
from dataclasses import dataclass
from typing import Any

from mempi.errors import require
from mempi.models.token_bytes import activation_bytes_per_token, cache_bytes_per_token, sampling_bytes_per_row
from mempi_configs.schema import AlgoConfig

GIB = 2**30
VALUE_BYTES = 2  # vLLM keeps weights and KV cache in 16 bits, also those of a float32 model
BLOCK_TOKENS = 16  # it hands out the cache in blocks
PASS_TOKENS = 4096  # the longest forward pass that TRL allows it
MAX_SEQUENCES = 1024  # it refuses more sequences than a pass has tokens; further hints wait their turn
FIXED_BYTES = 2 * GIB  # CUDA graphs, attention's work space and NCCL; an allowance that no GPU has checked
MAX_CACHE_SHARE = 0.1  # of the card. With less cache vLLM is only slower, while the trainer would run out of memory.
WITHOUT_VLLM = "sampler.engine=guide needs no second copy of the weights"


@dataclass(frozen=True)
class VllmNeeds:
    """What one rank's vLLM needs. All but `sequences` are bytes."""

    sequences: int  # hints that it writes at once
    weights: int
    working: int  # activations, logits and buffers
    least_cache: int  # the KV cache of one longest sequence, without which it does not start
    step_cache: int  # that of all this rank's prompts and hints in a step

    @property
    def least(self) -> int:
        """The fewest bytes in which it starts."""
        return self.weights + self.working + self.least_cache

    def bytes_on(self, card: int) -> int:
        """What it takes by default of a GPU with `card` bytes, from Stage 2's start to its end."""
        cache = max(self.least_cache, min(self.step_cache, int(MAX_CACHE_SHARE * card)))
        return self.weights + self.working + cache


def vllm_needs(
    model_config: Any, weights: int, prompt_tokens: int, hint_tokens: int, algo: AlgoConfig, ranks: int
) -> VllmNeeds:
    """For a Hugging Face config with that number of `weights`, where `ranks` share a step's tasks."""
    text = model_config.get_text_config()
    token_bytes = cache_bytes_per_token(text, VALUE_BYTES)

    tasks = math.ceil(algo.tasks_per_step / ranks)
    hints = tasks * algo.group_size
    sequences = min(hints, MAX_SEQUENCES)
    # A group shares its prompt's full blocks. Each hint may leave a block part-filled at either end.
    hint_slots = hint_tokens + 2 * BLOCK_TOKENS
    activations = PASS_TOKENS * activation_bytes_per_token(text, VALUE_BYTES)
    return VllmNeeds(
        sequences=sequences,
        weights=weights * VALUE_BYTES,
        working=FIXED_BYTES + activations + sequences * sampling_bytes_per_row(text),
        least_cache=(prompt_tokens + hint_slots) * token_bytes,
        step_cache=(tasks * prompt_tokens + hints * hint_slots) * token_bytes,
    )


def memory_share(needs: VllmNeeds, card: int, free: int, given: float | None = None) -> float:
    """vLLM's `gpu_memory_utilization` on a GPU with `card` bytes, of which the trainer leaves `free`.

    `given` is `sampler.gpu_memory_share`. It is refused only where it is sure to fail, as `needs.working` is a guess.
    """
    sure = needs.weights + needs.least_cache
    least = needs.least if given is None else sure
    require(
        least <= free,
        f"vLLM needs {least / GIB:.1f} GiB, {needs.weights / GIB:.1f} of them for its own copy of the weights, and "
        f"the trainer leaves {max(free, 0) / GIB:.1f} of the GPU's {card / GIB:.1f} GiB. Use a larger GPU or a smaller "
        f"guide; {WITHOUT_VLLM}",
    )
    if given is None:
        # vLLM allocates a little before it compares its share with what is free.
        return max(needs.least, min(needs.bytes_on(card), free - GIB)) / card
    option = f"sampler.gpu_memory_share={given:g} is {given * card / GIB:.1f} GiB"
    advice = "Give sampler.gpu_memory_share=null, and it is worked out"
    require(given * card >= sure, f"{option}, but vLLM's weights and one prompt take {sure / GIB:.1f}. {advice}")
    require(given * card <= free, f"{option}, but the trainer leaves {free / GIB:.1f}. {advice}")
    return given
