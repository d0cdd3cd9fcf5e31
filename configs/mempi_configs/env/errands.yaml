defaults:
  - shared/hosting@_here_
  - _self_

_target_: mempi_envs.text.errands.Errands
seed: 0 # of the world; the run's own seed leaves it alone
size: 20 # this many items and as many people; each pair is a task
places: 4 # where an item, or a person, may be
depth: 2 # things to find in one errand, the person included
workers: 0
