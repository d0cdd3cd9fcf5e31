defaults:
  - shared/reasoning@_here_
  - /sandbox@sandbox: bubblewrap
  - _self_

_target_: mempi_envs.reasoning.humaneval.HumanEval
sandbox:
  command_seconds: 10
