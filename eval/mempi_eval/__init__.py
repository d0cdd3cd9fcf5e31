"""Comparing memories on the same tasks: `evaluate`, the statistics, the report and the `mempi-eval` command."""

from mempi_eval.api import EvaluationResult, evaluate

__all__ = ["EvaluationResult", "evaluate"]
