# @package _global_
# It swaps the schema, and not the choice of algo=, so the settings of that choice stay.
defaults:
  - override /schema@algo: grpo_coupled
