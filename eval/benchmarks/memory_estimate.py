"""The dry run's GPU memory beside torch's memory tracker: python eval/benchmarks/memory_estimate.py --help

Each part runs mempi's own code on fake tensors of Qwen2.5-7B's shape, in bfloat16, on one rank, with prompts and hints
at their limits. Both figures count tensors alone, without the dry run's allowance for CUDA and its allocator. ZeRO,
DDP's buckets, vLLM, a vision tower and TRL's trainer do not run on fake tensors, so nothing here checks them.

With `--real`, each part runs on this machine's GPU, which must be idle, and CUDA's allocator gives the peak. The
process is held to the dry run's whole figure, allowances included. Parts too large for the card are left out.
"""

import argparse
import gc
import json
import random
import string
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fake_gpu
import real_gpu
import torch
from workloads import settings

from mempi.finetuning.engine import Engine
from mempi.finetuning.sft import cross_entropy_terms
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prefix_trees import PromptHintPairs
from mempi.guide.prompt import PromptFormat
from mempi.guide.sampling import Sample
from mempi.llm.local_model import WRITING_BATCHES, LocalModel
from mempi.memory.expert_iteration.memory import TASKS_AT_ONCE
from mempi.memory.memory_r1.forms import CHOOSING_PROMPT_TOKENS, WRITING_PROMPT_TOKENS, can_write
from mempi.memory.parammem.prefix import PrefixGuide
from mempi.memory.peam.preference import Choice, train_choices
from mempi.sizing.peak_memory import GIB, with_overhead
from mempi.sizing.shapes import KNOWN, QWEN_7B, Shape
from mempi.types import Context, Episode, Task
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.gpu_estimates import BANK_HINTS, CUE_TOKENS, GpuEstimate, nominal_bytes
from mempi_train.rl.groups import Branch, Group
from mempi_train.rl.sampling import plan_groups
from mempi_train.rl.update import Updater

PAPER = ["experiment=paper_alfworld"]
STAGES = ["Stage 1", "Stage 2 sampling", "Stage 2 update", "Stage 2 validation"]
BASELINES = [
    "mempi",
    "consolidating",
    "expert_iteration",
    "parammem",
    "parammem_prefix",
    "peam",
    "memory_r1",
    "prompted",
]
# The overrides, the card in GB, and the parts to track.
CASES: dict[str, tuple[list[str], int, list[str]]] = {
    "paper": (PAPER, 80, STAGES + BASELINES),
    "paper_one_gpu": (["experiment=paper_one_gpu"], 40, [*STAGES, "mempi"]),
    "30,000-token prompts": ([*PAPER, "guide.prompt.max_prompt_tokens=30000"], 80, STAGES[1:3]),
    "no checkpointing": ([*PAPER, "distributed.gradient_checkpointing=false"], 80, ["Stage 2 update"]),
    "full fine-tuning": ([*PAPER, "guide.lora.enabled=false"], 80, STAGES[1:3]),
}
ONE_RANK = ["distributed.strategy=ddp", "distributed.num_processes=1"]
ALLOWED_ERROR = 0.2

rng = random.Random(0)


def estimated(overrides: Sequence[str], shape: Shape, card: int, part: str) -> float:
    """The dry run's bytes for that part."""
    with patch.dict(KNOWN, {"model": shape}):
        config = settings(*overrides, *ONE_RANK, "guide.model=model")
        config.memories = [part] if part in config.memory else []
        return GpuEstimate(config, 1).parts(card)[part]


def tracked(overrides: Sequence[str], shape: Shape, card: int, part: str) -> int:
    """The tracker's."""
    with fake_gpu.fake_gpu(shape, card) as model:
        return TRACKERS[part](settings(*overrides, *ONE_RANK, f"guide.model={model}", "guide.device=cpu"))


def measured(overrides: Sequence[str], shape: Shape, card: int, part: str) -> float:
    """The GPU's, or infinity if the part does not fit into what the dry run asks for."""
    with real_gpu.real_gpu(shape, card, with_overhead(estimated(overrides, shape, card, part))) as model:
        try:
            return TRACKERS[part](settings(*overrides, *ONE_RANK, f"guide.model={model}", "guide.device=cuda"))
        except torch.OutOfMemoryError as error:
            print(f"{part}: {error}", file=sys.stderr)
            return float("inf")


def tracking(guide: Guide) -> AbstractContextManager[Callable[[], int]]:
    return (real_gpu if guide.backbone.device.type == "cuda" else fake_gpu).tracking(guide)


