# The options and their defaults are in schema/algo.py.
defaults:
  - /schema/grpo_coupled@_here_
