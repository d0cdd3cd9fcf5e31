# The options and their defaults are in schema/algo.py.
defaults:
  - /schema/ppo@_here_
