"""Checks that run the real trainer, with a simulated agent that answers at once."""

import math
from collections.abc import Mapping
from typing import Any

from mempi.errors import MempiError
from mempi.gpu_check.agreement import TOLERANCES
from mempi.gpu_check.processes import need_libraries, run_benchmark
from mempi.gpu_check.setting import FEW_HINTS, LORA, Setting
from mempi.gpu_check.table import OK, CannotRunError, Result, judged
from mempi.sizing.peak_memory import GIB, Batch, Pass, between_steps_bytes, generating_bytes, training_bytes

TRAINER_LIBRARIES = ("hydra-core", "accelerate", "gymnasium")
TRL_TARGET = 8.0  # times as fast
MEMORY_TARGET = 0.1  # the estimate's error
ALLOWED_EXCESS = 1.2  # of a peak over its estimate
PEFT_ACTIVATIONS = 1.5  # times mempi's, as PEFT's own LoRA layer holds more products at once
WORKSPACE_BYTES = GIB // 4  # cuBLAS's, which torch's count includes


class TrainerChecks:
    """Each runs in a process of its own, so that its peak memory is its own."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._steps: dict[Batch, Any] = {}

    def step(self, batch: Batch) -> Result:
        """The time of a step of `algo=paper` beside its floor, and whether its update is sound."""
        step = self._timed_step(batch)
        metrics = step["metrics"]
        parts = ", ".join(f"{name} {seconds:.2f}" for name, seconds in step["parts"].items())
        tolerance = TOLERANCES[self._setting.precision].log_probs
        return judged(
            f"{step['seconds']:.2f} s, floor {self._setting.floors(batch).step:.2f} ({parts}); "
            f"peak {step['peak_gib']:.1f} GiB; log-probability gap {metrics['log_prob_gap']:.1e} ({batch})",
            {
                "the gradient is zero or not finite": not 0 < metrics["grad_norm"] < math.inf,
                f"sampler and trainer differ by over {tolerance}": not metrics["log_prob_gap"] <= tolerance,
            },
        )

    def beside_trl(self) -> Result:
        """How many times as fast the largest step is as the better of TRL's two ways to sample without vLLM."""
        need_libraries(["trl", "datasets"])
        batch = self._setting.sizes.largest_batch
        ours = self._timed_step(batch)["seconds"]
        options = {"only": "trl", "steps": 1, **self._largest_trl_batches(batch)}
        seconds = {}
        notes = []
        samplers: dict[str, dict[str, object]] = {"generate": {}}
        if self._setting.place.type == "cuda":  # on a CPU its cache would take most of the main memory
            samplers["continuous batching"] = {"trl-continuous-batching": True}
        for name, flags in samplers.items():
            try:
                step = self._run("train_step.py", batch, {**options, **flags})["trl"]
            except MempiError as error:
                notes.append(f"with {name} it failed ({error})")
            else:
                seconds[name] = step["seconds"]
                notes.append(f"with {name} {step['seconds']:.2f} s and {step['peak_gib']:.1f} GiB")
        if not seconds:
            raise MempiError(f"TRL did not run: {', '.join(notes)}")
        ratio = min(seconds.values()) / ours
        figures = (
            f"{ratio:.1f} times as fast: mempi {ours:.2f} s; TRL {', '.join(notes)} ({batch}; TRL samples "
            f"{options['trl-sampled-rows']} hints at once, and trains on {options['trl-rows']})"
        )
        return self._setting.with_target(Result(OK, figures), f"{TRL_TARGET:.0f} times", ratio >= TRL_TARGET)

    def memory(self) -> Result:
        """Each stage's peak of tensors, with prompts and hints at their limits, against the dry run's estimate."""
        stages = self._run("stage_memory.py", self._setting.sizes.largest_batch, {})
        if self._setting.place.type != "cuda":
            raise CannotRunError(f"{', '.join(stages)} ran, but only CUDA tells a stage's peak")
        errors = {name: stage["estimate"] / stage["peak"] - 1 for name, stage in stages.items()}
        figures = "; ".join(
            f"{name} {stage['peak'] / GIB:.1f} GiB, estimate {errors[name]:+.0%}" for name, stage in stages.items()
        )
        faults = {
            f"{name} is far above its estimate": stage["peak"] > ALLOWED_EXCESS * stage["estimate"] + WORKSPACE_BYTES
            for name, stage in stages.items()
        }
        is_met = all(abs(error) <= MEMORY_TARGET for error in errors.values())
        return self._setting.with_target(judged(figures, faults), f"within {MEMORY_TARGET:.0%}", is_met)

    def killed_run(self) -> Result:
        """`mempi-train` from collection to report, killed between two checkpoints of Stage 2, and resumed."""
        sizes = self._setting.sizes
        run = self._run("killed_run.py", sizes.batch(sizes.short_prompt, FEW_HINTS), {})
        return judged(
            f"killed after step {run['killed_after']} of {run['steps']}; the resumed run played "
            f"{run['hints_played']} training hints, and owed {run['hints_owed']}",
            {
                "episodes were paid for twice": run["hints_played"] > run["hints_owed"],
                "steps are missing or logged twice": run["logged_steps"] != list(range(1, run["steps"] + 1)),
                "there is no report": not run["has_report"],
            },
        )

    def _timed_step(self, batch: Batch) -> Any:
        if batch not in self._steps:
            self._steps[batch] = self._run("train_step.py", batch, {"only": "mempi", "steps": 2})["mempi"]
        return self._steps[batch]

    def _run(self, script: str, batch: Batch, options: Mapping[str, object]) -> Any:
        need_libraries(TRAINER_LIBRARIES)
        setting = self._setting
        work = {
            "model": setting.model_folder,
            "rank": LORA.rank,
            "tasks": batch.prompts,
            "prompt-tokens": batch.prompt_tokens,
            "hints": batch.hints_each,
            "hint-tokens": batch.hint_tokens,
            "device": setting.device,
            "dtype": setting.dtype,
        }
        setting.free_device()
        return run_benchmark(script, {**work, **options})

    def _largest_trl_batches(self, batch: Batch) -> dict[str, object]:
        """The most hints that TRL can sample at once, and train on at once without checkpointing, by our estimate."""
        model = self._setting.model
        row_tokens = batch.prompt_tokens + batch.hint_tokens

        def can_train(rows: int) -> bool:
            return self._setting.fits(training_bytes(model, Pass(rows * row_tokens, rows * batch.hint_tokens)))

        def can_sample(tasks: int) -> bool:
            tokens = tasks * batch.hints_each * row_tokens
            sampling = PEFT_ACTIVATIONS * generating_bytes(model, tokens)
            return self._setting.fits(between_steps_bytes(model, reference=True) + sampling)

        rows = max(filter(can_train, _divisors(batch.hints_each)), default=0)
        tasks = max(filter(can_sample, _divisors(batch.prompts)), default=0)
        if not (rows and tasks):
            raise CannotRunError("TRL's trainer would not fit this card")
        return {"trl-rows": rows, "trl-sampled-rows": tasks * batch.hints_each}


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
