"""The stages of a run, in order: `collect` makes the bank, `distill` is Stage 1 and `reinforce` is Stage 2."""
