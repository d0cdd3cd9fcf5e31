defaults:
  - shared/database@_here_
  - _self_

_target_: mempi_envs.terminal.lifelong.LifelongDb
max_steps: 3
