"""Hugging Face models: loading them, their tokens, and faster forms of their layers."""

TINY = "tiny"  # the name of the model in tiny.py
