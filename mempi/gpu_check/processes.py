"""Starts mempi's commands and benchmarks in processes of their own, on the checkout's code."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from mempi.errors import MempiError
from mempi.gpu_check.libraries import CHECKOUT, shortcomings
from mempi.gpu_check.table import CannotRunError

PACKAGE_FOLDERS = ("", "train", "eval", "envs", "configs")
BENCHMARKS = CHECKOUT / "eval/benchmarks"
TIMEOUT_SECONDS = 1800


def need_libraries(libraries: Iterable[str]) -> None:
    """Skips the check unless these are installed, and new enough."""
    if lacking := shortcomings(libraries):
        raise CannotRunError("; ".join(lacking))


def checkout_environment() -> dict[str, str]:
    """This process's variables, with the checkout's packages first on the path."""
    paths = [str(CHECKOUT / folder) for folder in PACKAGE_FOLDERS]
    if "PYTHONPATH" in os.environ:
        paths.append(os.environ["PYTHONPATH"])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def run_benchmark(script: str, options: Mapping[str, object]) -> Any:
    """The JSON that a script of `eval/benchmarks` ends with. An option that is True is given as a bare flag."""
    if not (BENCHMARKS / script).exists():
        raise CannotRunError("needs mempi's checkout, which has the benchmarks")
    arguments = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    finished = subprocess.run(
        [sys.executable, str(BENCHMARKS / script), *arguments],
        env=checkout_environment(),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    if finished.returncode:
        raise failure(finished.stderr, finished.returncode)
    return json.loads(finished.stdout.splitlines()[-1])


def failure(output: str, status: int) -> Exception:
    """Shows a process's output, and makes an error of the first one in it, from which any others follow."""
    print(output, file=sys.stderr)
    first_error = re.search(r"^(error|[\w.]*(Error|Exception))\b.*", output, re.MULTILINE)
    cause = first_error[0] if first_error else f"the process ended with status {status}"
    return CannotRunError(cause) if cause.startswith("ModuleNotFoundError") else MempiError(cause)
