"""What the benchmarks of the real trainer share: tasks of random words, a simulated agent, and the paper's options."""

import argparse
import json
import random
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from mempi import RolloutResult, Task
from mempi.models.loading import load_config, load_tokenizer, pick_device

LEARNING_RATE = 1e-5
KL_WEIGHT = 0.04
PAPER_MICRO_BATCH_TOKENS = 8192
NEVER_SAMPLED = "<never>"


def work_parser(description: str | None) -> argparse.ArgumentParser:
    """The options that size a step."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, value in {"rank": 16, "tasks": 1, "prompt-tokens": 512, "hints": 8, "hint-tokens": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=value, help="default: %(default)s")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    return parser


def paper_overrides(options: argparse.Namespace, **changes: object) -> list[str]:
    """`algo=paper` on one device at those sizes, with the memory options of the paper's experiments."""
    settings = {
        "algo": "paper",
        "distributed": "single",
        "memories": "[]",
        "env.concurrency": 0,
        "guide.model": options.model,
        "guide.device": options.device,
        "guide.dtype": options.dtype,
        "guide.lora.rank": options.rank,
        "guide.lora.alpha": options.rank,
        "guide.prompt.template": "'{task}'",
        "guide.prompt.chat": False,
        "guide.prompt.max_prompt_tokens": options.prompt_tokens,
        "guide.prompt.max_hint_tokens": options.hint_tokens,
        "algo.tasks_per_step": options.tasks,
        "algo.group_size": options.hints + 1,
        "algo.learning_rate": LEARNING_RATE,
        "algo.kl_weight": KL_WEIGHT,
        "algo.micro_batch_tokens": PAPER_MICRO_BATCH_TOKENS,
        "algo.validate_every": 1000,
        "algo.save_every": 1000,
        "distributed.gradient_checkpointing": pick_device(options.device).type == "cuda",
        "checkpoints.keep": 1,
    }
    return [f"{key}={value}" for key, value in (settings | changes).items()]


def random_texts(model: str, tokens: int, seed: int = 0) -> Iterator[str]:
    """Endless texts of that many tokens, made of random words of one token each."""
    tokenizer = load_tokenizer(model)
    rng = random.Random(seed)
    spellings = [tokenizer.decode([number]).strip() for number in range(min(len(tokenizer), 5000))]
    words = [f" {word}" for word in spellings if word.isalpha() and len(tokenizer(f" {word}").input_ids) == 1]
    while True:
        yield "a" + "".join(rng.choices(words, k=tokens - 1))


def random_tasks(options: argparse.Namespace, **counts: int) -> dict[str, list[Task]]:
    """That many tasks for each split. Each fills the guide's prompt, and its id begins with its split."""
    goals = random_texts(options.model, options.prompt_tokens)
    return {
        split: [Task(f"{split}-{number}", next(goals)) for number in range(count)] for split, count in counts.items()
    }


def hint_reward(hint: str | None) -> float:
    """The simulated agent succeeds with half of all hints, and never without one."""
    return float(zlib.crc32(hint.encode()) % 2) if hint else 0.0


def simulated_agent(task: Task, hint: str | None) -> RolloutResult:
    """It answers at once. Hints both help and fail, so a group's hints are trained."""
    return RolloutResult(score=hint_reward(hint))


def with_endless_hints(model: str, folder: Path) -> str:
    """Links the model into `folder`, with an end token that it cannot write, so that every hint has its full length."""
    source = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    )
    folder.mkdir()
    for file in source.glob("*.safetensors*"):
        (folder / file.name).symlink_to(file.resolve())
    config = load_config(model)
    config.eos_token_id = None
    config.save_pretrained(folder)
    tokenizer = load_tokenizer(model)
    tokenizer.add_special_tokens({"eos_token": NEVER_SAMPLED})
    tokenizer.save_pretrained(folder)
    return str(folder)


def take_cuda_peak() -> int:
    """The most bytes that tensors have taken since the last call, or 0 without CUDA."""
    if not torch.cuda.is_initialized():
        return 0
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def write_jsonl(path: Path, records: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
