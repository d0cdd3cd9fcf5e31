"""Exports that run without mempi, and abstain by themselves: the decision head is folded into the language model."""
