defaults:
  - shared/hosting@_here_
  - _self_

_target_: mempi_envs.text.drift.Drift
seed: 0
size: 8
places: 3
moved: 0.5 # the share of the things and people that move
workers: 0
collect_source: reference
