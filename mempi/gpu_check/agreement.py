"""Checks that two ways to the same numbers agree: tree and plain scoring, sampler and scorer, saved and reloaded."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from mempi.gpu_check.random_guide import random_tokens
from mempi.gpu_check.setting import Setting
from mempi.gpu_check.table import Result, judged
from mempi.guide.guide import Guide
from mempi.guide.prefix_trees import PromptHintPairs
from mempi.models.gradient_checkpointing import enable_gradient_checkpointing

HINTS = 3
CHECKPOINTED_ABOVE = 512  # tokens, so that short prompts check the plain layers and long ones the checkpointed
PLAIN_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tolerance(NamedTuple):
    """How far rounding may take two results apart."""

    log_probs: float  # the mean absolute gap
    gradient: float  # the norm of the gap, as a share of the gradient's


TOLERANCES = {torch.float32: Tolerance(1e-3, 1e-2), torch.bfloat16: Tolerance(0.1, 0.2)}


def check_trees(setting: Setting) -> Result:
    """Whether the longest prompt's hints share one pass. If not, training is right but several times slower."""
    guide = setting.guide
    prompt_tokens = max(setting.sizes.scored_prompts)
    passes = len(guide.micro_batches(_family(guide, prompt_tokens), prompt_tokens))
    return judged(
        f"passes for {HINTS} hints on {prompt_tokens:,} tokens: {passes}",
        {"trees are off": passes > 1, "they need a dense mask": bool(guide.trees.limit) and guide.trees.dense},
    )


def check_scoring(setting: Setting, prompt_tokens: int) -> Result:
    """The loss and gradient of mempi's scorer, against the model's own forward pass for each hint."""
    guide = setting.guide
    branches = _family(guide, prompt_tokens)
    enable_gradient_checkpointing(guide.backbone, CHECKPOINTED_ABOVE)
    with _AttentionKernels() as seen:
        ours, our_gradient = _with_gradient(guide, [branches], lambda some: guide.score(some).log_probs)
    with sdpa_kernel(PLAIN_KERNELS):
        plain, gradient = _with_gradient(guide, [[each] for each in branches], lambda one: _plain(guide, *one[0]))
    gap = _gap(ours, plain)
    gradient_gap = float((our_gradient - gradient).norm() / gradient.norm())
    kernels = sorted(seen.kernels)
    tolerance = TOLERANCES[guide.precision]
    return judged(
        f"loss {-ours.mean():.4f} against {-plain.mean():.4f}, log-probability gap {gap:.1e}, "
        f"gradient gap {gradient_gap:.1e}, kernels: {', '.join(kernels) or 'none of SDPA'}",
        {
            "not finite": not math.isfinite(gap + gradient_gap),
            f"log-probabilities differ by over {tolerance.log_probs}": gap > tolerance.log_probs,
            f"gradients differ by over {tolerance.gradient}": gradient_gap > tolerance.gradient,
            "cuDNN attention ran": "cudnn" in kernels,
            "the math kernel ran, whose memory is quadratic": "math" in kernels
            and guide.backbone.device.type == "cuda",
        },
    )


def check_sampling(setting: Setting) -> Result:
    """The sampler's log-probabilities against the model's own, with one hint for each prompt and with several."""
    guide = setting.guide
    longest = setting.sizes.long_prompt
    prompts = [random_tokens(guide, length, length) for length in (longest, longest // 3 + 1)]
    gaps = []
    for owners in ([0, 1], [0, 1] * HINTS + [0]):  # on a GPU, the second graph also takes over the first one's memory
        samples = guide.write(guide.prefill(prompts), owners, temperature=1.0)
        with torch.no_grad():
            plain = [_plain(guide, prompts[owner], sample.ids) for owner, sample in zip(owners, samples, strict=True)]
        sampled = [log_prob for sample in samples for log_prob in sample.log_probs]
        gaps.append(_gap(torch.cat(plain), torch.tensor(sampled)))
    tolerance = TOLERANCES[guide.precision].log_probs
    return judged(
        f"log-probability gap {gaps[0]:.1e} with one hint a prompt, {gaps[1]:.1e} with several; "
        f"CUDA graphs: {guide.step_repeater.captures}",
        {f"they differ by over {tolerance}": not all(gap <= tolerance for gap in gaps)},
    )


def check_reloading(setting: Setting) -> Result:
    """Saves the guide and opens it again. The first is freed, so that the card need not hold two."""
    before = _behaviour(setting.guide)
    folder = setting.scratch / "guide"
    setting.guide.save_pretrained(folder)
    setting.free_device()
    gap = float((_behaviour(Guide.from_pretrained(folder, setting.device, setting.dtype)) - before).abs().max())
    setting.free_device()
    tolerance = TOLERANCES[setting.precision].log_probs / 10  # the same arithmetic on the same weights
    return judged(f"largest gap {gap:.1e}", {"the reloaded guide differs": not gap <= tolerance})


def _family(guide: Guide, prompt_tokens: int) -> PromptHintPairs:
    """One prompt's hints. They begin alike, so that the tree branches inside them too."""
    prompt = random_tokens(guide, prompt_tokens, 0)
    start = random_tokens(guide, 1, 1)
    longest = guide.prompt.max_hint_tokens
    return [(prompt, start + random_tokens(guide, longest // n, n + 1)) for n in range(1, HINTS + 1)]


def _plain(guide: Guide, prompt: Sequence[int], hint: Sequence[int]) -> Tensor:
    """The hint's log-probabilities [tokens], with none of mempi's scoring code."""
    ids = torch.tensor([[*prompt, *hint]], device=guide.backbone.device)
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=guide.precision == torch.bfloat16):
        logits = guide.backbone(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=len(hint)).logits[0]
    return logits.float().log_softmax(-1).gather(1, ids[0, -len(hint) :, None])[:, 0]


def _with_gradient(
    guide: Guide, passes: Sequence[PromptHintPairs], log_probs_of: Callable[[PromptHintPairs], Tensor]
) -> tuple[Tensor, Tensor]:
    """The passes' log-probabilities [tokens], and the gradient of their sum [trained weights]."""
    guide.zero_grad()
    found = []
    for branches in passes:
        log_probs = log_probs_of(branches)
        log_probs.sum().backward()
        found.append(log_probs.detach())
    gradient = torch.cat([weight.grad.flatten() for weight in guide.trainable_weights().values()])  # type: ignore[union-attr]
    guide.zero_grad()
    return torch.cat(found), gradient


class _AttentionKernels(TorchDispatchMode):
    """Notes which of flash, efficient, cudnn and math SDPA chooses."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.kernels.update(re.findall("_scaled_dot_product_(flash|efficient|cudnn)", func.__name__))
        if func.__name__.startswith("_safe_softmax"):  # the math kernel is made of plain operators, and this one
            self.kernels.add("math")
        return func(*args, **kwargs or {})


@torch.no_grad()
def _behaviour(guide: Guide) -> Tensor:
    scores = guide.score(_family(guide, 16))
    return torch.cat([scores.log_probs, guide.head(scores.features).sigmoid()]).cpu()


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first.cpu() - second.cpu()).abs().mean())