def stage_one(config: Any) -> int:
    guide = _guide(config)
    with tracking(guide) as peak:
        engine = ProcessGroup(options=config.distributed).make_engine(guide, 1.0, config.algo.micro_batch_tokens)
        _fine_tune(engine, config.distill.batch_size, BANK_HINTS)
        return peak()


def stage_two(work: Callable[[Updater], object]) -> Callable[[Any], int]:
    def track(config: Any) -> int:
        guide = _guide(config)
        with tracking(guide) as peak:
            updater = Updater(guide, config.algo, ProcessGroup(options=config.distributed))
            _make_adams_state(updater.engine)
            peak()
            work(updater)
            return peak()

    return track


def sample(updater: Updater) -> None:
    guide = updater.guide
    count = min(updater.config.tasks_per_step, _fitting(guide) + 1)
    contexts = [Context(Task("", text), "") for text in _texts(guide.prompt.max_prompt_tokens, count)]
    plan_groups(
        guide, contexts, lambda _: [True] * updater.config.group_size, 1.0, 0, group_size=updater.config.group_size
    )


def update(updater: Updater) -> None:
    algo = updater.config
    groups = []
    for family in _families(updater.engine, algo.tasks_per_step, algo.group_size):
        context = Context(Task("", ""), "")
        episode = Episode(context.task, "", (), "success")
        samples = [Sample(tuple(hint), (0.0,) * len(hint), "", True, torch.empty(0)) for _, hint in family]
        branches = [Branch(each, episode, 1.0, 1.0, [1.0] * len(each.ids)) for each in samples]
        groups.append(Group(context, family[0][0], torch.empty(0), 0.5, branches))
    updater.update(groups)


def guide_memory(config: Any) -> int:
    guide = _guide(config)
    with tracking(guide) as peak:
        _advise(guide)
        return peak()


def fitted(guide: Guide, hints_each: int, samples: int = 1, most_prompts: int = 10**6) -> int:
    """A baseline's fine-tuning, and then its writing."""
    with tracking(guide) as peak:
        _fine_tune(Engine(guide), 8, hints_each)
        training = peak()
        _advise(guide)
        if samples > 1:
            _advise(guide, samples, min(_fitting(guide, samples) + 1, most_prompts))
        return max(training, peak())


def parammem(config: Any) -> int:
    options = config.memory["parammem"]
    return fitted(_baseline(options, options["rank"]), BANK_HINTS, options["teaching_samples"])


def parammem_prefix(config: Any) -> int:
    options = config.memory["parammem_prefix"]
    length = options["prefix_length"]
    guide = PrefixGuide.start(options["model"], _limits(options), length, True, options["device"], "bfloat16")
    return fitted(guide, BANK_HINTS)


def peam(config: Any) -> int:
    options = config.memory["peam"]
    guide = _baseline(options, options["rank"])
    with tracking(guide) as peak:
        choices = [Choice(prompt, right, wrong) for (prompt, right), (_, wrong) in _families(Engine(guide), 8, 2)]
        train_choices(guide, choices, 0.1, 1.0, epochs=2, learning_rate=1e-3, batch_size=len(choices), seed=0)
        return peak()


def memory_r1(config: Any) -> int:
    """Its passes, without TRL's trainer around them."""
    options = config.memory["memory_r1"]
    if not (can_write(options["model"]) if options["writes"] is None else options["writes"]):
        limits = {"max_prompt_tokens": CHOOSING_PROMPT_TOKENS - 1, "max_tokens": 1}
        return fitted(_baseline(options | limits, Lora.rank), 1)
    limits = {"max_prompt_tokens": WRITING_PROMPT_TOKENS, "max_tokens": CUE_TOKENS + options["max_tokens"]}
    group = options["group_size"]
    return fitted(_baseline(options | limits, Lora.rank), group, group, options["tasks_per_step"])


