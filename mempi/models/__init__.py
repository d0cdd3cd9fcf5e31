"""Hugging Face models: loading them, their tokens, and faster forms of their layers."""
