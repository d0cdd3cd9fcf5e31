# The options and their defaults are in mempi/runtime/distributed/options.py.
defaults:
  - /schema/distributed@_here_
