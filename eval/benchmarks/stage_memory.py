"""Each stage's peak in a real run, beside the dry run's estimate: python eval/benchmarks/stage_memory.py --help

The agent is simulated, and prompts and hints are at their limits. Both figures count tensors alone. Off CUDA, the
stages run and every peak is 0.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from simulated_training import (
    LEARNING_RATE,
    paper_overrides,
    random_tasks,
    random_texts,
    simulated_agent,
    take_cuda_peak,
    work_parser,
    write_jsonl,
)
from workloads import settings

from mempi import RolloutResult, Task
from mempi.guide.batching import prompt_batch_tokens
from mempi.models.gpus import gpu_bytes
from mempi.models.loading import load_config, pick_device, pick_dtype
from mempi_train import train
from mempi_train.gpu_estimates import BANK_HINTS, USUAL_CARD_GB, GpuEstimate, nominal_bytes

STEPS = 2  # of each stage; the second has Adam's state beside it
SAMPLING = "Stage 2 sampling"
STAGE_NAMES = {"distill": "Stage 1", "reinforce": "Stage 2 update", "validation": "Stage 2 validation"}

peaks: dict[str, int] = {}


def note_peak(stage: str) -> None:
    peaks[stage] = max(peaks.get(stage, 0), take_cuda_peak())


def after_step(stage: str, step: int, metrics: Any) -> None:
    note_peak(STAGE_NAMES[stage])


def agent(task: Task, hint: str | None) -> RolloutResult:
    """A training task is played between a step's sampling and its update."""
    if task.id.startswith("train"):
        note_peak(SAMPLING)
    return simulated_agent(task, hint)


def main() -> None:
    options = work_parser(__doc__).parse_args()
    device = pick_device(options.device)
    number_bytes = pick_dtype(options.dtype, device).itemsize
    batch_tokens = prompt_batch_tokens(load_config(options.model), number_bytes, gpu_bytes(device))
    full_batch = batch_tokens // options.prompt_tokens + 1
    tasks = random_tasks(options, train=options.tasks, validation=full_batch, test=1)
    hints = random_texts(options.model, options.hint_tokens - 1, seed=1)
    entries = [
        {"task": task.goal, "task_id": task.id, "hint": next(hints)}
        for task in tasks["train"]
        for _ in range(BANK_HINTS)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        bank = Path(scratch, "hints.jsonl")
        write_jsonl(bank, entries)
        changes = {
            "bank": bank,
            "stage_dir": scratch,
            "distill.epochs": STEPS,
            "distill.batch_size": options.tasks,
            "distill.learning_rate": LEARNING_RATE,
            "algo.steps": STEPS,
            # The estimate also allows for a pass that short prompts fill, which must not be the larger one here.
            "algo.micro_batch_tokens": options.hint_tokens,
        }
        overrides = paper_overrides(options, **changes)
        train(agent, tasks, output_dir=Path(scratch, "run"), overrides=overrides, callbacks=[after_step])
        config = settings("env=function", "env.run=simulated", "env.tasks=simulated", *overrides)
        estimates = GpuEstimate(config, 1).parts(gpu_bytes(device) or nominal_bytes(USUAL_CARD_GB))
    print(json.dumps({stage: {"peak": peaks[stage], "estimate": estimate} for stage, estimate in estimates.items()}))


if __name__ == "__main__":
    main()
