"""A step of mempi's trainer beside one of TRL's GRPOTrainer: python eval/benchmarks/train_step.py --help

Each trainer has a process of its own, for its peak memory, and they take turns. Both sample the same number of hints
for the same prompts, get a simulated agent's rewards, and take one optimiser step with a KL term. The first step is not
counted. On a GPU both must fit at once, unless `--only` runs one.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from simulated_training import (
    KL_WEIGHT,
    LEARNING_RATE,
    hint_reward,
    paper_overrides,
    random_tasks,
    simulated_agent,
    take_cuda_peak,
    with_endless_hints,
    work_parser,
)
from transformers import TrainerCallback
from workloads import peak_bytes

from mempi.gpu_check.machine import clock
from mempi.gpu_check.random_guide import save_random_model
from mempi.models.cpu.allocator import keep_freed_memory
from mempi.models.freeing import free_memory
from mempi.models.loading import load_model, load_tokenizer, pick_device, pick_dtype
from mempi.sizing.shapes import Shape
from mempi.utils.timing import CLOCK, timed
from mempi_train import train

LEAST_PART_SHARE = 0.01  # of a step, for a part to be listed


class Turns:
    """A trainer's end of the line: it waits for its turn, and reports its step."""

    def __init__(self, line: Connection, device: torch.device) -> None:
        self._line = line
        self._device = device

    def begin(self) -> None:
        with timed("waiting for the turn"):
            self._line.send("ready")
            self._line.recv()
        self._parts_before = Counter(CLOCK.seconds)
        self._started = clock(self._device)

    def end(self, metrics: Mapping[str, Any]) -> None:
        seconds = clock(self._device) - self._started
        parts = Counter(CLOCK.seconds) - self._parts_before
        self._line.send(
            {
                "seconds": seconds,
                "peak_gib": (take_cuda_peak() or peak_bytes()) / 2**30,
                "parts": {name: part for name, part in parts.most_common() if part > LEAST_PART_SHARE * seconds},
                "metrics": metrics,
            }
        )


def tasks_of(options: argparse.Namespace) -> Any:
    return random_tasks(options, train=options.tasks, validation=1, test=1)


def mempi_steps(options: argparse.Namespace, turns: Turns, scratch: Path) -> None:
    def after_step(stage: str, step: int, metrics: Mapping[str, Any]) -> None:
        if stage == "reinforce":
            assert metrics["hint_tokens"] == options.hint_tokens
            turns.end({name: metrics[name] for name in ("grad_norm", "log_prob_gap")})
        if step <= options.steps:  # the first turn begins after the validation of step 0
            turns.begin()

    if options.no_onednn:
        torch.backends.mkldnn.set_flags(False)
    changes = {"distill.enabled": False, "algo.steps": options.steps + 1, "stage_dir": scratch}
    if options.recompute or options.keep:
        changes["distributed.gradient_checkpointing"] = options.recompute
        changes["distributed.recompute_long_passes"] = not options.keep
    overrides = paper_overrides(options, **changes)
    train(simulated_agent, tasks_of(options), output_dir=scratch / "run", overrides=overrides, callbacks=[after_step])


