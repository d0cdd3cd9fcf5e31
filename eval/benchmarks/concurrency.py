"""How busy the commands keep an endpoint under an uneven workload: python eval/benchmarks/concurrency.py

`--beside <checkout>` runs the same commands from another checkout of mempi at the same time, each against an endpoint
of its own. This checkout's take turns, since one that keeps its endpoint busy needs much of a core.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
from uneven import serve

HERE = Path(__file__).resolve().parent
WORLD = ["env=custom", "env._target_=uneven.Uneven", "env.workers=0", "agent=openai", "agent.model=m", "tokenizer=tiny"]
STAGE_TWO = ["guide=tiny", "memories=[]", "distill.enabled=false", "algo.imitation_weight=0"]
STAGE_TWO += ["algo.on_policy=true", "algo.steps=30", "algo.tasks_per_step=8", "algo.group_size=4"]


@dataclass(frozen=True)
class Case:
    """A command, the requests that it may have under way, and the endpoint's median latency."""

    package: str
    options: list[str]
    allowed: int = 32
    latency: float = 0.4
    in_other_checkout: bool = True


CASES = {
    "comparison": Case("mempi_eval", ["memories=[none]", "+env.test_tasks=1000"]),
    "pipeline": Case("mempi_train", [*STAGE_TWO, "algo.max_staleness=4"], in_other_checkout=False),
    "stage_two": Case("mempi_train", STAGE_TWO),
    "wide": Case("mempi_eval", ["memories=[none]", "+env.test_tasks=10000"], 512, 5.0, in_other_checkout=False),
}


def measure(case: Case, checkout: Path) -> dict[str, float]:
    """From the first turn's request to the last one's reply, as the endpoint saw it."""
    line, its_end = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(its_end, case.latency), daemon=True).start()
    options = [f"agent.base_url=http://127.0.0.1:{line.recv()}/v1", "output_dir=out"]
    options += [f"agent.concurrency={case.allowed}", f"rollout.batch_size={case.allowed}"]
    roots = [HERE, checkout, *(checkout / name for name in ("train", "eval", "envs", "configs"))]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, roots)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", case.package, *WORLD, *case.options, *options]
    sizes = {}
    with tempfile.TemporaryDirectory() as folder:
        process = psutil.Popen(command, cwd=folder, env=variables, stdout=sys.stderr)
        while process.poll() is None:
            sizes[time.monotonic()] = process.memory_info().rss / 2**20
            time.sleep(1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    line.send(None)
    spans = line.recv()
    first = min(began for began, _ in spans)
    seconds = max(ended for _, ended in spans) - first
    half = first + seconds / 2  # until then, no run is waiting for its last episodes
    thirds = [[size for at, size in sizes.items() if 3 * (at - first) // seconds == third] for third in range(3)]
    return {
        "busy": sum(ended - began for began, ended in spans) / seconds / case.allowed,
        "busy_first_half": sum(max(min(ended, half) - began, 0) for began, ended in spans)
        / (seconds / 2)
        / case.allowed,
        "seconds": seconds,
        "requests": len(spans),
        "mib_first_third": median(thirds[0]),
        "mib_last_third": median(thirds[2]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--beside", type=Path)
    options = parser.parse_args()
    runs = {}
    with ThreadPoolExecutor(1) as in_turn, ThreadPoolExecutor(len(CASES)) as pool:
        for name in options.cases:
            runs[name] = in_turn.submit(measure, CASES[name], HERE.parents[1])
            if options.beside and CASES[name].in_other_checkout:
                runs[f"{name}, beside"] = pool.submit(measure, CASES[name], options.beside.resolve())
    print(json.dumps({name: run.result() for name, run in runs.items()}))


if __name__ == "__main__":
    main()
