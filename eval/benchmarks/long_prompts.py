"""Peak memory of a training pass as the prompt grows: python eval/benchmarks/long_prompts.py

The tiny model scores eight hints of 32 tokens on one prompt. Each length has a process of its own, and its figure is
what the pass adds to that process's peak. The loss and the gradient are then compared with the plain way's.
"""

import json
import multiprocessing
import random
import tempfile

import torch
from workloads import peak_bytes

from mempi.finetuning.engine import Engine
from mempi.finetuning.sft import cross_entropy_terms
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.guide.scoring import score_plain
from mempi.models.tiny import tiny_model, tiny_tokenizer

LENGTHS = (4096, 8192, 16_384, 32_768)
HINTS = 8
HINT_TOKENS = 32


def measure(folder: str, length: int) -> dict[str, float]:
    rng = random.Random(0)
    guide = Guide.create(folder, PromptFormat(), Lora(), "cpu")
    engine = Engine(guide)
    weights = list(engine.weights.values())
    prompt = rng.choices(range(1, 257), k=length)
    branches = [(prompt, rng.choices(range(1, 257), k=HINT_TOKENS)) for _ in range(HINTS)]
    (warm_up,) = cross_entropy_terms(engine, [(prompt[:600], hint) for _, hint in branches])
    torch.autograd.grad(warm_up(), weights)

    before = peak_bytes()
    (term,) = cross_entropy_terms(engine, branches)
    loss = term()
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])
    added = peak_bytes() - before

    guide.backbone.set_attn_implementation("sdpa")
    plain_loss = 0.0
    for branch in branches:
        share = -score_plain(guide.backbone, [branch], 1.0, torch.empty(0)).log_probs.sum() / (HINTS * HINT_TOKENS)
        share.backward()
        plain_loss += share.item()
    plain = torch.cat([weight.grad.flatten() for weight in weights])
    return {
        "mib": added / 2**20,
        "loss_error": abs(loss.item() / plain_loss - 1),
        "gradient_error": float((gradient - plain).norm() / plain.norm()),
    }


def main() -> None:
    found = {}
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool:
        model = tiny_model()
        model.config.max_position_embeddings = 2 * max(LENGTHS)
        model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        for length in LENGTHS:
            found[length] = pool.apply(measure, (folder, length))
            print(length, found[length], flush=True)
    print(json.dumps({"growth": found[32_768]["mib"] / found[16_384]["mib"], "lengths": found}))


if __name__ == "__main__":
    main()
