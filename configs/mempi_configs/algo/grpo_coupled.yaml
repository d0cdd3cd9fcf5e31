# The options and their defaults are in schema/algo.py.
defaults:
  - /schema@_here_: grpo_coupled
