"""Ten times the tasks, the bank and the Stage 2 episodes: python eval/benchmarks/scaling.py

The models are tiny and the environment free, so that whatever grows faster than its input in mempi's own code shows.
Each size has a process of its own, for its peak memory, and its imports are not timed.
"""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

from workloads import peak_bytes, settings

from mempi.utils.files import write_jsonl
from mempi_train.launching import run_training

TINY = ("guide=tiny", "agent=custom", "agent._target_=workloads.Echo", "env=custom", "env.workers=0", "output_dir=run")
WORLD = (*TINY, "env._target_=workloads.numbered", "distill.epochs=1", "guide.prompt.max_hint_tokens=8")


def tasks(count: int) -> list[str]:
    """A whole run."""
    return [f"+env.count={count}", "algo.steps=1", "memory.retrieval.k=1"]


def bank(count: int) -> list[str]:
    """Stage 1 and retrieval, from a file of hints."""
    write_jsonl(Path("hints.jsonl"), ({"task": f"chore {n}", "hint": f"way {n}"} for n in range(count)))
    return ["+env.count=40", "bank=hints.jsonl", "algo.steps=1", "memories=[retrieval]"]


def episodes(count: int) -> list[str]:
    """An on-policy Stage 2, at 64 episodes a step."""
    return ["+env.count=40", "distill.enabled=false", "algo.on_policy=true", f"algo.steps={count // 64}", "memories=[]"]


def measure(options: Callable[[int], list[str]], count: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(StringIO()):
        config = settings(*WORLD, *options(count))
        started = time.perf_counter()
        run_training(config)
        return time.perf_counter() - started, peak_bytes() / 2**20


def main() -> None:
    found = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for options, count in {tasks: 1000, bank: 1000, episodes: 1600}.items():
            seconds, mib = zip(*pool.map(measure, [options] * 2, [count, 10 * count]), strict=True)
            found[options.__name__] = {"from": count, "ratio": seconds[1] / seconds[0], "seconds": seconds, "mib": mib}
            print(options.__name__, found[options.__name__], flush=True)
    print(json.dumps({"ratio": max(each["ratio"] for each in found.values()), **found}))


if __name__ == "__main__":
    main()
