"""A Stage 2 step from the library's own parts, since the trainer needs Hydra: sample, score the reference, update."""

import time
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mempi.finetuning.engine import Engine
from mempi.gpu_check.random_guide import random_tokens
from mempi.gpu_check.table import Result, judged
from mempi.guide.guide import Guide
from mempi.guide.sampling import Sample
from mempi.models.gradient_checkpointing import enable_gradient_checkpointing
from mempi.objective.losses import clipped_surrogate, kl_estimate
from mempi.sizing import peak_memory
from mempi.sizing.peak_memory import GIB, Batch, Model, Pass
from mempi.sizing.shapes import Shape

TASKS = 2
ADVANTAGES = (1.0, -0.5, -0.5)  # of each task's hints
STEPS = 2  # the first warms the kernels up, and makes Adam's state
LEARNING_RATE = 3e-5
KL_WEIGHT = 0.002
CLIP = 0.2
ALLOWED_EXCESS = 1.2  # of the peak over the estimate
WORKSPACE_BYTES = GIB // 4  # cuBLAS's, which torch's count includes


class _Hint(NamedTuple):
    prompt: list[int]
    sample: Sample
    advantage: float

    @property
    def branch(self) -> tuple[list[int], tuple[int, ...]]:
        return self.prompt, self.sample.ids


def check_step(guide: Guide, shape: Shape) -> Result:
    """Times a step, holds its peak memory against the estimate, and sees that it favours the better hints."""
    guide.zero_grad()
    torch.cuda.empty_cache()  # or the longest prompt that was scored would set the reserved memory
    device = guide.backbone.device
    limits = guide.prompt
    engine = Engine(guide, micro_batch_tokens=limits.max_prompt_tokens)  # so each task has a pass of its own
    enable_gradient_checkpointing(guide.backbone, 0)
    reference = {name: weight.detach().to(guide.precision, copy=True) for name, weight in engine.weights.items()}
    for number in range(STEPS):
        prompts = [random_tokens(guide, limits.max_prompt_tokens, number * TASKS + task) for task in range(TASKS)]
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        started = _clock(device)
        owners = [task for task in range(TASKS) for _ in ADVANTAGES]
        samples = guide.write(guide.prefill(prompts), owners, temperature=1.0, seed=number)
        sampled = _clock(device)
        hints = list(map(_Hint, [prompts[owner] for owner in owners], samples, ADVANTAGES * TASKS))
        before = _objective(guide, hints)
        updating = _clock(device)
        _update(engine, hints, reference)
        ended = _clock(device)
    gain = _objective(guide, hints) - before
    seconds = f"{sampled - started:.2f} s to sample and {ended - updating:.2f} s to update"
    work = f"{TASKS} prompts of {limits.max_prompt_tokens:,} tokens, {len(hints)} hints of {limits.max_hint_tokens}"
    estimate = _estimate(guide, shape)
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
    measured = "unknown off CUDA"
    if peak:
        measured = f"{peak / GIB:.1f} GiB ({torch.cuda.max_memory_reserved(device) / GIB:.1f} reserved)"
    return judged(
        f"{seconds} ({work}); objective {gain:+.1e}; peak memory {measured}, estimate {estimate / GIB:.1f} GiB",
        {
            "the update did not favour the better hints": not gain > 0,
            "the peak is far above the estimate": peak > ALLOWED_EXCESS * estimate + WORKSPACE_BYTES,
        },
    )


def _update(engine: Engine, hints: list[_Hint], reference: dict[str, Tensor]) -> None:
    guide = engine.guide
    branches = [hint.branch for hint in hints]
    tokens = sum(len(hint.sample.ids) for hint in hints)

    def run_reference(**inputs: Any) -> Any:
        return torch.func.functional_call(guide.backbone, reference, kwargs=inputs)

    def term(cut: slice, reference_log_probs: Tensor) -> Tensor:
        log_probs = guide.score_once(branches[cut]).log_probs
        old = log_probs.new_tensor([each for hint in hints[cut] for each in hint.sample.log_probs])
        loss, _ = clipped_surrogate(log_probs, old, _advantages(hints[cut]).to(old.device), CLIP)
        return (loss + KL_WEIGHT * kl_estimate(log_probs, reference_log_probs)).sum() / tokens

    with torch.no_grad():
        cuts = engine.micro_batches(branches)
        terms = [partial(term, cut, guide.score_once(branches[cut], model=run_reference).log_probs) for cut in cuts]
    engine.backward(terms)
    engine.step(LEARNING_RATE)


@torch.no_grad()
def _objective(guide: Guide, hints: list[_Hint]) -> float:
    """The mean of each token's log-probability times its advantage, which the update should raise."""
    return float((guide.score([hint.branch for hint in hints]).log_probs.cpu() * _advantages(hints)).mean())


def _advantages(hints: list[_Hint]) -> Tensor:
    return torch.tensor([hint.advantage for hint in hints for _ in hint.sample.ids])


def _estimate(guide: Guide, shape: Shape) -> float:
    limits = guide.prompt
    model = Model(shape, guide.precision.itemsize, sum(map(Tensor.numel, guide.trainable_weights().values())))
    written = len(ADVANTAGES) * limits.max_hint_tokens
    batch = Batch(TASKS, limits.max_prompt_tokens, len(ADVANTAGES), limits.max_hint_tokens)
    sampling = peak_memory.between_steps_bytes(model, reference=True) + peak_memory.sampling_bytes(model, batch)
    each_pass = Pass(limits.max_prompt_tokens + written, written, checkpointed=True)
    return max(sampling, peak_memory.training_bytes(model, each_pass, reference=True))


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