def trl_steps(options: argparse.Namespace, turns: Turns, scratch: Path) -> None:
    from datasets import Dataset  # here, so that they count towards TRL's memory alone
    from trl import GRPOConfig, GRPOTrainer

    class Timing(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.begin()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.end({})

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {options.hint_tokens}
        return list(map(hint_reward, completions))

    device = pick_device(options.device)
    dtype = pick_dtype(options.dtype, device)
    all_rows = options.tasks * options.hints
    config = GRPOConfig(
        str(scratch),
        max_steps=options.steps + 1,
        num_generations=options.hints,
        per_device_train_batch_size=options.trl_rows,
        gradient_accumulation_steps=all_rows // options.trl_rows,
        generation_batch_size=options.trl_sampled_rows or all_rows,
        use_transformers_continuous_batching=options.trl_continuous_batching,
        max_completion_length=options.hint_tokens,
        beta=KL_WEIGHT,
        learning_rate=LEARNING_RATE,
        bf16=dtype == torch.bfloat16,
        activation_checkpointing=False,
        use_cpu=device.type == "cpu",
        dataloader_pin_memory=False,
        shuffle_dataset=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    GRPOTrainer(
        load_model(options.model, device, dtype),
        reward,
        config,
        Dataset.from_dict({"prompt": [task.goal for task in tasks_of(options)["train"]]}),
        processing_class=load_tokenizer(options.model),
        callbacks=[Timing()],
        peft_config=lora,
    ).train()


TRAINERS: dict[str, Callable[[argparse.Namespace, Turns, Path], None]] = {"mempi": mempi_steps, "trl": trl_steps}


def run_trainer(name: str, options: argparse.Namespace, line: Connection, scratch: Path) -> None:
    sys.stdout = sys.stderr
    keep_freed_memory()  # as mempi's commands do; TRL gets it too
    TRAINERS[name](options, Turns(line, pick_device(options.device)), scratch / name)


def race(options: argparse.Namespace, scratch: Path) -> dict[str, list[Any]]:
    """Each trainer's reports of its steps."""
    context = multiprocessing.get_context("spawn")
    lines = {}
    for name in [options.only] if options.only else TRAINERS:
        lines[name], far_end = context.Pipe()
        context.Process(target=run_trainer, args=(name, options, far_end, scratch), daemon=True).start()
        far_end.close()
    for line in lines.values():
        line.recv()
    reports: dict[str, list[Any]] = {name: [] for name in lines}
    for step in range(options.steps + 1):
        for name, line in lines.items():
            line.send("go")
            reports[name].append(line.recv())
            print(f"step {step}, {name}: {reports[name][-1]['seconds']:.2f} s", flush=True)
            if step < options.steps:
                line.recv()
    return reports


def main() -> None:
    parser = work_parser(__doc__)
    sizes = ("LAYERS", "WIDTH", "MLP", "HEADS", "KV_HEADS", "VOCABULARY")
    parser.add_argument("--shape", nargs=6, type=int, metavar=sizes, help="a random model instead; needs no download")
    parser.add_argument("--steps", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--only", choices=list(TRAINERS), help="run one trainer alone")
    parser.add_argument("--trl-rows", type=int, help="hints in each of TRL's micro-batches; default: one task's")
    parser.add_argument("--trl-sampled-rows", type=int, help="hints that TRL samples at once; default: all")
    parser.add_argument("--trl-continuous-batching", action="store_true", help="TRL samples with that, not `generate`")
    parser.add_argument("--recompute", action="store_true", help="mempi with distributed.gradient_checkpointing")
    parser.add_argument("--keep", action="store_true", help="mempi without any checkpointing")
    parser.add_argument("--no-onednn", action="store_true", help="on AMD, mempi's products through MKL, like TRL's")
    options = parser.parse_args()
    options.trl_rows = options.trl_rows or options.hints
    if options.hints < 2 or options.steps < 1 or options.hints % options.trl_rows:
        parser.error("give at least 2 hints and 1 step, and --trl-rows that divide the hints")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.shape:
            options.model = str(scratch / "random")
            save_random_model(Shape(*options.shape), Path(options.model), options.device, options.dtype)
            free_memory()
        options.model = with_endless_hints(options.model, scratch / "model")
        try:
            reports = race(options, scratch)
        finally:
            for trainer in multiprocessing.active_children():  # what a run does after its last step is not timed
                trainer.kill()
                trainer.join()
    summary: dict[str, Any] = {}
    for name, steps in reports.items():
        summary[name] = steps[-1] | {"seconds": statistics.median(step["seconds"] for step in steps[1:])}
        print(f"{name}: {summary[name]['seconds']:.2f} s a step, {summary[name]['peak_gib']:.2f} GiB at its peak")
    if not options.only:
        summary["ratio"] = summary["trl"]["seconds"] / summary["mempi"]["seconds"]
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
