"""Run as a program: `mempi-train`, which also prints each stage in which this rank runs the guide on real tokens."""

import inspect

from mempi import Guide
from mempi_train.commands.cli import main

STAGES = {"_run_resumably": "Stage 1", "greedy": "validation", "plan_groups": "sampling", "update": "update"}


def watched(method):
    def call(guide, inputs, *rest):
        callers = {frame.function for frame in inspect.stack(0)}
        stage = next((stage for name, stage in STAGES.items() if name in callers), None)
        if stage and "_zero_loss" not in callers:
            print(f"worked in {stage}", flush=True)
        return method(guide, inputs, *rest)

    return call


if __name__ == "__main__":
    Guide.score_once = watched(Guide.score_once)
    Guide.prefill = watched(Guide.prefill)
    main()
