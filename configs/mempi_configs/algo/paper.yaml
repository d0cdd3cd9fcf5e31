# The options and their defaults are in schema/algo.py.
defaults:
  - /schema/paper@_here_
