# The options and their defaults are in schema/guide.py.
defaults:
  - /schema/guide@_here_
