defaults:
  - shared/database@_here_
  - _self_

_target_: mempi_envs.terminal.agentbench.AgentbenchDb
max_steps: 5
