"""Evaluation and the `mempi-eval` command."""
