"""Runs the benchmark of a training step beside TRL's, where its libraries are installed and both trainers fit."""

import json
import os
import re
import subprocess
import sys
from dataclasses import astuple
from importlib.util import find_spec
from pathlib import Path

from mempi.gpu_check.table import FAILED, OK, SKIPPED, Result
from mempi.guide.backbone import Lora
from mempi.models.gpus import gpu_bytes
from mempi.models.loading import pick_device, pick_dtype
from mempi.sizing.peak_memory import GIB, Model, Pass, training_bytes, with_overhead
from mempi.sizing.shapes import Shape

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "eval/benchmarks/train_step.py"
PACKAGE_FOLDERS = ("", "train", "eval", "envs", "configs")
HINTS = 8
TIMEOUT_SECONDS = 900


def check_beside_trl(shape: Shape, prompt_tokens: int, hint_tokens: int, device: str, dtype: str) -> Result:
    """Each trainer's seconds and peak memory. It fails if the benchmark does; no speed is demanded."""
    if missing := [name for name in ("trl", "hydra") if not find_spec(name)]:
        return Result(SKIPPED, f"needs {' and '.join(missing)}, which installing mempi brings")
    if not SCRIPT.exists():
        return Result(SKIPPED, "needs mempi's checkout, which has the benchmark")
    place = pick_device(device)
    model = Model.with_lora(shape, Lora(), pick_dtype(dtype, place).itemsize)
    ours = _needs(model, Pass(prompt_tokens + HINTS * hint_tokens, HINTS * hint_tokens))
    both = {n: ours + _needs(model, Pass(n * (prompt_tokens + hint_tokens), n * hint_tokens)) for n in (HINTS, 4, 2, 1)}
    rows = next((n for n, size in both.items() if size <= (gpu_bytes(place) or size)), None)
    if rows is None:
        return Result(SKIPPED, f"the two trainers share the card, and need about {both[1] / GIB:.0f} GiB")
    options = {"prompt-tokens": prompt_tokens, "hints": HINTS, "hint-tokens": hint_tokens, "trl-rows": rows}
    arguments = [f"--{name}={value}" for name, value in {**options, "device": device, "dtype": dtype}.items()]
    paths = [*(str(ROOT / folder) for folder in PACKAGE_FOLDERS), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, str(SCRIPT), *arguments, "--shape", *map(str, astuple(shape)[:6])],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        return _failure(done.stderr, done.returncode)
    found = json.loads(done.stdout.splitlines()[-1])
    each = [f"{name} {found['seconds'][name]:.2f} s and {found['peak_gib'][name]:.1f} GiB" for name in ("mempi", "trl")]
    work = f"{HINTS} hints on {prompt_tokens:,} tokens, {rows} in each of TRL's passes"
    return Result(OK, f"{found['ratio']:.1f} times as fast: {', '.join(each)} ({work})")


def _needs(model: Model, each_pass: Pass) -> float:
    return with_overhead(training_bytes(model, each_pass))


def _failure(stderr: str, status: int) -> Result:
    """From the first error, which is a trainer's; the parent's that follows says only that the trainer is gone."""
    first = re.search(r"^[\w.]*(Error|Exception)\b.*", stderr, re.MULTILINE)
    cause = first[0] if first else f"the benchmark ended with status {status}"
    return Result(SKIPPED if cause.startswith("ModuleNotFoundError") else FAILED, cause)
