defaults:
  - shared/reasoning@_here_
  - _self_

_target_: mempi_envs.reasoning.mathematics.Math
