"""How long a user waits for an abstention, a hint and each `--help`: python eval/benchmarks/latency.py"""

import json
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HINT_TOKENS = 32
SHOWN = ("Bring the kettle to Omar.", "You are in the hall.")


def median_seconds(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=6)[1:])


def main() -> None:
    helps = {}
    for name in ("train", "eval", "export", "serve"):
        command = [str(Path(sys.executable).with_name(f"mempi-{name}")), "--help"]
        helps[name] = median_seconds(partial(subprocess.run, command, check=True, capture_output=True))
    guide = Guide.create(MODEL, PromptFormat(max_hint_tokens=HINT_TOKENS), Lora())
    guide.tokenizer.add_special_tokens({"eos_token": "<never>"})  # so that the hint has its full length
    seconds = {
        name: median_seconds(partial(guide.advise_batch, [SHOWN], threshold))
        for name, threshold in {"abstention": 1.0, "hint": 0.0}.items()
    }
    print(json.dumps({"ratio": seconds["abstention"] / seconds["hint"], "seconds": seconds, "help_seconds": helps}))


if __name__ == "__main__":
    main()