def prompted(config: Any) -> int:
    llm = LocalModel(config.guide.model, config.guide.device, "bfloat16")
    guide = Guide(llm.model, llm.name, PromptFormat(), llm.dtype)  # only to have its weights faked
    with tracking(guide) as peak:
        tokens = config.guide.prompt.max_prompt_tokens
        texts = _texts(tokens, WRITING_BATCHES * llm.batch_tokens // tokens)  # one full batch
        llm.complete([[{"role": "user", "content": text}] for text in texts], max_tokens=3)
        return peak()


TRACKERS: dict[str, Callable[[Any], int]] = {
    "Stage 1": stage_one,
    "Stage 2 sampling": stage_two(sample),
    "Stage 2 update": stage_two(update),
    "Stage 2 validation": stage_two(lambda updater: _advise(updater.guide)),
    "mempi": guide_memory,
    "consolidating": lambda config: fitted(_guide(config), BANK_HINTS),
    "expert_iteration": lambda config: fitted(
        _guide(config), BANK_HINTS, config.memory["expert_iteration"]["samples"], TASKS_AT_ONCE
    ),
    "parammem": parammem,
    "parammem_prefix": parammem_prefix,
    "peam": peam,
    "memory_r1": memory_r1,
    "prompted": prompted,
}


def _guide(config: Any) -> Guide:
    prompt = PromptFormat(**{**asdict(config.guide.prompt), "template": "{task}", "chat": False})
    lora = Lora(config.guide.lora.rank) if config.guide.lora.enabled else None
    return Guide.create(config.guide.model, prompt, lora, config.guide.device, "bfloat16")


def _limits(options: dict[str, Any]) -> PromptFormat:
    return PromptFormat("{task}", False, options["max_prompt_tokens"], options["max_tokens"])


def _baseline(options: dict[str, Any], rank: int) -> Guide:
    return Guide.create(options["model"], _limits(options), Lora(rank), options["device"], "bfloat16")


def _make_adams_state(engine: Engine) -> None:
    for weight in engine.weights.values():
        weight.grad = torch.zeros_like(weight)
    engine.step(0.0)


def _fine_tune(engine: Engine, prompts: int, hints_each: int) -> None:
    _make_adams_state(engine)
    branches = [branch for family in _families(engine, prompts, hints_each) for branch in family]
    engine.backward(cross_entropy_terms(engine, branches))
    engine.step(0.0)


def _families(engine: Engine, prompts: int, hints_each: int) -> list[PromptHintPairs]:
    """The two worst passes: the longest prompt's, and one that shorter prompts fill."""
    limits = engine.guide.prompt
    written = hints_each * limits.max_hint_tokens
    budget = engine.micro_batch_tokens
    count = max(min(prompts, budget // (written + 1)), 1)
    lengths = [min(max(budget // count - written, 1), limits.max_prompt_tokens)] * count
    # Two passes at least, so that the second finds the first's gradients.
    drawn = [_ids(length) for length in [*lengths, limits.max_prompt_tokens]]
    return [[(prompt, _ids(limits.max_hint_tokens)) for _ in range(hints_each)] for prompt in drawn]


def _advise(guide: Guide, samples: int = 1, prompts: int | None = None) -> None:
    """One full batch."""
    prompts = prompts or _fitting(guide) + 1
    length = min(guide.batch_tokens // prompts - guide.batch_share(0, samples), guide.prompt.max_prompt_tokens)
    guide.advise_batch([(text, "") for text in _texts(length, prompts)] * samples, 0.0, 1.0)


def _fitting(guide: Guide, hints: int = 1) -> int:
    """How many of the longest prompts go in a batch."""
    return max(guide.batch_tokens // guide.batch_share(guide.prompt.max_prompt_tokens, hints), 1)


def _texts(tokens: int, count: int) -> list[str]:
    return ["".join(rng.choices(string.ascii_letters, k=tokens)) for _ in range(count)]


def _ids(count: int) -> list[int]:
    return rng.choices(range(1, 256), k=count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a file of the figures so far, which are not measured again")
    parser.add_argument("--real", action="store_true", help="measure on this machine's GPU")
    options = parser.parse_args()
    if options.real and not torch.cuda.is_available():
        parser.error("--real needs a CUDA GPU")
    measure, source = (measured, "GPU") if options.real else (tracked, "tracker")
    room = torch.cuda.mem_get_info()[1] if options.real else float("inf")
    kept = options.keep
    gc.freeze()  # or each collection would walk through torch and transformers
    peaks = json.loads(kept.read_text()) if kept and kept.exists() else {}
    print(f"| config | part | estimate, GiB | {source}, GiB | error |\n|---|---|---|---|---|")
    errors = []
    for case, (overrides, gigabytes, parts) in CASES.items():
        for part in parts:
            arguments = overrides, QWEN_7B, nominal_bytes(gigabytes), part
            estimate = estimated(*arguments)
            if with_overhead(estimate) > room:
                continue
            if (key := f"{case}: {part}, {source}") not in peaks:
                peaks[key] = measure(*arguments)
                if kept:
                    kept.write_text(json.dumps(peaks))
            errors.append(estimate / peaks[key] - 1)
            sizes = f"{estimate / GIB:.1f} | {peaks[key] / GIB:.1f}"
            print(f"| {case} | {part} | {sizes} | {errors[-1]:+.1%} |", flush=True)
    worst = max(map(abs, errors))
    print(json.dumps({"largest_error": worst}))
    sys.exit(int(worst > ALLOWED_ERROR))


if __name__ == "__main__":
    main()
