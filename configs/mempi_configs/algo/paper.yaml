# The options and their defaults are in schema/algo.py.
defaults:
  - /schema@_here_: paper
  - /schema/papers_choices@_here_ # they stay when an ablation takes another algorithm
